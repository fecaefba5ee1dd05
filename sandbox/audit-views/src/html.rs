//! Exports a log as one HTML page that needs nothing else. The page's source is in `page/`.
//!
//! The log's words reach the page only as inert text inside blocks of JSON.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bellglass_audit::{Event, Stream};
use ring::digest::{SHA256, digest};
use serde::Serialize;
use serde_json::{Value, json};

use crate::overview::Overview;
use crate::tree::Tree;
use crate::{Check, Entry, Flaws, Source, inert};

const BODY: &str = include_str!("../page/body.html");
/// The style sheet that the static and the live page share.
pub(crate) const STYLE: &str = include_str!("../page/style.css");
/// The script that builds both pages' elements.
pub(crate) const DOM: &str = include_str!("../page/dom.js");
/// The script that groups events on both pages.
pub(crate) const KINDS: &str = include_str!("../page/kinds.js");
/// The script that scrolls both pages' long lists.
pub(crate) const LIST: &str = include_str!("../page/list.js");
const SCRIPTS: [&str; 10] = [
    DOM,
    KINDS,
    LIST,
    include_str!("../page/log.js"),
    include_str!("../page/strip.js"),
    include_str!("../page/summary.js"),
    include_str!("../page/timeline.js"),
    include_str!("../page/tree.js"),
    include_str!("../page/replay.js"),
    include_str!("../page/main.js"),
];

/// The most records in a page. Its process tree is built in memory, and a browser holds all of it.
const MOST_RECORDS: u64 = 250_000;

// A block of JSON ends at whichever of these it reaches first.
const BLOCK_ROWS: usize = 2000;
const BLOCK_BYTES: usize = 4 << 20;

const FIELD_LIMIT: usize = 8 << 10;
/// The most fields of one record that a page shows.
pub(crate) const MOST_FIELDS: usize = 64;

/// A page's one script, and the content security policy that allows only that and its style.
pub(crate) struct Assets {
    pub script: String,
    pub policy: String,
}

impl Assets {
    /// Joins JavaScript modules into one script. Each module must come after those that it imports.
    pub fn new(modules: &[&str], style: &str) -> Self {
        let lines = modules.iter().flat_map(|module| module.split_inclusive('\n'));
        let script = String::from_iter(lines.filter(|line| !line.starts_with("import ")));
        let [script_hash, style_hash] =
            [script.as_str(), style].map(|text| STANDARD.encode(digest(&SHA256, text.as_bytes())));
        let policy = format!(
            "default-src 'none'; script-src 'sha256-{script_hash}'; style-src 'sha256-{style_hash}'; \
             base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
        );
        Self { script, policy }
    }
}

/// Writes the page for a log, and returns what could not be read of it.
pub fn write(source: &mut Source, check: &Check, out: &mut dyn Write) -> Result<Flaws> {
    ensure!(
        !source.is_longer_than(MOST_RECORDS)?,
        "a page holds at most {MOST_RECORDS} records; export a part of this log, as with \
         `bellglass audit show LOG --json --since TIME --until TIME | bellglass audit export --html -`"
    );
    let Assets { script, policy } = Assets::new(&SCRIPTS, STYLE);
    write!(
        out,
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"{policy}\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>Audit log</title>\n<style>{STYLE}</style>\n{BODY}"
    )?;

    let mut overview = Overview::default();
    let mut tree = Tree::default();
    let mut rows = Vec::new();
    let mut held = HeldOutput::new();
    let mut block_bytes = 0;
    let flaws = source.read(&mut |entry: &Entry| {
        overview.add(entry);
        rows.push(row(entry, tree.add(entry, true), &mut held));
        block_bytes += entry.line.len();
        if rows.len() == BLOCK_ROWS || block_bytes >= BLOCK_BYTES {
            block_bytes = 0;
            embed(out, "events", &std::mem::take(&mut rows))?;
        }
        Ok(())
    })?;
    embed(out, "events", &rows)?;
    for nodes in tree.into_rows().chunks(BLOCK_ROWS) {
        embed(out, "nodes", &nodes)?;
    }
    let tails = held.iter().filter(|(_, bytes)| !bytes.is_empty());
    let tails = tails.map(|((command, is_error), bytes)| (command, is_error, inert::block(bytes)));
    let about = json!({
        "sandbox": overview.sandbox,
        "verdict": check.sentence(),
        "report": if let Check::Made(report) = check { Some(report) } else { None },
        "unreadable": flaws.unreadable_lines,
        "facts": overview.facts(),
        "panels": overview.panels(),
        "tails": Vec::from_iter(tails),
    });
    embed(out, "about", &[about])?;
    writeln!(out, "<script type=\"module\">{script}</script>\n</html>")?;
    Ok(flaws)
}

/// The bytes at the end of each command's two streams whose meaning depends on what follows.
type HeldOutput = BTreeMap<(u64, bool), Vec<u8>>;

/// Returns an entry in the form of `Row` in `page/log.js`.
fn row(entry: &Entry, node: Option<usize>, held: &mut HeldOutput) -> Value {
    let Entry { record, kind, description, .. } = entry;
    let (mut fields, hash) = entry.fields(FIELD_LIMIT);
    let mut output = None;
    if let Event::Output { command, stream, data, .. } = &record.event {
        let is_error = *stream == Stream::Stderr;
        let bytes = held.entry((*command, is_error)).or_default();
        bytes.extend(&data.0);
        let text = inert::block(&Vec::from_iter(bytes.drain(..complete_len(bytes))));
        output = Some((command, is_error, text));
        fields.retain(|(name, _)| name != "data");
    }
    let fields = fields.iter().take(MOST_FIELDS).map(|(name, value)| format!("{name}\t{value}"));
    let fields = Vec::from_iter(fields).join("\n");
    let micros = record.time.0 / 1000;
    json!([
        record.seq,
        micros,
        entry.observer(),
        kind,
        description.concern,
        description.summary,
        fields,
        hash,
        node,
        output
    ])
}

/// Returns how many bytes come before a character or a line ending that is not yet whole.
fn complete_len(bytes: &[u8]) -> usize {
    let rest = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_partial = str::from_utf8(rest).is_err_and(|error| error.error_len().is_none());
    let incomplete = if is_partial { rest.len() } else { usize::from(bytes.ends_with(b"\r")) };
    bytes.len() - incomplete
}

fn embed(out: &mut dyn Write, class: &str, value: &impl Serialize) -> Result<()> {
    // With no `<`, nothing can end the element or begin a comment.
    let json = serde_json::to_string(value)?.replace('<', "\\u003c");
    Ok(writeln!(out, "<script type=\"application/json\" class=\"{class}\">{json}</script>")?)
}
