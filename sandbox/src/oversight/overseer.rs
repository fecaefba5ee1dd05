//! A sandbox's oversight from before its guest starts until after it has gone.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use bellglass_audit::{EndReason, Event, Log, Refused, SandboxId, StartKind};
use bellglass_egress::{Egress, Options};
use bellglass_protocol::Request;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::journal::{Feed, Journal, LOG_RETRY_DELAY};
use super::{Heritage, Oversight, Remains, custody};
use crate::freezer::{FreezeReason, Freezer};
use crate::limits::Limit;
use crate::machine::{Ending, Killer};
use crate::snapshot::Traits;
use crate::{Guest, Home, Policy};

/// How long an end waits to hear which limits slowed the VMM.
const LAST_QUESTION: Duration = Duration::from_secs(2);

const CUT_SHORT: &str = "the guest's last events may be missing";

pub struct Setting<'a> {
    pub traits: &'a Traits,
    pub policy: Arc<Policy>,
    pub jailed: bool,
}

#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Template {
        cold: bool,
        copy: Option<&'a Path>,
    },
    /// The parent may have ended long ago.
    Fork {
        id: SandboxId,
        parent: Option<&'a Oversight>,
        heritage: &'a Heritage,
    },
    /// A resume, with the paused log if [`Heritage::reopen_log`] could carry that on.
    Pause(&'a Heritage, Option<&'a Log>),
    Orphan(&'a Remains),
}

/// Dropping it kills the guest and closes the log, without waiting for either.
pub struct Overseer {
    oversight: Arc<Oversight>,
    /// Where in the guest's journal to begin.
    since: Option<u64>,
    has_begun: bool,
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

impl Overseer {
    /// Puts the sandbox on record. Only then may its guest be started.
    pub fn open(home: &Home, setting: Setting, origin: Origin) -> Result<Self> {
        let (heritage, remains) = match origin {
            Origin::Template { .. } => (None, None),
            Origin::Fork { heritage, .. } | Origin::Pause(heritage, _) => (Some(heritage), None),
            Origin::Orphan(remains) => (None, Some(remains)),
        };
        let bindings = heritage.map(|it| &it.bindings).or(remains.map(|it| &it.bindings));
        let (log, policy) = (open_log(home, &setting, origin)?, setting.policy);
        let unstarted = match origin {
            Origin::Pause(_, Some(_)) => Unstarted::Pause,
            Origin::Orphan(_) => Unstarted::Detach,
            _ => Unstarted::End,
        };
        let egress = Egress::new(Options {
            policy,
            log: log.clone(),
            authority_key: home.authority_key(),
            bytes_per_second: setting.traits.limits.net_rate.map(|rate| rate.0),
            bindings: bindings.cloned().unwrap_or_default(),
        });
        let egress = egress.and_then(|egress| {
            custody::attach(home, egress.vault(), heritage, remains).map(|()| egress)
        });
        let logged = heritage.map(|it| &it.logged).or(remains.map(|it| &it.logged));
        let egress =
            egress.inspect_err(|error| unstarted.close(&log, EndReason::Failed, Some(error)))?;
        if let Origin::Fork { parent: Some(parent), .. } = origin {
            egress.vault().redactor().learn_from(parent.egress.vault().redactor());
        }
        let (granting, slowed_by, halted, is_closed) = Default::default();
        let oversight = Oversight {
            journal: Journal::after(remains.and_then(|it| it.last_logged), home.is_lasting()),
            log,
            egress,
            granting,
            logged: logged.cloned().unwrap_or_default().into(),
            slowed_by,
            halted,
            is_closed,
        };
        Ok(Self {
            oversight: Arc::new(oversight),
            since: heritage.map(|it| it.journal).or(remains.map(|_| 0)),
            has_begun: false,
            unstarted,
            watch: None,
        })
    }

    pub fn oversight(&self) -> &Oversight {
        &self.oversight
    }

    /// Records that the guest did not start.
    pub fn fail(&self, error: Error) -> Error {
        self.unstarted.close(&self.oversight.log, EndReason::Failed, Some(&error));
        self.oversight.explain(error)
    }

    /// Takes charge of a guest that has just started. From here on, `guest` acts only on record.
    pub async fn begin(
        &mut self,
        nic: impl AsyncRead + AsyncWrite + Send + 'static,
        killer: Killer,
        freezer: Freezer,
        guest: &mut Guest,
    ) -> Result<()> {
        let oversight = self.oversight.clone();
        oversight.log.wait_for_disk().await?;
        // Before the first record that could hold one of a tenant's secrets.
        oversight.egress.vault().review().await;
        let feed = oversight.journal.attach(guest, &oversight.policy().audit, self.since).await?;
        if let Some(authority) = oversight.egress.authority() {
            guest.ask(&Request::Trust(authority.to_owned())).await?;
        }
        guest.oversight = Some(oversight.clone());
        let (close, closing) = oneshot::channel();
        let duty = Duty { oversight, killer, freezer, ending: guest.ending.clone() };
        self.has_begun = true;
        self.watch = Some((close, tokio::spawn(duty.watch(feed, nic, closing))));
        Ok(())
    }

    /// Kills the guest, and returns once its log has its end. Fails if the log did.
    pub async fn end(
        self,
        reason: EndReason,
        limits: impl Future<Output = Result<Vec<Limit>>>,
    ) -> Result<()> {
        // A guest that has died can no longer be asked.
        let of_vmm = timeout(LAST_QUESTION, limits).await.ok().and_then(Result::ok);
        let _ = self.oversight.note_limits(Ok(of_vmm.unwrap_or_default()));
        let is_whole = self.oversight.journal.catch_up().await;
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

impl Drop for Overseer {
    fn drop(&mut self) {
        // The start was cancelled, or its failure has ended the log already.
        if !self.has_begun {
            self.unstarted.close(&self.oversight.log, EndReason::Interrupted, None);
        }
    }
}

struct Duty {
    oversight: Arc<Oversight>,
    killer: Killer,
    freezer: Freezer,
    ending: Ending,
}

impl Duty {
    /// Serves the guest until it or its log ends, or its owner closes it.
    async fn watch(
        self,
        feed: Feed,
        nic: impl AsyncRead + AsyncWrite,
        closing: oneshot::Receiver<Close>,
    ) -> Result<()> {
        let Oversight { log, egress, .. } = &*self.oversight;
        let (over, is_over) = oneshot::channel::<()>();
        let network = egress.serve(nic, async { drop(is_over.await) });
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
        self.oversight.is_closed.send_replace(true);
        Ok(closed.and(synced)?)
    }

    /// Keeps the log signed, and returns when a log that cannot be written is to end the sandbox.
    /// That never happens in the daemon, where the guest is frozen until its log works again.
    async fn keep_log(&self) -> Refused {
        let Oversight { log, journal, .. } = &*self.oversight;
        loop {
            let refusal = log.keep_signed().await;
            if !journal.waits_for_log {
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
        let Oversight { log, journal, halted, .. } = &*self.oversight;
        let halt =
            |reason, why: String| Close::End(reason, Some(halted.get_or_init(|| why).clone()));
        let pump = async { self.ending.explain(journal.pump(feed, log).await).await };
        tokio::select! {
            biased;
            refusal = self.keep_log() => halt(EndReason::LogFailed, refusal.to_string()),
            close = closing => close.unwrap_or(Close::End(EndReason::Stopped, Some(CUT_SHORT.to_owned()))),
            reason = self.ending.wait() => Close::End(EndReason::GuestEnded, Some(reason.to_string())),
            error = pump => match error.downcast::<Refused>() {
                Ok(refusal) => halt(EndReason::LogFailed, refusal.to_string()),
                Err(error) if self.ending.has_come() => Close::End(EndReason::GuestEnded, Some(error.to_string())),
                Err(error) => halt(EndReason::GuestEnded, format!("its agent stopped reporting: {error:#}")),
            },
        }
    }
}

fn open_log(home: &Home, setting: &Setting, origin: Origin) -> Result<Log> {
    let Setting { traits, ref policy, jailed } = *setting;
    let (store, terms) = (home.audit_logs()?, policy.audit.limits);
    let (id, birth, heritage, copy) = match origin {
        Origin::Template { cold, copy } => {
            let copy = copy.map(|path| {
                open_copy(path)
                    .with_context(|| format!("cannot write the audit log to {}", path.display()))
            });
            let birth = if cold { StartKind::Booted } else { StartKind::Restored };
            (SandboxId::random()?, birth, None, copy.transpose()?)
        }
        Origin::Fork { id, heritage, .. } => (id, StartKind::Forked, Some(heritage), None),
        Origin::Orphan(remains) => return Ok(remains.log.clone()),
        Origin::Pause(_, Some(log)) => {
            log.write(Event::Resumed { policy: policy.summary() }).inspect_err(|_| log.detach())?;
            return Ok(log.clone());
        }
        Origin::Pause(heritage, None) => {
            (SandboxId::random()?, StartKind::Resumed, Some(heritage), None)
        }
    };
    let log = store.create(id, terms, copy)?;
    log.write(Event::Created {
        birth,
        ancestor: heritage.map(|heritage| heritage.ancestor.clone()),
        template: traits.template.clone(),
        generation: traits.generation.clone(),
        cpus: traits.cpus,
        memory_mib: traits.memory_mib,
        jailed,
        emulated: traits.emulated,
        limits: serde_json::to_value(traits.limits)?,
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
