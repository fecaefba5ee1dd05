//! Tests that boot real guests, as root on a KVM that works.
//!
//! They run here if this machine can offer that. If not, or if `BELLGLASS_HOST=emulated`, this
//! program runs itself once on the emulated host, which then also sees this machine's files.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]
#![allow(unexpected_cfgs, reason = "inventory names a system that this rustc does not know")]

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod agent;
mod bench;
mod cli;
mod host;
mod jailer;
#[path = "../shared/run.rs"]
mod run;
mod sandbox;
mod vmm;

use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs};

use bellglass_sandbox::host::{EmulatedHost, INSIDE, Kvm, probe};
use bellglass_sandbox::protocol::{Exec, Exit, Stream};
use bellglass_sandbox::{Cache, Home, Installation, Progress};

/// Where the tests of `run` have it run.
const HOST: &str = "native";

/// For all the tests together, on the emulated host.
const LIMIT: Duration = Duration::from_secs(40 * 60);

fn main() -> ExitCode {
    support::harness::main(|run_here| {
        if support::on_emulated_host() {
            return run_here();
        }
        support::harness::set_up();
        let home = tempfile::tempdir().unwrap();
        let installation = Installation {
            programs: support::programs().to_owned(),
            cache: Cache::from_env().unwrap(),
            home: Home::open(home.path()).unwrap(),
        };
        let native = env::var("BELLGLASS_HOST").as_deref() != Ok("emulated")
            && rustix::process::geteuid().is_root()
            && support::block_on(probe(&installation)).unwrap() == Kvm::Works;
        if native { run_here() } else { support::block_on(run_emulated(&installation)) }
    })
}

async fn run_emulated(installation: &Installation) -> ExitCode {
    eprintln!("Running these tests on the emulated host");
    let this = env::current_exe().unwrap();
    let mut programs = files_under(&installation.programs, 0);
    programs.retain(|path| path.extension().is_none() && is_named(path, "bellglass-"));
    programs.push(this.clone());
    let host = EmulatedHost {
        cpus: 2,
        // QEMU takes only what is touched, and some guests are given more than 4 GiB.
        memory_mib: 8192,
        programs,
        files: stock_kernel_files(&installation.cache),
        host_root: true,
        ..EmulatedHost::default()
    };

    let program = Path::new(INSIDE.programs).join(this.file_name().unwrap());
    let argv = [program.into()].into_iter().chain(env::args_os().skip(1));
    let mut exec = Exec::new(argv.map(OsStringExt::into_vec));
    exec.time_limit = Some(LIMIT);
    exec.dir = Some(env::current_dir().unwrap().into_os_string().into_vec());
    exec.env = env::vars_os()
        .map(|(name, value)| (name.into_vec(), value.into_vec()))
        .filter(|(name, _)| name.starts_with(b"RUST_") || name.starts_with(b"BELLGLASS_TEST_"))
        .chain([("TMPDIR".into(), INSIDE.scratch.into())])
        .collect();

    let (emulator, mut tests) = host.run(installation, exec).await.unwrap();
    let exit = loop {
        match tests.events.next().await.unwrap() {
            Progress::Output(Stream::Stdout, bytes) => io::stdout().write_all(&bytes).unwrap(),
            Progress::Output(Stream::Stderr, bytes) => io::stderr().write_all(&bytes).unwrap(),
            Progress::Exited(exit) => break exit,
        }
    };
    emulator.stop().await;
    assert_ne!(exit, Exit::TimedOut, "the tests took more than {LIMIT:?}");
    ExitCode::from(exit.status())
}

/// What tests need of Debian's kernel, under the names that it has in the cache.
fn stock_kernel_files(cache: &Cache) -> Vec<(PathBuf, PathBuf)> {
    let mut files = files_under(cache.stock_bzimage().parent().unwrap(), 1);
    files.retain(|path| !is_named(path, "vmlinux"));
    let named = |path: PathBuf| (path.clone(), path.strip_prefix(cache.root()).unwrap().to_owned());
    files.into_iter().map(named).collect()
}

fn files_under(folder: &Path, depth: u32) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = |path: PathBuf| match (path.is_dir(), depth) {
        (false, _) => vec![path],
        (true, 0) => Vec::new(),
        (true, _) => files_under(&path, depth - 1),
    };
    paths.flat_map(files).collect()
}

fn is_named(path: &Path, prefix: &str) -> bool {
    path.file_name().unwrap().as_encoded_bytes().starts_with(prefix.as_bytes())
}
