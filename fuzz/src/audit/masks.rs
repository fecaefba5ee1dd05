//! Whatever text comes before a URL, its password and its query value must be masked.

use bellglass_audit::mask_urls;

use crate::input::contains;

const CANARY: &str = "canary";

pub fn run(bytes: &[u8]) {
    if contains(bytes, CANARY) {
        return;
    }
    let url = format!(" https://user:{CANARY}@example.com/?key={CANARY} ");
    let mut text = [bytes, url.as_bytes(), bytes].concat();
    mask_urls(&mut text);
    assert!(!contains(&text, CANARY), "a credential was left in a URL");
}
