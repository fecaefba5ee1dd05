//! Masks the value of each `?name=value` and `&name=value`.
//!
//! No scheme or host is asked for, so the request line that a client prints, and a file that is
//! named after its URL, are masked too.

use memchr::{memchr, memchr2};

use super::{MASK, is_blank, is_quote};

/// The state of masking queries in a stream: where in a query the last byte was. No byte is ever
/// held back.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum QueryMask {
    #[default]
    Outside,
    BeforeName,
    InName,
    BeforeValue,
    InValue,
}

impl QueryMask {
    /// Masks the next part of a stream in place.
    pub fn push(&mut self, part: &mut Vec<u8>) {
        if *self == Self::Outside && memchr2(b'?', b'&', part).is_none() {
            return;
        }
        let mut masked = Vec::with_capacity(part.len());
        for &byte in part.iter() {
            let next = self.after(byte);
            match (*self, next) {
                (Self::InValue, Self::InValue) => {}
                (_, Self::InValue) => masked.extend(MASK),
                _ => masked.push(byte),
            }
            *self = next;
        }
        *part = masked;
    }

    fn after(self, byte: u8) -> Self {
        match (self, byte) {
            (_, b'&') | (Self::Outside, b'?') => Self::BeforeName,
            (Self::Outside, _) | (Self::BeforeName, b'=') => Self::Outside,
            _ if is_blank(byte) || is_quote(byte) => Self::Outside,
            // In JSON or a shell, a backslash begins an escaped quote, line ending or ampersand.
            (Self::BeforeValue | Self::InValue, b'\\') => Self::InName,
            (Self::BeforeValue | Self::InValue, _) => Self::InValue,
            (Self::InName, b'=') => Self::BeforeValue,
            (Self::BeforeName | Self::InName, _) => Self::InName,
        }
    }
}

/// Masks the query of an HTTP request's target. That is known to be a URL to its last byte, so
/// only `&` ends a value.
pub fn mask_request_target(target: &mut Vec<u8>) {
    let Some(mark) = memchr(b'?', target) else { return };
    let query = target.split_off(mark + 1);
    for (index, parameter) in query.split(|byte| *byte == b'&').enumerate() {
        if index > 0 {
            target.push(b'&');
        }
        match memchr(b'=', parameter) {
            Some(equals) if equals + 1 < parameter.len() => {
                target.extend(&parameter[..=equals]);
                target.extend(MASK);
            }
            _ => target.extend(parameter),
        }
    }
}
