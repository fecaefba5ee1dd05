//! Gives each allowed name an address of our own. So the address that a guest dials says which
//! name was checked, even where many names share a real one.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use bellglass_policy::Name;
use tokio::time::Instant;

/// The addresses that a guest has been given for names, oldest first.
pub type Bindings = Vec<(Ipv4Addr, Name)>;

/// What `bindings` became, in a guest that was then given addresses for these names in turn.
pub fn rebind(bindings: Bindings, names: &[Name]) -> Bindings {
    let mut table = Names::restore(bindings);
    names.iter().for_each(|name| _ = table.bind(name, Vec::new()));
    table.bindings()
}

/// Past this, the one that was looked up longest ago is forgotten.
const MAX_NAMES: usize = 4096;

/// How long connections use a lookup's answer before the name is resolved again.
const FRESH: Duration = Duration::from_secs(30);

const BLOCK: [u8; 2] = [198, 19];

pub struct Names {
    entries: VecDeque<Entry>,
    last: u16,
}

struct Entry {
    address: Ipv4Addr,
    name: Name,
    answer: Option<(Instant, Vec<IpAddr>)>,
}

pub fn is_ours(address: Ipv4Addr) -> bool {
    address.octets().starts_with(&BLOCK)
}

impl Names {
    pub fn restore(bindings: Bindings) -> Self {
        let entry = |(address, name)| Entry { address, name, answer: None };
        Self { entries: bindings.into_iter().take(MAX_NAMES).map(entry).collect(), last: 0 }
    }

    pub fn bindings(&self) -> Bindings {
        self.entries.iter().map(|entry| (entry.address, entry.name.clone())).collect()
    }

    pub fn bind(&mut self, name: &Name, answer: Vec<IpAddr>) -> Ipv4Addr {
        let known = self.entries.iter().rposition(|entry| entry.name == *name);
        let address = match known.and_then(|index| self.entries.remove(index)) {
            Some(entry) => entry.address,
            None => self.unused_address(),
        };
        if self.entries.len() == MAX_NAMES {
            self.entries.pop_front();
        }
        let answer = Some((Instant::now(), answer));
        self.entries.push_back(Entry { address, name: name.clone(), answer });
        address
    }

    pub fn name_at(&self, address: IpAddr) -> Option<Name> {
        self.entries.iter().rfind(|entry| entry.address == address).map(|entry| entry.name.clone())
    }

    pub fn fresh_answer(&self, name: &Name) -> Option<Vec<IpAddr>> {
        let (time, answer) =
            self.entries.iter().rfind(|entry| entry.name == *name)?.answer.as_ref()?;
        (time.elapsed() < FRESH).then(|| answer.clone())
    }

    fn unused_address(&mut self) -> Ipv4Addr {
        loop {
            self.last = self.last.wrapping_add(1);
            let [high, low] = self.last.to_be_bytes();
            let address = Ipv4Addr::new(BLOCK[0], BLOCK[1], high, low);
            if !matches!(low, 0 | 255) && self.entries.iter().all(|entry| entry.address != address)
            {
                return address;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_bounded_and_a_copy_keeps_its_addresses() {
        let name = |number: usize| format!("n{number}.example.com").parse().unwrap();
        let mut names = Names::restore(Vec::new());
        let all =
            Vec::from_iter((0..=MAX_NAMES).map(|number| names.bind(&name(number), Vec::new())));
        assert_eq!(names.bindings().len(), MAX_NAMES);
        assert_eq!(names.name_at(all[0].into()), None);

        let mut copy = Names::restore(names.bindings());
        assert_eq!(copy.bind(&name(7), Vec::new()), all[7]);
        assert!(!all[1..].contains(&copy.bind(&name(99_999), Vec::new())));
        assert_eq!(copy.name_at(all[9].into()), Some(name(9)));
    }
}
