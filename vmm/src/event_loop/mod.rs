//! The event loop that serves a running VM's devices on the main thread, built on event-manager.
//!
//! Each device is one subscriber. A turn of the loop has two phases. First the event manager waits,
//! and hands each subscriber its events, which the device only records. Then each device that had
//! an event, or whose deadline has come, does its work once. So a batch of events costs the guest
//! one interrupt, and gives the device one budget. All deadlines share one timerfd.

#[cfg(test)]
mod tests;
mod watch;

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use event_manager::{
    EventManager, EventOps, EventSubscriber, Events, MutEventSubscriber, SubscriberId,
    SubscriberOps,
};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

pub use self::watch::{
    ClosingStreams, Event, EventFd, Wakeup, close_stream, watch_input, watch_stream,
};

/// The most events that one wait returns. Any others are left for the next.
pub const MAX_EVENTS: usize = 32;
/// The timeout with which an event manager waits until there is an event.
pub const NO_TIMEOUT: i32 = -1;

/// A device that the event loop serves. Each method gets `ops`, with which it can change the
/// descriptors that are watched for it.
pub trait EventHandler: Send + Sync {
    /// Watches the descriptors that the device has from the start.
    fn init(&self, ops: &mut EventOps) -> io::Result<()>;
    /// Records an event on one of the device's descriptors.
    fn on_event(&self, event: Event, ops: &mut EventOps);
    /// Does a bounded amount of work. Returns the time at which to call it again even if no event
    /// comes.
    fn serve(&self, now: Instant, ops: &mut EventOps) -> Option<Instant>;
}

/// A device as the event manager sees it, with the reasons that there are to serve it.
struct Subscriber {
    handler: Arc<dyn EventHandler>,
    /// The failure of `init`, which the event manager has no way to return.
    init_error: Cell<Option<io::Error>>,
    has_event: Cell<bool>,
    deadline: Cell<Option<Instant>>,
}

impl EventSubscriber for Subscriber {
    fn init(&self, ops: &mut EventOps) {
        self.init_error.set(self.handler.init(ops).err());
    }

    fn process(&self, events: Events, ops: &mut EventOps) {
        self.handler.on_event(events.into(), ops);
        self.has_event.set(true);
    }
}

/// An event manager with the devices that subscribe to it, and the timer for their deadlines.
pub struct EventLoop {
    manager: EventManager<Box<dyn MutEventSubscriber>>,
    devices: Vec<(SubscriberId, Rc<Subscriber>)>,
    /// The subscriber that has the timer, and the descriptors given to `wake_on`.
    wakeup: SubscriberId,
    /// The timer that ends a wait. The event manager's own timeout is in whole milliseconds, which
    /// is too coarse for a rate limiter, and would have the kernel set a new timer for every wait.
    timer: OwnedFd,
    /// The time at which the timer expires, while that is in the future.
    timer_expiry: Option<Instant>,
}

impl EventLoop {
    /// Creates a loop with no devices.
    pub fn new() -> io::Result<Self> {
        let mut manager: EventManager<Box<dyn MutEventSubscriber>> =
            EventManager::new_with_capacity(MAX_EVENTS).map_err(io::Error::other)?;
        let wakeup = manager.add_subscriber(Box::new(Wakeup));
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        watch_input(&mut ops_of(&mut manager, wakeup), &timer, 0)?;
        Ok(Self { manager, devices: Vec::new(), wakeup, timer, timer_expiry: None })
    }

    /// Subscribes a device, which stays for as long as the loop does.
    pub fn add(&mut self, handler: Arc<dyn EventHandler>) -> io::Result<()> {
        let subscriber = Rc::new(Subscriber {
            handler,
            init_error: Cell::new(None),
            has_event: Cell::new(false),
            deadline: Cell::new(None),
        });
        let id = self.manager.add_subscriber(Box::new(subscriber.clone()));
        if let Some(error) = subscriber.init_error.take() {
            return Err(error);
        }
        self.devices.push((id, subscriber));
        Ok(())
    }

    /// Makes input on `fd` end a wait, so that the loop's caller can attend to it.
    pub fn wake_on(&mut self, fd: impl AsFd) -> io::Result<()> {
        watch_input(&mut ops_of(&mut self.manager, self.wakeup), fd, 0)
    }

    /// Takes one turn: waits, until any `deadline` at most, for a device to have work, and lets each
    /// such device do some.
    pub fn run_once(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        let now = self.wait(earliest([deadline, self.next_deadline()]))?;
        self.serve_due(now);
        Ok(())
    }

    /// Returns the earliest time at which a device has asked to be served again.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.devices.iter().filter_map(|(_, device)| device.deadline.get()).min()
    }

    /// Waits for a batch of events, and has the devices record them. Gives up at any `deadline` or on
    /// a signal. Returns the time at which the wait ended.
    pub fn wait(&mut self, deadline: Option<Instant>) -> io::Result<Instant> {
        let may_sleep = deadline.map_or(Ok(true), |deadline| self.set_timer(deadline))?;
        let timeout = if may_sleep { NO_TIMEOUT } else { 0 };
        self.manager.run_with_timeout(timeout).map_err(io::Error::other)?;
        let now = Instant::now();
        self.timer_expiry.take_if(|expiry| *expiry <= now);
        Ok(now)
    }

    /// Makes the timer expire at `deadline`. Returns false if that has already passed.
    fn set_timer(&mut self, deadline: Instant) -> io::Result<bool> {
        if self.timer_expiry == Some(deadline) {
            return Ok(true);
        }
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Ok(false);
        }
        let once = Itimerspec {
            it_value: left.try_into().map_err(io::Error::other)?,
            it_interval: Timespec::default(),
        };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
        self.timer_expiry = Some(deadline);
        Ok(true)
    }

    /// Serves each device that has had an event, or whose deadline is not after `now`. Returns
    /// whether there was any.
    pub fn serve_due(&mut self, now: Instant) -> bool {
        let mut has_served = false;
        for (id, device) in &self.devices {
            if device.has_event.take() || device.deadline.get().is_some_and(|due| due <= now) {
                let mut ops = ops_of(&mut self.manager, *id);
                device.deadline.set(device.handler.serve(now, &mut ops));
                has_served = true;
            }
        }
        has_served
    }
}

/// Returns the handle with which the subscriber `id` changes what is watched for it.
pub fn ops_of<M: SubscriberOps>(manager: &mut M, id: SubscriberId) -> EventOps<'_> {
    manager.event_ops(id).expect("no subscriber is ever removed")
}

/// Returns the earliest of the deadlines that are set.
pub fn earliest(deadlines: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}
