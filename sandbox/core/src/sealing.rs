//! Encrypts secret values before they are written to the disk.
//!
//! The key is `keys/secrets.key` in the home: 32 random bytes, made at the first use. A sealed value
//! is a header with its version, a nonce, and the ChaCha20-Poly1305 ciphertext with its tag. Version 1
//! has no header.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bellglass_audit::random;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use crate::home::Home;

/// The bytes that begin a sealed value of any version but the first. The version's byte follows.
const MAGIC: &[u8] = b"bgsealed";
/// The version that [`seal`] writes.
const VERSION: u8 = 2;

/// Encrypts `value`. The `context` says what the value is and whose, and [`unseal`] must be given
/// the same, so that a sealed value cannot be moved to another owner.
pub fn seal(home: &Home, context: &str, value: &[u8]) -> Result<Vec<u8>> {
    prepare_key(home)?;
    let nonce = random::<NONCE_LEN>()?;
    let mut ciphertext = value.to_vec();
    let key = read_key(&home.secrets_key())?;
    let unique_nonce = Nonce::assume_unique_for_key(nonce);
    key.seal_in_place_append_tag(unique_nonce, Aad::from(context), &mut ciphertext)
        .map_err(|_| anyhow!("the value is too long to encrypt"))?;
    Ok([MAGIC, &[VERSION], &nonce, &ciphertext].concat())
}

/// Decrypts what [`seal`] returned for the same `context`.
pub fn unseal(home: &Home, context: &str, sealed: &[u8]) -> Result<Vec<u8>> {
    let body = match sealed.strip_prefix(MAGIC) {
        Some([VERSION, body @ ..]) => body,
        Some([version, ..]) => {
            bail!("the sealed value has version {version}, but this build reads up to {VERSION}")
        }
        _ => sealed,
    };
    let (nonce, ciphertext) = body.split_first_chunk().context("the sealed value is cut short")?;
    let path = home.secrets_key();
    let mut ciphertext = ciphertext.to_vec();
    let opened = read_key(&path)?
        .open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(context), &mut ciphertext)
        .map_err(|_| {
            anyhow!("the sealed value is damaged, or its key was not {}", path.display())
        })?;
    Ok(opened.to_vec())
}

/// Encrypts `value` as JSON, and returns it in base64 so that it can stand in other JSON.
pub fn seal_json(home: &Home, context: &str, value: &impl Serialize) -> Result<String> {
    Ok(STANDARD.encode(seal(home, context, &serde_json::to_vec(value)?)?))
}

/// Decrypts what [`seal_json`] returned for the same `context`.
pub fn unseal_json<T: DeserializeOwned>(home: &Home, context: &str, sealed: &str) -> Result<T> {
    let sealed = STANDARD.decode(sealed).context("the sealed value is not base64")?;
    Ok(serde_json::from_slice(&unseal(home, context, &sealed)?)?)
}

/// Makes the home's key unless it has one.
pub fn prepare_key(home: &Home) -> Result<()> {
    let path = home.secrets_key();
    if !path.try_exists()? {
        make_key(home, &path).with_context(|| format!("cannot make {}", path.display()))?;
    }
    Ok(())
}

fn read_key(path: &Path) -> Result<LessSafeKey> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let key = UnboundKey::new(&CHACHA20_POLY1305, &bytes);
    key.map(LessSafeKey::new).map_err(|_| anyhow!("{} is not a key of 32 bytes", path.display()))
}

/// Writes a new random key to `path`, and syncs it before anything depends on it. If another
/// process makes one at the same time, the first key stays.
pub fn make_key(home: &Home, path: &Path) -> Result<()> {
    let folder = path.parent().context("the key has no folder")?;
    home.make_folder(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(&random::<32>()?)?;
    file.as_file().sync_all()?;
    if let Err(failure) = file.persist_noclobber(path)
        && failure.error.kind() != ErrorKind::AlreadyExists
    {
        return Err(failure.error.into());
    }
    Ok(File::open(folder)?.sync_all()?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    /// Returns a new home, and the value `hush` sealed in it for the context `ours`.
    fn sealed_value() -> (tempfile::TempDir, Home, Vec<u8>) {
        let scratch = tempfile::tempdir().unwrap();
        let home = Home::open(scratch.path()).unwrap();
        let sealed = seal(&home, "ours", b"hush").unwrap();
        (scratch, home, sealed)
    }

    #[test]
    fn the_key_is_private() {
        let (_scratch, home, _) = sealed_value();
        let mode = fs::metadata(home.secrets_key()).unwrap().permissions().mode();
        assert_eq!(mode & 0o777, 0o600);
    }

    #[test]
    fn a_value_is_sealed_differently_each_time() {
        let (_scratch, home, sealed) = sealed_value();
        assert_ne!(sealed, seal(&home, "ours", b"hush").unwrap());
    }

    #[test]
    fn a_value_opens_only_for_its_context() {
        let (_scratch, home, sealed) = sealed_value();
        assert_eq!(unseal(&home, "ours", &sealed).unwrap(), b"hush");
        let error = unseal(&home, "theirs", &sealed).unwrap_err();
        assert!(error.to_string().contains("damaged"), "{error}");
    }

    #[test]
    fn a_changed_or_truncated_value_is_refused() {
        let (_scratch, home, sealed) = sealed_value();
        for place in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[place] ^= 1;
            for damaged in [&changed[..], &sealed[..place]] {
                let error = unseal(&home, "ours", damaged).unwrap_err();
                assert!(error.to_string().starts_with("the sealed value"), "{place}: {error}");
            }
        }
    }

    #[test]
    fn a_value_does_not_open_under_another_key() {
        let (_scratch, home, sealed) = sealed_value();
        fs::write(home.secrets_key(), [7; 32]).unwrap();
        let error = unseal(&home, "ours", &sealed).unwrap_err();
        assert!(error.to_string().contains("secrets.key"), "{error}");
    }

    #[test]
    fn the_first_version_opens() {
        let (_scratch, home, sealed) = sealed_value();
        assert_eq!(unseal(&home, "ours", &sealed[MAGIC.len() + 1..]).unwrap(), b"hush");
    }

    #[test]
    fn a_later_version_is_refused() {
        let (_scratch, home, mut sealed) = sealed_value();
        sealed[MAGIC.len()] = VERSION + 1;
        let refusal = unseal(&home, "ours", &sealed).unwrap_err();
        assert!(refusal.to_string().contains("has version 3"), "{refusal}");
    }
}
