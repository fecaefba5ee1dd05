//! Tells whether what a snapshot was made from has changed, without reading any large file.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

/// The lines of `/proc/cpuinfo` that decide what a guest is offered.
const CPU_FIELDS: &[&str] = &["vendor_id", "cpu family", "model", "stepping", "microcode", "flags"];

/// Returns a digest of `files`' identities, `settings`, and this machine's CPU and kernel.
pub fn of(files: &[&Path], settings: &str) -> Result<String> {
    let cpuinfo = File::open("/proc/cpuinfo").context("cannot read /proc/cpuinfo")?;
    let mut digest = Sha256::new()
        .chain_update(describe_files(files)?)
        .chain_update(settings)
        .chain_update(describe_cpu(BufReader::new(cpuinfo))?);
    digest.update(fs::read("/proc/sys/kernel/osrelease")?);
    Ok(format!("{:.32x}", digest.finalize()))
}

/// Returns a line for each file, which changes when the file is written to or replaced.
pub fn describe_files(files: &[impl AsRef<Path>]) -> io::Result<String> {
    let line = |path| {
        let file = fs::metadata(path)?;
        Ok(format!("{} {} {}.{}\n", file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
    };
    files.iter().map(line).collect()
}

/// Returns the [`CPU_FIELDS`] of the first CPU. The rest is not read, since the kernel generates
/// each CPU's part on demand.
fn describe_cpu(cpuinfo: impl BufRead) -> io::Result<String> {
    let mut description = String::new();
    for line in cpuinfo.lines() {
        let line = line?;
        match line.split_once(':') {
            Some((field, _)) if CPU_FIELDS.contains(&field.trim()) => description += &line,
            Some(_) => {}
            None => break,
        }
    }
    Ok(description)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_is_its_model_and_features_but_not_its_speed() {
        let cpu = |model, mhz, flags| {
            let info = format!("model\t: {model}\ncpu MHz\t: {mhz}\nflags\t: {flags}\n\n");
            describe_cpu(info.as_bytes()).unwrap()
        };
        assert_eq!(cpu(1, 800, "avx"), cpu(1, 3000, "avx"));
        assert_ne!(cpu(1, 800, "avx"), cpu(2, 800, "avx"));
        assert_ne!(cpu(1, 800, "avx"), cpu(1, 800, "avx avx2"));
    }

    #[test]
    fn settings_count() {
        assert_eq!(of(&[], "quiet").unwrap(), of(&[], "quiet").unwrap());
        assert_ne!(of(&[], "quiet").unwrap(), of(&[], "debug").unwrap());
    }
}
