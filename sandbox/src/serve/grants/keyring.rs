//! The values of projects' secrets, which are encrypted wherever they rest.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Error, Result, anyhow};
use bellglass_audit::random;
use bellglass_policy::{Kept, Keyring};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use tempfile::NamedTempFile;

use crate::Home;
use crate::serve::database::Database;
use crate::serve::problem::Problem;

/// It reads nothing until it is asked, and then always afresh.
pub fn of(home: &Home, database: &Database, project: &str) -> Keyring {
    let (key, database, project) = (home.secrets_key(), database.clone(), project.to_owned());
    Keyring::new(move |reference| {
        let find = || {
            let Some((id, name, sealed)) = database.sealed_secret(&project, reference)? else {
                return Ok(None);
            };
            let value = open(&key, &project, &id, sealed);
            let value = value.with_context(|| format!("cannot decrypt the secret {id}"))?;
            anyhow::Ok(Some(Kept { name, value }))
        };
        find().map_err(|error| Error::msg(Problem::internal(&error).message().to_owned()))
    })
}

/// What it returns opens only as that secret of that project's.
pub fn seal(home: &Home, project: &str, id: &str, value: &str) -> Result<Vec<u8>> {
    let path = home.secrets_key();
    if !path.try_exists()? {
        make_key(home, &path).with_context(|| format!("cannot make {}", path.display()))?;
    }
    let (nonce, mut sealed) = (random::<NONCE_LEN>()?, value.as_bytes().to_vec());
    read_key(&path)?
        .seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            owner(project, id),
            &mut sealed,
        )
        .map_err(|_| anyhow!("the value is too long to encrypt"))?;
    Ok([&nonce[..], &sealed].concat())
}

fn open(key: &Path, project: &str, id: &str, mut sealed: Vec<u8>) -> Result<Vec<u8>> {
    let nonce = Nonce::assume_unique_for_key(*sealed.first_chunk().context("it is cut short")?);
    let opened = read_key(key)?.open_within(nonce, owner(project, id), &mut sealed, NONCE_LEN..);
    let len = opened.map_err(|_| anyhow!("it is damaged, or was stored under another key"))?.len();
    sealed.truncate(len);
    Ok(sealed)
}

fn owner(project: &str, id: &str) -> Aad<String> {
    Aad::from(format!("{id} {project}"))
}

fn read_key(path: &Path) -> Result<LessSafeKey> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let key = UnboundKey::new(&CHACHA20_POLY1305, &bytes);
    key.map(LessSafeKey::new).map_err(|_| anyhow!("{} is not a key of 32 bytes", path.display()))
}

/// It is on the disk before anything depends on it.
fn make_key(home: &Home, path: &Path) -> Result<()> {
    let folder = path.parent().context("it has no folder")?;
    home.make_folder(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(&random::<32>()?)?;
    file.as_file().sync_all()?;
    file.persist_noclobber(path)?;
    Ok(File::open(folder)?.sync_all()?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_value_opens_only_whole_under_its_key_and_for_its_owner() {
        let scratch = tempfile::tempdir().unwrap();
        let home = Home::open(scratch.path()).unwrap();
        let (key, sealed) = (home.secrets_key(), seal(&home, "a", "sec_1", "hush").unwrap());
        assert_eq!(fs::metadata(&key).unwrap().permissions().mode() & 0o777, 0o600);
        assert_ne!(sealed, seal(&home, "a", "sec_1", "hush").unwrap());
        assert_eq!(open(&key, "a", "sec_1", sealed.clone()).unwrap(), b"hush");

        open(&key, "b", "sec_1", sealed.clone()).unwrap_err();
        open(&key, "a", "sec_2", sealed.clone()).unwrap_err();
        for place in 0..sealed.len() {
            let mut bent = sealed.clone();
            bent[place] ^= 1;
            open(&key, "a", "sec_1", bent).unwrap_err();
            open(&key, "a", "sec_1", sealed[..place].to_vec()).unwrap_err();
        }
        fs::write(&key, [7; 32]).unwrap();
        open(&key, "a", "sec_1", sealed).unwrap_err();
    }
}
