//! Computes the digests that name the bases of saved sandboxes, and remembers them.
//!
//! A base is large and never written to. So each is read once, and its digest is then found by the
//! file's inode, size and time, as a symbolic link in the state directory.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Error, ensure};
use bellglass_audit::{hex, lock};
use bellglass_core::run_dir::descriptor_path;
use bellglass_core::{Home, sparse};
use bellglass_setup::recorded_sha256;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

/// A file is hashed under the lock that its inode picks, so that many saves of one template read its
/// files only once, and seldom wait for another's.
static HASHING: [Mutex<()>; 256] = [const { Mutex::new(()) }; 256];

/// The way in which a file is hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// The SHA-256 of the file's bytes, for an image.
    Plain,
    /// The SHA-256 of its length, and of each block that is not all zeros with its offset. It is for
    /// a guest's memory, which is mostly holes.
    Sparse,
}

impl Algorithm {
    fn prefix(self) -> &'static str {
        match self {
            Self::Plain => "sha256-",
            Self::Sparse => "sparse-sha256-",
        }
    }
}

/// The name of a file's contents, which is also safe as a file's name.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let algorithms = [Algorithm::Plain, Algorithm::Sparse];
        let digits = algorithms.iter().find_map(|it| text.strip_prefix(it.prefix()));
        let is_hex = |digits: &str| digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        ensure!(digits.is_some_and(|it| it.len() == 64 && is_hex(it)), "{text:?} is not a digest");
        Ok(Self(text))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Digest {
    /// Returns the digest of `file`, which is read only if it is new or has changed. It blocks.
    pub fn of(home: &Home, file: &File, algorithm: Algorithm) -> io::Result<Self> {
        let note = note_path(home, file)?;
        let noted = || Self::try_from(fs::read_link(&note).ok()?.to_str()?.to_owned()).ok();
        if let Some(digest) = noted() {
            return Ok(digest);
        }
        let _turn = lock(&HASHING[usize::from(file.metadata()?.ino().to_le_bytes()[0])]);
        if let Some(digest) = noted() {
            return Ok(digest);
        }
        let path = fs::read_link(descriptor_path(file))?;
        let digits = match recorded_sha256(&path).filter(|_| algorithm == Algorithm::Plain) {
            Some(digits) => digits,
            None => hash(file, algorithm)?,
        };
        let digest = Self(algorithm.prefix().to_owned() + &digits);
        digest.remember_for(home, file)?;
        Ok(digest)
    }

    /// Notes that this is the digest of `file`.
    pub(super) fn remember_for(&self, home: &Home, file: &File) -> io::Result<()> {
        let note = note_path(home, file)?;
        // Without the note, the file is only read again.
        let _ = fs::create_dir_all(home.digests()).and_then(|()| symlink(&self.0, note));
        Ok(())
    }
}

fn note_path(home: &Home, file: &File) -> io::Result<PathBuf> {
    let file = file.metadata()?;
    let identity = format!("{}-{}-{}.{}", file.ino(), file.len(), file.mtime(), file.mtime_nsec());
    Ok(home.digests().join(identity))
}

fn hash(file: &File, algorithm: Algorithm) -> io::Result<String> {
    // The file is opened again, since its offset may be shared with another thread.
    let mut file = File::open(descriptor_path(file))?;
    let mut context = Context::new(&SHA256);
    match algorithm {
        Algorithm::Sparse => sparse::describe_contents(&file, |bytes| context.update(bytes))?,
        Algorithm::Plain => {
            let mut buffer = vec![0; sparse::CHUNK];
            while let len @ 1.. = file.read(&mut buffer)? {
                context.update(&buffer[..len]);
            }
        }
    }
    Ok(hex(context.finish().as_ref()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::time::UNIX_EPOCH;

    use super::*;

    #[test]
    fn a_digest_is_remembered_until_its_file_changes() {
        let scratch = tempfile::tempdir().unwrap();
        let home = Home::open(scratch.path()).unwrap();
        let file = File::create_new(scratch.path().join("image")).unwrap();
        let digest_after = |bytes: &[u8], seconds| {
            file.write_all_at(bytes, 0).unwrap();
            file.set_modified(UNIX_EPOCH + std::time::Duration::from_secs(seconds)).unwrap();
            Digest::of(&home, &file, Algorithm::Plain).unwrap().to_string()
        };
        let of_abc = "sha256-ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        assert_eq!(digest_after(b"abc", 1), of_abc);
        assert_eq!(digest_after(b"xyz", 1), of_abc);
        assert_ne!(digest_after(b"xyz", 2), of_abc);
    }

    #[test]
    fn a_digest_cannot_name_another_folder() {
        for text in ["../keys/secrets.key", "sha256-../x", &format!("sha256-{}", "/".repeat(64))] {
            assert!(Digest::try_from(text.to_owned()).is_err(), "{text}");
        }
    }
}
