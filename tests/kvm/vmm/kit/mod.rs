//! What the VMM's tests are made of.
//!
//! ```ignore
//! let vmm = Vmm::boot(&Config::with_agent().machine(json!({"vcpu_count": 2})));
//! assert_eq!(vmm.guest().sh("nproc"), "2");
//! vmm.api().patch("/vm", json!({"state": "Paused"}));
//! ```
#![allow(dead_code, unused_imports, reason = "each test target uses its own part of this")]

mod api;
mod config;
mod data;
mod guest;
mod process;

pub use serde_json::{Value, json};

pub use self::api::{Api, Response};
pub use self::config::{BOOT_ARGS, Config, VSOCK};
pub use self::data::{MIB, digest, file_of, noise};
pub use self::guest::{Guest, Job, Outcome};
pub use self::process::{API_SOCKET, VMM, Vmm};

/// Runs a BusyBox script on the host, which must succeed, and returns its output.
#[track_caller]
pub fn host_sh(script: &str) -> String {
    let mut shell = std::process::Command::new(crate::support::busybox());
    let output = shell.args(["sh", "-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}");
    String::from_utf8(output.stdout).unwrap().trim_end().to_owned()
}

/// `assert!(text.contains(part))`, showing both.
#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}
