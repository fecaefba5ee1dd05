//! Whole trees, into a guest and out of it. The host's files are handled on a blocking thread.

use std::path::{Path, PathBuf};
use std::{io, mem};

use anyhow::{Context, Result, ensure};
use bellglass_protocol::{Event, FileOperation, MAX_CHUNK, Piece, encode};
use bellglass_tree::Packer;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::export::{Destination, ExportLimits, Screen, Staged};
use super::{Files, Guest};
use crate::image::{Builder, Changes};
use crate::oversight::Transfer;

/// How many pieces, or batches of them, may wait between a thread and the connection.
const QUEUE: usize = 16;

type Filter = Box<dyn Fn(&Path, bool) -> bool + Send>;

/// A file or a folder to copy into a guest. Links below it are copied, never followed.
pub struct Import {
    pub source: PathBuf,
    /// A folder is merged with one that is here. A file goes inside one.
    pub target: Vec<u8>,
    /// `USER[:GROUP]`. Root by default.
    pub owner: Option<String>,
    /// In place of each entry's own.
    pub mode: Option<u16>,
    /// Is asked about each path below the source, and told whether it is a folder's.
    pub filter: Option<Filter>,
}

impl Import {
    pub fn new(source: impl Into<PathBuf>, target: impl Into<Vec<u8>>) -> Self {
        Self { source: source.into(), target: target.into(), owner: None, mode: None, filter: None }
    }
}

/// Small files share packets.
#[derive(Default)]
struct Batch {
    frames: Vec<u8>,
    entries: u32,
    is_last: bool,
}

impl Guest {
    pub async fn copy_in(&self, import: Import) -> Result<()> {
        let Import { source, target, owner, mode, filter } = import;
        let host_path = source.clone();
        self.send_tree(Some(&host_path), &target, owner, mode, move |send| {
            Packer::pack(&source, filter.as_deref().unwrap_or(&|_, _| true), send)
        })
        .await
    }

    /// As [`Guest::copy_in`], for the tree that `pack` sends. It may block.
    pub(crate) async fn send_tree(
        &self,
        host_path: Option<&Path>,
        target: &[u8],
        owner: Option<String>,
        mode: Option<u16>,
        pack: impl FnOnce(&mut dyn FnMut(Piece) -> io::Result<()>) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let operation = FileOperation::Unpack { owner };
        let files = host_path.into_iter().fold(self.as_agent(), Files::with_host_path);
        let mut answers = files.begin::<()>("write", target, operation, Err).await?;
        let mut transfer = answers.transfer.take();
        let (sender, mut batches) = mpsc::channel(QUEUE);
        let packing = spawn_blocking(move || {
            let mut batch = Batch::default();
            let packed = pack(&mut |mut piece| {
                if let Piece::Entry(entry) = &mut piece {
                    entry.attributes.mode = mode.unwrap_or(entry.attributes.mode);
                    batch.entries += 1;
                }
                transfer
                    .iter_mut()
                    .try_for_each(|it| it.follow(&piece))
                    .map_err(io::Error::other)?;
                batch.frames.extend(encode(&piece).map_err(io::Error::other)?);
                batch.is_last = piece == Piece::End;
                if batch.frames.len() >= MAX_CHUNK || batch.is_last {
                    sender
                        .blocking_send(mem::take(&mut batch))
                        .map_err(|_| io::ErrorKind::BrokenPipe)?;
                }
                Ok(())
            });
            packed.map(|()| transfer)
        });
        while let Some(Batch { frames, entries, is_last }) = batches.recv().await {
            answers.allow_for(entries);
            if is_last {
                answers.transfer = packing.await??;
                return answers.finish(&frames).await;
            }
            answers.feed(&frames).await?;
        }
        packing.await?.map(drop).context("cannot read the input")
    }

    /// Makes a folder for `owner`, wherever it is. One that exists is left as it is.
    pub async fn provide_folder(&self, path: &[u8], owner: Option<String>) -> Result<()> {
        self.as_agent().perform("make", path, FileOperation::MakeFolder { owner }).await
    }

    /// Fetches a file or a folder. Nothing appears at `destination` until it is published.
    pub async fn copy_out(
        &self,
        path: &[u8],
        destination: Destination,
        limits: ExportLimits,
    ) -> Result<Staged> {
        let host_path = destination.path().to_owned();
        let screen = Screen::new(destination, limits)?;
        let files = self.as_agent().with_host_path(&host_path);
        Ok(self
            .receive_tree(files, path, FileOperation::Pack, screen, Screen::push)
            .await?
            .finish())
    }

    /// Adds to `builder` all that the guest has changed in its template.
    pub(crate) async fn add_changes(&self, builder: Builder) -> Result<Builder> {
        let (files, sink) = (self.as_agent(), Changes::new(builder));
        let changes = self.receive_tree(files, b"/", FileOperation::Changes, sink, Changes::push);
        Ok(changes.await?.into_builder())
    }

    async fn receive_tree<S: Send + 'static>(
        &self,
        files: Files<'_>,
        path: &[u8],
        operation: FileOperation,
        mut sink: S,
        push: fn(&mut S, Piece) -> Result<()>,
    ) -> Result<S> {
        let piece = |event| if let Event::Piece(piece) = event { Ok(piece) } else { Err(event) };
        let mut answers = files.begin("copy", path, operation, piece).await?;
        let mut transfer = answers.transfer.take();
        let (sender, mut pieces) = mpsc::channel(QUEUE);
        let storing = spawn_blocking(move || {
            while let Some(piece) = pieces.blocking_recv() {
                // The sink comes first, so that only sizes within its limits are ever hashed.
                push(&mut sink, Piece::clone(&piece))?;
                transfer.iter_mut().try_for_each(|transfer| transfer.follow(&piece))?;
            }
            anyhow::Ok((sink, transfer))
        });
        let received = async move {
            while let Some(piece) = answers.next().await? {
                let is_last = piece == Piece::End;
                // If the thread has given up, it says why.
                if sender.send(piece).await.is_err() || is_last {
                    return Ok(true);
                }
            }
            anyhow::Ok(false)
        };
        let received = received.await;
        let (sink, transfer) = storing.await?.map_err(|error| self.explain(error))?;
        ensure!(received?, "the guest's agent cut the copy short");
        transfer.map_or(Ok(()), Transfer::complete)?;
        Ok(sink)
    }

    /// With the agent's own rights, which in a microVM are root's.
    fn as_agent(&self) -> Files<'_> {
        Files::new(self, None)
    }
}
