//! Has a test program run itself on the emulated host, which then also sees this machine's files.

use std::io::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs};

use bellglass_sandbox::host::{EmulatedHost, INSIDE};
use bellglass_sandbox::protocol::{Exec, Exit, Stream};
use bellglass_sandbox::{Cache, Home, Installation, Progress};
use kvm_ioctls::{Kvm, VcpuFd};

use super::harness;

/// For all the tests together.
const LIMIT: Duration = Duration::from_secs(40 * 60);

/// A test target's `main`. The tests run on the machine that `choose` gives, or else here.
pub fn main(choose: impl FnOnce(&Installation) -> Option<EmulatedHost>) -> ExitCode {
    harness::main(|run_here| {
        if super::on_emulated_host() {
            let _vcpu = keep_kvm_from_patching_itself();
            return run_here();
        }
        harness::set_up();
        let home = tempfile::tempdir().unwrap();
        let installation = Installation {
            programs: super::programs().to_owned(),
            cache: Cache::from_env().unwrap(),
            home: Home::open(home.path()).unwrap(),
        };
        match choose(&installation) {
            Some(host) => super::block_on(run_on(host, &installation)),
            None => run_here(),
        }
    })
}

/// KVM rewrites its own code whenever the first vCPU with a disabled APIC comes or the last goes.
/// QEMU 7.2 can let the other CPU run a stale copy of that code, and the emulated host then dies
/// of "Oops: int3". So one such vCPU, which never runs, is there from start to end.
fn keep_kvm_from_patching_itself() -> VcpuFd {
    const APIC_ENABLED: u64 = 1 << 11;
    let vm = Kvm::new().unwrap().create_vm().unwrap();
    vm.create_irq_chip().unwrap();
    let vcpu = vm.create_vcpu(0).unwrap();
    let mut registers = vcpu.get_sregs().unwrap();
    registers.apic_base &= !APIC_ENABLED;
    vcpu.set_sregs(&registers).unwrap();
    vcpu
}

async fn run_on(host: EmulatedHost, installation: &Installation) -> ExitCode {
    eprintln!("Running these tests on the emulated host");
    let this = env::current_exe().unwrap();
    let mut programs = files_under(&installation.programs, 0);
    programs.retain(|path| path.extension().is_none() && is_named(path, "bellglass-"));
    programs.push(this.clone());
    let files = stock_kernel_files(&installation.cache);
    let host = EmulatedHost { programs, files, host_root: true, ..host };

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
