//! Where sandboxes run: on this machine's KVM, or on an emulated machine's.

mod any_vm;
mod emulated;
mod probe;
pub(crate) mod remote;
mod tsc;
mod tunnel;

pub(crate) use self::any_vm::AnyVm;
pub use self::emulated::{Drive, EmulatedHost, Emulator, INSIDE};
pub use self::probe::{Kvm, probe};
