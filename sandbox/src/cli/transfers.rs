//! `run --input` and `run --output`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::guest::{Destination, ExportLimits, Import, Staged};
use crate::{Guest, Size};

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
    /// A path of the host's may hold colons, and one of the guest's may not.
    pub fn check(&self) -> Result<Plan> {
        let usual = ExportLimits::default();
        let limits = ExportLimits {
            size: self.max_export_size.unwrap_or(usual.size),
            entries: self.max_export_entries.unwrap_or(usual.entries),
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
            let destination = Destination::new(host).context("--output")?;
            let (ours, mut others) =
                (destination.path(), plan.outputs.iter().map(|(_, other)| other.path()));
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

fn guest_and_host<'a>(mut parts: impl Iterator<Item = &'a [u8]>) -> Option<(Vec<u8>, &'a Path)> {
    let mut part = || parts.next().filter(|part| !part.is_empty());
    Some((part()?.to_vec(), Path::new(OsStr::from_bytes(part()?))))
}

impl Plan {
    /// What is made in the guest belongs to `owner`.
    pub async fn bring_in(&self, guest: &Guest, owner: Option<String>) -> Result<()> {
        for (host, path) in &self.inputs {
            let import = Import { owner: owner.clone(), ..Import::new(host, path.clone()) };
            guest.copy_in(import).await.context("--input")?;
        }
        for (path, _) in self.outputs.iter().filter(|(path, _)| path.ends_with(b"/")) {
            guest.provide_folder(path, owner.clone()).await.context("--output")?;
        }
        Ok(())
    }

    /// None appears before all have arrived.
    pub async fn bring_out(self, guest: &Guest) -> Result<()> {
        let mut staged = Vec::new();
        for (path, destination) in self.outputs {
            staged.push(guest.copy_out(&path, destination, self.limits).await.context("--output")?);
        }
        staged.into_iter().try_for_each(Staged::publish)
    }
}
