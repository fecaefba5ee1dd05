//! Sums a whole log up in a few lines, for the top of `audit show` and the first view of the page.

use std::collections::BTreeMap;

use bellglass_audit::{Direction, Event, SandboxId, Timestamp};
use serde::Serialize;

use crate::describe::{peer, shape, string, text};
use crate::units::{count, duration, size};
use crate::{Concern, Entry};

/// The most lines that a panel lists.
const PANEL_LINES: usize = 200;

/// The most hosts, models or secrets that are counted apart. A guest can make up any number.
const MOST_NAMES: usize = 10_000;
const OTHERS: &str = "(all others)";

/// The totals of a log, which grow as its entries are added.
#[derive(Default)]
pub struct Overview {
    pub sandbox: Option<SandboxId>,
    pub concerns: BTreeMap<Concern, u64>,
    span: Option<(Timestamp, Timestamp)>,
    origin: Vec<(&'static str, String)>,
    end: Option<String>,
    records: u64,
    commands: u64,
    programs: u64,
    forks: u64,
    lost_events: u64,
    /// The bytes sent, the bytes received and the denials, for each host.
    hosts: BTreeMap<String, [u64; 3]>,
    /// The calls, the tokens in and the tokens out, for each model.
    models: BTreeMap<String, [u64; 3]>,
    /// The uses and the leaks of each secret.
    secrets: BTreeMap<String, [u64; 2]>,
    /// The files and the bytes that were copied in, and those that were copied out.
    transfers: [[u64; 2]; 2],
    files: Vec<Line>,
}

/// One titled list of the overview, such as its hosts.
#[derive(Serialize)]
pub struct Panel {
    pub title: &'static str,
    pub total: String,
    pub lines: Vec<Line>,
    pub left_out: u64,
}

/// One line of a [`Panel`].
#[derive(Clone, Serialize)]
pub struct Line {
    name: String,
    detail: String,
    alarming: bool,
}

impl Overview {
    /// Counts the next entry of the log.
    pub fn add(&mut self, entry: &Entry) {
        let event = &entry.record.event;
        let time = entry.record.time;
        self.sandbox = entry.sandbox;
        self.records += 1;
        let first_time = self.span.map_or(time, |(first, _)| first);
        self.span = Some((first_time, time));
        if let Some(concern) = entry.description.concern {
            *self.concerns.entry(concern).or_default() += 1;
        }
        let denials = u64::from(entry.description.concern == Some(Concern::Denied));
        let mut host = |name, more| add_counts(counts_of(&mut self.hosts, name), more);
        match event {
            Event::Created { template, generation, ancestor, .. } if self.origin.is_empty() => {
                let mut template = string(template);
                if let Some(generation) = generation {
                    template += &format!(", generation {}", string(generation));
                }
                self.origin.push(("Template", template));
                if let Some(shape) = shape(event) {
                    self.origin.push(("Shape", shape));
                }
                if let Some(ancestor) = ancestor {
                    let place = format!("{}, at its record {}", ancestor.sandbox, ancestor.seq);
                    self.origin.push(("Ancestor", place));
                }
            }
            Event::Ended { .. } | Event::Paused => {
                self.end = Some(entry.description.summary.clone())
            }
            Event::Resumed { .. } => self.end = None,
            Event::Forked { children } => self.forks += children.len() as u64,
            Event::CommandRequested { .. } => self.commands += 1,
            Event::ProgramStarted { .. } => self.programs += 1,
            Event::EventsLost { count } => {
                self.lost_events = self.lost_events.saturating_add(*count)
            }
            Event::Lookup { name, .. } | Event::Request { host: name, .. } => {
                host(text(name), [0, 0, denials]);
            }
            Event::Dial { name, addresses, .. } => {
                host(peer(name.as_ref(), addresses.first()), [0; 3])
            }
            Event::Connection { name, address, sent_bytes, received_bytes, .. } => {
                host(
                    peer(name.as_ref(), address.as_ref()),
                    [*sent_bytes, *received_bytes, denials],
                );
            }
            Event::ModelCall { model, host, input_tokens, output_tokens, .. } => add_counts(
                counts_of(&mut self.models, text(model.as_ref().unwrap_or(host))),
                [1, input_tokens.unwrap_or(0), output_tokens.unwrap_or(0)],
            ),
            Event::SecretGranted { secret, .. } => self.secret(secret, [0, 0]),
            Event::SecretUsed { secret, .. } => self.secret(secret, [1, 0]),
            Event::SecretRevoked { secret, leaked_to: Some(_), .. } => self.secret(secret, [0, 1]),
            Event::FileTransferred { direction, path, size: bytes, .. } => {
                let is_out = *direction == Direction::Out;
                add_counts(&mut self.transfers[usize::from(is_out)], [1, *bytes]);
                if self.files.len() < PANEL_LINES {
                    let detail = format!("{} {}", size(*bytes), if is_out { "out" } else { "in" });
                    self.files.push(Line { name: text(path), detail, alarming: false });
                }
            }
            _ => {}
        }
    }

    fn secret(&mut self, name: &str, more: [u64; 2]) {
        add_counts(counts_of(&mut self.secrets, string(name)), more);
    }

    /// Returns the facts about the sandbox as a whole, each with its label.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let mut facts = self.origin.clone();
        if let Some((first, last)) = self.span {
            let length = duration(last.0.saturating_sub(first.0) / 1000);
            facts.push(("Began", first.to_string()));
            let end = self.end.as_deref().unwrap_or("none yet");
            facts.push(("End", format!("{end}, after {length}")));
        }
        let mut activity = vec![
            count(self.records, "record"),
            count(self.commands, "command"),
            count(self.programs, "program"),
        ];
        if self.forks > 0 {
            activity.push(count(self.forks, "fork"));
        }
        if self.lost_events > 0 {
            activity.push(count(self.lost_events, "lost event"));
        }
        facts.push(("Activity", activity.join(", ")));
        facts
    }

    /// Returns the panels of hosts, secrets, models and files.
    pub fn panels(&self) -> [Panel; 4] {
        let [[files_in, bytes_in], [files_out, bytes_out]] = self.transfers;
        let files = Panel {
            title: "Files",
            total: format!(
                "{files_in} in ({}), {files_out} out ({})",
                size(bytes_in),
                size(bytes_out)
            ),
            lines: self.files.clone(),
            left_out: files_in + files_out - self.files.len() as u64,
        };
        let hosts = panel("Hosts", "host", &self.hosts, |[sent, received, denials]| {
            let mut parts = Vec::new();
            if denials == 0 || sent > 0 || received > 0 {
                parts.push(format!("↑ {} ↓ {}", size(sent), size(received)));
            }
            if denials > 0 {
                parts.push(count(denials, "denial"));
            }
            (parts.join(", "), denials > 0)
        });
        let secrets = panel("Secrets", "secret", &self.secrets, |[uses, leaks]| {
            (format!("{}, {}", count(uses, "use"), count(leaks, "leak")), leaks > 0)
        });
        let models = panel("Models", "model", &self.models, |[calls, input, output]| {
            (format!("{}, {input} tokens in, {output} out", count(calls, "call")), false)
        });
        [hosts, secrets, models, files]
    }
}

/// Makes a panel with a line for each name. `describe` gives the words for some counts, and whether
/// they are alarming.
fn panel<const N: usize>(
    title: &'static str,
    noun: &str,
    counts: &BTreeMap<String, [u64; N]>,
    describe: fn([u64; N]) -> (String, bool),
) -> Panel {
    let mut sum = [0; N];
    let mut lines = Vec::new();
    for (name, counts) in counts {
        add_counts(&mut sum, *counts);
        let (detail, alarming) = describe(*counts);
        lines.push(Line { name: name.clone(), detail, alarming });
    }
    lines.sort_by_key(|line| !line.alarming);
    lines.truncate(PANEL_LINES);
    let at_least = if counts.len() > MOST_NAMES { "at least " } else { "" };
    let total = format!("{at_least}{}: {}", count(counts.len() as u64, noun), describe(sum).0);
    Panel { title, total, left_out: (counts.len() - lines.len()) as u64, lines }
}

fn counts_of<const N: usize>(all: &mut BTreeMap<String, [u64; N]>, name: String) -> &mut [u64; N] {
    let has_room = all.len() < MOST_NAMES || all.contains_key(&name);
    all.entry(if has_room { name } else { OTHERS.to_owned() }).or_insert([0; N])
}

fn add_counts<const N: usize>(sums: &mut [u64; N], more: [u64; N]) {
    for (sum, more) in sums.iter_mut().zip(more) {
        *sum = sum.saturating_add(more);
    }
}
