//! The commands that act on a daemon's sandboxes, as an SDK would.

mod copy;
mod envd;
mod exec;
mod fetch;
mod guest_entry;
mod put;

use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, Result, bail};
use bellglass_core::text::{json_text, printable};
use serde_json::{Value, json};
use ureq::http::{Request, Response, StatusCode};
use ureq::{Agent, Body};

use crate::stdio::print;

const ANSWER_LIMIT: Duration = Duration::from_secs(600);
const LONGEST_ANSWER: u64 = 64 << 20;

// Deferred, so that no other command waits for these arguments to be built.
#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// List a daemon's sandboxes
    Ls {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Run a command in a daemon's sandbox
    Exec(Box<exec::Arguments>),
    /// Copy a file or a folder into a daemon's sandbox, or out of it
    Cp(Box<copy::Arguments>),
    /// Save a sandbox to the disk, and free its memory
    Pause { id: String },
    /// Carry on with a paused sandbox
    Resume {
        id: String,
        /// How long it then runs [default: 300]
        #[arg(long, value_name = "SECONDS")]
        timeout: Option<u32>,
    },
    /// Copy a running sandbox, and print the copies' ids
    Fork {
        id: String,
        #[arg(long, value_name = "N", default_value = "1")]
        count: u32,
        /// How long each runs [default: 300]
        #[arg(long, value_name = "SECONDS")]
        timeout: Option<u32>,
    },
    /// End sandboxes, running or paused
    Kill {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

struct Client {
    agent: Agent,
    url: String,
    key: String,
}

/// Runs one of the commands that talk to a daemon, and returns the exit status.
pub async fn run(command: Command) -> Result<u8> {
    let client = Client::from_env()?;
    let act = |id: &str, verb, order| {
        client.call("POST", &format!("{}/{verb}", client.path_of(id)?), &order)
    };
    match command {
        Command::Ls { json } => {
            let all = client.list()?;
            print(&if json { json_text(&all)? } else { table(&all) })?;
        }
        Command::Exec(arguments) => return exec::exec(&client, *arguments).await,
        Command::Cp(arguments) => return copy::copy(&client, *arguments).await,
        Command::Pause { id } => drop(act(&id, "pause", json!({}))?),
        Command::Resume { id, timeout } => {
            drop(act(&id, "connect", json!({ "timeout": timeout }))?)
        }
        Command::Fork { id, count, timeout } => {
            let children: Vec<Value> =
                read(act(&id, "fork", json!({ "count": count, "timeout": timeout }))?)?;
            children.iter().try_for_each(|child| print(&cell(&child["sandbox"]["sandboxID"])))?;
        }
        Command::Kill { ids } => {
            ids.iter().try_for_each(|id| {
                client.call("DELETE", &client.path_of(id)?, &json!({})).map(drop)
            })?;
        }
    }
    Ok(0)
}

impl Client {
    fn from_env() -> Result<Self> {
        let read = |name| {
            env::var(name)
                .with_context(|| format!("{name} is not set; run: eval \"$(bellglass env)\""))
        };
        let url = read("E2B_API_URL")?;
        let key = read("E2B_API_KEY")?;
        anyhow::ensure!(
            url.starts_with("http://"),
            "E2B_API_URL must be the daemon's own http:// address"
        );
        Ok(Self {
            agent: agent(Some(ANSWER_LIMIT)),
            url: url.trim_end_matches('/').to_owned(),
            key,
        })
    }

    fn call(&self, method: &str, path: &str, body: &Value) -> Result<Response<Body>> {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request =
            request.header("x-api-key", &self.key).header("content-type", "application/json");
        let response = match method {
            "POST" => self.agent.run(request.body(body.to_string())?),
            _ => self.agent.run(request.body(())?),
        };
        accept(response, &self.url)
    }

    fn list(&self) -> Result<Vec<Value>> {
        let mut all = Vec::new();
        let mut query = String::new();
        loop {
            let page = self.call("GET", &format!("/v2/sandboxes{query}"), &Value::Null)?;
            let next = page
                .headers()
                .get("x-next-token")
                .and_then(|token| token.to_str().ok())
                .map(str::to_owned);
            all.extend(read::<Vec<Value>>(page)?);
            let Some(next) = next else { return Ok(all) };
            query = format!("?nextToken={next}");
        }
    }

    /// Returns the route of a sandbox. The start of an id will do.
    fn path_of(&self, start: &str) -> Result<String> {
        let mut ids =
            Vec::from_iter(self.list()?.iter().map(|sandbox| cell(&sandbox["sandboxID"])));
        ids.retain(|id| !start.is_empty() && id.starts_with(start));
        match &ids[..] {
            [id] => Ok(format!("/sandboxes/{id}")),
            [] => bail!("no sandbox's id starts with {start:?}; `bellglass ls` lists them"),
            _ => bail!("the ids of {} sandboxes start with {start:?}; give more of it", ids.len()),
        }
    }
}

fn agent(time_limit: Option<Duration>) -> Agent {
    let config = Agent::config_builder().http_status_as_error(false).max_redirects(0).proxy(None);
    config.timeout_global(time_limit).build().into()
}

/// An error of the daemon's own.
#[derive(Debug)]
struct Refusal {
    status: StatusCode,
    message: String,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Returns whether the daemon refused a file operation because of that file, so that others may
/// still work.
fn concerns_one_file(error: &anyhow::Error) -> bool {
    const STATUSES: [StatusCode; 6] = [
        StatusCode::BAD_REQUEST,
        StatusCode::FORBIDDEN,
        StatusCode::NOT_FOUND,
        StatusCode::CONFLICT,
        StatusCode::PAYLOAD_TOO_LARGE,
        StatusCode::INSUFFICIENT_STORAGE,
    ];
    error.downcast_ref().is_some_and(|refusal: &Refusal| STATUSES.contains(&refusal.status))
}

fn accept(response: Result<Response<Body>, ureq::Error>, url: &str) -> Result<Response<Body>> {
    let response = response.with_context(|| format!("cannot reach the daemon at {url}"))?;
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let problem: Value = read(response).with_context(|| format!("the daemon answered {status}"))?;
    bail!(Refusal { status, message: cell(&problem["message"]) })
}

/// Returns `None` if the daemon refused with this status.
fn unless<T>(status: StatusCode, outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.downcast_ref().is_some_and(|it: &Refusal| it.status == status) => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

fn read<T: serde::de::DeserializeOwned>(response: Response<Body>) -> Result<T> {
    let bytes = response.into_body().into_with_config().limit(LONGEST_ANSWER).read_to_vec()?;
    Ok(serde_json::from_slice(&bytes)?)
}

fn cell(value: &Value) -> String {
    printable(&value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

fn table(all: &[Value]) -> String {
    let row = |[id, state, cpus, memory, end, template]: [String; 6]| {
        format!("{id:24}  {state:7}  {cpus:>4}  {memory:>10}  {end:19.19}  {template}")
    };
    let heading =
        ["ID", "STATE", "CPUS", "MEMORY MiB", "ENDS (UTC)", "TEMPLATE"].map(str::to_owned);
    let fields = ["sandboxID", "state", "cpuCount", "memoryMB", "endAt", "templateID"];
    let rows = all.iter().map(|sandbox| {
        let mut cells = fields.map(|field| cell(&sandbox[field]));
        if sandbox["state"] == "paused" {
            cells[4].clear();
        }
        cells
    });
    Vec::from_iter([heading].into_iter().chain(rows).map(row)).join("\n")
}
