//! The parts of the event loop: an epoll set, an eventfd that wakes it, and the trait of its
//! handlers.
//!
//! The loop itself is [`crate::vm::Vm::run_once`].

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use rustix::io::Errno;

/// A change in the readiness of a watched descriptor.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// The index of the handler that asked to watch the descriptor.
    pub owner: u32,
    /// That handler's own number for the descriptor.
    pub token: u32,
    flags: EventFlags,
}

impl Event {
    /// Returns whether a read would not block: there is data, an end or an error.
    pub fn readable(self) -> bool {
        self.flags.intersects(EventFlags::IN | EventFlags::ERR) || self.peer_finished()
    }

    /// Returns whether a write would not block: there is room, a hang-up or an error.
    pub fn writable(self) -> bool {
        self.flags.intersects(EventFlags::OUT | EventFlags::ERR | EventFlags::HUP)
    }

    /// Returns whether the peer will send no more than is already waiting.
    pub fn peer_finished(self) -> bool {
        self.flags.intersects(EventFlags::RDHUP | EventFlags::HUP)
    }

    /// Returns whether the peer will neither send nor read any more.
    pub fn peer_closed(self) -> bool {
        self.flags.contains(EventFlags::HUP)
    }
}

/// An edge-triggered epoll set. Each change is reported once and owners remember it, so a
/// descriptor that cannot be served yet costs no system call and cannot spin the loop.
#[derive(Clone)]
pub struct Poller {
    epoll: Arc<OwnedFd>,
    owner: u32,
}

impl Poller {
    /// Creates an empty set.
    pub fn new() -> io::Result<Self> {
        Ok(Self { epoll: Arc::new(epoll::create(CreateFlags::CLOEXEC)?), owner: 0 })
    }

    /// Returns a handle on the same set, whose events carry `owner`.
    pub fn for_owner(&self, owner: u32) -> Self {
        Self { epoll: self.epoll.clone(), owner }
    }

    /// Watches for input until `fd` is closed.
    pub fn watch_input(&self, fd: impl AsFd, token: u32) -> io::Result<()> {
        self.add(fd, token, EventFlags::IN)
    }

    /// Watches for input, room and hang-ups until `fd` is closed.
    pub fn watch_stream(&self, fd: impl AsFd, token: u32) -> io::Result<()> {
        self.add(fd, token, EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP)
    }

    fn add(&self, fd: impl AsFd, token: u32, flags: EventFlags) -> io::Result<()> {
        let data = EventData::new_u64(u64::from(self.owner) << 32 | u64::from(token));
        Ok(epoll::add(&self.epoll, fd, data, flags | EventFlags::ET)?)
    }

    /// Waits for the next batch of events, and passes each to `each`. Gives up at `deadline` or on
    /// a signal.
    pub fn wait(&self, deadline: Option<Instant>, mut each: impl FnMut(Event)) -> io::Result<()> {
        // Anything longer needs epoll_pwait2, which older hosts lack.
        const MAX_TIMEOUT: Duration = Duration::from_secs(3600);
        let timeout = deadline.map(|deadline| {
            timespec(deadline.saturating_duration_since(Instant::now()).min(MAX_TIMEOUT))
        });
        let mut space = [MaybeUninit::uninit(); 32];
        let events = match epoll::wait(&self.epoll, &mut space, timeout.as_ref()) {
            Err(Errno::INTR) => return Ok(()),
            result => result?.0,
        };
        for event in events {
            let data = event.data.u64();
            #[expect(clippy::cast_possible_truncation, reason = "the halves packed by `add`")]
            each(Event { owner: (data >> 32) as u32, token: data as u32, flags: event.flags });
        }
        Ok(())
    }
}

/// Returns whether `fd` is ready, or becomes ready within `timeout`.
///
/// This is for descriptors that are shared with other processes, which `O_NONBLOCK` would hurt.
pub fn is_ready(fd: impl AsFd, flags: PollFlags, timeout: Duration) -> bool {
    rustix::event::poll(&mut [PollFd::new(&fd, flags)], Some(&timespec(timeout))) == Ok(1)
}

fn timespec(duration: Duration) -> Timespec {
    Timespec { tv_sec: duration.as_secs().cast_signed(), tv_nsec: duration.subsec_nanos().into() }
}

/// Returns the earliest of the deadlines that are set.
pub fn earliest(deadlines: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}

/// An eventfd that wakes a [`Poller`] from another thread, or from KVM. Every signal is a new edge,
/// so it is never read.
pub struct EventFd(OwnedFd);

impl EventFd {
    /// Creates an eventfd that no poller watches yet.
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Creates an eventfd that `poller` watches under `token`.
    pub fn watched_by(poller: &Poller, token: u32) -> io::Result<Arc<Self>> {
        let event_fd = Self::new()?;
        poller.watch_input(&event_fd, token)?;
        Ok(Arc::new(event_fd))
    }

    /// Wakes the pollers that watch this eventfd.
    pub fn signal(&self) {
        // The write fails only after 2^64 signals.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A device that the main thread's event loop serves. It is given a whole batch of events first,
/// and then does its work.
pub trait EventHandler: Send + Sync {
    /// Records an event on one of the handler's descriptors.
    fn on_event(&self, event: Event);
    /// Does a bounded amount of work. Returns the time at which to call it again even if no event
    /// comes.
    fn serve(&self, now: Instant) -> Option<Instant>;
}
