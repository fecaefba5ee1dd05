//! Carries out a build's steps in a guest.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;
use std::{error, fmt};

use anyhow::{Context, Error, Result, anyhow, bail};
use bellglass_agent_client::{Execution, Import, Progress};
use bellglass_core::Home;
use bellglass_core::run_dir::descriptor_path;
use bellglass_image::{Bundle, TooLarge};
use bellglass_policy::Size;
use bellglass_protocol::{Exec, Exit, Failure, Stream};
use bellglass_sandbox::Guest;
use tokio::task::spawn_blocking;

use crate::progress::BuildLog;

/// One step of a build.
pub struct Step {
    /// Where it was asked for, such as a file and a line.
    pub place: String,
    pub text: String,
    pub action: Action,
}

/// The work that a step does.
pub enum Action {
    Run { exec: Exec, secrets: Vec<String> },
    Copy(Vec<Import>),
    Unpack(Unpack),
    Folder { path: String, owner: Option<String> },
}

/// A step like `COPY`, whose source is a tar archive that may be hostile.
pub struct Unpack {
    pub archive: Arc<dyn AsRef<File> + Send + Sync>,
    pub max_size: Size,
    /// The sources are its entries that lie this far below its root.
    pub depth: usize,
    pub target: String,
    pub owner: Option<String>,
    pub mode: Option<u16>,
}

/// A failure that comes of what a build was given, and tells nothing of the host.
#[derive(Debug)]
pub struct Fault(pub String);

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl error::Error for Fault {}

impl Fault {
    /// Marks an error in reading an image or an archive, unless the host's own files gave it.
    pub fn of_input(error: Error) -> Error {
        use ErrorKind::{InvalidData, InvalidInput, UnexpectedEof};
        let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
        let is_hosts =
            causes.any(|cause| !matches!(cause.kind(), InvalidData | InvalidInput | UnexpectedEof));
        if is_hosts || error.is::<TooLarge>() { error } else { Self(format!("{error:#}")).into() }
    }
}

/// Runs the steps in the guest, in order.
pub async fn run(
    home: &Home,
    guest: &Guest,
    steps: Vec<Step>,
    limit: Duration,
    log: &BuildLog,
) -> Result<()> {
    let count = steps.len();
    for (number, Step { place, text, action }) in (1..).zip(steps) {
        (log.show)(format!("Step {number} of {count}: {}", log.clean(&text)));
        let done = async {
            match action {
                Action::Run { exec, secrets } => {
                    command(guest, Exec { time_limit: Some(limit), ..exec }, &secrets, log).await
                }
                Action::Folder { path, owner } => {
                    guest.provide_folder(path.as_bytes(), owner).await
                }
                Action::Copy(imports) => {
                    for import in imports {
                        guest.copy_in(import).await?;
                    }
                    Ok(())
                }
                Action::Unpack(order) => unpack(home, guest, order).await,
            }
        };
        // The error becomes text, so that a step's missing program does not give the build a
        // command's status.
        let as_text = |error: Error| {
            if error.is::<Failure>() {
                anyhow!(Fault(log.mask.apply(&format!("{error:#}"))))
            } else {
                error
            }
        };
        done.await.map_err(as_text).context(place)?;
    }
    Ok(())
}

async fn unpack(home: &Home, guest: &Guest, order: Unpack) -> Result<()> {
    let Unpack { archive, max_size, depth, mut target, owner, mode } = order;
    // Opened anew, since another build may be reading it too.
    let home = home.clone();
    let file = File::open(descriptor_path((*archive).as_ref()))?;
    let read = move || {
        let bundle = Bundle::read(&home, file, max_size)?;
        let sources = bundle.entries_at(depth)?;
        Ok((Arc::new(bundle), sources))
    };
    let (bundle, sources) = spawn_blocking(read).await?.map_err(Fault::of_input)?;
    if sources.len() > 1 && !target.ends_with('/') {
        target.push('/');
    }
    for source in sources {
        let bundle = bundle.clone();
        guest
            .send_tree(None, target.as_bytes(), owner.clone(), mode, move |send| {
                bundle.pack(&source, send)
            })
            .await?;
    }
    Ok(())
}

async fn command(guest: &Guest, exec: Exec, secrets: &[String], log: &BuildLog) -> Result<()> {
    let Execution { stdin, mut events, .. } = guest.exec_with(exec, secrets).await?;
    stdin.close().await;
    let (mut stdout, mut stderr) = (log.stream(), log.stream());
    let exit = loop {
        match events.next().await? {
            Progress::Output(Stream::Stdout, bytes) => stdout.push(&bytes),
            Progress::Output(Stream::Stderr, bytes) => stderr.push(&bytes),
            Progress::Exited(exit) => break exit,
        }
    };
    match (exit, events.limits_reached().first()) {
        // As in a container, nothing that a step started outlasts it.
        (Exit::Code(0), _) => guest.kill(&events).await,
        (_, Some(limit)) => bail!(Fault(format!("the step reached its {limit} limit"))),
        (_, None) => bail!(Fault(format!("the step ended with {}", exit.status()))),
    }
}
