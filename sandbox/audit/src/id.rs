//! Defines the id of a sandbox, which also names its log.

use std::str::FromStr;
use std::{fmt, io};

use anyhow::{Context, Error, Result};
use serde::{Deserialize, Serialize};

use crate::key;

/// The id of a sandbox: 96 random bits, which makes it unique across hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SandboxId(u128);

impl SandboxId {
    /// The id of a log that discards its records.
    pub(crate) const NONE: Self = Self(0);

    /// Makes a new id from the kernel's random bytes.
    pub fn random() -> io::Result<Self> {
        Ok(Self(u128::from_le_bytes(key::random()?) >> 32))
    }
}

impl fmt::Display for SandboxId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:024x}", self.0)
    }
}

impl FromStr for SandboxId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_valid = text.len() == 24 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let number = u128::from_str_radix(text, 16).ok().filter(|_| is_valid);
        number.map(Self).context("a sandbox's id is 24 hexadecimal digits")
    }
}

impl TryFrom<String> for SandboxId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<SandboxId> for String {
    fn from(id: SandboxId) -> Self {
        id.to_string()
    }
}
