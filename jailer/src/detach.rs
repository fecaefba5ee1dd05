//! Carries out `--detach`, for a VMM that is to outlive the program that starts it.
//!
//! That program opens a file, locks it, and passes it as standard input. However soon the program then
//! dies, whoever gets the lock finds in the file which process the VMM is. The program could write that
//! itself between `fork` and `exec`, but a large one is slow to fork.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::os::fd::AsFd;

use rustix::process::setsid;
use rustix::stdio::dup2_stdin;

/// Leaves the parent's session, and appends this process's `stat` to the file that is standard input.
pub fn detach() -> io::Result<()> {
    // In the parent's session, a VMM that was stopped when the parent died would die of SIGHUP.
    setsid()?;
    let mut record = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    record.seek(SeekFrom::End(0))?;
    record.write_all(&fs::read("/proc/self/stat")?)?;
    record.unlock()?;
    Ok(dup2_stdin(File::open("/dev/null")?)?)
}
