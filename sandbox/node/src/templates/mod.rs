//! What a project's sandboxes start from: the operator's templates, and its own builds and snapshots.
//!
//! ```text
//! builds → runner → the store of templates     under names that `catalog` keeps from tenants
//!        → uploads
//! snapshots → a folder for each
//! ```
//!
//! The database says what a project has. Files are written before it does and removed after, so a
//! crash can only leave files that nothing names, which the next daemon sets aside.

pub mod builds;
pub mod catalog;
pub mod runner;
pub mod snapshots;
mod state;
mod transcript;
pub mod uploads;

pub use self::state::Templates;
