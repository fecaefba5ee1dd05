//! The ways in which programs commonly spell a value.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use bellglass_audit::hex;

/// Anything shorter would turn up by chance.
pub const SHORTEST: usize = 4;

/// A line of a longer value counts on its own from this length.
const SHORTEST_LINE: usize = 12;

pub fn of(value: &[u8]) -> BTreeSet<Vec<u8>> {
    // Within a host's name, it is recorded in lower case.
    let mut forms =
        BTreeSet::from([value.to_vec(), value.to_ascii_lowercase(), on_a_terminal(value)]);
    let lines = value.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
    forms.extend(lines.filter(|line| line.len() >= SHORTEST_LINE).map(<[u8]>::to_vec));

    for engine in [STANDARD, URL_SAFE] {
        // Within a longer text, only the characters that depend on nothing else are known.
        for shift in 0..3usize {
            let encoded = engine.encode([&[0; 2][..shift], value].concat());
            let known = (8 * shift).div_ceil(6)..8 * (shift + value.len()) / 6;
            forms.extend(encoded.as_bytes().get(known).map(<[u8]>::to_vec));
        }
    }
    // As `base64`, `openssl base64` and `xxd -p` wrap it, from `printf` or from `echo`.
    for whole in [value.to_vec(), [value, b"\n"].concat()] {
        let (base64, hex) = (STANDARD.encode(&whole), hex(&whole));
        for (encoded, width) in [(&base64, usize::MAX), (&base64, 76), (&base64, 64), (&hex, 60)] {
            let wrapped = Vec::from_iter(encoded.as_bytes().chunks(width)).join(&b'\n');
            forms.extend([on_a_terminal(&wrapped), wrapped]);
        }
    }
    forms.extend([hex(value), hex(value).to_ascii_uppercase()].map(Vec::from));

    // Python's `quote` spares the slash, and JavaScript some punctuation.
    for spared in ["", "/", "!*'()"] {
        for space in ["%20", "+"] {
            forms.extend([false, true].map(|lower| in_url(value, spared, space, lower)));
        }
    }
    if let Ok(text) = str::from_utf8(value) {
        // Python escapes all but ASCII, Go what HTML would read, and PHP the slash.
        let plain = in_json(text, |_| false);
        let ascii = in_json(text, |character| !character.is_ascii());
        let for_html = in_json(text, |character| "<>&".contains(character));
        forms.extend([ascii.replace('/', "\\/"), plain, ascii, for_html].map(Vec::from));
    }
    forms.retain(|form| form.len() >= SHORTEST);
    forms
}

fn on_a_terminal(text: &[u8]) -> Vec<u8> {
    Vec::from_iter(text.split(|byte| *byte == b'\n')).join(&b"\r\n"[..])
}

fn in_url(value: &[u8], spared: &str, space: &str, lower: bool) -> Vec<u8> {
    let spell = |&byte: &u8| match char::from(byte) {
        ' ' => space.to_owned(),
        it if it.is_ascii_alphanumeric() || "-._~".contains(it) || spared.contains(it) => it.into(),
        _ if lower => format!("%{byte:02x}"),
        _ => format!("%{byte:02X}"),
    };
    String::from_iter(value.iter().map(spell)).into()
}

fn in_json(text: &str, is_escaped: impl Fn(char) -> bool) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    let spell = |character: char| match is_escaped(character) {
        true => character
            .encode_utf16(&mut [0; 2])
            .iter()
            .map(|unit| format!("\\u{unit:04x}"))
            .collect(),
        false => character.to_string(),
    };
    quoted[1..quoted.len() - 1].chars().map(spell).collect()
}
