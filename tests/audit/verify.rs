//! `audit verify` and `audit key`, and how exports treat a log's file.

use std::fs;

use crate::{Host, Ran, logs};

#[test]
fn each_verdict_has_its_status() {
    let (host, path) = Host::with(logs::story);
    let whole = fs::read_to_string(path).unwrap();
    let cut = &whole[..=whole.trim_end().rfind('\n').unwrap()];
    for (text, status, verdict, words) in [
        (&*whole, 0, "intact", "Intact"),
        (&whole.replacen("task.md", "task.me", 1), 1, "tampered", "record 3 was changed"),
        (cut, 2, "unfinished", "UNFINISHED"),
        (&whole[..whole.len() - 20], 3, "torn", "TORN"),
    ] {
        fs::write(host.path("log"), text).unwrap();
        host.run("verify log").exited(status).says(words);
        host.run("verify log --json").exited(status).says(&format!("\"verdict\":\"{verdict}\""));
        assert_eq!(host.run("export --ocsf log").exited(0).stderr.contains(words), status != 0);
    }
    host.run("show --json log").exited(0).says("left out: 1");
    host.run("verify nothing").exited(125);
    Host::new().run(&format!("verify {}", host.path("log").display())).exited(1).says("OTHER KEY");
}

#[test]
fn a_file_is_verified_with_nothing_but_the_key() {
    let (host, path) = Host::with(logs::story);
    fs::copy(path, host.path("log")).unwrap();
    fs::write(host.path("key.pem"), host.stdout("key").replace('\n', "\r\n")).unwrap();
    for home in ["absent", "log/unusable"] {
        let elsewhere = |words: &str| {
            Ran::from(host.command(words).env("BELLGLASS_HOME", home).output().unwrap())
        };
        elsewhere("verify log --key key.pem").exited(0);
        elsewhere(&format!("verify log --key {}", host.store.key().public())).exited(0);
        elsewhere("verify log --key log").exited(125).says("not an Ed25519 public key");
        elsewhere("verify log").exited(125).says("pass --key");
        elsewhere("export log --html").exited(0).says("NOT VERIFIED");
    }
    assert!(!host.path("absent").exists());
}

#[test]
fn an_export_destroys_nothing() {
    let (host, path) = Host::with(logs::story);
    let before = fs::read(&path).unwrap();
    fs::hard_link(&path, host.path("alias")).unwrap();
    host.run("export --html -o alias").exited(125).says("the log itself");
    host.run("export home/format --ocsf -o alias").exited(125);
    assert_eq!(fs::read(path).unwrap(), before);
    for wrong in
        ["export", "export --html --ocsf", "export --html --follow", "export --ocsf --header a=b"]
    {
        host.run(wrong).exited(125);
    }
}

#[test]
fn the_manual_has_every_type_and_field() {
    let manual = include_str!("../../docs/audit.md");
    for record in Host::with(logs::hostile).0.json_lines("show --json") {
        let start = format!("| `{}` |", record["type"].as_str().unwrap());
        let row = manual.lines().find(|line| line.starts_with(&start)).expect(&start);
        let mut listed =
            Vec::from_iter(row.split('|').nth(2).unwrap().split('`').skip(1).step_by(2));
        let common = ["seq", "time", "by", "type", "hash", "signature"];
        let fields = record.as_object().unwrap().keys().filter(|it| !common.contains(&it.as_str()));
        listed.sort_unstable();
        assert_eq!(listed, Vec::from_iter(fields), "{start}");
    }
}
