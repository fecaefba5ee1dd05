//! Waiting for descriptors and deadlines.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd};
use rustix::io::Errno;

/// What has changed about a watched descriptor.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// The part of the VMM that asked to watch it.
    pub owner: u32,
    /// That part's own name for it.
    pub token: u32,
    flags: EventFlags,
}

impl Event {
    /// A read would not block: there is data, an end or an error.
    pub fn readable(self) -> bool {
        self.flags.intersects(EventFlags::IN | EventFlags::ERR) || self.peer_finished()
    }

    pub fn writable(self) -> bool {
        self.flags.intersects(EventFlags::OUT | EventFlags::ERR | EventFlags::HUP)
    }

    /// The peer will send no more than is already waiting.
    pub fn peer_finished(self) -> bool {
        self.flags.intersects(EventFlags::RDHUP | EventFlags::HUP)
    }

    /// The peer will not read either.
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
    pub fn new() -> io::Result<Self> {
        Ok(Self { epoll: Arc::new(epoll::create(CreateFlags::CLOEXEC)?), owner: 0 })
    }

    /// A handle on the same set, whose events carry `owner`.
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

    /// Passes on the next batch of events. Gives up at `deadline` or on a signal.
    pub fn wait(&self, deadline: Option<Instant>, mut each: impl FnMut(Event)) -> io::Result<()> {
        // Anything longer needs epoll_pwait2, which older hosts lack.
        const LONGEST: Duration = Duration::from_secs(3600);
        let timeout = deadline.map(|deadline| {
            timespec(deadline.saturating_duration_since(Instant::now()).min(LONGEST))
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

/// Whether `fd` is, or within `patience` becomes, ready. For descriptors that are shared with
/// other processes, which would be hurt by `O_NONBLOCK`.
pub fn is_ready(fd: impl AsFd, flags: PollFlags, patience: Duration) -> bool {
    rustix::event::poll(&mut [PollFd::new(&fd, flags)], Some(&timespec(patience))) == Ok(1)
}

fn timespec(duration: Duration) -> Timespec {
    Timespec { tv_sec: duration.as_secs().cast_signed(), tv_nsec: duration.subsec_nanos().into() }
}

pub fn earliest(deadlines: impl IntoIterator<Item = Option<Instant>>) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}

/// Wakes a [`Poller`] from another thread. Every ring is a new edge, so it is never read.
pub struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    pub fn watched_by(poller: &Poller, token: u32) -> io::Result<Arc<Self>> {
        let bell = Self::new()?;
        poller.watch_input(&bell, token)?;
        Ok(Arc::new(bell))
    }

    pub fn ring(&self) {
        // Fails only after 2^64 rings.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Something that the main thread works for. It first hears of a whole batch of events.
pub trait Served: Send + Sync {
    fn notice(&self, event: Event);
    /// Does a bounded amount of work, and says when to come back even if nothing happens.
    fn serve(&self, now: Instant) -> Option<Instant>;
}
