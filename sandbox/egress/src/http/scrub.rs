//! Keeps secrets' values out of replies.
//!
//! In a server's own words, a value becomes stars. A file is never changed, since a value may be in
//! it by chance and stars would corrupt it unseen. Its download is cut instead.

use std::mem;

use bellglass_policy::Target;
use bellglass_secrets::Redacting;
use hyper::StatusCode;
use hyper::header::{
    CONTENT_DISPOSITION, CONTENT_RANGE, CONTENT_TYPE, ETAG, HeaderMap, HeaderValue,
};
use hyper::http::response::Parts;

use super::grpc;
use crate::stop::Stop;

/// The most gzip that may wait behind what could be the start of a value.
const MAX_WITHHELD: usize = 1 << 20;

pub enum Scrub {
    Text(Redacting),
    Messages(grpc::Scrubber),
    File(Verbatim),
}

pub struct Verbatim {
    scrub: Redacting,
    from: Target,
    /// What has gone into `scrub`, and has not come out yet.
    unchecked: Vec<u8>,
    /// For a file in gzip, the packed bytes that have not been passed on yet.
    withheld: Option<Vec<u8>>,
}

impl Scrub {
    pub fn for_reply(head: &Parts, scrub: Redacting, is_gzip: bool, from: &Target) -> Self {
        if grpc::has_messages(&media_type(&head.headers)) {
            Self::Messages(grpc::Scrubber::new(scrub))
        } else if is_file(head) {
            let withheld = is_gzip.then(Vec::new);
            Self::File(Verbatim { scrub, from: from.clone(), unchecked: Vec::new(), withheld })
        } else {
            Self::Text(scrub)
        }
    }

    /// Whether the guest gets the body as the server sent it, packed or not.
    pub fn is_verbatim(&self) -> bool {
        matches!(self, Self::File(_))
    }

    /// Takes a piece as the server `sent` it and unpacked, and returns what the guest may have.
    pub fn push(&mut self, sent: &[u8], plain: &[u8], is_last: bool) -> Result<Vec<u8>, Stop> {
        match self {
            Self::Text(scrub) => Ok(scrub.scrub_chunk(plain, is_last)),
            Self::Messages(scrubber) => scrubber.push(plain, is_last),
            Self::File(verbatim) => verbatim.push(sent, plain, is_last),
        }
    }
}

impl Verbatim {
    fn push(&mut self, sent: &[u8], plain: &[u8], is_last: bool) -> Result<Vec<u8>, Stop> {
        let Self { scrub, from, unchecked, withheld } = self;
        let checked = scrub.scrub_chunk(plain, is_last);
        unchecked.extend(plain);
        if !unchecked.starts_with(&checked) {
            return Err(Stop::denied(format!(
                "a file from {from} holds a secret's value, so its download was cut. \
                 A short value can be in a large file by chance; a longer one cannot"
            )));
        }
        unchecked.drain(..checked.len());
        let Some(withheld) = withheld else { return Ok(checked) };
        withheld.extend(sent);
        if unchecked.is_empty() && (is_last || !plain.is_empty()) {
            return Ok(mem::take(withheld));
        }
        if withheld.len() > MAX_WITHHELD {
            return Err(Stop::Reported(format!(
                "a file from {from} cannot be checked for secrets"
            )));
        }
        Ok(Vec::new())
    }
}

pub fn scrub_headers(headers: &mut HeaderMap, scrub: &mut Redacting) {
    for value in headers.values_mut() {
        let scrubbed = scrub.scrub_chunk(value.as_bytes(), true);
        *value = HeaderValue::from_bytes(&scrubbed).expect("stars are fit for a header");
    }
}

/// `Content-Type` in lower case and without its parameters, or else an empty string.
pub fn media_type(headers: &HeaderMap) -> String {
    let whole = headers.get(CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default();
    whole.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}

/// Whether the reply is not text, or its head promises exact bytes.
fn is_file(Parts { status, headers, .. }: &Parts) -> bool {
    let kind = media_type(headers);
    let is_text = kind.is_empty()
        || kind.starts_with("text/")
        || kind.contains("json")
        || ["xml", "javascript", "urlencoded"].iter().any(|end| kind.ends_with(end));
    let is_exact = headers.get(ETAG).is_some_and(|tag| !tag.as_bytes().starts_with(b"W/"))
        || headers.contains_key(CONTENT_RANGE)
        || headers.contains_key(CONTENT_DISPOSITION);
    matches!(*status, StatusCode::OK | StatusCode::PARTIAL_CONTENT) && (is_exact || !is_text)
}
