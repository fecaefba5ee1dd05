//! The part of this program that runs inside a guest: tasks that the host starts and times, one at
//! a time.
//!
//! The workload dials the host and sends [`DONE`]. From then on it reads a [`Task`]'s byte, carries
//! it out, and sends [`DONE`] again. Bulk data goes over the same connection, with no framing.

use std::fs::File;
use std::hint::black_box;
use std::io::{Read, Seek, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpStream};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use vsock::{VMADDR_CID_HOST, VsockStream};

use crate::{https, interface};

/// The vsock port that the workload dials.
pub const VSOCK_PORT: u32 = 60;
/// The byte by which the workload says that a task is done.
pub const DONE: u8 = b'.';

const CHUNK: usize = 64 << 10;
/// How many chunks a disk task moves.
pub const DISK_CHUNKS: u32 = 256;
/// How many chunks a network or vsock task moves.
pub const STREAM_CHUNKS: u32 = 128;
/// How many bytes that is.
pub const STREAM_LEN: usize = STREAM_CHUNKS as usize * CHUNK;

const ARITHMETIC_STEPS: u32 = 4_000_000;
const FRESH_MEMORY: usize = 16 << 20;

/// A piece of work that the host asks of the guest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Task {
    ReadDisk,
    WriteDisk,
    Send,
    Receive,
    Arithmetic,
    TouchMemory,
}

impl Task {
    const ALL: [Self; 6] = [
        Self::ReadDisk,
        Self::WriteDisk,
        Self::Send,
        Self::Receive,
        Self::Arithmetic,
        Self::TouchMemory,
    ];
}

/// The options with which the host starts the workload.
#[derive(clap::Args)]
pub struct Options {
    /// Dial this address by TCP, from the next one up, instead of by vsock
    #[arg(long)]
    tcp: Option<SocketAddrV4>,
    /// The guest has its address already
    #[arg(long, requires = "tcp")]
    joined: bool,
    #[arg(long)]
    disk: Option<PathBuf>,
    /// Download over HTTPS, instead of taking tasks
    #[arg(long, exclusive = true)]
    https: bool,
}

/// Carries out the host's tasks, inside the guest.
pub fn serve(options: &Options) -> Result<()> {
    if options.https {
        return download_twice();
    }
    let direct =
        |path| File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(path);
    let disk = options.disk.as_ref().map(direct).transpose().context("cannot open the disk")?;
    let Some(host) = options.tcp else {
        return run_tasks(VsockStream::connect_with_cid_port(VMADDR_CID_HOST, VSOCK_PORT)?, disk);
    };
    if !options.joined {
        interface::bring_up("eth0", Ipv4Addr::from_bits(host.ip().to_bits() + 1))?;
    }
    let stream = TcpStream::connect(host)?;
    stream.set_nodelay(true)?;
    run_tasks(stream, disk)
}

/// Downloads two streams by HTTPS, and says when it has each by a new request.
fn download_twice() -> Result<()> {
    let mut server = https::connect()?;
    let mut chunk = Chunk::new();
    for chunks in [STREAM_CHUNKS, STREAM_CHUNKS, 0] {
        https::request(&mut server)?;
        chunk.read_from(&mut server, Task::Receive, chunks)?;
    }
    Ok(())
}

fn run_tasks(mut host: impl Read + Write, disk: Option<File>) -> Result<()> {
    let mut chunk = Chunk::new();
    let rewound = || {
        let mut disk = disk.as_ref().context("there is no disk")?;
        disk.rewind()?;
        anyhow::Ok(disk)
    };
    loop {
        host.write_all(&[DONE])?;
        let mut byte = [0];
        if host.read(&mut byte)? == 0 {
            return Ok(());
        }
        let task = Task::ALL.into_iter().find(|task| *task as u8 == byte[0]);
        match task.context("no such task")? {
            task @ Task::ReadDisk => chunk.read_from(rewound()?, task, DISK_CHUNKS)?,
            task @ Task::WriteDisk => chunk.write_to(rewound()?, task, DISK_CHUNKS)?,
            task @ Task::Send => chunk.write_to(&mut host, task, STREAM_CHUNKS)?,
            task @ Task::Receive => chunk.read_from(&mut host, task, STREAM_CHUNKS)?,
            Task::Arithmetic => _ = black_box((0..ARITHMETIC_STEPS).fold(black_box(1), xorshift)),
            Task::TouchMemory => {
                let mut memory = vec![0_u8; FRESH_MEMORY];
                for byte in memory.iter_mut().step_by(4096) {
                    *byte = 1;
                }
                black_box(memory.leak());
            }
        }
    }
}

fn xorshift(mut state: u64, _: u32) -> u64 {
    state ^= state << 13;
    state ^= state >> 7;
    state ^ state << 17
}

/// One request's worth of data, aligned for direct I/O.
///
/// Both ends of each chunk are stamped with its task and place. That catches data which is lost,
/// stale or out of order, where a checksum would cost more than the transfer.
#[repr(align(4096))]
pub struct Chunk([u8; CHUNK]);

impl Chunk {
    /// Returns a chunk of pseudo-random bytes.
    pub fn new() -> Box<Self> {
        let mut chunk = Box::new(Self([0; CHUNK]));
        fastrand::Rng::with_seed(1).fill(&mut chunk.0);
        chunk
    }

    /// Writes `count` chunks for `task`.
    pub fn write_to(&mut self, mut to: impl Write, task: Task, count: u32) -> Result<()> {
        for index in 0..count {
            let stamp = stamp(task, index);
            self.0[..stamp.len()].copy_from_slice(&stamp);
            self.0[CHUNK - stamp.len()..].copy_from_slice(&stamp);
            to.write_all(&self.0).with_context(|| format!("cannot write chunk {index}"))?;
        }
        Ok(())
    }

    /// Reads `count` chunks for `task`, and checks them.
    pub fn read_from(&mut self, mut from: impl Read, task: Task, count: u32) -> Result<()> {
        for index in 0..count {
            from.read_exact(&mut self.0).with_context(|| format!("cannot read chunk {index}"))?;
            let stamp = stamp(task, index);
            ensure!(
                self.0.starts_with(&stamp) && self.0.ends_with(&stamp),
                "chunk {index} is wrong"
            );
        }
        Ok(())
    }
}

fn stamp(task: Task, index: u32) -> [u8; 8] {
    (!(u64::from(index) << 8 | task as u64)).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_that_is_short_stale_shifted_or_out_of_order_is_noticed() {
        let mut chunk = Chunk::new();
        let mut sent = Vec::new();
        chunk.write_to(&mut sent, Task::Send, 3).unwrap();
        chunk.read_from(&sent[..], Task::Send, 3).unwrap();
        let stale = chunk.read_from(&sent[..], Task::Receive, 3).unwrap_err();
        assert_eq!(stale.to_string(), "chunk 0 is wrong");

        let swapped = [&sent[CHUNK..2 * CHUNK], &sent[..CHUNK], &sent[2 * CHUNK..]].concat();
        let padded = [&sent[..100], &[0], &sent[100..]].concat();
        let short = chunk.read_from(&sent[..sent.len() - 1], Task::Send, 3).unwrap_err();
        assert_eq!(short.to_string(), "cannot read chunk 2");
        for damaged in [swapped, padded, vec![0; sent.len()]] {
            let error = chunk.read_from(&damaged[..], Task::Send, 3).unwrap_err();
            assert!(error.to_string().ends_with("is wrong"), "{error}");
        }
    }
}
