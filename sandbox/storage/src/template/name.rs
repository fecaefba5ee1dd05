//! Validates a template's name, so that it is safe as a file's name, in a message and on a command
//! line.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};
use bellglass_setup::Artifact;
use serde::{Deserialize, Serialize};

const MAX_LEN: usize = 100;

/// A template's name, which has been checked to be valid.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    pub(super) fn of_built_in(artifact: Artifact) -> Self {
        Self(artifact.name().to_owned())
    }

    /// Returns the name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        ensure!(
            text.len() <= MAX_LEN
                && text.starts_with(|first: char| first.is_ascii_alphanumeric())
                && text
                    .bytes()
                    .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_' | b'-')),
            "a template's name is up to {MAX_LEN} lower-case letters, digits and `._-`, \
             and starts with a letter or a digit"
        );
        Ok(Self(text))
    }
}

impl FromStr for Name {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_have_dots_dashes_and_underscores() {
        assert_eq!("python-3.12_a".parse::<Name>().unwrap().as_str(), "python-3.12_a");
    }

    #[test]
    fn a_name_is_never_a_path() {
        for text in
            ["", ".", "..", "../a", "/a", "a/b", "a\0", "a\n", "-a", "A", "é", &"a".repeat(101)]
        {
            let parsed = text.parse::<Name>().unwrap_err().to_string();
            assert!(parsed.starts_with("a template's name is"), "{text:?}: {parsed}");
            let loaded = serde_json::from_value::<Name>(text.into()).unwrap_err().to_string();
            assert!(loaded.starts_with("a template's name is"), "{text:?}: {loaded}");
        }
    }
}
