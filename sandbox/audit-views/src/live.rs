//! Builds the daemon's web page, which shows logs as they grow, and the rows that the page fetches.
//! The page's source is in `page/live/`.

use serde_json::{Value, json};

use crate::html::{Assets, DOM, KINDS, LIST, MOST_FIELDS, STYLE};
use crate::{Entry, EventFormatter, inert};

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

/// The daemon's web page. It holds nothing of any project's.
pub struct Page {
    pub html: String,
    /// The value of the header `Content-Security-Policy`.
    pub policy: String,
}

/// Builds the page from its embedded source.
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

/// Returns an entry as a tenant may see it, in the form of `Row` in `page/live/feed.js`.
pub fn row(offset: u64, entry: &Entry) -> Value {
    if let Some(line) = censor(entry)
        && let Ok(record) = serde_json::from_slice(&line)
    {
        return whole_row(offset, &EventFormatter::default().entry(record, &line));
    }
    whole_row(offset, entry)
}

/// Returns the entry's line without the host's paths, its network or its errors, which a tenant is
/// not to see. Returns `None` if this type of record has none of those.
fn censor(entry: &Entry) -> Option<Vec<u8>> {
    const SHOWN: [&str; 6] = ["allow", "narrowed_to", "deny", "transforms", "secrets", "audit"];
    let field = match &*entry.kind {
        _ if entry.is_abridged => return None,
        "sandbox.created" | "sandbox.resumed" | "sandbox.adopted" | "sandbox.policy" => "policy",
        "sandbox.ended" => "detail",
        "secret.retired" | "net.failed" => "error",
        "log.refused" => "reason",
        _ => return None,
    };
    let mut record: Value = serde_json::from_slice(entry.line).ok()?;
    match record.get_mut(field)? {
        Value::Null => {}
        Value::Object(policy) if field == "policy" => {
            policy.retain(|name, _| SHOWN.contains(&&**name))
        }
        words => *words = "only the operator's copy says why".into(),
    }
    serde_json::to_vec(&record).ok()
}

fn whole_row(offset: u64, entry: &Entry) -> Value {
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

/// Returns a tenant's words, such as a sandbox's metadata, as the page may show them.
pub fn label(text: &str) -> String {
    inert::line(text.as_bytes(), 200)
}
