//! What a policy holds. The default allows nothing and has no secrets.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use bellglass_audit::Terms;
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::endpoints::Endpoints;
use crate::ports::Ports;
use crate::rules::{Rule, Rules};
use crate::{Endpoint, Keyring, Name, Target, Transform};

/// Clones share all that can be large, so that each sandbox can have one of its own.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    /// Where it was read from.
    pub(crate) file: Option<PathBuf>,
    pub(crate) rules: Arc<Rules>,
    /// A target must also be on each of these lists.
    pub(crate) narrowings: Vec<Arc<Endpoints>>,
    /// A tenant's, like the keyring. No file has either.
    pub(crate) transforms: Arc<Vec<Transform>>,
    pub keyring: Keyring,
    pub network: Network,
    pub pins: Arc<BTreeMap<Name, Vec<Pin>>>,
    pub secrets: Arc<[Secret]>,
    /// The hosts of all `secrets`.
    pub(crate) secret_hosts: Arc<Endpoints>,
    /// Regular expressions for what else is to be redacted.
    pub redact: Vec<String>,
    pub audit: Audit,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    /// The file's list, and those that were added to it.
    pub(crate) deny: Vec<Arc<Endpoints>>,
    /// Blocks that are not public, and that allowed names may resolve to.
    pub(crate) private: Arc<[IpNet]>,
    /// Empty for the host's own.
    pub resolvers: Vec<SocketAddr>,
    pub proxy: Option<Proxy>,
    /// Whether any name that the host cannot resolve is left to the proxy, with no check of its
    /// addresses.
    pub proxy_resolves: bool,
    pub(crate) no_proxy: Arc<Endpoints>,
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
        let ports = Ports::web();
        let endpoints = Vec::from_iter(endpoints.into_iter().map(|it| it.or_on(&ports)));
        let rule = (!endpoints.is_empty()).then(|| (Rule { ports, ..Rule::default() }, endpoints));
        Self { rules: Arc::new(Rules::new(Vec::from_iter(rule), false)), ..Self::default() }
    }

    /// Keeps only what is also among `endpoints`. Asking for more than there is, is an error.
    pub fn narrowed_to(mut self, endpoints: Vec<Endpoint>) -> Result<Self> {
        for endpoint in &endpoints {
            ensure!(
                self.has_rule_for(endpoint),
                "the policy does not allow {endpoint}, and can only be narrowed; add it to the file"
            );
        }
        self.narrowings.push(on_any_port(endpoints));
        Ok(self)
    }

    /// Adds to its deny list.
    pub fn denying(mut self, endpoints: Vec<Endpoint>) -> Self {
        self.network.deny.push(on_any_port(endpoints));
        self
    }

    pub fn has_rule_for(&self, endpoint: &Endpoint) -> bool {
        self.rules.endpoints.covers(endpoint)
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
        let allows_any = !self.rules.endpoints.list().is_empty()
            && self.narrowings.iter().all(|kept| !kept.list().is_empty());
        let may_inspect = self.rules.iter().any(|(rule, _)| rule.inspect != Some(false))
            || !self.secret_hosts.list().is_empty()
            || self.transforms.iter().any(|transform| !transform.headers.is_empty());
        allows_any && may_inspect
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
            secret_hosts: _,
            redact,
            audit,
        } = self;
        let rules = rules.iter().map(|(rule, endpoints)| {
            let Rule { line, ports, methods, paths, inspect, model_api, web_only } = rule;
            let mut rule = json!({
                "line": line, "hosts": texts(endpoints), "methods": methods, "paths": paths,
                "inspect": inspect.unwrap_or(true), "model_api": model_api, "web_only": web_only,
            });
            if let Some(ports) = ports.in_full_if_long() {
                rule["ports"] = ports.into();
            }
            rule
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
            "narrowed_to": Vec::from_iter(narrowings.iter().map(|kept| texts(kept.list()))),
            "deny": Vec::from_iter(network.deny.iter().flat_map(|denied| texts(denied.list()))),
            "transforms": Vec::from_iter(transforms),
            "private": texts(&network.private),
            "pins": Value::Object(pins.collect()),
            "resolvers": texts(&network.resolvers),
            "proxy": network.proxy.as_ref().map(|proxy| proxy.target.to_string()),
            "proxy_resolves": network.proxy_resolves,
            "no_proxy": texts(network.no_proxy.list()),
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

/// Indexes `endpoints`, and has those that give no port stand for all ports.
pub(crate) fn on_any_port(endpoints: Vec<Endpoint>) -> Arc<Endpoints> {
    let all = Ports::all();
    Arc::new(endpoints.into_iter().map(|endpoint| endpoint.or_on(&all)).collect())
}

impl fmt::Display for Pin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            Some(port) => SocketAddr::new(self.address, port).fmt(f),
            None => self.address.fmt(f),
        }
    }
}
