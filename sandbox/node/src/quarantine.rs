//! What a daemon does with things that it cannot use: it keeps them, and tells the operator.
//!
//! Nothing in `serve/quarantine` is ever deleted by bellglass.

use std::fs;
use std::path::Path;

use anyhow::{Context, Error};
use bellglass_core::{Home, report};
use bellglass_telemetry::metrics::METRICS;

use crate::util::random_hex;

/// Moves a file or a folder into the quarantine, under its own name.
pub fn set_aside(home: &Home, path: &Path, why: &Error) {
    set_aside_as(home, path, &path.file_name().unwrap_or_default().to_string_lossy(), why);
}

/// Moves a file or a folder into the quarantine, and says whether that worked.
pub fn set_aside_as(home: &Home, path: &Path, name: &str, why: &Error) -> bool {
    let folder = home.daemon().join("quarantine");
    let move_there = || {
        home.make_folder(&folder)?;
        let mut target = folder.join(name);
        if target.symlink_metadata().is_ok() {
            target = folder.join(format!("{name}-{}", random_hex::<4>()?));
        }
        fs::rename(path, &target)?;
        anyhow::Ok(target)
    };
    match move_there().with_context(|| format!("cannot set {} aside", path.display())) {
        Ok(target) => {
            announce(&path.display().to_string(), Some(&target), why);
            true
        }
        Err(error) => {
            report::error(&error);
            false
        }
    }
}

/// Reports something that stays where it is, so that a later daemon can try it again.
pub fn report_left(what: &str, why: &Error) {
    announce(what, None, why);
}

fn announce(what: &str, moved_to: Option<&Path>, why: &Error) {
    let moved_to = moved_to.map(Path::to_string_lossy);
    tracing::warn!(
        event = "set_aside",
        what,
        moved_to = moved_to.as_deref(),
        why = format!("{why:#}")
    );
    METRICS.set_aside.inc();
}
