//! Headers that the proxy sets on a tenant's behalf, and the tenant's own secrets in them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use crate::pattern::Pattern;
use crate::ports::Ports;
use crate::{Endpoint, Policy, Target};

/// With these, some servers act on another method or path than the one that was checked.
pub const OVERRIDES: [&str; 5] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

/// These say where a request goes, where it ends, or whether its reply can be read.
const THE_PROXYS_OWN: [&str; 10] = [
    "accept-encoding",
    "connection",
    "content-length",
    "expect",
    "host",
    "proxy-authorization",
    "sec-websocket-extensions",
    "te",
    "transfer-encoding",
    "upgrade",
];

const MAX_HEADERS: usize = 32;
const LONGEST_NAME: usize = 128;
const MAX_IN_A_HEADER: usize = 4;

/// In all of a sandbox's transforms. Each is searched for in all of its output.
const MAX_SECRETS: usize = 16;

/// What stands for a secret in a text, as E2B's SDKs spell it: `${e2b.secrets.NAME}`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reference(String);

impl Reference {
    pub const START: &str = "${e2b.secrets.";

    /// Begins one that is random, and not its secret's name.
    pub const RANDOM: &str = "v2.";

    pub fn new(name: &str) -> Self {
        Self(name.to_ascii_lowercase())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_random(&self) -> bool {
        self.0.starts_with(Self::RANDOM)
    }

    pub fn placeholder(&self) -> String {
        format!("{}{}}}", Self::START, self.0)
    }
}

/// A random one is as good as a credential, and is never shown.
impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_random() { "with that placeholder" } else { &self.0 })
    }
}

/// A text with secrets in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filling {
    /// Each secret, with the text before it.
    pub secrets: Vec<(String, Reference)>,
    pub end: String,
}

impl Filling {
    /// An error does not quote the text, which may be a credential.
    pub fn parse(mut text: &str) -> Result<Self> {
        let mut secrets = Vec::new();
        while let Some((before, rest)) = text.split_once(Reference::START) {
            let name;
            (name, text) = rest.split_once('}').context("a secret's placeholder lacks its }")?;
            ensure!(
                (1..=LONGEST_NAME).contains(&name.len()) && !name.contains('{'),
                "a placeholder must hold a secret's name"
            );
            secrets.push((before.to_owned(), Reference::new(name)));
        }
        Ok(Self { secrets, end: text.to_owned() })
    }

    pub fn references(&self) -> impl Iterator<Item = &Reference> {
        self.secrets.iter().map(|(_, reference)| reference)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    pub value: Filling,
    /// With a random placeholder, it is set only where the guest sends it with just this text.
    pub cue: Option<String>,
}

impl Header {
    fn new(name: &str, text: &str) -> Result<Self> {
        let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        ensure!(
            (1..=LONGEST_NAME).contains(&name.len()) && name.bytes().all(is_token),
            "it is not a header's name"
        );
        // Many servers take an underscore for a dash.
        let dashed = name.replace('_', "-");
        ensure!(
            !THE_PROXYS_OWN.iter().chain(&OVERRIDES).any(|it| *it == dashed),
            "no rule may set it, since the proxy's checks depend on it"
        );
        let text = text.trim_matches([' ', '\t']);
        ensure!(!text.contains(char::is_control), "its value has a control character");
        ensure!(!text.contains("${e2b.identity."), "there are no iam tokens here");
        let value = Filling::parse(text)?;
        ensure!(
            value.secrets.len() <= MAX_IN_A_HEADER,
            "it may hold at most {MAX_IN_A_HEADER} secrets"
        );
        let cue = value.references().any(Reference::is_random).then(|| text.to_owned());
        Ok(Self { value, cue })
    }
}

/// What is set on each request over verified TLS to some hosts. It does not allow them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transform {
    pub hosts: Endpoint,
    /// By their names in lower case.
    pub headers: BTreeMap<String, Header>,
}

impl Transform {
    /// Of two headers with one name, the later holds.
    pub fn new<'a>(hosts: &str, all: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let hosts = hosts.parse::<Endpoint>()?.or_on(&Ports::https());
        let is_named = matches!(hosts.hosts, Pattern::Exact(_) | Pattern::Below(_));
        ensure!(is_named, "give a name, such as api.example.com or *.example.com");
        let mut headers = BTreeMap::new();
        for (name, text) in all {
            let lower = name.to_ascii_lowercase();
            let header = Header::new(&lower, text).with_context(|| format!("{name:?}"))?;
            headers.insert(lower, header);
        }
        ensure!(headers.len() <= MAX_HEADERS, "it may set at most {MAX_HEADERS} headers");
        Ok(Self { hosts, headers })
    }

    pub fn references(&self) -> impl Iterator<Item = &Reference> {
        self.headers.values().flat_map(|header| header.value.references())
    }

    fn closeness(&self) -> usize {
        match &self.hosts.hosts {
            Pattern::Below(parent) => parent.as_str().len(),
            _ => usize::MAX,
        }
    }
}

/// One of a tenant's secrets, as it is now.
pub struct Kept {
    pub name: String,
    pub value: Vec<u8>,
}

type Find = dyn Fn(&Reference) -> Result<Option<Kept>> + Send + Sync;

/// Where a tenant's secrets are found. The operator's are never among them. The default has none.
#[derive(Clone, Default)]
pub struct Keyring(Option<Arc<Find>>);

impl Keyring {
    /// A guest may see the errors of `find`.
    pub fn new(find: impl Fn(&Reference) -> Result<Option<Kept>> + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(find)))
    }

    pub fn find(&self, reference: &Reference) -> Result<Option<Kept>> {
        self.0.as_ref().map_or(Ok(None), |find| find(reference))
    }
}

impl fmt::Debug for Keyring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Keyring(..)")
    }
}

impl PartialEq for Keyring {
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Some(ours), Some(theirs)) => Arc::ptr_eq(ours, theirs),
            (ours, theirs) => ours.is_none() && theirs.is_none(),
        }
    }
}

impl Policy {
    pub fn transforming(mut self, transforms: Vec<Transform>) -> Result<Self> {
        Arc::make_mut(&mut self.transforms).extend(transforms);
        let mut seen = HashSet::new();
        if let Some(repeated) = self.transforms.iter().find(|it| !seen.insert(&it.hosts)) {
            bail!("{} is there twice", repeated.hosts);
        }
        ensure!(
            self.references().len() <= MAX_SECRETS,
            "at most {MAX_SECRETS} secrets may be named"
        );
        Ok(self)
    }

    pub fn transforms(&self) -> &[Transform] {
        &self.transforms
    }

    /// The one that names it, or else the longest wildcard. They are never merged.
    pub fn transform_for(&self, target: &Target) -> Option<&Transform> {
        let matching = self.transforms.iter().filter(|it| it.hosts.matches(target));
        matching.max_by_key(|it| it.closeness()).filter(|it| !it.headers.is_empty())
    }

    /// The tenant's secrets that its transforms name.
    pub fn references(&self) -> BTreeSet<&Reference> {
        self.transforms.iter().flat_map(Transform::references).collect()
    }
}

#[cfg(test)]
mod tests;
