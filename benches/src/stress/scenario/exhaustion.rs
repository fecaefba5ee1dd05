//! A full disk, or no descriptor to spare, at each place that writes.
//!
//! Each shortage leaves a little room, so that it is met at another point of the work each time.

use std::collections::BTreeMap;
use std::fs;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use rustix::fs::statvfs;
use rustix::mount::{MountFlags, mount_remount};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, prlimit};
use serde_json::{Value, json};

use crate::client::{Refusal, Sandbox};
use crate::stress::baseline::{entries, settle};
use crate::stress::ledger::Mark;
use crate::stress::mock::{archive, noise, sha256};
use crate::stress::requests::{Job, finish, numbers, unless_refused};
use crate::stress::site::{Site, lock};
use crate::stress::tenant::{Files, await_end, clear_sandboxes, clear_snapshots};

/// Three times at each place with a full disk, and once without descriptors.
pub const COUNT: u64 = 4 * PLACES.len() as u64;

/// What is to be done in a shortage, given a sandbox that is running.
type Work = fn(&Site, &Sandbox, &mut Rng) -> Result<()>;

const PLACES: [(&str, Work); 16] = [
    ("a create", |site, _, _| site.create().map(drop)),
    ("a template's snapshot", |site, _, rng| {
        // Not through the daemon, which would keep a pool for each shape.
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
        site.ledger
            .allow(Mark::Change { sandbox: sandbox.id.clone(), kind: "sandbox.paused".into() });
        let status = lock(&site.daemon).end(Signal::TERM)?;
        ensure!(status.code().is_some(), "the daemon crashed ({status})");
        Ok(())
    }),
];
const RESUME: &str = "a resume";
const DRAIN: &str = "the daemon's stop";

pub fn run(site: &Site) -> Result<()> {
    let (mut rng, mut earlier) = (site.pace.rng(), Files::default());
    let first = site.create()?;
    earlier.add(site, &first, &mut rng)?;
    let snapshot = site.save(&first)?;
    site.kill(&first.id)?;

    let mut refusals = BTreeMap::new();
    while let Some(turn) = site.pace.turn() {
        let turn = usize::try_from(turn)?;
        let (round, place) = (turn / PLACES.len(), PLACES[turn % PLACES.len()]);
        let shortage = match round % 4 {
            0 => Shortage::Disk { pages: 0 },
            1 => Shortage::Disk { pages: rng.u64(1..48) },
            2 => Shortage::Disk { pages: rng.u64(48..2000) },
            _ => Shortage::Descriptors { spare: rng.u64(1..8) },
        };
        let was_hit = try_in(site, shortage, place, &mut rng)
            .and_then(|was_hit| {
                clear_sandboxes(site, &[], |_| true)?;
                clear_snapshots(site, &[&snapshot]).map(|()| was_hit)
            })
            .with_context(|| format!("{}, short of {shortage:?}", place.0))?;
        *refusals.entry(place.0).or_insert(0) += u32::from(was_hit);
    }
    earlier.check_in_snapshot(site, &snapshot)?;
    let unhurt = Vec::from_iter(refusals.iter().filter(|it| *it.1 == 0).map(|it| *it.0));
    ensure!(unhurt.is_empty(), "a full disk made no difference to {}", unhurt.join(", "));
    site.report(format!(
        "{} were felt, at all {} places",
        refusals.values().sum::<u32>(),
        refusals.len()
    ));
    Ok(())
}

/// Whether the shortage was felt. Afterwards the sandbox is whole or gone, and the work can be done.
fn try_in(
    site: &Site,
    shortage: Shortage,
    (name, work): (&str, Work),
    rng: &mut Rng,
) -> Result<bool> {
    let (mut sandbox, mut files) = (site.create()?, Files::default());
    files.add(site, &sandbox, rng)?;
    if name == RESUME {
        site.pause(&sandbox)?;
    }
    lock(&site.daemon).descriptors_at_rest()?;

    shortage.begin(site)?;
    let outcome = unless_refused(work(site, &sandbox, rng));
    shortage.end(site, name == DRAIN)?;
    let mut was_hit = outcome?.is_none();

    match site.connect(&sandbox.id).and_then(|it| files.check(site, &it)) {
        Err(error) if error.is::<Refusal>() => {
            ensure!(name != RESUME || !was_hit, "a paused sandbox is lost: {error:#}");
            await_end(site, &sandbox.id)?;
            (sandbox, was_hit) = (site.create()?, true);
        }
        outcome => outcome?,
    }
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
    fn begin(self, site: &Site) -> Result<()> {
        match self {
            Self::Disk { pages } => settle(|| {
                let disk = statvfs(site.home())?;
                resize(site, &((disk.f_blocks - disk.f_bfree + pages) * disk.f_frsize).to_string())
            }),
            Self::Descriptors { spare } => {
                let folder = format!("/proc/{}/fd", lock(&site.daemon).pid().as_raw_pid());
                let open = entries(folder.as_ref());
                // The limit is on their numbers, of which the lowest free one is taken.
                let mut free = (0_u64..).filter(|number| !open.contains(&number.to_string()));
                limit_descriptors(site, free.nth(usize::try_from(spare)?))
            }
        }
    }

    fn end(self, site: &Site, has_daemon_ended: bool) -> Result<()> {
        match self {
            Self::Disk { .. } => resize(site, "50%")?,
            Self::Descriptors { .. } if has_daemon_ended => {}
            Self::Descriptors { .. } => {
                limit_descriptors(site, getrlimit(Resource::Nofile).maximum)?
            }
        }
        if has_daemon_ended {
            *lock(&site.daemon) = site.place.start_daemon()?;
        }
        Ok(())
    }
}

fn resize(site: &Site, size: &str) -> Result<()> {
    Ok(mount_remount(site.home(), MountFlags::empty(), format!("size={size}"))?)
}

fn limit_descriptors(site: &Site, current: Option<u64>) -> Result<()> {
    let limit = Rlimit { current, maximum: getrlimit(Resource::Nofile).maximum };
    Ok(prlimit(Some(lock(&site.daemon).pid()), Resource::Nofile, limit).map(drop)?)
}

/// A flush that the guest is told has succeeded must be on the disk.
fn flush(site: &Site, sandbox: &Sandbox, rng: &mut Rng) -> Result<()> {
    let (path, contents) = (format!("/dev/shm/{}", site.name()), noise(rng.u64(..), 1 << 20));
    site.write(sandbox, &path, &contents)?;
    let ran = site.shell(sandbox, &format!("dd if={path} of=/flushed bs=64k conv=fsync"))?;
    if ran.status != 0 {
        return Err(Refusal::without_status(ran.stderr.escape_ascii()));
    }
    let script = "echo 1 >/proc/sys/vm/drop_caches; sha256sum </flushed";
    site.check(sandbox, &Job::printing(script, format!("{}  -\n", sha256(&contents))))
}

/// Enough of them to outgrow the room that the database's files already have.
fn keep_secrets(site: &Site, _: &Sandbox, _: &mut Rng) -> Result<()> {
    let (name, value) = (site.name(), "v".repeat(4000));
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

/// A command of the operator's, which succeeds or says why not.
fn operate(site: &Site, words: &[&str]) -> Result<()> {
    match finish(&mut site.place.bellglass(words), b"")? {
        ran if ran.status == 0 => Ok(()),
        ran => Err(Refusal::without_status(ran.stderr.escape_ascii())),
    }
}
