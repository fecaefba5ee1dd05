//! The VMM with real guests and real clients.

mod block;
mod boot;
mod console;
mod ending;
mod kit;
mod machine;
mod refusal;
mod vsock;
