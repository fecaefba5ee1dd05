//! Prepares the folders that one build works in, and runs its scripts there.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::progress::Step;
use crate::script;

/// The places that one build works in.
pub struct Job<'a> {
    /// The artifact's folder in the cache, which outlasts the build.
    pub folder: &'a Path,
    lock: &'a File,
    /// The folder into which the recipe's files are extracted.
    pub recipe: PathBuf,
    pub temporary: PathBuf,
    /// The folder that becomes the finished build.
    pub out: PathBuf,
}

impl<'a> Job<'a> {
    /// Makes the folders that one build works in.
    pub fn prepare(folder: &'a Path, partial: &Path, lock: &'a File) -> Result<Self> {
        let recipe = partial.join("recipe");
        let temporary = partial.join("tmp");
        let out = partial.join("out");
        for path in [&recipe, &temporary, &out] {
            fs::create_dir_all(path)?;
        }
        Ok(Self { folder, lock, recipe, temporary, out })
    }

    /// Runs one command of the build, and shows its progress as `step`.
    pub fn run(&self, command: &mut Command, step: Step) -> Result<()> {
        command.env("TMPDIR", &self.temporary);
        script::run(command, self.lock, &self.folder.join("build.log"), step)
    }
}

/// Removes `folder` with its contents. It is no error if there is none.
pub(crate) fn remove_all(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
