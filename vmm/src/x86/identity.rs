//! The ids that the VMM keeps in the guest's firmware area: the generation id, a snapshot's stamp,
//! and the mark of a whole memory file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use vm_memory::{Bytes, GuestAddress};

use super::layout::{BASE_MARK, GENERATION_ID, SNAPSHOT_STAMP, put};
use crate::memory::Memory;

/// A random 128-bit id.
pub type Id = [u8; 16];

/// The offset of the stamp in a memory file.
pub const STAMP_OFFSET: u64 = SNAPSHOT_STAMP;

/// Returns a new random id.
pub fn random() -> io::Result<Id> {
    let mut id = Id::default();
    rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
    Ok(id)
}

/// Writes a new VMGenID. When that changes, a guest knows that it may be a clone, and reseeds its
/// generator.
pub fn renew_generation(memory: &Memory) -> io::Result<()> {
    random().map(|id| put(memory, GENERATION_ID, &id))
}

/// Writes the stamp, which ties a memory file to its state file through any copy and any merging of
/// diffs.
pub fn set_stamp(memory: &Memory, stamp: Id) {
    put(memory, SNAPSHOT_STAMP, &stamp);
}

/// Reads the stamp of the snapshot that this memory came from.
pub fn stamp(memory: &Memory) -> Id {
    memory.read_obj(GuestAddress(SNAPSHOT_STAMP)).expect("every guest has the first MiB")
}

/// Reads the stamp in a memory file.
pub fn stamp_in_file(memory: &File) -> io::Result<Id> {
    let mut stamp = Id::default();
    memory.read_exact_at(&mut stamp, STAMP_OFFSET).map(|()| stamp)
}

/// Writes the base mark. That happens once, at boot, so every whole memory file has it and a later
/// diff does not.
pub fn mark_base(memory: &Memory) {
    put(memory, BASE_MARK, &[1]);
}

/// Returns whether the memory has the base mark, and so is more than a diff.
pub fn has_base(memory: &Memory) -> bool {
    memory.read_obj::<u8>(GuestAddress(BASE_MARK)).is_ok_and(|mark| mark == 1)
}
