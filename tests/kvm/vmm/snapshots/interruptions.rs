//! Checks that a save which cannot finish, for a full disk or a kill, leaves a snapshot that loads.

use std::fs;

use nix::libc::{ENOSYS, SYS_fsync, SYS_ftruncate, SYS_rename, SYS_renameat, SYS_renameat2};
use nix::sys::ptrace::{self, Options};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use super::counter;
use super::files::Snapshot;
use crate::support;
use crate::vmm::helpers::*;

tests![a_full_disk_spoils_neither_the_old_snapshot_nor_the_next, a_kill_leaves_the_old_or_the_new];

fn a_full_disk_spoils_neither_the_old_snapshot_nor_the_next() {
    enter_namespaces();
    let disk = support::scratch();
    host_sh(&format!("mount -t tmpfs -o size=6m tmpfs {}", disk.display()));
    let mut vmm = counter::boot();
    let snapshot = Snapshot::within(&disk).take(&vmm, "Full");
    vmm.api().resume();
    assert_eq!(counter::advance(&mut vmm), 2);
    vmm.api().pause();

    // There is room for half of the guest's pages.
    let free = 6 * MIB - usize::try_from(snapshot.stored_bytes()).unwrap();
    fs::write(disk.join("ballast"), vec![1; free - MIB / 2]).unwrap();
    for kind in ["Full", "Diff"] {
        let refusal = vmm.api().refused("PUT", "/snapshot/create", snapshot.create_request(kind));
        assert_contains(&refusal, "No space left on device");
        assert_eq!(host_sh(&format!("ls {}", disk.display())), "ballast\nmemory\nstate");
        assert_eq!(counter::advance(&mut snapshot.restore()), 2);
    }

    fs::remove_file(disk.join("ballast")).unwrap();
    let snapshot = snapshot.take(&vmm, "Diff");
    snapshot.assert_same_memory(&Snapshot::of(&vmm));
    assert_eq!(counter::advance(&mut snapshot.restore()), 3);
}

/// Each VMM loads what the last one left, saves over it, and is killed one step later.
fn a_kill_leaves_the_old_or_the_new() {
    let snapshot = Snapshot::of(&counter::boot());
    let folder = snapshot.state.parent().unwrap();
    let mut counts = Vec::new();
    for step in 1.. {
        let mut vmm = snapshot.restore();
        counts.push(counter::advance(&mut vmm));
        if step > 1 && host_sh(&format!("ls {}", folder.display())) == "memory\nstate" {
            break;
        }
        vmm.api().pause();
        let request = Api::encode("PUT", "/snapshot/create", &snapshot.create_request("Full"));
        let mut api = vmm.api();
        stop_before_step(&vmm, step, || api.send(request));
    }
    // The count moves on only once a kill comes late enough to leave the new snapshot.
    assert!(counts.starts_with(&[2; 5]), "{counts:?}");
    assert!(counts.last() > Some(&2), "{counts:?}");
    assert!(counts.windows(2).all(|pair| [0, 1].contains(&(pair[1] - pair[0]))), "{counts:?}");
}

/// Leaves the VMM stopped as it is about to size, sync or rename a file for the `step`th time.
fn stop_before_step(vmm: &Vmm, step: usize, begin: impl FnOnce()) {
    const STEPS: [i64; 5] = [SYS_ftruncate, SYS_fsync, SYS_rename, SYS_renameat, SYS_renameat2];
    let pid = Pid::from_raw(vmm.pid().cast_signed());
    ptrace::seize(pid, Options::PTRACE_O_TRACESYSGOOD).unwrap();
    ptrace::interrupt(pid).unwrap();
    waitpid(pid, None).unwrap();
    begin();
    let stops = std::iter::repeat_with(|| {
        ptrace::syscall(pid, None).unwrap();
        waitpid(pid, None).unwrap();
        ptrace::getregs(pid).unwrap()
    });
    let entries = stops.filter(|call| call.rax.cast_signed() == i64::from(-ENOSYS));
    entries.filter(|call| STEPS.contains(&call.orig_rax.cast_signed())).nth(step - 1);
}
