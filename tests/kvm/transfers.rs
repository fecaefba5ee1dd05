//! `run --input` and `run --output`, and file operations as the guest's users.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use bellglass_sandbox::protocol::{Failure, FailureKind};

use crate::support::cli::{Outcome, bellglass};
use crate::support::images::{bash, entries};
use crate::support::scratch;

tests![inputs_are_copies_and_outputs_come_whole_or_not_at_all => 300, operations_have_their_users_rights];

tests![on request: ten_thousand_files_make_the_round_trip_through_a_guest => 1800];

async fn ten_thousand_files_make_the_round_trip_through_a_guest() {
    crate::files::round_trip(10_000).await;
}

fn inputs_are_copies_and_outputs_come_whole_or_not_at_all() {
    let folder = scratch();
    bash(
        &folder,
        "mkdir in:put empty; echo original >in:put/file; echo private >secret; echo old >report",
    );
    symlink(folder.join("secret"), folder.join("in:put/link")).unwrap();
    let run = |options: &str, script: &str| {
        let mut command = bellglass(&["run"]);
        Outcome::of(
            command.args(options.split(' ')).args(["sh", "-ec", script]).current_dir(&folder),
        )
    };
    let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap();

    let options = "--input=in:put:/in --input=report:/tmp --output=/out/:out --output=/in/file:report \
        --output=/tmp/report:empty";
    let script =
        "test ! -e /in/link; echo changed >/in/file; touch /out/tool; chmod 6777 /out/tool; exit 3";
    let outcome = run(options, script);
    assert_eq!((outcome.status, &*outcome.stderr), (Some(3), ""));
    assert_eq!(
        [read("in:put/file"), read("report"), read("empty/report")],
        ["original\n", "changed\n", "old\n"]
    );
    assert_eq!(folder.join("out/tool").metadata().unwrap().mode() & 0o7777, 0o755);

    let before = entries(&folder);
    for (script, words) in [
        ("ln -s /etc/passwd /bad/link", &["bad/link", "lead out"][..]),
        ("mknod /bad/null c 1 3", &["bad/null", "may leave"]),
        ("truncate -s 2M /bad/holes", &["size limit of 1 MiB"]),
        ("rmdir /bad", &["/bad", "No such file"]),
    ] {
        run("--output=/etc/hostname:report --output=/bad/:bad --max-export-size=1M", script)
            .failure(125, words);
        assert_eq!((entries(&folder), read("report")), (before.clone(), "changed\n".to_owned()));
    }
}

async fn operations_have_their_users_rights() {
    let (_sandbox, guest, _) = crate::agent().await;
    let as_user = guest.files(Some("user"));
    as_user.make_folder(b"/tmp/own").await.unwrap();
    assert_eq!(guest.files(None).stat(b"tmp/own").await.unwrap().attributes.uid, 1000);
    let refused = as_user.remove(b"/etc/passwd", false).await.unwrap_err();
    assert_eq!(refused.downcast::<Failure>().unwrap().kind, FailureKind::Denied);
    assert!(guest.files(Some("stranger")).stat(b"/").await.is_err());
}
