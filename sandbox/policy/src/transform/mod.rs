//! Defines a tenant's header rules, which E2B calls transforms: the headers that the proxy sets on
//! the tenant's behalf, and the tenant's own secrets in them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use crate::Endpoint;
use crate::pattern::Pattern;
use crate::ports::Ports;

/// The headers that make some servers act on another method or path than the one that was checked.
pub const OVERRIDES: [&str; 5] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

/// The headers that say where a request goes, where it ends, or whether its reply can be read.
const RESERVED_HEADERS: [&str; 10] = [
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

/// The most secrets in all of a sandbox's transforms. Each is searched for in all of its output.
pub(crate) const MAX_SECRETS: usize = 16;

/// A reference to a tenant's secret in a text, which E2B's SDKs spell `${e2b.secrets.NAME}`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Reference(String);

impl Reference {
    /// The text with which every placeholder begins.
    pub const START: &str = "${e2b.secrets.";

    /// The prefix of a reference that is random, and not its secret's name.
    pub const RANDOM: &str = "v2.";

    /// Makes a reference from a name in any letter case.
    pub fn new(name: &str) -> Self {
        Self(name.to_ascii_lowercase())
    }

    /// Returns the name, in lower case.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns whether the reference is random, and so must be kept as secret as a credential.
    pub fn is_random(&self) -> bool {
        self.0.starts_with(Self::RANDOM)
    }

    /// Returns the whole placeholder, with its braces.
    pub fn placeholder(&self) -> String {
        format!("{}{}}}", Self::START, self.0)
    }
}

/// Writes the secret's name. A random reference is as good as a credential, and is never shown.
impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_random() { "with that placeholder" } else { &self.0 })
    }
}

/// A text with placeholders for secrets in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecretTemplate {
    /// Each secret, with the text before it.
    pub secrets: Vec<(String, Reference)>,
    /// The text after the last placeholder.
    pub end: String,
}

impl SecretTemplate {
    /// Splits a text at its placeholders. An error does not quote the text, which may be a
    /// credential.
    pub fn parse(mut text: &str) -> Result<Self> {
        let mut secrets = Vec::new();
        while let Some((before, rest)) = text.split_once(Reference::START) {
            let (name, after) =
                rest.split_once('}').context("a secret's placeholder lacks its }")?;
            text = after;
            ensure!(
                (1..=LONGEST_NAME).contains(&name.len()) && !name.contains('{'),
                "a placeholder must hold a secret's name"
            );
            secrets.push((before.to_owned(), Reference::new(name)));
        }
        Ok(Self { secrets, end: text.to_owned() })
    }

    /// Returns the secrets that the text names, in order.
    pub fn references(&self) -> impl Iterator<Item = &Reference> {
        self.secrets.iter().map(|(_, reference)| reference)
    }
}

/// A header that a [`Transform`] sets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    pub value: SecretTemplate,
    /// The text that the guest must send in this header for the proxy to set it. Only a value with
    /// a random placeholder has this condition.
    pub required_value: Option<String>,
}

impl Header {
    fn new(name: &str, text: &str) -> Result<Self> {
        let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        ensure!(
            (1..=LONGEST_NAME).contains(&name.len()) && name.bytes().all(is_token),
            "the name is not a header's name"
        );
        // Many servers take an underscore for a dash.
        let dashed = name.replace('_', "-");
        ensure!(
            !RESERVED_HEADERS.iter().chain(&OVERRIDES).any(|reserved| *reserved == dashed),
            "no rule may set it, since the proxy's checks depend on it"
        );
        let text = text.trim_matches([' ', '\t']);
        ensure!(!text.contains(char::is_control), "the header's value has a control character");
        ensure!(!text.contains("${e2b.identity."), "there are no iam tokens here");
        let value = SecretTemplate::parse(text)?;
        ensure!(
            value.secrets.len() <= MAX_IN_A_HEADER,
            "a header may hold at most {MAX_IN_A_HEADER} secrets"
        );
        let required_value = value.references().any(Reference::is_random).then(|| text.to_owned());
        Ok(Self { value, required_value })
    }
}

/// The headers that are set on each request over verified TLS to some hosts. A transform does not
/// allow those hosts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transform {
    pub hosts: Endpoint,
    /// The headers, by their names in lower case.
    pub headers: BTreeMap<String, Header>,
}

impl Transform {
    /// Makes a transform from headers' names and values. If two headers have one name, the later
    /// holds.
    pub fn new<'a>(hosts: &str, all: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let hosts = hosts.parse::<Endpoint>()?.with_default_ports(&Ports::https());
        let is_named = matches!(hosts.hosts, Pattern::Exact(_) | Pattern::Below(_));
        ensure!(is_named, "give a name, such as api.example.com or *.example.com");
        let mut headers = BTreeMap::new();
        for (name, text) in all {
            let lower = name.to_ascii_lowercase();
            let header = Header::new(&lower, text).with_context(|| format!("{name:?}"))?;
            headers.insert(lower, header);
        }
        ensure!(headers.len() <= MAX_HEADERS, "a rule may set at most {MAX_HEADERS} headers");
        Ok(Self { hosts, headers })
    }

    /// Returns the secrets that the headers name.
    pub fn references(&self) -> impl Iterator<Item = &Reference> {
        self.headers.values().flat_map(|header| header.value.references())
    }

    /// Ranks the transforms that match one target: an exact name is highest, then the longest
    /// wildcard.
    pub(crate) fn specificity(&self) -> usize {
        match &self.hosts.hosts {
            Pattern::Below(parent) => parent.as_str().len(),
            _ => usize::MAX,
        }
    }
}

/// One of a tenant's secrets, with its present value.
pub struct TenantSecret {
    pub name: String,
    pub value: Vec<u8>,
}

type Find = dyn Fn(&Reference) -> Result<Option<TenantSecret>> + Send + Sync;

/// The way to look up a tenant's secrets. The operator's are never among them. The default has
/// none.
#[derive(Clone, Default)]
pub struct Keyring(Option<Arc<Find>>);

impl Keyring {
    /// Makes a keyring from a lookup function. A guest may see the errors of `find`.
    pub fn new(
        find: impl Fn(&Reference) -> Result<Option<TenantSecret>> + Send + Sync + 'static,
    ) -> Self {
        Self(Some(Arc::new(find)))
    }

    /// Returns the secret that `reference` stands for, if the tenant has it.
    pub fn find(&self, reference: &Reference) -> Result<Option<TenantSecret>> {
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

#[cfg(test)]
mod tests;
