//! The rules of a policy's `allow`.

use std::ops::Range;

use crate::endpoints::Endpoints;
use crate::ports::Ports;
use crate::{Endpoint, Target};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rule {
    /// `None` for `--allow`.
    pub line: Option<usize>,
    /// Its `ports` key, which holds for the hosts that give none.
    pub ports: Ports,
    /// Empty allows any, here and in `paths`.
    pub methods: Vec<String>,
    pub paths: Vec<String>,
    /// `None` inspects TLS unless another rule for the same target says not to.
    pub inspect: Option<bool>,
    pub model_api: bool,
    pub web_only: bool,
}

impl Rule {
    /// Whether it allows only some requests.
    pub fn is_picky(&self) -> bool {
        !self.methods.is_empty() || !self.paths.is_empty()
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct Rules {
    /// Each rule, with the part of `endpoints` that is its own.
    rules: Vec<(Rule, Range<usize>)>,
    pub endpoints: Endpoints,
    /// Whether the file has `[[allow]]` tables. TOML lets a rule be added only in the same form.
    pub are_tables: bool,
}

impl Rules {
    pub fn new(all: Vec<(Rule, Vec<Endpoint>)>, are_tables: bool) -> Self {
        let (mut rules, mut endpoints) = (Vec::new(), Vec::new());
        for (rule, own) in all {
            let start = endpoints.len();
            endpoints.extend(own);
            rules.push((rule, start..endpoints.len()));
        }
        Self { rules, endpoints: endpoints.into_iter().collect(), are_tables }
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Rule, &[Endpoint])> {
        self.rules.iter().map(|(rule, own)| (rule, &self.endpoints.list()[own.clone()]))
    }

    /// Those that allow `target`, in the order of the file.
    pub fn for_target(&self, target: &Target) -> Vec<&Rule> {
        let owner = |place| self.rules.partition_point(|(_, own)| own.end <= place);
        let mut owners = Vec::from_iter(self.endpoints.places_of(target).map(owner));
        owners.sort_unstable();
        owners.dedup();
        owners.into_iter().map(|owner| &self.rules[owner].0).collect()
    }
}
