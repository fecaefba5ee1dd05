//! Masks what stands between a URL's `://` and `@`.
//!
//! The user is masked with the password, since many services take a token as the user.

use std::mem;

use memchr::{memchr, memmem, memrchr};

use super::{MASK, is_blank, is_quote};

const SEPARATOR: &[u8] = b"://";

/// How far after `://` an `@` is looked for, and so the most that a stream holds back.
const LONGEST_USERINFO: usize = 8 << 10;

/// The state of masking userinfo in a stream. Only an `@` tells a password from a host, so when a
/// part ends before that is known, what follows its last `://` is held back for the next part.
#[derive(Default, PartialEq)]
pub struct UserinfoMask {
    /// The end of the stream, from the start of a `://` that may be unfinished. The separator
    /// itself has been passed on, and the rest has not.
    carried: Vec<u8>,
}

impl UserinfoMask {
    /// Masks the next part of a stream in place.
    pub fn push(&mut self, part: &mut Vec<u8>) {
        if self.carried.is_empty() && memchr(b':', part).is_none() {
            return;
        }
        let passed_on = self.carried.len().min(SEPARATOR.len());
        let mut text = mem::take(&mut self.carried);
        text.append(part);
        let (masked, carried_from) = mask(&text, false);
        *part = masked;
        part.drain(..passed_on);
        self.carried = text.split_off(carried_from);
    }

    /// Returns what was held back. If the stream was cut, that may be the start of a password, and
    /// is masked.
    pub fn finish(self, is_cut: bool) -> Vec<u8> {
        if self.carried.len() <= SEPARATOR.len() {
            Vec::new()
        } else if is_cut {
            MASK.to_vec()
        } else {
            mask(&self.carried, true).0.split_off(SEPARATOR.len())
        }
    }
}

/// Masks the userinfo of the URLs in a text that is whole.
pub fn mask_whole(text: &mut Vec<u8>) {
    if memchr(b'@', text).is_some() {
        *text = mask(text, true).0;
    }
}

/// Returns the masked form of as much of `text` as is decided, and the offset in `text` from which
/// the next part of a stream must be read again.
fn mask(text: &[u8], is_whole: bool) -> (Vec<u8>, usize) {
    let mut masked = Vec::with_capacity(text.len());
    let mut done = 0;
    for separator in memmem::find_iter(text, SEPARATOR) {
        let start = separator + SEPARATOR.len();
        masked.extend(&text[done..start]);
        done = start;
        match find_userinfo(&text[start..], is_whole) {
            Userinfo::Undecided => return (masked, separator),
            Userinfo::Absent => {}
            Userinfo::Present { len } => {
                masked.extend(MASK);
                done += len;
            }
        }
    }
    masked.extend(&text[done..]);
    let unfinished = (1..SEPARATOR.len()).find(|len| text.ends_with(&SEPARATOR[..*len]));
    (masked, text.len() - unfinished.unwrap_or(0))
}

enum Userinfo {
    Absent,
    Present { len: usize },
    Undecided,
}

/// Looks at what follows a `://`.
fn find_userinfo(rest: &[u8], is_whole: bool) -> Userinfo {
    // Stopping at the next URL keeps the work linear in the length of the text.
    let is_end = |at: &usize| {
        *at == LONGEST_USERINFO || is_blank(rest[*at]) || rest[*at..].starts_with(SEPARATOR)
    };
    let word = &rest[..(0..rest.len()).find(is_end).unwrap_or(rest.len())];
    let may_go_on = !is_whole && word.len() == rest.len();

    let is_delimiter = |byte: &u8| is_quote(*byte) || matches!(byte, b'/' | b'?' | b'#');
    let authority = &word[..word.iter().position(is_delimiter).unwrap_or(word.len())];
    if may_go_on && authority.len() == word.len() {
        return Userinfo::Undecided;
    }
    let mut at_sign = memrchr(b'@', authority);
    // People paste passwords unescaped, and a delimiter in one cuts the authority short.
    if at_sign.is_none() && ends_in_password(authority) {
        at_sign = memchr(b'@', word);
        if at_sign.is_none() && may_go_on {
            return Userinfo::Undecided;
        }
    }
    match at_sign {
        Some(len @ 1..) => Userinfo::Present { len },
        _ => Userinfo::Absent,
    }
}

/// Returns whether an authority has a colon that no port follows.
fn ends_in_password(authority: &[u8]) -> bool {
    let is_port =
        |text: &[u8]| (1..=5).contains(&text.len()) && text.iter().all(u8::is_ascii_digit);
    let is_ipv6 = authority.starts_with(b"[");
    !is_ipv6 && memchr(b':', authority).is_some_and(|colon| !is_port(&authority[colon + 1..]))
}
