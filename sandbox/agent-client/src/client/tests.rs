//! Tests the client against a mock guest whose root user has replaced the agent.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use bellglass_core::limits::Limit;
use bellglass_policy::Size;
use bellglass_protocol::{Attributes, Entry, Event, Exit, Kind, Piece, encode};
use proptest::prelude::*;
use tokio::io::AsyncWriteExt;

use super::transfer::Import;
use super::*;
use crate::execution::Progress;
use crate::export::{Destination, ExportLimits};

/// Returns a client whose guest answers any request with `events`, pausing after each, and then
/// falls silent.
fn guest_that_says(events: Vec<Event>, pause: Duration) -> AgentClient {
    AgentClient::over(move || {
        let (ours, mut theirs) = tokio::io::duplex(1 << 20);
        let events = events.clone();
        tokio::spawn(async move {
            for event in events {
                let _ = theirs.write_all(&encode(&event).unwrap()).await;
                if !pause.is_zero() {
                    tokio::time::sleep(pause).await;
                }
            }
            std::future::pending::<()>().await;
        });
        async { Ok(ours) }
    })
}

fn entry(name: &str, kind: Kind) -> Piece {
    let attributes = Attributes { mode: 0o7777, uid: 1234, ..Attributes::default() };
    Piece::Entry(Entry { name: name.into(), kind, attributes }.into())
}

fn file(name: &str, size: u64) -> Piece {
    entry(name, Kind::File { size })
}

fn folder(name: &str) -> Piece {
    entry(name, Kind::Folder)
}

fn link(name: &str, target: &str) -> Piece {
    entry(name, Kind::Symlink { target: target.into() })
}

fn data(offset: u64, bytes: &str) -> Piece {
    Piece::Data { offset, bytes: bytes.into() }
}

/// Exports a folder that holds `pieces` to `parent/out`.
async fn export(parent: &Path, pieces: Vec<Piece>) -> Result<()> {
    let pieces = [folder("../root")].into_iter().chain(pieces).chain([Piece::Leave, Piece::End]);
    let events = pieces.map(Event::Piece).chain([Event::Done]).collect();
    let destination = Destination::new(&parent.join("out"))?;
    let limits = ExportLimits { size: Size(1000), entries: 200 };
    guest_that_says(events, Duration::ZERO).copy_out(b"/", destination, limits).await?.publish()
}

fn names(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    names.map(|name| name.into_string().unwrap()).collect()
}

#[tokio::test]
async fn what_is_harmless_arrives_without_its_privileges() {
    let parent = tempfile::tempdir().unwrap();
    let pieces = vec![file("a", 4), data(2, "hi"), folder("d"), link("l", "../a"), Piece::Leave];
    export(parent.path(), pieces).await.unwrap();
    assert_eq!(names(parent.path()), ["out"]);
    assert_eq!(fs::read(parent.path().join("out/d/l")).unwrap(), b"\0\0hi");
    for path in ["out", "out/a", "out/d"] {
        let found = parent.path().join(path).metadata().unwrap();
        assert_eq!(
            (found.mode() & 0o7777, found.uid()),
            (0o755, rustix::process::geteuid().as_raw())
        );
    }
}

#[tokio::test]
async fn each_attack_is_named_and_changes_nothing_outside_the_output() {
    let parent = tempfile::tempdir().unwrap();
    let canary = parent.path().join("canary");
    fs::write(&canary, "alive").unwrap();
    fs::set_permissions(&canary, fs::Permissions::from_mode(0o600)).unwrap();
    let absolute = canary.to_str().unwrap();
    for (pieces, words) in [
        (vec![file(absolute, 0)], "not a name"),
        (vec![file("../../canary", 0)], "not a name"),
        (vec![folder("..")], "not a name"),
        (vec![file("", 0)], "not a name"),
        (vec![file("a\0b", 0)], "not a name"),
        (vec![Piece::Leave, file("canary", 0)], "out of turn"),
        (vec![Piece::Leave, Piece::Leave], "out of turn"),
        (vec![folder("unfinished")], "out of turn"),
        (vec![Piece::Abandoned(String::new())], "out of turn"),
        (vec![link("l", absolute)], "lead out"),
        (vec![link("l", "../canary")], "lead out"),
        (vec![link("here", "."), link("l", "here/../canary")], "lead out"),
        (vec![folder("d"), link("up", ".."), link("l", "up/.."), Piece::Leave], "lead out"),
        // A name cannot be swapped for a link, nor a link be written through.
        (vec![folder("d"), Piece::Leave, link("d", ".")], "exists"),
        (vec![link("l", "."), folder("l"), Piece::Leave], "exists"),
        (vec![link("l", "a"), file("l", 0)], "exists"),
        (vec![entry("h", Kind::HardLink { target: absolute.into() })], "may leave"),
        (vec![entry("c", Kind::CharDevice { major: 1, minor: 3 })], "may leave"),
        (vec![entry("b", Kind::BlockDevice { major: 8, minor: 0 })], "may leave"),
        (vec![entry("p", Kind::Fifo)], "may leave"),
        (vec![entry("canary", Kind::Removed)], "may leave"),
        (vec![file("sparse", u64::MAX)], "size limit"),
        (vec![file("a", 600), file("b", 600)], "size limit"),
        (vec![file("a", 1), data(0, "more")], "does not fit"),
        (vec![file("a", 1), data(u64::MAX, "x")], "does not fit"),
        (vec![file("a", 1), data(0, "x"), data(0, "x")], "does not fit"),
        (vec![data(0, "x")], "out of turn"),
        ((0..200).map(|name| file(&name.to_string(), 0)).collect(), "entry limit"),
        ([vec![folder("deep"); 130], vec![Piece::Leave; 130]].concat(), "depth limit"),
        (vec![link("\x1b[2J", "/")], r"\u{1b}"),
        (vec![file("a", 2), data(0, "x"), Piece::Abandoned("\x1bgone".into())], "left out: gone"),
        (vec![file(&"\n".repeat(99), 0)], "too long"),
    ] {
        let error = format!("{:#}", export(parent.path(), pieces).await.expect_err(words));
        assert!(error.contains(words), "{words}: {error}");
        assert!(!error.contains('\x1b'), "{words}: {error}");
        // Pieces that form no tree cost the whole output. A refused entry costs only itself.
        let is_delivered = fs::remove_dir_all(parent.path().join("out")).is_ok();
        let is_no_tree = ["not a name", "out of turn", "does not fit"].contains(&words);
        assert_eq!(is_delivered, !is_no_tree, "{words}");
        assert_eq!(names(parent.path()), ["canary"], "{words}");
        assert_eq!(
            (fs::read(&canary).unwrap(), canary.metadata().unwrap().mode() & 0o777),
            (b"alive".into(), 0o600)
        );
    }
}

#[tokio::test]
async fn a_copy_that_stops_halfway_leaves_the_old_file() {
    let parent = tempfile::tempdir().unwrap();
    let path = parent.path().join("report");
    fs::write(&path, "old").unwrap();
    let events = vec![Event::Piece(file("report", 9)), Event::Piece(data(0, "new")), Event::Done];
    let client = guest_that_says(events, Duration::ZERO);
    let error = client
        .copy_out(b"/report", Destination::new(&path).unwrap(), ExportLimits::default())
        .await
        .unwrap_err();
    assert!(error.to_string().contains("short"), "{error}");
    assert_eq!(
        (names(parent.path()), fs::read(path).unwrap()),
        (vec!["report".into()], b"old".into())
    );
}

#[tokio::test(start_paused = true)]
async fn a_trickle_is_given_up_on() {
    let client = guest_that_says(vec![Event::Piece(data(0, "x")); 100], Duration::from_secs(50));
    let mut answers = client.files(None).read(b"/file", 0).await.unwrap();
    let mut count = 0;
    let error = loop {
        match answers.next().await {
            Ok(_) => count += 1,
            Err(error) => break error,
        }
    };
    assert!(format!("{error:#}").contains("too slowly"), "{error:#}");
    assert_eq!(count, 3);
}

#[tokio::test(start_paused = true)]
async fn a_guest_gets_time_for_each_file_that_it_is_sent() {
    let source = tempfile::tempdir().unwrap();
    for name in 0..1000 {
        fs::write(source.path().join(name.to_string()), "").unwrap();
    }
    let silent = guest_that_says(Vec::new(), Duration::ZERO);
    let began = tokio::time::Instant::now();
    let error = silent.copy_in(Import::new(source.path(), "/")).await.unwrap_err();
    assert!(format!("{error:#}").contains("stopped answering"), "{error:#}");
    assert_eq!(began.elapsed().as_secs(), 120 + 1000 / 5);
}

#[tokio::test(start_paused = true)]
async fn the_output_limit_holds_when_the_guest_ignores_the_kill() {
    for (limit, expected, reached) in
        [(5, "12345", &[Limit::Output][..]), (9, "123456789", &[Limit::Time])]
    {
        let mut events = vec![Event::Started { id: 1, pid: 2 }, Event::Stdout("123".into())];
        events.extend([Event::Stderr("456".into()), Event::Stdout("789".into())]);
        let client = AgentClient {
            output_limit: Some(Size(limit)),
            ..guest_that_says(events, Duration::ZERO)
        };
        let exec = Exec { time_limit: Some(RESPONSE_TIMEOUT), ..Exec::new(["yes"]) };
        let mut events = client.exec(exec).await.unwrap().events;
        let mut output = Vec::new();
        let exit = loop {
            match events.next().await.unwrap() {
                Progress::Output(_, bytes) => output.extend(bytes),
                Progress::Exited(exit) => break exit,
            }
        };
        assert_eq!((&output[..], events.limits_reached()), (expected.as_bytes(), reached));
        assert_eq!(exit == Exit::Signal(9), limit == 5);
    }
}

proptest! {
    #![proptest_config(bellglass_core::testing::seeded())]

    #[test]
    fn links_that_are_let_out_lead_to_nothing_outside(targets in prop::array::uniform3("((\\.\\.|\\.|d|x|y|z)/){1,3}")) {
        let scratch = tempfile::tempdir().unwrap();
        let parent = scratch.path().canonicalize().unwrap();
        let [x, y, z] = targets;
        let pieces = vec![link("x", &x), folder("d"), link("y", &y), link("z", &z), Piece::Leave];
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let _ = runtime.block_on(export(&parent, pieces));
        prop_assert!(parent.join("out/d").is_dir());
        for real in ["out/x", "out/d/y", "out/d/z"].iter().flat_map(|path| parent.join(path).canonicalize()) {
            prop_assert!(real.starts_with(parent.join("out")), "{real:?}");
        }
    }
}
