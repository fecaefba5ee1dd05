//! Counts the bytes of the host's connections, and holds a sandbox to its rates.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::util::lock;

/// A sandbox may get this far ahead of its rate.
const BURST: Duration = Duration::from_millis(100);

/// However low the rate, this much may move at once.
const SMALLEST_PIECE: usize = 1024;

pub struct Rate {
    bytes_per_second: u64,
    /// When all that has been moved will have been paid for.
    paid_at: Mutex<Instant>,
    has_slowed_it: AtomicBool,
}

impl Rate {
    pub fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second, paid_at: Mutex::new(Instant::now()), has_slowed_it: false.into() }
    }

    pub fn has_slowed_it(&self) -> bool {
        self.has_slowed_it.load(Ordering::Relaxed)
    }

    /// The most to move at once: about a burst's worth.
    fn piece(&self) -> usize {
        usize::try_from(self.bytes_per_second / 10).unwrap_or(usize::MAX).max(SMALLEST_PIECE)
    }

    /// Pays afterwards: whoever moved these bytes moves no more until the returned timer is up.
    fn charge(&self, bytes: usize) -> Option<Pin<Box<Sleep>>> {
        let (mut paid_at, now) = (lock(&self.paid_at), Instant::now());
        *paid_at = now.max(*paid_at)
            + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        (*paid_at > now + BURST).then(|| {
            self.has_slowed_it.store(true, Ordering::Relaxed);
            Box::pin(sleep_until(*paid_at - BURST))
        })
    }
}

/// After a quiet time, this many of a [`Throttle`]'s events need not wait.
const BURST_OF_EVENTS: u32 = 500;

/// Spaces out events, such as connections, to so many a second.
pub struct Throttle {
    interval: Duration,
    /// When all events so far would have happened, had each waited for its interval.
    due_at: Mutex<Instant>,
}

impl Throttle {
    pub fn new(per_second: u32) -> Self {
        Self { interval: Duration::from_secs(1) / per_second, due_at: Mutex::new(Instant::now()) }
    }

    pub async fn wait(&self) {
        let now = Instant::now();
        let ahead = {
            let mut due_at = lock(&self.due_at);
            *due_at = now.max(*due_at) + self.interval;
            *due_at - now
        };
        let delay = ahead.saturating_sub(self.interval * BURST_OF_EVENTS);
        if !delay.is_zero() {
            sleep_until(now + delay).await;
        }
    }
}

/// The bytes that one connection has carried.
pub struct Counts {
    pub sent: AtomicU64,
    pub received: AtomicU64,
    /// The sum over all of the sandbox's connections.
    total: Arc<AtomicU64>,
}

impl Counts {
    pub fn within(total: Arc<AtomicU64>) -> Self {
        Self { sent: 0.into(), received: 0.into(), total }
    }

    fn add(&self, direction: &AtomicU64, len: usize) {
        direction.fetch_add(len as u64, Ordering::Relaxed);
        self.total.fetch_add(len as u64, Ordering::Relaxed);
    }
}

pub struct Metered {
    stream: TcpStream,
    counts: Arc<Counts>,
    rate: Option<Arc<Rate>>,
    next_read: Option<Pin<Box<Sleep>>>,
    next_write: Option<Pin<Box<Sleep>>>,
    /// Dropping it then resets it, unless it has been shut down.
    pub needs_shutdown: bool,
}

impl Metered {
    pub fn new(stream: TcpStream, counts: Arc<Counts>, rate: Option<Arc<Rate>>) -> Self {
        // A new connection is no way out of the debts of the old.
        let [next_read, next_write] = [(); 2].map(|()| rate.as_ref()?.charge(0));
        Self { stream, counts, rate, next_read, next_write, needs_shutdown: false }
    }

    fn piece_of(&self, len: usize) -> usize {
        self.rate.as_ref().map_or(len, |rate| len.min(rate.piece()))
    }
}

impl Drop for Metered {
    fn drop(&mut self) {
        if self.needs_shutdown {
            let _ = self.stream.set_zero_linger();
        }
    }
}

fn wait(timer: &mut Option<Pin<Box<Sleep>>>, cx: &mut Context) -> Poll<()> {
    timer.as_mut().map_or(Poll::Ready(()), |timer| timer.as_mut().poll(cx))
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(wait(&mut self.next_read, cx));
        let (before, piece) = (buf.filled().len(), self.piece_of(buf.remaining()));
        ready!(Pin::new(&mut (&mut self.stream).take(piece as u64)).poll_read(cx, buf))?;
        let len = buf.filled().len() - before;
        self.counts.add(&self.counts.received, len);
        self.next_read = self.rate.as_ref().and_then(|rate| rate.charge(len));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(wait(&mut self.next_write, cx));
        let piece = &bytes[..self.piece_of(bytes.len())];
        let len = ready!(Pin::new(&mut self.stream).poll_write(cx, piece))?;
        self.counts.add(&self.counts.sent, len);
        self.next_write = self.rate.as_ref().and_then(|rate| rate.charge(len));
        Poll::Ready(Ok(len))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.needs_shutdown = false;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
