//! The metadata service: a JSON document that the host writes and the guest reads over HTTP, at a
//! link-local address that its NIC answers for.

mod endpoint;
mod service;
mod store;

pub use endpoint::Endpoint;
pub use service::Service;
pub use store::{Error, Store};
