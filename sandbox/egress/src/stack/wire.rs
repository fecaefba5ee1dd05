//! The link as smoltcp sees it, and the frames that wait to be written to it.

use smoltcp::phy::{Checksum, Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::time::Instant;

use super::packet::{ETHERNET_HEADER, header_to_guest};
use crate::link::MTU;

/// Past this, nothing more is sent unasked.
const FULL: usize = 256 << 10;

/// Frames, each after its length, as the VMM takes them.
#[derive(Default)]
pub struct Outbox {
    /// Only `..len` counts. The rest is kept so that it need not be zeroed again.
    bytes: Vec<u8>,
    len: usize,
    /// The guest's, from its last frame.
    pub mac: [u8; 6],
}

impl Outbox {
    pub fn is_full(&self) -> bool {
        self.len >= FULL
    }

    pub fn is_overfull(&self) -> bool {
        self.len >= 4 * FULL
    }

    pub fn frames(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    pub fn push(&mut self, ip: &[u8]) {
        self.consume(ip.len(), |room| room.copy_from_slice(ip));
    }

    /// Moves the frames to `other`, whose own have been written.
    pub fn hand_to(&mut self, other: &mut Self) {
        std::mem::swap(&mut self.bytes, &mut other.bytes);
        other.len = std::mem::take(&mut self.len);
    }
}

impl TxToken for &mut Outbox {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let prefix = u32::try_from(ETHERNET_HEADER + len).expect("within the MTU").to_be_bytes();
        let start = self.len;
        self.len += prefix.len() + ETHERNET_HEADER + len;
        if self.bytes.len() < self.len {
            self.bytes.resize(self.len, 0);
        }
        let (length, frame) = self.bytes[start..self.len].split_at_mut(prefix.len());
        let (header, ip) = frame.split_at_mut(ETHERNET_HEADER);
        length.copy_from_slice(&prefix);
        header.copy_from_slice(&header_to_guest(self.mac));
        fill(ip)
    }
}

/// Lasts for one call into smoltcp.
pub struct Wire<'a> {
    outbox: &'a mut Outbox,
    arrived: Option<&'a [u8]>,
}

impl<'a> Wire<'a> {
    pub fn new(outbox: &'a mut Outbox, arrived: Option<&'a [u8]>) -> Self {
        Self { outbox, arrived }
    }
}

pub struct Arrived<'a>(&'a [u8]);

impl RxToken for Arrived<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl Device for Wire<'_> {
    type RxToken<'a>
        = Arrived<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a mut Outbox
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Arrived<'_>, &mut Outbox)> {
        Some((Arrived(self.arrived.take()?), self.outbox))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut Outbox> {
        (!self.outbox.is_full()).then_some(self.outbox)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU.into();
        // Summing the data would cost more than all the rest. The VMM has the guest skip the check.
        (capabilities.checksum.ipv4, capabilities.checksum.tcp) = (Checksum::Tx, Checksum::None);
        capabilities
    }
}
