//! Tests of the snapshot files: their format, and their replacement at any point of failure.

use std::fs;
use std::os::unix::fs::FileExt;

use proptest::prelude::*;
use tempfile::TempDir;

use super::*;
use crate::config::SnapshotCreate;
use crate::testing::seeded;
use crate::x86::identity::STAMP_OFFSET;

/// A state file of each format that has ever been written.
const FIXTURES: [&[u8]; VERSION as usize] = [
    include_bytes!("../../../tests/fixtures/snapshot-v1/state"),
    include_bytes!("../../../tests/fixtures/snapshot-v2/state"),
];

/// A folder for snapshots that are told apart by one byte, which is also their stamp.
struct Fixture {
    folder: TempDir,
    request: SnapshotCreate,
}

impl Fixture {
    fn new(snapshot_type: SnapshotType) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let [snapshot_path, mem_file_path] =
            ["state", "memory"].map(|name| folder.path().join(name));
        Self {
            folder,
            request: SnapshotCreate {
                snapshot_path,
                mem_file_path,
                snapshot_type,
                sync_snapshot_files: None,
            },
        }
    }

    /// Stages snapshot `number`, which has that byte at the start of that page.
    fn stage(&self, number: u8) -> Result<Vec<StagedFile>, Error> {
        stage(&self.request, &state(number), |file| {
            file.write_all_at(&[number; 16], STAMP_OFFSET)?;
            file.write_all_at(&[number], u64::from(number) << 12)
        })
    }

    fn save(&self, number: u8) {
        self.stage(number).unwrap().into_iter().try_for_each(StagedFile::commit).unwrap();
    }

    fn load(&self) -> Result<u8, Error> {
        let states = read_states(&self.request.snapshot_path)?;
        match_memory(states, &self.request.mem_file_path).map(|(state, _)| state.stamp.0[0])
    }

    fn pages(&self) -> Vec<u8> {
        fs::read(&self.request.mem_file_path).unwrap().into_iter().step_by(4096).take(4).collect()
    }

    fn file_count(&self) -> usize {
        fs::read_dir(&self.folder).unwrap().count()
    }
}

fn state(number: u8) -> State {
    let state = format::split(FIXTURES[0]).unwrap()[0].parse().unwrap();
    State { stamp: Raw([number; 16]), ..state }
}

fn problem(bytes: &[u8]) -> String {
    let parsed = format::split(bytes).and_then(|records| records[0].parse::<State>());
    parsed.err().expect("it was accepted").to_string()
}

#[test]
fn every_format_is_still_read() {
    for (version, bytes) in (1..).zip(FIXTURES) {
        let records = format::split(bytes).unwrap();
        assert_eq!(records[0].version, version);
        records[0].parse::<State>().unwrap();
    }
}

/// Fails when a saved structure changes without a new version and a new fixture.
#[test]
fn the_newest_fixture_is_what_this_build_writes() {
    let newest = FIXTURES[FIXTURES.len() - 1];
    let state: State = format::split(newest).unwrap()[0].parse().unwrap();
    assert!(Record::new(&state).to_bytes() == newest);
}

#[test]
fn other_files_are_refused_with_the_cause() {
    let mut newer = Record::new(&state(1));
    newer.version += 1;
    assert!(problem(&newer.to_bytes()).contains("use a newer bellglass"));
    assert!(problem(&0x0710_1984_8664_0000u64.to_le_bytes()).contains("Firecracker's"));
    assert!(problem(&[0; 4096]).contains("not a bellglass state file"));
    assert!(problem(&Record::new(&"text").to_bytes()).contains("contents are invalid"));
}

#[test]
fn a_crash_between_any_two_steps_leaves_the_old_snapshot_or_the_new() {
    for kind in [SnapshotType::Full, SnapshotType::Diff] {
        for (first, second) in (0..=3).flat_map(|first| (0..=3).map(move |second| (first, second)))
        {
            let fixture = Fixture::new(kind);
            fixture.save(1);
            let mut expected = 1;
            for (number, steps) in [(2, first), (3, second)] {
                let mut files = fixture.stage(number).unwrap().into_iter();
                files.by_ref().take(steps).try_for_each(StagedFile::commit).unwrap();
                std::mem::forget(files);
                expected = if steps >= 2 { number } else { expected };
                assert_eq!(fixture.load().unwrap(), expected, "{first} {second}");
            }
            fixture.save(4);
            assert_eq!(fixture.load().unwrap(), 4);
            assert_eq!(fixture.file_count(), 2);
        }
    }
}

#[test]
fn a_first_snapshot_has_no_state_file_until_it_is_whole() {
    let fixture = Fixture::new(SnapshotType::Full);
    let mut files = fixture.stage(1).unwrap();
    let last = files.pop().unwrap();
    files.into_iter().try_for_each(StagedFile::commit).unwrap();
    assert!(!fixture.request.snapshot_path.exists());
    last.commit().unwrap();
    assert_eq!(fixture.load().unwrap(), 1);
}

#[test]
fn a_failed_write_leaves_the_old_snapshot_and_nothing_else() {
    let fixture = Fixture::new(SnapshotType::Full);
    fixture.save(1);
    let error =
        write(&fixture.request, &state(2), |_| Err(io::ErrorKind::StorageFull.into())).unwrap_err();
    assert!(error.to_string().contains("memory\": no storage space"), "{error}");
    assert_eq!(fixture.load().unwrap(), 1);
    assert_eq!(fixture.file_count(), 2);
}

#[test]
fn a_diff_merges_into_the_file_that_is_there_and_a_reader_keeps_the_old_one() {
    for (kind, pages) in [(SnapshotType::Diff, [0, 1, 2, 0]), (SnapshotType::Full, [0, 0, 2, 0])] {
        let fixture = Fixture::new(kind);
        fixture.save(1);
        let mapped = File::open(&fixture.request.mem_file_path).unwrap();
        fixture.save(2);
        assert_eq!(fixture.pages(), pages);
        assert_eq!(stamp_in_file(&mapped).unwrap(), [1; 16]);
    }
}

#[test]
fn links_and_empty_placeholders_lead_to_the_new_snapshot() {
    let outside = Fixture::new(SnapshotType::Full);
    let inside = Fixture::new(SnapshotType::Full);
    fs::write(&outside.request.mem_file_path, []).unwrap();
    fs::hard_link(&outside.request.mem_file_path, &inside.request.mem_file_path).unwrap();
    std::os::unix::fs::symlink(&outside.request.snapshot_path, &inside.request.snapshot_path)
        .unwrap();
    drop(inside.stage(1));
    assert_eq!(fs::metadata(&outside.request.mem_file_path).unwrap().len(), 0);
    inside.save(2);
    assert_eq!(outside.load().unwrap(), 2);
}

#[test]
fn memory_of_another_snapshot_is_refused() {
    let fixture = Fixture::new(SnapshotType::Full);
    let other = Fixture::new(SnapshotType::Full);
    fixture.save(1);
    other.save(2);
    fs::rename(&other.request.mem_file_path, &fixture.request.mem_file_path).unwrap();
    assert!(matches!(fixture.load(), Err(Error::Mismatch(_))));
}

#[test]
fn memory_that_is_short_is_refused() {
    let fixture = Fixture::new(SnapshotType::Full);
    fixture.save(1);
    File::options().write(true).open(&fixture.request.mem_file_path).unwrap().set_len(MIB).unwrap();
    assert!(matches!(fixture.load(), Err(Error::MemorySize { actual: MIB, .. })));
}

#[test]
fn the_state_and_the_memory_cannot_share_a_file() {
    let mut fixture = Fixture::new(SnapshotType::Full);
    fixture.request.snapshot_path = fixture.folder.path().join("./memory");
    assert!(matches!(fixture.stage(1), Err(Error::SameFile(_))));
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn any_cut_is_called_a_truncation(len in prop_oneof![0usize..32, 0..FIXTURES[0].len()]) {
        prop_assert_eq!(problem(&FIXTURES[0][..len]), "the file is truncated");
    }

    #[test]
    fn any_flipped_bit_is_noticed(at in prop_oneof![0usize..32, 0..FIXTURES[0].len()], bit in 0u8..8) {
        let mut bytes = FIXTURES[0].to_vec();
        bytes[at] ^= 1u8 << bit;
        let error = format::split(&bytes).err();
        // A flip in the magic makes the file foreign, and one in the length may make it short.
        let is_noticed = matches!(
            error,
            Some(format::Error::Checksum | format::Error::Foreign | format::Error::Truncated)
        );
        prop_assert!(is_noticed, "{:?}", error);
    }
}
