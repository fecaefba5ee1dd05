//! Projects' secrets and updates of a sandbox's network, by plain HTTP.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::net::TcpListener;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::kit::{Sandbox, operate, request};
use crate::kit::policy_file;
use crate::support::cli::home;
use crate::support::daemon::{Daemon, KEY, Reply};
use crate::support::eventually;
use crate::support::server::{Server, reply};

tests![long:
    secrets_are_only_for_their_project_and_never_come_back => 120,
    an_update_cuts_at_once_and_outlasts_a_fork_a_pause_and_a_restart => 300,
];

const VALUE: &str = "value-5d1c07e2b9a4";

fn rule(host: &str, header: &str, text: &str) -> Value {
    json!({ host: [{ "transform": { "headers": { header: text } } }] })
}

fn secrets_are_only_for_their_project_and_never_come_back() {
    let policy = policy_file(
        "allow = 'a.example.com'\nsecrets.OPS = { env = 'A', hosts = 'a.example.com' }",
    );
    operate(&format!("project set default --request-rate=1000 --policy={}", policy.display()));
    operate("project set other");
    let (daemon, other_key) = (Daemon::start(&[]), operate("project key other"));
    let create = |key: &str, name: &str| {
        daemon.call(key, "POST /secrets", json!({ "name": name, "value": VALUE }))
    };
    let id = create(KEY, "Mine").expect(201, "${e2b.secrets.mine}")["secretID"].take();
    create(KEY, "mine").expect(409, "already");

    let of_it = ["mine", id.as_str().unwrap()]
        .map(|it| ["GET", "POST", "DELETE"].map(|method| format!("{method} /secrets/{it}")));
    for route in of_it.iter().flatten().map(String::as_str).chain(["GET /secrets", "POST /secrets"])
    {
        daemon.ask(route, &[], b"").expect(401, "X-API-Key");
        daemon.call(&KEY.replace('7', "8"), route, json!({})).expect(401, "not valid");
    }
    for route in of_it.iter().flatten() {
        daemon.call(&other_key, route, json!({ "value": "theirs" })).expect(404, "not found");
        if route.starts_with("GET") {
            let found = daemon.call(KEY, route, json!({})).expect(200, "\"currentVersion\":1");
            assert!(!found.to_string().contains(VALUE));
        }
    }
    assert_eq!(daemon.call(&other_key, "GET /secrets", json!({})).expect(200, ""), json!([]));

    let naming = |name: &str| rule("a.example.com", "A", &format!("${{e2b.secrets.{name}}}"));
    for (key, rules, status, words) in [
        (&*other_key, naming("mine"), 400, "has no secret mine"),
        (KEY, naming("OPS"), 400, "OPS is a secret of the operator's"),
        (KEY, rule("a.example.com", "Host", "b"), 400, "no rule may set it"),
        (KEY, rule("*", "A", "b"), 400, "give a name"),
        (KEY, rule("a.example.com", "A", &"b".repeat(40_000)), 400, "32768 bytes"),
        (KEY, json!({ "a.example.com": [], "A.example.com": [] }), 400, "twice"),
        (KEY, json!({ "a.example.com": [{ "transform": { "body": 1 } }] }), 501, "body"),
    ] {
        request(&daemon, key, json!({ "network": { "rules": rules } })).expect(status, words);
    }
    request(&daemon, KEY, json!({ "envVars": { "A": "${e2b.secrets.OPS}" } })).expect(400, "whole");

    for (wish, status, words) in [
        (json!({ "name": "sec_a", "value": VALUE }), 400, "name has"),
        (json!({ "name": "a/b", "value": VALUE }), 400, "name has"),
        (json!({ "name": "a", "value": "abc" }), 400, "4 to 4096"),
        (json!({ "name": "a", "value": "a".repeat(4097) }), 400, "4 to 4096"),
        (json!({ "name": "a", "value": format!("{VALUE}\nmore") }), 400, "one line"),
        (json!({ "name": "a", "value": [VALUE] }), 400, "one line"),
        (
            json!({ "name": "a", "value": VALUE, "metadata": { "a": "b".repeat(1025) } }),
            400,
            "1024",
        ),
        (json!({ "name": "a", "value": VALUE, "expiry": 1 }), 501, "expiry"),
    ] {
        let refusal = daemon.call(KEY, "POST /secrets", wish).expect(status, words);
        assert!(!refusal.to_string().contains(VALUE));
    }
    let [first, retry] = [(); 2].map(|()| {
        let headers = [("X-API-Key", KEY), ("Idempotency-Key", "once")];
        daemon.ask("POST /secrets", &headers, br#"{"name":"b","value":"bbbb"}"#).expect(201, "")
    });
    assert_eq!(first, retry);
    (2..200).for_each(|count| drop(create(KEY, &format!("n{count}")).expect(201, "")));
    create(KEY, "more").expect(409, "limit of 200");

    create(&other_key, "mine").expect(201, "");
    operate("project rm other");
    operate("project set other");
    daemon.call(&operate("project key other"), "GET /secrets/mine", json!({})).expect(404, "");

    let files = fs::read_dir(home().join("serve")).unwrap().flatten();
    let kept = Vec::from_iter(files.filter_map(|it| fs::read(it.path()).ok())).concat();
    let kept = daemon.log() + &String::from_utf8_lossy(&kept);
    assert!(kept.contains(id.as_str().unwrap()) && !kept.contains(VALUE));

    fs::write(home().join("keys/secrets.key"), [7; 32]).unwrap();
    let unread = request(&daemon, KEY, json!({ "network": { "rules": naming("mine") } }));
    assert!(!unread.expect(500, "look up error").to_string().contains('/'));
}

fn update(daemon: &Daemon, sandbox: &Sandbox, network: Value) -> Reply {
    daemon.call(KEY, &format!("PUT /sandboxes/{}/network", sandbox.id), network)
}

/// The hosts that answer, and whether commands are told to trust the proxy.
fn reach(daemon: &Daemon, sandbox: &Sandbox) -> String {
    let script = r#"exec 2>/dev/null
        for host in a b; do wget -qO/dev/null http://$host.example.com/ && echo -n "$host "; done
        grep -qs CERTIFICATE "$SSL_CERT_FILE" && echo -n trusting; true"#;
    sandbox.shell(daemon, script)
}

fn an_update_cuts_at_once_and_outlasts_a_fork_a_pause_and_a_restart() {
    let server = Server::start(&["a.example.com"], |_| reply(200, &[], "hello"));
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let policy = policy_file(&format!(
        "allow = ['a.example.com', 'b.example.com', 'silent.example.com']
        pins = {{ 'a.example.com' = '{0}', 'b.example.com' = '{0}', 'silent.example.com' = '{1}' }}",
        server.address,
        silent.local_addr().unwrap()
    ));
    operate(&format!("project set default --policy={}", policy.display()));
    let daemon = Daemon::start(&[]);
    daemon.call(KEY, "POST /secrets", json!({ "name": "mine", "value": VALUE })).expect(201, "");
    let network = json!({ "denyOut": ["b.example.com"], "allowPublicTraffic": false });
    let parent = Sandbox::create(&daemon, KEY, json!({ "network": network }));

    update(&daemon, &parent, json!({ "allowOut": ["c.example.com"] })).expect(400, "narrowed");
    update(&daemon, &parent, json!({ "dnsServers": ["127.0.0.1"] })).expect(501, "dnsServers");
    assert_eq!(reach(&daemon, &parent), "a trusting");

    parent.launch(&daemon, "wget -qO- http://silent.example.com/");
    let mut held = BufReader::new(silent.accept().unwrap().0);
    held.read_line(&mut String::new()).unwrap();
    let rules = rule("a.example.com", "Authorization", "${e2b.secrets.mine}");
    update(&daemon, &parent, json!({ "allowOut": ["b.example.com"], "rules": rules }))
        .expect(204, "");
    // An end or a reset.
    let _ = held.read_to_end(&mut Vec::new());
    assert_eq!(reach(&daemon, &parent), "b trusting");
    let log = parent.log();
    let changed = log.one("sandbox.policy");
    let mut ends = log.all("net.connection").into_iter();
    let cut = ends.find(|it| it["name"] == "silent.example.com").unwrap();
    assert!(cut["denied"].is_string() && cut["seq"].as_u64() > changed["seq"].as_u64(), "{cut}");
    assert_eq!(changed["policy"]["narrowed_to"], json!([["b.example.com:*"]]));
    assert_eq!(log.table("secret.granted", "secret delivery"), ["mine rule"]);

    let child = Sandbox::of(&parent.act(&daemon, "fork").expect(201, "")[0]["sandbox"]);
    assert_eq!(reach(&daemon, &child), "b trusting");
    child.act(&daemon, "pause").expect(204, "");
    update(&daemon, &child, json!({})).expect(409, "paused");
    assert_eq!(daemon.end_with(Signal::TERM), Some(0));

    let daemon = Daemon::start(&[]);
    let network = child.act(&daemon, "connect").expect(201, "")["network"].take();
    assert_eq!((&network["rules"], &network["allowPublicTraffic"]), (&rules, &json!(false)));
    eventually("the parent", || (parent.state(&daemon) == "running").then_some(()));
    for sandbox in [&parent, &child] {
        assert_eq!(reach(&daemon, sandbox), "b trusting");
        assert_eq!(sandbox.shell(&daemon, &format!("echo {VALUE}")), "[REDACTED]\n");
        let log = sandbox.log();
        assert!(log.text.contains("echo [REDACTED:project.mine:") && !log.text.contains(VALUE));
    }
    update(&daemon, &child, json!({})).expect(204, "");
    update(&daemon, &parent, json!({ "allow_internet_access": false })).expect(204, "");
    assert_eq!([&child, &parent].map(|it| reach(&daemon, it)), ["a b trusting", "trusting"]);
    for sandbox in [&parent, &child] {
        sandbox.kill(&daemon);
        assert_eq!(sandbox.log().end(), "stopped");
    }
}
