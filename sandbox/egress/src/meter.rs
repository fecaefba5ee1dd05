//! Counts the bytes of the host's connections, and holds a sandbox to its rates. The proxy wraps
//! each of the host's sockets in a [`MeteredStream`].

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
const MIN_CHUNK: usize = 1024;

/// A limit on bytes per second, which all of a sandbox's connections share.
pub struct ByteRateLimiter {
    bytes_per_second: u64,
    /// The time by which all bytes so far would have moved at exactly the rate.
    due_at: Mutex<Instant>,
    has_throttled: AtomicBool,
}

impl ByteRateLimiter {
    /// Makes a limiter that has counted no bytes yet.
    pub fn new(bytes_per_second: u64) -> Self {
        Self { bytes_per_second, due_at: Mutex::new(Instant::now()), has_throttled: false.into() }
    }

    /// Returns whether the limiter has ever made a connection wait.
    pub fn has_throttled(&self) -> bool {
        self.has_throttled.load(Ordering::Relaxed)
    }

    /// Returns the most bytes to move at once, which is about a burst's worth.
    fn max_chunk(&self) -> usize {
        usize::try_from(self.bytes_per_second / 10).unwrap_or(usize::MAX).max(MIN_CHUNK)
    }

    /// Counts `bytes` that have already moved. If that puts the sandbox too far ahead of its rate,
    /// it returns a timer, and the caller moves no more until that is up.
    fn charge(&self, bytes: usize) -> Option<Pin<Box<Sleep>>> {
        let mut due_at = lock(&self.due_at);
        let now = Instant::now();
        *due_at =
            now.max(*due_at) + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64);
        if *due_at <= now + BURST {
            return None;
        }
        self.has_throttled.store(true, Ordering::Relaxed);
        Some(Box::pin(sleep_until(*due_at - BURST)))
    }
}

/// After a quiet time, this many of an [`EventRateLimiter`]'s events need not wait.
const BURST_OF_EVENTS: u32 = 500;

/// A limit on events per second, such as connections. Events over the limit wait and do not fail.
pub struct EventRateLimiter {
    interval: Duration,
    /// The time by which all events so far would have happened, had each waited for its interval.
    due_at: Mutex<Instant>,
}

impl EventRateLimiter {
    /// Makes a limiter that has counted no events yet.
    pub fn new(per_second: u32) -> Self {
        Self { interval: Duration::from_secs(1) / per_second, due_at: Mutex::new(Instant::now()) }
    }

    /// Counts one event, and waits until it may happen.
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
pub struct ByteCounts {
    pub sent: AtomicU64,
    pub received: AtomicU64,
    /// The sum over all of the sandbox's connections.
    total: Arc<AtomicU64>,
}

impl ByteCounts {
    /// Makes counts that start at zero, and that also add to `total`.
    pub fn new(total: Arc<AtomicU64>) -> Self {
        Self { sent: 0.into(), received: 0.into(), total }
    }

    fn add(&self, direction: &AtomicU64, len: usize) {
        direction.fetch_add(len as u64, Ordering::Relaxed);
        self.total.fetch_add(len as u64, Ordering::Relaxed);
    }
}

/// The host's socket to a server, with its bytes counted and held to the sandbox's rate.
pub struct MeteredStream {
    stream: TcpStream,
    counts: Arc<ByteCounts>,
    rate: Option<Arc<ByteRateLimiter>>,
    /// The timer that the next read must wait for.
    next_read: Option<Pin<Box<Sleep>>>,
    /// The timer that the next write must wait for.
    next_write: Option<Pin<Box<Sleep>>>,
    /// Whether dropping the stream resets the connection. A shutdown clears this.
    pub needs_shutdown: bool,
}

impl MeteredStream {
    /// Wraps `stream`. Without a `rate`, bytes are only counted.
    pub fn new(
        stream: TcpStream,
        counts: Arc<ByteCounts>,
        rate: Option<Arc<ByteRateLimiter>>,
    ) -> Self {
        // A new connection waits as long as the old ones must, or it would be a way around the rate.
        let next_read = rate.as_ref().and_then(|rate| rate.charge(0));
        let next_write = rate.as_ref().and_then(|rate| rate.charge(0));
        Self { stream, counts, rate, next_read, next_write, needs_shutdown: false }
    }

    /// Returns how many of `len` bytes may move at once.
    fn chunk_len(&self, len: usize) -> usize {
        self.rate.as_ref().map_or(len, |rate| len.min(rate.max_chunk()))
    }
}

impl Drop for MeteredStream {
    fn drop(&mut self) {
        if self.needs_shutdown {
            let _ = self.stream.set_zero_linger();
        }
    }
}

fn wait(timer: &mut Option<Pin<Box<Sleep>>>, cx: &mut Context) -> Poll<()> {
    timer.as_mut().map_or(Poll::Ready(()), |timer| timer.as_mut().poll(cx))
}

impl AsyncRead for MeteredStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        ready!(wait(&mut self.next_read, cx));
        let before = buf.filled().len();
        let max_chunk = self.chunk_len(buf.remaining());
        ready!(Pin::new(&mut (&mut self.stream).take(max_chunk as u64)).poll_read(cx, buf))?;
        let len = buf.filled().len() - before;
        self.counts.add(&self.counts.received, len);
        self.next_read = self.rate.as_ref().and_then(|rate| rate.charge(len));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for MeteredStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(wait(&mut self.next_write, cx));
        let max_chunk = &bytes[..self.chunk_len(bytes.len())];
        let len = ready!(Pin::new(&mut self.stream).poll_write(cx, max_chunk))?;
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
