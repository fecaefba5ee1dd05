//! What a restored guest's kernel should say, and should not.

use crate::support::eventually;
use crate::vmm::kit::Guest;

/// What any guest may say when its host keeps it waiting.
const BUSY_HOST: [&str; 4] =
    ["hrtimer: interrupt took", "Long readout interval", "read-back delay", "times before success"];

/// Judges the log since it was last cleared, and clears it.
pub fn assert_reseeded_without_complaint(guest: &Guest) {
    let mut log = String::new();
    eventually("the guest to reseed", || {
        log += &(guest.sh("dmesg -r -c") + "\n");
        log.contains("crng reseeded due to virtual machine fork").then_some(())
    });
    let is_warning = |line: &&str| matches!(line.as_bytes(), [b'<', b'0'..=b'4', b'>', ..]);
    let mut lines = log.lines().filter(|line| !BUSY_HOST.iter().any(|words| line.contains(words)));
    assert_eq!(lines.find(is_warning), None, "{log}");
}
