//! The parts of DNS that need none of a sandbox's state: the message format, the table of names,
//! and the client for the host's resolvers. `crate::resolver` answers the guest with them.

pub mod message;
pub mod names;
pub mod upstream;
