//! Measures a shared folder against the guest's own disk, with `git status` and with a large copy.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use bellglass_agent_client::Import;
use bellglass_policy::Policy;
use bellglass_sandbox::{Mount, SandboxConfig};
use bellglass_setup::Artifact;
use bellglass_storage::template::{Settings, Template};

use super::supervision::BlockingSandbox;
use crate::worker::trial::Trial;
use crate::worker::vm::VmFactory;

/// Each folder of the repository has this many files. The copy has one MiB for each folder.
const FILES_IN_A_FOLDER: u32 = 100;

/// When the files were last written, as a time since the Unix epoch. git does not trust a file that is
/// as new as its index, and would read all of it at each `git status`.
const WRITTEN_AT: Duration = Duration::from_secs(1_000_000_000);

/// Commits all files without storing their contents, which `git status` never reads. git is to compare
/// only sizes and times of writing, so that the one index suits both copies of the files.
const COMMIT: &str = "git config core.checkStat minimal && git config core.trustCtime false &&
    git ls-files -o | git update-index --add --info-only --stdin &&
    git update-ref HEAD $(git -c user.name=bench -c user.email=bench@example.com \
        commit-tree -m files $(git write-tree --missing-ok))";
const STATUS: &str = "changes=$(git --no-optional-locks status --short) && [ -z \"$changes\" ]";
const EMPTY_CACHES: &str = "sync; echo 3 >/proc/sys/vm/drop_caches";

/// The guest hashes large files for the audit log only on its own disk, and that would be most of the
/// copy's time there.
const NO_HASHES: &str = "audit.hash_limit = \"0\"";

/// Makes the shared files, which every run only reads.
pub fn prepare(factory: &VmFactory) -> Result<()> {
    let (folder, files) = (shared_folder(factory), factory.plan.files);
    if folder.exists() {
        return Ok(());
    }
    for number in 0..files {
        let parent = folder.join(format!("repository/{}", number / FILES_IN_A_FOLDER));
        fs::create_dir_all(&parent)?;
        let mut file = File::create(parent.join(number.to_string()))?;
        write!(file, "{number}")?;
        file.set_modified(UNIX_EPOCH + WRITTEN_AT)?;
    }
    let (mut source, one_mib) = (File::create(folder.join("source"))?, vec![0; 1 << 20]);
    for _ in 0..files.div_ceil(FILES_IN_A_FOLDER) {
        source.write_all(&one_mib)?;
    }
    Ok(())
}

/// Measures the `mounts` scenario.
pub fn measure(factory: &VmFactory, trial: &mut Trial) -> Result<()> {
    let (mib, lane) = (factory.plan.files.div_ceil(FILES_IN_A_FOLDER), trial.lane);
    let sandbox = start(factory)?;
    let files = Import::new(shared_folder(factory).join("repository"), "/own/repository");
    sandbox.runtime.block_on(sandbox.sandbox.guest().copy_in(files))?;
    let enter = format!("cd repository && export GIT_DIR=../git-{lane} GIT_WORK_TREE=.");
    sandbox.run(&format!(
        "cd /own && dd if=/dev/zero of=source bs=1M count={mib} &&
        git init -q --bare --template= git-{lane} && ({enter} && {COMMIT}) &&
        cp -r git-{lane} /shared"
    ))?;

    let status = format!("{enter} && {STATUS}");
    let copy = format!("cp --sparse=never --reflink=never source copy-{lane} && sync copy-{lane}");
    for (name, before, job) in [
        ("git status, uncached", EMPTY_CACHES, &status),
        ("git status, cached", &status, &status),
        ("copy", EMPTY_CACHES, &copy),
    ] {
        for (folder, place) in [("/own", "own disk"), ("/shared", "mount")] {
            sandbox.run(&format!("cd {folder} && {before}"))?;
            trial.span(&format!("{name}, {place}"), || {
                sandbox.run(&format!("cd {folder} && {job}"))
            })?;
        }
        trial.ratio_of_last_two(&format!("{name}, mount to own disk"));
    }
    sandbox.run(&format!("rm -r /shared/git-{lane} /shared/copy-{lane}"))?;
    sandbox.stop();
    Ok(())
}

fn shared_folder(factory: &VmFactory) -> PathBuf {
    factory.plan.scratch.join("shared")
}

/// Starts a sandbox that has git, with the shared folder at `/shared`.
fn start(factory: &VmFactory) -> Result<BlockingSandbox> {
    let image = factory.installation.cache.require(Artifact::BaseTemplate)?;
    let template = Template::borrowed("base".parse()?, image, Settings::default());
    let policy = Arc::new(Policy::parse(NO_HASHES, Path::new("policy.toml"))?);
    let config = SandboxConfig { policy, ..SandboxConfig::of(template) };
    let sandbox = BlockingSandbox::start_with(factory, config)?;
    let mounts = [Mount::new(shared_folder(factory), "/shared")?.writable()];
    sandbox.runtime.block_on(sandbox.sandbox.set_mounts(&mounts, None))?;
    Ok(sandbox)
}
