//! Tests of the sandboxes that come from snapshots: a template's clones, resumed sandboxes, and
//! forks.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use bellglass_agent_client::Progress;
use bellglass_protocol::{Exec, Exit, Stream};
use bellglass_sandbox::{Sandbox, SandboxConfig};
use bellglass_setup::installation::{AGENT, PROGRAMS};
use bellglass_setup::{Artifact, Installation};
use bellglass_storage::working_set::WorkingSet;
use rustix::process::Signal;

use crate::sandboxes::{COUNT, COUNTER, IDENTITY};
use crate::support::cli::{
    Outcome, Running, assert_ends, assert_no_run_folder, bellglass, copy_of_cache, home,
};
use crate::support::{self, assert_contains, error_text, eventually, installation};

tests![
    a_run_that_is_killed_while_saving_leaves_no_snapshot => 300,
    run_restores_unless_it_is_told_to_boot => 300,
    a_resumed_sandbox_carries_on => 300,
    a_forks_children_start_alike_and_diverge => 300,
];
tests![long:
    fifty_clones_are_distinct_and_leave_the_snapshot_alone => 600,
    a_late_clone_has_the_right_time_and_no_jump_in_uptime => 300,
    a_snapshot_is_remade_when_an_input_changes => 300,
    a_damaged_snapshot_is_remade => 300,
];

/// A script that empties the guest's page cache, so that later reads come from its disk.
const DROP_CACHES: &str = "sync; echo 3 >/proc/sys/vm/drop_caches";

async fn start_from(installation: &Installation) -> Sandbox {
    Sandbox::start(installation, &SandboxConfig::default()).await.unwrap()
}

async fn start() -> Sandbox {
    start_from(&installation()).await
}

/// Runs a script that must succeed at every step, and returns its standard output.
async fn shell(sandbox: &Sandbox, script: &str) -> String {
    let execution = sandbox.exec(Exec::new(["sh", "-ec", script])).await.unwrap();
    let output = execution.output(b"").await.unwrap();
    assert_eq!(output.exit, Exit::Code(0), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn snapshots() -> Vec<PathBuf> {
    fs::read_dir(home().join("snapshots")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Returns the folder of the home's only template snapshot.
#[track_caller]
fn the_snapshot() -> PathBuf {
    let [only] = snapshots().try_into().unwrap();
    only
}

/// Returns the state file of that snapshot. It differs between any two snapshots, so it shows
/// whether the snapshot was made again.
fn snapshot_state() -> Vec<u8> {
    fs::read(the_snapshot().join("state")).unwrap()
}

/// Makes a read-only file writable, and opens it so that the test can damage it.
fn open_for_writing(path: &Path) -> File {
    fs::set_permissions(path, Permissions::from_mode(0o644)).unwrap();
    File::options().write(true).open(path).unwrap()
}

async fn assert_right_time(sandbox: &Sandbox) {
    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs();
    let before = now();
    let found = shell(sandbox, "date +%s").await.trim().parse().unwrap();
    // The guest's clock is behind by as long as the request to set it was on its way.
    assert!((before - 5..=now() + 1).contains(&found), "{found} at {before}");
}

async fn fifty_clones_are_distinct_and_leave_the_snapshot_alone() {
    // Both find no snapshot, and make one.
    let (first, second) = tokio::join!(start(), start());
    tokio::join!(first.stop(), second.stop());
    let contents = || {
        let [state, memory] =
            ["state", "memory"].map(|name| fs::read(the_snapshot().join(name)).unwrap());
        let disk = fs::metadata(the_snapshot().join("disk")).unwrap();
        (state, memory, disk.blocks(), disk.modified().unwrap())
    };
    let before = contents();

    let survey = async || {
        let clone = start().await;
        let script = format!(
            "od -An -tx8 -N16 /dev/urandom; {IDENTITY}; \
             for file in /mark /run/mark; do test ! -e $file; echo >$file; done; sync"
        );
        let found = shell(&clone, &script).await;
        clone.stop().await;
        found
    };
    let mut seen = HashSet::new();
    for _ in 0..25 {
        let (first, second) = tokio::join!(survey(), survey());
        seen.extend(first.lines().chain(second.lines()).map(str::to_owned));
    }
    assert_eq!(seen.len(), 3 * 50, "{seen:#?}");
    assert!(contents() == before);
    assert_no_run_folder(&home());
}

async fn a_late_clone_has_the_right_time_and_no_jump_in_uptime() {
    const GAP: Duration = Duration::from_secs(20);
    let uptime = async |sandbox| {
        let seconds = shell(sandbox, "cut -d ' ' -f 1 /proc/uptime").await;
        Duration::from_secs_f64(seconds.trim().parse().unwrap())
    };
    let began = Instant::now();
    let early = start().await;
    let making = began.elapsed();
    // Time is the subject here: the snapshot must be old when the second clone starts.
    tokio::time::sleep(GAP).await;

    let began = Instant::now();
    let late = start().await;
    let found = uptime(&late).await;
    let since = began.elapsed();
    assert!(found > late.ready().init_at, "{found:?} {making:?}");
    assert!(found < making + since, "{found:?} {making:?}");
    assert!(uptime(&early).await > GAP);
    assert_right_time(&late).await;
    // Timers still fire, and the kernel has seen nothing odd since it booted.
    let log = shell(&late, "sleep 0.2; dmesg | sed -n '/Run .init/,$p'").await;
    assert!(log.contains("Run /init"), "{log}");
    assert!(!log.contains("lockup"), "{log}");
    assert!(!log.contains("unstable"), "{log}");
}

async fn a_snapshot_is_remade_when_an_input_changes() {
    let programs = support::scratch();
    for name in PROGRAMS {
        fs::copy(support::program(name), programs.join(name)).unwrap();
    }
    let ours = Installation { programs, cache: copy_of_cache(), ..installation() };
    let oldest = start_from(&ours).await;
    let mut states = HashSet::from([snapshot_state()]);
    start_from(&ours).await.stop().await;
    assert!(states.contains(&snapshot_state()));

    let [kernel, image] =
        [Artifact::Kernel, Artifact::MinimalTemplate].map(|artifact| ours.cache.path(artifact));
    for input in [kernel, image, ours.programs.join(AGENT)] {
        File::open(&input).unwrap().set_modified(SystemTime::now()).unwrap();
        start_from(&ours).await.stop().await;
        assert!(states.insert(snapshot_state()), "{input:?}");
    }
    // The oldest sandbox still works, although its snapshot has been deleted.
    assert_eq!(shell(&oldest, &format!("{DROP_CACHES}; echo alive")).await, "alive\n");

    let other_shape = SandboxConfig { cpus: 2, ..SandboxConfig::default() };
    assert_eq!(shell(&Sandbox::start(&ours, &other_shape).await.unwrap(), "nproc").await, "2\n");
    assert_eq!(snapshots().len(), 2);
}

async fn a_damaged_snapshot_is_remade() {
    start().await.stop().await;
    // The state's damage leaves no trace but in its bytes, so it takes the VMM to find it.
    for (name, keeps_mtime) in [("memory", false), ("state", true)] {
        let file = open_for_writing(&the_snapshot().join(name));
        let made = file.metadata().unwrap().modified().unwrap();
        file.write_all_at(&[0xff; 64], 1024).unwrap();
        if keeps_mtime {
            file.set_modified(made).unwrap();
        }
        let damaged = snapshot_state();
        assert_eq!(shell(&start().await, "echo hi").await, "hi\n");
        assert!(snapshot_state() != damaged, "{name}");
    }
}

fn a_run_that_is_killed_while_saving_leaves_no_snapshot() {
    let running = Running::start(&mut bellglass(&["run", "true"]));
    // Several steps remain between this file's appearance and the finished snapshot.
    eventually("the copy of the guest's memory", || {
        let mut runs = fs::read_dir(home().join("run")).ok()?.flatten();
        runs.any(|run| run.path().join("memory").exists()).then_some(())
    });
    running.signal(Signal::KILL);
    assert_eq!(running.end().status, None);
    assert!(snapshots().is_empty());

    assert_eq!(Outcome::of(&mut bellglass(&["run", "echo", "hi"])).success(), "hi\n");
    let working_set = fs::read(the_snapshot().join("working-set")).unwrap();
    let working_set: WorkingSet = serde_json::from_slice(&working_set).unwrap();
    assert!(working_set.written.len() > 10 && working_set.read.len() > 10, "{working_set:?}");
    assert_no_run_folder(&home());
}

fn run_restores_unless_it_is_told_to_boot() {
    let run = |options: &[&str]| {
        // The name must also be in its file, and resolve.
        let script =
            format!("{IDENTITY}; test $(cat /etc/hostname) = $(hostname); hostname -i >&2");
        Outcome::of(bellglass(&["run"]).args(options).args(["sh", "-ec", &script])).success()
    };
    let cold = run(&["--cold"]);
    assert!(snapshots().is_empty());
    let first = run(&[]);
    let made = snapshot_state();
    let all = [cold, first, run(&[]), run(&["--no-jail"])].concat();
    assert!(snapshot_state() == made);
    assert_eq!(all.lines().collect::<HashSet<_>>().len(), 8, "{all}");
}

async fn a_resumed_sandbox_carries_on() {
    let folder = support::scratch().join("paused");
    let cache = copy_of_cache();
    let ours = Installation { cache, ..installation() };
    let sandbox = start_from(&ours).await;
    shell(&sandbox, &format!("echo synced >/a; sync; echo cached >/b; {COUNTER}")).await;
    let identity = shell(&sandbox, IDENTITY).await;
    let vmm = sandbox.vmm_pid().unwrap();

    let refused = sandbox.pause(&home()).await.unwrap_err();
    assert!(refused.to_string().contains("exists already"), "{refused}");
    // This name is found to be too long only once the guest has been paused and copied.
    let failed = refused.sandbox.pause(&folder.with_file_name("x".repeat(300))).await.unwrap_err();
    assert!(failed.to_string().contains("too long"), "{failed}");
    assert_eq!(shell(&failed.sandbox, COUNT).await, "1\n");

    failed.sandbox.pause(&folder).await.unwrap();
    assert_ends(vmm);
    assert_no_run_folder(&home());
    assert_eq!(fs::read_dir(folder.parent().unwrap()).unwrap().count(), 1);
    assert_eq!(fs::metadata(&folder).unwrap().mode() & 0o777, 0o700);
    fs::remove_dir_all(ours.cache.root()).unwrap();
    fs::remove_dir_all(the_snapshot()).unwrap();
    // Time is the subject here: a clock that stood still must be further off than
    // `assert_right_time` allows.
    tokio::time::sleep(Duration::from_secs(7)).await;

    let resumed = Sandbox::resume(&ours, &folder, true).await.unwrap();
    assert_right_time(&resumed).await;
    assert_eq!(shell(&resumed, IDENTITY).await, identity);
    let found = shell(&resumed, &format!("{COUNT}; {DROP_CACHES}; cat /a /b")).await;
    assert_eq!(found, "2\nsynced\ncached\n");
    resumed.stop().await;

    check!(a_damaged_folder_is_refused_with_its_cause(&ours, &folder).await);
}

async fn a_damaged_folder_is_refused_with_its_cause(installation: &Installation, folder: &Path) {
    let refusal = async || error_text(Sandbox::resume(installation, folder, true).await);
    open_for_writing(&folder.join("memory")).set_len(4096).unwrap();
    assert_contains(&refusal().await, "memory");
    fs::write(folder.join("sandbox.json"), r#"{"format": 99}"#).unwrap();
    assert_contains(&refusal().await, "has format 99");
    assert_no_run_folder(&home());
}

async fn a_forks_children_start_alike_and_diverge() {
    let parent = start().await;
    shell(&parent, &format!("echo synced >/a; sync; echo cached >/b; {COUNTER}")).await;
    assert_eq!(shell(&parent, COUNT).await, "1\n");
    let mut stream = parent.exec(Exec::new(["cat"])).await.unwrap();
    stream.stdin.write(b"before").await;
    let echoed = stream.events.next().await.unwrap();
    assert_eq!(echoed, Progress::Output(Stream::Stdout, b"before".into()));

    let mut family = parent.fork(2).await.unwrap();
    family.extend(family[0].fork(1).await.unwrap());
    let rest = stream.output(b"after").await.unwrap();
    assert_eq!((&rest.stdout[..], rest.exit), (&b"after"[..], Exit::Code(0)));

    family.push(parent);
    let mut seen = HashSet::new();
    for (number, member) in family.iter().enumerate() {
        let script = format!("{COUNT}; {DROP_CACHES}; cat /a /b; echo {number} >/a; sync");
        assert_eq!(shell(member, &script).await, "2\nsynced\ncached\n");
        let own = shell(member, &format!("od -An -tx8 -N16 /dev/urandom; {IDENTITY}")).await;
        seen.extend(own.lines().map(str::to_owned));
    }
    assert_eq!(seen.len(), 3 * 4, "{seen:#?}");
    for (number, member) in family.into_iter().enumerate() {
        assert_eq!(shell(&member, &format!("{DROP_CACHES}; cat /a")).await, format!("{number}\n"));
        member.stop().await;
    }
    assert_no_run_folder(&home());
}
