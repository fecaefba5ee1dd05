//! Reads the `[audit]` table of a policy's file.

use anyhow::{Context, Result, ensure};
use bellglass_audit::LogLimits;

use super::value::{Value, flag};
use crate::{Audit, Size};

/// Below these, a log would be a great many files, and a sandbox could not even start a command.
const MIN_SIZE: Size = Size(64 << 10);
const MIN_RATE: Size = Size(16 << 10);

/// Reads the table. A key that is left out keeps its default.
pub fn audit(table: Value) -> Result<Audit> {
    let keys =
        ["file_threshold", "hash_limit", "output_cap", "max_size", "rate", "keep_days", "sync"];
    let [file_threshold, hash_limit, output_cap, max_size, rate, keep_days, sync] =
        table.table()?.fields(keys)?;
    let default = Audit::default();
    Ok(Audit {
        file_threshold: size(file_threshold, Size(0), default.file_threshold)?,
        hash_limit: size(hash_limit, Size(0), default.hash_limit)?,
        output_cap: size(output_cap, Size(0), default.output_cap)?,
        limits: LogLimits {
            max_bytes: size(max_size, MIN_SIZE, default.limits.max_bytes)?,
            bytes_per_second: size(rate, MIN_RATE, default.limits.bytes_per_second)?,
            keep_days: keep_days.map_or(Ok(default.limits.keep_days), |value| value.read(days))?,
            sync: flag(sync)?,
        },
    })
}

fn size(value: Option<Value>, least: Size, default: u64) -> Result<u64> {
    let parse = |text: &str| {
        let is_zero = text.trim_end_matches(char::is_alphabetic).trim() == "0";
        let size = if is_zero { Size(0) } else { text.parse()? };
        ensure!(size >= least, "the size must be at least {least}, but is {size}");
        Ok(size.0)
    };
    value.map_or(Ok(default), |value| value.read(parse))
}

fn days(text: &str) -> Result<Option<u32>> {
    if text.eq_ignore_ascii_case("forever") {
        return Ok(None);
    }
    let days = text.parse().ok().filter(|days| *days > 0);
    days.map(Some).context("give a whole number of days from 1 up, or \"forever\"")
}
