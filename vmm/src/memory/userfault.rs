//! Firecracker's handshake that lets another process serve the guest's page faults.

#![allow(unsafe_code, reason = "userfaultfd's ioctls")]

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::mm::{UserfaultfdFlags, userfaultfd};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};

use super::{MIB, Memory, PAGE, with_offsets};
use crate::config::HugePages;

const NEW: libc::Ioctl = 0xaa00;
const API: libc::Ioctl = 0xc018_aa3f;
const REGISTER: libc::Ioctl = 0xc020_aa00;

const API_VERSION: u64 = 0xaa;
/// Tells the handler of pages that the balloon gives up, which it must then serve as zeroes.
const REPORT_REMOVALS: u64 = 1 << 3;
const ON_MISSING_PAGES: u64 = 1;

/// Registers `memory` and sends it to the handler that listens on `socket`.
pub fn hand_over(memory: &Memory, pages: HugePages, socket: &Path) -> io::Result<()> {
    let faults = open().map_err(|error| {
        io::Error::other(format!(
            "no userfaultfd: {error}; this user needs access to /dev/userfaultfd"
        ))
    })?;
    control(&faults, API, &mut [API_VERSION, REPORT_REMOVALS, 0, 0])?;

    let page_size = if pages == HugePages::Explicit { 2 * MIB } else { PAGE };
    let mut regions = Vec::new();
    for (region, offset) in with_offsets(memory) {
        let (address, size) = (region.as_ptr() as u64, region.size() as u64);
        control(&faults, REGISTER, &mut [address, size, ON_MISSING_PAGES, 0])?;
        // The second name is older. It is in bytes too.
        regions.push(json!({
            "base_host_virt_addr": address, "size": size, "offset": offset,
            "page_size": page_size, "page_size_kib": page_size,
        }));
    }

    let mut handler = UnixStream::connect(socket)?;
    let message = Value::from(regions).to_string();
    let (mut space, descriptors) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [faults.as_fd()]);
    let mut attachments = SendAncillaryBuffer::new(&mut space);
    attachments.push(SendAncillaryMessage::ScmRights(&descriptors));
    let sent = sendmsg(
        &handler,
        &[IoSlice::new(message.as_bytes())],
        &mut attachments,
        SendFlags::NOSIGNAL,
    )?;
    handler.write_all(&message.as_bytes()[sent..])?;

    // The socket tells the handler that we live. Were the handler's descriptor the last, its death
    // would turn the guest's missing pages into zeroes.
    std::mem::forget((handler, faults));
    Ok(())
}

/// KVM faults in kernel mode, which the device allows and the system call does only for root.
fn open() -> io::Result<OwnedFd> {
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
    let Ok(device) = File::options().read(true).write(true).open("/dev/userfaultfd") else {
        // SAFETY: only guest RAM is registered, whose contents Rust never relies on.
        return Ok(unsafe { userfaultfd(flags) }?);
    };
    // SAFETY: the argument is a number, and a result that is not negative is a new descriptor.
    match unsafe { libc::ioctl(device.as_raw_fd(), NEW, flags.bits()) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: nothing else owns it.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
    }
}

fn control(faults: &OwnedFd, request: libc::Ioctl, words: &mut [u64; 4]) -> io::Result<()> {
    // SAFETY: the structures of both requests are at most four words, with no pointer to follow.
    match unsafe { libc::ioctl(faults.as_raw_fd(), request, words.as_mut_ptr()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
