//! Supervises a sandbox from before its guest starts until after it has gone.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use bellglass_agent_client::guest_events::{Feed, GuestEventLogger, LOG_RETRY_DELAY};
use bellglass_agent_client::{AgentClient, ExitWatch};
use bellglass_audit::{EndReason, Event, Log, Refused, SandboxId, StartKind};
use bellglass_core::limits::Limit;
use bellglass_core::{Home, VmSpec};
use bellglass_egress::{Egress, Launcher, NicConnector, Options};
use bellglass_machine::{FreezeReason, Freezer, Killer};
use bellglass_mounts::Mounts;
use bellglass_policy::Policy;
use bellglass_protocol::Request;
use bellglass_setup::Installation;
use tokio::net::UnixStream;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::context::SandboxContext;
use crate::guest::Guest;
use crate::origin::Origin;
use crate::{denials, secret_store};

/// How long an end waits to hear which limits slowed the VMM.
const LIMITS_QUERY_TIMEOUT: Duration = Duration::from_secs(2);

const CUT_SHORT: &str = "the guest's last events may be missing";

/// What a sandbox's log and egress are set up from.
pub struct SupervisorConfig<'a> {
    pub spec: &'a VmSpec,
    pub policy: Arc<Policy>,
    pub jailed: bool,
}

/// What a sandbox's egress needs to serve its guest.
pub struct Network {
    launcher: Launcher,
    nic: UnixStream,
    reconnect: NicConnector,
}

impl Network {
    /// Connects to a guest's network link. No worker starts until the guest sends a frame.
    pub async fn connect(installation: &Installation, connect: NicConnector) -> Result<Self> {
        let launcher = Launcher::Program(installation.worker_program.clone());
        Ok(Self { launcher, nic: connect().await?, reconnect: connect })
    }
}

/// The keeper of a sandbox's log and egress. Dropping it kills the guest and closes the log,
/// without waiting for either.
pub struct Supervisor {
    context: Arc<SandboxContext>,
    /// Where in the guest's event stream to begin.
    since: Option<u64>,
    has_begun: bool,
    is_in_daemon: bool,
    unstarted: Unstarted,
    watch: Option<(oneshot::Sender<Close>, JoinHandle<Result<()>>)>,
}

/// What becomes of the log of a sandbox that fails to start.
#[derive(Clone, Copy)]
enum Unstarted {
    End,
    /// The sandbox is still paused, and the next resume carries its log on.
    Pause,
    /// The guest still runs, and the next adoption takes its log over.
    Detach,
}

impl Unstarted {
    /// The error that stopped the start is the one to report, so a failure here is dropped.
    fn close(self, log: &Log, reason: EndReason, error: Option<&Error>) {
        match self {
            Self::End => _ = log.end(reason, error.map(|error| format!("{error:#}").into())),
            Self::Pause => _ = log.pause(),
            Self::Detach => log.detach(),
        }
    }
}

enum Close {
    End(EndReason, Option<String>),
    Pause,
}

impl Supervisor {
    /// Puts the sandbox on record. Only then may its guest be started.
    pub fn open(home: &Home, config: SupervisorConfig, origin: Origin) -> Result<Self> {
        let (inherited, recovered) = match origin {
            Origin::Template { .. } => (None, None),
            Origin::Fork { inherited, .. } | Origin::Pause(inherited, _) => (Some(inherited), None),
            Origin::Orphan(recovered) => (None, Some(recovered)),
        };
        let bindings = inherited.map(|it| &it.bindings).or(recovered.map(|it| &it.bindings));
        let log = open_log(home, &config, origin)?;
        let policy = config.policy;
        let unstarted = match origin {
            Origin::Pause(_, Some(_)) => Unstarted::Pause,
            Origin::Orphan(_) => Unstarted::Detach,
            _ => Unstarted::End,
        };
        let egress = Egress::new(Options {
            policy,
            log: log.clone(),
            authority_key: home.authority_key(),
            bytes_per_second: config.spec.limits.net_rate.map(|rate| rate.0),
            bindings: bindings.cloned().unwrap_or_default(),
        });
        let egress = egress
            .and_then(|egress| secret_store::attach(home, egress.vault(), origin).map(|()| egress));
        let logged = inherited.map(|it| &it.logged).or(recovered.map(|it| &it.logged));
        let egress =
            egress.inspect_err(|error| unstarted.close(&log, EndReason::Failed, Some(error)))?;
        if let Origin::Fork { parent: Some(parent), .. } = origin {
            egress.vault().redactor().learn_from(parent.egress.vault().redactor());
        }

        let context = SandboxContext {
            guest_events: GuestEventLogger::after(
                recovered.and_then(|it| it.last_logged),
                home.is_detached(),
            ),
            log,
            egress,
            mounts: Mounts::inherited(inherited.is_some_and(|it| it.had_mounts)),
            granting: Arc::default(),
            logged: logged.cloned().unwrap_or_default().into(),
            slowed_by: Mutex::default(),
            halted: OnceLock::new(),
            is_closed: watch::Sender::default(),
        };
        Ok(Self {
            context: Arc::new(context),
            since: inherited.map(|it| it.guest_events).or(recovered.map(|_| 0)),
            has_begun: false,
            is_in_daemon: home.is_detached(),
            unstarted,
            watch: None,
        })
    }

    /// Returns the log, the egress and the secrets that it keeps.
    pub fn context(&self) -> &SandboxContext {
        &self.context
    }

    /// Records that the guest did not start.
    pub fn fail(&self, error: Error) -> Error {
        self.unstarted.close(&self.context.log, EndReason::Failed, Some(&error));
        self.context.explain(error)
    }

    /// Takes charge of a guest that has just started. The result acts on it only on record.
    /// `open_feed` is used if it suits the policy.
    pub async fn begin(
        &mut self,
        network: Network,
        killer: Killer,
        freezer: Freezer,
        guest: &AgentClient,
        open_feed: Option<Feed>,
    ) -> Result<Guest> {
        let context = self.context.clone();
        context.log.wait_for_disk().await?;
        // Before the first record that could hold one of a tenant's secrets.
        context.egress.vault().review().await;
        let audit = context.policy().audit;
        let feed = match open_feed.filter(|feed| feed.is_for(&audit, self.since)) {
            Some(feed) => feed,
            None => Feed::open(guest, &audit, self.since).await?,
        };
        context.guest_events.attach(&feed);
        if let Some(authority) = context.egress.authority() {
            guest.ask(&Request::Trust(authority.to_owned())).await?;
        }
        context.egress.vault().resume_lasting();
        // Only the daemon runs several commands, each with a client of its own.
        if self.is_in_daemon {
            context.egress.find_owners_with(denials::owner_finder(guest.clone()));
        }
        let audited = Guest::new(guest, context.clone());
        let (close, closing) = oneshot::channel();
        let task =
            SupervisorTask { context, killer, freezer, exit_watch: guest.exit_watch.clone() };
        self.has_begun = true;
        self.watch = Some((close, tokio::spawn(task.watch(feed, network, closing))));
        Ok(audited)
    }

    /// Kills the guest, and returns once its log has its end. Fails if the log did.
    pub async fn end(
        self,
        reason: EndReason,
        limits: impl Future<Output = Result<Vec<Limit>>>,
    ) -> Result<()> {
        // A guest that has died can no longer be asked.
        let of_vmm = timeout(LIMITS_QUERY_TIMEOUT, limits).await.ok().and_then(Result::ok);
        let _ = self.context.note_limits(Ok(of_vmm.unwrap_or_default()));
        let is_whole = self.context.guest_events.catch_up().await;
        self.close(Close::End(reason, (!is_whole).then(|| CUT_SHORT.to_owned()))).await
    }

    /// Kills a guest that has been saved, and leaves its log for whoever resumes it.
    pub async fn pause(self) {
        // If the log cannot say so, a resumed sandbox begins a new one.
        let _ = self.close(Close::Pause).await;
    }

    async fn close(mut self, how: Close) -> Result<()> {
        let (close, task) = self.watch.take().context("the sandbox never started")?;
        let _ = close.send(how);
        task.await?
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        // The start was cancelled, or its failure has ended the log already.
        if !self.has_begun {
            self.unstarted.close(&self.context.log, EndReason::Interrupted, None);
        }
    }
}

struct SupervisorTask {
    context: Arc<SandboxContext>,
    killer: Killer,
    freezer: Freezer,
    exit_watch: ExitWatch,
}

impl SupervisorTask {
    /// Serves the guest until it or its log ends, or its owner closes it.
    async fn watch(
        self,
        feed: Feed,
        Network { launcher, nic, reconnect }: Network,
        closing: oneshot::Receiver<Close>,
    ) -> Result<()> {
        let SandboxContext { log, egress, .. } = &*self.context;
        let (over, is_over) = oneshot::channel::<()>();
        let network = egress.serve(&launcher, nic, reconnect, async { drop(is_over.await) });
        let guest = async {
            let close = self.wait(feed, closing).await;
            self.killer.kill();
            drop(over);
            close
        };
        let ((), close) = tokio::join!(network, guest);
        egress.vault().close().await;
        let closed = match close {
            Close::End(reason, detail) => log.end(reason, detail.map(Into::into)),
            Close::Pause => log.pause(),
        };
        let synced = log.sync().await;
        self.context.is_closed.send_replace(true);
        Ok(closed.and(synced)?)
    }

    /// Keeps the log signed, and returns when a log that cannot be written is to end the sandbox.
    /// That never happens in the daemon, where the guest is frozen until its log works again.
    async fn keep_log(&self) -> Refused {
        let SandboxContext { log, guest_events, .. } = &*self.context;
        loop {
            let refusal = log.keep_signed().await;
            if !guest_events.waits_for_log {
                return refusal;
            }
            // If the VMM does not obey, the guest still gets nothing that would need a record.
            let _ = self.freezer.freeze(FreezeReason::AuditLog).await;
            while log.recover().is_err() {
                sleep(LOG_RETRY_DELAY).await;
            }
            let _ = self.freezer.thaw(FreezeReason::AuditLog).await;
        }
    }

    async fn wait(&self, feed: Feed, closing: oneshot::Receiver<Close>) -> Close {
        let SandboxContext { log, guest_events, halted, .. } = &*self.context;
        let halt =
            |reason, why: String| Close::End(reason, Some(halted.get_or_init(|| why).clone()));
        let pump = async { self.exit_watch.explain(guest_events.pump(feed, log).await).await };
        tokio::select! {
            biased;
            refusal = self.keep_log() => halt(EndReason::LogFailed, refusal.to_string()),
            close = closing => close.unwrap_or(Close::End(EndReason::Stopped, Some(CUT_SHORT.to_owned()))),
            reason = self.exit_watch.wait() => Close::End(EndReason::GuestEnded, Some(reason.to_string())),
            error = pump => match error.downcast::<Refused>() {
                Ok(refusal) => halt(EndReason::LogFailed, refusal.to_string()),
                Err(error) if self.exit_watch.has_exited() => Close::End(EndReason::GuestEnded, Some(error.to_string())),
                Err(error) => halt(EndReason::GuestEnded, format!("its agent stopped reporting: {error:#}")),
            },
        }
    }
}

fn open_log(home: &Home, config: &SupervisorConfig, origin: Origin) -> Result<Log> {
    let SupervisorConfig { spec, ref policy, jailed } = *config;
    let (store, log_limits) = (home.audit_logs()?, policy.audit.limits);
    let (id, birth, inherited, copy) = match origin {
        Origin::Template { cold, copy } => {
            let copy = copy.map(|path| {
                open_copy(path)
                    .with_context(|| format!("cannot write the audit log to {}", path.display()))
            });
            let birth = if cold { StartKind::Booted } else { StartKind::Restored };
            (SandboxId::random()?, birth, None, copy.transpose()?)
        }
        Origin::Fork { id, inherited, .. } => (id, StartKind::Forked, Some(inherited), None),
        Origin::Orphan(recovered) => return Ok(recovered.log.clone()),
        Origin::Pause(_, Some(log)) => {
            log.write(Event::Resumed { policy: policy.summary() }).inspect_err(|_| log.detach())?;
            return Ok(log.clone());
        }
        Origin::Pause(inherited, None) => {
            (SandboxId::random()?, StartKind::Resumed, Some(inherited), None)
        }
    };
    let log = store.create(id, log_limits, copy)?;
    log.write(Event::Created {
        birth,
        ancestor: inherited.map(|inherited| inherited.ancestor.clone()),
        template: spec.template.clone(),
        generation: spec.generation.clone(),
        cpus: spec.cpus,
        memory_mib: spec.memory_mib,
        jailed,
        emulated: spec.emulated,
        limits: serde_json::to_value(spec.limits)?,
        policy: policy.summary(),
    })?;
    Ok(log)
}

fn open_copy(path: &Path) -> Result<File> {
    // A pipe with no reader, or a slow one, would hold up all that the host does for the sandbox.
    let is_special = path.metadata().is_ok_and(|found| !found.is_file());
    ensure!(
        !is_special,
        "it is not a regular file; `bellglass audit show --follow --json` streams a log"
    );
    let file = File::options().append(true).create(true).mode(0o600).open(path)?;
    // The lock also tells `audit show --follow` that there is more to come.
    ensure!(file.try_lock().is_ok(), "another sandbox is writing it");
    ensure!(
        file.metadata()?.len() == 0,
        "it is not empty, and a log is never overwritten; name a new file"
    );
    Ok(file)
}
