//! Shows and exports an audit log: on a terminal, as OCSF, over OTLP, and as a static or live web
//! page.
//!
//! A [`Source`] yields an [`Entry`] for each record, and every view takes its words from the
//! entry's [`Description`]. A log may be forged from end to end, so nothing here trusts it.

mod describe;
mod entry;
mod filter;
pub mod html;
pub mod inert;
pub mod listing;
pub mod live;
pub mod ocsf;
pub mod otlp;
mod overview;
mod source;
mod tail;
pub mod terminal;
mod tree;
mod units;

pub use self::describe::{Concern, Description};
pub use self::entry::{Entry, EventFormatter};
pub use self::filter::{Filter, Moment};
pub use self::source::{Check, Flaws, Source, Visitor};
pub use self::tail::{Phase, Tail};
