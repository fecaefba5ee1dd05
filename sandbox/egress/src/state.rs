//! What all of one sandbox's flows share.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use bellglass_audit::{Event, Log};
use bellglass_policy::{Denial, Policy};
use bellglass_secrets::{Redactor, Vault};
use tokio::sync::{Semaphore, broadcast, watch};

use crate::budget::Budget;
use crate::dns::names::{Bindings, Names};
use crate::meter::{Rate, Throttle};
use crate::stop::Stop;
use crate::tls::Inspector;
use crate::util::lock;

/// A listener that falls further behind misses some. The log has them all.
const UNREAD_DENIALS: usize = 32;

/// How many connections a sandbox may make a second, and how many of its names may go upstream.
const CONNECTION_RATE: u32 = 200;
const LOOKUP_RATE: u32 = 100;

pub struct Options {
    pub policy: Arc<Policy>,
    pub log: Log,
    /// Where the key of the authority that guests trust is kept. It is made when first needed.
    pub authority_key: PathBuf,
    /// For both directions of all connections together.
    pub bytes_per_second: Option<u64>,
    /// What a guest that was copied from another still remembers.
    pub bindings: Bindings,
}

pub struct Gate {
    pub policies: watch::Sender<Arc<Policy>>,
    pub log: Log,
    pub vault: Vault,
    pub names: Mutex<Names>,
    /// Made for the first policy that inspects anything.
    pub inspector: OnceLock<Inspector>,
    pub authority_key: PathBuf,
    /// Whether the guest has been given its certificate, as one that starts with it always is.
    pub is_trusted: AtomicBool,
    pub rate: Option<Arc<Rate>>,
    /// The sum of all its connections' counts.
    pub bytes_transferred: Arc<AtomicU64>,
    pub connection_rate: Throttle,
    pub lookup_rate: Throttle,
    pub http2: Budget,
    pub model_budget: Arc<Semaphore>,
    pub denials: broadcast::Sender<String>,
}

impl Gate {
    pub fn new(options: Options) -> Result<Self> {
        let Options { policy, log, authority_key, bytes_per_second, bindings } = options;
        let redactor = Redactor::new(&policy.redact)?;
        let for_log = redactor.clone();
        log.redact_with(Arc::new(move |text| for_log.redact(text)));
        let inspector = || Inspector::new(&authority_key, &policy.network.ca_files);
        let inspector = policy.inspects().then(inspector).transpose()?;
        let policies = watch::Sender::new(policy);
        Ok(Self {
            vault: Vault::new(policies.subscribe(), log.clone(), redactor),
            names: Mutex::new(Names::restore(bindings)),
            is_trusted: inspector.is_some().into(),
            inspector: inspector.map(OnceLock::from).unwrap_or_default(),
            rate: bytes_per_second.map(Rate::new).map(Arc::new),
            bytes_transferred: Arc::default(),
            connection_rate: Throttle::new(CONNECTION_RATE),
            lookup_rate: Throttle::new(LOOKUP_RATE),
            http2: Budget::default(),
            model_budget: Arc::new(Semaphore::new(bellglass_model_calls::BUDGET)),
            denials: broadcast::Sender::new(UNREAD_DENIALS),
            authority_key,
            policies,
            log,
        })
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policies.borrow().clone()
    }

    /// Tells whoever runs the guest, since a refused connection has no room for a reason.
    pub fn announce(&self, stop: &Stop) {
        let mut words = stop.to_string().into_bytes();
        self.vault.redactor().redact(&mut words);
        bellglass_audit::mask_urls(&mut words);
        let _ = self.denials.send(String::from_utf8_lossy(&words).into_owned());
    }

    /// For a packet that belongs to no connection.
    pub fn refuse(&self, protocol: &str, address: Option<IpAddr>, port: u16, denial: Denial) {
        self.announce(&denial.clone().into());
        let name = address.and_then(|address| lock(&self.names).name_at(address));
        // If it cannot be recorded, it is refused all the same.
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
