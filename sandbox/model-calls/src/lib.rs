//! Reads a model API's reply as it goes by, for its model, its token counts and its tool calls.

mod summary;

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bellglass_audit::{Event, Log, Text};
use serde::Deserialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use self::summary::{Facts, name};

/// What all of a sandbox's calls may keep in memory together. Past it, a record is incomplete.
pub const BUDGET: usize = 32 << 20;

/// For one request, one reply, or one event of a stream.
const LONGEST_DOCUMENT: usize = 8 << 20;

/// Bytes that count against the budget. Once some did not fit, it holds none.
struct Hoard {
    bytes: Option<Vec<u8>>,
    budget: Arc<Semaphore>,
    room: Option<OwnedSemaphorePermit>,
}

impl Hoard {
    fn new(budget: &Arc<Semaphore>) -> Self {
        Self { bytes: Some(Vec::new()), budget: budget.clone(), room: None }
    }

    fn push(&mut self, more: &[u8]) {
        let room = u32::try_from(more.len())
            .ok()
            .and_then(|len| self.budget.clone().try_acquire_many_owned(len).ok());
        match (&mut self.bytes, room) {
            (Some(bytes), Some(mut room)) if bytes.len() + more.len() <= LONGEST_DOCUMENT => {
                bytes.extend(more);
                self.room.take().into_iter().for_each(|earlier| room.merge(earlier));
                self.room = Some(room);
            }
            _ => (self.bytes, self.room) = (None, None),
        }
    }

    fn take(&mut self) -> Option<Vec<u8>> {
        mem::replace(self, Self::new(&self.budget)).bytes
    }
}

/// The request's body, which names the model if the reply does not.
#[derive(Clone)]
pub struct Prompt(Arc<Mutex<Hoard>>);

impl Prompt {
    pub fn push(&self, bytes: &[u8]) {
        self.buffer().push(bytes);
    }

    fn buffer(&self) -> MutexGuard<'_, Hoard> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Skips the rest, which as a tree could take many times its size.
    fn model(&self) -> Option<Text> {
        #[derive(Deserialize)]
        struct Request {
            model: String,
        }
        let Request { model } = serde_json::from_slice(&self.buffer().take()?).ok()?;
        name(&model.into())
    }
}

/// Is recorded when dropped, however it ends.
pub struct Call {
    log: Log,
    connection: u64,
    host: Text,
    path: Text,
    began: Instant,
    prompt: Prompt,
    /// 0 until there is a reply.
    status: u16,
    streamed: bool,
    /// The reply so far, or a stream's present line.
    document: Hoard,
    facts: Facts,
}

impl Call {
    pub fn begin(
        log: Log,
        budget: &Arc<Semaphore>,
        connection: u64,
        host: String,
        path: String,
    ) -> Self {
        Self {
            log,
            connection,
            host: host.into(),
            path: path.into(),
            began: Instant::now(),
            prompt: Prompt(Arc::new(Mutex::new(Hoard::new(budget)))),
            status: 0,
            streamed: false,
            document: Hoard::new(budget),
            facts: Facts::default(),
        }
    }

    pub fn prompt(&self) -> Prompt {
        self.prompt.clone()
    }

    pub fn replied(&mut self, status: u16, content_type: Option<&[u8]>) {
        let content_type = content_type.map(<[u8]>::to_ascii_lowercase);
        self.streamed = content_type.is_some_and(|kind| kind.starts_with(b"text/event-stream"));
        self.status = status;
    }

    pub fn push(&mut self, bytes: &[u8]) {
        if !self.streamed {
            return self.document.push(bytes);
        }
        // Both formats put each event's data on one line.
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.document.push(part);
            if part.ends_with(b"\n") {
                self.read_document();
            }
        }
    }

    pub fn finish(mut self) {
        self.read_document();
    }

    fn read_document(&mut self) {
        let Some(document) = self.document.take() else { return self.facts.has_gaps = true };
        let document = document.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&document);
        let json = if self.streamed { document.strip_prefix(b"data:") } else { Some(document) };
        match json.map(<[u8]>::trim_ascii) {
            None => {}
            Some(b"[DONE]") => self.facts.read_done(),
            Some(json) => match serde_json::from_slice(json) {
                Ok(event) if self.streamed => self.facts.read_event(&event),
                Ok(reply) => self.facts.read_reply(&reply),
                Err(_) => self.facts.has_gaps = true,
            },
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let mut facts = mem::take(&mut self.facts);
        let tokens = facts.tokens();
        // The call has been made, so there is nothing left to refuse if the log fails.
        let _ = self.log.write(Event::ModelCall {
            connection: self.connection,
            model: facts.model.take().or_else(|| self.prompt.model()),
            host: mem::take(&mut self.host),
            path: mem::take(&mut self.path),
            status: self.status,
            format: facts.vendor().map(str::to_owned),
            streamed: self.streamed,
            complete: facts.is_complete() && (200..300).contains(&self.status),
            input_tokens: tokens.input,
            output_tokens: tokens.output,
            cache_read_tokens: tokens.cache_read,
            cache_write_tokens: tokens.cache_write,
            tool_calls: facts.into_tool_calls(),
            duration_us: self.began.elapsed().as_micros().try_into().unwrap_or(u64::MAX),
        });
    }
}
