//! Takes a tree from a guest, which may be hostile, and puts what is safe of it on the host.
//!
//! An [`ExportFilter`] checks each piece and writes it to a [`Staged`] folder, which is then renamed
//! to its [`Destination`].

mod destination;
mod filter;
mod names;
mod staging;

pub use self::destination::Destination;
pub use self::filter::{ExportFilter, ExportLimits};
pub use self::staging::Staged;
