//! `bellglass serve`: sandboxes for many tenants, behind the protocol of E2B's SDKs.
//!
//! ```text
//! server → routes → control → fleet → admission, pool    create, pause, fork, kill
//!                           → templates                  builds and snapshots
//!                 → inside  → envd                       commands and files
//!                           → interpreter                run_code
//!                           → ports                      the guest's own servers
//!                 → web                                  the page
//! ```
//!
//! Every task that changes a sandbox runs to its end, whether or not its client is still there.

mod admission;
mod body;
mod control;
pub mod database;
mod deadline;
mod domain;
mod entry;
mod envd;
mod fleet;
mod grants;
mod inside;
mod interpreter;
mod live;
pub mod otlp;
mod paging;
pub mod pool;
mod ports;
mod problem;
mod report;
mod routes;
mod server;
pub mod templates;
pub mod tls;
mod usage;
mod visit;
mod web;

use std::fs::{self, File};
use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::net::TcpListener;

use self::database::Database;
pub use self::domain::Domain;
use self::fleet::Fleet;
use crate::{Home, Installation};

const LOCK: &str = "lock";
const URL: &str = "url";

pub struct Options {
    pub listen: SocketAddr,
    pub domain: Domain,
    pub tls: tls::Options,
    pub pools: pool::Options,
    pub emulated: bool,
    pub jailed: bool,
    /// How long a sandbox may go without a request.
    pub idle_limit: Duration,
    /// How long it may run in all.
    pub max_lifetime: Duration,
    /// A key for the project `default`.
    pub first_key: Option<String>,
    pub otlp: otlp::Options,
}

/// Serves until `stop` is ready, and then pauses every sandbox for the next daemon.
pub async fn serve(
    mut installation: Installation,
    mut options: Options,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let (database, folder) = (Database::open(&installation.home)?, installation.home.daemon());
    let lock = File::create(folder.join(LOCK))?;
    // `url_of` takes it for a moment.
    let is_free = |_| lock.try_lock().map_err(|_| thread::sleep(Duration::from_millis(10))).is_ok();
    ensure!((0..10).any(is_free), "another daemon is using {}", installation.home.root().display());
    let _ = fs::remove_file(folder.join(URL));
    if let Some(key) = &options.first_key {
        database.add_first_key(key).context("BELLGLASS_API_KEY")?;
    }
    let listener = TcpListener::bind(options.listen).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {} (--listen)", options.listen))?;
    let address = listener.local_addr()?;
    options.domain.port.get_or_insert(address.port());
    let tls = options.tls.acceptor(&installation.home, options.domain.name.as_str())?;

    installation.home = installation.home.lasting();
    let fleet = Fleet::new(installation, database, options)?;
    let url = format!("http://{address}");
    fleet.installation.home.write(&folder.join(URL), url.as_bytes())?;
    fleet.recover()?;
    let _ = templates::recover(&fleet).inspect_err(report::error);
    let keeper = fleet.clone();
    tokio::spawn(async move { keeper.pools.keep().await });
    report::event(
        "listening",
        json!({ "url": url, "domain": fleet.options.domain.authority(), "emulated": fleet.options.emulated }),
    );
    let drained = async {
        stop.await;
        report::event("draining", json!({}));
        fleet.drain().await;
        fleet.otlp.flush().await;
    };
    tokio::select! {
        () = drained => report::event("stopped", json!({})),
        never = server::listen(&fleet, listener, tls) => match never {},
    }
    report::flush();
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
