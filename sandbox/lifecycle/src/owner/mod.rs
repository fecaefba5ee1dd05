//! The task that owns one sandbox's state.
//!
//! Its loop serves kills, then commands, then the duties that fall due with time. Long work runs
//! as a child job, which only borrows the guest. The state changes after the job has succeeded, so
//! a job that fails or panics leaves the sandbox as it was.

mod duties;
mod pause;
mod resume;
mod stop;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use bellglass_core::clock::until;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};

use crate::backend::{Backend, BoxFuture, Shares};
use crate::event::{Event, PauseCause, Refusal, StopCause};
use crate::handle::Handle;
use crate::message::{Change, Command, Phase, Reply, Status, Urgent, WriteFailure};
use crate::schedule::Record;

/// How many commands of each kind wait in an owner's channel. Further senders wait for a place.
const QUEUED_COMMANDS: usize = 64;

/// How long a kill waits for a job before it ends the VM under that job.
const KILL_PATIENCE: Duration = Duration::from_secs(10);

/// How long an owner waits after a failed duty or a panic, before its first retry.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Where a sandbox's guest is.
enum SandboxState<B: Backend> {
    /// The guest is in a VM of this daemon's. It may be frozen.
    Running(Arc<B::Vm>),
    /// The daemon has saved the guest, for being idle or at a shutdown. Its clients see it as
    /// running, and it keeps all its shares, so that no cap can keep it from waking.
    Suspended,
    /// The guest has outlived an earlier daemon, and this one has not yet adopted it.
    Orphaned(Arc<B::Orphan>),
    /// The guest is saved, and stays so until a client resumes it or its retention ends.
    Paused,
    /// The sandbox has ceased to exist.
    Stopped,
}

/// What an earlier daemon has left of a sandbox.
pub enum Recovered<B: Backend> {
    /// The sandbox has a paused folder.
    Saved,
    /// Its guest still runs.
    Orphan(B::Orphan),
}

/// The folder that a running guest was resumed from. While it is there, a crash goes back to it.
struct OlderFolder {
    /// When it is discarded, unless a request comes sooner. This is tried only once.
    discard_at: Option<Instant>,
}

struct Owner<B: Backend> {
    backend: Arc<B>,
    state: SandboxState<B>,
    record: Arc<B::Record>,
    shares: Option<Shares>,
    older_folder: Option<OlderFolder>,
    /// The wait for the running guest to fall idle. It lasts through commands, which are no sign that
    /// the guest is in use.
    idle_wait: Option<BoxFuture<()>>,

    commands: mpsc::Receiver<Command<B>>,
    urgent: mpsc::Receiver<Urgent<B>>,
    status: watch::Sender<Status<B>>,

    /// The kills that have been heard, and wait for the command under way.
    kills: VecDeque<(StopCause, Reply<B, ()>)>,
    /// When the VM is ended under the job that those kills wait for.
    force_kill_at: Option<Instant>,
    /// When a duty may next be tried, and how long its failure would put off the next try.
    retry_at: Instant,
    retry_delay: Duration,
    /// When and why waking last failed. The requests that were waiting then get the same answer.
    wake_failure: Option<(Instant, B::Error)>,
}

/// Stores a sandbox whose guest has just started, and starts its owner. A failure ends the guest.
pub async fn admit<B: Backend>(
    backend: B,
    vm: B::Vm,
    record: B::Record,
    shares: Shares,
) -> Result<Handle<B>, B::Error> {
    let vm = Arc::new(vm);
    let record = Arc::new(record);
    backend.register(&vm, &record).await?;
    backend.begin_service(&vm);
    backend.announce(Event::Started);
    Ok(spawn_owner(backend, SandboxState::Running(vm), record, shares))
}

/// Starts the owner of a sandbox that an earlier daemon left.
pub fn recover<B: Backend>(
    backend: B,
    found: Recovered<B>,
    record: B::Record,
    mut shares: Shares,
) -> Handle<B> {
    let schedule = record.schedule();
    let state = match found {
        Recovered::Orphan(orphan) => SandboxState::Orphaned(Arc::new(orphan)),
        Recovered::Saved if schedule.was_drained || schedule.was_idle => SandboxState::Suspended,
        Recovered::Saved => {
            shares.compute = None;
            SandboxState::Paused
        }
    };
    spawn_owner(backend, state, Arc::new(record), shares)
}

fn spawn_owner<B: Backend>(
    backend: B,
    state: SandboxState<B>,
    record: Arc<B::Record>,
    shares: Shares,
) -> Handle<B> {
    let (command_sender, commands) = mpsc::channel(QUEUED_COMMANDS);
    let (urgent_sender, urgent) = mpsc::channel(QUEUED_COMMANDS);
    let (status, status_receiver) = watch::channel(Status {
        phase: Phase::Running,
        record: record.clone(),
        live: None,
        has_older_folder: false,
        is_busy: false,
    });
    let owner = Owner {
        backend: Arc::new(backend),
        state,
        record,
        shares: Some(shares),
        older_folder: None,
        idle_wait: None,
        commands,
        urgent,
        status,
        kills: VecDeque::new(),
        force_kill_at: None,
        retry_at: Instant::now(),
        retry_delay: FIRST_RETRY_DELAY,
        wake_failure: None,
    };
    owner.publish();
    tokio::spawn(owner.run());
    Handle { commands: command_sender, urgent: urgent_sender, status: status_receiver }
}

/// Runs `work`, and says whether it ended without a panic.
async fn survives(work: impl Future<Output = ()>) -> bool {
    let mut work = pin!(work);
    poll_fn(|context| match catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(context))) {
        Ok(polled) => polled.map(|()| true),
        Err(_) => Poll::Ready(false),
    })
    .await
}

impl<B: Backend> Owner<B> {
    /// Runs for as long as the sandbox exists. A panic must not end this task, since dropping the
    /// state would destroy the guest.
    async fn run(mut self) {
        while !matches!(self.state, SandboxState::Stopped) {
            // The box keeps the task small while it only waits.
            if !survives(Box::pin(self.take_turn())).await {
                self.idle_wait = None;
                self.set_busy(false);
                self.publish();
                sleep(FIRST_RETRY_DELAY).await;
            }
        }
    }

    /// Serves a kill or a duty if one is due, and otherwise waits for something to happen.
    async fn take_turn(&mut self) {
        if let Some((cause, reply)) = self.kills.pop_front() {
            self.force_kill_at = None;
            let _ = reply.send(self.destroy(cause).await);
        } else if self.due_duty().is_some() {
            // A new timeout that had to wait for a job must still count, so what is queued by now
            // comes first. Later commands cannot put the duty off.
            for _ in 0..self.commands.len() {
                if !self.kills.is_empty() || matches!(self.state, SandboxState::Stopped) {
                    return;
                }
                let Ok(command) = self.commands.try_recv() else { break };
                self.serve(command).await;
            }
            if self.kills.is_empty()
                && let Some(duty) = self.due_duty()
            {
                self.perform(duty).await;
            }
        } else {
            self.wait().await;
        }
    }

    async fn serve(&mut self, command: Command<B>) {
        // Whoever sent a command may have stopped waiting for its reply.
        match command {
            Command::Pause { mode, reply } => {
                _ = reply.send(self.pause(PauseCause::Request, mode).await)
            }
            Command::Suspend(reply) => _ = reply.send(Ok(self.suspend_for_drain().await)),
            Command::Connect { timeout, options, reply } => {
                _ = reply.send(self.connect(timeout, options).await)
            }
            Command::SetTimeout { timeout, reply } => {
                _ = reply.send(self.set_timeout(timeout).await)
            }
            Command::SetRetention { retention, reply } => {
                _ = reply.send(self.set_retention(retention).await)
            }
            Command::Wake { asked_at, may_resume, reply } => {
                _ = reply.send(self.wake(asked_at, may_resume).await)
            }
            Command::Run(job) => {
                let vm = self.vm().ok_or_else(|| self.refusal());
                let _ = self.run_job(job(vm)).await;
            }
        }
    }

    async fn serve_urgent(&mut self, command: Urgent<B>) {
        match command {
            Urgent::Kill { cause, reply } => {
                self.kills.push_back((cause, reply));
                self.force_kill_at.get_or_insert(Instant::now() + KILL_PATIENCE);
            }
            Urgent::Update { change, on_failure, reply } => {
                let _ = reply.send(self.update_for_handle(change, on_failure).await);
            }
            Urgent::DiscardOlderFolder(reply) => _ = reply.send(self.discard_older_folder().await),
        }
    }

    /// Runs long work as a task of its own, and serves urgent commands until it ends.
    async fn run_job<T: Send + 'static>(
        &mut self,
        job: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, B::Error> {
        let mut task = tokio::spawn(job);
        self.set_busy(true);
        let outcome = loop {
            tokio::select! {
                biased;
                outcome = &mut task => break outcome,
                () = until(self.force_kill_at) => {
                    self.force_kill_at = None;
                    if let SandboxState::Running(vm) = &self.state {
                        self.backend.kill_vm(vm);
                    }
                }
                Some(command) = self.urgent.recv() => self.serve_urgent(command).await,
            }
        };
        self.set_busy(false);
        outcome.map_err(|_| Refusal::Panicked.into())
    }

    /// Waits for something that can be cancelled, such as a turn. A kill cancels it.
    async fn unless_killed<T>(&mut self, waiting: impl Future<Output = T>) -> Option<T> {
        let mut waiting = pin!(waiting);
        self.set_busy(true);
        let mut outcome = None;
        while self.kills.is_empty() && outcome.is_none() {
            tokio::select! {
                biased;
                value = &mut waiting => outcome = Some(value),
                Some(command) = self.urgent.recv() => self.serve_urgent(command).await,
            }
        }
        self.set_busy(false);
        outcome
    }

    /// Changes the record, in the store first. That outlasts a crash but not yet a power cut, which
    /// ends a running guest anyway.
    async fn update(&mut self, change: impl FnOnce(&mut B::Record)) -> Result<(), B::Error> {
        let mut record = B::Record::clone(&self.record);
        change(&mut record);
        let record = Arc::new(record);
        self.backend.write_record(&record).await?;
        self.set_record(record);
        Ok(())
    }

    async fn update_for_handle(
        &mut self,
        change: Change<B>,
        on_failure: WriteFailure,
    ) -> Result<Arc<B::Record>, B::Error> {
        // A write would bring back the record of a sandbox that has been destroyed.
        if matches!(self.state, SandboxState::Stopped) {
            return Err(Refusal::NotFound.into());
        }
        let mut record = B::Record::clone(&self.record);
        if change(&mut record) {
            let record = Arc::new(record);
            let written = self.backend.write_record(&record).await;
            if on_failure == WriteFailure::Refuse {
                written?;
            }
            self.set_record(record);
        }
        Ok(self.record.clone())
    }

    /// Waits until the record would outlast a power cut, as a saved guest's must.
    async fn sync_record(&mut self) -> Result<(), B::Error> {
        let backend = self.backend.clone();
        self.run_job(async move { backend.sync_record().await }).await?
    }

    fn set_record(&mut self, record: Arc<B::Record>) {
        self.record = record.clone();
        self.status.send_modify(|status| status.record = record);
    }

    fn set_busy(&self, is_busy: bool) {
        // Nobody waits for this field, so nobody is woken for it.
        self.status.send_if_modified(|status| {
            status.is_busy = is_busy;
            false
        });
    }

    /// Shows the present state to the handles.
    fn publish(&self) {
        let phase = match self.state {
            SandboxState::Running(_) | SandboxState::Suspended | SandboxState::Orphaned(_) => {
                Phase::Running
            }
            SandboxState::Paused => Phase::Paused,
            SandboxState::Stopped => Phase::Stopped,
        };
        let live = self.vm().map(|vm| self.backend.live(&vm));
        self.status.send_modify(|status| {
            status.phase = phase;
            status.live = live;
            status.has_older_folder = self.older_folder.is_some();
        });
    }

    fn vm(&self) -> Option<Arc<B::Vm>> {
        match &self.state {
            SandboxState::Running(vm) => Some(vm.clone()),
            _ => None,
        }
    }

    /// Says why a command that needs a running guest cannot be carried out.
    fn refusal(&self) -> B::Error {
        match self.state {
            SandboxState::Paused => Refusal::Paused.into(),
            SandboxState::Stopped => Refusal::NotFound.into(),
            _ => Refusal::NotReady.into(),
        }
    }
}
