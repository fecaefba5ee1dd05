//! Sets of hosts and ports, as a policy writes them.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use ipnet::IpNet;

use crate::address::unwrapped;
use crate::host::{parse_port, split_port};
use crate::{Host, Name, Target};

pub type Ports = RangeInclusive<u16>;

pub const ALL_PORTS: Ports = 1..=u16::MAX;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pattern {
    Exact(Name),
    /// `*.NAME`, which leaves out the name itself.
    Below(Name),
    /// `*`, which leaves out bare addresses.
    AnyName,
    Block(IpNet),
}

impl Pattern {
    pub fn matches(&self, host: &Host) -> bool {
        match (self, host) {
            (Self::Exact(ours), Host::Name(name)) => name == ours,
            (Self::Below(parent), Host::Name(name)) => name.is_below(parent),
            (Self::AnyName, Host::Name(_)) => true,
            (Self::Block(block), Host::Address(address)) => block.contains(&unwrapped(*address)),
            _ => false,
        }
    }

    /// Whether this matches all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        match (self, other) {
            (_, Self::Exact(name)) => self.matches(&Host::Name(name.clone())),
            (Self::Below(ours), Self::Below(theirs)) => theirs == ours || theirs.is_below(ours),
            (Self::AnyName, Self::Below(_) | Self::AnyName) => true,
            (Self::Block(ours), Self::Block(theirs)) => ours.contains(theirs),
            _ => false,
        }
    }
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text == "*" {
            return Ok(Self::AnyName);
        }
        if let Some(parent) = text.strip_prefix("*.") {
            return parent.parse().map(Self::Below);
        }
        ensure!(!text.contains('*'), "{text:?} has a misplaced *; write *.example.com");
        ensure!(
            !text.starts_with('.'),
            "{text:?} starts with a dot; write *{}",
            text.escape_debug()
        );
        let bare = text.trim_start_matches('[').trim_end_matches(']');
        let block = match bare.split_once('/') {
            Some((address, _)) if address.parse::<IpAddr>().is_ok() => {
                bare.parse().ok().with_context(|| format!("{text:?} is not a CIDR block"))?
            }
            Some(_) => bail!("{text:?} has a path; give the host alone, and the rest as `paths`"),
            None => match text.parse()? {
                Host::Name(name) => return Ok(Self::Exact(name)),
                Host::Address(address) => IpNet::from(unwrapped(address)),
            },
        };
        ensure!(
            block == block.trunc(),
            "{text:?} has bits set past its prefix; write {} or {}",
            block.trunc(),
            block.addr()
        );
        Ok(Self::Block(block))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exact(name) => name.fmt(f),
            Self::Below(name) => write!(f, "*.{name}"),
            Self::AnyName => f.write_str("*"),
            Self::Block(block) if block.prefix_len() == block.max_prefix_len() => {
                Host::Address(block.addr()).fmt(f)
            }
            Self::Block(IpNet::V4(block)) => block.fmt(f),
            Self::Block(IpNet::V6(block)) => write!(f, "[{block}]"),
        }
    }
}

/// `HOSTS[:PORTS]`. Without ports, where it stands decides which are meant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub(crate) hosts: Pattern,
    pub(crate) ports: Vec<Ports>,
}

impl Endpoint {
    pub fn matches(&self, Target { host, port }: &Target) -> bool {
        self.hosts.matches(host) && self.ports.iter().any(|ports| ports.contains(port))
    }

    pub(crate) fn or_on(mut self, ports: &[Ports]) -> Self {
        if self.ports.is_empty() {
            self.ports = ports.to_vec();
        }
        self
    }

    /// Whether `other` is within this, taking no ports for those that this has.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let has = |theirs: &Ports| {
            self.ports
                .iter()
                .any(|ours| ours.contains(theirs.start()) && ours.contains(theirs.end()))
        };
        self.hosts.covers(&other.hosts) && other.ports.iter().all(has)
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if let Some((_, rest)) = text.split_once("://") {
            bail!("{text:?} is a URL; write {:?}", rest.split('/').next().unwrap_or(rest));
        }
        let (hosts, ports) = split_port(text);
        let ports = ports.map(parse_ports).transpose()?;
        Ok(Self { hosts: hosts.parse()?, ports: Vec::from_iter(ports) })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.hosts.fmt(f)?;
        for (index, ports) in self.ports.iter().enumerate() {
            f.write_str(if index == 0 { ":" } else { "," })?;
            match (ports.start(), ports.end()) {
                _ if *ports == ALL_PORTS => f.write_str("*")?,
                (first, last) if first == last => first.fmt(f)?,
                (first, last) => write!(f, "{first}-{last}")?,
            }
        }
        Ok(())
    }
}

/// `PORT`, `FIRST-LAST` or `*`.
pub fn parse_ports(text: &str) -> Result<Ports> {
    if text == "*" {
        return Ok(ALL_PORTS);
    }
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let ports = parse_port(first.trim())?..=parse_port(last.trim())?;
    ensure!(!ports.is_empty(), "{text:?} runs backwards; write {}-{}", ports.end(), ports.start());
    Ok(ports)
}
