//! Reads and writes JSON objects that are stored with the version of their format, under the key
//! `format`.
//!
//! An object without that key has format 1. A later format than this build knows is refused, since
//! reading it as an earlier one could lose what it holds.

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Writes the struct `value` as JSON, with `format` beside its own fields.
pub fn to_json(format: u32, value: &impl Serialize) -> Result<String> {
    #[derive(Serialize)]
    struct Versioned<'a, T> {
        format: u32,
        #[serde(flatten)]
        value: &'a T,
    }
    Ok(serde_json::to_string(&Versioned { format, value })?)
}

/// Reads an object of any format up to `newest`.
pub fn from_json<T: DeserializeOwned>(newest: u32, json: &[u8]) -> Result<T> {
    format_of(newest, json)?;
    Ok(serde_json::from_slice(json)?)
}

/// Returns the format of an object, and fails if that is later than `newest`.
pub fn format_of(newest: u32, json: &[u8]) -> Result<u32> {
    #[derive(Deserialize)]
    struct Version {
        format: Option<u32>,
    }
    let format = serde_json::from_slice::<Version>(json)?.format.unwrap_or(1);
    ensure!(
        format <= newest,
        "the stored data has format {format}, but this build reads up to format {newest}"
    );
    Ok(format)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Sample {
        number: u8,
    }

    #[test]
    fn a_known_format_is_read() {
        let json = to_json(2, &Sample { number: 7 }).unwrap();
        assert_eq!(from_json::<Sample>(2, json.as_bytes()).unwrap(), Sample { number: 7 });
    }

    #[test]
    fn an_object_without_a_format_has_format_1() {
        assert_eq!(format_of(2, br#"{"number":7}"#).unwrap(), 1);
    }

    #[test]
    fn a_later_format_is_refused() {
        let json = to_json(2, &Sample { number: 7 }).unwrap();
        let refusal = from_json::<Sample>(1, json.as_bytes()).unwrap_err();
        assert_eq!(
            refusal.to_string(),
            "the stored data has format 2, but this build reads up to format 1"
        );
    }
}
