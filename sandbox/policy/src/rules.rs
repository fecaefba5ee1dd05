//! Holds the rules of a policy's `allow` list, and finds those for a target.

use std::ops::Range;

use crate::endpoints::Endpoints;
use crate::ports::Ports;
use crate::{Endpoint, Target};

/// What one item of `allow` says, apart from its hosts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    /// The rule's line in the file, or `None` for `--allow`.
    pub line: Option<usize>,
    /// The rule's `ports` key, which holds for the hosts that give none.
    pub ports: Ports,
    /// The allowed methods. An empty list allows any, here and in `paths`.
    pub methods: Vec<String>,
    pub paths: Vec<String>,
    /// The rule's `inspect` key. `None` inspects TLS unless another rule for the same target says
    /// not to.
    pub inspect: Option<bool>,
    pub model_api: bool,
    pub web_only: bool,
}

impl Rule {
    /// Returns whether the rule allows only some methods or paths.
    pub fn filters_requests(&self) -> bool {
        !self.methods.is_empty() || !self.paths.is_empty()
    }
}

/// All rules of a policy, with one index of their endpoints.
#[derive(Debug, Default, PartialEq)]
pub struct Rules {
    /// Each rule, with the part of `endpoints` that is its own.
    rules: Vec<(Rule, Range<usize>)>,
    pub endpoints: Endpoints,
    /// Whether the file has `[[allow]]` tables. TOML lets a rule be added only in the same form.
    pub are_tables: bool,
}

impl Rules {
    /// Indexes rules, each of which comes with its endpoints.
    pub fn new(all: Vec<(Rule, Vec<Endpoint>)>, are_tables: bool) -> Self {
        let mut rules = Vec::new();
        let mut endpoints = Vec::new();
        for (rule, own) in all {
            let start = endpoints.len();
            endpoints.extend(own);
            rules.push((rule, start..endpoints.len()));
        }
        Self { rules, endpoints: endpoints.into_iter().collect(), are_tables }
    }

    /// Returns each rule with its endpoints, in the order of the file.
    pub fn iter(&self) -> impl Iterator<Item = (&Rule, &[Endpoint])> {
        self.rules.iter().map(|(rule, own)| (rule, &self.endpoints.list()[own.clone()]))
    }

    /// Returns the rules that allow `target`, in the order of the file.
    pub fn for_target(&self, target: &Target) -> Vec<&Rule> {
        let owner = |place| self.rules.partition_point(|(_, own)| own.end <= place);
        let mut owners = Vec::from_iter(self.endpoints.places_of(target).map(owner));
        owners.sort_unstable();
        owners.dedup();
        owners.into_iter().map(|owner| &self.rules[owner].0).collect()
    }
}
