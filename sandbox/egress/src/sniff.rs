//! Tells from a client's first bytes what it speaks, and for TLS which server it asks for.

use rustls::server::Acceptor;

/// A hello or a request line must be whole within this.
pub const LONGEST_OPENING: usize = 32 << 10;

#[derive(Debug, PartialEq, Eq)]
pub enum Opening {
    Tls {
        server_name: Option<String>,
    },
    /// It starts as TLS does, but names no server that we could check.
    BrokenTls,
    Http,
    Other,
}

/// `None` until there is enough to tell.
pub fn sniff(bytes: &[u8]) -> Option<Opening> {
    match bytes {
        [] | [0x16] => None,
        [0x16, 3, ..] => hello(bytes),
        _ => request_line(bytes),
    }
}

fn hello(mut bytes: &[u8]) -> Option<Opening> {
    let (mut acceptor, is_overlong) = (Acceptor::default(), bytes.len() >= LONGEST_OPENING);
    while !bytes.is_empty() {
        let is_read = acceptor.read_tls(&mut bytes).is_ok_and(|len| len > 0);
        match acceptor.accept() {
            Ok(Some(accepted)) => {
                let server_name = accepted.client_hello().server_name().map(str::to_owned);
                return Some(Opening::Tls { server_name });
            }
            Ok(None) if is_read => {}
            _ => return Some(Opening::BrokenTls),
        }
    }
    is_overlong.then_some(Opening::BrokenTls)
}

/// As lenient as a server might be, so that nothing which one would serve passes for another protocol.
fn request_line(bytes: &[u8]) -> Option<Opening> {
    let text = bytes.trim_ascii_start();
    let line = text.split(|byte| *byte == b'\n').next().unwrap_or_default();
    let method = line.split(u8::is_ascii_whitespace).next().unwrap_or_default();
    if !method.iter().all(|byte| byte.is_ascii_alphabetic() || b"-_".contains(byte)) {
        Some(Opening::Other)
    } else if line.windows(5).any(|word| word.eq_ignore_ascii_case(b"HTTP/"))
        || bytes.len() >= LONGEST_OPENING
    {
        Some(Opening::Http)
    } else {
        (line.len() < text.len()).then_some(Opening::Other)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{client_hello, seeded};

    #[test]
    fn other_protocols_are_told_at_once_and_lenient_http_is_http() {
        for other in
            [&b"SSH-2.0"[..], b"\0\0\0\x08", b"*1\r\n", b"EHLO example.com\r\n", b"0032git-"]
        {
            assert_eq!(sniff(other), Some(Opening::Other), "{other:?}");
        }
        for http in ["GET / HTTP/", "\r\n get\t/ http/1.1\n", "PRI * HTTP/2.0\r\n"] {
            assert_eq!(sniff(http.as_bytes()), Some(Opening::Http), "{http:?}");
        }
        assert_eq!(sniff(b"GET /a-long-pa"), None);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn the_name_is_found_however_the_hello_is_split(record in 1..200usize, seen: prop::sample::Index) {
            let hello = client_hello("example.com");
            let as_record = |part: &[u8]| [&[0x16, 3, 1, 0, u8::try_from(part.len()).unwrap()], part].concat();
            let split = Vec::from_iter(hello[5..].chunks(record).flat_map(as_record));
            prop_assert_eq!(sniff(&split[..seen.index(split.len())]), None);
            prop_assert_eq!(sniff(&split), Some(Opening::Tls { server_name: Some("example.com".into()) }));
        }

        #[test]
        fn a_damaged_hello_never_passes_for_another_protocol(place: prop::sample::Index, byte: u8) {
            let mut hello = client_hello("example.com");
            let place = 2 + place.index(hello.len() - 2);
            hello[place] = byte;
            prop_assert!(!matches!(sniff(&hello), Some(Opening::Other | Opening::Http)));
        }
    }
}
