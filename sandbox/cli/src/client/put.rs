//! Copies files into a sandbox for `bellglass cp`.
//!
//! The daemon's protocol cannot make links or set modes, so the guest's own `ln` and `chmod` make
//! each link, and set each mode that is not the default.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{error, fmt};

use anyhow::{Context, Result, bail, ensure};
use bellglass_agent_client::Progress;
use bellglass_core::text::{Notes, last_lines, path_text, quote};
use bellglass_protocol::Exit;
use bellglass_tree::MAX_DEPTH;
use serde_json::json;
use ureq::http::StatusCode;

use super::api::{concerns_one_file, none_if_status};
use super::envd::Envd;
use super::guest_entry::{GuestEntry, name_of};

/// The most paths given to one command. That many of the longest paths still fit.
const PATHS_AT_ONCE: usize = 100;

/// The most bytes that are kept of a failed command's output.
const MAX_ERROR_OUTPUT: usize = 4096;

/// One file, folder or link to make in the guest.
struct Item {
    source: PathBuf,
    /// The path below the copy's root. It is empty for the root, and otherwise starts with a slash.
    relative_path: String,
    kind: Kind,
    mode: u32,
}

enum Kind {
    File,
    Folder,
    Link(String),
}

/// An error that affects only one entry, after which the copy goes on.
#[derive(Debug)]
struct EntryFailure(String);

impl fmt::Display for EntryFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl error::Error for EntryFailure {}

/// Copies the host's `source` to the guest's `destination`.
pub fn put(envd: &Envd, source: &Path, destination: &str) -> Result<()> {
    let mut plan = CopyPlan::default();
    let metadata =
        source.metadata().with_context(|| format!("cannot read {}", source.display()))?;
    plan.add(source, String::new(), &metadata)
        .with_context(|| format!("cannot copy {}", source.display()))?;
    let CopyPlan { items, mut notes } = plan;

    let existing = none_if_status(StatusCode::NOT_FOUND, GuestEntry::at(envd, destination))?;
    let folder = match &existing {
        Some(existing) => existing.leads_to_folder().then_some(&*existing.path),
        None => (destination.ends_with('/') && !metadata.is_dir()).then_some(destination),
    };
    let mut root = match folder.zip(name_of(source)) {
        Some((folder, name)) => format!("{folder}/{}", text(name.as_ref())?),
        None => destination.to_owned(),
    };

    let mut modes = BTreeMap::<u32, Vec<String>>::new();
    let mut last_refused: Option<PathBuf> = None;
    for Item { source, relative_path, kind, mode } in items {
        // A folder's contents follow it, and are left out with it.
        if last_refused.as_ref().is_some_and(|folder| source.starts_with(folder)) {
            continue;
        }
        let path = format!("{root}{relative_path}");
        let failed =
            || format!("cannot copy {} to {}", source.display(), path_text(path.as_bytes()));
        let created_mode = match make(envd, &source, &path, &kind) {
            Err(error)
                if !relative_path.is_empty()
                    && (concerns_one_file(&error) || error.is::<EntryFailure>()) =>
            {
                notes.add(left_out(&source, &error));
                last_refused = Some(source);
                continue;
            }
            made => made.with_context(failed)?,
        };
        if relative_path.is_empty() {
            // The daemon expands `~`, but `ln` and `chmod` would not, so they get the full path.
            root = GuestEntry::at(envd, &root)?.path;
        }
        if created_mode.is_some_and(|created| created != mode) {
            modes.entry(mode).or_default().push(format!("{root}{relative_path}"));
        }
    }
    for (mode, paths) in modes {
        for paths in paths.chunks(PATHS_AT_ONCE) {
            if let Err(error) = run(envd, "chmod", &[&[format!("{mode:o}")], paths].concat()) {
                notes.add(format!("the mode {mode:o} is not set: {error}"));
            }
        }
    }
    notes.into_result("the copy has arrived, with exceptions")
}

fn left_out(source: &Path, why: &anyhow::Error) -> String {
    format!("{} is left out: {why:#}", path_text(source.as_os_str().as_encoded_bytes()))
}

/// The entries that a copy is to make, each folder before its contents, and those that it cannot.
#[derive(Default)]
struct CopyPlan {
    items: Vec<Item>,
    notes: Notes,
}

impl CopyPlan {
    /// Adds `source` and all below it. Links below it are not followed, and sockets are left out.
    fn add(&mut self, source: &Path, relative_path: String, metadata: &Metadata) -> Result<()> {
        let mut children = Vec::new();
        let kind = match metadata.file_type() {
            file_type if file_type.is_file() => Kind::File,
            file_type if file_type.is_dir() => {
                let depth = relative_path.matches('/').count();
                ensure!(depth < MAX_DEPTH, "the depth limit is {MAX_DEPTH} folders");
                let names = fs::read_dir(source)?.map(|entry| Ok(entry?.file_name()));
                children = names.collect::<Result<_>>()?;
                Kind::Folder
            }
            file_type if file_type.is_symlink() => Kind::Link(text(&source.read_link()?)?),
            file_type if file_type.is_socket() && !relative_path.is_empty() => return Ok(()),
            _ => bail!("only files, folders and symbolic links are copied"),
        };
        let mode = metadata.permissions().mode() & 0o755;
        self.items.push(Item {
            source: source.to_owned(),
            relative_path: relative_path.clone(),
            kind,
            mode,
        });
        for name in children {
            let child = source.join(&name);
            let added = text(name.as_ref()).and_then(|name| {
                self.add(&child, format!("{relative_path}/{name}"), &child.symlink_metadata()?)
            });
            if let Err(error) = added {
                self.notes.add(left_out(&child, &error));
            }
        }
        Ok(())
    }
}

/// Makes one entry in the guest, and returns the mode that it was made with. Returns `None` for a
/// link and for a folder that already existed, whose modes are left alone.
fn make(envd: &Envd, source: &Path, path: &str, kind: &Kind) -> Result<Option<u32>> {
    match kind {
        Kind::File => {
            let file = File::open(source).map_err(|error| EntryFailure(error.to_string()))?;
            envd.upload(path, file).map(|()| Some(0o644))
        }
        Kind::Folder => {
            let made = envd.call("filesystem.Filesystem/MakeDir", &json!({ "path": path }));
            Ok(none_if_status(StatusCode::CONFLICT, made)?.map(|_| 0o755))
        }
        Kind::Link(target) => {
            run(envd, "ln", &["-sfT", "--", target, path].map(str::to_owned)).map(|()| None)
        }
    }
}

/// Runs `program` in the guest, and fails unless it exits with 0.
fn run(envd: &Envd, program: &str, args: &[String]) -> Result<()> {
    let start = json!({ "process": { "cmd": program, "args": args, "cwd": "/" }, "stdin": false });
    // The error is not a `Failure`, whose status would pass for that of a command of the user's.
    let mut process = match envd.start(&start) {
        Ok(process) => process,
        Err(error) => bail!(EntryFailure(format!("the copy needs the guest's {program}: {error}"))),
    };
    let mut output = Vec::new();
    loop {
        match process.next()? {
            Progress::Output(_, bytes) => {
                output.extend(bytes);
                output.truncate(MAX_ERROR_OUTPUT);
            }
            Progress::Exited(exit) => {
                let words = quote("It said", &last_lines(&output, 3));
                ensure!(
                    exit == Exit::Code(0),
                    EntryFailure(format!("the guest's {program} failed{words}"))
                );
                return Ok(());
            }
        }
    }
}

fn text(name: &Path) -> Result<String> {
    let text = name.to_str().with_context(|| format!("{name:?} is not UTF-8; rename it"))?;
    Ok(text.to_owned())
}
