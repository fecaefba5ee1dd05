//! Defines [`AgentClient`], which opens connections to a guest's agent and starts commands. The
//! submodules add its operations on files and on whole trees.

mod details;
pub(crate) mod files;
pub(crate) mod transfer;
pub(crate) mod tree_relay;

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use bellglass_audit::{CommandKind, lock};
use bellglass_core::ProcessDefaults;
use bellglass_core::limits::Limits;
use bellglass_policy::Size;
use bellglass_protocol::{
    Event, Exec, Failure, FailureKind, MAX_KEPT_CHUNK, REVISION, Receipt, Reclaimed, Replay,
    Request, Usage,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::OnceCell;
use tokio::time::timeout;

use crate::auditor::Auditor;
use crate::connection::{Connection, unexpected};
use crate::execution::{Events, Execution, Keeping};
use crate::exit_watch::{ExitWatch, NoAnswer};

/// How long a guest may take to answer. The limit is far above any real answer's time, even on an
/// emulated host.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(120);

/// The most bytes that are read of a list of users or groups.
const LONGEST_ACCOUNT_FILE: usize = 64 << 10;

/// The future of a connection that is being opened.
type Dialling = Pin<Box<dyn Future<Output = Result<Connection>> + Send>>;

/// Makes requests of one guest's agent, each on a connection of its own.
#[derive(Clone)]
pub struct AgentClient {
    dial: Arc<dyn Fn() -> Dialling + Send + Sync>,
    /// A connection that was opened before it was needed.
    spare: Arc<Mutex<Option<Connection>>>,
    /// The watch that says why the guest has gone, when a connection breaks.
    pub exit_watch: ExitWatch,
    /// The defaults that commands and file operations start from.
    defaults: ProcessDefaults,
    /// The limit on each command's two output streams together.
    pub output_limit: Option<Size>,
    /// The auditor records what is asked through this client. Only a sandbox sets one.
    auditor: Option<Arc<dyn Auditor>>,
    /// The agent's revision, once it has been asked. A paused guest keeps the agent that it had.
    revision: Arc<OnceCell<u32>>,
}

/// A command that an earlier host process left running in the guest. The guest reports all of it,
/// so none of it can be trusted.
pub struct ReclaimedCommand {
    pub found: Reclaimed,
    /// Where the output that the guest sends again starts. An agent of revision 1 sends none again.
    pub replay: Option<Replay>,
    connection: Connection,
}

impl AgentClient {
    /// Returns a client that calls `dial` to open each stream to the agent.
    pub fn over<S, F>(dial: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        S: AsyncRead + AsyncWrite + Send + 'static,
        F: Future<Output = Result<S>> + Send + 'static,
    {
        let dial = move || -> Dialling {
            let stream = dial();
            Box::pin(async { stream.await.map(Connection::new) })
        };
        let exit_watch = ExitWatch::channel().1;
        let defaults = ProcessDefaults::default();
        Self {
            dial: Arc::new(dial),
            spare: Arc::default(),
            exit_watch,
            defaults,
            output_limit: None,
            auditor: None,
            revision: Arc::default(),
        }
    }

    /// Returns the client that a sandbox uses for its own guest.
    pub fn of_sandbox(
        self,
        exit_watch: ExitWatch,
        defaults: ProcessDefaults,
        limits: &Limits,
    ) -> Self {
        Self { exit_watch, defaults, output_limit: limits.output, ..self }
    }

    /// Returns a client of the same agent that has `auditor` record each command and file operation.
    pub fn audited_by(&self, auditor: Arc<dyn Auditor>) -> Self {
        Self { auditor: Some(auditor), ..self.clone() }
    }

    /// Starts a command, beside any that are running already. The template's variables, user and
    /// folder apply unless `exec` sets its own.
    pub async fn exec(&self, exec: Exec) -> Result<Execution> {
        self.exec_with(exec, &[]).await
    }

    /// Starts a command that needs some of the policy's secrets. The command has them until it
    /// exits, or until its [`Events`] are dropped.
    pub async fn exec_with(&self, exec: Exec, secrets: &[String]) -> Result<Execution> {
        self.exec_labelled(exec, secrets, None).await
    }

    /// Starts a command like [`AgentClient::exec_with`]. With `keeping`, if its connection is
    /// cut, the guest keeps it for [`AgentClient::reclaim`].
    pub async fn exec_labelled(
        &self,
        mut exec: Exec,
        secrets: &[String],
        keeping: Option<Keeping>,
    ) -> Result<Execution> {
        let ProcessDefaults { env, user, .. } = &self.defaults;
        let template = env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let extra = self.auditor.iter().flat_map(|auditor| auditor.extra_variables());
        let defaults = template.chain(extra.copied());
        exec.env.splice(..0, defaults.map(|(name, value)| (name.into(), value.into())));
        exec.user = exec.user.or_else(|| user.clone());
        exec.dir = Some(self.resolve(exec.dir.as_deref().unwrap_or_default()));

        let keeping = async {
            Ok(match keeping {
                Some(keeping) => Some((keeping, self.revision().await?)),
                None => None,
            })
        };
        let (connection, keeping) = tokio::try_join!(self.connect(), keeping)?;
        let mut audit = None;
        match &self.auditor {
            Some(auditor) => {
                let auditor = Arc::clone(auditor);
                audit = Some(auditor.open_command(CommandKind::Program, &mut exec, secrets).await?);
            }
            None => ensure!(secrets.is_empty(), "only a sandbox has secrets"),
        }
        let mut execution =
            Execution::start_audited(connection, exec, keeping, self.exit_watch.clone(), audit)
                .await?;
        execution.events.limit_output(self.output_limit);
        Ok(execution)
    }

    /// Finds the first labelled command whose id is above `after`.
    pub async fn reclaim(&self, after: u64) -> Result<Option<ReclaimedCommand>> {
        let replays = self.revision().await? > 1;
        let request =
            if replays { Request::ReclaimKept { after } } else { Request::Reclaim { after } };
        let (found, mut connection) = match self.request(&request).await? {
            (Event::Reclaimed(found), connection) if found.id > after => (found, connection),
            (Event::Done, _) => return Ok(None),
            (event, _) => return Err(unexpected(event)),
        };
        let mut replay = None;
        if replays {
            connection.reader.limit_reads(MAX_KEPT_CHUNK);
            match self.in_time(connection.receive()).await? {
                Event::Replay(found) => replay = Some(found),
                event => return Err(unexpected(event)),
            }
        }
        Ok(Some(ReclaimedCommand { found, replay, connection }))
    }

    /// Takes over a command that [`AgentClient::reclaim`] found. `exec` is recorded as the command,
    /// and has the time that it has left. What `receipt` covers is left out of its output.
    pub async fn reattach(
        &self,
        ReclaimedCommand { found, replay, connection }: ReclaimedCommand,
        mut exec: Exec,
        receipt: Receipt,
    ) -> Result<Execution> {
        let auditor = self.auditor.as_ref().context("only a sandbox keeps commands")?;
        let mut audit =
            Arc::clone(auditor).open_command(CommandKind::Inherited, &mut exec, &[]).await?;
        let ids = audit.record_start(Ok((found.id, found.pid)))?;
        if let Some(replay) = replay {
            audit.keep(found.id, replay.start, receipt);
        }
        let time_limit =
            exec.time_limit.filter(|_| !replay.is_some_and(|replay| replay.has_exited));
        let mut execution =
            Execution::over(connection, ids, time_limit, self.exit_watch.clone(), Some(audit));
        execution.events.limit_output(self.output_limit);
        Ok(execution)
    }

    /// Returns the label of a command whose output the guest keeps.
    pub async fn label(&self, id: u64) -> Result<String> {
        match self.request(&Request::Label { id }).await?.0 {
            Event::Label(label) => Ok(label),
            event => Err(unexpected(event)),
        }
    }

    /// Notes that the agent is this build's own, which saves asking for its revision.
    pub fn note_own_agent(&self) {
        let _ = self.revision.set(REVISION);
    }

    /// Returns the revision of the guest's agent, which says what requests it knows.
    pub async fn revision(&self) -> Result<u32> {
        let ask = async || match self.request(&Request::Revision).await?.0 {
            Event::Revision(revision) => Ok(revision),
            Event::Failed(failure) if failure.kind == FailureKind::BadRequest => Ok(1),
            event => Err(unexpected(event)),
        };
        self.revision.get_or_try_init(ask).await.copied()
    }

    /// Fails unless the agent has at least this `revision`. `feature` ends the error's words, "whose
    /// agent cannot".
    pub async fn require_revision(&self, revision: u32, feature: &str) -> Result<()> {
        let message = format!(
            "this sandbox comes from an older bellglass, whose agent cannot {feature}; create a new \
             sandbox from a template"
        );
        ensure!(self.revision().await? >= revision, Failure::new(FailureKind::BadRequest, message));
        Ok(())
    }

    /// Kills a command, or what it left running. It is no error if nothing of it is left.
    pub async fn kill(&self, command: &Events) -> Result<()> {
        self.request(&command.kill_request()?).await.map(drop)
    }

    /// Returns a stream to a TCP port of the guest's, on which the host must send first. The caller
    /// must record the connection itself. If nothing listens there, the error is a
    /// [`Failure`](bellglass_protocol::Failure).
    pub async fn dial(&self, port: u16) -> Result<impl AsyncRead + AsyncWrite + use<>> {
        self.dial_servers(port, true).await
    }

    /// Does [`AgentClient::dial`]. Without `reaches_loopback`, only a server that listens on all
    /// addresses is reached.
    pub async fn dial_servers(
        &self,
        port: u16,
        reaches_loopback: bool,
    ) -> Result<impl AsyncRead + AsyncWrite + use<>> {
        let request = if reaches_loopback {
            Request::Dial { port }
        } else {
            self.require_revision(3, "hide the servers on loopback").await?;
            Request::DialExposed { port }
        };
        match self.request(&request).await? {
            (Event::Done, connection) => Ok(connection.into_stream()),
            (event, _) => Err(unexpected(event)),
        }
    }

    /// Returns the guest's use of resources, as the guest itself reports it.
    pub async fn usage(&self) -> Result<Usage> {
        match self.request(&Request::Usage).await?.0 {
            Event::Usage(usage) => Ok(usage),
            event => Err(unexpected(event)),
        }
    }

    /// Makes a request whose only answer is that it has been carried out.
    pub async fn ask(&self, request: &Request) -> Result<()> {
        self.in_time(self.connect().await?.ask(request)).await
    }

    /// Sends `request`, and returns the first answer with the connection on which any others come.
    pub async fn request(&self, request: &Request) -> Result<(Event, Connection)> {
        let mut connection = self.connect().await?;
        self.in_time(async move {
            connection.send(request).await?;
            Ok((connection.receive().await?, connection))
        })
        .await
    }

    /// Makes `path` absolute. A relative path starts at the template's folder.
    fn resolve(&self, path: &[u8]) -> Vec<u8> {
        let folder = self.defaults.workdir.as_deref().unwrap_or("/");
        match path {
            [] => folder.into(),
            [b'/', ..] => path.to_vec(),
            _ => [folder.trim_end_matches('/').as_bytes(), path].join(&b'/'),
        }
    }

    /// Opens a new connection to the agent, within the time limit.
    pub async fn connect(&self) -> Result<Connection> {
        let spare = lock(&self.spare).take();
        match spare {
            Some(connection) => Ok(connection),
            None => self.in_time((self.dial)()).await,
        }
    }

    /// Opens the connection for the next request, which then need not wait for one.
    pub async fn connect_ahead(&self) -> Result<()> {
        let connection = self.connect().await?;
        *lock(&self.spare) = Some(connection);
        Ok(())
    }

    /// Returns the start of a file such as `/etc/passwd`, which is empty if the image has no such file.
    pub async fn account_file(&self, path: &str) -> Result<String> {
        let mut parts = self.files(Some("0")).read(path.as_bytes(), 0).await?;
        let mut bytes = Vec::new();
        while bytes.len() < LONGEST_ACCOUNT_FILE {
            match parts.next().await {
                Ok(Some(part)) => bytes.extend(part),
                Err(error) if !error.is::<Failure>() => return Err(error),
                _ => break,
            }
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Runs `step` within the usual time limit for an answer.
    async fn in_time<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        self.within(RESPONSE_TIMEOUT, step).await
    }

    /// Runs `step` within `limit`. If the step fails, its error is explained and redacted.
    async fn within<T>(&self, limit: Duration, step: impl Future<Output = Result<T>>) -> Result<T> {
        match timeout(limit, step).await {
            Ok(Ok(value)) => Ok(value),
            Ok(Err(error)) => Err(self.redact(self.exit_watch.explain(error).await)),
            Err(_) => Err(Error::msg(NoAnswer::TooSlow)),
        }
    }

    /// Hides secrets in an error. Every error that may hold text from the guest must pass through
    /// here.
    fn redact(&self, error: Error) -> Error {
        match &self.auditor {
            Some(auditor) => auditor.redact_error(error),
            None => error,
        }
    }
}

#[cfg(test)]
mod tests;
