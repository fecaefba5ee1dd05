//! The daemon's page, which shows logs as they grow. Its source is in `page/live/`.

use serde_json::{Value, json};

use crate::html::{Assets, DOM, KINDS, LIST, MOST_FIELDS, STYLE};
use crate::{Entry, inert};

const BODY: &str = include_str!("../page/live/body.html");
const OWN_STYLE: &str = include_str!("../page/live/style.css");
const SCRIPTS: [&str; 7] = [
    DOM,
    KINDS,
    LIST,
    include_str!("../page/live/api.js"),
    include_str!("../page/live/fleet.js"),
    include_str!("../page/live/feed.js"),
    include_str!("../page/live/main.js"),
];

const FIELD_LIMIT: usize = 2 << 10;

/// It holds nothing of any project's.
pub struct Page {
    pub html: String,
    /// For the header `Content-Security-Policy`.
    pub policy: String,
}

pub fn page() -> Page {
    let style = [STYLE, OWN_STYLE].concat();
    let Assets { script, policy } = Assets::new(&SCRIPTS, &style);
    Page {
        html: format!(
            "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>bellglass</title>\n<style>{style}</style>\n{BODY}\
             <script type=\"module\">{script}</script>\n</html>\n"
        ),
        policy: format!("{policy}; connect-src 'self'; frame-ancestors 'none'"),
    }
}

/// `Row` in `page/live/feed.js`.
pub fn row(offset: u64, entry: &Entry) -> Value {
    let (mut fields, hash) = entry.fields(FIELD_LIMIT);
    fields.truncate(MOST_FIELDS);
    json!({
        "offset": offset,
        "seq": entry.record.seq,
        "time": entry.record.time,
        "by": entry.observer(),
        "kind": entry.kind,
        "concern": entry.description.concern,
        "summary": entry.description.summary,
        "fields": fields,
        "hash": hash,
    })
}

/// A tenant's words, such as a sandbox's metadata, as the page may show them.
pub fn label(text: &str) -> String {
    inert::line(text.as_bytes(), 200)
}
