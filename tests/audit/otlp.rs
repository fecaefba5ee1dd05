//! `audit export --otlp`, against a collector on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::Stdio;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::Duration;

use bellglass_sandbox::audit::EndReason;
use serde_json::Value;

use crate::{Host, Ran, assert_inert, logs};

const OK: (&str, &str) = ("200 OK", "{}");
const HANG_UP: (&str, &str) = ("", "");

struct Post {
    head: String,
    /// The log's lines that it carries.
    lines: Vec<String>,
}

/// Gives each reply, a status with any headers and a body, to one request. Returns the arguments
/// that export to it.
fn collector(replies: &[(&'static str, &'static str)]) -> (String, Receiver<Post>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let export = format!("export --otlp http://{}", listener.local_addr().unwrap());
    let ((posts, received), replies) = (channel(), replies.to_vec());
    thread::spawn(move || {
        for (status, reply) in replies {
            let mut stream = BufReader::new(listener.accept().unwrap().0);
            let mut head = String::new();
            while stream.read_line(&mut head).unwrap() > 2 {}
            let len =
                head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let body: Value = serde_json::from_reader(stream.by_ref().take(len.unwrap())).unwrap();
            let records = body["resourceLogs"][0]["scopeLogs"][0]["logRecords"].as_array().unwrap();
            let attributes = records.iter().flat_map(|it| it["attributes"].as_array().unwrap());
            let originals = attributes.filter(|it| it["key"] == "log.record.original");
            let lines = originals.map(|it| it["value"]["stringValue"].as_str().unwrap().to_owned());
            let _ = posts.send(Post { head, lines: lines.collect() });
            if !status.is_empty() {
                let len = reply.len();
                let reply = format!(
                    "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {len}\r\n\r\n{reply}"
                );
                stream.get_mut().write_all(reply.as_bytes()).unwrap();
            }
        }
    });
    (export, received)
}

#[test]
fn passing_failures_are_retried_and_every_record_arrives_in_batches() {
    let (host, path) = Host::with(|log| logs::build(log, 600));
    let busy = ("429 Too Many Requests\r\nretry-after: 1", "");
    let (export, posts) = collector(&[
        busy,
        OK,
        HANG_UP,
        ("502 Bad Gateway", ""),
        OK,
        ("503 Unavailable", ""),
        ("504 Timeout", ""),
        OK,
    ]);
    let mut command = host.command(&format!("{export} --header X-Team=red"));
    command.env("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Bearer%20abc, x-team=blue");
    Ran::from(command.output().unwrap())
        .exited(0)
        .says("429 Too Many Requests; trying again in 1.0 s");

    let posts = Vec::from_iter(posts.try_iter());
    assert_eq!(
        [1, 4, 7].map(|it| &posts[it].lines[..]).concat(),
        Vec::from_iter(fs::read_to_string(path).unwrap().lines())
    );
    assert_eq!((posts[0].lines.len(), &posts[0].lines), (512, &posts[1].lines));
    for words in
        ["POST /v1/logs ", "application/json", "authorization: Bearer abc\r", "x-team: red\r"]
    {
        assert!(
            posts[7].head.contains(words) && !posts[7].head.contains("blue"),
            "{}",
            posts[7].head
        );
    }
}

#[test]
fn a_refusal_is_final_and_says_where_to_resume() {
    let (host, _) = Host::with(|log| logs::build(log, 300));
    let (export, posts) =
        collector(&[OK, ("401 Unauthorized", r#"{"message":"bad hunter2 \u001b[2J"}"#), OK]);
    let refused = host
        .run(&format!("{export} --header key=hunter2"))
        .exited(125)
        .says("--from 513")
        .says("401");
    assert_inert(&refused.stderr);
    assert_eq!(posts.try_iter().count(), 2);
    host.run(&format!("{export} --from 513")).exited(0);
    assert!(posts.recv().unwrap().lines[0].starts_with("{\"seq\":513,"));

    let malformed = host.run(&format!("{export} --header hunter2")).exited(125).says("NAME=VALUE");
    assert!(!(refused.stderr + &malformed.stderr).contains("hunter2"));
}

#[test]
fn retries_run_out_and_rejections_are_reported() {
    let (host, _) = Host::with(logs::story);
    let partial = r#"{"partialSuccess":{"rejectedLogRecords":"2","errorMessage":"too old"}}"#;
    let (export, _posts) = collector(&[HANG_UP, HANG_UP, ("200 OK", partial)]);
    host.run(&format!("{export} --retries 1")).exited(125).says("--from 1)");
    host.run(&export).exited(1).says("rejected 2 of records 1 to").says("too old");
}

#[test]
fn a_followed_log_is_sent_as_it_grows() {
    let host = Host::new();
    let (log, (export, posts)) = (host.begin(), collector(&[OK, OK]));
    let child = host.command(&format!("{export} --follow")).stderr(Stdio::piped()).spawn().unwrap();
    let next = || posts.recv_timeout(Duration::from_secs(60)).unwrap().lines.concat();
    assert!(next().contains("log.opened"));
    log.end(EndReason::Stopped, None).unwrap();
    assert!(next().contains("sandbox.ended"));
    Ran::from(child.wait_with_output().unwrap()).exited(0).says("accepted: 2;");
}
