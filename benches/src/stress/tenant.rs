//! A client that does a little of everything with one sandbox, and remembers what it was promised.

use anyhow::{Result, ensure};
use fastrand::Rng;

use super::baseline::settle;
use super::requests::{Job, numbers};
use super::site::Site;
use crate::client::{Refusal, Sandbox};

/// One client's sandbox and snapshot, with the files that each must hold.
#[derive(Default)]
pub struct Tenant {
    sandbox: Option<Sandbox>,
    files: Files,
    snapshot: Option<(String, Files)>,
}

/// The last few files whose flush was acknowledged. Each is named by the number that it counts from.
#[derive(Clone, Default)]
pub struct Files(Vec<u32>);

impl Files {
    const LINES: u32 = 500;

    /// Writes a random file in `sandbox`, and remembers it.
    pub fn add(&mut self, site: &Site, sandbox: &Sandbox, rng: &mut Rng) -> Result<()> {
        let name = rng.u32(..1 << 29);
        let script = format!("{} | dd of=/{name} conv=fsync 2>&1", numbers(name, Self::LINES).0);
        let ran = site.shell(sandbox, &script)?;
        if ran.status != 0 {
            return Err(Refusal::without_status(ran.stdout.escape_ascii()));
        }
        self.0.insert(0, name);
        self.0.truncate(8);
        Ok(())
    }

    /// Checks the files, which are read from the disk and not from the guest's cache.
    pub fn check(&self, site: &Site, sandbox: &Sandbox) -> Result<()> {
        let paths = String::from_iter(self.0.iter().map(|name| format!(" /{name}")));
        let contents = Vec::from_iter(self.0.iter().flat_map(|name| numbers(*name, Self::LINES).1));
        let script = format!("echo 1 >/proc/sys/vm/drop_caches; cat /dev/null{paths}");
        site.check(sandbox, &Job::printing(script, contents))
    }

    /// Checks the files in a sandbox that is restored from `snapshot`.
    pub fn check_in_snapshot(&self, site: &Site, snapshot: &str) -> Result<()> {
        let copy = site.restore(snapshot)?;
        self.check(site, &copy)?;
        site.kill(&copy.id)
    }
}

impl Tenant {
    /// Does one random thing with the tenant's sandbox.
    pub fn step(&mut self, site: &Site, rng: &mut Rng) -> Result<()> {
        let sandbox = self.ensure_sandbox(site, rng)?;
        match rng.u8(..20) {
            0..6 => site.check(&sandbox, &Job::random(rng)),
            6..11 => self.files.add(site, &sandbox, rng),
            11..13 => self.files.check(site, &sandbox),
            13..16 => {
                site.pause(&sandbox)?;
                site.connect(&sandbox.id).map(drop)
            }
            16 => {
                let child = site.fork(&sandbox)?;
                self.files.check(site, &child)?;
                site.kill(&child.id)
            }
            17 => {
                let saved = (site.save(&sandbox)?, self.files.clone());
                self.snapshot.replace(saved).map_or(Ok(()), |(older, _)| site.forget(&older))
            }
            _ => {
                self.sandbox = None;
                site.kill(&sandbox.id)
            }
        }
    }

    /// Returns the tenant's sandbox, which is made if it has none.
    pub fn ensure_sandbox(&mut self, site: &Site, rng: &mut Rng) -> Result<Sandbox> {
        if let Some(sandbox) = &self.sandbox {
            return Ok(sandbox.clone());
        }
        let (sandbox, files) = match self.snapshot.as_ref().filter(|_| rng.bool()) {
            Some((id, files)) => (site.restore(id)?, files.clone()),
            None => (site.create()?, Files::default()),
        };
        (self.sandbox, self.files) = (Some(sandbox.clone()), files);
        Ok(sandbox)
    }

    /// After a fault, all that each was promised must hold, and whatever else is listed must work.
    /// Only the sandbox `doomed` may be gone.
    pub fn check_after_fault(
        tenants: &mut [Self],
        site: &Site,
        doomed: Option<&str>,
    ) -> Result<()> {
        for tenant in &mut *tenants {
            let Some(Sandbox { id, .. }) = tenant.sandbox.take() else { continue };
            match site
                .connect(&id)
                .and_then(|sandbox| tenant.files.check(site, &sandbox).map(|()| sandbox))
            {
                Err(error) if doomed == Some(&id) && error.is::<Refusal>() => await_end(site, &id)?,
                outcome => tenant.sandbox = Some(outcome?),
            }
        }
        let sandboxes =
            Vec::from_iter(tenants.iter().flat_map(|item| &item.sandbox).map(|item| &*item.id));
        let snapshots =
            Vec::from_iter(tenants.iter().flat_map(|item| &item.snapshot).map(|item| &*item.0));
        clear_sandboxes(site, &sandboxes, |id| doomed == Some(id))?;
        clear_snapshots(site, &snapshots)
    }

    /// Checks the files of the tenant's snapshot, if it has one.
    pub fn check_snapshot(&self, site: &Site) -> Result<()> {
        self.snapshot.iter().try_for_each(|(id, files)| files.check_in_snapshot(site, id))
    }
}

/// Tries and kills every sandbox but those that are `kept`. Each must work unless it `may_be_gone`.
pub fn clear_sandboxes(
    site: &Site,
    kept: &[&str],
    may_be_gone: impl Fn(&str) -> bool,
) -> Result<()> {
    for id in site.sandboxes()?.iter().filter(|id| !kept.contains(&id.as_str())) {
        match site.connect(id).and_then(|sandbox| Files::default().check(site, &sandbox)) {
            Err(error) if may_be_gone(id) && error.is::<Refusal>() => await_end(site, id)?,
            outcome => outcome.and_then(|()| site.kill(id))?,
        }
    }
    Ok(())
}

/// Checks that the `kept` snapshots are there. Any other must be whole, acknowledged or not, and is
/// deleted.
pub fn clear_snapshots(site: &Site, kept: &[&str]) -> Result<()> {
    let (known, strays): (Vec<_>, _) =
        site.snapshots()?.into_iter().partition(|id| kept.contains(&id.as_str()));
    ensure!(known.len() == kept.len(), "of the snapshots {kept:?}, only {known:?} are left");
    strays.iter().try_for_each(|id| {
        Files::default().check_in_snapshot(site, id)?;
        site.forget(id)
    })
}

/// A sandbox that does not work must not stay listed.
fn await_end(site: &Site, id: &str) -> Result<()> {
    settle(|| {
        ensure!(
            !site.sandboxes()?.iter().any(|listed| listed == id),
            "{id} is listed, but does not work"
        );
        Ok(())
    })
}
