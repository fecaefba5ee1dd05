//! What the fuzz targets reach into.

pub use crate::user::User;
pub use crate::witness::Programs;
