//! Checks that a load can map the pages of a working set before the guest touches them.

use std::fs::{self, File};

use bellglass_storage::working_set::WorkingSet;

use super::counter;
use super::files::Snapshot;
use crate::vmm::helpers::*;

tests![a_rehearsal_finds_the_pages_and_a_clone_has_its_own_before_it_runs];

fn a_rehearsal_finds_the_pages_and_a_clone_has_its_own_before_it_runs() {
    let snapshot = Snapshot::of(&counter::boot());
    let bytes = fs::read(&snapshot.memory).unwrap();
    let mut rehearsal = snapshot.restore_with(json!({"track_dirty_pages": true}));
    counter::advance(&mut rehearsal);
    let diff = Snapshot::unwritten().take(&rehearsal, "Diff");
    let [memory, diff] = [&snapshot, &diff].map(|snapshot| File::open(&snapshot.memory).unwrap());
    let set = WorkingSet::learn(&memory, &diff, None).unwrap();
    assert!(set.written.contains(&(4 << 20, 1 << 20)), "{set:?}");
    set.gather_huge_pages(&memory);

    let own_kib = |vmm: &Vmm| {
        status_field(vmm.pid(), "RssAnon").trim_end_matches(" kB").parse::<u64>().unwrap()
    };
    let plain = snapshot.restore_with(json!({"resume_vm": false}));
    let mut clone = snapshot.restore_with(json!({
        "resume_vm": false, "prefault": set.written, "premap": [[0, counter::MEMORY]],
    }));
    // What is only mapped ahead stays shared.
    let copied_kib = own_kib(&clone) - own_kib(&plain);
    assert!((512..2048).contains(&copied_kib), "{copied_kib}");
    clone.api().resume();
    assert_eq!(counter::advance(&mut clone), 2);
    assert!(fs::read(&snapshot.memory).unwrap() == bytes);
}
