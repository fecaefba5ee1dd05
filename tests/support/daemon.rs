//! A `bellglass serve` of a test's own, and a plain HTTP client for it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::cli::{bellglass, home};
use super::{eventually, scratch};

pub const KEY: &str = "e2b_0123456789abcdef0123456789abcdef01234567";

pub struct Daemon {
    pub child: Child,
    pub url: String,
    log: PathBuf,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: Vec<u8>,
}

impl Daemon {
    /// It has no pools unless `options` speak of them, since their refills would slow every test.
    pub fn start(options: &[&str]) -> Self {
        Self::with_variables(options, &[])
    }

    pub fn with_variables(options: &[&str], variables: &[(&str, &str)]) -> Self {
        Self::of(bellglass(&[]).envs(variables.iter().copied()), options)
    }

    pub fn of(bellglass: &mut Command, options: &[&str]) -> Self {
        let log = scratch().join("log");
        let serve = bellglass.args(["serve", "--listen=127.0.0.1:0"]);
        if !options
            .iter()
            .any(|option| option.starts_with("--pool") || option.starts_with("--warm"))
        {
            serve.arg("--pool-max=0");
        }
        if serve.get_envs().all(|(name, _)| name != "BELLGLASS_API_KEY") {
            serve.env("BELLGLASS_API_KEY", KEY);
        }
        serve.args(options).stderr(File::create(&log).unwrap());
        let mut daemon = Self { child: serve.spawn().unwrap(), url: String::new(), log };
        daemon.url = eventually("the daemon", || {
            assert!(daemon.child.try_wait().unwrap().is_none(), "{}", daemon.log());
            daemon
                .events("listening")
                .first()
                .map(|event| event["url"].as_str().unwrap().to_owned())
        });
        daemon
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn events(&self, name: &str) -> Vec<Value> {
        let events = Vec::from_iter(
            self.log().lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()),
        );
        events.into_iter().filter(|event| event["event"] == name).collect()
    }

    pub fn end_with(mut self, signal: Signal) -> Option<i32> {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self.child.wait().unwrap().code()
    }

    /// A series of `/metrics`, without its prefix. One that is absent is 0.
    pub fn metric(&self, series: &str) -> usize {
        let (text, start) =
            (self.ask("GET /metrics", &[], b"").text(), format!("bellglass_{series} "));
        text.lines().find_map(|line| line.strip_prefix(&start)).map_or(0, |it| it.parse().unwrap())
    }

    /// Sends `bytes`, and leaves the connection open.
    pub fn open(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(&self.url["http://".len()..]).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    }

    /// `route` is a method and a path. HTTP/1.0 keeps the reply's body plain.
    pub fn send(&self, route: &str, headers: &[(&str, &str)], body: &[u8]) -> TcpStream {
        self.open(&request(route, headers, body))
    }

    /// For when it may be killed at any moment.
    pub fn try_ask(&self, route: &str, headers: &[(&str, &str)], body: &[u8]) -> Option<Reply> {
        let mut stream = TcpStream::connect(&self.url["http://".len()..]).ok()?;
        stream.write_all(&request(route, headers, body)).ok()?;
        Reply::try_read(stream)
    }

    pub fn ask(&self, route: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        Reply::read(self.send(route, headers, body))
    }

    /// Of the control plane.
    pub fn call(&self, key: &str, route: &str, body: Value) -> Reply {
        self.ask(route, &[("X-API-Key", key)], body.to_string().as_bytes())
    }
}

/// Its VMMs would outlive the test.
impl Drop for Daemon {
    fn drop(&mut self) {
        if self.child.try_wait().unwrap().is_none() {
            self.child.kill().and_then(|()| self.child.wait()).unwrap();
            vmms().into_iter().for_each(|(_, vmm)| _ = kill_process(vmm, Signal::KILL));
        }
    }
}

/// Each VMM that a daemon of this home has started and not cleared away, after its log's id if it has one.
pub fn vmms() -> Vec<(String, Pid)> {
    let jails = fs::read_dir(home().join("serve/jails")).into_iter().flatten().flatten();
    Vec::from_iter(jails.filter_map(|jail| {
        let read = |name| fs::read_to_string(jail.path().join(name)).unwrap_or_default();
        let pid = read("process").lines().nth(1)?.split(' ').next()?.parse().ok()?;
        let note: Value = serde_json::from_str(&read("sandbox.json")).unwrap_or_default();
        Some((note["owners"]["log"].as_str().unwrap_or_default().to_owned(), Pid::from_raw(pid)?))
    }))
}

fn request(route: &str, headers: &[(&str, &str)], body: &[u8]) -> Vec<u8> {
    let headers =
        String::from_iter(headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
    let head = format!("{route} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
    [head.as_bytes(), body].concat()
}

impl Reply {
    pub fn read(stream: TcpStream) -> Self {
        Self::try_read(stream).expect("there is no reply")
    }

    fn try_read(mut stream: TcpStream) -> Option<Self> {
        let mut bytes = Vec::new();
        // A refusal may come with a reset, if the request was not read to its end.
        let _ = stream.read_to_end(&mut bytes);
        let end = bytes.windows(4).position(|it| it == b"\r\n\r\n")?;
        let head = String::from_utf8_lossy(&bytes[..end]).to_lowercase();
        Some(Self { status: head[9..12].parse().unwrap(), head, body: bytes.split_off(end + 4) })
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    /// Its JSON, or `null`, given that it has this status and holds `words`.
    #[track_caller]
    pub fn expect(&self, status: u16, words: &str) -> Value {
        assert!(
            self.status == status && self.text().contains(words),
            "{} {}",
            self.status,
            self.text()
        );
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}
