//! Queues the signals, terminal sizes and receipts that are on their way to a command.

use std::collections::VecDeque;
use std::mem::discriminant;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bellglass_protocol::Control;
use tokio::sync::Notify;

/// Past this many waiting controls, one that is already waiting is not added again. The kernel
/// merges pending signals in the same way.
const MAX_REPEATS: usize = 64;

/// Sends signals, sizes and the like, ahead of any input that is waiting. The queue stays short even
/// if the guest reads none of it.
#[derive(Clone, Default)]
pub struct Controls(Arc<Shared>);

#[derive(Default)]
struct Shared {
    queue: Mutex<VecDeque<Control>>,
    /// Wakes the sending task when a control is queued.
    queued: Notify,
}

impl Controls {
    /// Queues `control` for the command. It has no effect once the command has ended.
    pub fn send(&self, control: Control) {
        let mut queue = self.queue();
        // Only the latest size or receipt matters.
        if matches!(control, Control::Resize(_) | Control::Acknowledge(_)) {
            queue.retain(|waiting| discriminant(waiting) != discriminant(&control));
        }
        if queue.len() < MAX_REPEATS || !queue.contains(&control) {
            queue.push_back(control);
            self.0.queued.notify_one();
        }
    }

    /// Waits for the next control. Cancelling the call loses nothing.
    pub(super) async fn next(&self) -> Control {
        loop {
            if let Some(control) = self.queue().pop_front() {
                return control;
            }
            self.0.queued.notified().await;
        }
    }

    fn queue(&self) -> MutexGuard<'_, VecDeque<Control>> {
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use bellglass_protocol::TerminalSize;

    use super::*;

    #[test]
    fn a_guest_that_reads_nothing_leaves_a_short_queue_with_all_that_matters() {
        let controls = Controls::default();
        let resize = |rows| Control::Resize(TerminalSize { rows, columns: 80 });
        for rows in 0..=10_000 {
            controls.send(resize(rows));
            controls.send(Control::Signal(15));
        }
        controls.send(Control::Kill);
        let mut queue = controls.queue().clone();
        assert!(queue.len() <= MAX_REPEATS + 2, "{}", queue.len());
        queue.retain(|control| *control != Control::Signal(15));
        assert_eq!(queue, [resize(10_000), Control::Kill]);
    }
}
