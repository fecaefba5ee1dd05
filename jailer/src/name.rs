//! Names that are safe to look up in a directory.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::error::Result;

/// Exactly one component of a path, which cannot lead out of its directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(OsString);

impl Name {
    pub fn new(name: impl AsRef<OsStr>) -> Result<Self> {
        let name = name.as_ref();
        match name.as_bytes() {
            b"" | b"." | b".." => {}
            bytes if bytes.len() > 255 || bytes.contains(&b'/') || bytes.contains(&0) => {}
            _ => return Ok(Self(name.into())),
        }
        Err(format!(
            "{name:?} is not a plain name of 1 to 255 bytes, without `/`, other than `.` and `..`"
        ))
    }

    /// The names in a relative path.
    pub fn split(path: impl AsRef<OsStr>) -> Result<Vec<Self>> {
        let path = path.as_ref().as_bytes();
        let path = path.strip_suffix(b"/").unwrap_or(path);
        path.split(|&byte| byte == b'/').map(|name| Self::new(OsStr::from_bytes(name))).collect()
    }

    pub fn as_path(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

/// Where a file goes in the jail.
#[derive(Debug, PartialEq, Eq)]
pub struct JailPath {
    pub dirs: Vec<Name>,
    pub file: Name,
}

impl JailPath {
    /// `path` starts at the jail's root, with or without a leading `/`.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut dirs = Name::split(path.strip_prefix("/").unwrap_or(path))?;
        let file = dirs.pop().ok_or("a path in the jail cannot be empty")?;
        Ok(Self { dirs, file })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_could_leave_a_directory_is_a_name() {
        for bad in ["", ".", "..", "/", "/a", "a/b", "a\0b", &"a".repeat(256)] {
            assert!(Name::new(bad).is_err(), "{bad:?}");
        }
        for good in ["a", "...", ".a", "a b", &"a".repeat(255)] {
            assert_eq!(Name::new(good).unwrap().as_path(), Path::new(good));
        }
    }

    #[test]
    fn paths_are_made_of_names_only() {
        for bad in ["", "/a", "a//b", "a/../b", "./a"] {
            assert!(Name::split(bad).is_err(), "{bad:?}");
        }
        assert_eq!(Name::split("a/b/").unwrap().len(), 2);
        assert_eq!(JailPath::new("/a/b"), JailPath::new("a/b"));
        assert!(JailPath::new("/").is_err() && JailPath::new("/../a").is_err());
    }
}
