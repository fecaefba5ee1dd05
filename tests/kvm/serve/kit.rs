//! What the daemon's tests share.

use serde_json::{Value, json};

use crate::support::cli::{Outcome, bellglass};
use crate::support::daemon::{Daemon, KEY, Reply};
use crate::support::log::Log;

pub struct Sandbox {
    pub id: String,
    pub token: String,
}

impl Sandbox {
    pub fn create(daemon: &Daemon, key: &str, extra: Value) -> Self {
        Self::of(&request(daemon, key, extra).expect(201, ""))
    }

    pub fn of(reply: &Value) -> Self {
        let [id, token] =
            ["sandboxID", "envdAccessToken"].map(|it| reply[it].as_str().unwrap().to_owned());
        Self { id, token }
    }

    pub fn headers(&self) -> [(&str, &str); 3] {
        [
            ("E2b-Sandbox-Id", &self.id),
            ("X-Access-Token", &self.token),
            ("Content-Type", "application/connect+json"),
        ]
    }

    pub fn read(&self, daemon: &Daemon) -> Reply {
        daemon.ask("GET /files?path=/note", &self.headers(), b"")
    }

    pub fn write(&self, daemon: &Daemon, text: &str) {
        daemon.ask("POST /files?path=/note", &self.headers(), text.as_bytes()).expect(200, "/note");
    }

    pub fn run(&self, daemon: &Daemon, script: &str) -> Reply {
        let start = json!({ "process": { "cmd": "sh", "args": ["-c", script] } }).to_string();
        let body = [&[0], &u32::try_from(start.len()).unwrap().to_be_bytes()[..], start.as_bytes()]
            .concat();
        daemon.ask("POST /process.Process/Start", &self.headers(), &body)
    }

    pub fn state(&self, daemon: &Daemon) -> Value {
        let reply = daemon.call(KEY, &format!("GET /sandboxes/{}", self.id), json!({}));
        if reply.status == 404 { "gone".into() } else { reply.expect(200, "")["state"].take() }
    }

    pub fn log(&self) -> Log {
        Log::of(self.id.parse().unwrap())
    }
}

pub fn request(daemon: &Daemon, key: &str, mut extra: Value) -> Reply {
    let usual = json!({ "templateID": "minimal", "memoryMB": 48 });
    usual.as_object().unwrap().iter().for_each(|(name, value)| {
        _ = extra.as_object_mut().unwrap().entry(name).or_insert(value.clone())
    });
    daemon.call(key, "POST /v2/sandboxes", extra)
}

pub fn operate(words: &str) -> String {
    Outcome::of(bellglass(&[]).args(words.split(' '))).success().trim_end().to_owned()
}

/// Runs a command of ours as a shell would after `eval "$(bellglass env)"`.
pub fn as_client(words: &str) -> String {
    let exports = operate("env");
    let variables = exports.lines().map(|line| line["export ".len()..].split_once('=').unwrap());
    let mut command = bellglass(&[]);
    command
        .args(words.split(' '))
        .envs(variables.map(|(name, value)| (name, value.trim_matches('\''))));
    Outcome::of(&mut command).success()
}
