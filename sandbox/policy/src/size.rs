//! Parses and prints numbers of bytes as people write them, in a policy and on the command line.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result};
use serde::{Deserialize, Serialize};

const UNITS: [(&str, u32); 5] = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10), ("B", 0)];

/// A number of bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Size(pub u64);

/// Parses a size with its unit. `64M`, `64 MB` and `64mib` are all 64 × 2²⁰. A bare number could be
/// meant as bytes or as MiB, which `--memory` takes, and is refused.
impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic())?);
            let unit = unit.trim().to_ascii_uppercase();
            let is_named = |name: &str| {
                [&name[..1], &name.replace('i', ""), &name.to_ascii_uppercase()].contains(&&*unit)
            };
            let (_, shift) = UNITS.into_iter().find(|(name, _)| is_named(name))?;
            let (whole, fraction) = number.trim().split_once('.').unwrap_or((number.trim(), ""));
            let digits: u64 = format!("{whole}{fraction}").parse().ok()?;
            let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
            u64::try_from((u128::from(digits) << shift) / scale).ok().filter(|bytes| *bytes > 0)
        };
        parse().map(Self).context("give a size above 0 with its unit, such as 512K, 64M or 1.5G")
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, shift) =
            UNITS.into_iter().find(|(_, shift)| self.0 >> shift > 0).unwrap_or(UNITS[4]);
        match (u128::from(self.0) * 10) >> shift {
            tenths if tenths % 10 == 0 => write!(f, "{} {name}", tenths / 10),
            tenths => write!(f, "{}.{} {name}", tenths / 10, tenths % 10),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_is_read_in_any_spelling() {
        for text in ["1.5M", "1.5 MB", "1.5mib", "1536k", "1572864B"] {
            assert_eq!(text.parse::<Size>().unwrap().to_string(), "1.5 MiB", "{text}");
        }
    }

    #[test]
    fn a_size_needs_a_unit_and_a_number_above_zero() {
        for text in ["", "64", "M", "0G", "-1G", "1X", "1e3M", "1.2.3M", "99999999999T", "1,5G"] {
            let error = text.parse::<Size>().unwrap_err().to_string();
            assert!(error.starts_with("give a size above 0"), "{text}: {error}");
        }
    }
}
