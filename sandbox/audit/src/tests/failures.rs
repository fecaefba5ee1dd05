//! Tests of logs that cannot be written, and of what is synced.

use super::*;

fn full_disk() -> File {
    File::options().write(true).open("/dev/full").unwrap()
}

/// Makes the log write to `file`, and returns the file that it wrote to before.
fn swap_file(log: &Log, file: Arc<File>) -> Arc<File> {
    std::mem::replace(&mut log.writer().files.as_mut().unwrap().segment.file, file)
}

/// Creates a log outside the async runtime, where the sync of its opening is done at once.
fn create_synced(fixture: &Fixture, limits: LogLimits) -> Log {
    std::thread::scope(|scope| scope.spawn(|| fixture.create(limits)).join().unwrap())
}

fn is_synced(log: &Log) -> bool {
    let syncer = log.writer().syncer.clone();
    syncer.is_durable(syncer.writes())
}

#[tokio::test]
async fn a_log_refuses_records_until_it_recovers_and_then_says_so() {
    let fixture = Fixture::new();
    let log = fixture.create(LogLimits::default());
    assert_eq!(log.recover(), Ok(()));
    let file = swap_file(&log, full_disk().into());
    let before = Timestamp::now();
    let refusal = log.write(output("refused")).unwrap_err();
    assert_eq!(log.keep_signed().await, refusal);
    assert_eq!(log.recover(), Err(refusal.clone()));

    swap_file(&log, file);
    assert_eq!(log.write(output("still refused")), Err(refusal));
    assert_eq!(log.recover(), Ok(()));
    assert_eq!(fixture.verify(fixture.bytes(&log)).signed_through, 2);
    log.write(output("taken")).unwrap();
    log.end(EndReason::Stopped, None).unwrap();
    assert_eq!(log.recover().unwrap_err().to_string(), "the sandbox has ended");

    assert_eq!(fixture.verify(fixture.bytes(&log)).verdict, Verdict::Intact);
    let written = events(&fixture.bytes(&log));
    let [_, Event::RecordsRefused { since, reason }, taken, end] = &written[..] else {
        panic!("{written:?}")
    };
    assert!(since.0 / 1000 >= before.0 / 1000, "{since} is before {before}");
    assert!(reason.lossy().contains("No space left"), "{reason:?}");
    assert_eq!(taken, &output("taken"));
    assert_eq!(end, &Event::Ended { reason: EndReason::Stopped, detail: None });
}

#[test]
fn a_pause_that_failed_can_be_repeated() {
    let fixture = Fixture::new();
    let log = fixture.create(LogLimits::default());
    let pausing = log.write_marked(Event::Pausing).unwrap();
    let file = swap_file(&log, full_disk().into());
    assert!(log.pause().unwrap_err().to_string().contains("No space left"));
    assert!(!log.is_closed());
    swap_file(&log, file);
    assert_eq!(log.pause(), Ok(()));
    assert_eq!(log.pause(), Ok(()), "a paused log may be paused again");
    assert!(fixture.store.resume(log.id(), &pausing, LogLimits::default()).unwrap().is_some());
}

#[test]
fn a_detached_log_is_left_signed_for_the_next_daemon() {
    let fixture = Fixture::new();
    let daemon_store = fixture.store.clone().for_daemon();
    daemon_store.left_open().unwrap();
    let log =
        daemon_store.create(SandboxId::random().unwrap(), LogLimits::default(), None).unwrap();
    let id = log.id();
    log.detach();
    drop(log);
    daemon_store.tidy();
    let report = fixture.verify(fixture.bytes_of(id));
    assert_eq!((report.verdict, report.signed_through), (Verdict::Unfinished { paused: false }, 2));
    assert_eq!(daemon_store.left_open().unwrap(), [id]);
    assert!(daemon_store.take_over(id, LogLimits::default()).unwrap().is_some());
}

#[tokio::test]
async fn checkpoints_and_ends_are_synced_and_with_sync_each_record_is() {
    let fixture = Fixture::new();
    for sync in [false, true] {
        let log = create_synced(&fixture, LogLimits { sync, ..LogLimits::default() });
        log.write(output("one")).unwrap();
        assert!(!is_synced(&log), "a write waited for the disk");
        log.wait_for_disk().await.unwrap();
        assert_eq!(is_synced(&log), sync);

        let synced = || {
            tokio::time::timeout(Duration::from_secs(60), async {
                while !is_synced(&log) {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            })
        };
        log.write(Event::Checkpoint).unwrap();
        tokio::select! {
            refusal = log.keep_signed() => panic!("{refusal}"),
            synced = synced() => synced.unwrap(),
        }
        log.end(EndReason::Stopped, None).unwrap();
        synced().await.unwrap();
    }
}

#[tokio::test]
async fn a_failed_sync_refuses_records_until_the_log_recovers() {
    let fixture = Fixture::new();
    let log = create_synced(&fixture, LogLimits::default());
    let folder = fixture.folder.path().join("missing");
    log.writer().syncer.note_folder(folder.clone());
    log.write(output("unsynced")).unwrap();
    let refusal = log.sync().await.unwrap_err();
    assert!(refusal.to_string().starts_with("cannot sync the audit log"), "{refusal}");
    assert_eq!(log.write(output("refused")), Err(refusal));
    fs::create_dir(folder).unwrap();
    assert_eq!(log.recover(), Ok(()));
    assert_eq!(log.sync().await, Ok(()));
}

#[test]
fn opening_the_store_leaves_abandoned_logs_unread() {
    let fixture = Fixture::new();
    let log = fixture.create(LogLimits::default());
    let id = log.id();
    log.detach();
    drop(log);
    let before = fixture.bytes_of(id);
    let store = Fixture::open(&fixture.folder);
    assert_eq!(fixture.bytes_of(id), before);
    store.tidy();
    assert_eq!(fixture.verify(fixture.bytes_of(id)).verdict, Verdict::Intact);
}

#[test]
fn a_copy_that_cannot_be_written_refuses_the_record_in_both() {
    let fixture = Fixture::new();
    let (reader, writer) = std::io::pipe().unwrap();
    let copy = File::from(std::os::fd::OwnedFd::from(writer));
    let log = fixture
        .store
        .create(SandboxId::random().unwrap(), LogLimits::default(), Some(copy))
        .unwrap();
    drop(reader);
    assert!(log.write(output("unheard")).unwrap_err().to_string().contains("copy"));
    log.end(EndReason::Stopped, None).unwrap_err();
    assert_eq!(fixture.verify(fixture.bytes(&log)).verdict, Verdict::Intact);
    assert_eq!(events(&fixture.bytes(&log)).len(), 2);
}

#[test]
fn a_log_that_cannot_be_begun_is_not_left_behind() {
    let fixture = Fixture::new();
    let begun =
        fixture.store.create(SandboxId::random().unwrap(), LogLimits::default(), Some(full_disk()));
    assert!(begun.err().unwrap().to_string().contains("No space left"));
    assert!(fixture.store.list().unwrap().is_empty());
    assert!(fixture.store.left_open().unwrap().is_empty());
}

#[test]
fn a_log_with_no_room_for_its_end_gets_one_later_without_waiting_for_a_new_daemon() {
    let fixture = Fixture::new();
    let daemon_store = fixture.store.clone().for_daemon();
    daemon_store.left_open().unwrap();
    let log =
        daemon_store.create(SandboxId::random().unwrap(), LogLimits::default(), None).unwrap();
    swap_file(&log, full_disk().into());
    let refusal = log.end(EndReason::Stopped, None).unwrap_err();
    assert!(refusal.to_string().contains("No space left"), "{refusal}");

    fixture.store.tidy();
    assert_eq!(fixture.verify(fixture.bytes(&log)).verdict, Verdict::Intact);
    assert!(daemon_store.left_open().unwrap().is_empty());
}

#[test]
fn a_daemon_marks_a_log_before_it_exists_so_that_the_next_can_clear_either_away() {
    let fixture = Fixture::new();
    let store = fixture.store.clone().for_daemon();
    store.left_open().unwrap();
    let id = SandboxId::random().unwrap();
    // An empty file in the log's place stops the creation where a kill could.
    File::create(store.path(id)).unwrap();
    assert!(store.create(id, LogLimits::default(), None).is_err());
    assert_eq!(store.left_open().unwrap(), [id]);

    store.end_if_abandoned(id).unwrap();
    assert!(store.left_open().unwrap().is_empty() && !store.path(id).exists());
}
