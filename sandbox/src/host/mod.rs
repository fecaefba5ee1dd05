//! Where sandboxes run: on this machine's KVM, or on an emulated machine's.

mod emulated;
mod probe;
mod tsc;
pub(crate) mod tunnel;

pub use self::emulated::{EmulatedHost, Emulator, INSIDE};
pub use self::probe::{Kvm, probe};
