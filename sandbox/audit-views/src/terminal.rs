//! Writes a log as text for a terminal, for `audit show`.

use std::io::{self, BufWriter, Seek, Write};

use anyhow::{Context, Result};

use crate::overview::Overview;
use crate::tree::{Node, Tree};
use crate::units::count;
use crate::{Check, Entry, Filter, Flaws, Source, Visitor, inert};

/// Deeper programs give their depth as a number, or the output would grow with its square.
const DEEPEST_INDENT: usize = 20;

/// The tree is drawn before the header is known. Past this size, it waits in a temporary file.
const TREE_IN_MEMORY: usize = 4 << 20;

/// Writes the header, the process tree and the timeline.
pub fn full_report(
    source: &mut Source,
    check: &Check,
    filter: &Filter,
    out: &mut dyn Write,
) -> Result<Flaws> {
    let mut tree = BufWriter::new(tempfile::spooled_tempfile(TREE_IN_MEMORY));
    let (overview, _) = summarize_and_draw(source, filter, &mut tree)?;
    tree.rewind().context("cannot write a temporary file")?;
    let mut facts = Vec::from_iter(overview.sandbox.map(|id| ("Sandbox", id.to_string())));
    facts.extend(overview.facts());
    let panels = overview.panels().into_iter().filter(|panel| !panel.lines.is_empty());
    facts.extend(panels.map(|panel| (panel.title, panel.total)));
    let concerns = Vec::from_iter(
        overview.concerns.iter().map(|(concern, times)| count(*times, concern.noun())),
    );
    facts.push(("Concerns", if concerns.is_empty() { "none".into() } else { concerns.join(", ") }));
    facts.push(("Log", check.sentence()));
    for (name, value) in facts {
        writeln!(out, "{name:9} {value}")?;
    }
    writeln!(out, "\nProcess tree")?;
    io::copy(tree.get_mut(), out)?;
    writeln!(out, "\nTimeline (UTC)")?;
    source.read(&mut lines(filter, LineFormat::Words, out))
}

/// Writes only the process tree.
pub fn tree(source: &mut Source, filter: &Filter, out: &mut dyn Write) -> Result<Flaws> {
    summarize_and_draw(source, filter, out).map(|(_, flaws)| flaws)
}

/// Sums the log up, and meanwhile draws its tree.
fn summarize_and_draw(
    source: &mut Source,
    filter: &Filter,
    out: &mut dyn Write,
) -> Result<(Overview, Flaws)> {
    let mut overview = Overview::default();
    let mut tree = Tree::default();
    let mut test = filter.test();
    let mut has_rows = false;
    let mut draw_part = |part: Tree, if_running: &str| {
        let rows = part.into_rows();
        if has_rows && !rows.is_empty() {
            writeln!(out, "(next part of the tree)")?;
        }
        has_rows |= !rows.is_empty();
        draw(rows, if_running, out)
    };
    let flaws = source.read(&mut |entry: &Entry| {
        overview.add(entry);
        tree.add(entry, test(entry));
        match tree.take_full_part() {
            Some(part) => draw_part(part, "no end in this part"),
            None => Ok(()),
        }
    })?;
    draw_part(tree, "no end recorded")?;
    if !has_rows {
        writeln!(out, "(no commands or programs)")?;
    }
    Ok((overview, flaws))
}

fn draw(rows: Vec<(usize, Node)>, if_running: &str, out: &mut dyn Write) -> Result<()> {
    let mut indents = Vec::new();
    for (_, node) in rows {
        indents.truncate(node.depth.saturating_sub(1));
        write!(out, "{:5}  {}", node.observer, indents.concat())?;
        match node.depth {
            0 => {}
            1..=DEEPEST_INDENT => {
                write!(out, "{}", if node.is_last_child { "└─ " } else { "├─ " })?;
                indents.push(if node.is_last_child { "   " } else { "│  " });
            }
            depth => write!(out, "(depth {depth}) ")?,
        }
        let outcome = node.outcome.as_deref().unwrap_or(if_running);
        writeln!(out, "{} {}  [{outcome}]", node.name, node.label)?;
    }
    Ok(())
}

/// How [`lines`] writes each record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LineFormat {
    /// Each record is described in words.
    Words,
    /// Each record is the log's own line.
    Json,
}

/// Returns a visitor that writes a line for each record that passes the filter.
pub fn lines(filter: &Filter, format: LineFormat, out: &mut dyn Write) -> impl Visitor {
    Lines { test: filter.test(), format, out }
}

struct Lines<'a, T> {
    test: T,
    format: LineFormat,
    out: &'a mut dyn Write,
}

impl<T: FnMut(&Entry) -> bool> Visitor for Lines<'_, T> {
    fn visit(&mut self, entry: &Entry) -> Result<()> {
        if !(self.test)(entry) {
            return Ok(());
        }
        if self.format == LineFormat::Json {
            return Ok(writeln!(self.out, "{}", inert::json(entry.line))?);
        }
        let Entry { record, kind, description, .. } = entry;
        let seq = record.seq;
        let time = record.time.to_string();
        // This is the time of day, to the millisecond.
        let clock = &time[11..23];
        let by = entry.observer();
        let summary = &description.summary;
        let mark = if description.concern.is_some() { '!' } else { ' ' };
        Ok(writeln!(self.out, "{seq:6} {clock} {by:5} {kind:17} {mark} {summary}")?)
    }

    fn caught_up(&mut self) -> Result<()> {
        Ok(self.out.flush()?)
    }
}
