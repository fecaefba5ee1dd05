//! Where sandboxes run: on this machine's KVM, or on an emulated machine's.

mod any_vm;
mod emulated;
mod probe;
mod qemu_files;
mod qemu_jail;
pub(crate) mod remote;
mod tsc;
mod tunnel;

pub(crate) use self::any_vm::AnyVm;
pub use self::emulated::{Drive, EmulatedHost, Emulator, INSIDE};
pub use self::probe::{Kvm, KvmUnavailable, probe};
