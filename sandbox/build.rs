//! The recipes are embedded whole folders at a time, which cargo cannot see for itself.

fn main() {
    println!("cargo::rerun-if-changed=../guest-kernel");
    println!("cargo::rerun-if-changed=../rootfs");
}
