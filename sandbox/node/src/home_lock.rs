//! Makes a daemon the only one of its home, and lets other commands find where it listens.

use std::fs::{self, File};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bellglass_core::{Home, report};

use crate::database::Database;

const LOCK: &str = "lock";
const URL: &str = "url";

/// How often the lock is tried, since [`url_of`] takes it for a moment.
const LOCK_ATTEMPTS: u32 = 10;
const LOCK_RETRY_DELAY: Duration = Duration::from_millis(10);

/// The right to be a home's daemon, with the home's database ready for that.
pub struct HomeLock {
    home: Home,
    pub(crate) database: Database,
    _file: File,
}

impl HomeLock {
    /// Takes the lock, and makes `first_key` a key of the default project. It blocks.
    pub fn acquire(home: &Home, first_key: Option<&str>) -> Result<Self> {
        let database = Database::open(home)?;
        let file = lock_file(home)?;
        let _ = fs::remove_file(home.daemon().join(URL));
        if let Some(key) = first_key
            && !database.set_variable_key(key).context("BELLGLASS_API_KEY")?
        {
            report::error(&anyhow!(
                "BELLGLASS_API_KEY has been revoked, and opens nothing; replace it"
            ));
        }
        database.prepare_for_daemon()?;
        Ok(Self { home: home.clone(), database, _file: file })
    }

    /// Stores where the daemon listens, for [`url_of`]. It blocks.
    pub fn publish_url(&self, url: &str) -> Result<()> {
        self.home.write(&self.home.daemon().join(URL), url.as_bytes())
    }
}

fn lock_file(home: &Home) -> Result<File> {
    let file = File::create(home.daemon().join(LOCK))?;
    for _ in 0..LOCK_ATTEMPTS {
        if file.try_lock().is_ok() {
            return Ok(file);
        }
        thread::sleep(LOCK_RETRY_DELAY);
    }
    bail!("another daemon is using {}", home.root().display())
}

/// Returns where the daemon of this home listens, if one is running.
pub fn url_of(home: &Home) -> Option<String> {
    let is_running = File::open(home.daemon().join(LOCK)).ok()?.try_lock_shared().is_err();
    fs::read_to_string(home.daemon().join(URL)).ok().filter(|_| is_running)
}
