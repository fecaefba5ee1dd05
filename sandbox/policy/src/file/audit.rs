//! `[audit]`.

use anyhow::{Context, Result, ensure};
use bellglass_audit::Terms;

use super::value::{Value, flag};
use crate::{Audit, Size};

/// Below these, a log would be a great many files, and a sandbox could not even start a command.
const LEAST_SIZE: Size = Size(64 << 10);
const LEAST_RATE: Size = Size(16 << 10);

pub fn audit(table: Value) -> Result<Audit> {
    let keys =
        ["file_threshold", "hash_limit", "output_cap", "max_size", "rate", "keep_days", "sync"];
    let [file_threshold, hash_limit, output_cap, max_size, rate, keep_days, sync] =
        table.table()?.fields(keys)?;
    let usual = Audit::default();
    Ok(Audit {
        file_threshold: size(file_threshold, Size(0), usual.file_threshold)?,
        hash_limit: size(hash_limit, Size(0), usual.hash_limit)?,
        output_cap: size(output_cap, Size(0), usual.output_cap)?,
        terms: Terms {
            max_bytes: size(max_size, LEAST_SIZE, usual.terms.max_bytes)?,
            bytes_per_second: size(rate, LEAST_RATE, usual.terms.bytes_per_second)?,
            keep_days: keep_days.map_or(Ok(usual.terms.keep_days), |it| it.read(days))?,
            sync: flag(sync)?,
        },
    })
}

fn size(value: Option<Value>, least: Size, usual: u64) -> Result<u64> {
    let parse = |text: &str| {
        let is_zero = text.trim_end_matches(char::is_alphabetic).trim() == "0";
        let size = if is_zero { Size(0) } else { text.parse()? };
        ensure!(size >= least, "it must be at least {least}");
        Ok(size.0)
    };
    value.map_or(Ok(usual), |value| value.read(parse))
}

fn days(text: &str) -> Result<Option<u32>> {
    if text.eq_ignore_ascii_case("forever") {
        return Ok(None);
    }
    let days = text.parse().ok().filter(|days| *days > 0);
    days.map(Some).context("give a whole number of days from 1 up, or \"forever\"")
}
