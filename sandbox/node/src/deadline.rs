//! The task that does to one sandbox whatever falls due with time.
//!
//! It destroys a sandbox only at a timeout that asked for that, or once its guest has ended. The
//! other limits pause it, and whatever fails is tried again.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use bellglass_core::clock::until;
use tokio::time::Instant;

use super::error::ApiResult;
use super::handle::{SandboxHandle, SandboxState};
use super::node::{Node, PauseCause};
use super::{idle, lock};

const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
enum Duty {
    /// Destroys a sandbox at a timeout that asked for that.
    Remove,
    /// Removes a sandbox whose VMM has ended.
    RemoveEnded,
    Pause(PauseCause),
    /// Adopts an orphan, or resumes a sandbox that the last daemon suspended.
    Wake,
}

/// Runs for as long as the sandbox exists.
pub async fn enforce(node: Arc<Node>, entry: Arc<SandboxHandle>) {
    let (mut retry_at, mut retry_delay) = (Instant::now(), FIRST_RETRY_DELAY);
    loop {
        let mut life = entry.life.lock().await;
        if matches!(*life, SandboxState::Gone) {
            return;
        }
        let outcome = match next_duty(&node, &entry, &life, retry_at) {
            Some((at, duty)) if at <= Instant::now() => match duty {
                Duty::Remove => node.remove(&entry, &mut life, "timeout").await,
                Duty::RemoveEnded => node.remove_ended(&entry, &mut life).await,
                Duty::Pause(cause) => node.pause_or_freeze(&entry, &mut life, cause).await,
                Duty::Wake => {
                    drop(life);
                    node.wake_in_turn(&entry).await
                }
            },
            later => {
                drop(life);
                wait(&node, &entry, later.map(|(at, _)| at)).await;
                continue;
            }
        };
        (retry_at, retry_delay) = after(&outcome, retry_delay);
    }
}

/// When the next attempt may be made, and the delay that would follow its failure.
fn after(outcome: &ApiResult<()>, delay: Duration) -> (Instant, Duration) {
    match outcome {
        Ok(()) => (Instant::now(), FIRST_RETRY_DELAY),
        Err(_) => (Instant::now() + delay, LONGEST_RETRY_DELAY.min(2 * delay)),
    }
}

/// Returns at `deadline`, or when the sandbox has changed. It suspends a sandbox that falls idle.
async fn wait(node: &Arc<Node>, entry: &Arc<SandboxHandle>, deadline: Option<Instant>) {
    let live = entry.live();
    let has_fallen_idle = async {
        let Some(live) = &live else { return pending().await };
        tokio::select! {
            _ = live.guest.exit_watch.wait() => None,
            () = idle::wait(live, node.options.idle_limit) => Some(live),
        }
    };
    let idle = tokio::select! {
        () = entry.changed.notified() => None,
        () = until(deadline) => None,
        idle = has_fallen_idle => idle,
    };
    if let Some(live) = idle {
        let mut life = entry.life.lock().await;
        // A client's pause or kill may have come first.
        if entry.live().is_some_and(|now| Arc::ptr_eq(&now, live)) && !node.is_draining() {
            let _ = node.pause_locked(entry, &mut life, PauseCause::Idle).await;
            // If the sandbox still runs, it is tried again after another idle limit.
            live.note_use();
        }
    }
}

/// The earliest duty. Of two that are due, the timeout's comes first.
fn next_duty(
    node: &Node,
    entry: &SandboxHandle,
    life: &SandboxState,
    retry_at: Instant,
) -> Option<(Instant, Duty)> {
    let (facts, now) = (lock(&entry.facts), Instant::now());
    let lifetime_ends = now + node.options.max_lifetime.saturating_sub(facts.lifetime());
    let timeout_ends = now + facts.time_left();
    let at_timeout = match facts.pauses_at_deadline {
        true => Duty::Pause(PauseCause::Timeout),
        false => Duty::Remove,
    };
    let duties = match life {
        SandboxState::Running { sandbox, .. } if sandbox.guest().exit_watch.has_exited() => {
            vec![(now, Duty::RemoveEnded)]
        }
        // The drain itself pauses what still runs.
        _ if node.is_draining() => Vec::new(),
        SandboxState::Running { .. } => {
            vec![(timeout_ends, at_timeout), (lifetime_ends, Duty::Pause(PauseCause::MaxLifetime))]
        }
        SandboxState::Suspended { .. } if !facts.was_drained => vec![(timeout_ends, at_timeout)],
        SandboxState::Suspended { .. } | SandboxState::Orphaned { .. } => {
            vec![(timeout_ends, at_timeout), (now, Duty::Wake)]
        }
        SandboxState::Paused { .. } | SandboxState::Gone => Vec::new(),
    };
    // Removing a running sandbox cannot fail, so it never waits for another duty's retry.
    let delay = |(at, duty): (Instant, Duty)| match (duty, life) {
        (Duty::Remove | Duty::RemoveEnded, SandboxState::Running { .. }) => (at, duty),
        _ => (at.max(retry_at), duty),
    };
    duties.into_iter().map(delay).min_by_key(|(at, _)| *at)
}
