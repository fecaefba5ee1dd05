//! What the VMM keeps about a guest's identity, in the guest's firmware area.

use std::io;

use vm_memory::{Bytes, GuestAddress};

use super::boot::put;
use super::layout::{BASE_MARK, GENERATION_ID, SNAPSHOT_STAMP};
use crate::memory::Memory;

pub type Id = [u8; 16];

/// Where the stamp is in a memory file.
pub const STAMP_OFFSET: u64 = SNAPSHOT_STAMP;

pub fn random() -> io::Result<Id> {
    let mut id = Id::default();
    rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
    Ok(id)
}

/// VMGenID. When it changes, a guest knows that it may be a clone, and reseeds its generator.
pub fn renew_generation(memory: &Memory) -> io::Result<()> {
    random().map(|id| put(memory, GENERATION_ID, &id))
}

/// The stamp ties a memory file to its state file, through any copy and any merging of diffs.
pub fn set_stamp(memory: &Memory, stamp: Id) {
    put(memory, SNAPSHOT_STAMP, &stamp);
}

pub fn stamp(memory: &Memory) -> Id {
    memory.read_obj(GuestAddress(SNAPSHOT_STAMP)).expect("every guest has the first MiB")
}

/// Written once, at boot. So every whole memory file has it, and a later diff does not.
pub fn mark_base(memory: &Memory) {
    put(memory, BASE_MARK, &[1]);
}

pub fn has_base(memory: &Memory) -> bool {
    memory.read_obj::<u8>(GuestAddress(BASE_MARK)).is_ok_and(|mark| mark == 1)
}
