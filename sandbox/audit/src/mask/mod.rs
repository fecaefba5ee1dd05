//! Masks the credentials that URLs carry, in every record: their userinfo and their query values.
//!
//! This needs no knowledge of any secret. A command's output is masked as a stream, since a URL may
//! be cut anywhere between two records.

mod query;
mod userinfo;

use std::collections::BTreeMap;
use std::mem;

use serde_json::Value;

use self::query::QueryMask;
use self::userinfo::UserinfoMask;
use crate::fields::Texts;
use crate::{Event, Stream, Text};

const MASK: &[u8] = b"[REDACTED]";

/// The state of masking in one log, which its writer keeps between records.
#[derive(Default)]
pub struct Masker {
    /// The streams whose last record ended inside a URL, by their command.
    streams: BTreeMap<(u64, Stream), StreamMask>,
}

#[derive(Default, PartialEq)]
struct StreamMask {
    userinfo: UserinfoMask,
    query: QueryMask,
}

impl Masker {
    /// Adds the masked `event` to `out`, after any output that was held back and must precede it.
    pub fn mask(&mut self, mut event: Event, out: &mut Vec<Event>) {
        match &mut event {
            Event::Output { command, stream, data, source } if !data.0.is_empty() => {
                let mut mask = self.streams.remove(&(*command, *stream)).unwrap_or_default();
                mask.userinfo.push(&mut data.0);
                mask.query.push(&mut data.0);
                if mask != StreamMask::default() {
                    self.streams.insert((*command, *stream), mask);
                }
                if data.0.is_empty() && source.is_none() {
                    return;
                }
            }
            Event::CommandEnded { command, status, .. } => {
                self.flush(Some(*command), status.is_none(), out);
            }
            Event::OutputCapped { command } => self.flush(Some(*command), true, out),
            Event::Paused | Event::Ended { .. } => self.flush(None, true, out),
            Event::ProgramStarted { argv, argv_cut: true, .. } => {
                if let Some(Text(last)) = argv.last_mut() {
                    let mut mask = UserinfoMask::default();
                    mask.push(last);
                    last.extend(mask.finish(true));
                }
            }
            Event::Request { path, .. }
            | Event::PortRequested { path, .. }
            | Event::ModelCall { path, .. } => query::mask_request_target(&mut path.0),
            _ => {}
        }
        let Texts { names, others } = event.texts();
        for text in names.into_iter().chain(others) {
            mask_urls(&mut text.0);
        }
        if let Some(policy) = event.policy() {
            mask_json(policy);
        }
        out.push(event);
    }

    /// Returns all output that is held back, for a writer that leaves while its commands run on.
    pub fn cut_streams(&mut self) -> Vec<Event> {
        let mut rest = Vec::new();
        self.flush(None, true, &mut rest);
        rest
    }

    /// Adds to `out` what is held back of one command's output, or of every command's. `is_cut`
    /// says that the output would have gone on.
    fn flush(&mut self, only: Option<u64>, is_cut: bool, out: &mut Vec<Event>) {
        let is_meant = |command: u64| only.is_none_or(|only| only == command);
        let finished = self.streams.extract_if(.., |(command, _), _| is_meant(*command));
        for ((command, stream), mut mask) in finished {
            let mut rest = mask.userinfo.finish(is_cut);
            mask.query.push(&mut rest);
            if !rest.is_empty() {
                out.push(Event::Output { command, stream, data: Text(rest), source: None });
            }
        }
    }
}

/// Masks the userinfo and the query values of the URLs in a text that is whole.
pub fn mask_urls(text: &mut Vec<u8>) {
    // Most texts have no URL, and cost only this search.
    if memchr::memchr2(b'@', b'=', text).is_some() {
        userinfo::mask_whole(text);
        QueryMask::default().push(text);
    }
}

fn mask_json(value: &mut Value) {
    match value {
        Value::String(text) => {
            let mut bytes = mem::take(text).into_bytes();
            mask_urls(&mut bytes);
            *text = String::from_utf8_lossy(&bytes).into_owned();
        }
        Value::Array(items) => items.iter_mut().for_each(mask_json),
        Value::Object(fields) => fields.values_mut().for_each(mask_json),
        _ => {}
    }
}

/// Returns whether a byte ends a word, and with it any URL.
fn is_blank(byte: u8) -> bool {
    byte == b' ' || byte.is_ascii_control()
}

/// Returns whether a byte is one of those that text puts around a URL.
fn is_quote(byte: u8) -> bool {
    matches!(byte, b'"' | b'\'' | b'`' | b'<' | b'>')
}

#[cfg(test)]
mod tests;
