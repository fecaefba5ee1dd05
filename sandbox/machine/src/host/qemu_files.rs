//! Finds the files of this machine's that QEMU needs in order to start. All of it blocks.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use bellglass_core::text::last_lines;

/// The BIOS, and the option ROMs that a direct boot of Linux can use.
const FIRMWARE: [&str; 4] = ["bios-256k.bin", "kvmvapic.bin", "linuxboot_dma.bin", "pvh.bin"];

/// Some builds load their software CPU from this module.
const CPU_MODULE: &str = "accel-tcg-x86_64.so";
/// Where distributions put QEMU's modules, under its prefix.
const MODULE_FOLDERS: [&str; 3] = ["lib/x86_64-linux-gnu/qemu", "lib64/qemu", "lib/qemu"];

/// The files that QEMU's jail has to show it.
pub struct QemuFiles {
    /// QEMU itself, by a path with no link in it.
    pub program: PathBuf,
    /// The dynamic loader, unless QEMU is static.
    pub loader: Option<PathBuf>,
    /// Each shared library, with the name by which it is asked for.
    pub libraries: Vec<(String, PathBuf)>,
    /// QEMU looks for these relative to `program`.
    pub modules: Vec<PathBuf>,
    pub firmware: Vec<(&'static str, PathBuf)>,
}

impl QemuFiles {
    /// Finds the files that the program `qemu` needs.
    pub fn of(qemu: &Path) -> Result<Self> {
        let program = fs::canonicalize(qemu)?;
        let mut magic = [0; 4];
        File::open(&program)?.read_exact(&mut magic)?;
        ensure!(
            &magic == b"\x7fELF",
            "{} is a script, which cannot be jailed: put the real QEMU first on PATH, or pass --no-jail",
            qemu.display()
        );

        // With this variable the loader lists what it would load, as it does for `ldd`, and exits.
        let mut trace = Command::new(&program);
        trace.arg("--version").env_clear().env("LD_TRACE_LOADED_OBJECTS", "1");
        let (mut loader, mut libraries) = (None, Vec::new());
        for line in output_of(trace)?.lines() {
            let Some((object, _address)) = line.trim().rsplit_once(" (0x") else { continue };
            let (name, path) = object.split_once(" => ").unwrap_or((object, object));
            if name.starts_with('/') {
                loader = Some(path.into());
            } else if path.starts_with('/') {
                libraries.push((name.to_owned(), path.into()));
            }
        }

        let prefix = program.ancestors().nth(2).unwrap_or(Path::new("/"));
        let candidates = MODULE_FOLDERS.iter().map(|folder| prefix.join(folder).join(CPU_MODULE));
        let modules = candidates.filter(|path| path.is_file()).collect();
        let firmware = firmware_of(&program)?;
        Ok(Self { program, loader, libraries, modules, firmware })
    }
}

/// Takes each file from the first of QEMU's data folders that has it, as QEMU would.
fn firmware_of(qemu: &Path) -> Result<Vec<(&'static str, PathBuf)>> {
    let mut query = Command::new(qemu);
    query.args(["-no-user-config", "-L", "help"]).env_clear();
    let folders = output_of(query)?;
    let find = |name| {
        let mut candidates = folders.lines().map(|folder| Path::new(folder).join(name));
        Some((name, candidates.find(|path| path.is_file())?))
    };
    Ok(FIRMWARE.into_iter().filter_map(find).collect())
}

fn output_of(mut command: Command) -> Result<String> {
    let program = PathBuf::from(command.get_program());
    let failed = || format!("cannot ask {} which files it needs", program.display());
    let output = command.stdin(Stdio::null()).output().with_context(failed)?;
    ensure!(output.status.success(), "{}: {}", failed(), last_lines(&output.stderr, 5).join("; "));
    String::from_utf8(output.stdout).with_context(failed)
}
