//! Indexes a list of endpoints by host, so that a decision does not read the whole list.

use std::collections::HashMap;
use std::iter;

use crate::pattern::Pattern;
use crate::{Endpoint, Host, Target};

/// A list of endpoints, with its index.
#[derive(Debug, Default, PartialEq)]
pub struct Endpoints {
    list: Vec<Endpoint>,
    /// The places in `list` of the endpoints that have each pattern.
    places: HashMap<Pattern, Vec<usize>>,
}

impl Endpoints {
    /// Returns the endpoints in the order that they were given.
    pub fn list(&self) -> &[Endpoint] {
        &self.list
    }

    /// Returns the endpoints that match `host`, on whatever ports.
    pub fn for_host(&self, host: &Host) -> impl Iterator<Item = &Endpoint> + use<'_> {
        self.places_covering(Pattern::only(host)).map(|place| &self.list[place])
    }

    /// Returns the places in the list of the endpoints that match `target`, in no particular order.
    pub fn places_of(&self, target: &Target) -> impl Iterator<Item = usize> + use<'_> {
        let port = target.port;
        let places = self.places_covering(Pattern::only(&target.host));
        places.filter(move |place| self.list[*place].ports.contains(port))
    }

    /// Returns whether any endpoint matches `target`.
    pub fn matches(&self, target: &Target) -> bool {
        self.places_of(target).next().is_some()
    }

    /// Returns whether one endpoint has all of `other`'s hosts, and the ports that `other` names.
    pub fn covers(&self, other: &Endpoint) -> bool {
        let mut places = self.places_covering(other.hosts.clone());
        places.any(|place| self.list[place].ports.covers(&other.ports))
    }

    fn places_covering(&self, hosts: Pattern) -> impl Iterator<Item = usize> {
        let patterns = iter::successors(Some(hosts), Pattern::next_wider);
        patterns.filter_map(|pattern| self.places.get(&pattern)).flatten().copied()
    }
}

impl FromIterator<Endpoint> for Endpoints {
    fn from_iter<I: IntoIterator<Item = Endpoint>>(endpoints: I) -> Self {
        let list = Vec::from_iter(endpoints);
        let mut places = HashMap::<_, Vec<_>>::new();
        for (place, endpoint) in list.iter().enumerate() {
            places.entry(endpoint.hosts.clone()).or_default().push(place);
        }
        Self { list, places }
    }
}
