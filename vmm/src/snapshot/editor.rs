//! The `bellglass-snapshot` tool, which merges and inspects snapshots with the commands of
//! Firecracker's `snapshot-editor`.

use std::error::Error;
use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use serde_json::Value;

use super::staged::StagedFile;
use super::{open, read_records, version_text};
use crate::config::{Invalid, ensure};
use crate::{cli, sparse};

const HELP: &str = "\
Merges and inspects bellglass snapshots.

Usage: bellglass-snapshot edit-memory rebase --memory-path BASE --diff-path DIFF
       bellglass-snapshot info-vmstate version|vcpu-states|vm-state --vmstate-path STATE
       bellglass-snapshot --version

rebase replaces BASE with BASE plus DIFF, all at once. VMs that run from BASE are not disturbed.
";

/// Runs the tool with the process's arguments.
pub fn main() -> ExitCode {
    let printed = run(&std::env::args_os().collect::<Vec<_>>());
    match printed.and_then(|text| Ok(std::io::stdout().write_all(text.as_bytes())?)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bellglass-snapshot: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Carries out a command line, and returns the text to print.
fn run(arguments: &[OsString]) -> Result<String, Box<dyn Error>> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_str().unwrap_or_default()).collect();
    let options = arguments.get(3..).unwrap_or_default();
    match words[..] {
        [program, "--version" | "-V"] => {
            Ok(cli::version(Path::new(program), "snapshot-editor", "bellglass-snapshot"))
        }
        [.., "--help" | "-h"] => Ok(HELP.into()),
        [_, "edit-memory", "rebase", ..] => {
            let [base, diff] = paths(options, [["--memory-path", "-m"], ["--diff-path", "-d"]])?;
            rebase(base, diff).map(|()| String::new())
        }
        [_, "info-vmstate", what @ ("version" | "vcpu-states" | "vm-state"), ..] => {
            let [path] = paths(options, [["--vmstate-path", "-v"]])?;
            let record = read_records(path)?.swap_remove(0);
            Ok(match what {
                "version" => version_text(record.version) + "\n",
                "vm-state" => format!("{:#}\n", record.parse::<Value>()?),
                _ => {
                    let state: Value = record.parse()?;
                    let vcpus = state["vm"]["vcpus"].as_array().into_iter().flatten();
                    vcpus.enumerate().map(|(id, vcpu)| format!("vcpu {id}:\n{vcpu:#}\n")).collect()
                }
            })
        }
        [_, "edit-vmstate", ..] => {
            Err("edit-vmstate is unsupported: it edits Arm registers".into())
        }
        _ => Err("unknown command; see --help".into()),
    }
}

/// Returns the values of exactly these options, each of which may be given under either of its
/// names.
fn paths<'a, const N: usize>(
    words: &'a [OsString],
    names: [[&str; 2]; N],
) -> Result<[&'a Path; N], Invalid> {
    let found = names.map(|names| {
        let pair = words.chunks_exact(2).find(|pair| names.iter().any(|name| pair[0] == *name));
        pair.map(|pair| Path::new(&pair[1]))
    });
    ensure!(
        words.len() == 2 * N && found.iter().all(Option::is_some),
        "this command takes {}",
        names.map(|[name, _]| format!("{name} PATH")).join(" and ")
    );
    Ok(found.map(|path| path.expect("checked")))
}

/// Replaces the base memory file with a copy that has the diff laid over it.
fn rebase(base_path: &Path, diff_path: &Path) -> Result<(), Box<dyn Error>> {
    let open_with_size = |path: &Path| {
        let unreadable = |error| super::Error::Read(path.into(), error);
        let file = open(path).map_err(unreadable)?;
        let size = file.metadata().map_err(unreadable)?.len();
        Ok::<_, super::Error>((file, size))
    };
    let (base, size) = open_with_size(base_path)?;
    let (diff, diff_size) = open_with_size(diff_path)?;
    ensure!(
        size == diff_size,
        "the base has {size} bytes and the diff {diff_size}, so they are not of one guest"
    );
    let merged = StagedFile::create(base_path, "partial", true, |file| {
        file.set_len(size)?;
        sparse::overlay(&base, file)?;
        sparse::overlay(&diff, file)
    });
    Ok(merged?.commit()?)
}
