//! Hands a restored guest's page faults to another process, with userfaultfd and Firecracker's
//! handshake.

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

const USERFAULTFD_IOC_NEW: libc::Ioctl = 0xaa00;
const UFFDIO_API: libc::Ioctl = 0xc018_aa3f;
const UFFDIO_REGISTER: libc::Ioctl = 0xc020_aa00;

const UFFD_API: u64 = 0xaa;
/// This feature tells the handler of pages that the balloon gives up, which it must then serve as
/// zeroes.
const UFFD_FEATURE_EVENT_REMOVE: u64 = 1 << 3;
const UFFDIO_REGISTER_MODE_MISSING: u64 = 1;

/// Registers `memory` and sends it to the handler that listens on `socket`.
pub fn send_to_handler(memory: &Memory, pages: HugePages, socket: &Path) -> io::Result<()> {
    let uffd = open().map_err(|error| {
        io::Error::other(format!(
            "no userfaultfd: {error}; this user needs access to /dev/userfaultfd"
        ))
    })?;
    uffd_ioctl(&uffd, UFFDIO_API, &mut [UFFD_API, UFFD_FEATURE_EVENT_REMOVE, 0, 0])?;

    let page_size = if pages == HugePages::Explicit { 2 * MIB } else { PAGE };
    let mut regions = Vec::new();
    for (region, offset) in with_offsets(memory) {
        let address = region.as_ptr() as u64;
        let size = region.size() as u64;
        uffd_ioctl(&uffd, UFFDIO_REGISTER, &mut [address, size, UFFDIO_REGISTER_MODE_MISSING, 0])?;
        // `page_size_kib` is the older name of `page_size`. Despite its name, it is in bytes too.
        regions.push(json!({
            "base_host_virt_addr": address, "size": size, "offset": offset,
            "page_size": page_size, "page_size_kib": page_size,
        }));
    }

    let mut handler = UnixStream::connect(socket)?;
    let message = Value::from(regions).to_string();
    let descriptors = [uffd.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attachments = SendAncillaryBuffer::new(&mut space);
    attachments.push(SendAncillaryMessage::ScmRights(&descriptors));
    let sent = sendmsg(
        &handler,
        &[IoSlice::new(message.as_bytes())],
        &mut attachments,
        SendFlags::NOSIGNAL,
    )?;
    handler.write_all(&message.as_bytes()[sent..])?;

    // Both descriptors stay open. The socket tells the handler that the VMM is alive. If the
    // handler held the last userfaultfd descriptor, its death would turn the guest's missing pages
    // into zeroes.
    std::mem::forget((handler, uffd));
    Ok(())
}

/// Creates a userfaultfd, through `/dev/userfaultfd` if possible.
///
/// KVM faults in kernel mode, which the device allows and the system call allows only for root.
fn open() -> io::Result<OwnedFd> {
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
    let Ok(device) = File::options().read(true).write(true).open("/dev/userfaultfd") else {
        // SAFETY: only guest RAM is registered, whose contents Rust never relies on.
        return Ok(unsafe { userfaultfd(flags) }?);
    };
    // SAFETY: the argument is a number, and a result that is not negative is a new descriptor.
    match unsafe { libc::ioctl(device.as_raw_fd(), USERFAULTFD_IOC_NEW, flags.bits()) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: nothing else owns it.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
    }
}

fn uffd_ioctl(uffd: &OwnedFd, request: libc::Ioctl, words: &mut [u64; 4]) -> io::Result<()> {
    // SAFETY: the structures of both requests are at most four words, with no pointer to follow.
    match unsafe { libc::ioctl(uffd.as_raw_fd(), request, words.as_mut_ptr()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
