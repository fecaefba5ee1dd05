//! A full disk, or no descriptor to spare, at each place that writes.
//!
//! Each shortage leaves a little room, so that it is met at another point of the work each time.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use rustix::fs::statvfs;
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_remount};
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit};
use serde_json::{Value, json};

use crate::client::{Refusal, Sandbox};
use crate::stress::baseline::{entries, settle};
use crate::stress::catalog::SHORTAGES;
use crate::stress::ledger::Mark;
use crate::stress::mock::{archive, noise, sha256};
use crate::stress::requests::{Job, finish, numbers, unless_refused};
use crate::stress::shared::lock;
use crate::stress::site::Site;
use crate::stress::tenant::{Files, clear_sandboxes, clear_snapshots};

// Each place is tried three times with a full disk, and once without descriptors.
const _: () = assert!(SHORTAGES == 4 * PLACES.len() as u64);

/// A guest with no room for its records is frozen, and its work waits. The shortage ends after this long.
const LONGEST_SHORTAGE: Duration = Duration::from_secs(15);

/// How often a daemon that is stopping may try to pause a sandbox.
const DRAIN_ATTEMPTS: usize = 5;

/// The work to be done in a shortage, given a sandbox that is running.
type Work = fn(&Site, &Sandbox, &mut Rng) -> Result<()>;

const PLACES: [(&str, Work); 16] = [
    ("a create", |site, _, _| site.create().map(drop)),
    ("a template's snapshot", |site, _, rng| {
        // This bypasses the daemon, which would keep a pool for each shape.
        site.run(&[&format!("--memory={}", rng.u32(48..128))], "true", b"").map(drop)
    }),
    ("the audit log", |site, sandbox, rng| {
        let (script, stdout) = numbers(rng.u32(..1000), 20_000);
        site.check(sandbox, &Job::printing(script, stdout))
    }),
    ("a guest's disk", flush),
    ("a pause", |site, sandbox, _| {
        site.pause(sandbox)?;
        site.connect(&sandbox.id).map(drop)
    }),
    (RESUME, |site, sandbox, _| site.connect(&sandbox.id).map(drop)),
    ("a fork", |site, sandbox, _| site.fork(sandbox).map(drop)),
    ("a snapshot", |site, sandbox, _| site.save(sandbox).map(drop)),
    ("the database", keep_secrets),
    ("a build's upload", upload),
    ("a pull", |site, _, rng| {
        let image = format!("--from={}/{}", site.mock.address, rng.u32(..));
        operate(site, &["template", "build", "pulled", "--memory=64", &image])
    }),
    ("a build", |site, _, _| {
        fs::create_dir_all(site.place.beside("context"))?;
        fs::write(site.place.beside("context/Dockerfile"), "FROM minimal\nRUN seq 50000 >/built")?;
        operate(site, &["template", "build", "built", "--memory=64", "-f", "context/Dockerfile"])
    }),
    ("`run --audit`", |site, _, _| {
        site.run(&[&format!("--audit=home/{}", site.name())], "seq 5000", b"").map(drop)
    }),
    ("`run --output`", export),
    ("`audit export`", |site, sandbox, _| {
        let page = format!("home/{}", site.name());
        operate(site, &["audit", "export", &sandbox.id, "--html", "-o", &page])
    }),
    (DRAIN, |site, sandbox, _| {
        let pause = Mark::Change { sandbox: sandbox.id.clone(), kind: "sandbox.paused".into() };
        (0..DRAIN_ATTEMPTS).for_each(|_| site.ledger.allow(pause.clone()));
        let status = lock(&site.daemon).end(Signal::TERM)?;
        ensure!(status.code().is_some(), "the daemon crashed ({status})");
        match site.home().join("serve/paused").join(&sandbox.id).exists() {
            true => Ok(()),
            false => Err(Refusal::without_status("the sandbox was left running")),
        }
    }),
];
const RESUME: &str = "a resume";
const DRAIN: &str = "the daemon's stop";

pub fn run(site: &Site) -> Result<()> {
    let mut rng = site.pace.rng();
    let mut earlier = Files::default();
    let first = site.create()?;
    earlier.add(site, &first, &mut rng)?;
    let snapshot = site.save(&first)?;
    site.kill(&first.id)?;

    let mut refusals = BTreeMap::new();
    while let Some(turn) = site.pace.turn() {
        let turn = usize::try_from(turn)?;
        let round = turn / PLACES.len();
        let place = PLACES[turn % PLACES.len()];
        let shortage = match round % 4 {
            0 => Shortage::Disk { pages: 0 },
            1 => Shortage::Disk { pages: rng.u64(1..48) },
            2 => Shortage::Disk { pages: rng.u64(48..2000) },
            _ => Shortage::Descriptors { spare: rng.u64(1..8) },
        };
        let was_hit = try_in(site, shortage, place, &mut rng)
            .and_then(|was_hit| {
                clear_sandboxes(site, &[], |_| false)?;
                clear_snapshots(site, &[&snapshot]).map(|()| was_hit)
            })
            .with_context(|| format!("{}, short of {shortage:?}", place.0))?;
        *refusals.entry(place.0).or_insert(0) += u32::from(was_hit);
    }
    earlier.check_in_snapshot(site, &snapshot)?;
    let unhurt =
        Vec::from_iter(refusals.iter().filter(|refusal| *refusal.1 == 0).map(|refusal| *refusal.0));
    ensure!(unhurt.is_empty(), "a full disk made no difference to {}", unhurt.join(", "));
    site.report(format!(
        "{} were felt, at all {} places",
        refusals.values().sum::<u32>(),
        refusals.len()
    ));
    Ok(())
}

/// Tries the work during a shortage, and returns whether the shortage affected it. Afterwards the
/// sandbox is whole, and the work can be done.
fn try_in(
    site: &Site,
    shortage: Shortage,
    (name, work): (&str, Work),
    rng: &mut Rng,
) -> Result<bool> {
    let sandbox = site.create()?;
    let mut files = Files::default();
    files.add(site, &sandbox, rng)?;
    if name == RESUME {
        site.pause(&sandbox)?;
    }
    lock(&site.daemon).descriptors_at_rest()?;

    let (was_refused, has_stalled) = shortage.during(site, || work(site, &sandbox, rng))?;
    if name == DRAIN {
        *lock(&site.daemon) = site.place.start_daemon()?;
    }
    // A frozen guest runs on a moment after there is room again.
    settle(|| site.connect(&sandbox.id).and_then(|connected| files.check(site, &connected)))
        .context("the sandbox is lost")?;
    let was_hit = was_refused || has_stalled;
    if was_hit && name != DRAIN {
        // A guest's file system may have turned read-only.
        site.kill(&sandbox.id)?;
        work(site, &site.create()?, rng).context("once there was enough again")?;
    }
    Ok(was_hit)
}

#[derive(Clone, Copy, Debug)]
enum Shortage {
    Disk {
        pages: u64,
    },
    /// Only the daemon is short of these.
    Descriptors {
        spare: u64,
    },
}

impl Shortage {
    /// Does `work` in this shortage. Says whether it was refused, and whether it outlasted the shortage.
    fn during(self, site: &Site, work: impl FnOnce() -> Result<()>) -> Result<(bool, bool)> {
        let daemon = lock(&site.daemon).pid();
        self.begin(site, daemon)?;
        let (working, work_ended) = mpsc::channel::<()>();
        thread::scope(|scope| {
            let relief = scope.spawn(move || {
                let waited = work_ended.recv_timeout(LONGEST_SHORTAGE);
                self.end(site, daemon).map(|()| waited == Err(RecvTimeoutError::Timeout))
            });
            let outcome = unless_refused(work());
            drop(working);
            let has_stalled = relief.join().map_err(|_| anyhow!("the shortage did not end"))??;
            Ok((outcome?.is_none(), has_stalled))
        })
    }

    fn begin(self, site: &Site, daemon: Pid) -> Result<()> {
        match self {
            Self::Disk { pages } => settle(|| {
                let disk = statvfs(site.home())?;
                resize(site, &((disk.f_blocks - disk.f_bfree + pages) * disk.f_frsize).to_string())
            }),
            Self::Descriptors { spare } => {
                let open = entries(format!("/proc/{}/fd", daemon.as_raw_pid()).as_ref());
                // The limit is on their numbers, of which the lowest free one is taken.
                let mut free = (0_u64..).filter(|number| !open.contains(&number.to_string()));
                limit_descriptors(daemon, free.nth(usize::try_from(spare)?))
            }
        }
    }

    fn end(self, site: &Site, daemon: Pid) -> Result<()> {
        match self {
            Self::Disk { .. } => resize(site, "50%"),
            Self::Descriptors { .. } => {
                limit_descriptors(daemon, getrlimit(Resource::Nofile).maximum)
            }
        }
    }
}

fn resize(site: &Site, size: &str) -> Result<()> {
    Ok(mount_remount(site.home(), MountFlags::empty(), format!("size={size}"))?)
}

/// Limits the daemon's descriptors, and does nothing if the daemon has been stopped.
fn limit_descriptors(daemon: Pid, current: Option<u64>) -> Result<()> {
    let limit = Rlimit { current, maximum: getrlimit(Resource::Nofile).maximum };
    match prlimit(Some(daemon), Resource::Nofile, limit) {
        Ok(_) | Err(Errno::SRCH) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// A flush that the guest is told has succeeded must be on the disk.
fn flush(site: &Site, sandbox: &Sandbox, rng: &mut Rng) -> Result<()> {
    let path = format!("/dev/shm/{}", site.name());
    let contents = noise(rng.u64(..), 1 << 20);
    site.write(sandbox, &path, &contents)?;
    let ran = site.shell(sandbox, &format!("dd if={path} of=/flushed bs=64k conv=fsync"))?;
    if ran.status != 0 {
        return Err(Refusal::without_status(ran.stderr.escape_ascii()));
    }
    let script = "echo 1 >/proc/sys/vm/drop_caches; sha256sum </flushed";
    site.check(sandbox, &Job::printing(script, format!("{}  -\n", sha256(&contents))))
}

/// Stores enough secrets to outgrow the room that the database's files already have.
fn keep_secrets(site: &Site, _: &Sandbox, _: &mut Rng) -> Result<()> {
    let name = site.name();
    let value = "v".repeat(4000);
    site.call("POST /secrets", &json!({ "name": name, "value": value }))?;
    for _ in 0..50 {
        site.call(&format!("POST /secrets/{name}"), &json!({ "value": value }))?;
    }
    site.call(&format!("DELETE /secrets/{name}"), &Value::Null).map(drop)
}

fn upload(site: &Site, _: &Sandbox, rng: &mut Rng) -> Result<()> {
    let template = site.call("POST /v3/templates", &json!({ "name": "uploaded" }))?;
    let template = template["templateID"].as_str().context("the template has no id")?;
    let files = archive(rng.u64(..))?;
    let offer =
        site.call(&format!("GET /templates/{template}/files/{}", sha256(&files)), &Value::Null)?;
    let url = offer["url"].as_str().context("the upload has no URL")?;
    site.client().ask(&url.replace("http://localhost", "PUT "), "", &files)?;
    site.forget(template)
}

/// An output arrives whole or not at all.
fn export(site: &Site, _: &Sandbox, _: &mut Rng) -> Result<()> {
    let (path, (script, contents)) = (site.home().join(site.name()), numbers(0, 50_000));
    let outcome =
        site.run(&[&format!("--output=/out:{}", path.display())], &format!("{script} >/out"), b"");
    let found = fs::read(&path).ok();
    ensure!(found == outcome.is_ok().then_some(contents), "the output is not as `run` says");
    outcome.map(drop)
}

/// Runs a command of the operator's, which must succeed or say why not.
fn operate(site: &Site, words: &[&str]) -> Result<()> {
    match finish(&mut site.place.bellglass(words), b"")? {
        ran if ran.status == 0 => Ok(()),
        ran => Err(Refusal::without_status(ran.stderr.escape_ascii())),
    }
}
