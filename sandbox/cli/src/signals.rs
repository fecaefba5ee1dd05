//! Receives the signals that would otherwise end this process, so that a command can pass them on
//! to a guest, or clean up before it exits.

use std::future::poll_fn;
use std::task::Poll;
use std::{fs, io};

use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

const TAKEN_OVER: [Signal; 8] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::ALARM,
    Signal::WINCH,
];

/// The signals that this process handles itself.
pub struct Signals(Vec<(Signal, unix::Signal)>);

/// A signal that has arrived.
#[derive(Clone, Copy)]
pub struct Received(pub Signal);

impl Received {
    /// Returns the status of a process that this signal ended.
    pub fn status(self) -> u8 {
        u8::try_from(128 + self.0.as_raw()).unwrap_or(u8::MAX)
    }
}

impl Signals {
    /// Installs the handlers, in place of the signals' default actions. SIGHUP stays ignored if it
    /// was.
    pub fn take_over() -> io::Result<Self> {
        let mut streams = Vec::new();
        for signal in TAKEN_OVER {
            if signal == Signal::HUP && under_nohup() {
                continue;
            }
            streams.push((signal, unix::signal(SignalKind::from(signal.as_raw()))?));
        }
        Ok(Self(streams))
    }

    /// Waits for the next signal.
    pub async fn next(&mut self) -> Received {
        poll_fn(|context| {
            for (signal, stream) in &mut self.0 {
                if stream.poll_recv(context).is_ready() {
                    return Poll::Ready(Received(*signal));
                }
            }
            Poll::Pending
        })
        .await
    }

    /// Returns the next signal that would end a process that had not taken it over.
    pub async fn next_fatal(&mut self) -> Received {
        loop {
            let received = self.next().await;
            if received.0 != Signal::WINCH {
                return received;
            }
        }
    }
}

/// Returns whether this process ignores SIGHUP, as it does under `nohup`. SIGHUP is the mask's
/// lowest bit.
fn under_nohup() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    ignored
        .and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask & 1 == 1)
}
