//! The three places that a sandbox is made from.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use bellglass_core::Home;

use crate::cache::Cache;

pub const CLI: &str = "bellglass";
pub const VMM: &str = "bellglass-vmm";
pub const JAILER: &str = "bellglass-jailer";
pub const AGENT: &str = "bellglass-agent";

/// Every program that running a sandbox takes.
pub const PROGRAMS: &[&str] = &[CLI, VMM, JAILER, AGENT];

#[derive(Clone, Debug)]
pub struct Installation {
    /// The folder in which our programs stand side by side.
    pub programs: PathBuf,
    pub cache: Cache,
    pub home: Home,
}

impl Installation {
    /// The programs beside this one, with the cache and state that the environment names.
    pub fn from_env() -> Result<Self> {
        let program = env::current_exe().context("cannot find this program's own path")?;
        Self::with_programs(program.parent().unwrap_or(Path::new("/")))
    }

    pub fn with_programs(folder: &Path) -> Result<Self> {
        let cache = Cache::from_env()?.beside(folder);
        Ok(Self { programs: folder.to_owned(), cache, home: Home::from_env()? })
    }

    /// The path of one of our programs.
    pub fn program(&self, name: &str) -> Result<PathBuf> {
        let path = self.programs.join(name);
        fs::metadata(&path).with_context(|| {
            format!("{} must be beside {CLI} (`cargo install` puts it there)", path.display())
        })?;
        Ok(path)
    }
}
