//! Tests of the jailer, which look at a jail both from outside and from inside.
//!
//! BusyBox stands in for the VMM. When it is named `sh`, it skips the `--id` that the jailer
//! passes, and runs the script that has the id as its name.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{FileTypeExt, MetadataExt, chown, symlink};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use crate::support::{self, busybox};

tests![
    the_vmm_keeps_the_pid_and_nothing_else,
    the_layout_and_arguments_are_firecrackers,
    uid_0_has_no_capabilities_either,
    landlock_forbids_other_programs_symlinks_and_signals,
    a_daemon_in_a_new_pid_namespace_is_found_by_its_pid_file,
    a_vmm_that_cannot_be_executed_is_reported_even_by_a_daemon,
    a_callers_links_and_mounts_are_kept_even_on_a_nodev_base,
    links_planted_in_the_jails_path_harm_nothing => 300,
    the_operators_own_paths_may_be_links,
    an_ordinary_user_gets_a_jail_with_bound_files,
    a_host_that_forbids_the_jail_is_told_the_fix,
    a_plain_program_gets_only_what_it_is_given,
    the_vmm_dies_with_its_parent,
    a_detached_vmm_has_its_own_session_and_is_named_in_its_record,
    the_vmm_can_read_its_own_page_map_and_nothing_else_of_proc,
    cgroup_v2_values_are_set_and_an_existing_parent_is_joined,
    cgroup_v1_values_are_set_in_each_hierarchy,
    bad_arguments_are_refused_before_anything_is_made,
    under_firecrackers_name_it_gives_firecrackers_version,
];

const UID: u32 = 123;
const GID: u32 = 456;
const AS_USER: &str = "--uid 123 --gid 456";

/// A script that says that it runs, and then waits for its input to end.
const WAIT: &str = "echo up; read line";

/// A scratch folder with the jailer, a VMM called `sh`, and the base of a jail with id `vm`.
struct JailFolder(PathBuf);

impl JailFolder {
    fn new() -> Self {
        let folder = Self(support::scratch());
        fs::create_dir(folder.path("base")).unwrap();
        fs::copy(support::program("bellglass-jailer"), folder.path("jailer")).unwrap();
        fs::copy(busybox(), folder.path("sh")).unwrap();
        folder
    }

    /// Creates a folder whose stand-in for the VMM runs `script`.
    fn with_script(script: &str) -> Self {
        let folder = Self::new();
        fs::create_dir_all(folder.jail("")).unwrap();
        fs::write(folder.jail("vm"), script).unwrap();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Returns the host's path of a file in the jail.
    fn jail(&self, name: &str) -> PathBuf {
        self.path("base/sh/vm/root").join(name)
    }

    /// Returns a command that runs `script` in the folder. There `$JAIL` is the jailer with the
    /// usual flags.
    fn shell(&self, script: &str) -> Command {
        let mut command = Command::new(busybox());
        command.args(["sh", "-c", script]).current_dir(self.path(""));
        command.env("JAIL", "./jailer --id vm --exec-file ./sh --chroot-base-dir base");
        command
    }

    fn jailer(&self, flags: &str) -> Command {
        self.shell(&format!("exec $JAIL {flags}"))
    }

    /// Reads the VMM's id from its pid file.
    fn pid(&self) -> u32 {
        fs::read_to_string(self.jail("sh.pid")).unwrap().parse().unwrap()
    }
}

/// Runs a command that must succeed, and returns its standard output.
fn succeeds(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Runs a command that must exit with 1 and print `message`.
fn fails(mut command: Command, message: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{command:?}: {output:?}");
    assert!(stderr.contains(message), "{command:?}: {output:?}");
}

/// A jailed [`WAIT`] that has started. Dropping it lets it end.
struct WaitingVmm(Child);

impl WaitingVmm {
    fn start(mut command: Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "up\n");
        Self(child)
    }
}

impl Drop for WaitingVmm {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

/// Returns the lines of a file in `/proc/PID`, with one space between their words.
fn proc_lines(pid: u32, file: &str) -> Vec<String> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    text.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

/// Checks that a file in `/proc/PID` has each of the `expected` lines.
fn assert_lines(pid: u32, file: &str, expected: &[&str]) {
    let lines = proc_lines(pid, file);
    for line in expected {
        assert!(lines.iter().any(|found| found == line), "no {line:?} in {lines:#?}");
    }
}

fn assert_no_capabilities(pid: u32) {
    let sets = ["Inh", "Prm", "Eff", "Bnd", "Amb"].map(|set| format!("Cap{set}: {:016}", 0));
    assert_lines(pid, "status", &sets.each_ref().map(String::as_str));
    assert_lines(pid, "status", &["NoNewPrivs: 1"]);
}

fn mount_points(pid: u32) -> Vec<String> {
    proc_lines(pid, "mounts")
        .iter()
        .map(|line| line.split(' ').nth(1).unwrap().to_owned())
        .collect()
}

fn namespace(process: impl ToString, kind: &str) -> PathBuf {
    fs::read_link(format!("/proc/{}/ns/{kind}", process.to_string())).unwrap()
}

fn file_names(dir: impl AsRef<Path>) -> Vec<String> {
    let file_names =
        fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut file_names: Vec<_> = file_names.collect();
    file_names.sort();
    file_names
}

fn the_vmm_keeps_the_pid_and_nothing_else() {
    let folder = JailFolder::with_script(WAIT);
    let limits = "--resource-limit fsize=5000";
    let vmm = WaitingVmm::start(folder.shell(&format!("exec $JAIL {AS_USER} {limits} 7</ 200<sh")));
    let pid = folder.pid();
    assert_eq!(pid, vmm.0.id());
    assert_no_capabilities(pid);
    assert_lines(pid, "status", &["Uid: 123 123 123 123", "Gid: 456 456 456 456", "Groups:"]);
    assert_lines(
        pid,
        "limits",
        &["Max open files 2048 2048 files", "Max file size 5000 5000 bytes"],
    );
    assert_eq!(proc_lines(pid, "environ"), [""; 0]);
    // The shell holds its script open as 10.
    assert_eq!(file_names(format!("/proc/{pid}/fd")), ["0", "1", "10", "2"]);
    assert_eq!(mount_points(pid), ["/"]);
    assert_eq!(file_names(format!("/proc/{pid}/root")), ["dev", "run", "sh", "sh.pid", "vm"]);
    assert_eq!(namespace(pid, "net"), namespace("self", "net"));
}

fn the_layout_and_arguments_are_firecrackers() {
    let folder = JailFolder::with_script(r#"echo "$0" "$@"; : </dev/kvm >run/made"#);
    let printed = succeeds(folder.jailer(&format!("{AS_USER} -- --api-sock a=b --help")));
    let words: Vec<_> = printed.split_whitespace().collect();
    let [
        "vm",
        "--start-time-us",
        start,
        "--start-time-cpu-us",
        _,
        "--parent-cpu-time-us",
        "0",
        "--api-sock",
        "a=b",
        "--help",
    ] = words[..]
    else {
        panic!("{printed}");
    };
    assert!(start.parse::<u64>().unwrap() > 0);

    for name in ["", "sh", "run", "run/made", "dev", "dev/net", "dev/kvm", "dev/net/tun"] {
        let file = fs::metadata(folder.jail(name)).unwrap();
        assert_eq!((file.uid(), file.gid()), (UID, GID), "{name}");
    }
    for device in ["dev/kvm", "dev/net/tun", "dev/urandom", "dev/userfaultfd"] {
        let Ok(hosts) = fs::metadata(Path::new("/").join(device)) else { continue };
        let ours = fs::metadata(folder.jail(device)).unwrap();
        assert!(ours.file_type().is_char_device());
        assert_eq!(ours.rdev(), hosts.rdev());
    }
    assert!(fs::read(folder.jail("sh")).unwrap() == fs::read(folder.path("sh")).unwrap());
    fails(folder.jailer(AS_USER), "sh.pid already exists");
}

fn uid_0_has_no_capabilities_either() {
    let folder = JailFolder::with_script(WAIT);
    let _vmm = WaitingVmm::start(folder.jailer("--uid 0 --gid 0 --resource-limit=no-file=64"));
    assert_no_capabilities(folder.pid());
    assert_lines(folder.pid(), "limits", &["Max open files 64 64 files"]);
}

fn landlock_forbids_other_programs_symlinks_and_signals() {
    if support::sent_to_the_emulated_host() {
        return;
    }
    let folder = JailFolder::with_script(
        "./other/true; echo $?; (ln -s a link); echo $?; (: >a; ln a b); echo $?
         kill -0 $PPID; echo $?; kill -0 $$; echo $?",
    );
    fs::create_dir(folder.jail("other")).unwrap();
    fs::copy(busybox(), folder.jail("other/true")).unwrap();
    assert_eq!(succeeds(folder.jailer("--uid 0 --gid 0")), "126\n1\n0\n1\n0\n");
}

fn a_daemon_in_a_new_pid_namespace_is_found_by_its_pid_file() {
    for (flags, pids, detached) in [
        ("--daemonize", 1, true),
        ("--new-pid-ns", 2, false),
        ("--daemonize --new-pid-ns", 2, true),
    ] {
        let folder = JailFolder::with_script("read line <fifo");
        succeeds(folder.shell("mkfifo base/sh/vm/root/fifo"));
        let mut jailer = folder.jailer(&format!("{AS_USER} {flags}"));
        assert!(jailer.stdout(Stdio::piped()).spawn().unwrap().wait().unwrap().success());

        let pid = folder.pid();
        let status = proc_lines(folder.pid(), "status");
        let stdout = fs::read_link(format!("/proc/{pid}/fd/1")).unwrap();
        assert_no_capabilities(pid);
        fs::write(folder.jail("fifo"), "\n").unwrap();
        let field = |name| status.iter().find_map(|line| line.strip_prefix(name)).unwrap();
        assert_eq!(field("NSpid: ").split(' ').count(), pids);
        assert_eq!(field("NSsid: ") == field("NSpid: "), detached);
        assert_eq!(stdout.ends_with("null"), detached);
    }
}

fn a_vmm_that_cannot_be_executed_is_reported_even_by_a_daemon() {
    for flags in ["", "--daemonize"] {
        let folder = JailFolder::new();
        fs::write(folder.path("sh"), "#!/lib/missing-loader\n").unwrap();
        fails(folder.jailer(&format!("{AS_USER} {flags}")), "must be a statically linked program");
    }
}

fn a_callers_links_and_mounts_are_kept_even_on_a_nodev_base() {
    let folder = JailFolder::new();
    let script = format!(
        "set -e; mount -t tmpfs -o nodev tmpfs base; mount --make-shared base
         root=base/sh/vm/root; mkdir -p $root; touch $root/early $root/late; mkfifo $root/go
         echo linked >base/kernel; ln base/kernel $root/; echo mounted >drive
         echo 'read x <go; : </dev/urandom; for f in kernel early late; do read x <$f; echo $x; done' >$root/vm
         mount --bind drive $root/early
         $JAIL {AS_USER} &
         exec 3>$root/go; mount --bind drive $root/late; echo >&3; wait $!; stat -c %u base/kernel"
    );
    fs::write(folder.path("script"), script).unwrap();
    assert_eq!(succeeds(folder.shell("unshare -m sh script")), "linked\nmounted\nmounted\n0\n");
}

fn links_planted_in_the_jails_path_harm_nothing() {
    let dirs = ["sh", "sh/vm", "sh/vm/root"].map(|dir| format!("base/{dir}"));
    let in_jail = |name| format!("base/sh/vm/root/{name}");
    let dirs = dirs.into_iter().chain(["run", "dev", "dev/net", "in"].map(in_jail));
    let files = ["sh", "sh.pid", "dev/kvm", "dev/net/tun", "dev/urandom", "in/file"].map(in_jail);
    let dir_plants = dirs.map(|path| (path, "ln -s $PWD/canary"));
    let file_plants = files.iter().flat_map(|path| {
        ["ln -s $PWD/canary/file", "ln -s $PWD/canary/new", "ln canary/file"]
            .map(|ln| (path.clone(), ln))
    });

    for (path, ln) in dir_plants.chain(file_plants) {
        for mode in [AS_USER, "--rootless --bind-exec-file"] {
            let folder = JailFolder::new();
            let plant =
                format!("mkdir -p canary $(dirname {path}); echo safe >canary/file; {ln} {path}");
            succeeds(folder.shell(&plant));
            let survey =
                || succeeds(folder.shell("stat -c '%n %a %u %g' canary canary/*; cat canary/*"));
            let before = survey();
            let output = folder.jailer(&format!("{mode} --bind jailer in/file")).output().unwrap();
            assert_eq!(survey(), before, "{ln} {path}, {mode}");

            // An old copy of the VMM is replaced, and a rootless jail has no dev/net.
            let harmless =
                if mode == AS_USER { path.ends_with("root/sh") } else { path.contains("net") };
            let refused = String::from_utf8_lossy(&output.stderr).contains(&format!("{path} "));
            assert_eq!(refused, !harmless, "{ln} {path}, {mode}: {output:?}");
        }
    }
}

fn the_operators_own_paths_may_be_links() {
    let holder = JailFolder::with_script(WAIT);
    let _holder = WaitingVmm::start(holder.jailer(&format!("{AS_USER} --new-netns")));
    assert_ne!(namespace(holder.pid(), "net"), namespace("self", "net"));

    let folder = JailFolder::with_script(WAIT);
    succeeds(folder.shell("mv base real; ln -s real base; mv sh vmm-1.0; ln -s vmm-1.0 sh"));
    symlink(format!("/proc/{}/ns/net", holder.pid()), folder.path("netns")).unwrap();
    let _vmm = WaitingVmm::start(folder.jailer(&format!("{AS_USER} --netns netns")));
    assert_eq!(namespace(folder.pid(), "net"), namespace(holder.pid(), "net"));
}

fn an_ordinary_user_gets_a_jail_with_bound_files() {
    let folder = JailFolder::with_script(&format!(
        "exec 2>&-; : <>/dev/urandom; read x <in/ro; echo $x >rw; echo no >in/ro; chmod 777 sh; {WAIT}"
    ));
    succeeds(folder.shell("echo data >ro; touch rw; chown -R 123:456 ."));
    let mut command =
        folder.jailer("--rootless --new-netns --bind-exec-file --ro-bind ro /in/ro --bind rw rw");
    command.uid(UID).gid(GID);
    let _vmm = WaitingVmm::start(command);

    let pid = folder.pid();
    assert_no_capabilities(pid);
    assert_eq!(proc_lines(pid, "uid_map"), ["123 123 1"]);
    assert_eq!(mount_points(pid), ["/", "/dev/kvm", "/dev/urandom", "/sh", "/in/ro", "/rw"]);
    assert_ne!(namespace(pid, "net"), namespace("self", "net"));
    assert_eq!(succeeds(folder.shell("cat ro rw; stat -c %a sh")), "data\ndata\n755\n");
    assert_eq!(fs::metadata(folder.jail("sh")).unwrap().len(), 0);
}

fn a_host_that_forbids_the_jail_is_told_the_fix() {
    let folder = JailFolder::new();
    chown(folder.path("base"), Some(UID), Some(GID)).unwrap();
    let mut unprivileged = folder.jailer(AS_USER);
    unprivileged.uid(UID).gid(GID);
    fails(unprivileged, "run as root, or pass --rootless");

    // The limit that is set here is only that of the new user namespace.
    let forbid = "echo 0 >/proc/sys/user/max_user_namespaces; $JAIL --rootless";
    fails(
        folder.shell(&format!("unshare -r sh -c '{forbid}'")),
        "sysctl user.max_user_namespaces=",
    );
}

fn a_plain_program_gets_only_what_it_is_given() {
    let folder = JailFolder::new();
    let binds = "--lib-bind sh /library --ro-bind sh /data";
    let descriptors = "3<sh 4<sh 5<sh 6<sh 7<sh";
    let _program = WaitingVmm::start(folder.jailer(&format!(
        "{AS_USER} --plain-program {binds} --keep-fd 6 --keep-fd 3 -- -c '{WAIT}' {descriptors}"
    )));
    let pid = folder.pid();
    assert_eq!(file_names(format!("/proc/{pid}/fd")), ["0", "1", "2", "3", "6"]);
    assert_eq!(file_names(folder.jail("")), ["data", "library", "run", "sh", "sh.pid"]);
    assert_eq!(proc_lines(pid, "cmdline"), [format!("/sh\0-c\0{WAIT}\0")]);

    let mounts = proc_lines(pid, "mounts");
    let options = |path: &str| {
        let mount = mounts.iter().find(|mount| mount.contains(&format!(" {path} "))).unwrap();
        (mount.contains(" ro,"), mount.contains("noexec"))
    };
    assert_eq!([options("/library"), options("/data")], [(true, false), (true, true)]);
}

fn the_vmm_dies_with_its_parent() {
    for mode in [AS_USER, "--uid 0 --gid 0", "--rootless"] {
        let folder = JailFolder::with_script(WAIT);
        let script = format!("$JAIL {mode} --die-with-parent $$; :");
        let mut parent = WaitingVmm::start(folder.shell(&script));
        // With its input open, only the signal can end the VMM.
        let _stdin = parent.0.stdin.take();
        parent.0.kill().unwrap();
        assert_eq!(parent.0.wait().unwrap().signal(), Some(9));
        assert!(support::exits_within(folder.pid(), Duration::from_secs(60)), "{mode}");
    }
    fails(
        JailFolder::new().shell("exec $JAIL --rootless --die-with-parent $$"),
        "is not the parent",
    );
}

fn a_detached_vmm_has_its_own_session_and_is_named_in_its_record() {
    let folder = JailFolder::with_script("read line || echo up");
    fs::write(folder.path("record"), "").unwrap();
    assert_eq!(succeeds(folder.jailer(&format!("{AS_USER} --detach 0<>record"))), "up\n");
    let stat = fs::read_to_string(folder.path("record")).unwrap();
    let fields = Vec::from_iter(stat.split(' '));
    let (pid, session) = (fields[0], fields[5]);
    assert_eq!([pid, session], [folder.pid().to_string().as_str(); 2], "{stat}");
}

fn the_vmm_can_read_its_own_page_map_and_nothing_else_of_proc() {
    for mode in [AS_USER, "--rootless"] {
        let folder = JailFolder::with_script("true </proc/self/pagemap && echo /proc/*/*");
        let listed = succeeds(folder.jailer(&format!("{mode} --bind-pagemap")));
        assert_eq!(listed, "/proc/self/pagemap\n", "{mode}");
    }
}

fn cgroup_v2_values_are_set_and_an_existing_parent_is_joined() {
    if support::sent_to_the_emulated_host() {
        return;
    }
    let cgroup_of = |flags: &str| {
        let folder = JailFolder::with_script(WAIT);
        let _vmm =
            WaitingVmm::start(folder.jailer(&format!("{AS_USER} --cgroup-version 2 {flags}")));
        proc_lines(folder.pid(), "cgroup").pop().unwrap()
    };
    let settings = "--cgroup memory.max=64M --cgroup cpu.weight=7 --cgroup cgroup.max.depth=0";
    assert_eq!(cgroup_of(&format!("--parent-cgroup jails/a {settings}")), "0::/jails/a/vm");
    let read = |file| fs::read_to_string(format!("/sys/fs/cgroup/jails/a/vm/{file}")).unwrap();
    assert_eq!(["memory.max", "cpu.weight"].map(read), ["67108864\n", "7\n"]);

    assert_eq!(cgroup_of("--parent-cgroup jails/a/vm"), "0::/jails/a/vm");
    assert_eq!(
        cgroup_of("--parent-cgroup none"),
        proc_lines(std::process::id(), "cgroup").pop().unwrap()
    );
    let folder = JailFolder::new();
    let refused =
        |setting| folder.jailer(&format!("{AS_USER} --cgroup-version 2 --cgroup {setting}"));
    fails(refused("nothing.max=1"), "has no nothing controller");
    fails(refused("memory.max=much"), "cannot write \"much\" to /sys/fs/cgroup/sh/vm/memory.max");
}

fn cgroup_v1_values_are_set_in_each_hierarchy() {
    if support::sent_to_the_emulated_host() {
        return;
    }
    let folder = JailFolder::with_script(WAIT);
    // Version 2 has neither of these controllers, so the host's other tests cannot be using them.
    let script = format!(
        "set -e; mkdir 'net cls' freezer
         mount -t cgroup -o net_cls none 'net cls'; mount -t cgroup -o freezer none freezer
         exec $JAIL {AS_USER} --cgroup freezer.state=THAWED \
             --cgroup net_cls.classid=9 --cgroup net_cls.classid=5"
    );
    fs::write(folder.path("script"), script).unwrap();
    let _vmm = WaitingVmm::start(folder.shell("exec unshare -m sh script"));
    let cgroups = proc_lines(folder.pid(), "cgroup").join(" ");
    assert!(cgroups.contains(":net_cls:/sh/vm "), "{cgroups}");
    assert!(cgroups.contains(":freezer:/sh/vm "), "{cgroups}");
    let read = "mount -t cgroup -o net_cls none /mnt; cat /mnt/sh/vm/net_cls.classid";
    assert_eq!(succeeds(folder.shell(&format!("unshare -m sh -c '{read}'"))), "5\n");
    fails(
        JailFolder::new().jailer(&format!("{AS_USER} --cgroup memory.x=1")),
        "check --cgroup-version",
    );
}

fn bad_arguments_are_refused_before_anything_is_made() {
    let folder = JailFolder::new();
    let with_id =
        |id| format!("./jailer --exec-file sh --chroot-base-dir base {AS_USER} --id {id}");
    let long = "a".repeat(65);
    for id in ["''", "..", "/abs", "a/b", "a_b", &long] {
        fails(folder.shell(&with_id(id)), "letters, digits and hyphens");
    }
    for (flags, message) in [
        ("--uid 1", "--gid is required"),
        ("--uid 4294967295 --gid 1", "stay root"),
        ("--uid -1", "not a number"),
        ("--uid", "--uid: needs a value"),
        ("--id again", "given twice"),
        ("--api-sock x", "unknown option"),
        ("--daemonize=no", "takes no value"),
        ("--cgroup-version 3", "1 or 2"),
        ("--cgroup cpuset.cpus", "FILE=VALUE"),
        ("--cgroup ../cpu.shares=1", "CONTROLLER.FILE"),
        ("--cgroup cpu.x/../../y=1", "not a plain name"),
        ("--parent-cgroup /abs", "relative path"),
        ("--parent-cgroup a/../..", "relative path"),
        ("--resource-limit core=0", "fsize=N or no-file=N"),
        ("--keep-fd 2", "above 2"),
        ("--rootless --keep-fd 99", "--keep-fd 99 is not open"),
        ("--bind sh ../out", "not a plain name"),
        ("--rootless --netns x --new-netns", "either"),
        ("--rootless --daemonize --die-with-parent 1", "cannot go with"),
        ("--rootless --new-pid-ns --bind-pagemap", "cannot go with"),
        ("--rootless --daemonize --detach", "cannot go with"),
        ("--uid 1 --gid 1 --netns sh", "cannot join the network namespace"),
    ] {
        fails(folder.jailer(flags), message);
    }
    fails(folder.shell("./jailer --rootless --id a --exec-file base"), "not a regular file");
    fails(
        folder.shell("./jailer --rootless --id a --exec-file sh --chroot-base-dir no"),
        "must exist",
    );
    assert_eq!(file_names(folder.path("base")), [""; 0]);
}

fn under_firecrackers_name_it_gives_firecrackers_version() {
    let folder = JailFolder::new();
    let ours = format!("bellglass-jailer {}\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(succeeds(folder.shell("./jailer --version")), format!("Jailer v1.13.0\n{ours}"));
    assert_eq!(succeeds(folder.shell("mv jailer other; ./other --version")), ours);
}
