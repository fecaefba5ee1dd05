//! What all of one sandbox's flows share.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use bellglass_audit::{Event, Log, Text};
use bellglass_policy::{Denial, Policy};
use tokio::sync::{Semaphore, broadcast, watch};

use crate::dns::Names;
use crate::meter::{Rate, Throttle};
use crate::tls::Inspector;
use crate::{Options, Redactor, Vault, http, model};

/// A listener that falls further behind misses some. The log has them all.
const UNREAD_DENIALS: usize = 32;

/// How many connections a sandbox may make a second, and how many of its names may go upstream.
const CONNECTION_RATE: u32 = 200;
const LOOKUP_RATE: u32 = 100;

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
    pub http2: http::Budget,
    pub model_budget: Arc<Semaphore>,
    pub denials: broadcast::Sender<String>,
}

/// Why a flow goes no further.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    Denied(Denial),
    Failed(String),
    /// A failure that the user is told of, as of a denial, since it names a remedy.
    Reported(String),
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
            http2: http::Budget::default(),
            model_budget: Arc::new(Semaphore::new(model::BUDGET)),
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
        let name = address.and_then(|address| crate::lock(&self.names).name_at(address));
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

impl Stop {
    /// As a record's `denied` and `error`.
    pub fn fields(stop: Option<&Self>) -> (Option<Text>, Option<Text>) {
        match stop {
            Some(Self::Denied(denial)) => (Some(denial.0.as_str().into()), None),
            Some(Self::Failed(error) | Self::Reported(error)) => {
                (None, Some(error.as_str().into()))
            }
            None => (None, None),
        }
    }

    pub fn denied(why: impl Into<String>) -> Self {
        Self::Denied(Denial(why.into()))
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Denied(denial) => write!(f, "denied: {denial}"),
            Self::Failed(error) | Self::Reported(error) => f.write_str(error),
        }
    }
}

impl From<Denial> for Stop {
    fn from(denial: Denial) -> Self {
        Self::Denied(denial)
    }
}

impl From<std::io::Error> for Stop {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<bellglass_audit::Refused> for Stop {
    fn from(refusal: bellglass_audit::Refused) -> Self {
        Self::Failed(refusal.to_string())
    }
}
