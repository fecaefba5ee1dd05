//! Parses the VMM's command line, whose flags are Firecracker's.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use crate::config::{Invalid, ensure};
use crate::control::API_LEVEL;
use crate::snapshot;

const DEFAULT_SOCKET: &str = "/run/firecracker.socket";
const DEFAULT_ID: &str = "anonymous-instance";
const DEFAULT_BODY_LIMIT: usize = 51_200;

/// The flags, each with its name, the name of its value if it takes one, and its help.
const FLAGS: &[(&str, &str, &str)] = &[
    ("api-sock", "PATH", "where to listen for API clients [/run/firecracker.socket]"),
    ("no-api", "", "serve no API; needs --config-file or --load-snapshot"),
    ("config-file", "PATH", "a JSON description of the VM, which starts at once"),
    ("load-snapshot", "PATH", "a JSON body for PUT /snapshot/load, which is carried out at once"),
    ("id", "ID", "the VM's name: up to 64 letters, digits and hyphens [anonymous-instance]"),
    ("metadata", "PATH", "a JSON file for the metadata service"),
    ("log-path", "PATH", "a file or FIFO for the log [standard output]"),
    ("level", "LEVEL", "Off, Error, Warning, Info, Debug or Trace [Info]"),
    ("module", "PREFIX", "log only from modules whose path starts so"),
    ("show-level", "", "put the level in each log line"),
    ("show-log-origin", "", "put the source file and line in each log line"),
    ("metrics-path", "PATH", "a file or FIFO for metrics"),
    ("boot-timer", "", "log when the guest writes to the boot timer"),
    ("http-api-max-payload-size", "BYTES", "the largest API request body [51200]"),
    ("mmds-size-limit", "BYTES", "the largest metadata document [the request body limit]"),
    ("no-seccomp", "", "run without system call filters; not for production"),
    ("start-time-us", "TIME", "from the jailer: its start on the monotonic clock"),
    ("start-time-cpu-us", "TIME", "from the jailer: its start on the CPU clock"),
    ("parent-cpu-time-us", "TIME", "from the jailer: the CPU time that it used"),
    ("describe-snapshot", "PATH", "print the format version of a state file"),
    ("snapshot-version", "", "print the format version that this build writes"),
    ("version", "", "print the version"),
    ("help", "", "print this help"),
];

/// Firecracker's flags that are refused, each with the reason.
const UNSUPPORTED: &[(&str, &str)] = &[
    ("enable-pci", "devices are on virtio-mmio, so drop the flag"),
    (
        "seccomp-filter",
        "a filter written for another program would not fit; the built-in ones apply without it",
    ),
];

/// The action that the command line asks the VMM for.
pub enum Command {
    Print(String),
    DescribeSnapshot(PathBuf),
    Run(Box<Arguments>),
}

/// The checked flags of a VMM that is to run a guest. [`FLAGS`] describes each of them.
#[derive(Debug)]
pub struct Arguments {
    pub api_socket: Option<PathBuf>,
    pub config_file: Option<PathBuf>,
    pub load_snapshot: Option<PathBuf>,
    pub id: String,
    pub metadata: Option<PathBuf>,
    pub log_path: Option<PathBuf>,
    /// The log level as it was typed. It is checked later, because a wrong one has its own exit
    /// code.
    pub level: Option<String>,
    pub module: Option<String>,
    pub show_level: bool,
    pub show_log_origin: bool,
    pub metrics_path: Option<PathBuf>,
    pub boot_timer: bool,
    pub body_limit: usize,
    pub metadata_limit: usize,
    pub seccomp: bool,
    pub start_time_us: Option<u64>,
    pub start_time_cpu_us: Option<u64>,
    pub parent_cpu_time_us: Option<u64>,
}

/// Parses the command line, whose first word is the program's name.
pub fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Command, Invalid> {
    let program = PathBuf::from(words.next().unwrap_or_default());
    let mut flags = ParsedFlags::read(words)?;
    if flags.flag("help") {
        return Ok(Command::Print(help()));
    }
    if flags.flag("version") {
        return Ok(Command::Print(version(&program, "Firecracker", "bellglass-vmm")));
    }
    if flags.flag("snapshot-version") {
        return Ok(Command::Print(snapshot::version_text(snapshot::VERSION) + "\n"));
    }
    if let Some(path) = flags.path("describe-snapshot") {
        return Ok(Command::DescribeSnapshot(path));
    }

    let no_api = flags.flag("no-api");
    let socket = flags.path("api-sock");
    let config_file = flags.path("config-file");
    let load_snapshot = flags.path("load-snapshot");
    ensure!(
        !no_api || config_file.is_some() || load_snapshot.is_some(),
        "--no-api needs --config-file or --load-snapshot"
    );
    ensure!(
        config_file.is_none() || load_snapshot.is_none(),
        "--config-file and --load-snapshot exclude each other"
    );
    let id = flags.text("id").unwrap_or_else(|| DEFAULT_ID.into());
    ensure!(
        (1..=64).contains(&id.len())
            && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'),
        "--id is {id:?}, but must be 1 to 64 letters, digits and hyphens"
    );
    let body_limit = flags.number("http-api-max-payload-size")?.unwrap_or(DEFAULT_BODY_LIMIT);
    Ok(Command::Run(Box::new(Arguments {
        api_socket: (!no_api).then(|| socket.unwrap_or_else(|| DEFAULT_SOCKET.into())),
        config_file,
        load_snapshot,
        id,
        metadata: flags.path("metadata"),
        log_path: flags.path("log-path"),
        level: flags.text("level"),
        module: flags.text("module"),
        show_level: flags.flag("show-level"),
        show_log_origin: flags.flag("show-log-origin"),
        metrics_path: flags.path("metrics-path"),
        boot_timer: flags.flag("boot-timer"),
        body_limit,
        metadata_limit: flags.number("mmds-size-limit")?.unwrap_or(body_limit),
        seccomp: !flags.flag("no-seccomp"),
        start_time_us: flags.number("start-time-us")?,
        start_time_cpu_us: flags.number("start-time-cpu-us")?,
        parent_cpu_time_us: flags.number("parent-cpu-time-us")?,
    })))
}

/// Returns the text of `--version`.
///
/// If the program runs under the name `alias`, which is one of Firecracker's, the first line is the
/// one that Firecracker's clients parse.
pub fn version(program: &Path, alias: &str, own_name: &str) -> String {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    let mut text = String::new();
    if name.contains(&alias.to_lowercase()) {
        let _ = writeln!(text, "{alias} v{API_LEVEL}");
    }
    let _ = writeln!(text, "{own_name} {}", env!("CARGO_PKG_VERSION"));
    text
}

/// The flags on the command line, with their values. Each getter removes the flag that it reads.
struct ParsedFlags(BTreeMap<&'static str, OsString>);

impl ParsedFlags {
    fn read(mut words: impl Iterator<Item = OsString>) -> Result<Self, Invalid> {
        let mut flags = BTreeMap::new();
        while let Some(word) = words.next() {
            let word = if word == "-h" { "--help".into() } else { word.to_string_lossy() };
            let wanted = word.strip_prefix("--");
            if let Some((name, why)) = UNSUPPORTED.iter().find(|(name, _)| Some(*name) == wanted) {
                return Err(Invalid(format!("--{name} is unsupported: {why}")));
            }
            let Some((name, value_name, _)) = FLAGS.iter().find(|(name, ..)| Some(*name) == wanted)
            else {
                return Err(Invalid(format!("unknown argument {word:?}; see --help")));
            };
            let value = if value_name.is_empty() {
                OsString::new()
            } else {
                let next =
                    words.next().filter(|value| !value.as_encoded_bytes().starts_with(b"--"));
                next.ok_or_else(|| {
                    Invalid(format!("--{name} needs a value: --{name} {value_name}"))
                })?
            };
            ensure!(flags.insert(*name, value).is_none(), "--{name} is given twice");
        }
        Ok(Self(flags))
    }

    fn flag(&mut self, name: &str) -> bool {
        self.0.remove(name).is_some()
    }

    fn path(&mut self, name: &str) -> Option<PathBuf> {
        self.0.remove(name).map(PathBuf::from)
    }

    fn text(&mut self, name: &str) -> Option<String> {
        self.0.remove(name).map(|value| value.to_string_lossy().into())
    }

    fn number<T: std::str::FromStr>(&mut self, name: &str) -> Result<Option<T>, Invalid> {
        let parse = |text: String| {
            text.parse().map_err(|_| Invalid(format!("--{name} needs a number, not {text:?}")))
        };
        self.text(name).map(parse).transpose()
    }
}

fn help() -> String {
    let mut text =
        String::from("Runs one Linux microVM, with Firecracker's API and config file.\n\n");
    text += "Usage: bellglass-vmm [OPTIONS]\n\n";
    for (name, value, help) in FLAGS {
        let _ = writeln!(text, "  --{:<33}{help}", format!("{name} {value}"));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Result<Command, Invalid> {
        parse(line.split(' ').map(OsString::from))
    }

    #[test]
    fn the_version_depends_on_the_name() {
        let printed = |line| match parsed(line) {
            Ok(Command::Print(text)) => text,
            _ => panic!("{line}"),
        };
        assert!(
            printed("/usr/bin/firecracker --version")
                .starts_with("Firecracker v1.13.0\nbellglass-vmm ")
        );
        assert!(printed("/firecracker/bellglass-vmm --version").starts_with("bellglass-vmm "));
    }

    #[test]
    fn every_flag_has_an_effect() {
        let described = |line: String| match parsed(&line).unwrap() {
            Command::Print(text) => text,
            Command::DescribeSnapshot(path) => format!("{path:?}"),
            Command::Run(arguments) => format!("{arguments:?}"),
        };
        for (name, value, _) in FLAGS {
            let flag = if value.is_empty() { format!("--{name}") } else { format!("--{name} 7") };
            let base = if *name == "no-api" { "vmm --config-file f" } else { "vmm" };
            assert_ne!(described(format!("{base} {flag}")), described(base.into()), "{flag}");
        }
    }

    #[test]
    fn mistakes_are_named() {
        for (line, message) in [
            ("vmm --no-api", "needs --config-file"),
            ("vmm --id", "needs a value"),
            ("vmm --id --no-seccomp", "needs a value"),
            ("vmm --id a --id b", "twice"),
            ("vmm --id ../a", "letters, digits and hyphens"),
            ("vmm --mmds-size-limit -1", "needs a number"),
            ("vmm --seccomp-filter f", "unsupported"),
            ("vmm run", "unknown argument \"run\""),
        ] {
            assert!(parsed(line).is_err_and(|error| error.0.contains(message)), "{line}");
        }
    }
}
