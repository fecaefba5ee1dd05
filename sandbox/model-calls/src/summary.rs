//! Gathers the model, the token counts and the tool calls from a reply in OpenAI's chat or responses
//! format, or in Anthropic's messages format.

use std::borrow::Cow;
use std::collections::BTreeMap;

use bellglass_audit::{Text, ToolCall};
use serde_json::Value;

const MAX_TOOL_CALLS: usize = 64;
const LONGEST_ARGUMENTS: usize = 16 << 10;
const LONGEST_NAME: usize = 1024;

/// The items of a response that call a tool, beside those whose type ends in `_call`.
const OTHER_CALLS: [&str; 2] = ["program", "mcp_approval_request"];

/// The items that call none, beside those whose type ends in `_output`.
const NOT_CALLS: [&str; 6] = [
    "message",
    "reasoning",
    "compaction",
    "additional_tools",
    "mcp_list_tools",
    "mcp_approval_response",
];

/// The fields of a built-in tool's item that identify the call or hold its result. Each such tool
/// has fields of its own for what the model asked, such as `action`, `operation` or `code`.
const NOT_ARGUMENTS: [&str; 12] = [
    "type",
    "id",
    "call_id",
    "name",
    "status",
    "created_by",
    "fingerprint",
    "result",
    "results",
    "output",
    "outputs",
    "error",
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Chat,
    Responses,
    Messages,
}

/// A tool call's choice, and its place within that.
type Place = (u64, u64);

/// The place within a choice of the older `function_call`, which has no index.
const FUNCTION_CALL: u64 = u64::MAX;

#[derive(Clone, Copy, Default)]
pub struct Tokens {
    /// The whole prompt, with what was read from the cache or written to it.
    pub input: Option<u64>,
    pub output: Option<u64>,
    pub cache_read: Option<u64>,
    pub cache_write: Option<u64>,
}

#[derive(Default)]
pub struct Facts {
    pub model: Option<Text>,
    format: Option<Format>,
    /// The counts as the server gave them.
    usage: Tokens,
    tools: BTreeMap<Place, Tool>,
    has_end: bool,
    /// Whether a part of the reply was not understood or not kept, or reported a failure.
    pub has_gaps: bool,
}

struct Tool {
    call: ToolCall,
    /// Whether its arguments came with its start, and give way to any that are streamed.
    is_provisional: bool,
}

impl Facts {
    /// Takes a reply that was not streamed.
    pub fn read_reply(&mut self, reply: &Value) {
        self.read_object(reply);
        // A response that is made in the background is returned before it is done.
        self.has_end = matches!(reply["status"].as_str(), None | Some("completed" | "incomplete"));
    }

    /// Takes one event of a stream.
    pub fn read_event(&mut self, event: &Value) {
        let place = (0, event["index"].as_u64().unwrap_or(0));
        match event["type"].as_str() {
            None => self.read_object(event),
            Some("error") => self.has_gaps = true,

            Some("message_start") => self.read_object(&event["message"]),
            Some("content_block_start") => self.read_block(place, &event["content_block"]),
            Some("content_block_delta") => {
                if let Some(more) = event["delta"]["partial_json"].as_str() {
                    self.has_gaps |= !self.tools.contains_key(&place);
                    self.add_to_tool(place, &Value::Null, more);
                }
            }
            Some("message_delta") => self.read_usage(&event["usage"]),
            Some("message_stop") => self.has_end = true,

            Some("response.output_item.done") => {
                self.read_item(event["output_index"].as_u64().unwrap_or(0), &event["item"]);
            }
            Some("response.created") => self.read_object(&event["response"]),
            Some(kind @ ("response.completed" | "response.incomplete" | "response.failed")) => {
                self.read_object(&event["response"]);
                self.has_end = kind != "response.failed";
            }
            // The other events carry text, or parts of an item that comes again whole.
            Some(_) => {}
        }
    }

    /// Takes the line `[DONE]`, with which only a chat stream ends.
    pub fn read_done(&mut self) {
        self.has_end |= self.format == Some(Format::Chat);
    }

    pub fn vendor(&self) -> Option<&'static str> {
        self.format.map(|format| if format == Format::Messages { "anthropic" } else { "openai" })
    }

    pub fn is_complete(&self) -> bool {
        self.format.is_some() && self.has_end && !self.has_gaps
    }

    pub fn tokens(&self) -> Tokens {
        let mut tokens = self.usage;
        // Anthropic counts cached tokens apart from the input, and OpenAI as a part of it.
        if self.format == Some(Format::Messages) {
            let cached = [tokens.cache_read, tokens.cache_write].into_iter().flatten();
            tokens.input = tokens.input.map(|uncached| cached.fold(uncached, u64::saturating_add));
        }
        tokens
    }

    pub fn into_tool_calls(self) -> Vec<ToolCall> {
        self.tools.into_values().map(|tool| tool.call).collect()
    }

    /// Takes a message, a response, a completion or a chunk of one.
    fn read_object(&mut self, object: &Value) {
        self.model = name(&object["model"]).or(self.model.take());
        self.has_gaps |= !object["error"].is_null();
        let kind = text(&object["object"]);
        let is_embeddings = kind == "list" && object["usage"]["prompt_tokens"].is_u64();
        if object["type"] == "message" && object["content"].is_array() {
            self.format = Some(Format::Messages);
            for (index, block) in items(&object["content"]) {
                self.read_block((0, index), block);
            }
        } else if kind.starts_with("response") && object["output"].is_array() {
            self.format = Some(Format::Responses);
            for (index, item) in items(&object["output"]) {
                self.read_item(index, item);
            }
        } else if object["choices"].is_array() || is_embeddings {
            self.format = Some(Format::Chat);
            for (index, choice) in items(&object["choices"]) {
                self.read_choice(choice["index"].as_u64().unwrap_or(index), choice);
            }
        } else {
            self.has_gaps = true;
            return;
        }
        self.read_usage(&object["usage"]);
    }

    /// A stream's counts are cumulative, so a later one replaces an earlier.
    fn read_usage(&mut self, usage: &Value) {
        let count =
            |places: &[&str]| places.iter().find_map(|place| usage.pointer(place)?.as_u64());
        let cache_read = count(&[
            "/cache_read_input_tokens",
            "/input_tokens_details/cached_tokens",
            "/prompt_tokens_details/cached_tokens",
        ]);
        let cache_write = count(&[
            "/cache_creation_input_tokens",
            "/input_tokens_details/cache_write_tokens",
            "/prompt_tokens_details/cache_write_tokens",
        ]);
        self.usage = Tokens {
            input: count(&["/input_tokens", "/prompt_tokens"]).or(self.usage.input),
            output: count(&["/output_tokens", "/completion_tokens"]).or(self.usage.output),
            cache_read: cache_read.or(self.usage.cache_read),
            cache_write: cache_write.or(self.usage.cache_write),
        };
    }

    /// Takes a block of Anthropic's. In a stream, its `input` is whole or an empty object.
    fn read_block(&mut self, place: Place, block: &Value) {
        if text(&block["type"]).ends_with("tool_use") {
            self.add_to_tool(place, &block["name"], &spell(&block["input"]));
            if let Some(tool) = self.tools.get_mut(&place) {
                tool.is_provisional = true;
            }
        }
    }

    fn read_choice(&mut self, number: u64, choice: &Value) {
        let message = choice.get("delta").filter(|it| it.is_object()).unwrap_or(&choice["message"]);
        for (index, call) in items(&message["tool_calls"]) {
            let place = (number, call["index"].as_u64().unwrap_or(index));
            let (function, custom) = (&call["function"], &call["custom"]);
            if custom.is_object() {
                self.add_to_tool(place, &custom["name"], &spell(&custom["input"]));
            } else {
                self.has_gaps |= !function.is_object() && !self.tools.contains_key(&place);
                self.add_to_tool(place, &function["name"], &spell(&function["arguments"]));
            }
        }
        let function = &message["function_call"];
        if function.is_object() {
            let place = (number, FUNCTION_CALL);
            self.add_to_tool(place, &function["name"], &spell(&function["arguments"]));
        }
    }

    /// A stream gives each item when it is done, and may give them all again at its end.
    fn read_item(&mut self, index: u64, item: &Value) {
        let kind = text(&item["type"]);
        if !kind.ends_with("_call") && !OTHER_CALLS.contains(&kind) {
            // An item of an unknown type may be a call.
            self.has_gaps |= !kind.ends_with("_output") && !NOT_CALLS.contains(&kind);
            return;
        }
        let arguments =
            item.get("arguments").or(item.get("input")).map(spell).unwrap_or_else(|| {
                let fields = item.as_object().into_iter().flatten();
                let asked = fields.filter(|(name, _)| !NOT_ARGUMENTS.contains(&name.as_str()));
                let asked = Value::from_iter(asked.map(|(name, value)| (name, value.clone())));
                asked.to_string().into()
            });
        self.tools.remove(&(0, index));
        self.add_to_tool((0, index), item.get("name").unwrap_or(&item["type"]), &arguments);
    }

    fn add_to_tool(&mut self, place: Place, called: &Value, more: &str) {
        if self.tools.len() == MAX_TOOL_CALLS && !self.tools.contains_key(&place) {
            self.has_gaps = true;
            return;
        }
        let tool = self.tools.entry(place).or_insert_with(|| Tool {
            call: ToolCall { name: Text::default(), arguments: Some(Text::default()) },
            is_provisional: false,
        });
        if let Some(name) = name(called) {
            tool.call.name = name;
        }
        if tool.is_provisional && !more.is_empty() {
            tool.call.arguments = Some(Text::default());
            tool.is_provisional = false;
        }
        // All or nothing: a cut could leave half of a secret, which would not be recognised.
        tool.call.arguments.take_if(|so_far| so_far.0.len() + more.len() > LONGEST_ARGUMENTS);
        match &mut tool.call.arguments {
            Some(so_far) => so_far.0.extend(more.bytes()),
            None => self.has_gaps = true,
        }
    }
}

/// The name of a model or a tool, if `value` is one.
pub fn name(value: &Value) -> Option<Text> {
    value.as_str().filter(|name| (1..=LONGEST_NAME).contains(&name.len())).map(Text::from)
}

fn items(array: &Value) -> impl Iterator<Item = (u64, &Value)> {
    (0..).zip(array.as_array().into_iter().flatten())
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Gives arguments as text: a string as it is, and any other value as JSON.
fn spell(arguments: &Value) -> Cow<'_, str> {
    match arguments {
        Value::Null => "".into(),
        Value::String(text) => text.into(),
        other => other.to_string().into(),
    }
}
