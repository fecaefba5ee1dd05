//! Applies what a guest says that it changed in its template, as one more layer.

use anyhow::{Context, Result, bail, ensure};
use bellglass_protocol::{Entry, Kind, Piece};
use bellglass_tree::{MAX_DEPTH, is_name};

use super::{Builder, Extent};

/// Every sandbox writes its own.
const IDENTITY: [&[u8]; 3] = [b"./etc/hostname", b"./etc/machine-id", b"./etc/resolv.conf"];

/// Applies the changes that a build made in its guest to an image, as one more layer.
pub struct Changes {
    builder: Builder,
    folders: Vec<Vec<u8>>,
    /// `None` for a file that is left out.
    file: Option<Extent>,
}

impl Changes {
    /// Begins a new layer on top of `builder`'s.
    pub fn new(mut builder: Builder) -> Self {
        builder.tree.begin_layer();
        Self { builder, folders: Vec::new(), file: Some(Extent::default()) }
    }

    /// Pieces may be hostile.
    pub fn push(&mut self, piece: Piece) -> Result<()> {
        match piece {
            Piece::Entry(entry) => {
                let Entry { name, kind, attributes } = *entry;
                let is_valid = if self.folders.is_empty() { name == b"." } else { is_name(&name) };
                ensure!(is_valid && self.folders.len() <= MAX_DEPTH, "the guest sent a bad name");
                self.folders.push(name);
                let path = self.folders.join(&b'/');
                if kind != Kind::Folder {
                    self.folders.pop();
                }
                let is_kept = !IDENTITY.contains(&&path[..]);
                self.file =
                    is_kept.then(|| self.builder.add(&path, kind, attributes)).transpose()?;
            }
            Piece::Data { offset, bytes } => {
                self.file.map_or(Ok(()), |file| self.builder.write(file, offset, &bytes))?;
            }
            Piece::Leave => drop(self.folders.pop().context("the guest left the root")?),
            Piece::End => ensure!(self.folders.is_empty(), "the guest's changes are cut short"),
            Piece::Omitted { .. } | Piece::TooLarge { .. } | Piece::Abandoned(_) => {
                bail!("the guest left out a change")
            }
        }
        Ok(())
    }

    /// Returns the builder, with the changes applied.
    pub fn into_builder(self) -> Builder {
        self.builder
    }
}
