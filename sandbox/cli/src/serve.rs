//! `bellglass serve`, which turns its options into the daemon's and runs that.

use std::env;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bellglass_daemon::{Domain, Options, TlsOptions};
use bellglass_machine::backend_for;
use bellglass_node::{PoolOptions, WarmPool};
use bellglass_policy::Size;
use bellglass_setup::Installation;
use clap::value_parser;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};

use crate::host::{Host, HostChoice};
use crate::launcher::needed;
use crate::shape::parse_seconds;
use crate::signals::Signals;

/// Longer than any sandbox needs, and far from what a clock can hold.
const LONGEST_LIMIT: Duration = Duration::from_secs(366 * 86_400);

const STOP_SIGNALS: [Signal; 3] = [Signal::TERM, Signal::INT, Signal::QUIT];

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to take requests. Any other address than loopback needs --tls, --tls-cert, --behind-proxy
    /// or --plain-http
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:8787")]
    listen: SocketAddr,
    /// The name that leads here, as do all below it. Guests' ports are at PORT-ID.NAME
    #[arg(long, value_name = "NAME[:PORT]", default_value = "localhost")]
    domain: Domain,
    #[command(flatten)]
    tls: TlsArguments,
    #[command(flatten)]
    pools: PoolArguments,
    /// Pause a sandbox that has done nothing for this long. Its next request wakes it
    #[arg(long, value_name = "SECONDS", default_value = "900", value_parser = parse_limit)]
    idle_limit: Duration,
    /// Pause a sandbox that has run for this long since it was created or resumed
    #[arg(long, value_name = "SECONDS", default_value = "86400", value_parser = parse_limit)]
    max_lifetime: Duration,
    /// How much memory all running sandboxes may have together [default: nine tenths of the host's]
    #[arg(long, value_name = "MiB", value_parser = value_parser!(u64).range(1..))]
    max_memory: Option<u64>,
    /// How much of the home's file system to keep free [default: a tenth of it, up to 2G]
    #[arg(long, value_name = "SIZE")]
    disk_reserve: Option<Size>,
    /// Run VMMs without the jailer, where the host forbids it. That gives up a layer of defence
    #[arg(long)]
    no_jail: bool,
    /// Send every audit log to this OTLP/HTTP collector as it grows, with the headers in
    /// OTEL_EXPORTER_OTLP_HEADERS
    #[arg(long, value_name = "URL")]
    otlp: Option<String>,
}

#[derive(clap::Args)]
#[group(skip)]
struct TlsArguments {
    /// Take TLS, with an authority of the daemon's own. Plain HTTP is then only for loopback
    #[arg(long)]
    tls: bool,
    /// Take TLS with this chain, in PEM, which must cover *.DOMAIN
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// A proxy takes TLS for the daemon: take plain HTTP from any address, and trust X-Forwarded-Proto
    #[arg(long)]
    behind_proxy: bool,
    /// Take plain HTTP from any address. Keys and tokens then cross the network in clear
    #[arg(long)]
    plain_http: bool,
}

#[derive(clap::Args)]
#[group(skip)]
struct PoolArguments {
    /// Keep a pool of this template from the start, and for good. It may be repeated
    #[arg(long, value_name = "TEMPLATE[:CPUS:MiB]")]
    warm: Vec<WarmPool>,
    /// The fewest VMs to keep ready for each template and shape that is in use [default: 1]
    #[arg(long, value_name = "N")]
    pool_min: Option<usize>,
    /// The most. 0 turns pools off [default: 64, or 2 on an emulated host]
    #[arg(long, value_name = "N")]
    pool_max: Option<usize>,
    /// Pools give way when the host has less memory available than this
    #[arg(long, value_name = "MiB", default_value = "512")]
    pool_reserve: u32,
}

/// Runs the daemon until it gets a signal to stop.
pub async fn serve(
    installation: Installation,
    choice: HostChoice,
    arguments: Arguments,
) -> Result<u8> {
    let Arguments {
        listen,
        domain,
        tls,
        pools,
        idle_limit,
        max_lifetime,
        max_memory,
        disk_reserve,
        no_jail,
        otlp,
    } = arguments;
    let tls = TlsOptions {
        has_own_authority: tls.tls,
        certificate: tls.tls_cert.zip(tls.tls_key),
        behind_proxy: tls.behind_proxy,
        plain_http: tls.plain_http,
    };
    tls.check_address(listen)?;
    let emulated = match choice.resolve(&installation).await? {
        Host::Native => false,
        Host::Emulated { .. } if choice == HostChoice::Emulated => true,
        Host::Emulated { because } => bail!(
            "{because}. `serve --host emulated` works all the same, but is slow and no security boundary"
        ),
    };
    bellglass_setup::build_missing(&installation.cache, needed(emulated), emulated)?;
    // Each sandbox may hold hundreds of sockets.
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;

    let first_key =
        env::var_os("BELLGLASS_API_KEY").map(|key| key.to_string_lossy().trim().to_owned());
    let node = bellglass_node::Options {
        backend: backend_for(emulated, !no_jail),
        idle_limit,
        max_lifetime,
        max_memory_mib: max_memory,
        disk_reserve,
        pools: PoolOptions {
            warm: pools.warm,
            min: pools.pool_min,
            max: pools.pool_max,
            reserve_mib: pools.pool_reserve,
        },
        otlp_url: otlp,
    };
    let options = Options { listen, domain, tls, first_key, node };
    let mut signals = Signals::take_over()?;
    // Other signals, such as a closed terminal's or a log rotation's, must not stop the daemon.
    let stop = async || while !STOP_SIGNALS.contains(&signals.next().await.0) {};
    bellglass_daemon::serve(installation, options, stop).await.map(|()| 0)
}

fn parse_limit(text: &str) -> Result<Duration> {
    let limit = parse_seconds(text)?;
    ensure!(limit <= LONGEST_LIMIT, "give at most {} seconds", LONGEST_LIMIT.as_secs());
    Ok(limit)
}
