//! Lists the encodings in which programs commonly write a value. The redactor and the check for
//! leaked placeholders search for all of them.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use bellglass_audit::hex;

/// The shortest text that is searched for, in bytes. Anything shorter would turn up by chance.
pub const SHORTEST: usize = 4;

/// A line of a longer value counts on its own from this length.
const MIN_LINE_LEN: usize = 12;

/// Returns each form of `value`: as it is, line by line, and in base64, hex, URLs and JSON.
pub fn of(value: &[u8]) -> BTreeSet<Vec<u8>> {
    // Within a host's name, a value is recorded in lower case.
    let mut forms =
        BTreeSet::from([value.to_vec(), value.to_ascii_lowercase(), on_a_terminal(value)]);
    let lines = value.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
    forms.extend(lines.filter(|line| line.len() >= MIN_LINE_LEN).map(<[u8]>::to_vec));

    for engine in [STANDARD, URL_SAFE] {
        // Within a longer text, only the characters that depend on nothing else are known.
        for shift in 0..3usize {
            let encoded = engine.encode([&[0; 2][..shift], value].concat());
            let known = (8 * shift).div_ceil(6)..8 * (shift + value.len()) / 6;
            forms.extend(encoded.as_bytes().get(known).map(<[u8]>::to_vec));
        }
    }
    // `base64`, `openssl base64` and `xxd -p` wrap their output, and `echo` adds a line feed.
    for whole in [value.to_vec(), [value, b"\n"].concat()] {
        let base64 = STANDARD.encode(&whole);
        let hex = hex(&whole);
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

/// Returns `text` as a terminal echoes it, with a carriage return before each line feed.
fn on_a_terminal(text: &[u8]) -> Vec<u8> {
    Vec::from_iter(text.split(|byte| *byte == b'\n')).join(&b"\r\n"[..])
}

/// Percent-encodes `value`, but for the characters in `spared`. A space becomes `space`.
fn in_url(value: &[u8], spared: &str, space: &str, lower: bool) -> Vec<u8> {
    let encode = |&byte: &u8| match char::from(byte) {
        ' ' => space.to_owned(),
        plain if plain.is_ascii_alphanumeric() => plain.into(),
        plain if "-._~".contains(plain) || spared.contains(plain) => plain.into(),
        _ if lower => format!("%{byte:02x}"),
        _ => format!("%{byte:02X}"),
    };
    String::from_iter(value.iter().map(encode)).into()
}

/// Returns `text` as the inside of a JSON string, with `\u` escapes wherever `is_escaped` says.
fn in_json(text: &str, is_escaped: impl Fn(char) -> bool) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    let mut escaped = String::new();
    for character in quoted[1..quoted.len() - 1].chars() {
        if is_escaped(character) {
            for unit in character.encode_utf16(&mut [0; 2]) {
                escaped += &format!("\\u{unit:04x}");
            }
        } else {
            escaped.push(character);
        }
    }
    escaped
}
