//! Tests of the daemon with real guests, by plain HTTP. Each submodule has one subject, and
//! `client.rs` has their helpers. `tests/outside/sdks` tests the same API through E2B's SDKs.
//!
//! This file checks that every route is authenticated and within its project's caps, and that
//! sandboxes outlast their daemon.

mod adoption;
mod capacity;
mod cli;
mod client;
mod deadlines;
mod density;
mod forms;
mod logs;
mod network;
mod output;
mod pools;
mod ports;
mod recovery;
mod release;
mod revocation;
mod secrets;
mod templates;
mod usage;
mod volumes;
mod web;

use std::fs;
use std::io::Write;
use std::path::Path;

use rustix::process::Signal;
use serde_json::json;

use self::client::{Sandbox, as_client, request, run_cli};
use crate::sandboxes::policy_file;
use crate::support::cli::{Outcome, assert_no_run_folder, bellglass, home};
use crate::support::daemon::{Daemon, KEY, Reply};
use crate::support::eventually;

tests![
    every_route_is_only_for_its_own_tenant_and_within_its_caps => 300,
    sandboxes_outlast_a_restart_and_a_sigkill => 300,
];

/// The control plane's routes for one sandbox, as a method and what follows `/sandboxes/ID`.
const SANDBOX_ROUTES: [&str; 11] = [
    "GET ",
    "DELETE ",
    "POST /connect",
    "POST /resume",
    "POST /timeout",
    "POST /pause",
    "POST /fork",
    "POST /snapshots",
    "GET /metrics",
    "PUT /network",
    "PUT /paused-retention",
];
/// The calls of the `process.Process` service, separated by spaces.
const PROCESS_CALLS: &str = "Start Connect List SendInput StreamInput CloseStdin Update SendSignal";
/// The calls of the `filesystem.Filesystem` service, separated by spaces.
const FILESYSTEM_CALLS: &str =
    "Stat ListDir MakeDir Move Remove WatchDir CreateWatcher GetWatcherEvents RemoveWatcher";

fn every_route_is_only_for_its_own_tenant_and_within_its_caps() {
    let daemon = Daemon::start(&[]);
    let policy = policy_file("allow = ['a.example.com', 'b.example.com']");
    run_cli(&format!(
        "project set other --max-sandboxes=1 --max-memory=100 --policy={}",
        policy.display()
    ));
    let other_key = run_cli("project key other");
    let ours = Sandbox::create(&daemon, KEY, json!({}));
    let theirs = Sandbox::create(
        &daemon,
        &other_key,
        json!({ "network": { "allowOut": ["b.example.com"] } }),
    );

    check!(the_control_plane_needs_the_projects_own_key(&daemon, &ours, &other_key));
    check!(requests_inside_a_sandbox_need_its_own_token(&daemon, &ours, &theirs));
    check!(a_project_lists_only_its_own_sandboxes(&daemon, &theirs, &other_key));
    check!(a_create_beyond_the_projects_rights_is_refused(&daemon, &theirs, &other_key));
    check!(oversized_requests_are_refused(&daemon));
    check!(an_early_answer_leaves_the_connection_usable(&daemon));
    check!(a_sandbox_has_what_the_policy_allows_at_its_start_or_resume(
        &daemon, &theirs, &other_key, &policy
    ));
    check!(an_internal_error_is_logged_and_not_shown(&daemon, &other_key, &policy));
    check!(a_projects_rate_and_revocation_affect_no_other(&daemon, &ours, &other_key));
    check!(no_key_is_stored_in_the_clear());
    check!(the_daemon_and_its_sandboxes_are_protected_from_the_cli(&daemon));
}

fn the_control_plane_needs_the_projects_own_key(daemon: &Daemon, ours: &Sandbox, other_key: &str) {
    let wrong_key = KEY.replace('7', "8");
    let of_ours =
        SANDBOX_ROUTES.map(|route| route.replacen(' ', &format!(" /sandboxes/{}", ours.id), 1));
    let general = [
        "POST /sandboxes",
        "GET /sandboxes",
        "GET /templates",
        "POST /secrets",
        "GET /volumes",
        "POST /volumes",
    ]
    .map(str::to_owned);
    for route in of_ours
        .iter()
        .chain(&general)
        .flat_map(|route| [route.clone(), route.replace(" /", " /v2/")])
    {
        daemon.ask(&route, &[], b"").expect(401, "X-API-Key");
        daemon.call(&wrong_key, &route, json!({})).expect(401, "not valid");
        if route.contains(&ours.id) {
            daemon.call(other_key, &route, json!({ "timeout": 1 })).expect(404, "was not found");
        }
    }
}

fn requests_inside_a_sandbox_need_its_own_token(daemon: &Daemon, ours: &Sandbox, theirs: &Sandbox) {
    let calls = [("process.Process", PROCESS_CALLS), ("filesystem.Filesystem", FILESYSTEM_CALLS)];
    let calls = calls.iter().flat_map(|(service, all)| {
        all.split(' ').map(move |call| format!("POST /{service}/{call}"))
    });
    for route in calls.chain(
        [
            "GET /health",
            "GET /files?path=/note",
            "POST /files?path=/note",
            "GET /bellglass/tree?path=/&max_size=1",
            "POST /bellglass/tree?path=/",
        ]
        .map(str::to_owned),
    ) {
        let named = ("E2b-Sandbox-Id", &*ours.id);
        for proof in [("X-API-Key", KEY), ("X-Access-Token", ""), ("X-Access-Token", &theirs.token)]
        {
            daemon.ask(&route, &[named, proof], b"{}").expect(401, "");
        }
    }
    daemon.ask("GET /files?path=/note&signature=v1_x", &[], b"").expect(401, "signature");
    ours.read(daemon).expect(404, "/note");
}

fn a_project_lists_only_its_own_sandboxes(daemon: &Daemon, theirs: &Sandbox, other_key: &str) {
    let listed = daemon.call(other_key, "GET /v2/sandboxes", json!({})).expect(200, &theirs.id);
    assert_eq!(listed.as_array().unwrap().len(), 1);
    assert!(!listed.to_string().contains(&theirs.token));
}

fn a_create_beyond_the_projects_rights_is_refused(
    daemon: &Daemon,
    theirs: &Sandbox,
    other_key: &str,
) {
    let over = request(daemon, other_key, json!({}));
    over.expect(429, "cap of 1 sandboxes");
    assert!(over.head.contains("should-retry: false"));
    daemon
        .call(other_key, &format!("POST /sandboxes/{}/fork", theirs.id), json!({}))
        .expect(429, "cap");
    for (extra, status, words) in [
        (json!({ "memoryMB": 101 }), 400, "from 48 to 100"),
        (json!({ "network": { "allowOut": ["c.example.com"] } }), 400, "can only be narrowed"),
        (json!({ "envVars": { "A": "${e2b.secrets.A}" } }), 400, "no secret a"),
        (json!({ "timeout": 999_999 }), 400, "greater than 86400"),
        (json!({ "templateID": "../x" }), 404, "no template"),
        (json!({ "templateID": "example.com/image:1" }), 404, "no template"),
        (json!({ "mcp": { "a": 1 } }), 501, "mcp"),
        (json!({ "network": { "dnsServers": ["localhost"] } }), 400, "dnsServers"),
        (json!({ "metadata": { "a": "x".repeat(70_000) } }), 400, "65536 bytes"),
    ] {
        request(daemon, other_key, extra).expect(status, words);
    }
}

fn oversized_requests_are_refused(daemon: &Daemon) {
    let huge =
        format!("POST /sandboxes HTTP/1.0\r\nX-API-Key: {KEY}\r\nContent-Length: 5000000\r\n\r\n");
    Reply::read(daemon.open(huge.as_bytes())).expect(413, "at most");
    // Neither of these says how long it is, and neither ends.
    let start = format!("POST /sandboxes HTTP/1.1\r\nHost: a\r\nX-API-Key: {KEY}\r\n");
    let chunked = "Connection: close\r\nTransfer-Encoding: chunked\r\n\r\n800000\r\n";
    for (rest, length, status) in [("X-Long: ", 32 << 10, 431), (chunked, (4 << 20) + 1, 413)] {
        let request = [start.as_bytes(), rest.as_bytes(), &vec![b'a'; length]].concat();
        Reply::read(daemon.open(&request)).expect(status, "");
    }
}

fn an_early_answer_leaves_the_connection_usable(daemon: &Daemon) {
    let mut kept = daemon.open(b"POST /sandboxes HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n");
    kept.peek(&mut [0]).unwrap();
    kept.write_all(b"{}GET /healthz HTTP/1.0\r\n\r\n").unwrap();
    Reply::read(kept).expect(401, "200 OK");
}

fn a_sandbox_has_what_the_policy_allows_at_its_start_or_resume(
    daemon: &Daemon,
    theirs: &Sandbox,
    other_key: &str,
    policy: &Path,
) {
    assert_eq!(
        theirs.log().one("sandbox.created")["policy"]["narrowed_to"],
        json!([["b.example.com:*"]])
    );
    let act =
        |verb| daemon.call(other_key, &format!("POST /sandboxes/{}/{verb}", theirs.id), json!({}));
    act("pause").expect(204, "");
    fs::write(policy, "allow = ['a.example.com']").unwrap();
    act("connect").expect(201, "");
    assert_eq!(theirs.log().one("sandbox.resumed")["policy"]["narrowed_to"], json!([[]]));
}

fn an_internal_error_is_logged_and_not_shown(daemon: &Daemon, other_key: &str, policy: &Path) {
    fs::remove_file(policy).unwrap();
    let message = request(daemon, other_key, json!({})).expect(500, "")["message"].take();
    let id = message.as_str().unwrap().rsplit(' ').next().unwrap();
    let logged = eventually("the error", || {
        daemon.events("error").into_iter().find(|event| event["error_id"] == id)
    });
    assert!(logged["error"].to_string().contains("policy.toml"));
    assert!(!message.to_string().contains('/'));
}

fn a_projects_rate_and_revocation_affect_no_other(
    daemon: &Daemon,
    ours: &Sandbox,
    other_key: &str,
) {
    run_cli("project set other --request-rate=1");
    let statuses = [(); 12].map(|()| daemon.call(other_key, "GET /sandboxes", json!({})).status);
    assert!(statuses.contains(&429), "{statuses:?}");
    assert_eq!(ours.state(daemon), "running", "{statuses:?}");
    run_cli("project revoke other");
    daemon.call(other_key, "GET /sandboxes", json!({})).expect(401, "");
}

fn no_key_is_stored_in_the_clear() {
    for file in fs::read_dir(home().join("serve"))
        .unwrap()
        .flatten()
        .filter_map(|entry| fs::read(entry.path()).ok())
    {
        assert!(!String::from_utf8_lossy(&file).contains(&KEY[4..]));
    }
}

fn the_daemon_and_its_sandboxes_are_protected_from_the_cli(daemon: &Daemon) {
    daemon.ask("GET /metrics", &[], b"").expect(200, "bellglass_sandboxes{state=\"running\"} 2\n");
    Outcome::of(&mut bellglass(&["project", "rm", "other"])).failure(125, &["has sandboxes"]);
    Outcome::of(&mut bellglass(&["serve"])).failure(125, &["another daemon"]);
}

/// The body of a create, and the same fields in another order.
const CREATE: &[u8] = br#"{"templateID":"minimal","memoryMB":48}"#;
const CREATE_REORDERED: &[u8] = br#"{ "memoryMB": 48, "templateID": "minimal" }"#;

/// The headers of a create that may be repeated.
const IDEMPOTENT: [(&str, &str); 2] = [("X-API-Key", KEY), ("Idempotency-Key", "once")];

/// Returns the one sandbox that this check creates.
fn an_idempotency_key_creates_only_once(daemon: &Daemon) -> Sandbox {
    let first = daemon.send("POST /sandboxes", &IDEMPOTENT, CREATE);
    let retry = daemon.send("POST /sandboxes", &IDEMPOTENT, CREATE);
    let sandbox = Sandbox::of(&Reply::read(first).expect(201, ""));
    assert_eq!(Sandbox::of(&Reply::read(retry).expect(201, "")).id, sandbox.id);

    daemon.ask("POST /sandboxes", &IDEMPOTENT, CREATE_REORDERED).expect(201, &sandbox.id);
    let offline = br#"{"templateID":"minimal","memoryMB":48,"allow_internet_access":false}"#;
    daemon.ask("POST /sandboxes", &IDEMPOTENT, offline).expect(409, "a different request");
    sandbox
}
fn sandboxes_outlast_a_restart_and_a_sigkill() {
    let daemon = Daemon::start(&[]);
    let parent = check!(an_idempotency_key_creates_only_once(&daemon));
    parent.write(&daemon, "before the fork");
    let child = as_client(&format!("fork {}", &parent.id[..8]));
    let connect = |daemon: &Daemon, id: &str| {
        daemon.call(KEY, &format!("POST /sandboxes/{id}/connect"), json!({}))
    };
    let child = Sandbox::of(&connect(&daemon, child.trim_end()).expect(200, "running"));
    child.read(&daemon).expect(200, "before the fork");
    child.write(&daemon, "the child's");
    as_client(&format!("pause {}", child.id));
    child.read(&daemon).expect(502, "was not found");
    daemon
        .call(KEY, &format!("POST /sandboxes/{}/pause", child.id), json!({}))
        .expect(409, "paused");
    assert_eq!(daemon.end_with(Signal::TERM), Some(0));

    let daemon = Daemon::start(&[]);
    assert_eq!(parent.state(&daemon), "running");
    parent.read(&daemon).expect(200, "before the fork");
    assert!(as_client("ls").contains(&format!("{}  paused", child.id)));
    daemon.end_with(Signal::KILL);

    let daemon = Daemon::start(&[]);
    parent.read(&daemon).expect(200, "before the fork");
    parent.kill(&daemon);
    daemon.ask("POST /sandboxes", &IDEMPOTENT, CREATE_REORDERED).expect(409, "has ended");
    assert_eq!((parent.log().all("sandbox.adopted").len(), parent.log().end()), (1, "stopped"));
    as_client(&format!("resume {}", child.id));
    child.read(&daemon).expect(200, "the child's");
    as_client(&format!("kill {}", child.id));
    assert_eq!((as_client("ls --json").as_str(), child.log().end()), ("[]\n", "stopped"));
    assert_eq!(daemon.end_with(Signal::INT), Some(0));
    for folder in ["serve/paused", "serve/jails"] {
        assert_eq!(fs::read_dir(home().join(folder)).unwrap().count(), 0, "{folder}");
    }
    assert_no_run_folder(&home());
}
