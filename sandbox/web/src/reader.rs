//! Shares the reading of audit logs between the projects that watch them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use bellglass_http::{ApiError, ApiResult};
use bellglass_node::{Caller, SandboxService};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;

const MAX_STREAMS: usize = 16;

/// How many logs are read at once, for all projects together. Each reading may hold a huge line.
const MAX_READINGS: usize = 2;

static READINGS: Semaphore = Semaphore::const_new(MAX_READINGS);

/// A request of the page's that has been authenticated. A handler finds it in the extensions.
#[derive(Clone)]
pub struct Viewer {
    pub service: Arc<SandboxService>,
    pub caller: Caller,
    pub reader: Arc<Reader>,
    /// The path as the client sent it.
    pub path: String,
}

/// The reader of each project, by its name.
#[derive(Default)]
pub struct Readers(Mutex<HashMap<String, Arc<Reader>>>);

/// A project's share of the reading of logs.
pub struct Reader {
    streams: Arc<Semaphore>,
    /// A line may be huge, so a project reads one log at a time.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Readers {
    /// Returns a project's reader.
    pub fn of(&self, project: &str) -> Arc<Reader> {
        let new = || {
            Arc::new(Reader { streams: Semaphore::new(MAX_STREAMS).into(), turn: Arc::default() })
        };
        let mut readers = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        readers.entry(project.to_owned()).or_insert_with(new).clone()
    }
}

impl Reader {
    /// Takes a place for one more open log.
    pub fn reserve_stream(&self) -> ApiResult<OwnedSemaphorePermit> {
        self.streams.clone().try_acquire_owned().map_err(|_| {
            ApiError::overloaded(format!("the project has its limit of {MAX_STREAMS} logs open"))
        })
    }

    /// Does `work` on a blocking thread. It keeps its turn even if its client leaves.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.turn.clone().lock_owned().await;
        let reading = READINGS.acquire().await?;
        spawn_blocking(move || (work(), turn, reading).0).await?
    }
}
