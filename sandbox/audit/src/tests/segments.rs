//! Tests of logs that have rolled on to later segments, and of their expiry.

use std::io::BufReader;
use std::path::PathBuf;

use super::*;

const SMALL: LogLimits =
    LogLimits { max_bytes: 2000, bytes_per_second: 1 << 30, keep_days: Some(7), sync: false };

impl Fixture {
    fn segment(&self, id: SandboxId, number: u32) -> PathBuf {
        crate::segments::path(&self.store.path(id), number)
    }

    /// Returns an open log that is in its fourth segment.
    fn rolled(&self) -> Log {
        let log = self.create(SMALL);
        fill(&log, 4);
        log
    }
}

/// Writes a record that fills a segment, so many times.
fn fill(log: &Log, times: usize) {
    for _ in 0..times {
        log.write(output("x".repeat(2000))).unwrap();
    }
}

#[test]
fn a_full_log_rolls_on_and_its_copy_and_a_follower_get_all_of_it() {
    let fixture = Fixture::new();
    let id = SandboxId::random().unwrap();
    let path = fixture.folder.path().join("copy");
    let copy = File::options().append(true).create(true).open(&path).unwrap();
    let log = fixture.store.create(id, SMALL, Some(copy)).unwrap();
    let mut follower = fixture.store.read(id).unwrap();
    let mut seen = Vec::new();
    for round in 0..5 {
        if round < 4 {
            fill(&log, round)
        } else {
            log.end(EndReason::Stopped, None).unwrap()
        }
        while let Some((record, _)) = follower.next_record().unwrap() {
            seen.push(record.event);
        }
    }
    let whole = fixture.bytes(&log);
    assert_eq!(fixture.verify(&whole).verdict, Verdict::Intact);
    assert_eq!(seen, events(&whole));
    assert_eq!(fs::read(path).unwrap(), whole);
    assert_eq!([log.len(), fixture.store.size_on_disk(id)], [whole.len() as u64; 2]);
    assert!(fixture.segment(id, 7).exists());
    assert_eq!(fixture.store.list().unwrap(), [id]);
}

#[test]
fn a_log_can_be_read_from_any_offset_in_any_segment() {
    let fixture = Fixture::new();
    let log = fixture.rolled();
    let whole = fixture.bytes(&log);
    let mut file = LogFile::open(&fixture.store.path(log.id())).unwrap();
    for offset in (0..=whole.len()).rev().step_by(97).chain((0..whole.len()).step_by(101)) {
        let mut rest = Vec::new();
        file.seek_to(offset as u64).unwrap();
        file.read_to_end(&mut rest).unwrap();
        assert_eq!(rest, whole[offset..], "{offset}");
    }
}

#[test]
fn a_missing_swapped_or_truncated_segment_is_found() {
    type SegmentPaths<'a> = &'a dyn Fn(u32) -> PathBuf;
    let verify_after = |damage: &dyn Fn(SegmentPaths)| {
        let fixture = Fixture::new();
        let id = fixture.rolled().id();
        damage(&|number| fixture.segment(id, number));
        let log = BufReader::new(LogFile::open(&fixture.store.path(id)).unwrap());
        verify(log, &fixture.store.key().public()).unwrap().to_string()
    };
    let truncate = |path: PathBuf, by: u64| {
        let file = File::options().write(true).open(path).unwrap();
        file.set_len(file.metadata().unwrap().len().saturating_sub(by)).unwrap();
    };
    assert!(verify_after(&|_| ()).starts_with("Intact"));
    let misplaced = "TAMPERED: record 4 was removed or moved: segment 2 is not in its place";
    assert_eq!(verify_after(&|path| fs::remove_file(path(2)).unwrap()), misplaced);
    assert_eq!(verify_after(&|path| truncate(path(2), u64::MAX)), misplaced);
    let swapped = verify_after(&|path| {
        for (from, to) in [(2, 9), (3, 2), (9, 3)] {
            fs::rename(path(from), path(to)).unwrap();
        }
    });
    assert_eq!(swapped, misplaced);
    for by in [1, 50, 1000] {
        assert!(verify_after(&|path| truncate(path(3), by)).starts_with("TAMPERED"), "{by}");
    }
    let cut = verify_after(&|path| fs::remove_file(path(5)).unwrap());
    assert!(cut.starts_with("UNFINISHED"), "{cut}");
    assert!(cut.contains("segment 5, which is missing"), "{cut}");
}

#[test]
fn a_resume_reads_only_the_last_segment_even_if_the_pause_began_in_another() {
    let fixture = Fixture::new();
    let log = fixture.rolled();
    let id = log.id();
    let pausing = log.write_marked(Event::Pausing).unwrap();
    fill(&log, 2);
    log.pause().unwrap();
    let paths = [1, 2].map(|number| fixture.segment(id, number));
    let saved = paths.each_ref().map(|path| fs::read(path).unwrap());
    for (path, bytes) in paths.iter().zip(&saved) {
        fs::write(path, vec![b'?'; bytes.len()]).unwrap();
    }
    let resumed = fixture.store.resume(id, &pausing, LogLimits::default()).unwrap().unwrap();
    assert_eq!(resumed.len(), log.len());
    assert_eq!(resumed.writer().limits.keep_days, Some(7));
    drop(resumed);
    for (path, bytes) in paths.iter().zip(&saved) {
        fs::write(path, bytes).unwrap();
    }
    assert_eq!(fixture.verify(fixture.bytes_of(id)).verdict, Verdict::Intact);
}

#[test]
fn a_last_segment_that_is_changed_or_another_logs_is_never_signed() {
    let fixture = Fixture::new();
    let [ours, theirs] = [fixture.rolled(), fixture.rolled()];
    let pausing = ours.write_marked(Event::Pausing).unwrap();
    ours.pause().unwrap();
    theirs.pause().unwrap();
    let last = fixture.segment(ours.id(), 5);
    let mut lines =
        Vec::from_iter(fs::read_to_string(&last).unwrap().split_inclusive('\n').map(String::from));
    lines[0] = lines[0].replace("\"keep_days\":7", "\"keep_days\":1");
    for forged in [lines.concat(), fs::read_to_string(fixture.segment(theirs.id(), 5)).unwrap()] {
        fs::write(&last, &forged).unwrap();
        assert!(fixture.store.resume(ours.id(), &pausing, SMALL).unwrap().is_none());
        fixture.store.end_if_paused(ours.id()).unwrap();
        assert_eq!(fs::read_to_string(&last).unwrap(), forged);
    }
}

#[test]
fn a_writer_that_dies_at_any_step_of_a_roll_leaves_a_log_that_can_be_ended() {
    let fixture = Fixture::new();
    // The next segment is missing, empty, torn in its first record, or torn in its second.
    for kept in [None, Some(0), Some(40), Some(900)] {
        let log = fixture.rolled();
        let id = log.id();
        let last = fixture.segment(id, 4);
        log.writer().is_detached = true;
        drop(log);
        match kept {
            Some(len) => File::options().write(true).open(last).unwrap().set_len(len).unwrap(),
            None => fs::remove_file(last).unwrap(),
        }
        fixture.store.tidy();
        let report = fixture.verify(fixture.bytes_of(id));
        assert_eq!((report.verdict, report.recovered), (Verdict::Intact, true), "{kept:?}");
    }
}

#[test]
fn a_log_expires_with_all_its_segments_but_not_before_the_collector_has_it() {
    let fixture = Fixture::new();
    let bookmarks = fixture.folder.path().join("bookmarks");
    fs::create_dir(&bookmarks).unwrap();
    fs::write(bookmarks.join(COLLECTOR_MARK), "").unwrap();
    let store = fixture.store.clone().with_bookmarks(bookmarks.clone());
    let daemons = store.clone().for_daemon();
    daemons.left_open().unwrap();
    let [_, unsent] = [&store, &daemons].map(|store| {
        let log = store.create(SandboxId::random().unwrap(), SMALL, None).unwrap();
        fill(&log, 2);
        log.id()
    });
    let expire = || store.delete_expired(Timestamp(u64::MAX), usize::MAX).unwrap();
    assert_eq!(expire(), Expiry { deleted: 1, unsent: 1 });
    assert_eq!(fixture.verify(fixture.bytes_of(unsent)).verdict, Verdict::Intact);
    fs::remove_file(bookmarks.join(unsent.to_string())).unwrap();
    assert_eq!(expire(), Expiry { deleted: 1, unsent: 0 });
    assert!(!crate::segments::folder(&store.path(unsent)).exists());
    assert!(store.list().unwrap().is_empty());
    assert_eq!(store.size_on_disk(unsent), 0);
}
