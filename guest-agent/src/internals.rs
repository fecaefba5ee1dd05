//! What the fuzz targets reach into.

pub use crate::network::keystore;
pub use crate::user::User;
pub use crate::witness::Programs;
