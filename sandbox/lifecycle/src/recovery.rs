//! Decides what a new daemon does with a sandbox that has a record, from what is left of it.
//!
//! A paused folder appears and disappears in one step, and no client changes a guest while its
//! folder exists. So whenever there is a folder, it holds all that a client has seen.

/// What a daemon has found of a sandbox's jail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JailFinding {
    /// The jail's VMM still exists.
    Alive,
    /// The sandbox has no jail, or its VMM has ended.
    Ended,
    /// No jail names the sandbox, but some jail cannot be read.
    Unknown,
}

/// What a daemon is to do with a sandbox that an earlier one left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecoveryAction {
    /// It destroys any jail, which is left of a pause or a resume, and keeps the sandbox saved.
    KeepSaved,
    /// It adopts the guest.
    Adopt,
    /// It leaves everything where it is, for a daemon that can read more.
    Leave,
    /// It forgets the sandbox, whose memory is lost.
    Forget,
}

impl RecoveryAction {
    /// Chooses the action for a sandbox that has, or lacks, a paused folder.
    pub fn choose(has_folder: bool, jail: JailFinding) -> Self {
        match jail {
            _ if has_folder => Self::KeepSaved,
            JailFinding::Alive => Self::Adopt,
            JailFinding::Unknown => Self::Leave,
            JailFinding::Ended => Self::Forget,
        }
    }
}
