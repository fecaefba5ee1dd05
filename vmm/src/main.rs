//! The `bellglass-vmm` program. Its code is in this package's library.
//!
//! Rust's own start-up is left out. It parses /proc/self/maps and gives each thread a second stack,
//! for a handler that the VMM replaces.
#![no_main]
#![allow(unsafe_code, reason = "the C library calls `main` by that name")]

#[unsafe(no_mangle)]
extern "C" fn main() -> ! {
    bellglass_vmm::main()
}
