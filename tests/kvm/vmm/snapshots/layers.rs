//! Tests of layer snapshots, which hold only what differs from the memory file that a guest ran from.

use std::fs;

use super::counter;
use super::files::{Snapshot, copy_sparse};
use crate::vmm::helpers::*;

tests![
    each_layer_is_small_and_needs_only_the_first_memory_file,
    a_linux_guest_keeps_its_files_and_its_freed_memory_is_left_out => 300,
    a_layer_is_refused_without_its_own_base,
    a_layer_never_replaces_its_base,
    a_diff_holds_what_any_layer_before_it_holds,
];

/// Returns a request to load `layer` over the memory file of `base`.
fn load_request(layer: &Snapshot, base: &Snapshot) -> Value {
    let both = Snapshot { state: layer.state.clone(), memory: base.memory.clone() };
    both.load_request(json!({"layer_path": layer.memory}))
}

fn restore(layer: &Snapshot, base: &Snapshot) -> Vmm {
    let vmm = Vmm::launch(&[]);
    vmm.api().put("/snapshot/load", load_request(layer, base));
    vmm
}

fn layer_of(vmm: &Vmm) -> Snapshot {
    Snapshot::unwritten().take(vmm, "Layer")
}

fn len(layer: &Snapshot) -> usize {
    fs::read(&layer.memory).unwrap().len()
}

fn each_layer_is_small_and_needs_only_the_first_memory_file() {
    let base = Snapshot::of(&counter::boot());
    let original = fs::read(&base.memory).unwrap();
    let mut vmm = base.restore();
    assert_eq!(counter::advance(&mut vmm), 2);
    let first = layer_of(&vmm);
    assert!((MIB..MIB + MIB / 16).contains(&len(&first)), "{}", len(&first));

    // This guest has not touched what the first layer holds, which the second must hold too.
    let second = layer_of(&restore(&first, &base));
    first.remove();
    let mut vmm = restore(&second, &base);
    let whole = Snapshot::of(&vmm);
    vmm.api().resume();
    assert_eq!(counter::advance(&mut vmm), 3);
    assert_eq!(counter::advance(&mut restore(&second, &base)), 3);
    assert_eq!(counter::advance(&mut whole.restore()), 3);
    assert!(fs::read(&base.memory).unwrap() == original);
}

fn a_linux_guest_keeps_its_files_and_its_freed_memory_is_left_out() {
    let balloon = json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true});
    let config = Config::with_agent().boot_args("page_reporting.page_reporting_order=5");
    let booted = Vmm::boot(&config.set("balloon", balloon));
    booted.guest().sh("true");
    let base = Snapshot::of(&booted);
    drop(booted);

    let vmm = base.restore();
    let kept = vmm.guest().sh("seq 50000 | tee /run/kept | sha256sum");
    vmm.guest().sh("for _ in $(seq 90); do cat /run/kept; done >/run/big");
    assert!(len(&layer_of(&vmm)) > 24 * MIB);
    vmm.api().resume();
    vmm.guest().sh("rm /run/big");
    let small = crate::support::eventually("the guest to report its free memory", || {
        let layer = layer_of(&vmm);
        vmm.api().resume();
        // The guest must run for a while between two layers, or it would never report.
        vmm.guest().sh("sleep 1");
        if len(&layer) < 16 * MIB {
            return Some(layer);
        }
        layer.remove();
        None
    });
    drop(vmm);
    assert_eq!(restore(&small, &base).guest().sh("sha256sum </run/kept"), kept);
}

fn a_layer_is_refused_without_its_own_base() {
    let mut booted = counter::boot();
    let base = Snapshot::of(&booted);
    let request = Snapshot::unwritten().create_request("Layer");
    assert_contains(&booted.api().refused("PUT", "/snapshot/create", request), "take a Full");
    booted.api().resume();
    assert_eq!(counter::advance(&mut booted), 2);
    let other = Snapshot::of(&booted);

    let layer = layer_of(&base.restore());
    let mixed = Snapshot { state: base.state.clone(), memory: layer.memory.clone() };
    let mut lazy = load_request(&layer, &base);
    lazy["mem_backend"]["backend_type"] = "Uffd".into();
    for (request, cause) in [
        (load_request(&layer, &other), "not the layer's base"),
        (load_request(&base, &base), "not a memory layer"),
        (load_request(&mixed, &base), layer.memory.to_str().unwrap()),
        (layer.load_request(json!({})), layer.memory.to_str().unwrap()),
        (lazy, "needs the File back end"),
    ] {
        let vmm = Vmm::launch(&[]);
        assert_contains(&vmm.api().refused("PUT", "/snapshot/load", request), cause);
    }
}

fn a_layer_never_replaces_its_base() {
    let base = Snapshot::of(&counter::boot());
    let vmm = base.restore();
    let layer = layer_of(&vmm).take(&vmm, "Layer");
    let refusal = vmm.api().refused("PUT", "/snapshot/create", base.create_request("Layer"));
    assert_contains(&refusal, "could be its base");
    assert_eq!(counter::advance(&mut restore(&layer, &base)), 2);
}

fn a_diff_holds_what_any_layer_before_it_holds() {
    let base = Snapshot::of(&counter::boot());
    let count_after_a_diff = |vmm: &Vmm| {
        let merged = Snapshot::unwritten();
        copy_sparse(&base.memory, &merged.memory);
        counter::advance(&mut merged.take(vmm, "Diff").restore())
    };
    for is_tracked in [false, true] {
        let mut saver = base.restore_with(json!({"track_dirty_pages": is_tracked}));
        assert_eq!(counter::advance(&mut saver), 2);
        let layer = layer_of(&saver);
        assert_eq!(count_after_a_diff(&saver), 3, "{is_tracked}");

        let mut request = load_request(&layer, &base);
        request["track_dirty_pages"] = is_tracked.into();
        let loader = Vmm::launch(&[]);
        loader.api().put("/snapshot/load", request);
        assert_eq!(count_after_a_diff(&loader), 3, "{is_tracked}");
    }
}
