//! Builds the artifacts that the cache lacks, checks those that it has, and prunes old builds.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};

use crate::artifact::{Artifact, Source, Sources};
use crate::cache::{Cache, DIGEST};
use crate::job::Job;
use crate::packages::Packages;
use crate::progress::Step;
use crate::prune::remove_unused;
use crate::recipe::{digest_file, digest_text, sha256_of_file};
use crate::{kernel, qemu, updates};

/// Returns whether the artifact is built, and still as its build left it.
pub fn is_intact(cache: &Cache, artifact: Artifact) -> bool {
    is_whole(&cache.entry(artifact), artifact)
}

/// Returns whether the artifact is intact and was built from the present source. If no source can
/// be found, or the build came from an image, an intact build counts as current.
pub fn is_current(cache: &Cache, artifact: Artifact, sources: &Sources) -> bool {
    let entry = cache.entry(artifact);
    let same_source = |source: Source| {
        fs::read_link(&entry).is_ok_and(|link| link == build_name(artifact, &source, &entry))
    };
    is_intact(cache, artifact)
        && (cache.is_imported(artifact) || artifact.source(sources).map_or(true, same_source))
}

/// Returns the packages of a built template from Debian for which Debian has newer versions. It asks
/// Debian's mirrors, and shows that on standard error.
pub fn find_updates(cache: &Cache, artifact: Artifact) -> Result<Vec<String>> {
    let job = Job::begin(cache.folder(artifact), &artifact.to_string())?;
    let step = Step::start(format!("Looking for updates to {artifact}"), None);
    let packages = updates::find(&job, &cache.entry(artifact))?;
    step.finish();
    Ok(packages)
}

/// Returns a warning if the artifact is a guest kernel that was built without some of its speed
/// patches. A stable release of Linux may change the lines that they need at any time.
pub fn slowness(cache: &Cache, artifact: Artifact) -> Option<String> {
    let names = kernel::missing_patches(&cache.entry(artifact)).join(", ");
    (!names.is_empty()).then(|| {
        format!("{artifact} is slower than it should be, since its source does not fit {names}")
    })
}

/// Builds the artifact, showing progress on standard error, and makes it the one in use.
///
/// Builds of one artifact take turns, and one that is cut short leaves nothing half made in use.
pub fn build(cache: &Cache, artifact: Artifact, sources: &Sources) -> Result<()> {
    try_build(cache, artifact, sources, None).with_context(|| format!("cannot build {artifact}"))
}

/// Works like [`build`], but replaces the build in use even if that is current.
pub fn rebuild(cache: &Cache, artifact: Artifact, sources: &Sources) -> Result<()> {
    let outdated = fs::read_link(cache.own_entry(artifact)).ok();
    try_build(cache, artifact, sources, outdated)
        .with_context(|| format!("cannot build {artifact}"))
}

/// Builds those of `artifacts` that the cache lacks, and provides QEMU if `needs_qemu` is set.
/// Fails with advice if a system package is missing for any of that.
pub fn build_missing(
    cache: &Cache,
    artifacts: impl IntoIterator<Item = Artifact>,
    needs_qemu: bool,
) -> Result<()> {
    let sources = Sources::default();
    let missing = Vec::from_iter(artifacts.into_iter().filter(|artifact| !cache.has(*artifact)));
    let mut tools = Vec::from_iter(missing.iter().flat_map(|artifact| artifact.tools(&sources)));
    if needs_qemu {
        tools.extend(qemu::lacking(cache));
    }
    let packages = Packages::lacking(tools);
    ensure!(packages.is_empty(), packages.advice());
    if needs_qemu && qemu::find(cache).is_none() {
        qemu::update_copy(cache)?;
    }
    for artifact in missing {
        build(cache, artifact, &sources)?;
        if let Some(warning) = slowness(cache, artifact) {
            eprintln!("Warning: {warning}");
        }
    }
    Ok(())
}

/// Removes the builds that newer ones have replaced, and that nothing uses any more.
///
/// An artifact is skipped if it is being built, or if this user may not change its folder.
pub fn prune(cache: &Cache) -> Result<()> {
    for artifact in Artifact::ALL {
        let folder = cache.folder(artifact);
        if let Ok(lock) = File::open(&folder)
            && access(&folder, Access::WRITE_OK).is_ok()
            && lock.try_lock().is_ok()
        {
            remove_unused(&folder, artifact)
                .with_context(|| format!("cannot remove old builds from {}", folder.display()))?;
        }
    }
    Ok(())
}

/// `outdated` names a build that will not do. One that replaces it while this waits for its turn will.
fn try_build(
    cache: &Cache,
    artifact: Artifact,
    sources: &Sources,
    outdated: Option<PathBuf>,
) -> Result<()> {
    let source = artifact.source(sources)?;
    let job = Job::begin(cache.folder(artifact), &artifact.to_string())?;
    let mut name = build_name(artifact, &source, &cache.own_entry(artifact));
    if !is_whole(&job.folder.join(&name), artifact) || outdated.as_ref() == Some(&name) {
        artifact.make(&job, &source)?;
        seal(&job.out, artifact)?;
        name = build_name(artifact, &source, &job.out);
        job.publish(&job.folder.join(&name))?;
    }
    put_in_use(cache, artifact, &job, &name)
}

/// Points the artifact's link at the finished build that is called `name`.
pub(crate) fn put_in_use(cache: &Cache, artifact: Artifact, job: &Job, name: &Path) -> Result<()> {
    let link = job.temporary.join("link-to-build");
    symlink(name, &link)?;
    Ok(fs::rename(link, cache.own_entry(artifact))?)
}

/// Returns `RECIPE-SOURCE`, the name of a finished build's folder. The source of a template from
/// Debian includes the versions of its packages, which are known only from its `build`.
fn build_name(artifact: Artifact, source: &Source, build: &Path) -> PathBuf {
    let source = match digest_file(&updates::package_list(build)) {
        Ok(packages) => digest_text(&format!("{} {packages}", source.digest)),
        Err(_) => source.digest.clone(),
    };
    format!("{}-{source}", artifact.recipe_digest()).into()
}

/// Makes the main file readable and records its digest, by which a build that a power cut damaged
/// is found and redone.
pub(crate) fn seal(build: &Path, artifact: Artifact) -> Result<()> {
    let file = build.join(artifact.file());
    // A jailed VMM reads it as another user, whatever our umask is.
    fs::set_permissions(&file, Permissions::from_mode(0o644))?;
    Ok(fs::write(build.join(DIGEST), sha256_of_file(&file)?)?)
}

/// Returns the SHA-256 in hexadecimal that was recorded when `file` was built, if that is the main file
/// of a build in a cache and has not been written to since.
pub fn recorded_sha256(file: &Path) -> Option<String> {
    let record = file.with_file_name(DIGEST);
    let modified = |path: &Path| path.metadata().ok()?.modified().ok();
    let digits = fs::read_to_string(&record).ok()?;
    (digits.len() == 64 && modified(file)? <= modified(&record)?).then_some(digits)
}

/// Returns whether the main file in the folder `build` still has its recorded digest.
fn is_whole(build: &Path, artifact: Artifact) -> bool {
    let recorded = fs::read_to_string(build.join(DIGEST)).ok();
    let found = sha256_of_file(&build.join(artifact.file())).ok();
    // Earlier releases recorded only the start of the digest.
    recorded.zip(found).is_some_and(|(start, found)| !start.is_empty() && found.starts_with(&start))
}
