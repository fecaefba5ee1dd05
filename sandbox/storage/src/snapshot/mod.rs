//! Stores snapshots, which are folders that hold a sandbox as it was at one instant.
//!
//! A [`Snapshotter`] fills one. It becomes a template's, in a [`SnapshotCacheEntry`], or a [`paused`]
//! sandbox, or a [`TransientSnapshot`] that a fork's children start from. No VMM can ever write to a file in one.

pub mod bases;
mod cache;
mod checksum;
mod digest;
mod encryption;
pub mod fingerprint;
mod layout;
pub mod paused;
mod snapshotter;
mod transient;

pub use self::bases::BaseStore;
pub use self::cache::{CachedSnapshot, SnapshotCacheEntry, SnapshotKey};
pub use self::layout::{
    BASE, DISK, IMAGE, MEMORY, PASSWD, STATE, STORE, SavedMemory, Snapshot, WORKING_SET,
};
pub use self::snapshotter::{Snapshotter, copy};
pub use self::transient::TransientSnapshot;
