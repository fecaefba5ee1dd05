//! The audit log of a sandbox: its [`Event`]s, the [`Log`] that chains and signs them, the [`Store`]
//! that keeps logs, and [`verify`]. `docs/audit.md` describes the format.

mod event;
mod key;
mod line;
mod log;
mod reader;
mod record;
mod store;
mod value;
mod verify;

pub use self::event::{
    Access, Ancestor, Birth, CommandKind, Direction, EndReason, Event, Stream, ToolCall,
};
pub use self::key::{PublicKey, SigningKey, random};
pub use self::line::inert_json;
pub use self::log::{Log, Position, Redact, Refused, Terms};
pub use self::reader::Reader;
pub use self::record::{FORMAT, Observer, Record};
pub use self::store::{SandboxId, Store};
pub use self::value::{Text, Timestamp, hex};
pub use self::verify::{Report, Verdict, verify};

#[cfg(test)]
mod tests;
