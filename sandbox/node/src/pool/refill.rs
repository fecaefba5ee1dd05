//! Brings each pool to its size, in the background.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bellglass_audit::lock;
use bellglass_core::report;
use bellglass_machine::ServiceOwner;
use bellglass_machine::host::memory;
use bellglass_sandbox::WarmVm;
use bellglass_storage::template::Template;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{Instant, sleep, timeout};

use super::{Key, Pool, Pools};

/// How often it looks at the host's memory and for new generations.
const PERIOD: Duration = Duration::from_secs(1);

/// How long a refill waits after a request, so that a new sandbox's first command need not share the
/// CPUs with it. In a burst it waits for the last request, up to [`LONGEST_REFILL_DELAY`].
const REFILL_DELAY: Duration = Duration::from_millis(100);
const LONGEST_REFILL_DELAY: Duration = Duration::from_millis(500);

/// A pool that nobody has drawn on for this long goes.
const IDLE_LIFE: Duration = Duration::from_secs(900);

const LONGEST_DELAY: Duration = Duration::from_secs(300);

/// How many spares are started at once. One pool's may be slow, and more would take the host from
/// requests.
const FILLS_AT_ONCE: usize = 2;

/// Spares' memory is counted as it is written, which is not yet when the next is started.
const HEADROOM_MIB: u64 = 64;

/// A pool, the generation that was started for it, and the outcome.
type Fill = (Key, Option<String>, Result<WarmVm>);

impl Pools {
    /// Fills and empties the pools, and returns once they are closed and empty.
    pub async fn keep_filled(self: Arc<Self>, owner: Arc<dyn ServiceOwner>) {
        let mut is_closed = self.is_closed.subscribe();
        let mut fills = JoinSet::new();
        while !*is_closed.borrow() {
            // Only the choice is made on the blocking thread. Each fill is a task of the runtime's.
            let (pools, owner) = (self.clone(), owner.clone());
            let tended = spawn_blocking(move || {
                pools.tend(&mut fills, &owner);
                fills
            });
            fills = tended.await.unwrap_or_default();
            tokio::select! {
                _ = is_closed.changed() => {}
                Some(Ok(fill)) = fills.join_next() => self.receive(fill),
                () = self.has_work.notified() => self.wait_for_a_lull().await,
                () = sleep(PERIOD) => {}
            }
        }
        fills.shutdown().await;
        let pools = mem::take(&mut *lock(&self.all));
        let spares = pools.into_values().flat_map(|pool| pool.spares);
        JoinSet::from_iter(spares.map(WarmVm::stop)).join_all().await;
    }

    async fn wait_for_a_lull(&self) {
        let lull = async { while timeout(REFILL_DELAY, self.has_work.notified()).await.is_ok() {} };
        let _ = timeout(LONGEST_REFILL_DELAY, lull).await;
    }

    fn tend(&self, fills: &mut JoinSet<Fill>, owner: &Arc<dyn ServiceOwner>) {
        let mut all = lock(&self.all);
        if all.is_empty() {
            return;
        }
        let available = memory::available().unwrap_or(u64::MAX);
        all.retain(|_, pool| {
            let stays = self.renew(pool);
            pool.remove_exited();
            pool.evict(if stays { self.wanted(pool) } else { 0 }, "less demand");
            if available < self.reserve_mib {
                // By halves, since what that frees is known only afterwards.
                pool.evict(pool.spares.len() / 2, "memory pressure");
            }
            stays || pool.is_permanent
        });

        let is_due = |pool: &Pool| pool.delay.is_none_or(|(_, until)| until <= Instant::now());
        let mut short = Vec::from_iter(all.iter_mut().filter(|(_, pool)| {
            pool.has_snapshot
                && !pool.is_filling
                && is_due(pool)
                && pool.spares.len() < self.wanted(pool)
        }));
        short.sort_by_key(|(_, pool)| pool.spares.len());
        for (key, pool) in short.into_iter().take(FILLS_AT_ONCE.saturating_sub(fills.len())) {
            let is_costly = self.backend.profile().is_spare_costly;
            let need = if is_costly { pool.spec.memory_mib.into() } else { 0 };
            if available >= self.reserve_mib + HEADROOM_MIB + need {
                pool.is_filling = true;
                let (installation, mut spec) = (self.installation.clone(), pool.spec.clone());
                spec.service_owner = Some(owner.clone());
                let backend = self.backend.clone();
                let (key, generation) = (key.clone(), pool.generation.clone());
                fills.spawn(async move {
                    (key, generation, WarmVm::start(&installation, &backend, &spec).await)
                });
            }
        }
    }

    /// Moves it to its template's present generation. Says whether it is still of use.
    fn renew(&self, pool: &mut Pool) -> bool {
        let installation = &self.installation;
        match Template::find(&installation.home, pool.spec.template.name()) {
            Ok(Some(template)) => {
                _ = pool.move_to(&template, template.generation(&installation.cache))
            }
            Ok(None) => {
                pool.evict(0, "template removed");
                // Until it is built again.
                pool.delay = Some((PERIOD, Instant::now() + LONGEST_DELAY));
                return false;
            }
            // A request for it will meet the same error, and report it.
            Err(_) => {}
        }
        pool.is_permanent || pool.drawn_at.elapsed() < IDLE_LIFE
    }

    fn receive(&self, (key, generation, outcome): Fill) {
        let mut all = lock(&self.all);
        let Some(pool) = all.get_mut(&key) else { return };
        pool.is_filling = false;
        match outcome {
            _ if generation != pool.generation => {}
            Ok(spare) => {
                pool.spares.push_back(spare);
                pool.delay = None;
            }
            Err(error) => {
                report::error(&error.context(format!("cannot fill the pool of {}", key.0)));
                let delay = pool.delay.map_or(PERIOD, |(last, _)| LONGEST_DELAY.min(2 * last));
                pool.delay = Some((delay, Instant::now() + delay));
            }
        }
    }
}
