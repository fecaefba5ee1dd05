//! Decides which of a guest's names and links are safe on the host.

use bellglass_core::text::is_unsafe;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};

/// Returns the name under which an entry is stored on the host.
///
/// A leading `-` would make the name an option in `rm *`, and a control character would split a
/// list of names or reach a terminal. Each is written in percent-encoding, such as `%2D` and `%0A`.
pub fn safe_name(name: &[u8]) -> Vec<u8> {
    let mut safe = Vec::new();
    for chunk in name.utf8_chunks() {
        for character in chunk.valid().chars() {
            let mut buffer = [0; 4];
            let bytes = character.encode_utf8(&mut buffer).as_bytes();
            if is_unsafe(character) || (character == '-' && safe.is_empty()) {
                safe.extend(percent_encode(bytes, NON_ALPHANUMERIC).flat_map(str::bytes));
            } else {
                safe.extend(bytes);
            }
        }
        safe.extend(chunk.invalid());
    }
    safe
}

/// Returns a link's target with each name changed as by [`safe_name`], so that it leads to the same
/// entry.
pub fn safe_target(target: &[u8]) -> Vec<u8> {
    Vec::from_iter(target.split(|&byte| byte == b'/').map(safe_name)).join(&b'/')
}

/// Returns whether a link inside `depth` of the tree's folders must lead to somewhere in the tree.
/// Its target may climb only at its start, through real folders. After a name, which may be another
/// link, `..` could lead anywhere.
pub fn stays_inside(target: &[u8], depth: usize) -> bool {
    let names = Vec::from_iter(
        target.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b".")),
    );
    let climbs = names.iter().take_while(|name| **name == b"..").count();
    !target.starts_with(b"/") && climbs < depth && !names[climbs..].contains(&&b".."[..])
}
