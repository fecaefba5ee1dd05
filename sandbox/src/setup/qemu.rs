//! Finds the QEMU that runs emulated hosts, and keeps a copy in the cache where apt cannot install one.
//!
//! Debian's QEMU conflicts with the tools of a newer QEMU, such as a backported `qemu-utils`, and
//! `setup` removes no package. On such a system it installs only the libraries that QEMU needs, and
//! unpacks QEMU's own packages into the cache. QEMU finds its firmware relative to its program.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::artifact::Job;
use super::packages::{Packages, Tool, Versions};
use super::progress::Step;
use super::remove_all;
use crate::Cache;

/// The package of the program, followed by those of its modules and its firmware.
const PACKAGES: [&str; 5] =
    ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios", "ipxe-qemu"];

/// The file in the copy that names the version of its packages.
const VERSION_FILE: &str = "version";

/// Returns the QEMU on `PATH`, or else the cache's copy.
pub fn find(cache: &Cache) -> Option<PathBuf> {
    let copy = copy_folder(cache).join("usr/bin/qemu-system-x86_64");
    Tool::QEMU.find().or_else(|| copy.is_file().then_some(copy))
}

/// Returns what [`find`] does, or an error that says how to get QEMU.
pub fn require(cache: &Cache) -> Result<PathBuf> {
    find(cache).with_context(|| Packages::lacking([Tool::QEMU]).advice())
}

/// Returns QEMU as a tool to install, unless there is one already or it only has to be unpacked.
pub fn lacking(cache: &Cache) -> Option<Tool> {
    (find(cache).is_none() && !packages_to_install().is_empty()).then_some(Tool::QEMU)
}

/// Returns the packages to install for QEMU: its own, or only its libraries if apt would otherwise
/// have to remove a package.
pub(super) fn packages_to_install() -> Vec<String> {
    let mut simulation = Command::new("apt-get");
    simulation.args(["--simulate", "install", "--no-install-recommends", PACKAGES[0]]);
    let plan = simulation.output().map(|output| output.stdout).unwrap_or_default();
    packages_from_plan(&String::from_utf8_lossy(&plan))
}

/// Reads the output of `apt-get --simulate`, which has a line for each package that would change.
fn packages_from_plan(plan: &str) -> Vec<String> {
    if !plan.lines().any(|line| line.starts_with("Remv ")) {
        return vec![PACKAGES[0].to_owned()];
    }
    let installed = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    installed.filter(|name| !PACKAGES.contains(name)).map(str::to_owned).collect()
}

/// Unpacks the QEMU that apt offers into the cache, unless one is on `PATH` or the copy is that one.
pub fn update_copy(cache: &Cache) -> Result<()> {
    const SCRIPT: &str = r#"apt-get download "${@:2}" && for deb in ./*.deb; do dpkg-deb -x "$deb" "$1" || exit; done"#;
    if Tool::QEMU.find().is_some() {
        return Ok(());
    }
    let Some(version) = Versions::of(PACKAGES[0]).candidate else {
        return require(cache).map(drop);
    };
    let (folder, copy) = (cache.root().join("qemu"), copy_folder(cache));
    let lock = fs::create_dir_all(&folder).and_then(|()| File::open(&folder));
    let lock = lock.with_context(|| format!("cannot use {}", folder.display()))?;
    lock.lock()?;
    if fs::read_to_string(copy.join(VERSION_FILE)).is_ok_and(|unpacked| unpacked == version) {
        return Ok(());
    }

    let partial = folder.join("partial");
    remove_all(&partial)?;
    let job = Job::prepare(&folder, &partial, &lock)?;
    let mut script = Command::new("bash");
    script.args(["-c", SCRIPT, "bash"]).arg(&job.out).args(PACKAGES).current_dir(&job.temporary);
    let title = "Unpacking QEMU into the cache, since installing it would remove a package";
    job.run(&mut script, Step::start(title.to_owned(), None))
        .context("cannot download QEMU (if apt's lists are old, run `apt-get update` as root)")?;
    fs::write(job.out.join(VERSION_FILE), version)?;
    remove_all(&copy)?;
    fs::rename(&job.out, &copy)?;
    Ok(remove_all(&partial)?)
}

fn copy_folder(cache: &Cache) -> PathBuf {
    cache.root().join("qemu/current")
}

#[cfg(test)]
mod tests {
    use super::*;

    const INSTALLS: &str = "Inst libfdt1 (1.6.1-4+b1 Debian:12.15/oldstable [amd64])\n\
        Inst seabios (1.16.2-1 Debian:12.15/oldstable [all])\n\
        Inst qemu-system-x86 (1:7.2+dfsg-7 Debian:12.15/oldstable [amd64])\n\
        Conf libfdt1 (1.6.1-4+b1 Debian:12.15/oldstable [amd64])\n";

    #[test]
    fn qemu_is_installed_when_apt_would_remove_nothing() {
        assert_eq!(packages_from_plan(INSTALLS), ["qemu-system-x86"]);
    }

    #[test]
    fn only_its_libraries_are_installed_when_apt_would_remove_a_package() {
        let plan = format!("Remv qemu-utils [1:10.0.2+ds-2]\n{INSTALLS}");
        assert_eq!(packages_from_plan(&plan), ["libfdt1"]);
    }
}
