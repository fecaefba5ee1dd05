//! Implements `run --input` and `run --output`, which copy files into the guest before the command,
//! and out of it afterwards.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bellglass_agent_client::{Destination, ExportLimits, Import, Staged};
use bellglass_core::Home;
use bellglass_policy::Size;
use bellglass_sandbox::Guest;
use tokio::task::spawn_blocking;

#[derive(clap::Args)]
pub struct Transfers {
    /// Copy a file or a folder in before the command. The guest cannot change the original
    #[arg(long, value_name = "HOST:GUEST")]
    input: Vec<OsString>,
    /// Copy a file or a folder out after the command. With a slash at its end, GUEST is made first
    #[arg(long, value_name = "GUEST:HOST")]
    output: Vec<OsString>,
    /// The most that the files of each output may hold [default: 1G]
    #[arg(long, value_name = "SIZE", requires = "output")]
    max_export_size: Option<Size>,
    /// The most files, folders and links in each output [default: 100000]
    #[arg(long, value_name = "N", requires = "output")]
    max_export_entries: Option<u64>,
}

/// Transfers whose paths on the host have been checked.
pub struct Plan {
    inputs: Vec<(PathBuf, Vec<u8>)>,
    outputs: Vec<(Vec<u8>, Destination)>,
    limits: ExportLimits,
}

impl Transfers {
    /// Checks the copies that were asked for. A path of the host's may hold colons, and one of the
    /// guest's may not.
    pub fn check(&self, home: &Home) -> Result<Plan> {
        Staged::sweep(home);
        let defaults = ExportLimits::default();
        let limits = ExportLimits {
            size: self.max_export_size.unwrap_or(defaults.size),
            entries: self.max_export_entries.unwrap_or(defaults.entries),
        };
        let mut plan = Plan { inputs: Vec::new(), outputs: Vec::new(), limits };
        for text in &self.input {
            let parts = text.as_bytes().rsplitn(2, |&byte| byte == b':');
            let (guest, host) = guest_and_host(parts).context("--input takes HOST:GUEST")?;
            host.metadata().with_context(|| format!("--input: cannot read {}", host.display()))?;
            plan.inputs.push((host.to_owned(), guest));
        }
        for text in &self.output {
            let parts = text.as_bytes().splitn(2, |&byte| byte == b':');
            let (guest, host) = guest_and_host(parts).context("--output takes GUEST:HOST")?;
            let destination = Destination::new(host).context("--output")?.noted_in(home);
            let ours = destination.path();
            let mut others = plan.outputs.iter().map(|(_, other)| other.path());
            ensure!(
                !others.any(|other| other.starts_with(ours) || ours.starts_with(other)),
                "--output: {} overlaps another output",
                host.display()
            );
            plan.outputs.push((guest, destination));
        }
        Ok(plan)
    }
}

/// Takes the guest's path and then the host's from `parts`. Returns `None` if either is missing or
/// empty.
fn guest_and_host<'a>(mut parts: impl Iterator<Item = &'a [u8]>) -> Option<(Vec<u8>, &'a Path)> {
    let mut part = || parts.next().filter(|part| !part.is_empty());
    Some((part()?.to_vec(), Path::new(OsStr::from_bytes(part()?))))
}

impl Plan {
    /// Refuses an input that could not fit in the guest, before there is a guest.
    pub fn check_inputs(&self, disk: Size, memory_mib: u32) -> Result<()> {
        for (host, path) in &self.inputs {
            Import::new(host, path.clone()).check_size(disk, memory_mib).context("--input")?;
        }
        Ok(())
    }

    /// Copies the inputs into the guest, and makes each output folder that ends with a slash.
    /// Everything that is made there belongs to `owner`.
    pub async fn copy_inputs(&self, guest: &Guest, owner: Option<String>) -> Result<()> {
        for (host, path) in &self.inputs {
            let import = Import { owner: owner.clone(), ..Import::new(host, path.clone()) };
            guest.copy_in(import).await.context("--input")?;
        }
        for (path, _) in self.outputs.iter().filter(|(path, _)| path.ends_with(b"/")) {
            guest.provide_folder(path, owner.clone()).await.context("--output")?;
        }
        Ok(())
    }

    /// Delivers each output, whatever became of the others, and returns the errors of all.
    pub async fn copy_outputs(self, guest: &Guest) -> Vec<anyhow::Error> {
        let mut errors = Vec::new();
        for (path, destination) in self.outputs {
            let delivered = async {
                let staged = guest.copy_out(&path, destination, self.limits).await?;
                spawn_blocking(|| staged.publish()).await?
            };
            errors.extend(delivered.await.context("--output").err());
        }
        errors
    }
}
