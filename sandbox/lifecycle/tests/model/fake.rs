//! A back end in memory. Each of its steps takes a random time, may fail, and may be the one at
//! which the daemon crashes.

use std::future::pending;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bellglass_audit::Timestamp;
use bellglass_core::{ResumeOptions, SaveMode};
use bellglass_lifecycle::{
    Backend, BoxFuture, Event, Guard, PauseCause, Record, Refusal, ResumeCause, Schedule,
};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use crate::world::{Plant, World, timestamp};

pub const IDLE_LIMIT: Duration = Duration::from_secs(40);
const MAX_LIFETIME: Duration = Duration::from_secs(150);

#[derive(Clone, Debug, PartialEq)]
pub enum Error {
    Refused(Refusal),
    Failed(&'static str),
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

#[derive(Clone)]
pub struct FakeRecord(pub Schedule);

impl Record for FakeRecord {
    fn schedule(&self) -> &Schedule {
        &self.0
    }

    fn schedule_mut(&mut self) -> &mut Schedule {
        &mut self.0
    }
}

/// A guest that dies when this is dropped, as a real one does, unless its daemon has crashed.
pub struct Vm {
    pub id: u64,
    pub fake: Fake,
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.fake.change("dropping a VM", |world| world.end_guest(self.id));
    }
}

/// One daemon's view of the world.
#[derive(Clone)]
pub struct Fake {
    world: Arc<Mutex<World>>,
    started_at: Instant,
    pub crashed: Arc<Notify>,
}

impl Fake {
    pub fn new(world: &Arc<Mutex<World>>) -> Self {
        Self { world: world.clone(), started_at: Instant::now(), crashed: Arc::default() }
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn time(&self) -> Duration {
        self.world().daemon_started_at + self.started_at.elapsed()
    }

    /// Changes the world and checks it, unless the daemon is dead.
    pub fn change(&self, step: &str, change: impl FnOnce(&mut World)) {
        if self.world().is_daemon_dead {
            return;
        }
        let now = self.time();
        let mut world = self.world();
        change(&mut world);
        world.check(step, now);
    }

    /// Lets time pass before a step, and never returns if the daemon crashes there.
    async fn reach(&self, step: &'static str) {
        let delay = self.world().rng.0.u64(0..500);
        sleep(Duration::from_millis(delay)).await;
        let (is_dead, panics) = {
            let mut world = self.world();
            world.steps += 1;
            world.is_daemon_dead |= world.crash_at_step == Some(world.steps);
            (world.is_daemon_dead, world.panics_in == Some(step))
        };
        if is_dead {
            self.crashed.notify_one();
            pending::<()>().await;
        }
        assert!(!panics, "this panic in {step} is planned");
    }

    /// Reaches a step that may fail.
    async fn attempt(&self, step: &'static str) -> Result<(), Error> {
        self.reach(step).await;
        let mut world = self.world();
        if world.rng.0.u32(0..100) < world.failure_percent {
            Err(Error::Failed(step))
        } else {
            Ok(())
        }
    }

    fn has_plant(&self, plant: Plant) -> bool {
        self.world().plant == Some(plant)
    }

    fn set_frozen(&self, vm: &Vm, is_frozen: bool) {
        self.change("freezing", |world| {
            if let Some(guest) = world.guest(vm.id) {
                guest.is_frozen = is_frozen;
            }
        });
    }
}

impl Backend for Fake {
    type Record = FakeRecord;
    type Vm = Vm;
    type Live = u64;
    type Orphan = u64;
    type Saved = ();
    type ResumePlan = ();
    type Error = Error;

    fn now(&self) -> Timestamp {
        timestamp(self.time())
    }

    fn max_lifetime(&self) -> Duration {
        MAX_LIFETIME
    }

    fn announce(&self, _: Event<Error>) {}

    fn is_draining(&self) -> bool {
        self.world().is_draining
    }

    fn shutdown_guard(&self) -> Result<Guard, Error> {
        if self.is_draining() { Err(Error::Failed("draining")) } else { Ok(Box::new(())) }
    }

    async fn register(&self, _: &Arc<Vm>, record: &Arc<FakeRecord>) -> Result<(), Error> {
        self.change("register", |world| world.record = Some(record.0.clone()));
        Ok(())
    }

    async fn write_record(&self, record: &Arc<FakeRecord>) -> Result<(), Error> {
        self.attempt("write_record").await?;
        if !self.has_plant(Plant::RecordIsNeverWritten) {
            self.change("write_record", |world| {
                let mut schedule = record.0.clone();
                if world.plant == Some(Plant::RetentionIsNeverRemoved) {
                    let earlier = world.record.as_ref().and_then(|earlier| earlier.retention);
                    schedule.retention = schedule.retention.or(earlier);
                }
                world.record = Some(schedule);
            });
        }
        Ok(())
    }

    async fn sync_record(&self) -> Result<(), Error> {
        self.attempt("sync_record").await
    }

    async fn remove_record(&self) {
        if self.attempt("remove_record").await.is_ok() {
            self.change("remove_record", |world| world.record = None);
        }
    }

    async fn discard_folder(&self) -> Result<BoxFuture<()>, Error> {
        self.attempt("discard_folder").await?;
        if !self.has_plant(Plant::FolderIsNeverDiscarded) {
            self.change("discard_folder", |world| world.folder = None);
        }
        Ok(Box::pin(async {}))
    }

    async fn end_paused_log(&self) {
        self.reach("end_paused_log").await;
    }

    fn begin_service(&self, _: &Vm) {}

    fn live(&self, vm: &Vm) -> u64 {
        vm.id
    }

    fn has_exited(&self, vm: &Vm) -> bool {
        self.world().guest(vm.id).is_none()
    }

    async fn wait_for_exit(&self, vm: &Vm) {
        // No guest here ends by itself.
        if !self.has_exited(vm) {
            pending::<()>().await;
        }
    }

    fn wait_until_idle(&self, _: &Vm) -> BoxFuture<()> {
        Box::pin(sleep(IDLE_LIMIT))
    }

    fn is_idle(&self, _: &Vm) -> bool {
        let mut world = self.world();
        world.rng.0.u32(0..100) >= world.late_use_percent
    }

    fn note_use(&self, _: &Vm) {}

    fn is_frozen(&self, vm: &Vm) -> bool {
        self.world().guest(vm.id).is_some_and(|guest| guest.is_frozen)
    }

    async fn freeze(&self, vm: &Vm) {
        self.reach("freeze").await;
        self.set_frozen(vm, true);
    }

    async fn thaw(&self, vm: &Vm) -> Result<(), Error> {
        self.attempt("thaw").await?;
        self.set_frozen(vm, false);
        Ok(())
    }

    async fn prepare_pause(&self, _: &Vm, _: PauseCause, _: SaveMode) -> Result<Guard, Error> {
        self.attempt("prepare_pause").await?;
        Ok(Box::new(()))
    }

    async fn save(&self, vm: &Vm, mode: SaveMode) -> Result<(), Error> {
        if mode == SaveMode::Filesystem && self.world().is_guest_stuck {
            return Err(Error::Failed("the guest is stuck"));
        }
        let hangs = self.world().do_saves_hang;
        while hangs && !self.has_exited(vm) {
            sleep(Duration::from_secs(1)).await;
        }
        match self.attempt("save").await {
            Err(_) if self.has_plant(Plant::FailedSaveReportsSuccess) => return Ok(()),
            outcome => outcome?,
        }
        if self.has_exited(vm) {
            return Err(Error::Failed("the VMM has ended"));
        }
        self.change("save", |world| {
            if let Some(guest) = world.guest(vm.id) {
                guest.is_saved = true;
                world.folder = Some(guest.contents);
                world.folder_mode = mode;
            }
        });
        Ok(())
    }

    async fn release_saved(&self, vm: Arc<Vm>, (): ()) {
        self.reach("release_saved").await;
        self.change("release_saved", |world| world.end_guest(vm.id));
    }

    async fn reserve_compute(&self, _: &FakeRecord, _: ResumeOptions) -> Result<Guard, Error> {
        self.attempt("reserve_compute").await?;
        Ok(Box::new(()))
    }

    async fn background_turn(&self) -> Guard {
        self.reach("background_turn").await;
        Box::new(())
    }

    async fn plan_resume(
        &self,
        _: &Arc<FakeRecord>,
        cause: ResumeCause,
        _: ResumeOptions,
    ) -> Result<(), Error> {
        if cause == ResumeCause::Traffic {
            let mut world = self.world();
            if world.auto_resume.is_none() || world.folder_mode == SaveMode::Filesystem {
                world.violation = Some("a request has resumed what it must not".to_owned());
            }
        }
        self.attempt("plan_resume").await
    }

    async fn restore(&self, (): ()) -> Result<Vm, Error> {
        self.attempt("restore").await?;
        let contents = self.world().folder.ok_or(Error::Failed("there is no folder"))?;
        let id = self.world().start_guest(contents);
        Ok(Vm { id, fake: self.clone() })
    }

    fn note_restored(&self, _: &Vm, _: &mut FakeRecord) {}

    async fn adopt(&self, orphan: &u64, _: &Arc<FakeRecord>) -> Result<Vm, Error> {
        let adopted = self.attempt("adopt").await;
        if adopted.is_err() && self.has_plant(Plant::FailedAdoptionEndsTheGuest) {
            self.change("adopt", |world| world.end_guest(*orphan));
        }
        adopted?;
        let vm = Vm { id: *orphan, fake: self.clone() };
        self.set_frozen(&vm, false);
        Ok(vm)
    }

    fn is_alive(&self, orphan: &u64) -> bool {
        self.world().guest(*orphan).is_some()
    }

    async fn forget_lost(&self, _: &Arc<u64>, _: &Arc<FakeRecord>) {
        self.remove_record().await;
    }

    async fn destroy_orphan(&self, orphan: &u64) -> Result<(), Error> {
        self.attempt("destroy_orphan").await?;
        self.change("destroy_orphan", |world| world.end_guest(*orphan));
        Ok(())
    }

    async fn salvage_disk(&self, _: &Vm) {
        self.reach("salvage_disk").await;
    }

    fn kill_vm(&self, vm: &Vm) {
        self.change("kill_vm", |world| world.end_guest(vm.id));
    }

    async fn stop(&self, vm: Arc<Vm>) {
        self.reach("stop").await;
        self.change("stop", |world| world.end_guest(vm.id));
    }
}
