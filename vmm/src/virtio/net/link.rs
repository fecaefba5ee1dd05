//! What a NIC is plugged into.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::socket::SocketLink;
use super::tap::{Tap, TapLink};
use crate::config;
use crate::listener::Listener;
use crate::poll::{Event, Poller};

/// Carries packets, each a virtio header and a frame. `WouldBlock` promises a later event.
pub trait Link: Send {
    /// The offload features that it can honour.
    fn offloads(&self) -> u64;
    fn negotiate(&mut self, features: u64) -> io::Result<()>;
    fn notice(&mut self, event: Event);
    fn may_have_input(&self) -> bool;
    /// `space` holds the largest packet, and may be swapped for another that does.
    fn receive(&mut self, space: &mut Box<[u8]>) -> io::Result<usize>;
    /// After `WouldBlock`, the same packet must be offered next.
    fn send(&mut self, packet: &[u8]) -> io::Result<()>;
    /// A descriptor that takes or gives one whole packet in each call, and never holds one up.
    fn packet_device(&self) -> Option<BorrowedFd<'_>>;
}

/// The host's end, opened when the NIC is configured so that a mistake is reported then.
pub enum Port {
    Tap(Arc<Tap>),
    Socket(Arc<Listener>),
}

impl Port {
    pub fn open(config: &config::Nic) -> io::Result<Self> {
        match (&config.host_dev_name, &config.uds_path) {
            (Some(name), _) => Tap::open(name).map(|tap| Self::Tap(tap.into())),
            (None, Some(path)) => Listener::bind(path)
                .map(|socket| Self::Socket(socket.into()))
                .map_err(io::Error::other),
            (None, None) => Err(io::ErrorKind::InvalidInput.into()),
        }
    }

    pub fn link(&self, config: &config::Nic, poller: &Poller) -> io::Result<Box<dyn Link>> {
        Ok(match self {
            Self::Tap(tap) => Box::new(TapLink::new(tap.clone(), poller)?),
            Self::Socket(listener) => {
                Box::new(SocketLink::new(listener.clone(), config.skip_checksums, poller)?)
            }
        })
    }
}
