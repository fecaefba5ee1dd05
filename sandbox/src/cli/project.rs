//! `bellglass project` and `bellglass env`. A running daemon sees each change at its next request.

use std::path::{self, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::value_parser;

use super::print;
use crate::serve::database::{DEFAULT_PROJECT, Database, Project};
use crate::serve::{templates, url_of};
use crate::text::printable;
use crate::{Home, Policy};

// Deferred, so that no other command waits for these arguments to be built.
#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Make a project, or change what is given of one
    Set {
        #[arg(value_parser = parse_name)]
        name: String,
        /// What its sandboxes may reach, and their secrets [default: nothing]
        #[arg(long, value_name = "FILE")]
        policy: Option<PathBuf>,
        /// How many sandboxes it may have, running or paused [default: 100]
        #[arg(long, value_name = "N")]
        max_sandboxes: Option<u32>,
        /// How much memory its running sandboxes may have together [default: 16384]
        #[arg(long, value_name = "MiB")]
        max_memory: Option<u32>,
        /// How many requests it may make of the control plane in a second [default: 100]
        #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
        request_rate: Option<u32>,
    },
    /// List the projects
    Ls {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Print a new API key. It cannot be shown again
    Key { name: String },
    /// Revoke one of a project's keys, or all of them
    Revoke { name: String, key: Option<String> },
    /// Remove a project that has no sandboxes, with its keys, templates and snapshots
    Rm { name: String },
}

#[derive(clap::Args)]
pub struct EnvArguments {
    /// Whose key to print. Each call makes a new one, unless BELLGLASS_API_KEY or E2B_API_KEY is that project's
    #[arg(long, value_name = "NAME", default_value = DEFAULT_PROJECT)]
    project: String,
}

pub fn project(command: Command) -> Result<u8> {
    let home = Home::from_env()?;
    let database = Database::open(&home)?;
    match command {
        Command::Set { name, policy, max_sandboxes, max_memory, request_rate } => {
            let old = database.project(&name)?.unwrap_or(Project::new(&name));
            database.put_project(&Project {
                policy: policy.map(check_policy).transpose()?.or(old.policy),
                max_sandboxes: max_sandboxes.unwrap_or(old.max_sandboxes),
                max_memory_mib: max_memory.unwrap_or(old.max_memory_mib),
                request_rate: request_rate.unwrap_or(old.request_rate),
                name,
            })?;
        }
        Command::Ls { json } => {
            let all = database.projects()?;
            print(&if json { serde_json::to_string_pretty(&all)? } else { table(&all) })?;
        }
        Command::Key { name } => print(&database.new_key(&name)?)?,
        Command::Revoke { name, key } => {
            ensure!(
                database.revoke_keys(&name, key.as_deref())? > 0,
                "the project {name} has no such key"
            );
        }
        Command::Rm { name } => templates::remove_project(&home, &database, &name)?,
    }
    Ok(0)
}

pub fn env(EnvArguments { project }: EnvArguments) -> Result<u8> {
    let home = Home::from_env()?;
    // A script may have started it just now.
    let wait = |_| url_of(&home).ok_or_else(|| thread::sleep(Duration::from_millis(100))).ok();
    let url =
        (0..50).find_map(wait).context("no daemon is running; start `bellglass serve` first")?;
    let database = Database::open(&home)?;
    let is_its_own =
        |key: &String| database.project_of(key).ok().flatten().is_some_and(|it| it.name == project);
    let known = ["BELLGLASS_API_KEY", "E2B_API_KEY"]
        .into_iter()
        .filter_map(|name| std::env::var(name).ok())
        .find(is_its_own);
    let key = known.map_or_else(|| database.new_key(&project), Ok)?;
    // The domain keeps an SDK that ignores the URLs from sending its key and its code to E2B's cloud.
    print(&format!(
        "export E2B_API_URL='{url}'\nexport E2B_SANDBOX_URL='{url}'\nexport E2B_API_KEY={key}\nexport E2B_DOMAIN=localhost"
    ))?;
    Ok(0)
}

fn check_policy(path: PathBuf) -> Result<String> {
    Policy::read(&path)?;
    path::absolute(path)?
        .into_os_string()
        .into_string()
        .ok()
        .context("--policy: the path is not UTF-8")
}

fn parse_name(text: &str) -> Result<String> {
    let is_plain = text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'));
    ensure!(is_plain && (1..=64).contains(&text.len()), "a name is 1 to 64 of a-z, 0-9, - and _");
    Ok(text.to_owned())
}

fn table(all: &[Project]) -> String {
    let width = all.iter().map(|project| project.name.len()).max().unwrap_or(0).max(4);
    let rows = all.iter().map(|Project { name, policy, max_sandboxes, max_memory_mib, request_rate }| {
        let policy = policy.as_deref().map_or("none".to_owned(), printable);
        format!("{name:width$}  {max_sandboxes:>9}  {max_memory_mib:>10}  {request_rate:>10}  {policy}")
    });
    Vec::from_iter(
        [format!("{:width$}  SANDBOXES  MEMORY MiB  REQUESTS/S  POLICY", "NAME")]
            .into_iter()
            .chain(rows),
    )
    .join("\n")
}
