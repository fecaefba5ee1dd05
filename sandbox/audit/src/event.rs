//! All that a log can say. Within a format, types and fields are only ever added.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Observer, Position, SandboxId, Text, Timestamp};

/// A field that is `None` is `null`, or may be missing in a log from before it was added.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
pub enum Event {
    /// Always the first. Without `keep_days`, the log is kept for ever.
    #[serde(rename = "log.opened")]
    LogOpened { format: u32, sandbox: SandboxId, key: String, keep_days: Option<u32> },
    #[serde(rename = "log.checkpoint")]
    Checkpoint,
    /// The writer died. The records after `signed_through` were signed only now.
    #[serde(rename = "log.recovered")]
    Recovered { signed_through: u64, torn: Option<Text> },
    /// The log could not be written from `since` until this record, and refused every record.
    #[serde(rename = "log.refused")]
    RecordsRefused { since: Timestamp, reason: Text },
    /// The last record of a full segment. The log goes on in the segment with this number.
    #[serde(rename = "log.rolled")]
    Rolled { segment: u32 },
    /// The first record of each segment after the first. It repeats what a writer needs from the
    /// earlier segments, so that carrying on with a log reads only its last one.
    #[serde(rename = "log.continued")]
    Continued {
        segment: u32,
        sandbox: SandboxId,
        keep_days: Option<u32>,
        previous_hash: String,
        /// The last `sandbox.pausing` record so far.
        pausing: Option<Position>,
    },

    #[serde(rename = "sandbox.created")]
    Created {
        birth: Birth,
        /// The record in which the sandbox that this one was copied from says so.
        ancestor: Option<Ancestor>,
        template: String,
        generation: Option<String>,
        cpus: u8,
        memory_mib: u32,
        jailed: bool,
        emulated: bool,
        limits: Value,
        policy: Value,
    },
    #[serde(rename = "sandbox.forked")]
    Forked { children: Vec<SandboxId> },
    /// Comes before the snapshot, which may yet fail.
    #[serde(rename = "sandbox.pausing")]
    Pausing,
    #[serde(rename = "sandbox.paused")]
    Paused,
    #[serde(rename = "sandbox.resumed")]
    Resumed { policy: Value },
    /// Its guest outlived a daemon, and the next one has taken charge of it.
    #[serde(rename = "sandbox.adopted")]
    Adopted { policy: Value },
    /// Comes before a snapshot that other sandboxes may start from.
    #[serde(rename = "sandbox.saved")]
    Saved { snapshot: String },
    /// Comes before its policy is replaced.
    #[serde(rename = "sandbox.policy")]
    PolicyChanged { policy: Value },
    #[serde(rename = "sandbox.limit")]
    Limit { limit: String, command: Option<u64>, by_guest: bool },
    /// Always the last.
    #[serde(rename = "sandbox.ended")]
    Ended { reason: EndReason, detail: Option<Text> },

    /// Comes before the guest hears of it. `command` is the number of this record.
    #[serde(rename = "command.requested")]
    CommandRequested {
        argv: Vec<Text>,
        dir: Text,
        user: Option<Text>,
        /// Names only.
        env: Vec<Text>,
        terminal: bool,
        time_limit_ms: Option<u64>,
        #[serde(default)]
        kind: CommandKind,
    },
    #[serde(rename = "command.started")]
    CommandStarted { command: u64, pid: u32 },
    #[serde(rename = "command.output")]
    Output {
        command: u64,
        stream: Stream,
        data: Text,
        /// Where `data` ends in the guest's stream. Only the daemon's commands have it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        source: Option<OutputSource>,
    },
    /// No more of this command's output is kept.
    #[serde(rename = "command.output_capped")]
    OutputCapped { command: u64 },
    #[serde(rename = "command.signalled")]
    Signalled { command: u64, signal: i32 },
    /// Exactly one of `status`, `signal`, `timed_out` and `error` says how.
    #[serde(rename = "command.ended")]
    CommandEnded {
        command: u64,
        status: Option<u8>,
        signal: Option<u8>,
        timed_out: bool,
        error: Option<Text>,
        stdin_bytes: u64,
        stdout_bytes: u64,
        stderr_bytes: u64,
    },

    /// `program` numbers each `execve` in the guest, and `parent` is the program that the caller
    /// was running, or was forked from. A command's first program has none.
    #[serde(rename = "program.started")]
    ProgramStarted {
        at: Timestamp,
        program: u64,
        parent: Option<u64>,
        pid: u32,
        ppid: u32,
        uid: u32,
        euid: u32,
        path: Text,
        dir: Text,
        argv: Vec<Text>,
        argv_cut: bool,
    },
    /// Exactly one of `status`, `signal` and `replaced_by` says how.
    #[serde(rename = "program.ended")]
    ProgramEnded {
        at: Timestamp,
        program: u64,
        status: Option<u8>,
        signal: Option<u8>,
        replaced_by: Option<u64>,
        duration_us: Option<u64>,
    },
    /// A file as it was when a program closed it.
    #[serde(rename = "file.accessed")]
    FileAccessed {
        at: Timestamp,
        program: u64,
        pid: u32,
        access: Access,
        path: Text,
        size: u64,
        sha256: Option<String>,
        deleted: bool,
    },
    #[serde(rename = "guest.events_lost")]
    EventsLost { count: u64 },

    /// The host is about to work on the guest's files. `request` is the number of this record.
    #[serde(rename = "files.requested")]
    FilesRequested {
        operation: String,
        path: Text,
        to: Option<Text>,
        user: Option<Text>,
        host_path: Option<Text>,
    },
    #[serde(rename = "transfer.file")]
    FileTransferred {
        request: u64,
        direction: Direction,
        path: Text,
        size: u64,
        sha256: Option<String>,
    },
    #[serde(rename = "transfer.ended")]
    TransferEnded { request: u64, direction: Direction, files: u64, bytes: u64, complete: bool },

    /// Comes before a name goes to the host's resolver, for a lookup or for a connection.
    #[serde(rename = "net.resolving")]
    Resolving { name: Text },
    /// The sandbox's network stack has stopped, and the sandbox runs on without a network.
    #[serde(rename = "net.failed")]
    NetworkFailed { error: Text },
    /// `denied` says why, here and below.
    #[serde(rename = "net.lookup")]
    Lookup {
        name: Text,
        record_type: String,
        addresses: Vec<IpAddr>,
        denied: Option<Text>,
        error: Option<Text>,
    },
    /// Comes before the host dials. `connection` is the number of this record.
    #[serde(rename = "net.dial")]
    Dial { name: Option<Text>, addresses: Vec<IpAddr>, port: u16, proxied: bool },
    /// A connection that has ended or was denied, or a packet of another protocol.
    #[serde(rename = "net.connection")]
    Connection {
        connection: Option<u64>,
        protocol: String,
        name: Option<Text>,
        address: Option<IpAddr>,
        port: u16,
        sent_bytes: u64,
        received_bytes: u64,
        duration_us: u64,
        denied: Option<Text>,
        error: Option<Text>,
    },
    /// Comes before the request is passed on, wherever the host can read requests.
    #[serde(rename = "net.request")]
    Request {
        connection: u64,
        host: Text,
        port: u16,
        method: Text,
        path: Text,
        denied: Option<Text>,
    },

    /// Comes before a request from outside is passed to a port of the guest's. `request` is the
    /// number of this record.
    #[serde(rename = "port.requested")]
    PortRequested { port: u16, method: Text, path: Text },
    /// The counts are of bodies, and of all that followed an upgrade.
    #[serde(rename = "port.answered")]
    PortAnswered { request: u64, status: Option<u16>, bytes_in: u64, bytes_out: u64 },

    /// `grant` is the number of this record. `command` is 0 for a sandbox's header rules.
    #[serde(rename = "secret.granted")]
    SecretGranted { secret: String, command: u64, delivery: String, hosts: Vec<String> },
    #[serde(rename = "secret.used")]
    SecretUsed { secret: String, grant: u64, connection: u64, host: Text, header: String },
    #[serde(rename = "secret.renewed")]
    SecretRenewed { secret: String, grant: u64, new_value: bool },
    /// With `leaked_to`, the placeholder was on its way there.
    #[serde(rename = "secret.revoked")]
    SecretRevoked { secret: String, grant: u64, reason: Text, leaked_to: Option<Text> },
    /// The policy's command to revoke a minted value has run.
    #[serde(rename = "secret.retired")]
    SecretRetired { secret: String, grant: u64, error: Option<Text> },

    #[serde(rename = "model.call")]
    ModelCall {
        connection: u64,
        host: Text,
        path: Text,
        status: u16,
        /// `openai` or `anthropic`, if the reply was in either's format.
        format: Option<String>,
        model: Option<Text>,
        streamed: bool,
        /// Whether the whole of a successful reply was seen and understood, with all its tool calls.
        complete: bool,
        /// All tokens of the prompt, among them those read from the cache and written to it.
        input_tokens: Option<u64>,
        output_tokens: Option<u64>,
        cache_read_tokens: Option<u64>,
        cache_write_tokens: Option<u64>,
        tool_calls: Vec<ToolCall>,
        duration_us: u64,
    },

    /// A type from a later release.
    #[serde(other, skip_serializing)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Birth {
    Booted,
    /// From its template's snapshot.
    Restored,
    Forked,
    /// From a paused sandbox whose log could not be carried on.
    Resumed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CommandKind {
    /// One that was running already when the sandbox was resumed, forked or adopted. Only the guest
    /// says what it is.
    Inherited,
    /// Code for an interpreter. `argv` has its language and its text.
    Cell,
    #[default]
    #[serde(other)]
    Program,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ancestor {
    pub sandbox: SandboxId,
    pub seq: u64,
    pub hash: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndReason {
    /// Its owner had no more use for it.
    Stopped,
    /// A signal to its owner cut it short.
    Interrupted,
    /// It did not start.
    Failed,
    /// The guest powered off or crashed, or the VMM died.
    GuestEnded,
    /// A record could not be written.
    LogFailed,
    /// Its owner died, and a later command closed the log.
    Abandoned,
    #[serde(other)]
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Stdout,
    Stderr,
}

/// A place in a command's stream. It lets the next host skip what the guest sends again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutputSource {
    /// The guest's id for the command, which stays the same across pauses.
    pub id: u64,
    /// How many bytes the command had written to the stream, before redaction.
    pub end: u64,
}

/// How the file had been opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Access {
    Read,
    Write,
    ReadWrite,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    In,
    Out,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolCall {
    pub name: Text,
    /// As the model wrote them, unless they were too long.
    pub arguments: Option<Text>,
}

impl Event {
    pub fn observer(&self) -> Observer {
        match self {
            Self::CommandRequested { kind: CommandKind::Inherited, .. }
            | Self::CommandStarted { .. }
            | Self::Output { .. }
            | Self::CommandEnded { timed_out: false, error: None, .. }
            | Self::ProgramStarted { .. }
            | Self::ProgramEnded { .. }
            | Self::FileAccessed { .. }
            | Self::EventsLost { .. }
            | Self::Limit { by_guest: true, .. } => Observer::Guest,
            _ => Observer::Host,
        }
    }

    /// These, and no others, carry a signature.
    pub(crate) fn is_signed(&self) -> bool {
        matches!(
            self,
            Self::Checkpoint
                | Self::RecordsRefused { .. }
                | Self::Rolled { .. }
                | Self::Continued { .. }
                | Self::Paused
                | Self::Ended { .. }
        )
    }
}
