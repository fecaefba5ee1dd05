//! Encrypts the memory and the disk of a saved guest that has held a secret's real value.
//!
//! An encrypted file is a series of frames, one for each chunk of data, so holes take no space.
//! A frame is an offset of 8 bytes, a length of 4, and that many bytes of ChaCha20-Poly1305
//! ciphertext. The last frame has no data, and its offset is the length of the plain file.

use std::fs::{File, Permissions};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use bellglass_core::sparse::{self, CHUNK};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hmac;

/// A random key that is used for one folder only.
pub type Key = [u8; 32];

/// Encrypts `from` into the new file `to`. The `name` tells this file from the others under the
/// same key.
pub fn encrypt(key: &Key, name: &str, from: &Path, to: &Path) -> Result<()> {
    let cipher = cipher_for(key, name);
    let plain = File::open(from)?;
    let mut encrypted = File::options().write(true).create_new(true).mode(0o400).open(to)?;
    let mut write_frame = |offset: u64, data: &[u8]| {
        let mut frame = data.to_vec();
        cipher
            .seal_in_place_append_tag(nonce_at(offset), Aad::empty(), &mut frame)
            .map_err(|_| io::Error::other("a chunk is too long to encrypt"))?;
        let len = u32::try_from(frame.len()).map_err(io::Error::other)?;
        encrypted.write_all(&[&offset.to_le_bytes()[..], &len.to_le_bytes()].concat())?;
        encrypted.write_all(&frame)
    };
    sparse::for_each_chunk(&plain, &mut write_frame)?;
    Ok(write_frame(plain.metadata()?.len(), &[])?)
}

/// Decrypts `from` into the new file `to`, which a jailed VMM can read. The folder of `to` must
/// therefore keep other users out.
pub fn decrypt(key: &Key, name: &str, from: &Path, to: &Path) -> Result<()> {
    let cipher = cipher_for(key, name);
    let mut encrypted = BufReader::new(File::open(from)?);
    let plain = File::create_new(to)?;
    plain.set_permissions(Permissions::from_mode(0o444))?;
    loop {
        let mut offset = [0; 8];
        let mut len = [0; 4];
        encrypted.read_exact(&mut offset)?;
        encrypted.read_exact(&mut len)?;
        let offset = u64::from_le_bytes(offset);
        let len = u32::from_le_bytes(len) as usize;
        ensure!(
            len <= CHUNK + CHACHA20_POLY1305.tag_len(),
            "a frame is too long: {len} bytes at offset {offset}"
        );
        let mut frame = vec![0; len];
        encrypted.read_exact(&mut frame)?;
        let data = cipher
            .open_in_place(nonce_at(offset), Aad::empty(), &mut frame)
            .map_err(|_| anyhow!("the frame for offset {offset} is damaged"))?;
        if data.is_empty() {
            return Ok(plain.set_len(offset)?);
        }
        plain.write_all_at(data, offset)?;
    }
}

/// Derives a key for each file, so that an offset is used as a nonce only once under any key.
fn cipher_for(key: &Key, name: &str) -> LessSafeKey {
    let derived = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), name.as_bytes());
    let key = UnboundKey::new(&CHACHA20_POLY1305, derived.as_ref());
    LessSafeKey::new(key.expect("SHA-256 gives 32 bytes"))
}

fn nonce_at(offset: u64) -> Nonce {
    let mut nonce = [0; NONCE_LEN];
    nonce[..8].copy_from_slice(&offset.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..bellglass_core::testing::seeded() })]

        #[test]
        fn a_file_comes_back_whole_or_is_refused(
            offsets in prop::collection::vec(0..3u64 << 20, 1..4),
            damaged: prop::sample::Index,
        ) {
            let folder = tempfile::tempdir().unwrap();
            let path = |name: &str| folder.path().join(name);
            let file = File::create_new(path("plain")).unwrap();
            for offset in offsets {
                file.write_all_at(b"a real value", offset).unwrap();
            }
            encrypt(&[1; 32], "memory", &path("plain"), &path("encrypted")).unwrap();
            decrypt(&[1; 32], "memory", &path("encrypted"), &path("copy")).unwrap();
            prop_assert!(fs::read(path("copy")).unwrap() == fs::read(path("plain")).unwrap());

            let mut encrypted = fs::read(path("encrypted")).unwrap();
            prop_assert!(!encrypted.windows(10).any(|bytes| bytes == b"real value"));
            let error = decrypt(&[1; 32], "disk", &path("encrypted"), &path("other")).unwrap_err();
            prop_assert!(error.to_string().contains("damaged"));

            let place = damaged.index(encrypted.len());
            fs::write(path("cut"), &encrypted[..place]).unwrap();
            encrypted[place] ^= 1;
            fs::write(path("changed"), &encrypted).unwrap();
            for name in ["cut", "changed"] {
                let output = path(&format!("{name}.plain"));
                let error = decrypt(&[1; 32], "memory", &path(name), &output).unwrap_err();
                let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
                let is_cut_short = kind == Some(io::ErrorKind::UnexpectedEof);
                prop_assert!(is_cut_short || error.to_string().contains("frame"), "{}: {}", name, error);
            }
        }
    }
}
