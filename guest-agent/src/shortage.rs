//! Notices that the guest has run out of memory or disk, so that the host can name the limit.

use std::os::fd::OwnedFd;

use bellglass_protocol::Shortage;
use rustix::fs::{Mode, OFlags, SeekFrom, open, seek, statvfs};
use rustix::io::{Errno, read};

/// The disk counts as full below this many free bytes. ext4 refuses writes a little before its last
/// block is taken.
const MIN_FREE_BYTES: u64 = 256 << 10;

/// Watches for the guest running out of memory or disk.
pub struct ShortageMonitor {
    /// Without cgroups' memory controller, nothing else counts the kernel's kills.
    kernel_log: Option<OwnedFd>,
    kills: u64,
}

impl ShortageMonitor {
    /// Begins to read the kernel's log at its present end.
    pub fn open() -> Self {
        let log = open("/dev/kmsg", OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
        Self { kernel_log: log.ok().filter(|log| seek(log, SeekFrom::End(0)).is_ok()), kills: 0 }
    }

    /// Returns how many processes the kernel has killed for want of memory.
    pub fn kills(&mut self, buffer: &mut [u8]) -> u64 {
        const MARK: &[u8] = b";Out of memory: Killed process";
        while let Some(log) = &self.kernel_log {
            match read(log, &mut *buffer) {
                Ok(len @ 1..) => {
                    let is_kill = buffer[..len].windows(MARK.len()).any(|window| window == MARK);
                    self.kills += u64::from(is_kill);
                }
                // The log has wrapped, and the next read gives its oldest record.
                Err(Errno::PIPE) => {}
                Ok(0) | Err(_) => break,
            }
        }
        self.kills
    }

    /// Returns what has run out for a command. `earlier_kills` is the count of kills when it
    /// started.
    pub fn shortages(&mut self, earlier_kills: u64, buffer: &mut [u8]) -> Vec<Shortage> {
        let mut shortages = Vec::new();
        if self.kills(buffer) > earlier_kills {
            shortages.push(Shortage::Memory);
        }
        if let Ok(root) = statvfs("/")
            && (root.f_bavail * root.f_frsize < MIN_FREE_BYTES || root.f_ffree == 0)
        {
            shortages.push(Shortage::Disk);
        }
        shortages
    }
}
