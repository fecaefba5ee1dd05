//! Notices that the guest has run out of memory or disk, so that the host can name the limit.

use std::os::fd::OwnedFd;

use bellglass_protocol::Shortage;
use rustix::fs::{Mode, OFlags, SeekFrom, open, seek, statvfs};
use rustix::io::{Errno, read};

/// ext4 refuses writes a little before its last block is taken.
const NEARLY_NOTHING: u64 = 256 << 10;

pub struct Gauges {
    /// Without cgroups' memory controller, nothing else counts the kernel's kills.
    kernel_log: Option<OwnedFd>,
    kills: u64,
}

impl Gauges {
    pub fn open() -> Self {
        let log = open("/dev/kmsg", OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
        Self { kernel_log: log.ok().filter(|log| seek(log, SeekFrom::End(0)).is_ok()), kills: 0 }
    }

    /// How many processes the kernel has killed for want of memory.
    pub fn kills(&mut self, buffer: &mut [u8]) -> u64 {
        const MARK: &[u8] = b";Out of memory: Killed process";
        while let Some(log) = &self.kernel_log {
            match read(log, &mut *buffer) {
                Ok(len @ 1..) => {
                    self.kills += u64::from(buffer[..len].windows(MARK.len()).any(|it| it == MARK));
                }
                // The log has wrapped, and the next read gives its oldest record.
                Err(Errno::PIPE) => {}
                Ok(0) | Err(_) => break,
            }
        }
        self.kills
    }

    pub fn shortages(&mut self, earlier_kills: u64, buffer: &mut [u8]) -> Vec<Shortage> {
        let memory = self.kills(buffer) > earlier_kills;
        let disk = statvfs("/")
            .is_ok_and(|root| root.f_bavail * root.f_frsize < NEARLY_NOTHING || root.f_ffree == 0);
        memory
            .then_some(Shortage::Memory)
            .into_iter()
            .chain(disk.then_some(Shortage::Disk))
            .collect()
    }
}
