//! Unmodified programs in a guest with no proxy settings, against stand-ins on loopback.

mod git;
mod model_apis;
mod sdks;
mod shell;
mod tools;

use std::fs;
use std::io::ErrorKind;
use std::net::UdpSocket;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::support::cli::{Outcome, bellglass};
use crate::support::scratch;
use crate::support::server::{Request, Response, Server};

/// Leads to the server like the other names, but is on the policy's deny list.
const CLOSED: &str = "closed.example.com";

/// All that lies outside a sandbox: a server, a resolver, and the policy that leads to them.
struct World {
    /// Holds `policy.toml`, the server's `authority.pem`, and later `audit.jsonl`.
    folder: PathBuf,
    server: Server,
    resolver: UdpSocket,
}

impl World {
    /// `rules` allow `names`, which are pinned to the server.
    fn new(names: &[&str], rules: &str, answer: fn(&Request) -> Response) -> Self {
        let names = [names, &[CLOSED]].concat();
        let (folder, server) = (scratch(), Server::start(&names, answer));
        let resolver = UdpSocket::bind("127.0.0.1:0").unwrap();
        let pins = names.iter().map(|name| format!("'{name}' = '{}'\n", server.address));
        let policy = format!(
            "{rules}
            [[allow]]
            hosts = '{CLOSED}'
            [network]
            deny = '{CLOSED}'
            resolvers = '{}'
            ca_files = 'authority.pem'
            [pins]
            {}",
            resolver.local_addr().unwrap(),
            String::from_iter(pins),
        );
        fs::write(folder.join("policy.toml"), policy).unwrap();
        fs::write(folder.join("authority.pem"), &server.authority).unwrap();
        Self { folder, server, resolver }
    }

    /// `bellglass run`, with these secrets in its own environment.
    fn run(&self, template: &str, secrets: &[(&str, &str)]) -> Command {
        let mut run = bellglass(&["run", "--cold", "--policy=policy.toml", "--audit=audit.jsonl"]);
        run.args(["--template", template]).current_dir(&self.folder);
        for (name, value) in secrets {
            run.args(["--secret", name]).env(name, value);
        }
        run
    }

    /// Checks what holds for every run, and returns its log. `hidden` may appear nowhere.
    #[track_caller]
    fn conclude(&self, outcome: &Outcome, hidden: &[&str]) -> Records {
        assert_eq!(outcome.status, Some(0), "{outcome:#?}");
        let log = fs::read_to_string(self.folder.join("audit.jsonl")).unwrap();
        for text in [&outcome.stdout, &outcome.stderr, &log] {
            let leak = text.lines().find(|line| hidden.iter().any(|it| line.contains(it)));
            assert_eq!(leak, None);
        }
        self.resolver.set_nonblocking(true).unwrap();
        let query = self.resolver.recv(&mut [0; 512]).map_err(|error| error.kind());
        assert_eq!(query, Err(ErrorKind::WouldBlock), "a name was sent upstream");

        let records = Records(log.lines().map(|it| serde_json::from_str(it).unwrap()).collect());
        assert!(records.of("net.dial").all(|dial| dial["name"] != CLOSED));
        assert_announced(outcome, CLOSED);
        records
    }
}

struct Records(Vec<Value>);

impl Records {
    fn of(&self, kind: &str) -> impl Iterator<Item = &Value> {
        self.0.iter().filter(move |record| record["type"] == kind)
    }

    /// An array of these fields for each record of the kind.
    fn table(&self, kind: &str, fields: &[&str]) -> Vec<Value> {
        let row = |record: &Value| fields.iter().map(|field| record[field].clone()).collect();
        self.of(kind).map(row).collect()
    }
}

#[track_caller]
fn assert_announced(outcome: &Outcome, words: &str) {
    let mut denials = outcome.stderr.lines().filter(|it| it.starts_with("bellglass: denied: "));
    assert!(denials.any(|denial| denial.contains(words)), "{words}: {}", outcome.stderr);
}

/// The folder that `tests/fixtures/clients` gives.
fn fixture(name: &str) -> PathBuf {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/clients");
    Outcome::of(Command::new(script).arg(name)).success().trim_end().into()
}
