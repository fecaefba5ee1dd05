//! The audit log of a sandbox: its [`Event`]s, the [`Log`] that chains and signs them, the [`Store`]
//! that keeps logs, and [`verify`]. `docs/audit.md` describes the format.

mod event;
mod fields;
mod id;
mod key;
mod line;
mod log;
mod mask;
mod reader;
mod record;
mod segments;
mod store;
mod syncer;
mod value;
mod verify;
mod writer;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::event::{
    Access, Ancestor, Birth, CommandKind, Direction, EndReason, Event, OutputSource, Stream,
    ToolCall,
};
pub use self::id::SandboxId;
pub use self::key::{PublicKey, SigningKey, random};
pub use self::line::inert_json;
pub use self::log::{Log, Position, Redact, Refused, Terms};
pub use self::mask::mask_urls;
pub use self::reader::Reader;
pub use self::record::{FORMAT, Observer, Record};
pub use self::segments::LogFile;
pub use self::store::{COLLECTOR_MARK, Expiry, Store};
pub use self::value::{Text, Timestamp, hex};
pub use self::verify::{Report, Verdict, verify};

/// Locks a mutex. No panic leaves this crate's data half-changed, so poisoning is ignored.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests;
