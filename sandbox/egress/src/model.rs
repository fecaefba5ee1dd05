//! Reads a model API's reply as it goes by, for its model, its token counts and its tool calls.

use std::collections::BTreeMap;
use std::mem;
use std::sync::{Arc, Mutex};

use bellglass_audit::{Event, Log, Text, ToolCall};
use hyper::header::CONTENT_TYPE;
use hyper::http::response::Parts;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::connection::Connection;
use crate::{lock, micros};

/// What all of a sandbox's calls may keep in memory together. Past it, a record is incomplete.
pub const BUDGET: usize = 32 << 20;

/// For one request, one reply, or one event of a stream.
const LONGEST_DOCUMENT: usize = 8 << 20;

const MAX_TOOL_CALLS: usize = 64;
const LONGEST_ARGUMENTS: usize = 16 << 10;
const LONGEST_NAME: usize = 1024;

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
        lock(&self.0).push(bytes);
    }

    /// Skips the rest, which as a tree could take many times its size.
    fn model(&self) -> Option<Text> {
        #[derive(Deserialize)]
        struct Request {
            model: String,
        }
        let Request { model } = serde_json::from_slice(&lock(&self.0).take()?).ok()?;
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
    pub fn begin(Connection { gate, id, target, .. }: &Connection, path: String) -> Self {
        Self {
            log: gate.log.clone(),
            connection: *id,
            host: target.host.to_string().into(),
            path: path.into(),
            began: Instant::now(),
            prompt: Prompt(Arc::new(Mutex::new(Hoard::new(&gate.model_budget)))),
            status: 0,
            streamed: false,
            document: Hoard::new(&gate.model_budget),
            facts: Facts::default(),
        }
    }

    pub fn prompt(&self) -> Prompt {
        self.prompt.clone()
    }

    pub fn replied(&mut self, head: &Parts) {
        let kind = head.headers.get(CONTENT_TYPE).map(|kind| kind.as_bytes().to_ascii_lowercase());
        self.streamed = kind.is_some_and(|kind| kind.starts_with(b"text/event-stream"));
        self.status = head.status.as_u16();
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
        let json =
            if self.streamed { document.strip_prefix(b"data:") } else { Some(&document[..]) };
        match json.map(<[u8]>::trim_ascii) {
            None => {}
            Some(b"[DONE]") => self.facts.has_end = true,
            Some(json) => match serde_json::from_slice(json) {
                Ok(value) => {
                    self.facts.read(&value);
                    self.facts.has_end |= !self.streamed;
                }
                Err(_) => self.facts.has_gaps = true,
            },
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let Facts { format, model, tokens, tools, has_end, has_gaps } = mem::take(&mut self.facts);

        let [input_tokens, output_tokens, cache_read_tokens, cache_write_tokens] = tokens;
        // A log that refuses it ends the sandbox.
        let _ = self.log.write(Event::ModelCall {
            connection: self.connection,
            model: model.or_else(|| self.prompt.model()),
            host: mem::take(&mut self.host),
            path: mem::take(&mut self.path),
            status: self.status,
            format: format.map(str::to_owned),
            streamed: self.streamed,
            complete: has_end && !has_gaps,
            input_tokens,
            output_tokens,
            cache_read_tokens,
            cache_write_tokens,
            tool_calls: tools.into_values().collect(),
            duration_us: micros(self.began.elapsed()),
        });
    }
}

#[derive(Default)]
struct Facts {
    format: Option<&'static str>,
    model: Option<Text>,
    /// In, out, read from the cache and written to it.
    tokens: [Option<u64>; 4],
    /// By choice, and by place within that.
    tools: BTreeMap<(u64, u64), ToolCall>,
    has_end: bool,
    has_gaps: bool,
}

/// Where each count may be within `usage`.
const COUNTS: [&[&str]; 4] = [
    &["/input_tokens", "/prompt_tokens"],
    &["/output_tokens", "/completion_tokens"],
    &[
        "/cache_read_input_tokens",
        "/input_tokens_details/cached_tokens",
        "/prompt_tokens_details/cached_tokens",
    ],
    &["/cache_creation_input_tokens"],
];

impl Facts {
    /// Takes a whole reply, or one event of a stream.
    fn read(&mut self, value: &Value) {
        self.model = name(&value["model"]).or(self.model.take());
        for (count, places) in self.tokens.iter_mut().zip(COUNTS) {
            *count =
                places.iter().find_map(|place| value["usage"].pointer(place)?.as_u64()).or(*count);
        }
        let place = (0, value["index"].as_u64().unwrap_or(0));
        match value["type"].as_str().unwrap_or_default() {
            "message" => {
                self.format = Some("anthropic");
                for (index, block) in
                    items(&value["content"]).filter(|(_, block)| is_tool_use(block))
                {
                    self.add_tool((0, index), &block["name"], &block["input"].to_string());
                }
            }
            "message_start" => self.read(&value["message"]),
            "content_block_start" if is_tool_use(&value["content_block"]) => {
                self.add_tool(place, &value["content_block"]["name"], "");
            }
            "content_block_delta" if self.tools.contains_key(&place) => {
                self.add_tool(place, &Value::Null, text(&value["delta"]["partial_json"]));
            }
            "message_stop" => self.has_end = true,
            "response.created" => self.read(&value["response"]),
            "response.output_item.done" => {
                self.read_item(value["output_index"].as_u64().unwrap_or(0), &value["item"]);
            }
            "response.completed" | "response.incomplete" | "response.failed" => {
                self.read(&value["response"]);
                self.has_end = true;
            }
            _ if value["object"].is_string() || value["choices"].is_array() => {
                self.read_openai(value)
            }
            _ => {}
        }
    }

    fn read_openai(&mut self, value: &Value) {
        self.format = Some("openai");
        for (number, choice) in items(&value["choices"]) {
            let message = choice.get("delta").unwrap_or(&choice["message"]);
            for (index, call) in items(&message["tool_calls"]) {
                let place = (
                    choice["index"].as_u64().unwrap_or(number),
                    call["index"].as_u64().unwrap_or(index),
                );
                let tool = call.get("function").unwrap_or(&call["custom"]);
                self.add_tool(place, &tool["name"], arguments(tool));
            }
        }
        items(&value["output"]).for_each(|(index, item)| self.read_item(index, item));
    }

    /// A stream gives each item when it is done, and may give them all again at its end.
    fn read_item(&mut self, index: u64, item: &Value) {
        if text(&item["type"]).ends_with("_call") {
            self.tools.remove(&(0, index));
            self.add_tool((0, index), item.get("name").unwrap_or(&item["type"]), arguments(item));
        }
    }

    fn add_tool(&mut self, place: (u64, u64), called: &Value, more: &str) {
        if self.tools.len() == MAX_TOOL_CALLS && !self.tools.contains_key(&place) {
            return self.has_gaps = true;
        }
        let empty = || ToolCall { arguments: Some(Text::default()), ..ToolCall::default() };
        let tool = self.tools.entry(place).or_insert_with(empty);
        tool.name = name(called).unwrap_or(mem::take(&mut tool.name));
        // All or nothing: a cut could leave half of a secret, which would not be recognised.
        tool.arguments.take_if(|so_far| so_far.0.len() + more.len() > LONGEST_ARGUMENTS);
        tool.arguments.iter_mut().for_each(|so_far| so_far.0.extend(more.bytes()));
    }
}

fn items(array: &Value) -> impl Iterator<Item = (u64, &Value)> {
    (0..).zip(array.as_array().into_iter().flatten())
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn name(value: &Value) -> Option<Text> {
    value.as_str().filter(|name| (1..=LONGEST_NAME).contains(&name.len())).map(Text::from)
}

fn arguments(tool: &Value) -> &str {
    text(tool.get("arguments").unwrap_or(&tool["input"]))
}

fn is_tool_use(block: &Value) -> bool {
    text(&block["type"]).ends_with("tool_use")
}
