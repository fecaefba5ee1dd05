//! A copy into a sandbox. The protocol has no links and no modes, so where a tree has any but the
//! usual, the guest's own `ln` and `chmod` make them.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bellglass_protocol::Exit;
use serde_json::json;
use ureq::http::StatusCode;

use super::copy::{Described, name_of};
use super::envd::Envd;
use super::unless;
use crate::Progress;
use crate::text::{last_lines, path_text, quote};

/// So many of the longest paths still fit one command.
const PATHS_AT_ONCE: usize = 100;

/// Of what a failed command has said.
const LONGEST_COMPLAINT: usize = 4096;

struct Item {
    source: PathBuf,
    /// Below the copy's root: empty, or from a slash on.
    place: String,
    kind: Kind,
    mode: u32,
}

enum Kind {
    File,
    Folder,
    Link(String),
}

pub fn put(envd: &Envd, source: &Path, destination: &str) -> Result<()> {
    // What cannot be copied is found before anything is.
    let mut items = Vec::new();
    let metadata =
        source.metadata().with_context(|| format!("cannot read {}", source.display()))?;
    survey(source, String::new(), &metadata, &mut items)?;

    let existing = unless(StatusCode::NOT_FOUND, Described::at(envd, destination))?;
    let folder = match &existing {
        Some(existing) => existing.leads_to_folder().then_some(&*existing.path),
        None => (destination.ends_with('/') && !metadata.is_dir()).then_some(destination),
    };
    let mut root = match folder.zip(name_of(source)) {
        Some((folder, name)) => format!("{folder}/{}", text(name.as_ref())?),
        None => destination.to_owned(),
    };

    let mut modes = BTreeMap::<u32, Vec<String>>::new();
    for Item { source, place, kind, mode } in items {
        let path = format!("{root}{place}");
        let failed =
            || format!("cannot copy {} to {}", source.display(), path_text(path.as_bytes()));
        let usual_mode = make(envd, &source, &path, &kind).with_context(failed)?;
        if place.is_empty() {
            // A command would not know `~`.
            root = Described::at(envd, &root)?.path;
        }
        if usual_mode.is_some_and(|usual| usual != mode) {
            modes.entry(mode).or_default().push(format!("{root}{place}"));
        }
    }
    for (mode, paths) in modes {
        for paths in paths.chunks(PATHS_AT_ONCE) {
            run(envd, "chmod", &[&[format!("{mode:o}")], paths].concat())?;
        }
    }
    Ok(())
}

/// Links below the source are not followed, and sockets are left out.
fn survey(source: &Path, place: String, metadata: &Metadata, items: &mut Vec<Item>) -> Result<()> {
    let cannot_read = || format!("cannot read {}", source.display());
    let kind = match metadata.file_type() {
        it if it.is_file() => Kind::File,
        it if it.is_dir() => Kind::Folder,
        it if it.is_symlink() => Kind::Link(text(&source.read_link().with_context(cannot_read)?)?),
        it if it.is_socket() && !place.is_empty() => return Ok(()),
        _ => bail!("{}: only files, folders and symbolic links are copied", source.display()),
    };
    let mode = metadata.permissions().mode() & 0o755;
    items.push(Item { source: source.to_owned(), place: place.clone(), kind, mode });
    if metadata.is_dir() {
        for entry in fs::read_dir(source).with_context(cannot_read)? {
            let entry = entry.with_context(cannot_read)?;
            let place = format!("{place}/{}", text(entry.file_name().as_ref())?);
            survey(&entry.path(), place, &entry.metadata().with_context(cannot_read)?, items)?;
        }
    }
    Ok(())
}

/// Gives the mode that it then has, unless that is not ours to change.
fn make(envd: &Envd, source: &Path, path: &str, kind: &Kind) -> Result<Option<u32>> {
    match kind {
        Kind::File => envd.upload(path, File::open(source)?).map(|()| Some(0o644)),
        Kind::Folder => {
            let made = envd.call("filesystem.Filesystem/MakeDir", &json!({ "path": path }));
            Ok(unless(StatusCode::CONFLICT, made)?.map(|_| 0o755))
        }
        Kind::Link(target) => {
            run(envd, "ln", &["-sfT", "--", target, path].map(str::to_owned)).map(|()| None)
        }
    }
}

fn run(envd: &Envd, program: &str, args: &[String]) -> Result<()> {
    let start = json!({ "process": { "cmd": program, "args": args, "cwd": "/" }, "stdin": false });
    // Not as a `Failure`, whose status would pass for that of a command of the user's.
    let mut process = match envd.start(&start) {
        Ok(process) => process,
        Err(error) => bail!("the copy needs the guest's {program}: {error}"),
    };
    let mut said = Vec::new();
    loop {
        match process.next()? {
            Progress::Output(_, bytes) => {
                said.extend(bytes);
                said.truncate(LONGEST_COMPLAINT);
            }
            Progress::Exited(exit) => {
                let words = quote("It said", &last_lines(&said, 3));
                ensure!(exit == Exit::Code(0), "the guest's {program} failed{words}");
                return Ok(());
            }
        }
    }
}

fn text(name: &Path) -> Result<String> {
    let text = name.to_str().with_context(|| format!("{name:?} is not UTF-8; rename it"))?;
    Ok(text.to_owned())
}
