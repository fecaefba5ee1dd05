//! Lists the logs of a store, for `audit ls`. Only the two ends of each log are read.

use std::io::{self, BufReader, ErrorKind, Read};

use anyhow::{Context, Result};
use bellglass_audit::{Event, LogFile, Reader, Record, SandboxId, Store, Timestamp};
use serde::Serialize;

use crate::describe::{end_reason, string};
use crate::source::has_writer;
use crate::{inert, units};

const HEAD_RECORDS: usize = 200;
const TAIL_BYTES: u64 = 64 << 10;
const COMMAND_LIMIT: usize = 60;

/// One log's row in the listing.
#[derive(Serialize)]
pub struct Listed {
    id: SandboxId,
    began: Option<Timestamp>,
    state: &'static str,
    records: Option<u64>,
    bytes: u64,
    template: Option<String>,
    /// The start of the first command.
    command: Option<String>,
    path: String,
}

/// Returns a row for each log in the store, newest first.
pub fn list(store: &Store) -> Result<Vec<Listed>> {
    let mut all = Vec::new();
    for id in store.list()? {
        match read_row(store, id) {
            // The log has expired since the store was listed.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            listed => all.push(listed.with_context(|| format!("cannot read the log {id}"))?),
        }
    }
    Ok(all)
}

fn read_row(store: &Store, id: SandboxId) -> io::Result<Listed> {
    let path = store.path(id);
    let mut file = LogFile::open(&path)?;
    let mut began = None;
    let mut template = None;
    let mut command = None;
    let mut reader = Reader::new(BufReader::new(&mut file));
    for _ in 0..HEAD_RECORDS {
        let Ok(Some((record, _))) = reader.next_record() else { break };
        began.get_or_insert(record.time);
        match record.event {
            Event::Created { template: name, .. } => template = Some(string(&name)),
            Event::CommandRequested { argv, .. } => {
                command = Some(inert::words(&argv, COMMAND_LIMIT));
                break;
            }
            _ => {}
        }
    }

    let bytes = file.size()?;
    let mut tail = Vec::new();
    file.seek_to(bytes.saturating_sub(TAIL_BYTES))?;
    (&mut file).take(TAIL_BYTES).read_to_end(&mut tail)?;
    let mut lines = tail.rsplit(|byte| *byte == b'\n');
    let last = lines.find_map(|line| serde_json::from_slice::<Record>(line).ok());
    let state = match last.as_ref().map(|record| &record.event) {
        Some(Event::Ended { reason, .. }) => end_reason(*reason),
        Some(Event::Paused) => "paused",
        _ if has_writer(file.first())? => "running",
        _ => "unfinished",
    };
    let records = last.map(|record| record.seq);
    let path = path.display().to_string();
    Ok(Listed { id, began, state, records, bytes, template, command, path })
}

/// Formats the rows as a table with aligned columns.
pub fn table(all: &[Listed]) -> String {
    let mut rows =
        vec![["ID", "BEGAN (UTC)", "STATE", "SIZE", "TEMPLATE", "COMMAND"].map(String::from)];
    rows.extend(all.iter().map(|log| {
        [
            log.id.to_string(),
            log.began.map(|time| time.to_string()[..19].replace('T', " ")).unwrap_or_default(),
            log.state.to_owned(),
            units::size(log.bytes),
            log.template.clone().unwrap_or_default(),
            log.command.clone().unwrap_or_default(),
        ]
    }));
    let widths: [usize; 6] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let lines = rows.iter().map(|row| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        String::from_iter(cells).trim_end().to_owned()
    });
    Vec::from_iter(lines).join("\n")
}
