//! Gives each allowed name a synthetic address, which the guest is told in place of the real one.
//! So the address that a guest dials says which name was checked, even where many names share a
//! real address.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use bellglass_policy::Name;
use tokio::time::Instant;

/// The synthetic addresses that a guest has been given for names, oldest first.
pub type Bindings = Vec<(Ipv4Addr, Name)>;

/// Returns what `bindings` became in a guest that was then given addresses for `names`, in turn.
pub fn rebind(bindings: Bindings, names: &[Name]) -> Bindings {
    let mut table = NameTable::restore(bindings);
    for name in names {
        table.bind(name, Vec::new());
    }
    table.bindings()
}

/// The most names in a table. Past this, the one that was looked up longest ago is forgotten.
const MAX_NAMES: usize = 4096;

/// Connections use a lookup's answer for this long, before the name is resolved again.
const ANSWER_LIFETIME: Duration = Duration::from_secs(30);

/// The first two bytes of every synthetic address.
const SYNTHETIC_PREFIX: [u8; 2] = [198, 19];

/// One sandbox's table of names and their synthetic addresses.
pub struct NameTable {
    entries: VecDeque<Entry>,
    /// The last two bytes of the address that was allocated last.
    last: u16,
}

struct Entry {
    address: Ipv4Addr,
    name: Name,
    /// The time of the latest lookup, and the real addresses that it found.
    answer: Option<(Instant, Vec<IpAddr>)>,
}

/// Returns whether `address` is in the block of synthetic addresses.
pub fn is_synthetic(address: Ipv4Addr) -> bool {
    address.octets().starts_with(&SYNTHETIC_PREFIX)
}

impl NameTable {
    /// Makes a table with these `bindings`. Their names are resolved again when next dialled.
    pub fn restore(bindings: Bindings) -> Self {
        let entry = |(address, name)| Entry { address, name, answer: None };
        Self { entries: bindings.into_iter().take(MAX_NAMES).map(entry).collect(), last: 0 }
    }

    /// Returns each name with its synthetic address.
    pub fn bindings(&self) -> Bindings {
        self.entries.iter().map(|entry| (entry.address, entry.name.clone())).collect()
    }

    /// Notes that `name` has resolved to `answer`, and returns its synthetic address, which stays
    /// the same.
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

    /// Returns the name that a synthetic `address` stands for.
    pub fn name_at(&self, address: IpAddr) -> Option<Name> {
        self.entries.iter().rfind(|entry| entry.address == address).map(|entry| entry.name.clone())
    }

    /// Returns the real addresses of `name`, if its last lookup is recent enough to use.
    pub fn fresh_answer(&self, name: &Name) -> Option<Vec<IpAddr>> {
        let entry = self.entries.iter().rfind(|entry| entry.name == *name)?;
        let (time, answer) = entry.answer.as_ref()?;
        (time.elapsed() < ANSWER_LIFETIME).then(|| answer.clone())
    }

    fn unused_address(&mut self) -> Ipv4Addr {
        loop {
            self.last = self.last.wrapping_add(1);
            let [high, low] = self.last.to_be_bytes();
            let address = Ipv4Addr::new(SYNTHETIC_PREFIX[0], SYNTHETIC_PREFIX[1], high, low);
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

    fn name(number: usize) -> Name {
        format!("n{number}.example.com").parse().unwrap()
    }

    /// Binds one name more than fits, and returns the table and each name's address.
    fn overfilled() -> (NameTable, Vec<Ipv4Addr>) {
        let mut names = NameTable::restore(Vec::new());
        let all = (0..=MAX_NAMES).map(|number| names.bind(&name(number), Vec::new())).collect();
        (names, all)
    }

    #[test]
    fn a_full_table_forgets_its_oldest_name() {
        let (names, all) = overfilled();
        assert_eq!(names.bindings().len(), MAX_NAMES);
        assert_eq!(names.name_at(all[0].into()), None);
    }

    #[test]
    fn a_copy_keeps_its_addresses() {
        let (names, all) = overfilled();
        let mut copy = NameTable::restore(names.bindings());
        assert_eq!(copy.bind(&name(7), Vec::new()), all[7]);
        assert!(!all[1..].contains(&copy.bind(&name(99_999), Vec::new())));
        assert_eq!(copy.name_at(all[9].into()), Some(name(9)));
    }
}
