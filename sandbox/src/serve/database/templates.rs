//! Projects' own templates and snapshots.

pub const SCHEMA: &str = "";
