//! The messages. A variant's position is its tag on the wire, so enums grow only at the end.

use std::fmt;
use std::net::Ipv4Addr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Batch, Change, FileRequest, JournalRequest, Piece};

/// The one message that the agent sends on a connection of its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Greeting {
    Ready(Ready),
    /// The guest could not be set up, and is about to power off.
    Failed(String),
}

/// Two readings of the guest's monotonic clock. In the first greeting, their difference is the
/// agent's share of the boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ready {
    pub init_at: Duration,
    pub ready_at: Duration,
}

/// The host's first message on a connection. Each may be answered by [`Event::Failed`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Answered by [`Event::Started`], output, and [`Event::Exited`].
    Exec(Exec),
    /// [`Control::Signal`] for a command of another connection. Answered by [`Event::Done`].
    Signal { id: u64, signal: i32 },
    /// [`Control::Kill`] for a command of another connection, or for what a command that has
    /// exited left running. Answered by [`Event::Done`].
    Kill { id: u64 },
    /// Kills every command and flushes the disks, answers [`Event::Done`], and powers off.
    Shutdown,
    /// Answered by [`Event::Done`].
    Refresh(Refresh),
    /// Answered by [`Event::Done`]. When this connection ends, the agent sends another
    /// [`Greeting`]. A restore ends every connection, so a host that holds this one open during a
    /// snapshot hears from each guest that is restored from it.
    GreetAgain,
    /// The host follows it with [`Piece`]s, if the operation takes any.
    File(FileRequest),
    /// Takes the tmpfs off `/run`, where an image may have folders that its programs expect.
    /// Answered by [`Event::Done`].
    UncoverRun,
    /// Answered by [`Event::JournalAt`], and then by an [`Event::Journal`] whenever there is news
    /// and the last has been logged. It ends any earlier such connection.
    Journal(JournalRequest),
    /// Brings up `eth0`, with the gateway for its resolver. Answered by [`Event::Done`].
    JoinNetwork { address: Ipv4Addr, gateway: Ipv4Addr },
    /// Stores a certificate authority, in PEM. Answered by [`Event::Done`].
    Trust(String),
    /// [`Request::Exec`], with files that only this command sees, and only until it exits. Other
    /// unprivileged commands cannot inspect it, so a command with only placeholders uses this too.
    ExecWithSecrets(Exec, Vec<SecretValue>),
    /// Connects to a TCP port of the guest's. After [`Event::Done`] the connection carries that one's
    /// bytes, and the host speaks first.
    Dial { port: u16 },
    /// Answered by [`Event::Usage`].
    Usage,
    /// The form of [`Request::StartKept`] that only an agent of revision 1 takes. That agent keeps
    /// no output that it has sent.
    ExecLabelled { exec: Exec, secrets: Vec<SecretValue>, label: String },
    /// The form of [`Request::ReclaimKept`] that only an agent of revision 1 takes. It sends no
    /// [`Event::Replay`].
    Reclaim { after: u64 },
    /// Answered by [`Event::Revision`]. An agent of revision 1 knows no request from here on.
    Revision,
    /// Starts a command that waits for [`Request::ReclaimKept`] when its connection ends. Its input
    /// stays open, its output is kept until [`Control::Acknowledge`], and its exit until
    /// [`Control::Forget`]. With `secrets`, it is as [`Request::ExecWithSecrets`].
    StartKept { exec: Exec, secrets: Option<Vec<SecretValue>>, label: String },
    /// Moves to this connection the kept command with the lowest id above `after`. Answered by
    /// [`Event::Reclaimed`], [`Event::Replay`] and its events, or by [`Event::Done`] if there is none.
    ReclaimKept { after: u64 },
    /// Answered by [`Event::Label`], with the label of that kept command.
    Label { id: u64 },
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecretValue {
    pub name: String,
    #[serde(with = "serde_bytes")]
    pub value: Vec<u8>,
    /// As well as in its file.
    pub in_environment: bool,
}

impl fmt::Debug for SecretValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SecretValue").field("name", &self.name).finish_non_exhaustive()
    }
}

/// What a guest cannot know by itself, least of all one that was restored from a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refresh {
    /// Mixed into the kernel's pool, from which its generator is then reseeded.
    pub entropy: [u8; 32],
    /// The time since the Unix epoch.
    pub wall_clock: Duration,
    /// Without one, the guest stays who it was.
    pub identity: Option<Identity>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub hostname: String,
    pub machine_id: u128,
}

/// A command to run. It outlives its connection.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exec {
    /// The program, looked up in the command's own `PATH`, and its arguments.
    pub argv: Vec<Vec<u8>>,
    /// Names and values, laid over defaults for `PATH`, `HOME`, `USER` and a terminal's `TERM`.
    pub env: Vec<(Vec<u8>, Vec<u8>)>,
    /// The working directory, `/` by default.
    pub dir: Option<Vec<u8>>,
    /// `USER` or `USER:GROUP`, each a name or a number. Root by default.
    pub user: Option<String>,
    /// Runs the command on a terminal, all of whose output is [`Event::Stdout`].
    pub terminal: Option<TerminalSize>,
    /// Kills the command and all its descendants after this long.
    pub time_limit: Option<Duration>,
}

impl Exec {
    pub fn new(argv: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Self {
        Self { argv: argv.into_iter().map(Into::into).collect(), ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}

/// What the host may send after [`Request::Exec`], without waiting for [`Event::Started`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Control {
    /// Bytes for standard input, within [`INPUT_WINDOW`](crate::INPUT_WINDOW).
    Input(#[serde(with = "serde_bytes")] Vec<u8>),
    /// Closes standard input after the bytes sent so far. On a terminal, types end-of-file.
    InputEnd,
    Resize(TerminalSize),
    /// Sends a Linux signal to the command's process group, or its terminal's foreground group.
    Signal(i32),
    /// Kills the command and all its descendants.
    Kill,
    /// The reader of this stream has gone: the command's next write to it raises `SIGPIPE`.
    /// A terminal hangs up instead.
    CloseOutput(Stream),
    /// Lets the agent drop the output of a kept command that has been delivered.
    Acknowledge(Receipt),
    /// Lets the agent drop all that it has of a kept command. Answered by [`Event::Done`].
    Forget,
}

/// How far the host has come with a kept command's output. The agent gives the last one to the next
/// host. Each position counts the bytes of a stream from the command's start, stdout first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    /// The output before these positions has been sent to a client, or dropped.
    pub delivered: [u64; 2],
    /// The output before these positions is in the audit log, or past the log's cap.
    pub logged: [u64; 2],
    /// Some output was dropped, and no client has been told yet.
    pub has_dropped: bool,
    /// A client is reading the output, and will want the rest.
    pub has_client: bool,
}

/// Says where the output that follows a reclaim begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replay {
    /// The position of the next byte of each stream.
    pub start: [u64; 2],
    pub receipt: Receipt,
    pub has_exited: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// What the agent answers. `Done` and `Failed` are final, and so is `Exited` unless the command is kept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// The program has been executed. Unlike a `pid`, an `id` is never used again.
    Started {
        id: u64,
        pid: u32,
    },
    Stdout(#[serde(with = "serde_bytes")] Vec<u8>),
    Stderr(#[serde(with = "serde_bytes")] Vec<u8>),
    /// This many bytes of input have left the window. Once the command has closed its standard
    /// input, no more do.
    InputTaken(u32),
    /// The command's first process has ended, and all that it wrote has been sent.
    Exited(Exit),
    Done,
    Failed(Failure),
    Piece(Piece),
    Changed(Change),
    /// Comes just before [`Event::Exited`].
    RanOut(Shortage),
    Journal(Batch),
    /// All that has happened so far is in the journal up to this position. While a host takes the
    /// journal, this also comes before each [`Event::Exited`].
    JournalAt(u64),
    Usage(Usage),
    Reclaimed(Reclaimed),
    Revision(u32),
    Replay(Replay),
    Label(String),
}

impl Event {
    pub fn output(stream: Stream, bytes: Vec<u8>) -> Self {
        match stream {
            Stream::Stdout => Self::Stdout(bytes),
            Stream::Stderr => Self::Stderr(bytes),
        }
    }
}

/// Times are in hundredths of a second since the boot, for all CPUs together. Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub busy_time: u64,
    pub idle_time: u64,
    pub memory: u64,
    pub memory_used: u64,
    pub memory_cached: u64,
    pub disk: u64,
    pub disk_used: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reclaimed {
    pub id: u64,
    pub pid: u32,
    pub label: String,
    /// How long it has run, by the guest's clock.
    pub age: Duration,
    pub takes_input: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Shortage {
    /// While the command ran, the kernel killed a process to free memory.
    Memory,
    /// The private disk was full when the command ended.
    Disk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Code(u8),
    Signal(u8),
    TimedOut,
}

impl Exit {
    /// The status that a shell, or `timeout`, would give.
    pub fn status(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => signal.saturating_add(128),
            Self::TimedOut => 124,
        }
    }
}

/// Why a request was not carried out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    pub message: String,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// The status that a shell would give, or 125 where the program is not to blame.
    pub fn status(&self) -> u8 {
        match self.kind {
            FailureKind::NotFound => 127,
            FailureKind::NotExecutable => 126,
            _ => 125,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// There is no such program.
    NotFound,
    NotExecutable,
    BadUser,
    BadDirectory,
    /// No process of the command with that id is left.
    NoSuchCommand,
    /// The host broke the protocol, or asked for something that this agent does not know.
    BadRequest,
    /// The guest ran out of something, or a system call failed.
    System,
    NoSuchFile,
    /// The name is taken, or the folder is not empty.
    FileExists,
    Denied,
    /// A folder where a file is needed, or the like.
    WrongFileType,
    DiskFull,
}
