//! What a policy holds. The default allows nothing and has no secrets.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use bellglass_audit::Terms;
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::pattern::{ALL_PORTS, Ports};
use crate::{Endpoint, Keyring, Name, Target, Transform};

pub(crate) const WEB_PORTS: [Ports; 2] = [80..=80, 443..=443];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    /// Where it was read from.
    pub(crate) file: Option<PathBuf>,
    pub(crate) rules: Vec<Rule>,
    /// A target must also be on each of these lists.
    pub(crate) narrowings: Vec<Vec<Endpoint>>,
    /// A tenant's, like the keyring. No file has either.
    pub(crate) transforms: Vec<Transform>,
    pub keyring: Keyring,
    pub network: Network,
    pub pins: BTreeMap<Name, Vec<Pin>>,
    pub secrets: Vec<Secret>,
    /// Regular expressions for what else is to be redacted.
    pub redact: Vec<String>,
    pub audit: Audit,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Rule {
    /// `None` for `--allow`.
    pub line: Option<usize>,
    pub endpoints: Vec<Endpoint>,
    /// Empty allows any, here and in `paths`.
    pub methods: Vec<String>,
    pub paths: Vec<String>,
    pub inspect: bool,
    pub model_api: bool,
    pub web_only: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    pub(crate) deny: Vec<Endpoint>,
    /// Blocks that are not public, and that allowed names may resolve to.
    pub(crate) private: Vec<IpNet>,
    /// Empty for the host's own.
    pub resolvers: Vec<SocketAddr>,
    pub proxy: Option<Proxy>,
    pub(crate) no_proxy: Vec<Endpoint>,
    /// Trusted beside the host's own authorities, where the proxy verifies a server.
    pub ca_files: Vec<PathBuf>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Proxy {
    pub target: Target,
    /// `USER:PASSWORD`.
    pub credentials: Option<Vec<u8>>,
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.target, f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pin {
    pub address: IpAddr,
    /// In place of the one that the guest dials.
    pub port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Secret {
    /// Also the name of its variable and its file in the guest.
    pub name: String,
    pub source: Source,
    pub delivery: Delivery,
    pub hosts: Vec<Endpoint>,
    /// Those that a placeholder is replaced in, in lower case.
    pub headers: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Variable(String),
    File(PathBuf),
    Command {
        mint: Vec<String>,
        /// Is given the value on its standard input.
        revoke: Option<Vec<String>>,
        /// How long a value is used before the next is minted.
        refresh: Duration,
        /// The policy's folder.
        dir: PathBuf,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Placeholder,
    File,
    /// As well as the file.
    Variable,
}

impl Delivery {
    pub const ALL: [Self; 3] = [Self::Placeholder, Self::File, Self::Variable];

    pub fn name(self) -> &'static str {
        match self {
            Self::Placeholder => "placeholder",
            Self::File => "file",
            Self::Variable => "env",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Audit {
    pub terms: Terms,
    /// A file is recorded if it has more bytes than this.
    pub file_threshold: u64,
    /// And hashed unless it has more than this.
    pub hash_limit: u64,
    /// How much of each command's output is kept.
    pub output_cap: u64,
}

impl Default for Audit {
    fn default() -> Self {
        let terms = Terms::default();
        Self { terms, file_threshold: 1 << 20, hash_limit: 256 << 20, output_cap: 1 << 20 }
    }
}

impl Policy {
    /// The operator's shorthand, where there is no file.
    pub fn allowing(endpoints: Vec<Endpoint>) -> Self {
        let endpoints = Vec::from_iter(endpoints.into_iter().map(|it| it.or_on(&WEB_PORTS)));
        let rule = (!endpoints.is_empty()).then(|| Rule { endpoints, ..Rule::default() });
        Self { rules: Vec::from_iter(rule), ..Self::default() }
    }

    /// Keeps only what is also among `endpoints`. Asking for more than there is, is an error.
    pub fn narrowed_to(mut self, endpoints: Vec<Endpoint>) -> Result<Self> {
        for endpoint in &endpoints {
            ensure!(
                self.has_rule_for(endpoint),
                "the policy does not allow {endpoint}, and can only be narrowed; add it to the file"
            );
        }
        self.narrowings.push(endpoints.into_iter().map(|it| it.or_on(&[ALL_PORTS])).collect());
        Ok(self)
    }

    /// Adds to its deny list.
    pub fn denying(mut self, endpoints: Vec<Endpoint>) -> Self {
        self.network.deny.extend(endpoints.into_iter().map(|it| it.or_on(&[ALL_PORTS])));
        self
    }

    pub fn has_rule_for(&self, endpoint: &Endpoint) -> bool {
        self.endpoints().any(|allowed| allowed.covers(endpoint))
    }

    pub(crate) fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.rules.iter().flat_map(|rule| &rule.endpoints)
    }

    pub fn secret(&self, name: &str) -> Result<&Secret> {
        self.secrets.iter().find(|secret| secret.name == name).ok_or_else(|| {
            let names = self.secrets.iter().map(|secret| secret.name.as_str());
            let hint = crate::file::closest(name, names)
                .map_or(format!("declare it as [secrets.{}]", name.escape_debug()), |it| {
                    format!("did you mean {it}?")
                });
            anyhow::anyhow!("the policy has no secret {name:?}; {hint}")
        })
    }

    /// Whether the proxy may ever end a guest's TLS, so that the guest must trust its authority.
    pub fn inspects(&self) -> bool {
        self.rules.iter().any(|rule| rule.inspect || rule.is_picky())
            || self.secrets.iter().any(|secret| !secret.hosts.is_empty())
            || self.transforms.iter().any(|transform| !transform.headers.is_empty())
    }

    /// For the audit log. It leaves out what may hold a credential: commands, passwords and the
    /// values of headers.
    pub fn summary(&self) -> Value {
        fn texts<T: ToString>(items: &[T]) -> Vec<String> {
            items.iter().map(T::to_string).collect()
        }
        let Self {
            file,
            rules,
            narrowings,
            transforms,
            keyring: _,
            network,
            pins,
            secrets,
            redact,
            audit,
        } = self;
        let rules = rules.iter().map(|rule| {
            let Rule { line, endpoints, methods, paths, inspect, model_api, web_only } = rule;
            json!({
                "line": line, "hosts": texts(endpoints), "methods": methods, "paths": paths,
                "inspect": inspect, "model_api": model_api, "web_only": web_only,
            })
        });
        let secrets = secrets.iter().map(|Secret { name, source, delivery, hosts, headers }| {
            let source = match source {
                Source::Variable(_) => "env",
                Source::File(_) => "file",
                Source::Command { .. } => "command",
            };
            json!({
                "name": name, "source": source, "deliver": delivery.name(),
                "hosts": texts(hosts), "headers": headers,
            })
        });
        let transforms = transforms.iter().map(|Transform { hosts, headers }| {
            json!({ "hosts": hosts.to_string(), "headers": Vec::from_iter(headers.keys()) })
        });
        let pins = pins.iter().map(|(name, pins)| (name.to_string(), texts(pins).into()));
        json!({
            "file": file.as_ref().map(|path| path.to_string_lossy()),
            "allow": Vec::from_iter(rules),
            "narrowed_to": Vec::from_iter(narrowings.iter().map(|list| texts(list))),
            "deny": texts(&network.deny),
            "transforms": Vec::from_iter(transforms),
            "private": texts(&network.private),
            "pins": Value::Object(pins.collect()),
            "resolvers": texts(&network.resolvers),
            "proxy": network.proxy.as_ref().map(|proxy| proxy.target.to_string()),
            "no_proxy": texts(&network.no_proxy),
            "ca_files": Vec::from_iter(network.ca_files.iter().map(|path| path.to_string_lossy())),
            "secrets": Vec::from_iter(secrets),
            "redact_patterns": redact.len(),
            "audit": {
                "file_threshold": audit.file_threshold, "hash_limit": audit.hash_limit,
                "output_cap": audit.output_cap, "max_size": audit.terms.max_bytes,
                "rate": audit.terms.bytes_per_second, "sync": audit.terms.sync,
            },
        })
    }
}

impl Rule {
    /// Whether it allows only some requests.
    pub fn is_picky(&self) -> bool {
        !self.methods.is_empty() || !self.paths.is_empty()
    }
}

impl fmt::Display for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => SocketAddr::new(self.address, port).fmt(f),
            None => self.address.fmt(f),
        }
    }
}
