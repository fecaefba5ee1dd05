//! Reads a guest's users and groups, for their homes and for the names of files' owners.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use bellglass_sandbox::Guest;
use tokio::sync::Mutex;

/// The longest name that is kept, since a listing repeats a name for every file.
const LONGEST_NAME: usize = 64;

/// A guest's accounts as they were last read.
#[derive(Default)]
pub struct AccountsCache {
    names: Mutex<Option<Arc<Accounts>>>,
    /// The homes are read by themselves, since a first command waits for them and needs no group.
    homes: Mutex<Homes>,
}

impl AccountsCache {
    /// Returns a cache that knows the homes in this `/etc/passwd`.
    pub fn knowing(passwd: &str) -> Self {
        Self { homes: Homes::parse(passwd).into(), ..Self::default() }
    }

    /// Returns a user's home, or `/` for a user who has none. The homes are read again for a user who
    /// was not listed, since a command may have added one.
    pub async fn home_of(&self, guest: &Guest, user: &str) -> Result<String> {
        let mut homes = self.homes.lock().await;
        if homes.of(user).is_none() {
            *homes = Homes::parse(&guest.account_file("/etc/passwd").await?);
        }
        Ok(homes.of(user).unwrap_or("/").to_owned())
    }

    /// Returns the accounts. They are read again unless they `suffice`, since a command may have
    /// added a user.
    pub async fn get(
        &self,
        guest: &Guest,
        suffice: impl Fn(&Accounts) -> bool,
    ) -> Result<Arc<Accounts>> {
        let mut cached = self.names.lock().await;
        if let Some(accounts) = cached.as_ref().filter(|accounts| suffice(accounts)) {
            return Ok(accounts.clone());
        }
        Ok(cached.insert(Arc::new(Accounts::read(guest).await?)).clone())
    }
}

/// Each user's home, by the user's name and by the user's number.
#[derive(Default)]
struct Homes(HashMap<String, String>);

impl Homes {
    fn parse(passwd: &str) -> Self {
        Self(index(passwd, 2, 5).chain(index(passwd, 0, 5)).collect())
    }

    /// Returns the home of `USER[:GROUP]`, if the user is listed. One that is no absolute path is `/`.
    fn of(&self, user: &str) -> Option<&str> {
        let home = self.0.get(user.split(':').next().unwrap_or_default())?;
        Some(if home.starts_with('/') { home } else { "/" })
    }
}

/// The names of a guest's users and groups, as they were when they were read.
pub struct Accounts {
    users: HashMap<String, String>,
    groups: HashMap<String, String>,
}

impl Accounts {
    /// Reads the guest's `/etc/passwd` and `/etc/group`, either of which may be missing.
    async fn read(guest: &Guest) -> Result<Self> {
        Ok(Self::parse(
            &guest.account_file("/etc/passwd").await?,
            &guest.account_file("/etc/group").await?,
        ))
    }

    fn parse(passwd: &str, group: &str) -> Self {
        let names =
            |file| index(file, 2, 0).filter(|(_, name)| name.len() <= LONGEST_NAME).collect();
        Self { users: names(passwd), groups: names(group) }
    }

    /// Says whether a user and a group both have names.
    pub fn has_names(&self, uid: u32, gid: u32) -> bool {
        self.users.contains_key(&uid.to_string()) && self.groups.contains_key(&gid.to_string())
    }

    /// Returns the names of a user and a group. One that has no name is given as its number.
    pub fn owner(&self, uid: u32, gid: u32) -> (String, String) {
        let name =
            |names: &HashMap<String, String>, id: String| names.get(&id).cloned().unwrap_or(id);
        (name(&self.users, uid.to_string()), name(&self.groups, gid.to_string()))
    }
}

/// Picks two fields of each line. The first line comes last, so that it wins in a map.
fn index(file: &str, key: usize, value: usize) -> impl Iterator<Item = (String, String)> {
    let field = |line: &str, place| line.split(':').nth(place).map(str::to_owned);
    file.lines().rev().filter_map(move |line| field(line, key).zip(field(line, value)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_line_counts_and_a_huge_name_does_not() {
        let passwd = format!(
            "root:x:0:0::/root:sh\n\nother:x:0:0::/other:sh\n{}:x:7:7::nowhere:",
            "n".repeat(999)
        );
        let accounts = Accounts::parse(&passwd, "staff:x:50:");
        let homes = Homes::parse(&passwd);
        assert_eq!(
            ["root:staff", "0", "other", "7", "8"].map(|user| homes.of(user)),
            [Some("/root"), Some("/root"), Some("/other"), Some("/"), None]
        );
        assert_eq!(accounts.owner(0, 50), ("root".into(), "staff".into()));
        assert_eq!(accounts.owner(7, 7), ("7".into(), "7".into()));
    }
}
