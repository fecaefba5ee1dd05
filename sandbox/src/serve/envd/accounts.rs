//! A guest's users and groups, for homes and for owners' names. They are read once.

use anyhow::Result;
use bellglass_protocol::Failure;

use crate::Guest;

/// The rest of a longer file is not read.
const LONGEST: usize = 64 << 10;

pub struct Accounts {
    users: String,
    groups: String,
}

impl Accounts {
    pub async fn read(guest: &Guest) -> Result<Self> {
        Ok(Self {
            users: read(guest, "/etc/passwd").await?,
            groups: read(guest, "/etc/group").await?,
        })
    }

    /// `/` for a user who has none.
    pub fn home_of(&self, user: &str) -> &str {
        let user = user.split(':').next().unwrap_or_default();
        let found = look_up(&self.users, 0, user, 5).or_else(|| look_up(&self.users, 2, user, 5));
        found.filter(|home| home.starts_with('/')).unwrap_or("/")
    }

    /// Each by its name, or else by its number.
    pub fn owner(&self, uid: u32, gid: u32) -> (String, String) {
        let name = |file, id: u32| {
            look_up(file, 2, &id.to_string(), 0).map_or(id.to_string(), str::to_owned)
        };
        (name(&self.users, uid), name(&self.groups, gid))
    }
}

/// The `wanted` field of the first line that has `value` in `field`.
fn look_up<'a>(file: &'a str, field: usize, value: &str, wanted: usize) -> Option<&'a str> {
    file.lines().find(|line| line.split(':').nth(field) == Some(value))?.split(':').nth(wanted)
}

async fn read(guest: &Guest, path: &str) -> Result<String> {
    let (mut parts, mut bytes) =
        (guest.files(Some("0")).read(path.as_bytes(), 0).await?, Vec::new());
    while bytes.len() < LONGEST {
        match parts.next().await {
            Ok(Some(part)) => bytes.extend(part),
            // An image need not have the file.
            Err(error) if !error.is::<Failure>() => return Err(error),
            _ => break,
        }
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}
