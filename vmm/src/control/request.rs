//! What can be asked of the VMM, sorted by the phase in which it is legal.

use std::io;
use std::path::PathBuf;

use serde_json::Value;

use crate::config::{self, Invalid};
use crate::x86::i8042::NotListening;
use crate::{blueprint, mmds, snapshot, vm};

#[derive(Debug)]
pub enum Request {
    /// Before the VM starts.
    Configure(Setting),
    /// Before the VM starts.
    Start,
    /// In place of configuring and starting.
    LoadSnapshot(config::SnapshotLoad),
    /// While it is running or paused.
    Operate(Operation),
    /// At any time.
    Query(Query),
    /// At any time.
    PutMetadata(Value),
    /// At any time.
    PatchMetadata(Value),
}

#[derive(Debug)]
pub enum Setting {
    Logger(config::Logger),
    Metrics(config::Metrics),
    Serial(config::Serial),
    Machine(config::Machine),
    MachinePatch(config::MachinePatch),
    Cpu(config::CpuConfig),
    Boot(config::BootSource),
    Drive(config::Drive),
    Nic(config::Nic),
    Vsock(config::Vsock),
    Entropy(config::Entropy),
    Balloon(config::Balloon),
    Mmds(config::Mmds),
}

#[derive(Debug)]
pub enum Operation {
    Pause,
    Resume,
    CreateSnapshot(config::SnapshotCreate),
    CtrlAltDel,
    FlushMetrics,
    PatchDrive(config::DrivePatch),
    PatchNic(config::NicPatch),
    ResizeBalloon { amount_mib: u32 },
    SetStatisticsInterval { seconds: u16 },
    ReadStatistics,
}

#[derive(Debug)]
pub enum Query {
    Instance,
    Version,
    Machine,
    Everything,
    Balloon,
    Metadata,
}

/// Reads give a document, and writes nothing.
pub type Reply = Result<Option<Value>, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    // Clients match these two texts.
    #[error("The requested operation is not supported after starting the microVM.")]
    AlreadyStarted,
    #[error("The requested operation is not supported before starting the microVM.")]
    NotStarted,
    #[error("the VM has ended")]
    Ended,
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error(transparent)]
    File(#[from] config::FileError),
    #[error(transparent)]
    Blueprint(#[from] blueprint::Error),
    #[error(transparent)]
    Vm(#[from] vm::Error),
    #[error(transparent)]
    Snapshot(#[from] snapshot::Error),
    /// This one ends the process, as clients expect.
    #[error("cannot load the snapshot: {0}")]
    Load(Box<Error>),
    #[error("cannot hand the guest's memory to the page fault handler at {0:?}: {1}")]
    Handler(PathBuf, io::Error),
    #[error(transparent)]
    Metadata(#[from] mmds::Error),
    #[error(transparent)]
    Keyboard(#[from] NotListening),
}
