//! Links every binary statically, with its cold code apart.
//!
//! The agent runs in images that may have no C library, the VMM in an empty jail, and the rest on
//! the emulated host. `-C target-feature=+crt-static` would do it, but a package cannot ask for
//! that, and `cargo install --git` ignores `.cargo/config.toml`. So each shared library that rustc
//! names is shadowed by a linker script that points at its static archive.

use std::path::PathBuf;
use std::{env, fs, io};

const ARCHIVES: &[(&str, &str)] = &[
    ("c", "-l:libc.a -l:libgcc_eh.a -l:libgcc.a"),
    ("dl", "-l:libdl.a"),
    ("gcc_s", "-l:libgcc_eh.a -l:libgcc.a"),
    ("m", "-l:libm.a"),
    ("pthread", "-l:libpthread.a"),
    ("rt", "-l:librt.a"),
    ("util", "-l:libutil.a"),
];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-changed=cold-code.ld");
    let scripts = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    // Cargo may reuse what is printed here for a checkout in another place.
    fs::copy("cold-code.ld", scripts.join("cold-code.ld"))?;
    println!("cargo::rustc-link-arg-bins=-T{}/cold-code.ld", scripts.display());
    let features = env::var("CARGO_CFG_TARGET_FEATURE").unwrap_or_default();
    if features.split(',').any(|feature| feature == "crt-static") {
        return Ok(());
    }

    for (library, archives) in ARCHIVES {
        fs::write(scripts.join(format!("lib{library}.so")), format!("GROUP({archives})\n"))?;
    }
    println!("cargo::rustc-link-arg=-L{}", scripts.display());
    println!("cargo::rustc-link-arg=-static-pie");
    Ok(())
}
