//! A cell's events. Each is a line of JSON.

use std::mem;

use bellglass_audit::Timestamp;
use bellglass_protocol::Stream;
use hyper::body::Bytes;
use serde::Deserialize;
use serde_json::json;

/// Python's SDK ends a line at each of these too, and JSON lets a string hold them bare.
const OTHER_LINE_ENDS: [(char, &str); 3] =
    [('\u{85}', "\\u0085"), ('\u{2028}', "\\u2028"), ('\u{2029}', "\\u2029")];

/// What the host needs of one. The rest is skipped, so a large one takes no more than its own size.
#[derive(Debug, PartialEq, Deserialize)]
pub struct Event {
    #[serde(rename = "type")]
    pub kind: Kind,
    pub pid: Option<u32>,
    pub text: Option<String>,
    pub name: Option<String>,
    pub value: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Started,
    NumberOfExecutions,
    Stdout,
    Stderr,
    Result,
    Error,
    End,
}

/// Cuts a stream into its lines.
#[derive(Default)]
pub struct Lines {
    begun: Vec<u8>,
    unread: Bytes,
}

impl Lines {
    /// Only once [`Lines::pop`] has given nothing.
    pub fn push(&mut self, bytes: Bytes) {
        self.unread = bytes;
    }

    pub fn pop(&mut self) -> Option<Vec<u8>> {
        let end = self.unread.iter().position(|byte| *byte == b'\n');
        let taken = self.unread.split_to(end.map_or(self.unread.len(), |end| end + 1));
        self.begun.extend_from_slice(&taken);
        end.map(|_| mem::take(&mut self.begun))
    }

    /// The length of the line that has not ended yet.
    pub fn held(&self) -> usize {
        self.begun.len()
    }
}

/// Makes valid JSON one line to every SDK.
pub fn line(json: &str) -> Bytes {
    // In valid JSON that can only be white space.
    let mut line = json.trim().replace('\r', " ");
    for (end, escaped) in OTHER_LINE_ENDS {
        if line.contains(end) {
            line = line.replace(end, escaped);
        }
    }
    (line + "\n").into()
}

pub fn output(stream: Stream, text: &str) -> Bytes {
    let kind = if stream == Stream::Stdout { "stdout" } else { "stderr" };
    line(&json!({ "type": kind, "text": text, "timestamp": Timestamp::now().0 }).to_string())
}

pub fn error(name: &str, value: &str) -> Bytes {
    line(&json!({ "type": "error", "name": name, "value": value, "traceback": "" }).to_string())
}

/// The SDKs skip a type that they do not know, but fail on an empty line.
pub fn keep_alive() -> Bytes {
    line(r#"{"type":"keepalive"}"#)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn output_comes_out_whole_wherever_the_stream_is_cut(
            texts in prop::collection::vec("(.|[\r\n\u{85}\u{2028}\u{2029}\u{1c}])*", 0..8),
            size in 1..40usize,
        ) {
            let stream = Vec::from_iter(texts.iter().flat_map(|text| output(Stream::Stderr, text)));
            let (mut lines, mut found) = (Lines::default(), Vec::new());
            for part in stream.chunks(size) {
                lines.push(Bytes::copy_from_slice(part));
                while let Some(line) = lines.pop() {
                    let line = String::from_utf8(line).unwrap();
                    let ends = ['\r', '\n', '\u{1c}', '\u{85}', '\u{2028}', '\u{2029}'];
                    prop_assert_eq!(line.find(ends), Some(line.len() - 1));
                    found.extend(serde_json::from_str::<Event>(&line).unwrap().text);
                }
            }
            prop_assert_eq!((found, lines.held()), (texts, 0));
        }
    }
}
