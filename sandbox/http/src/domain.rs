//! The name under which clients reach the daemon, and below which each port of a guest's has a host.

use std::str::FromStr;

use anyhow::{Context, Error, Result};
use bellglass_policy::Name;

/// The daemon's name, with its port.
#[derive(Clone)]
pub struct Domain {
    /// The name in DNS.
    pub name: Name,
    /// The port as clients see it, which behind a proxy is not the daemon's.
    pub port: Option<u16>,
}

impl Domain {
    /// Returns the name and the port as the SDKs put them in a URL.
    pub fn authority(&self) -> String {
        match self.port {
            None | Some(443) => self.name.to_string(),
            Some(port) => format!("{}:{port}", self.name),
        }
    }
}

impl FromStr for Domain {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (name, port) =
            text.split_once(':').map_or((text, None), |(name, port)| (name, Some(port)));
        let port = port
            .map(str::parse)
            .transpose()
            .context("give a name such as example.com or example.com:443")?;
        Ok(Self { name: name.parse()?, port })
    }
}
