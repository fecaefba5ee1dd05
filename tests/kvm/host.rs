//! What the other tests take for granted of the machine that they run on.

use std::fs::{self, File};
use std::process::Command;

use crate::support;

tests![it_has_kvm_and_every_image, it_has_user_namespaces_and_pivot_root];

fn it_has_kvm_and_every_image() {
    File::options().read(true).write(true).open("/dev/kvm").unwrap();
    assert!(fs::read(support::busybox()).unwrap().starts_with(b"\x7fELF"));
    assert_eq!(&fs::read(support::stock_kernel()).unwrap()[0x202..0x206], b"HdrS");
    let modules = support::stock_modules(&["virtio_mmio", "virtio_blk"]);
    assert!(modules.iter().all(|module| module.is_file()), "{modules:?}");
}

fn it_has_user_namespaces_and_pivot_root() {
    let script = "mount -t tmpfs tmpfs \"$0\" && cd \"$0\" && mkdir old && pivot_root . old";
    let mut unshare = Command::new("unshare");
    unshare.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(support::scratch());
    assert!(unshare.status().unwrap().success());
}
