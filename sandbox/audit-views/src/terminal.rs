//! A log as text, for `audit show`.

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

/// The header, the tree and the timeline.
pub fn everything(
    source: &mut Source,
    check: &Check,
    filter: &Filter,
    out: &mut dyn Write,
) -> Result<Flaws> {
    let mut tree = BufWriter::new(tempfile::spooled_tempfile(TREE_IN_MEMORY));
    let (overview, _) = survey(source, filter, &mut tree)?;
    tree.rewind().context("cannot write a temporary file")?;
    let mut facts = Vec::from_iter(overview.sandbox.map(|id| ("Sandbox", id.to_string())));
    facts.extend(overview.facts());
    let panels = overview.panels().into_iter().filter(|panel| !panel.lines.is_empty());
    facts.extend(panels.map(|panel| (panel.title, panel.total)));
    let concerns = Vec::from_iter(overview.concerns.iter().map(|(it, n)| count(*n, it.noun())));
    facts.push(("Concerns", if concerns.is_empty() { "none".into() } else { concerns.join(", ") }));
    facts.push(("Log", check.sentence()));
    for (name, value) in facts {
        writeln!(out, "{name:9} {value}")?;
    }
    writeln!(out, "\nProcess tree")?;
    io::copy(tree.get_mut(), out)?;
    writeln!(out, "\nTimeline (UTC)")?;
    source.read(&mut lines(filter, Spelling::Words, out))
}

pub fn tree(source: &mut Source, filter: &Filter, out: &mut dyn Write) -> Result<Flaws> {
    survey(source, filter, out).map(|(_, flaws)| flaws)
}

/// Sums the log up, and meanwhile draws its tree.
fn survey(source: &mut Source, filter: &Filter, out: &mut dyn Write) -> Result<(Overview, Flaws)> {
    let (mut overview, mut tree, mut test) = (Overview::default(), Tree::default(), filter.test());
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
        tree.take_full_part().map_or(Ok(()), |part| draw_part(part, "no end in this part"))
    })?;
    draw_part(tree, "no end recorded")?;
    if !has_rows {
        writeln!(out, "(no commands or programs)")?;
    }
    Ok((overview, flaws))
}

fn draw(rows: Vec<(usize, Node)>, if_running: &str, out: &mut dyn Write) -> Result<()> {
    let mut rails = Vec::new();
    for (_, node) in rows {
        rails.truncate(node.depth.saturating_sub(1));
        write!(out, "{:5}  {}", node.observer, rails.concat())?;
        match node.depth {
            0 => {}
            1..=DEEPEST_INDENT => {
                write!(out, "{}", if node.is_last_child { "└─ " } else { "├─ " })?;
                rails.push(if node.is_last_child { "   " } else { "│  " });
            }
            depth => write!(out, "(depth {depth}) ")?,
        }
        let outcome = node.outcome.as_deref().unwrap_or(if_running);
        writeln!(out, "{} {}  [{outcome}]", node.name, node.label)?;
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spelling {
    Words,
    /// The log's own lines.
    Json,
}

/// Writes a line for each record that passes the filter.
pub fn lines(filter: &Filter, spelling: Spelling, out: &mut dyn Write) -> impl Visitor {
    Lines { test: filter.test(), spelling, out }
}

struct Lines<'a, T> {
    test: T,
    spelling: Spelling,
    out: &'a mut dyn Write,
}

impl<T: FnMut(&Entry) -> bool> Visitor for Lines<'_, T> {
    fn visit(&mut self, entry: &Entry) -> Result<()> {
        if !(self.test)(entry) {
            return Ok(());
        }
        if self.spelling == Spelling::Json {
            return Ok(writeln!(self.out, "{}", inert::json(entry.line))?);
        }
        let Entry { record, kind, description, .. } = entry;
        let (seq, time, by) = (record.seq, record.time.to_string(), entry.observer());
        let (clock, summary) = (&time[11..23], &description.summary);
        let mark = if description.concern.is_some() { '!' } else { ' ' };
        Ok(writeln!(self.out, "{seq:6} {clock} {by:5} {kind:17} {mark} {summary}")?)
    }

    fn caught_up(&mut self) -> Result<()> {
        Ok(self.out.flush()?)
    }
}
