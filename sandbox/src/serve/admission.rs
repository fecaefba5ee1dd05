//! Holds each project to its caps, and shares the host's starts fairly between projects.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};

use super::database::Project;
use super::lock;
use super::problem::{Outcome, Problem};

/// A project may get this far ahead of its rate.
const BURST: Duration = Duration::from_secs(2);

/// The SDKs give up on a request after twice this.
const QUEUE_LIMIT: Duration = Duration::from_secs(30);

/// A quarter of the daemon's connections.
const MAX_VISITS: usize = 1024;

pub struct Admission {
    tenants: Mutex<HashMap<String, Arc<Tenant>>>,
    starts: Arc<Semaphore>,
    starts_for_each: usize,
}

struct Tenant {
    usage: Mutex<Usage>,
    /// When its requests so far will have been paid for.
    paid_at: Mutex<Option<Instant>>,
    /// Is held by its one start that waits for the host. So projects take turns, whatever their number of starts.
    turn: tokio::sync::Mutex<()>,
    /// Half of the host's, so that its slow starts cannot keep every other project's from beginning.
    starts: Arc<Semaphore>,
    visits: Arc<Semaphore>,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub sandboxes: u32,
    pub memory_mib: u64,
}

/// Part of a project's caps, until it is dropped.
pub struct Share {
    tenant: Arc<Tenant>,
    usage: Usage,
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut usage = lock(&self.tenant.usage);
        usage.sandboxes -= self.usage.sandboxes;
        usage.memory_mib -= self.usage.memory_mib;
    }
}

impl Admission {
    pub fn new(starts_for_each: usize) -> Self {
        Self {
            tenants: Mutex::default(),
            starts: Arc::new(Semaphore::new(2 * starts_for_each)),
            starts_for_each,
        }
    }

    /// Leave for one request inside a sandbox, until its answer has ended.
    pub fn visit(&self, project: &str) -> Outcome<OwnedSemaphorePermit> {
        let full = |_| {
            Problem::overloaded(format!(
                "the project has its limit of {MAX_VISITS} requests under way"
            ))
        };
        self.tenant(project).visits.clone().try_acquire_owned().map_err(full)
    }

    pub fn count_request(&self, project: &Project) -> Outcome<()> {
        let (tenant, now) = (self.tenant(&project.name), Instant::now());
        let mut paid_at = lock(&tenant.paid_at);
        let next = paid_at.map_or(now, |at| at.max(now))
            + Duration::from_secs(1) / project.request_rate.max(1);
        if next > now + BURST {
            let rate = project.request_rate;
            return Err(Problem::overloaded(format!(
                "the project is over its rate of {rate} requests a second"
            )));
        }
        *paid_at = Some(next);
        Ok(())
    }

    pub fn reserve(&self, project: &Project, wanted: Usage) -> Outcome<Share> {
        let Project { max_sandboxes, max_memory_mib, .. } = *project;
        let share = self.occupy(&project.name, wanted);
        let usage = *lock(&share.tenant.usage);
        let cap = if wanted.sandboxes > 0 && usage.sandboxes > max_sandboxes {
            format!("{max_sandboxes} sandboxes, running or paused; kill one")
        } else if wanted.memory_mib > 0 && usage.memory_mib > max_memory_mib.into() {
            format!("{max_memory_mib} MiB of memory; kill or pause a sandbox, or ask for less")
        } else {
            return Ok(share);
        };
        Err(Problem::overloaded(format!("that would pass the project's cap of {cap}")))
    }

    /// For what exists already, whatever the caps now are.
    pub fn occupy(&self, project: &str, usage: Usage) -> Share {
        let tenant = self.tenant(project);
        let mut total = lock(&tenant.usage);
        total.sandboxes += usage.sandboxes;
        total.memory_mib += usage.memory_mib;
        drop(total);
        Share { tenant, usage }
    }

    /// Waits for leave to start a guest.
    pub async fn queue(&self, project: &str) -> Outcome<[OwnedSemaphorePermit; 2]> {
        let tenant = self.tenant(project);
        let wait = async {
            let _turn = tenant.turn.lock().await;
            let own = tenant.starts.clone().acquire_owned().await.ok()?;
            Some([own, self.starts.clone().acquire_owned().await.ok()?])
        };
        let permit = timeout(QUEUE_LIMIT, wait).await.ok().flatten();
        permit.ok_or_else(|| Problem::overloaded("the host is busy starting other sandboxes"))
    }

    fn tenant(&self, project: &str) -> Arc<Tenant> {
        let new = || {
            let (usage, paid_at, turn) = Default::default();
            let [starts, visits] =
                [self.starts_for_each, MAX_VISITS].map(Semaphore::new).map(Arc::new);
            Arc::new(Tenant { usage, paid_at, turn, starts, visits })
        };
        lock(&self.tenants).entry(project.to_owned()).or_insert_with(new).clone()
    }
}

#[cfg(test)]
mod tests {
    use tokio::task::JoinSet;
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_project_with_many_starts_does_not_keep_another_waiting() {
        let (admission, mut starts) = (Arc::new(Admission::new(1)), JoinSet::new());
        for project in [&["greedy"; 60][..], &["hungry"; 60], &["modest"; 2]].concat() {
            let admission = admission.clone();
            starts.spawn(async move {
                let _permit = admission.queue(project).await.ok()?;
                sleep(Duration::from_secs(1)).await;
                Some(project)
            });
        }
        let order = starts.join_all().await;
        assert_eq!(order[..8].iter().filter(|it| **it == Some("modest")).count(), 2, "{order:?}");
        assert!((58..=64).contains(&order.iter().filter(|it| it.is_none()).count()), "{order:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn caps_and_rates_are_each_projects_own_and_free_up_again() {
        let project = |name| Project {
            max_sandboxes: 2,
            max_memory_mib: 300,
            request_rate: 5,
            ..Project::new(name)
        };
        let (admission, ours, theirs) = (Admission::new(1), project("ours"), project("theirs"));
        let sandbox = |memory_mib| Usage { sandboxes: 1, memory_mib };
        let first = admission.reserve(&ours, sandbox(200)).unwrap();
        assert!(admission.reserve(&ours, sandbox(101)).is_err());
        let _second = admission.reserve(&ours, sandbox(100)).unwrap();
        assert!(
            admission.reserve(&ours, sandbox(0)).is_err()
                && admission.reserve(&theirs, sandbox(300)).is_ok()
        );
        drop(first);
        assert!(admission.reserve(&ours, sandbox(200)).is_ok());

        let passed = |project| (0..99).filter(|_| admission.count_request(project).is_ok()).count();
        assert_eq!([passed(&ours), passed(&ours), passed(&theirs)], [10, 0, 10]);
        sleep(Duration::from_secs(1)).await;
        assert_eq!(passed(&ours), 5);
    }
}
