//! File names and paths that are checked to stay inside a directory. [`crate::dir::Dir`] takes no
//! others.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::error::Result;

/// A name that is exactly one component of a path, and so cannot lead out of its directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(OsString);

impl Name {
    /// Checks that `name` is one plain component.
    pub fn new(name: impl AsRef<OsStr>) -> Result<Self> {
        let name = name.as_ref();
        let bytes = name.as_bytes();
        let is_special = matches!(bytes, b"" | b"." | b"..");
        if is_special || bytes.len() > 255 || bytes.contains(&b'/') || bytes.contains(&0) {
            return Err(format!(
                "{name:?} is not a plain name of 1 to 255 bytes, without `/`, other than `.` and `..`"
            ));
        }
        Ok(Self(name.into()))
    }

    /// Splits a relative path into its names.
    pub fn split(path: impl AsRef<OsStr>) -> Result<Vec<Self>> {
        let path = path.as_ref().as_bytes();
        let path = path.strip_suffix(b"/").unwrap_or(path);
        path.split(|&byte| byte == b'/').map(|name| Self::new(OsStr::from_bytes(name))).collect()
    }

    /// Returns the name as a relative path.
    pub fn as_path(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.display().fmt(f)
    }
}

/// The path of a file inside the jail.
#[derive(Debug, PartialEq, Eq)]
pub struct JailPath {
    pub dirs: Vec<Name>,
    pub file: Name,
}

impl JailPath {
    /// Checks `path`, which starts at the jail's root, with or without a leading `/`.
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

    fn assert_not_a_name<T: fmt::Debug>(result: Result<T>) {
        let error = result.unwrap_err();
        assert!(error.contains("is not a plain name"), "{error}");
    }

    #[test]
    fn nothing_that_could_leave_a_directory_is_a_name() {
        for bad in ["", ".", "..", "/", "/a", "a/b", "a\0b", &"a".repeat(256)] {
            assert_not_a_name(Name::new(bad));
        }
    }

    #[test]
    fn dots_and_spaces_are_allowed_in_a_name() {
        for good in ["a", "...", ".a", "a b", &"a".repeat(255)] {
            assert_eq!(Name::new(good).unwrap().as_path(), Path::new(good));
        }
    }

    #[test]
    fn paths_are_made_of_names_only() {
        for bad in ["", "/a", "a//b", "a/../b", "./a"] {
            assert_not_a_name(Name::split(bad));
        }
        assert_eq!(Name::split("a/b/").unwrap().len(), 2);
    }

    #[test]
    fn a_jail_path_starts_at_the_root_and_stays_below_it() {
        assert_eq!(JailPath::new("/a/b"), JailPath::new("a/b"));
        assert_not_a_name(JailPath::new("/"));
        assert_not_a_name(JailPath::new("/../a"));
    }
}
