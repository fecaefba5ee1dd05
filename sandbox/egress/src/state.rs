//! The state that all of one sandbox's connections and lookups share, and the options that it is
//! made from. `Egress` is the public handle to it.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use bellglass_audit::{Event, Log};
use bellglass_policy::{Denial, Policy};
use bellglass_secrets::{Redactor, Vault};
use tokio::sync::{Semaphore, broadcast, watch};

use crate::budget::Http2Budget;
use crate::dns::names::{Bindings, NameTable};
use crate::meter::{ByteRateLimiter, EventRateLimiter};
use crate::stop::StopReason;
use crate::tls::Inspector;
use crate::util::lock;

/// A subscriber that falls more denials behind than this misses some. The log has them all.
const UNREAD_DENIALS: usize = 32;

/// The most connections that a sandbox may make in a second.
const CONNECTION_RATE: u32 = 200;
/// The most names that a sandbox may have resolved upstream in a second.
const LOOKUP_RATE: u32 = 100;

/// The settings that a sandbox's egress starts with.
pub struct Options {
    pub policy: Arc<Policy>,
    pub log: Log,
    /// The file with the key of the certificate authority that guests trust. The key is made when
    /// first needed.
    pub authority_key: PathBuf,
    /// The limit for both directions of all connections together.
    pub bytes_per_second: Option<u64>,
    /// The addresses that the guest still remembers, if it was copied from another.
    pub bindings: Bindings,
}

/// The state of one sandbox's egress.
pub struct EgressState {
    /// The policy in force. Open connections subscribe to this, to be checked again when it
    /// changes.
    pub policies: watch::Sender<Arc<Policy>>,
    pub log: Log,
    pub vault: Vault,
    pub names: Mutex<NameTable>,
    /// The means to inspect TLS, which is made for the first policy that inspects anything.
    pub inspector: OnceLock<Inspector>,
    pub authority_key: PathBuf,
    /// Whether the guest has been given the CA certificate. A guest that starts with inspection on
    /// always has.
    pub is_trusted: AtomicBool,
    pub rate: Option<Arc<ByteRateLimiter>>,
    /// The sum of all connections' byte counts.
    pub bytes_transferred: Arc<AtomicU64>,
    pub connection_rate: EventRateLimiter,
    pub lookup_rate: EventRateLimiter,
    pub http2: Http2Budget,
    /// The memory that is left for reading model calls, at one permit a byte.
    pub model_budget: Arc<Semaphore>,
    pub denials: broadcast::Sender<String>,
}

impl EgressState {
    /// Makes the state. From here on, the log is redacted.
    pub fn new(options: Options) -> Result<Self> {
        let Options { policy, log, authority_key, bytes_per_second, bindings } = options;
        let redactor = Redactor::new(&policy.redact)?;
        let for_log = redactor.clone();
        log.redact_with(Arc::new(move |text| for_log.redact(text)));
        let inspector = if policy.inspects() {
            Some(Inspector::new(&authority_key, &policy.network.ca_files)?)
        } else {
            None
        };
        let policies = watch::Sender::new(policy);
        Ok(Self {
            vault: Vault::new(policies.subscribe(), log.clone(), redactor),
            names: Mutex::new(NameTable::restore(bindings)),
            is_trusted: inspector.is_some().into(),
            inspector: inspector.map(OnceLock::from).unwrap_or_default(),
            rate: bytes_per_second.map(ByteRateLimiter::new).map(Arc::new),
            bytes_transferred: Arc::default(),
            connection_rate: EventRateLimiter::new(CONNECTION_RATE),
            lookup_rate: EventRateLimiter::new(LOOKUP_RATE),
            http2: Http2Budget::default(),
            model_budget: Arc::new(Semaphore::new(bellglass_model_calls::BUDGET)),
            denials: broadcast::Sender::new(UNREAD_DENIALS),
            authority_key,
            policies,
            log,
        })
    }

    /// Returns the policy that is in force.
    pub fn policy(&self) -> Arc<Policy> {
        self.policies.borrow().clone()
    }

    /// Tells whoever runs the guest about `stop`, since a refused connection has no room for a
    /// reason.
    pub fn announce(&self, stop: &StopReason) {
        let mut words = stop.to_string().into_bytes();
        self.vault.redactor().redact(&mut words);
        bellglass_audit::mask_urls(&mut words);
        let _ = self.denials.send(String::from_utf8_lossy(&words).into_owned());
    }

    /// Announces and records the denial of a packet that belongs to no connection.
    pub fn refuse(&self, protocol: &str, address: Option<IpAddr>, port: u16, denial: Denial) {
        self.announce(&denial.clone().into());
        let name = address.and_then(|address| lock(&self.names).name_at(address));
        // If the denial cannot be recorded, the packet is refused all the same.
        let _ = self.log.write(Event::Connection {
            connection: None,
            protocol: protocol.to_owned(),
            address: address.filter(|_| name.is_none()),
            name: name.map(|name| name.as_str().into()),
            port,
            sent_bytes: 0,
            received_bytes: 0,
            duration_us: 0,
            denied: Some(denial.0.into()),
            error: None,
        });
    }
}
