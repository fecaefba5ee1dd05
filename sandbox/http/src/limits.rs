//! The limits that all connections and requests share, and how much of each is in use.
//!
//! `docs/reference/limits.md` states the same figures.

use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use tokio::sync::Semaphore;

use crate::quota::{Caps, Quota};
use crate::rate::{Allowance, Rate};
use crate::waiting::Waiting;

const MIB: usize = 1 << 20;
const SECOND: Duration = Duration::from_secs(1);

/// The longest head of a request, or of a guest's answer. It is also the size of each connection's
/// buffers, of which there may be thousands.
pub const LONGEST_HEAD: usize = 32 << 10;

/// The longest JSON body, and the longest message of a stream.
pub const LONGEST_MESSAGE: usize = 4 << 20;

/// The time for the whole of such a message, and for each part of a file.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// The most connections that have not authenticated, and also the most that are idle after they have.
const MAX_WAITING: usize = 1024;

/// With this many idle connections, a project's clients are asked to close each after its answer.
/// With twice as many, the oldest is closed for them.
pub const MANY_IDLE: usize = 256;

/// The caps on each project's requests to the control plane that are under way.
pub const CONTROL_REQUESTS: Caps = Caps { each: 512, all: 1024, assured: 16 };

/// The caps on each project's requests inside sandboxes that are under way.
pub const INSIDE_REQUESTS: Caps = Caps { each: 1024, all: 3072, assured: 32 };

/// Uploads and downloads under way, each of which has a few of its parts in memory.
pub const TRANSFERS: Caps = Caps { each: 128, all: 384, assured: 8 };

/// The caps on the requests under way to one sandbox's public ports.
pub const PUBLIC_TO_SANDBOX: Caps = Caps { each: 128, all: 1024, assured: 0 };

/// The caps on those to all of a project's public ports.
pub const PUBLIC_TO_PROJECT: Caps = Caps { each: 384, all: 1024, assured: 0 };

/// A message up to this long has a budget of its own, so that long ones cannot keep it waiting.
pub const SMALL_MESSAGE: usize = 64 << 10;

/// The bytes of requests' bodies that are in memory, for each project.
const SMALL_BODIES: Caps = Caps { each: 8 * MIB, all: 24 * MIB, assured: 4 * SMALL_MESSAGE };
const LARGE_BODIES: Caps = Caps { each: 24 * MIB, all: 64 * MIB, assured: LONGEST_MESSAGE };

/// The estimated bytes of the values that were parsed from those bodies.
pub const PARSED_VALUES: Caps = Caps { each: 16 * MIB, all: 48 * MIB, assured: MIB };

/// The bytes of long answers that are being made, or that their clients have yet to read.
const ANSWERS: Caps = Caps { each: 32 * MIB, all: 96 * MIB, assured: MIB };

/// Requests with no valid credential, for each address. `/metrics` has the same again.
pub const ANONYMOUS_RATE: Allowance = Allowance { units: 100, period: SECOND, burst: 1000 };

/// Wrong signatures that had to be tried against every sandbox, for each address.
pub const SIGNATURE_RATE: Allowance = Allowance { units: 20, period: SECOND, burst: 100 };

/// TLS handshakes, for each address.
const HANDSHAKE_RATE: Allowance = Allowance { units: 200, period: SECOND, burst: 2000 };

/// Requests inside a project's sandboxes.
pub const INSIDE_RATE: Allowance = Allowance { units: 2000, period: SECOND, burst: 200 };

/// Requests to one sandbox's public ports.
pub const PUBLIC_RATE: Allowance = Allowance { units: 100, period: SECOND, burst: 1000 };

/// The bytes that those requests may add to its audit log.
pub const PUBLIC_RECORDS: Allowance =
    Allowance { units: 64 << 20, period: Duration::from_secs(86_400), burst: 64 << 20 };

/// What is in use of each limit, for all connections together.
pub struct Limits {
    /// The connections that have not authenticated, by their address.
    pub anonymous: Arc<Waiting>,
    /// The connections that wait for their next request, by the project of their last.
    pub idle: Arc<Waiting>,
    /// The connections whose short answers are on their way, and that are about to be idle.
    pub nearly_idle: Arc<Quota>,
    pub control_requests: Arc<Quota>,
    pub inside_requests: Arc<Quota>,
    pub transfers: Arc<Quota>,
    pub public_to_sandbox: Arc<Quota>,
    pub public_to_project: Arc<Quota>,
    pub small_bodies: Arc<Quota>,
    pub large_bodies: Arc<Quota>,
    pub parsed_values: Arc<Quota>,
    pub answers: Arc<Quota>,
    /// One long message is parsed at a time, since parsing takes more memory than its result.
    pub parsing: Arc<Semaphore>,
    pub anonymous_rate: Rate,
    pub metrics_rate: Rate,
    pub signature_rate: Rate,
    pub handshakes: Rate,
    pub inside_rate: Rate,
    pub public_rate: Rate,
    pub public_records: Rate,
}

impl Limits {
    /// Starts with nothing in use.
    pub fn new() -> Self {
        // Waiting connections must leave most descriptors to the sandboxes.
        let descriptors = getrlimit(Resource::Nofile).current.and_then(|it| it.try_into().ok());
        let max_waiting = MAX_WAITING.min(descriptors.unwrap_or(usize::MAX) / 8);
        Self {
            anonymous: Waiting::new(max_waiting, max_waiting),
            idle: Waiting::new(2 * MANY_IDLE, max_waiting),
            nearly_idle: Quota::new(Caps { each: usize::MAX, all: usize::MAX, assured: 0 }),
            control_requests: Quota::new(CONTROL_REQUESTS),
            inside_requests: Quota::new(INSIDE_REQUESTS),
            transfers: Quota::new(TRANSFERS),
            public_to_sandbox: Quota::new(PUBLIC_TO_SANDBOX),
            public_to_project: Quota::new(PUBLIC_TO_PROJECT),
            small_bodies: Quota::new(SMALL_BODIES),
            large_bodies: Quota::new(LARGE_BODIES),
            parsed_values: Quota::new(PARSED_VALUES),
            answers: Quota::new(ANSWERS),
            parsing: Arc::new(Semaphore::new(1)),
            anonymous_rate: Rate::new(ANONYMOUS_RATE),
            metrics_rate: Rate::new(ANONYMOUS_RATE),
            signature_rate: Rate::new(SIGNATURE_RATE),
            handshakes: Rate::new(HANDSHAKE_RATE),
            inside_rate: Rate::new(INSIDE_RATE),
            public_rate: Rate::new(PUBLIC_RATE),
            public_records: Rate::new(PUBLIC_RECORDS),
        }
    }
}
