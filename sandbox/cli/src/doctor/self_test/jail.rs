//! Checks from outside that the process which runs a guest is confined, by what `/proc` says of it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bellglass_sandbox::Sandbox;

/// Checks that no thread of the VMM has a capability or lacks a filter, and that it has no network and
/// no `/proc`.
pub async fn confines_the_vmm(sandbox: &Sandbox) -> Result<String> {
    let Some(pid) = sandbox.vmm_pid() else {
        return Ok("not examined, since the VMM is inside the emulated host".into());
    };
    examine(&Path::new("/proc").join(pid.to_string()))
}

/// Examines the process whose folder in `/proc` is `process`.
fn examine(process: &Path) -> Result<String> {
    let read = |path: &Path| {
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
    };
    let mut threads = 0;
    for thread in fs::read_dir(process.join("task"))? {
        let status = read(&thread?.path().join("status"))?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let name = field("Name:").unwrap_or_default();
        // KVM's own workers appear among the threads, but never leave the kernel.
        if name.starts_with("kvm-") {
            continue;
        }
        ensure!(field("Seccomp:") == Some("2"), "the thread {name} has no seccomp filter");
        ensure!(field("NoNewPrivs:") == Some("1"), "the thread {name} could gain privileges");
        let has_none = field("CapPrm:").is_some_and(|bits| bits.bytes().all(|digit| digit == b'0'));
        ensure!(has_none, "the thread {name} has capabilities");
        threads += 1;
    }

    // The files of a network namespace have inode numbers that no other namespace's have.
    let network = |process: &Path| fs::metadata(process.join("net/route")).map(|it| it.ino());
    ensure!(
        network(process)? != network(Path::new("/proc/self"))?,
        "the VMM has the host's network"
    );
    let routes = read(&process.join("net/route"))?;
    ensure!(routes.lines().count() <= 1, "the VMM has a route to a network");
    let mounts = read(&process.join("mounts"))?;
    // The one file that it may have from there is the map of its own pages.
    let has_proc = mounts.lines().any(|mount| {
        let mut fields = mount.split(' ').skip(1);
        fields.next() != Some("/proc/self/pagemap") && fields.next() == Some("proc")
    });
    ensure!(!has_proc, "the VMM can see the host's /proc");
    Ok(format!("the VMM's {threads} threads have filters, no capabilities, and no network"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_outside_a_jail_fails() {
        assert!(examine(Path::new("/proc/self")).is_err());
    }
}
