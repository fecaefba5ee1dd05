//! The values of projects' secrets, which are encrypted in the database.

use anyhow::{Context, Error, Result};
use bellglass_core::{Home, sealing};
use bellglass_policy::{Keyring, TenantSecret};

use crate::database::Database;
use crate::error::ServiceError;

/// Returns the keyring of one project. It reads nothing until it is asked, and then always afresh.
pub fn of(home: &Home, database: &Database, project: &str) -> Keyring {
    let (home, database, project) = (home.clone(), database.clone(), project.to_owned());
    Keyring::new(move |reference| {
        let find = || {
            let Some((id, name, sealed)) = database.sealed_secret(&project, reference)? else {
                return Ok(None);
            };
            let value = sealing::unseal(&home, &owner(&project, &id), &sealed);
            let value = value.with_context(|| format!("cannot decrypt the secret {id}"))?;
            anyhow::Ok(Some(TenantSecret { name, value }))
        };
        find().map_err(|error| Error::msg(ServiceError::internal(&error).to_string()))
    })
}

/// Encrypts a value so that it opens only as that secret of that project's.
pub fn seal(home: &Home, project: &str, id: &str, value: &str) -> Result<Vec<u8>> {
    sealing::seal(home, &owner(project, id), value.as_bytes())
}

fn owner(project: &str, id: &str) -> String {
    format!("{id} {project}")
}
