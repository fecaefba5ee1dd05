//! VMs that nobody has used, ready for each template and shape that is in demand.
//!
//! A request only ever takes from a pool. The [`refill`] fills and empties them.

mod demand;

mod refill;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellglass_audit::lock;
use bellglass_core::limits::Limits;
use bellglass_machine::{Resources, SandboxSpec, VmBackend};
use bellglass_sandbox::WarmVm;
use bellglass_setup::Installation;
use bellglass_storage::template::Template;
use bellglass_telemetry::metrics::METRICS;
use serde::Serialize;
use serde_json::json;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use self::demand::Demand;
use crate::options::Options;

/// Tenants choose their shapes. Past this many, one pool goes to make room.
const MAX_POOLS: usize = 32;

/// A template's name, CPUs and memory, and the rates that its spares are held to, as JSON.
type Key = (String, u8, u32, String);

/// All the daemon's pools.
pub struct Pools {
    installation: Installation,
    backend: Arc<dyn VmBackend>,
    min: usize,
    max: usize,
    reserve_mib: u64,
    all: Mutex<BTreeMap<Key, Pool>>,
    /// Wakes the task that fills the pools.
    has_work: Notify,
    /// Tells that task to stop. It keeps the receiver until it has stopped every spare.
    is_closed: watch::Sender<bool>,
}

struct Pool {
    /// What its spares start from. Its policy is nobody's.
    spec: SandboxSpec,
    generation: Option<String>,
    /// Its VMs, the oldest first.
    spares: VecDeque<WarmVm>,
    demand: Demand,
    drawn_at: Instant,
    /// Whether the operator asked for it.
    is_permanent: bool,
    /// Whether a start has made the snapshot. Until then, a spare would only make it too.
    has_snapshot: bool,
    is_filling: bool,
    /// How long the last failure to fill it put off the next try, and until when.
    delay: Option<(Duration, Instant)>,
    projects: BTreeSet<String>,
}

/// What a tenant may see of a pool.
#[derive(Serialize)]
pub struct PoolSummary {
    /// The name of its template.
    pub template: String,
    /// The vCPUs of each spare.
    pub cpus: u8,
    /// The memory of each spare.
    pub memory_mib: u32,
    /// How many spares it has.
    pub ready: usize,
    /// How many it is being filled to.
    pub wanted: usize,
}

/// One request's dealings with its pool.
pub struct PoolLease {
    pools: Arc<Pools>,
    key: Key,
}

impl Pools {
    /// Makes the pools that the operator has asked for, still empty. It blocks.
    pub fn open(installation: &Installation, options: &Options) -> Result<Arc<Self>> {
        let Options { pools, backend, .. } = options;
        let (min, max) = pools.bounds(backend.profile())?;
        let mut all = BTreeMap::new();
        ensure!(pools.warm.len() < MAX_POOLS, "--warm may be given {} times", MAX_POOLS - 1);
        for warm in &pools.warm {
            let template = Template::open(&installation.home, &warm.template).context("--warm")?;
            template.prepare(&installation.cache)?;
            let (cpus, memory_mib) = warm.shape.unzip();
            let resources = Resources { cpus, memory_mib, ..Resources::default() };
            let spec = SandboxSpec::new(template, resources, Arc::default());
            let pool = Pool::new(&spec, spec.template.generation(&installation.cache));
            all.insert(key_of(&spec), Pool { is_permanent: true, has_snapshot: true, ..pool });
        }
        Ok(Arc::new(Self {
            installation: installation.clone(),
            backend: backend.clone(),
            min,
            max,
            reserve_mib: pools.reserve_mib.into(),
            all: all.into(),
            has_work: Notify::new(),
            is_closed: watch::Sender::default(),
        }))
    }

    /// Counts a request for such a sandbox. It blocks.
    pub fn draw(self: &Arc<Self>, project: &str, spec: &SandboxSpec) -> PoolLease {
        let key = key_of(spec);
        let mut all = lock(&self.all);
        if self.max > 0 && !*self.is_closed.borrow() {
            if all.len() == MAX_POOLS && !all.contains_key(&key) {
                let unwanted = least_wanted(&all).and_then(|key| all.remove(&key));
                if let Some(mut pool) = unwanted {
                    pool.evict(0, "too many pools");
                }
            }
            let generation = spec.template.generation(&self.installation.cache);
            let pool =
                all.entry(key.clone()).or_insert_with(|| Pool::new(spec, generation.clone()));
            if pool.move_to(&spec.template, generation) {
                pool.has_snapshot = false;
            }
            pool.demand.add();
            pool.drawn_at = Instant::now();
            pool.projects.insert(project.to_owned());
        }
        PoolLease { pools: self.clone(), key }
    }

    /// Counts the spares of all pools.
    pub fn spares(&self) -> usize {
        lock(&self.all).values().map(|pool| pool.spares.len()).sum()
    }

    /// Lists the operator's pools, and those that this project has drawn on.
    pub fn seen_by(&self, project: &str) -> Vec<PoolSummary> {
        let all = lock(&self.all);
        let seen = all.iter().filter(|(_, it)| it.is_permanent || it.projects.contains(project));
        Vec::from_iter(seen.map(|((template, cpus, memory_mib, _), pool)| PoolSummary {
            template: template.clone(),
            cpus: *cpus,
            memory_mib: *memory_mib,
            ready: pool.spares.len(),
            wanted: self.wanted(pool),
        }))
    }

    /// Returns once every spare has gone.
    pub async fn close(&self) {
        self.is_closed.send_replace(true);
        self.is_closed.closed().await;
    }

    fn wanted(&self, pool: &Pool) -> usize {
        pool.demand.peak().clamp(self.min, self.max)
    }
}

impl PoolLease {
    /// Takes the pool's oldest spare, if it has one.
    pub fn take_spare(&self) -> Option<WarmVm> {
        let mut all = lock(&self.pools.all);
        let spare = all.get_mut(&self.key).and_then(|pool| {
            pool.remove_exited();
            pool.spares.pop_front()
        });
        let outcome = if spare.is_some() { "hit" } else { "miss" };
        METRICS.pool_requests.get_or_create(&[("outcome", outcome)]).inc();
        spare
    }

    /// Notes that the request has started a sandbox of its own, and so made the snapshot.
    pub fn note_started(&self) {
        lock(&self.pools.all).entry(self.key.clone()).and_modify(|it| it.has_snapshot = true);
    }
}

impl Drop for PoolLease {
    fn drop(&mut self) {
        self.pools.has_work.notify_one();
    }
}

impl Pool {
    fn new(spec: &SandboxSpec, generation: Option<String>) -> Self {
        Self {
            spec: SandboxSpec::new(spec.template.clone(), spec.resources(), Arc::default()),
            generation,
            spares: VecDeque::new(),
            demand: Demand::default(),
            drawn_at: Instant::now(),
            is_permanent: false,
            has_snapshot: false,
            is_filling: false,
            delay: None,
            projects: BTreeSet::new(),
        }
    }

    /// Keeps its demand, and no spare of another generation. Says whether that was one.
    fn move_to(&mut self, template: &Template, generation: Option<String>) -> bool {
        let is_new = generation != self.generation;
        if is_new {
            self.evict(0, "new generation");
            // The size of the disk is the new generation's.
            let mut resources = self.spec.resources();
            resources.limits.disk_size = None;
            self.spec = SandboxSpec::new(template.clone(), resources, Arc::default());
            (self.generation, self.delay) = (generation, None);
        }
        is_new
    }

    fn remove_exited(&mut self) {
        let before = self.spares.len();
        self.spares.retain(|spare| !spare.has_exited());
        count_evictions(before - self.spares.len(), "died");
    }

    /// Leaves at most `kept`.
    fn evict(&mut self, kept: usize, cause: &'static str) {
        let excess = self.spares.len().saturating_sub(kept);
        count_evictions(self.spares.drain(..excess).count(), cause);
    }
}

/// Chooses the pool that gives way to a new one. It is the stalest of the project that has the most
/// pools to itself, so a tenant that asks for many shapes evicts only its own.
fn least_wanted(all: &BTreeMap<Key, Pool>) -> Option<Key> {
    let owners_count = |pool: &Pool| match pool.projects.len() {
        1 => all.values().filter(|other| other.projects == pool.projects).count(),
        _ => 0,
    };
    let rank = |pool: &Pool| (pool.is_permanent, Reverse(owners_count(pool)), pool.drawn_at);
    all.iter().min_by_key(|(_, pool)| rank(pool)).map(|(key, _)| key.clone())
}

fn key_of(spec: &SandboxSpec) -> Key {
    let rates = json!(Limits { disk_size: None, ..spec.limits }).to_string();
    (spec.template.name().to_string(), spec.cpus, spec.memory_mib, rates)
}

fn count_evictions(count: usize, cause: &'static str) {
    if count > 0 {
        METRICS.pool_evictions.get_or_create(&[("cause", cause)]).inc_by(count as u64);
    }
}
