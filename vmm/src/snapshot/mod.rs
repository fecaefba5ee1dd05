//! Snapshots as files: a state file in our own format, and a flat, sparse memory file.
//!
//! docs/vmm/snapshots.md describes both, and how the format may grow.

pub mod editor;
pub mod format;
mod huge_cache;
mod staged;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::format::{Record, VERSION, version_text};
use self::staged::StagedFile;
use crate::config::{self, SnapshotType};
use crate::memory::MIB;
use crate::memory::layer::Layer;
use crate::raw::Raw;
use crate::x86::identity::{Id, stamp_in_file};
use crate::{resources, sparse, vm};

/// The ways in which reading or writing a snapshot's files can fail.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {0:?}: {1}")]
    Read(PathBuf, io::Error),
    #[error("cannot write {0:?}: {1}")]
    Write(PathBuf, io::Error),
    #[error("cannot use the state file {0:?}: {1}")]
    Format(PathBuf, format::Error),
    #[error("the memory file {path:?} has {actual} bytes, but the guest has {expected}")]
    MemorySize { path: PathBuf, actual: u64, expected: u64 },
    #[error(
        "the memory from {0:?} is not what this state file was saved with; use both files of one snapshot"
    )]
    Mismatch(PathBuf),
    #[error("the memory file {0:?} is not the layer's base; give the one that its guest ran from")]
    WrongBase(PathBuf),
    #[error("a layer may not replace {0:?}, which could be its base; give a new mem_file_path")]
    NotALayer(PathBuf),
    #[error("snapshot_path and mem_file_path are the same file, {0:?}; give each its own")]
    SameFile(PathBuf),
}

/// The contents of a state file, which is everything about a guest but its memory and its disks.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct State {
    /// A random id that is also written into the memory that goes with this state.
    pub stamp: Raw<Id>,
    pub config: resources::SavedConfig,
    pub vm: vm::State,
}

impl State {
    /// Returns the size of the guest's memory, in bytes.
    pub fn memory_size(&self) -> u64 {
        self.config.machine.mem_size_mib.saturating_mul(MIB)
    }
}

/// Reads the states in a file, the newest first. There are two if its writer died while replacing
/// it.
pub fn read_states(path: &Path) -> Result<Vec<State>, Error> {
    let records = read_records(path)?;
    let states: Result<_, _> = records.iter().map(Record::parse).collect();
    states.map_err(|error| Error::Format(path.into(), error))
}

/// Reads the records of a state file, without parsing their JSON.
pub fn read_records(path: &Path) -> Result<Vec<Record>, Error> {
    let bytes =
        open(path).and_then(format::read).map_err(|error| Error::Read(path.into(), error))?;
    format::split(&bytes).map_err(|error| Error::Format(path.into(), error))
}

/// Opens a memory file, and picks the state that belongs to it.
pub fn match_memory(mut states: Vec<State>, path: &Path) -> Result<(State, File), Error> {
    let unreadable = |error| Error::Read(path.into(), error);
    let file = open(path).map_err(unreadable)?;
    let stamp = stamp_in_file(&file).ok();
    let matching = states.iter().position(|state| Some(state.stamp.0) == stamp);
    // Without a match, the newest state is used to say what is wrong with the file.
    let state = states.swap_remove(matching.unwrap_or(0));
    let actual = file.metadata().map_err(unreadable)?.len();
    let expected = state.memory_size();
    if actual != expected {
        return Err(Error::MemorySize { path: path.into(), actual, expected });
    }
    if Some(state.stamp.0) != stamp {
        return Err(Error::Mismatch(path.into()));
    }
    Ok((state, file))
}

/// Opens a layer and the memory file that is its base, and picks the state that belongs to them.
pub fn match_layer(
    states: Vec<State>,
    base_path: &Path,
    path: &Path,
) -> Result<(State, File, Layer), Error> {
    let layer =
        open(path).and_then(Layer::open).map_err(|error| Error::Read(path.into(), error))?;
    let state = states
        .into_iter()
        .find(|state| state.stamp.0 == layer.stamp && state.memory_size() == layer.memory_size)
        .ok_or_else(|| Error::Mismatch(path.into()))?;
    let unreadable = |error| Error::Read(base_path.into(), error);
    let base = open(base_path).map_err(unreadable)?;
    let has_size = base.metadata().map_err(unreadable)?.len() == layer.memory_size;
    if !has_size || stamp_in_file(&base).ok() != Some(layer.base_stamp) {
        return Err(Error::WrongBase(base_path.into()));
    }
    Ok((state, base, layer))
}

fn open(path: &Path) -> io::Result<File> {
    // Without O_NONBLOCK, a FIFO would hang the call.
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// Saves a snapshot. Wherever this stops, the two paths hold all of the old one or all of the new.
pub fn write(
    request: &config::SnapshotCreate,
    state: &State,
    write_memory: impl FnOnce(&File) -> io::Result<()>,
) -> Result<(), Error> {
    stage(request, state, write_memory)?.into_iter().try_for_each(StagedFile::commit)?;
    if request.snapshot_type == SnapshotType::Full {
        // The snapshot is whole either way, and a failure only makes its restores slower.
        let _ = open(&request.mem_file_path).and_then(|file| huge_cache::gather(&file));
    }
    Ok(())
}

/// Writes every file under a temporary name, and returns them in the order of their renaming.
///
/// Two files cannot be replaced at once. So the first to go in is a state file that holds both the
/// new state and the old, and a reader takes the one whose stamp is in the memory that it finds.
fn stage(
    request: &config::SnapshotCreate,
    state: &State,
    write_memory: impl FnOnce(&File) -> io::Result<()>,
) -> Result<Vec<StagedFile>, Error> {
    let state_path = &request.snapshot_path;
    let memory_path = &request.mem_file_path;
    if staged::is_same_place(state_path, memory_path) {
        return Err(Error::SameFile(memory_path.clone()));
    }
    let durable = request.sync_snapshot_files.unwrap_or(true);
    let old_memory = open(memory_path).ok();
    let kind = request.snapshot_type;
    let old_layer = open(memory_path).and_then(Layer::open).ok();
    let has_data = |old: &File| old.metadata().is_ok_and(|old| old.len() > 0);
    if kind == SnapshotType::Layer && old_layer.is_none() && old_memory.iter().any(has_data) {
        return Err(Error::NotALayer(memory_path.clone()));
    }
    let old_stamp =
        old_layer.map(|old| old.stamp).or_else(|| stamp_in_file(old_memory.as_ref()?).ok());
    let is_current =
        |record: &Record| record.parse::<State>().is_ok_and(|old| Some(old.stamp.0) == old_stamp);
    let old_record = read_records(state_path).unwrap_or_default().into_iter().find(is_current);

    let size = state.memory_size();
    let base = old_memory.filter(|old| {
        kind == SnapshotType::Diff && old.metadata().is_ok_and(|old| old.len() == size)
    });
    let memory = StagedFile::create(memory_path, "partial", durable, |file| {
        if kind != SnapshotType::Layer {
            file.set_len(size)?;
        }
        if let Some(base) = base {
            sparse::overlay(&base, file)?;
        }
        write_memory(file)
    })?;

    let state_file = |suffix, records: &[&Record]| {
        let write = |mut file: &File| {
            records.iter().try_for_each(|record| file.write_all(&record.to_bytes()))
        };
        StagedFile::create(state_path, suffix, durable, write)
    };
    let record = Record::new(state);
    let mut files = Vec::new();
    if let Some(old_record) = old_record {
        files.push(state_file("both", &[&record, &old_record])?);
    }
    files.push(memory);
    files.push(state_file("partial", &[&record])?);
    Ok(files)
}
