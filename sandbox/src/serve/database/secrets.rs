//! Projects' own secrets.

pub const SCHEMA: &str = "";
