//! Exposes the agent's parsers to the fuzz targets.

pub use crate::network::keystore;
pub use crate::user::User;
pub use crate::witness::Programs;
