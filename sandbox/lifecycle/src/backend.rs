//! The effects that a sandbox's owner asks for: on its VM, its paused folder and its record.
//!
//! The owner decides what happens and in which order, and a [`Backend`] only carries out each step.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use bellglass_audit::Timestamp;
use bellglass_core::{ResumeOptions, SaveMode};

use crate::event::{Event, PauseCause, Refusal, ResumeCause};
use crate::schedule::Record;

/// A future whose type is hidden.
pub type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// Something that is held until it is dropped, such as a turn or a part of a cap.
pub type Guard = Box<dyn Send>;

/// What a sandbox takes of its project's caps and of the host's.
pub struct Shares {
    /// Its place among the project's sandboxes.
    pub slot: Guard,
    /// Its memory and its vCPUs, which a paused sandbox gives up.
    pub compute: Option<Guard>,
}

/// The world outside the lifecycle, as one sandbox sees it.
///
/// A back end reports its own failures to the operator, so an owner may drop an error. A step that
/// fails must leave the sandbox as it was. The methods that are not `async` must not block.
pub trait Backend: Send + Sync + 'static {
    /// What is stored about the sandbox.
    type Record: Record;
    /// A running guest. Dropping it destroys the guest and its disk.
    type Vm: Send + Sync + 'static;
    /// What requests use of a running guest. It does not keep the guest alive.
    type Live: Clone + Send + Sync + 'static;
    /// A guest that has outlived an earlier daemon. Dropping it leaves the guest running.
    type Orphan: Send + Sync + 'static;
    /// Proof that a guest has been saved and has stopped.
    type Saved: Send + 'static;
    /// All that a restore needs and has had to wait for.
    type ResumePlan: Send + 'static;
    /// Why a step or a command failed.
    type Error: From<Refusal> + Clone + Send + Sync + 'static;

    /// Returns the time on the wall clock, in which deadlines are stored.
    fn now(&self) -> Timestamp;

    /// Returns how long a sandbox may run after a create or a resume.
    fn max_lifetime(&self) -> Duration;

    /// Tells the operator of a change.
    fn announce(&self, event: Event<Self::Error>);

    /// Says whether the daemon has begun to stop.
    fn is_draining(&self) -> bool;

    /// Keeps a drain from finishing while a guest starts. It fails once a drain has begun.
    fn shutdown_guard(&self) -> Result<Guard, Self::Error>;

    /// Stores the record of a new sandbox, and then makes its guest adoptable.
    fn register(
        &self,
        vm: &Arc<Self::Vm>,
        record: &Arc<Self::Record>,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Replaces the stored record. The change outlasts a crash, but not yet a power cut.
    fn write_record(
        &self,
        record: &Arc<Self::Record>,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Waits until the stored record would outlast a power cut.
    fn sync_record(&self) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Deletes the stored record. If that fails, the next daemon clears it away.
    fn remove_record(&self) -> impl Future<Output = ()> + Send;

    /// Takes the paused folder away in one step, if there is one. Its files are then deleted in the
    /// background, and the inner future ends when they have gone.
    fn discard_folder(&self) -> impl Future<Output = Result<BoxFuture<()>, Self::Error>> + Send;

    /// Ends the audit log of a paused sandbox that is being destroyed.
    fn end_paused_log(&self) -> impl Future<Output = ()> + Send;

    /// Starts the background work of a guest that enters service.
    fn begin_service(&self, vm: &Self::Vm);

    /// Returns what requests use of a guest.
    fn live(&self, vm: &Self::Vm) -> Self::Live;

    /// Says whether the guest's VMM has ended.
    fn has_exited(&self, vm: &Self::Vm) -> bool;

    /// Waits until the guest's VMM has ended.
    fn wait_for_exit(&self, vm: &Self::Vm) -> impl Future<Output = ()> + Send;

    /// Waits until the guest has been idle for the idle limit. The future does not keep the guest.
    fn wait_until_idle(&self, vm: &Self::Vm) -> BoxFuture<()>;

    /// Says whether still no request has used the guest within the idle limit.
    fn is_idle(&self, vm: &Self::Vm) -> bool;

    /// Starts the idle limit anew.
    fn note_use(&self, vm: &Self::Vm);

    /// Says whether [`Backend::freeze`] is in force.
    fn is_frozen(&self, vm: &Self::Vm) -> bool;

    /// Stops the vCPUs of a guest whose pause has failed.
    fn freeze(&self, vm: &Self::Vm) -> impl Future<Output = ()> + Send;

    /// Undoes [`Backend::freeze`].
    fn thaw(&self, vm: &Self::Vm) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Waits for a turn and for disk space to pause the guest. It may be cancelled.
    fn prepare_pause(
        &self,
        vm: &Self::Vm,
        cause: PauseCause,
        mode: SaveMode,
    ) -> impl Future<Output = Result<Guard, Self::Error>> + Send;

    /// Writes the paused folder, which appears in one step, and leaves the guest stopped.
    fn save(
        &self,
        vm: &Self::Vm,
        mode: SaveMode,
    ) -> impl Future<Output = Result<Self::Saved, Self::Error>> + Send;

    /// Ends the VMM of a guest that has been saved.
    fn release_saved(
        &self,
        vm: Arc<Self::Vm>,
        saved: Self::Saved,
    ) -> impl Future<Output = ()> + Send;

    /// Takes the memory and the vCPUs that a paused sandbox needs in order to run. It refuses a
    /// size that the sandbox cannot come back with.
    fn reserve_compute(
        &self,
        record: &Self::Record,
        options: ResumeOptions,
    ) -> impl Future<Output = Result<Guard, Self::Error>> + Send;

    /// Waits for one of the few turns to resume a sandbox that no client is waiting for.
    fn background_turn(&self) -> impl Future<Output = Guard> + Send;

    /// Works out the policy of a resume, and waits for a turn and for disk space. It may be cancelled.
    fn plan_resume(
        &self,
        record: &Arc<Self::Record>,
        cause: ResumeCause,
        options: ResumeOptions,
    ) -> impl Future<Output = Result<Self::ResumePlan, Self::Error>> + Send;

    /// Starts an adoptable guest from the paused folder, which stays.
    fn restore(
        &self,
        plan: Self::ResumePlan,
    ) -> impl Future<Output = Result<Self::Vm, Self::Error>> + Send;

    /// Adds to a record what is to be stored about a guest that has just been restored.
    fn note_restored(&self, vm: &Self::Vm, record: &mut Self::Record);

    /// Takes an orphan over. After a failure, a guest that still exists is left frozen.
    fn adopt(
        &self,
        orphan: &Self::Orphan,
        record: &Arc<Self::Record>,
    ) -> impl Future<Output = Result<Self::Vm, Self::Error>> + Send;

    /// Says whether an orphan's VMM still exists.
    fn is_alive(&self, orphan: &Self::Orphan) -> bool;

    /// Clears up after an orphan whose VMM has ended, and deletes its record.
    fn forget_lost(
        &self,
        orphan: &Arc<Self::Orphan>,
        record: &Arc<Self::Record>,
    ) -> impl Future<Output = ()> + Send;

    /// Ends an orphan's VMM, and deletes its disk.
    fn destroy_orphan(
        &self,
        orphan: &Self::Orphan,
    ) -> impl Future<Output = Result<(), Self::Error>> + Send;

    /// Keeps the disk of a guest whose VMM something else has killed.
    fn salvage_disk(&self, vm: &Self::Vm) -> impl Future<Output = ()> + Send;

    /// Ends the VMM at once, so that a job which is stuck on it fails.
    fn kill_vm(&self, vm: &Self::Vm);

    /// Ends the guest and its log, and deletes its disk.
    fn stop(&self, vm: Arc<Self::Vm>) -> impl Future<Output = ()> + Send;
}
