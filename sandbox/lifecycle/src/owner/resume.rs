//! How an owner brings its sandbox back: it resumes a paused one for a client, and resumes a
//! suspended one or adopts an orphan without its clients noticing. New timeouts are here too.

use std::sync::Arc;
use std::time::Duration;

use bellglass_audit::Timestamp;
use bellglass_core::ResumeOptions;
use tokio::time::Instant;

use super::{OlderFolder, Owner, SandboxState};
use crate::backend::Backend;
use crate::event::{Event, Refusal, ResumeCause, StopCause};
use crate::schedule::{Record, Schedule, later_by};

/// How long a resumed sandbox keeps its paused folder, if no request goes inside it sooner.
const OLDER_FOLDER_LIFE: Duration = Duration::from_secs(2);

impl<B: Backend> Owner<B> {
    /// Has the sandbox run for at least `timeout`, and says whether it was paused until now.
    pub(super) async fn connect(
        &mut self,
        timeout: Duration,
        options: ResumeOptions,
    ) -> Result<bool, B::Error> {
        let _not_draining = self.backend.shutdown_guard()?;
        if !matches!(self.state, SandboxState::Paused) {
            let ends_at = later_by(self.backend.now(), timeout).max(self.record.schedule().ends_at);
            self.move_timeout(ends_at).await?;
            self.bring_back().await?;
            return Ok(false);
        }
        self.resume_paused(ResumeCause::Request, timeout, options).await?;
        Ok(true)
    }

    /// Resumes a paused sandbox within its project's caps, and has it run for `timeout`.
    async fn resume_paused(
        &mut self,
        cause: ResumeCause,
        timeout: Duration,
        options: ResumeOptions,
    ) -> Result<(), B::Error> {
        let compute = self.backend.reserve_compute(&self.record, options).await?;
        self.resume(cause, options, |schedule, now| schedule.begin_run(now, timeout)).await?;
        if let Some(shares) = &mut self.shares {
            shares.compute = Some(compute);
        }
        // A crash would otherwise undo a reboot or a new size that the client has been told of.
        if options != ResumeOptions::default() {
            self.discard_older_folder().await?;
        }
        Ok(())
    }

    /// Resumes a paused sandbox for a request, if it was created to resume so.
    async fn auto_resume(&mut self) -> Result<(), B::Error> {
        let Some(timeout) = self.record.schedule().auto_resume_timeout() else { return Ok(()) };
        let _not_draining = self.backend.shutdown_guard()?;
        let timeout = timeout.min(self.backend.max_lifetime());
        self.resume_paused(ResumeCause::Traffic, timeout, ResumeOptions::default()).await
    }

    pub(super) async fn set_timeout(&mut self, timeout: Duration) -> Result<(), B::Error> {
        self.move_timeout(later_by(self.backend.now(), timeout)).await
    }

    /// Brings back a suspended or orphaned sandbox, or a paused one that it `may_resume`. If that has
    /// failed since `asked_at`, the request shares that failure, as it would have shared a success.
    pub(super) async fn wake(
        &mut self,
        asked_at: Instant,
        may_resume: bool,
    ) -> Result<(), B::Error> {
        if let Some((failed_at, error)) = &self.wake_failure
            && *failed_at > asked_at
        {
            return Err(error.clone());
        }
        let outcome = match self.state {
            SandboxState::Paused if may_resume => self.auto_resume().await,
            _ => self.bring_back().await,
        };
        match outcome {
            // A request that asks again finds that the sandbox has gone.
            Err(error) if self.kills.is_empty() => {
                self.wake_failure = Some((Instant::now(), error.clone()));
                Err(error)
            }
            _ => {
                self.wake_failure = None;
                Ok(())
            }
        }
    }

    /// Deletes the folder that the guest was resumed from, if that is still there. This must come
    /// before a client can change anything, or a crash would undo the change.
    pub(super) async fn discard_older_folder(&mut self) -> Result<(), B::Error> {
        if self.older_folder.is_some() {
            let _in_the_background = self.backend.discard_folder().await?;
            self.forget_older_folder();
        }
        Ok(())
    }

    pub(super) fn forget_older_folder(&mut self) {
        if self.older_folder.take().is_some() {
            self.publish();
        }
    }

    /// Adopts the guest if it is an orphan. After a failure it still is, unless its VMM has ended.
    pub(super) async fn adopt(&mut self) -> Result<(), B::Error> {
        let SandboxState::Orphaned(orphan) = &self.state else { return Ok(()) };
        let orphan = orphan.clone();
        let backend = self.backend.clone();
        let record = self.record.clone();
        let job = {
            let backend = backend.clone();
            let orphan = orphan.clone();
            let record = record.clone();
            async move { backend.adopt(&orphan, &record).await }
        };
        match self.run_job(job).await.flatten() {
            Ok(vm) => {
                self.set_running(vm, Event::Adopted);
                Ok(())
            }
            Err(error) if backend.is_alive(&orphan) => Err(error),
            Err(_) => {
                self.state = SandboxState::Stopped;
                self.publish();
                let _ =
                    self.run_job(async move { backend.forget_lost(&orphan, &record).await }).await;
                self.shares = None;
                self.backend.announce(Event::Stopped(StopCause::DaemonDied));
                Err(Refusal::GuestGone.into())
            }
        }
    }

    /// Moves the timeout of a sandbox that is not paused, and thaws it if its pause had failed.
    async fn move_timeout(&mut self, ends_at: Timestamp) -> Result<(), B::Error> {
        if matches!(self.state, SandboxState::Paused | SandboxState::Stopped) {
            return Err(self.refusal());
        }
        let backend = self.backend.clone();
        let frozen = self.vm().filter(|vm| backend.is_frozen(vm));
        self.update(|record| {
            let schedule = record.schedule_mut();
            // Had its pause worked, its client would now resume it, and so restart its lifetime.
            if frozen.is_some() {
                schedule.begin_run(backend.now(), Duration::ZERO);
            }
            schedule.ends_at = ends_at;
        })
        .await?;
        if let Some(vm) = frozen.filter(|_| !backend.is_draining()) {
            self.run_job(async move { backend.thaw(&vm).await }).await??;
            self.backend.announce(Event::Thawed);
        } else if matches!(self.state, SandboxState::Suspended) {
            self.sync_record().await?;
        }
        Ok(())
    }

    /// Adopts an orphan or resumes a suspended sandbox, and leaves any other as it is.
    pub(super) async fn bring_back(&mut self) -> Result<(), B::Error> {
        if !matches!(self.state, SandboxState::Suspended) {
            return self.adopt().await;
        }
        let _not_draining = self.backend.shutdown_guard()?;
        let cause =
            if self.record.schedule().was_idle { ResumeCause::Idle } else { ResumeCause::Drain };
        self.resume(cause, ResumeOptions::default(), |schedule, now| schedule.running_since = now)
            .await
    }

    /// Starts the guest from its paused folder, and applies `reschedule` to its record.
    ///
    /// The folder stays for a moment, so that a daemon that dies before the client has its answer
    /// leaves a sandbox that can be resumed. A failure here drops only a guest that nobody has seen.
    async fn resume(
        &mut self,
        cause: ResumeCause,
        options: ResumeOptions,
        reschedule: impl FnOnce(&mut Schedule, Timestamp),
    ) -> Result<(), B::Error> {
        let backend = self.backend.clone();
        let record = self.record.clone();
        let plan = self.unless_killed(backend.plan_resume(&record, cause, options)).await;
        let plan = plan.ok_or(Refusal::NotFound)??;
        let job = {
            let backend = backend.clone();
            async move { backend.restore(plan).await }
        };
        let vm = self.run_job(job).await??;
        self.update(|record| {
            backend.note_restored(&vm, record);
            let schedule = record.schedule_mut();
            reschedule(schedule, backend.now());
            // If this daemon dies while the folder is still there, the next one resumes it again.
            schedule.was_drained = true;
            schedule.was_idle = false;
        })
        .await?;
        self.older_folder =
            Some(OlderFolder { discard_at: Some(Instant::now() + OLDER_FOLDER_LIFE) });
        self.set_running(vm, Event::Resumed(cause));
        Ok(())
    }

    fn set_running(&mut self, vm: B::Vm, event: Event<B::Error>) {
        let vm = Arc::new(vm);
        self.state = SandboxState::Running(vm.clone());
        self.idle_wait = None;
        self.backend.begin_service(&vm);
        self.publish();
        self.backend.announce(event);
    }
}
