//! The daemon that `bellglass serve` runs. It serves sandboxes to many tenants, behind the protocol
//! of E2B's SDKs. It is built on `bellglass-sandbox` and `bellglass-build`, and only the command
//! line depends on it.
//!
//! ```text
//! server → routes → control → node → admission, pool     create, pause, fork, kill
//!                           → templates                  builds and snapshots
//!                 → data_plane → envd                    commands and files
//!                              → interpreter             run_code
//!                              → ports                   the guest's own servers
//!                 → web                                  the page
//! ```
//!
//! Every task that changes a sandbox runs to its end, whether or not its client is still there.

mod admission;
mod authorized;
mod body;
mod control;
mod data_plane;
pub mod database;
mod deadline;
mod disk;
mod domain;
mod envd;
mod error;
mod grants;
mod handle;
mod idle;
mod interpreter;
mod memory;
mod node;
pub mod otlp;
mod paging;
pub mod pool;
mod ports;
mod quarantine;
mod retention;
mod routes;
mod running;
mod server;
pub mod templates;
pub mod tls;
mod upkeep;
mod usage;
mod web;

use std::fs::{self, File};
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{process, thread};

use anyhow::{Context, Result, anyhow, ensure};
use bellglass_core::{Home, report};
use bellglass_policy::Size;
use bellglass_sandbox::secret_store;
use bellglass_setup::Installation;
use serde_json::json;
use tokio::net::TcpListener;

use self::database::Database;
pub use self::domain::Domain;
use self::node::Node;

const LOCK: &str = "lock";
const URL: &str = "url";

pub struct Options {
    pub listen: SocketAddr,
    pub domain: Domain,
    pub tls: tls::Options,
    pub pools: pool::Options,
    pub emulated: bool,
    pub jailed: bool,
    /// How long a sandbox may be idle before it is suspended.
    pub idle_limit: Duration,
    /// How long it may run after a create or a resume before it is paused.
    pub max_lifetime: Duration,
    /// How much memory all running sandboxes may have, in place of what the host has.
    pub max_memory_mib: Option<u64>,
    /// How much of the home's file system stays free, in place of the default.
    pub disk_reserve: Option<Size>,
    /// A key for the project `default`.
    pub first_key: Option<String>,
    pub otlp: otlp::Options,
}

/// Serves until `stop` returns, and then pauses every sandbox for the next daemon. If `stop` returns
/// again, a drain that cannot finish gives up.
pub async fn serve(
    mut installation: Installation,
    mut options: Options,
    mut stop: impl AsyncFnMut(),
) -> Result<()> {
    let (database, folder) = (Database::open(&installation.home)?, installation.home.daemon());
    let lock = File::create(folder.join(LOCK))?;
    // `url_of` takes it for a moment.
    let is_free = |_| lock.try_lock().map_err(|_| thread::sleep(Duration::from_millis(10))).is_ok();
    ensure!((0..10).any(is_free), "another daemon is using {}", installation.home.root().display());
    let _ = fs::remove_file(folder.join(URL));
    if let Some(key) = &options.first_key
        && !database.set_variable_key(key).context("BELLGLASS_API_KEY")?
    {
        report::error(&anyhow!(
            "BELLGLASS_API_KEY has been revoked, and opens nothing; replace it"
        ));
    }
    database.prepare_for_daemon()?;
    let second_connection = Database::open(&installation.home)?;
    let listener = TcpListener::bind(options.listen).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {} (--listen)", options.listen))?;
    let address = listener.local_addr()?;
    options.domain.port.get_or_insert(address.port());
    let tls = options.tls.acceptor(&installation.home, options.domain.name.as_str())?;

    installation.home = installation.home.detached();
    let node = Node::new(installation, database, options)?;
    let url = format!("http://{address}");
    node.installation.home.write(&folder.join(URL), url.as_bytes())?;
    node.recover().await?;
    let _ = templates::recover(&node).inspect_err(report::error);
    tokio::spawn(secret_store::keep_revoking(node.installation.home.clone()));
    let refill = node.clone();
    tokio::spawn(async move { refill.pools.keep().await });
    report::event(
        "listening",
        json!({ "url": url, "domain": node.options.domain.authority(), "emulated": node.options.emulated }),
    );
    let drained = async {
        stop().await;
        report::event("draining", json!({}));
        let left_running = node.drain(stop()).await;
        let _ = node.database.sync().await.inspect_err(report::error);
        node.otlp.flush().await;
        left_running
    };
    let left_running = tokio::select! {
        left_running = drained => left_running,
        never = server::listen(&node, listener, tls) => match never {},
        never = upkeep::run(&node, second_connection) => match never {},
    };
    report::event("stopped", json!({ "not_paused": left_running }));
    report::flush();
    if left_running > 0 {
        // Returning would drop those sandboxes, which ends them. The next daemon adopts them as it
        // would after a crash, unless they were on an emulated host.
        process::exit(if node.options.emulated { 125 } else { 0 });
    }
    Ok(())
}

/// Where the daemon of this home listens, if one is running.
pub fn url_of(home: &Home) -> Option<String> {
    let is_running = File::open(home.daemon().join(LOCK)).ok()?.try_lock_shared().is_err();
    fs::read_to_string(home.daemon().join(URL)).ok().filter(|_| is_running)
}

/// Nothing here is left half-changed by a panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// So many random bytes, in hexadecimal.
fn token<const LEN: usize>() -> Result<String> {
    Ok(bellglass_audit::hex(&bellglass_audit::random::<LEN>()?))
}
