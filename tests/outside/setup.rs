//! `setup` in a cache of its own, with stand-ins for the package manager.
//!
//! The two kernels take minutes, so their builds are borrowed from the real cache.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use bellglass_sandbox::Cache;
use bellglass_sandbox::setup::Artifact;
use rustix::process::Signal;

use crate::support::cli::{Outcome, Running, assert_ends, bellglass, doctor, piped};
use crate::support::terminal::Terminal;
use crate::support::{self, eventually};

tests![
    run_builds_what_needs_no_packages,
    nothing_is_installed_without_consent,
    yes_installs_only_what_is_missing,
    two_at_once_both_succeed,
    a_killed_build_leaves_no_process_and_nothing_half_made,
    a_failed_build_shows_its_last_lines,
    a_damaged_file_is_found_and_mended,
    bad_sources_are_refused,
];

struct System {
    cache: Cache,
    /// The whole of `PATH`: links to this machine's programs, but for any that a test takes away.
    bin: PathBuf,
}

impl System {
    fn new() -> Self {
        let system = Self { cache: Cache::at(support::scratch()), bin: support::scratch() };
        for artifact in [Artifact::Kernel, Artifact::StockKernel] {
            let real = support::installation().cache.path(artifact);
            let (real, link) = (real.parent().unwrap(), system.cache.path(artifact));
            let (link, build) = (link.parent().unwrap(), fs::read_link(real).unwrap());
            fs::create_dir(link.parent().unwrap()).unwrap();
            symlink(real, link.with_file_name(&build)).unwrap();
            symlink(build, link).unwrap();
        }
        for program in fs::read_dir("/usr/bin").unwrap().map(Result::unwrap) {
            symlink(program.path(), system.bin.join(program.file_name())).unwrap();
        }
        system.replace("sudo", "exec env \"$@\"");
        system.replace(
            "apt-get",
            r#"echo "$*" >>"$PATH/apt.log"
            case $* in *erofs-utils*) ln -s /usr/bin/mkfs.erofs "$PATH" ;; esac"#,
        );
        system
    }

    fn remove(&self, program: &str) {
        let _ = fs::remove_file(self.bin.join(program));
    }

    fn replace(&self, program: &str, script: &str) {
        self.remove(program);
        support::write_script(&self.bin.join(program), script);
    }

    fn bellglass(&self, arguments: &[&str]) -> Command {
        let mut command = bellglass(&["--host", "emulated"]);
        command.args(arguments).env("PATH", &self.bin).env("BELLGLASS_CACHE", self.cache.root());
        command
    }

    fn apt_calls(&self) -> String {
        fs::read_to_string(self.bin.join("apt.log")).unwrap_or_default()
    }

    fn is_ready(&self) -> bool {
        doctor(&mut self.bellglass(&[]), "minimal").0["ready"] == true
    }
}

fn run_builds_what_needs_no_packages() {
    let system = System::new();
    assert!(!system.is_ready());
    let outcome = Outcome::of(&mut system.bellglass(&["run", "echo", "hi"]));
    assert!(outcome.stderr.contains("Building the minimal template"), "{outcome:?}");
    assert_eq!(outcome.success(), "hi\n");
    assert!(system.is_ready());
    assert!(!Outcome::of(&mut system.bellglass(&["setup"])).stderr.contains("Building"));
}

fn nothing_is_installed_without_consent() {
    let system = System::new();
    system.remove("mkfs.erofs");
    Outcome::of(&mut system.bellglass(&["run", "true"]))
        .failure(125, &["bellglass setup", "erofs-utils"]);
    Outcome::of(&mut system.bellglass(&["setup"])).failure(125, &["--yes", "erofs-utils"]);

    for (answer, status) in [("\r", 125), ("y\r", 0)] {
        assert_eq!(system.apt_calls(), "");
        let mut terminal = Terminal::open();
        let mut setup = terminal.spawn(&system.bellglass(&["setup"]));
        terminal.expect("erofs-utils\r\nRun it? [y/N] ");
        terminal.type_keys(answer);
        terminal.expect(if status == 0 { "Ready" } else { "nothing was installed" });
        assert_eq!(setup.wait().unwrap().code(), Some(status));
    }
    assert!(system.apt_calls().ends_with("erofs-utils --no-remove\n"), "{}", system.apt_calls());
    assert!(system.is_ready());
}

fn yes_installs_only_what_is_missing() {
    let system = System::new();
    system.remove("mkfs.erofs");
    assert_eq!(Outcome::of(&mut system.bellglass(&["setup", "--yes"])).success(), "");
    let expected = "-q -y update\n-q -y install --no-install-recommends erofs-utils\n";
    assert_eq!(system.apt_calls(), expected);
    assert!(system.is_ready());
}

fn two_at_once_both_succeed() {
    let system = System::new();
    let script = r#"echo >>"${0%/*}/builds"; sleep 2; exec /usr/bin/mkfs.erofs "$@""#;
    system.replace("mkfs.erofs", script);
    for setup in [(); 2].map(|()| piped(&mut system.bellglass(&["setup"]))) {
        Outcome::from(setup.wait_with_output().unwrap()).success();
    }
    assert_eq!(fs::read_to_string(system.bin.join("builds")).unwrap(), "\n");
    assert!(system.is_ready());
}

fn a_killed_build_leaves_no_process_and_nothing_half_made() {
    let system = System::new();
    let script = r#"trap '' TERM; sleep 999 & echo $! >"${0%/*}/pid"; wait"#;
    system.replace("mkfs.erofs", script);
    let setup = Running::start(&mut system.bellglass(&["setup"]));
    let read_pid = || fs::read_to_string(system.bin.join("pid")).ok()?.trim().parse().ok();
    let descendant = eventually("the build", read_pid);
    setup.signal(Signal::KILL);
    setup.end();
    assert_ends(descendant);
    assert!(!system.cache.has(Artifact::MinimalTemplate));

    system.replace("mkfs.erofs", r#"exec /usr/bin/mkfs.erofs "$@""#);
    Outcome::of(&mut system.bellglass(&["setup"])).success();
    assert!(system.is_ready() && !system.cache.root().join("minimal/partial").exists());
}

fn a_failed_build_shows_its_last_lines() {
    let system = System::new();
    system.replace("mkfs.erofs", "echo 'the disk is full' >&2; exit 1");
    let outcome = Outcome::of(&mut system.bellglass(&["setup"]));
    outcome.failure(125, &["cannot build the minimal template", "build.log", "the disk is full"]);
}

fn a_damaged_file_is_found_and_mended() {
    let system = System::new();
    Outcome::of(&mut system.bellglass(&["setup"])).success();
    fs::write(system.cache.path(Artifact::MinimalTemplate), [0; 4096]).unwrap();
    assert!(!system.is_ready());
    let outcome = Outcome::of(&mut system.bellglass(&["run", "true"]));
    outcome.failure(125, &["image.erofs is damaged", "bellglass setup"]);
    Outcome::of(&mut system.bellglass(&["setup"])).success();
    assert!(system.is_ready());
}

fn bad_sources_are_refused() {
    let system = System::new();
    let setup = |option, path| Outcome::of(&mut system.bellglass(&["setup", option, path]));
    setup("--kernel-source", "/no/such.tar").failure(125, &["/no/such.tar"]);
    setup("--kernel-source", "/etc/passwd").failure(125, &["cannot build the guest kernel"]);
    setup("--host-kernel-packages", "/etc/passwd").failure(125, &["the emulated host's kernel"]);
    assert!(system.is_ready());
}
