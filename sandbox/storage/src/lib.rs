//! Keeps templates and snapshots on the host's disk.
//!
//! A [`template`] is what a sandbox starts from, and a [`snapshot`] is a guest at one instant. This
//! crate owns their folders and stored formats, and runs no guest: `bellglass-machine` fills and
//! restores snapshots, and `bellglass-build` makes templates.

pub mod snapshot;
pub mod template;
pub mod working_set;
