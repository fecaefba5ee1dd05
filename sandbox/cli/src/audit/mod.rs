//! `bellglass audit`.

mod destination;
mod export;
mod show;

use std::fs;
use std::io::{self, ErrorKind, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bellglass_audit::{Expiry, PublicKey, Store, Timestamp, Verdict};
use bellglass_audit_views::{Check, Flaws, Source, inert, listing};
use bellglass_core::Home;
use serde_json::json;

use crate::stdio::{self, print};

// Deferred, so that no other command waits for these arguments to be built.
#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List the logs, newest first
    Ls {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Show a log's process tree and timeline
    Show(Box<show::Arguments>),
    /// Check that a log is whole. Exits 0 if intact, 1 if tampered with, 2 if unfinished, 3 if torn
    Verify {
        /// A file, - for stdin, or the start of a sandbox's id
        log: PathBuf,
        #[command(flatten)]
        key: Key,
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Turn a log into OCSF events or a page, or send it to an OTLP collector
    Export(Box<export::Arguments>),
    /// Print the public key that verifies this installation's logs
    Key,
    /// Delete the logs whose time is up
    Prune,
}

#[derive(clap::Args)]
pub struct Key {
    /// The public key to verify with [default: this installation's]
    #[arg(long, value_name = "FILE_OR_BASE64")]
    key: Option<PathBuf>,
}

impl Key {
    fn load(&self) -> Result<Option<PublicKey>> {
        let Some(path) = &self.key else { return Home::existing_audit_key() };
        let key = match fs::read(path) {
            Ok(bytes) => String::from_utf8_lossy(&bytes).parse(),
            Err(error) => path.to_string_lossy().parse().with_context(|| error.to_string()),
        };
        key.map(Some).context("cannot use --key")
    }
}

/// Runs a subcommand of `bellglass audit`, and returns the exit status.
pub fn audit(command: Command) -> Result<u8> {
    let outcome = match command {
        Command::Ls { json } => list(json).map(|()| 0),
        Command::Show(arguments) => show::show(*arguments),
        Command::Verify { log, key, json } => verify(&log, &key, json),
        Command::Export(arguments) => export::export(*arguments),
        Command::Key => print(store()?.key().public().to_pem().trim_end()).map(|()| 0),
        Command::Prune => prune().map(|()| 0),
    };
    outcome.or_else(|error| match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(ErrorKind::BrokenPipe) => Ok(0),
        _ => Err(error),
    })
}

/// Opens this installation's logs, and ends those whose writers have died.
fn store() -> Result<Store> {
    let store = Home::from_env()?.audit_logs()?;
    store.tidy();
    Ok(store)
}

fn list(json: bool) -> Result<()> {
    let all = listing::list(&store()?)?;
    if !json {
        return print(&listing::table(&all));
    }
    let text = serde_json::to_string_pretty(&all)?;
    print(&Vec::from_iter(text.lines().map(|line| inert::json(line.as_bytes()))).join("\n"))
}

fn prune() -> Result<()> {
    let expiry = store()?.delete_expired(Timestamp::now(), usize::MAX);
    let Expiry { deleted, unsent } = expiry.context("cannot delete an expired log")?;
    let plural = if deleted == 1 { "" } else { "s" };
    print(&format!("Deleted {deleted} expired log{plural}."))?;
    if unsent > 0 {
        print(&format!(
            "Kept {unsent} that the daemon's collector does not have whole. \
             To give one up, delete its bookmark in serve/otlp, in the state folder."
        ))?;
    }
    Ok(())
}

fn verify(log: &Path, key: &Key, json: bool) -> Result<u8> {
    let mut source = open(Some(log))?;
    let key = key.load()?.context(
        "this installation has no audit key; pass --key with what `bellglass audit key` prints \
         on the host that wrote the log",
    )?;
    let (status, sentence, object) = match source.check(Some(&key))? {
        Check::Made(report) => {
            let status = match report.verdict {
                Verdict::Intact => 0,
                Verdict::Tampered { .. } => 1,
                Verdict::Unfinished { .. } => 2,
                Verdict::Torn { .. } => 3,
            };
            (status, report.to_string(), json!(report))
        }
        Check::Impossible(why) => {
            let named = source
                .named_key()
                .ok()
                .flatten()
                .ok_or_else(|| anyhow!("cannot verify the log: {why}"))?;
            let object =
                json!({ "verdict": "other_key", "key": named.to_string(), "problem": why });
            (1, format!("OTHER KEY: {why}"), object)
        }
    };
    print(&if json { object.to_string() } else { sentence }).map(|()| status)
}

/// Opens the log that the user named. Only an id, or no name at all, needs the state folder.
pub fn open(log: Option<&Path>) -> Result<Source> {
    let is_id = |name: &&str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    let path = match log {
        Some(path) if path == "-" => {
            ensure!(!io::stdin().is_terminal(), "stdin is a terminal; pipe a log in, or name one");
            return Ok(Source::new(io::stdin().as_fd().try_clone_to_owned()?.into()));
        }
        Some(path) => match path.to_str().filter(is_id).filter(|_| !path.is_file()) {
            Some(start) => store().and_then(|store| Ok(store.path(store.find(start)?)))?,
            None if path.is_dir() => bail!("{} is a folder; name a log in it", path.display()),
            None => path.to_owned(),
        },
        None => {
            let store = store()?;
            store.path(
                *store.list()?.first().context("there are no logs yet; each sandbox writes one")?,
            )
        }
    };
    Source::open(&path).with_context(|| format!("cannot read {}", path.display()))
}

fn warn(message: &str) {
    stdio::report(format_args!("{message}"));
}

/// Says what a reading left out, and gives the exit status.
pub fn conclude(flaws: Flaws) -> u8 {
    if flaws.unreadable_lines > 0 {
        warn(&format!("lines that are not records were left out: {}", flaws.unreadable_lines));
    }
    if flaws.writer_gone {
        warn("the log has no end, and nothing is writing it: its writer died, or it was cut off");
    }
    if flaws.writer_gone { 2 } else { 0 }
}
