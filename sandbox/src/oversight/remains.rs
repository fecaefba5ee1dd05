//! What is left of a sandbox's oversight when its daemon is killed: its log, and what that says.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::BufReader;

use anyhow::{Context, Result, ensure};
use bellglass_audit::{EndReason, Event, Log, Reader, Record, SandboxId, Store};
use bellglass_egress::{Bindings, rebind};
use bellglass_policy::{Delivery, Name};

use super::journal::Mark;
use crate::Policy;

const WHY: &str = "the daemon died";

pub struct Remains {
    pub(super) log: Log,
    pub(super) bindings: Bindings,
    pub(super) last_logged: Option<Mark>,
}

/// Of the time since the guest was last started.
#[derive(Default)]
struct Recollection {
    /// How much each command that has no end has written, to stdout and to stderr.
    commands: BTreeMap<u64, [u64; 2]>,
    grants: BTreeSet<(u64, String)>,
    has_held_value: bool,
    names: Vec<Name>,
    last_logged: Option<Mark>,
}

impl Remains {
    /// Takes over the log, and closes in it what the death cut off. `bindings` are those that the guest
    /// started with. Blocks.
    pub fn gather(
        store: &Store,
        id: SandboxId,
        policy: &Policy,
        bindings: Bindings,
    ) -> Result<Self> {
        let log =
            store.take_over(id, policy.audit.terms)?.context("its log is closed or damaged")?;
        let gather = || {
            let past =
                Recollection::read(Reader::new(BufReader::new(File::open(store.path(id))?)))?;
            log.write_all(past.loose_ends())?;
            // The value went with the daemon, and so could no longer be redacted.
            ensure!(!past.has_held_value, "it has held a secret's real value");
            log.write(Event::Adopted { policy: policy.summary() })?;
            Ok(past)
        };
        let past = gather().inspect_err(|error| {
            let _ = log.end(EndReason::Abandoned, Some(format!("{error:#}").into()));
        })?;
        Ok(Self { log, bindings: rebind(bindings, &past.names), last_logged: past.last_logged })
    }
}

impl Recollection {
    fn read(mut log: Reader<BufReader<File>>) -> Result<Self> {
        let mut past = Self::default();
        while let Some((record, _)) = log.next_record()? {
            past.add(record);
        }
        Ok(past)
    }

    fn add(&mut self, Record { seq, event, .. }: Record) {
        self.last_logged = Mark::of(&event).or(self.last_logged);
        match event {
            Event::Resumed { .. } => *self = Self::default(),
            Event::CommandRequested { .. } => _ = self.commands.insert(seq, [0; 2]),
            Event::Output { command, stream, data, .. } => {
                let written = self.commands.get_mut(&command);
                written.into_iter().for_each(|it| it[stream as usize] += data.0.len() as u64);
            }
            Event::CommandEnded { command, .. } => _ = self.commands.remove(&command),
            Event::SecretGranted { secret, delivery, .. } => {
                self.has_held_value |=
                    [Delivery::File, Delivery::Variable].map(Delivery::name).contains(&&*delivery);
                self.grants.insert((seq, secret));
            }
            Event::SecretRevoked { secret, grant, .. } => _ = self.grants.remove(&(grant, secret)),
            Event::Lookup { name, record_type, addresses, denied: None, error: None }
                if record_type == "A" && !addresses.is_empty() =>
            {
                self.names.extend(name.lossy().parse::<Name>());
            }
            _ => {}
        }
    }

    fn loose_ends(&self) -> impl Iterator<Item = Event> {
        let grants = self.grants.iter().cloned().map(|(grant, secret)| Event::SecretRevoked {
            secret,
            grant,
            reason: WHY.into(),
            leaked_to: None,
        });
        grants.chain(self.commands.iter().map(|(&command, &[stdout_bytes, stderr_bytes])| {
            Event::CommandEnded {
                command,
                status: None,
                signal: None,
                timed_out: false,
                error: Some(WHY.into()),
                stdin_bytes: 0,
                stdout_bytes,
                stderr_bytes,
            }
        }))
    }
}
