//! Makes TAP devices. BusyBox can too, but not with an owner, which a jailed VMM needs.
#![allow(unsafe_code, reason = "the TUN driver's ioctls")]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use nix::libc::{self, IFNAMSIZ, c_ulong, ifreq};

/// The device lasts as long as its network namespace.
pub fn create(name: &str, owner: u32) {
    let tun = File::options().read(true).write(true).open("/dev/net/tun").unwrap();
    let mut request = [0; size_of::<ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[IFNAMSIZ..][..4].copy_from_slice(&libc::IFF_TAP.to_le_bytes());
    for (command, argument) in [
        (libc::TUNSETIFF, request.as_mut_ptr() as c_ulong),
        (libc::TUNSETOWNER, owner.into()),
        (libc::TUNSETPERSIST, 1),
    ] {
        // SAFETY: the first command is given a whole ifreq, and the others take numbers.
        let result = unsafe { libc::ioctl(tun.as_raw_fd(), command, argument) };
        assert_eq!(result, 0, "{}", io::Error::last_os_error());
    }
}
