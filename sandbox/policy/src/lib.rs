//! A project's policy: what its sandboxes may reach, which secrets they may use, and what their
//! logs hold. This crate reads it and makes its decisions, and touches no network.
//!
//! `docs/policy.md` describes the file.

mod address;
mod decision;
mod endpoints;
mod file;
mod host;
mod path;
mod pattern;
mod policy;
mod ports;
mod rules;
mod size;
mod suggest;
mod transform;

pub use self::decision::{Denial, Passage};
pub use self::host::{Host, Name, Target};
pub use self::pattern::Endpoint;
pub use self::policy::{Audit, Delivery, Network, Pin, Policy, Proxy, Secret, Source};
pub use self::size::Size;
pub use self::suggest::Suggestion;
pub use self::transform::{Filling, Header, Kept, Keyring, OVERRIDES, Reference, Transform};

#[cfg(test)]
mod tests;
