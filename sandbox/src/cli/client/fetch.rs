//! A copy out of a sandbox. It passes the same [`Screen`] as `run --output`, so whatever the guest
//! says, it lands whole inside its destination or not at all.

use std::io::{self, Read, Seek};
use std::path::Path;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use bellglass_protocol::{Attributes, Entry, Kind, MAX_CHUNK, Piece};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;

use super::copy::{Described, name_of};
use super::envd::Envd;
use crate::cli::signals::Signals;
use crate::guest::{Destination, ExportLimits, Screen};
use crate::text::path_text;

const NANOS_IN_A_SECOND: u64 = 1_000_000_000;

pub async fn fetch(envd: Envd, source: &str, to: &Path, limits: ExportLimits) -> Result<u8> {
    let mut root = Described::at(&envd, source)?;
    // The name is the user's own. A guest that chose it could replace any file in the folder.
    let name = name_of(Path::new(source));
    root.name = name.unwrap_or_default().to_string_lossy().into_owned();
    let inside = name.filter(|_| to.is_dir()).map(|name| to.join(name));
    let to = inside.as_deref().unwrap_or(to);
    ensure!(
        inside.is_none() || !to.is_symlink(),
        "{} is a link; remove it, or name the place that it leads to",
        to.display()
    );

    let mut signals = Signals::take_over()?;
    let mut screen = Screen::new(Destination::new(to)?, limits)?;
    let (pieces, mut arrivals) = mpsc::channel(1);
    thread::spawn(move || {
        let mut walk = Walk { envd, pieces, limits, listed: 0 };
        let last = walk.root(root).map(|()| Piece::End);
        drop(walk.pieces.blocking_send(last));
    });
    loop {
        let piece = tokio::select! {
            piece = arrivals.recv() => piece.context("the copy was cut short")??,
            signal = signals.next_fatal() => return Ok(signal.status()),
        };
        let is_last = piece == Piece::End;
        screen.push(piece)?;
        if is_last {
            return screen.finish().publish().map(|()| 0);
        }
    }
}

/// Turns listings and downloads into a tree's pieces. It ends when the screen refuses one.
struct Walk {
    envd: Envd,
    pieces: mpsc::Sender<Result<Piece>>,
    limits: ExportLimits,
    listed: u64,
}

impl Walk {
    /// It may be a link to what is meant.
    fn root(&mut self, root: Described) -> Result<()> {
        if root.leads_to_folder() {
            return self.folder(&root);
        }
        if root.symlink_target.is_none() && root.size != "0" {
            return self.entry(&root);
        }
        // Only its end tells the size of a link's file, or of one in /proc.
        let mut contents =
            self.envd.download(&root.path)?.take(self.limits.size.0.saturating_add(1));
        let mut copy = tempfile::tempfile().context("cannot make a temporary file")?;
        let size = io::copy(&mut contents, &mut copy).with_context(|| cannot_copy(&root))?;
        copy.rewind()?;
        let mode = if root.symlink_target.is_some() { 0o644 } else { root.mode };
        self.file(&Described { mode, ..root }, size, copy)
    }

    fn entry(&mut self, entry: &Described) -> Result<()> {
        match &entry.symlink_target {
            Some(target) => self.announce(entry, Kind::Symlink { target: target.clone().into() }),
            None if entry.leads_to_folder() => self.folder(entry),
            // The screen refuses it, whichever it is.
            None if entry.permissions.starts_with('?') => self.announce(entry, Kind::Fifo),
            None => self.file(entry, entry.size.parse()?, self.envd.download(&entry.path)?),
        }
    }

    fn folder(&mut self, folder: &Described) -> Result<()> {
        self.announce(folder, Kind::Folder)?;
        let order = json!({ "path": folder.path, "depth": 1 });
        let listing = self.envd.call("filesystem.Filesystem/ListDir", &order)?;
        let entries = Vec::<Described>::deserialize(&listing["entries"])?;
        drop(listing);
        // The listings of all open folders are held, long before the screen could count them.
        let most = self.limits.entries;
        self.listed += entries.len() as u64;
        ensure!(
            self.listed < most,
            "the copy is over its entry limit of {most} (--max-export-entries)"
        );
        entries.iter().try_for_each(|entry| self.entry(entry))?;
        self.send(Piece::Leave)
    }

    /// Of a file that grows, this takes what it had when it was listed.
    fn file(&self, file: &Described, size: u64, contents: impl Read) -> Result<()> {
        self.announce(file, Kind::File { size })?;
        let (mut contents, mut offset) = (contents.take(size), 0);
        while offset < size {
            let mut bytes = Vec::new();
            let read = contents.by_ref().take(MAX_CHUNK as u64).read_to_end(&mut bytes);
            let len = read.with_context(|| cannot_copy(file))? as u64;
            ensure!(len > 0, "{}: it shrank while it was being copied", cannot_copy(file));
            self.send(Piece::Data { offset, bytes })?;
            offset += len;
        }
        // A download that is read to its end is whole in the audit log, and its connection is kept.
        let _ = contents.into_inner().read(&mut [0]);
        Ok(())
    }

    fn announce(&self, entry: &Described, kind: Kind) -> Result<()> {
        let time = entry.modified_time.0;
        let modified =
            ((time / NANOS_IN_A_SECOND).try_into()?, (time % NANOS_IN_A_SECOND).try_into()?);
        let attributes = Attributes { mode: entry.mode, modified, ..Attributes::default() };
        self.send(Piece::Entry(Entry { name: entry.name.clone().into(), kind, attributes }.into()))
    }

    fn send(&self, piece: Piece) -> Result<()> {
        self.pieces.blocking_send(Ok(piece)).map_err(|_| anyhow!("the copy was given up"))
    }
}

fn cannot_copy(file: &Described) -> String {
    format!("cannot copy the guest's {}", path_text(file.path.as_bytes()))
}
