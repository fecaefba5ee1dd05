//! Keeps the values that a driver reads from a device's registers in a page of ordinary memory.
//!
//! No read of a virtio-mmio register has a side effect. So KVM can show the guest this page
//! read-only, and the guest then reads a register without an exit. Its writes still exit.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use vm_memory::{MmapRegion, VolatileMemory};

use crate::memory::{PAGE, to_usize};

const PAGE_LEN: usize = to_usize(PAGE);
const WORD_LEN: usize = size_of::<u32>();

/// The register pages of all of a VM's virtio devices, in one mapping.
pub struct RegisterPages(Arc<MmapRegion>);

/// The registers of one device.
pub struct RegisterPage {
    mapping: Arc<MmapRegion>,
    start: usize,
}

impl RegisterPages {
    /// Maps pages of zeroes for `count` devices, and one page if there is no device.
    pub fn new(count: usize) -> io::Result<Self> {
        // The flags differ from guest RAM's, so that Linux never joins the two into one mapping.
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let len = count.max(1) * PAGE_LEN;
        let mapping = MmapRegion::build(None, len, libc::PROT_READ | libc::PROT_WRITE, flags)
            .map_err(io::Error::other)?;
        Ok(Self(Arc::new(mapping)))
    }

    /// Returns the mapping, in which the pages are in the order of their devices.
    pub fn mapping(&self) -> &Arc<MmapRegion> {
        &self.0
    }

    /// Returns the page of the device at `index`.
    pub fn page(&self, index: usize) -> RegisterPage {
        RegisterPage { mapping: self.0.clone(), start: index * PAGE_LEN }
    }
}

impl RegisterPage {
    /// Returns the register at `offset`, which must be aligned and inside the page.
    pub fn register(&self, offset: u32) -> &AtomicU32 {
        self.word(to_usize(offset.into())).expect("the registers are aligned and inside the page")
    }

    /// Sets the registers from `offset` on to `bytes`. The last is filled up with zeroes.
    pub fn set_bytes(&self, offset: u32, bytes: &[u8]) {
        for (offset, part) in (offset..).step_by(WORD_LEN).zip(bytes.chunks(WORD_LEN)) {
            let mut word = [0; WORD_LEN];
            word[..part.len()].copy_from_slice(part);
            self.register(offset).store(u32::from_le_bytes(word), Ordering::Release);
        }
    }

    /// Reads the bytes at `offset`, as the guest does through its mapping. Those past the page are zero.
    pub fn read(&self, offset: u64, data: &mut [u8]) {
        for (place, byte) in (to_usize(offset.min(PAGE))..).zip(data) {
            let word = self.word(place - place % WORD_LEN);
            let value = word.map_or(0, |word| word.load(Ordering::SeqCst));
            *byte = value.to_le_bytes()[place % WORD_LEN];
        }
    }

    fn word(&self, offset: usize) -> Option<&AtomicU32> {
        self.mapping.get_atomic_ref(self.start + offset).ok().filter(|_| offset < PAGE_LEN)
    }
}
