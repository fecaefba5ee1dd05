//! Parses the jailer's command line into a [`Config`].
//!
//! Every argument is checked before the jailer changes anything on the host.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use rustix::process::{Gid, Pid, Uid, getegid, geteuid};

use crate::cgroup_options::{Setting, Version};
use crate::error::{Context, Result};
use crate::name::{JailPath, Name};

/// The text that `--help` prints.
pub const HELP: &str = include_str!("help.txt");

/// The action that the command line asks the jailer for.
pub enum Action {
    Jail(Box<Config>),
    Help,
    Version,
}

/// A checked description of one jail and of the program that runs in it.
pub struct Config {
    pub id: Name,
    pub exec_file: PathBuf,
    /// The file name of `exec_file`, which names both the jail's parent and the program inside it.
    pub exec_name: Name,
    pub uid: Uid,
    pub gid: Gid,
    pub options: Options,
}

/// The optional flags. `help.txt` describes each of them.
#[derive(Default)]
pub struct Options {
    pub base_dir: Option<PathBuf>,
    pub netns: Option<PathBuf>,
    pub cgroup_settings: Vec<Setting>,
    pub cgroup_version: Version,
    pub parent_cgroup: Option<Vec<Name>>,
    pub max_file_size: Option<u64>,
    pub max_open_files: Option<u64>,
    pub daemonize: bool,
    pub new_pid_ns: bool,
    pub rootless: bool,
    pub binds: Vec<Bind>,
    pub bind_exec_file: bool,
    pub bind_pagemap: bool,
    pub new_netns: bool,
    /// Whether to leave the session, and to identify this process in the file that is standard input.
    pub detach: bool,
    /// The parent process whose exit kills the VMM.
    pub die_with_parent: Option<Pid>,
    pub kept_descriptors: BTreeSet<RawFd>,
    /// Whether the program is not a VMM, and so gets no device nodes and none of a VMM's flags.
    pub plain_program: bool,
    pub vmm_args: Vec<OsString>,
}

/// A host file that is bind-mounted into the jail.
pub struct Bind {
    pub source: PathBuf,
    pub target: JailPath,
    pub writable: bool,
    /// Whether the file may be mapped as code, as a shared library is.
    pub is_code: bool,
}

/// The command line as far as it has been read.
#[derive(Default)]
struct PartialConfig {
    id: Option<Name>,
    exec_file: Option<PathBuf>,
    uid: Option<Uid>,
    gid: Option<Gid>,
    options: Options,
}

/// Parses the arguments that follow the program's name.
pub fn parse(mut args: impl Iterator<Item = OsString>) -> Result<Action> {
    let mut partial = PartialConfig::default();
    while let Some(arg) = args.next() {
        let (flag, mut attached) = match split_at_equals(&arg) {
            Some((flag, value)) => (flag.to_string_lossy(), Some(value.to_owned())),
            None => (arg.to_string_lossy(), None),
        };
        match &*flag {
            "--help" | "-h" => return Ok(Action::Help),
            "--version" => return Ok(Action::Version),
            "--" => partial.options.vmm_args.extend(&mut args),
            _ => {
                let value =
                    || attached.take().or_else(|| args.next()).ok_or("needs a value".into());
                partial.set(&flag, value).context(&flag)?;
            }
        }
        if attached.is_some() {
            return Err(format!("{flag}: takes no value"));
        }
    }
    let config = partial.finish()?;
    Ok(Action::Jail(Box::new(config)))
}

impl PartialConfig {
    /// Records one flag. `value` takes the flag's next value from the command line.
    fn set(&mut self, flag: &str, mut value: impl FnMut() -> Result<OsString>) -> Result<()> {
        let options = &mut self.options;
        match flag {
            "--id" => set_once(&mut self.id, instance_id(&value()?)?)?,
            "--exec-file" => set_once(&mut self.exec_file, value()?.into())?,
            "--uid" => set_once(&mut self.uid, Uid::from_raw(user_or_group(&value()?)?))?,
            "--gid" => set_once(&mut self.gid, Gid::from_raw(user_or_group(&value()?)?))?,
            "--chroot-base-dir" => set_once(&mut options.base_dir, value()?.into())?,
            "--netns" => set_once(&mut options.netns, value()?.into())?,
            "--cgroup" => {
                let setting = value()?;
                let (file, value) =
                    split_at_equals(&setting).ok_or_else(|| expected("FILE=VALUE", &setting))?;
                options.cgroup_settings.push(Setting::new(file, value)?);
            }
            "--cgroup-version" => {
                let version = value()?;
                options.cgroup_version = match version.to_str() {
                    Some("1") => Version::V1,
                    Some("2") => Version::V2,
                    _ => return Err(expected("1 or 2", &version)),
                }
            }
            "--parent-cgroup" => {
                let path = Name::split(value()?).context("expected a relative path")?;
                set_once(&mut options.parent_cgroup, path)?;
            }
            "--resource-limit" => {
                let limit = value()?;
                match split_at_equals(&limit) {
                    Some((name, size)) if name == "fsize" => {
                        options.max_file_size = Some(number(size)?)
                    }
                    Some((name, count)) if name == "no-file" => {
                        options.max_open_files = Some(number(count)?)
                    }
                    _ => return Err(expected("fsize=N or no-file=N", &limit)),
                }
            }
            "--daemonize" => options.daemonize = true,
            "--new-pid-ns" => options.new_pid_ns = true,
            "--rootless" => options.rootless = true,
            "--bind" | "--ro-bind" | "--lib-bind" => options.binds.push(Bind {
                source: value()?.into(),
                target: JailPath::new(value()?)?,
                writable: flag == "--bind",
                is_code: flag == "--lib-bind",
            }),
            "--bind-exec-file" => options.bind_exec_file = true,
            "--bind-pagemap" => options.bind_pagemap = true,
            "--detach" => options.detach = true,
            "--keep-fd" => {
                let descriptor: RawFd = number(&value()?)?;
                if descriptor < 3 {
                    return Err(format!("expected a descriptor above 2, not {descriptor}"));
                }
                options.kept_descriptors.insert(descriptor);
            }
            "--plain-program" => options.plain_program = true,
            "--new-netns" => options.new_netns = true,
            "--die-with-parent" => {
                let text = value()?;
                let pid = Pid::from_raw(number::<i32>(&text)?.max(0));
                let pid = pid.ok_or_else(|| expected("a process id", &text))?;
                set_once(&mut options.die_with_parent, pid)?;
            }
            _ => return Err("unknown option; see --help, and put the VMM's after `--`".into()),
        }
        Ok(())
    }

    /// Checks the flags against each other, and that the required ones are present.
    fn finish(self) -> Result<Config> {
        let Self { id, exec_file, uid, gid, options } = self;
        if options.netns.is_some() && options.new_netns {
            return Err("give either --netns or --new-netns".into());
        }
        // Each of these is about the jailer's own process, which the VMM must therefore be.
        for (flag, is_given) in [
            ("--die-with-parent", options.die_with_parent.is_some()),
            ("--bind-pagemap", options.bind_pagemap),
            ("--detach", options.detach),
        ] {
            if is_given && (options.daemonize || options.new_pid_ns) {
                return Err(format!(
                    "{flag} cannot go with --daemonize or --new-pid-ns, which fork"
                ));
            }
        }
        let missing = |flag| format!("{flag} is required; see --help");
        let exec_file = exec_file.ok_or_else(|| missing("--exec-file"))?;
        Ok(Config {
            id: id.ok_or_else(|| missing("--id"))?,
            // This is the name as given, not a link's target, because clients look for the jail
            // under that name.
            exec_name: Name::new(exec_file.file_name().unwrap_or_default())
                .context("--exec-file")?,
            exec_file,
            uid: uid.or(options.rootless.then(geteuid)).ok_or_else(|| missing("--uid"))?,
            gid: gid.or(options.rootless.then(getegid)).ok_or_else(|| missing("--gid"))?,
            options,
        })
    }
}

/// Fills `slot`, and fails if an earlier flag has filled it.
fn set_once<T>(slot: &mut Option<T>, value: T) -> Result<()> {
    match slot.replace(value) {
        None => Ok(()),
        Some(_) => Err("given twice".into()),
    }
}

/// Returns the error for a flag whose value is not of the form `wanted`.
fn expected(wanted: &str, given: &OsStr) -> String {
    format!("expected {wanted}, not {given:?}")
}

fn split_at_equals(text: &OsStr) -> Option<(&OsStr, &OsStr)> {
    let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    parts.next().zip(parts.next())
}

fn number<T: FromStr>(text: &OsStr) -> Result<T> {
    let number = text.to_str().and_then(|text| text.parse().ok());
    number.ok_or_else(|| format!("{text:?} is not a number in range"))
}

fn user_or_group(text: &OsStr) -> Result<u32> {
    match number(text)? {
        u32::MAX => Err("to the kernel this id means \"stay root\"; choose another".into()),
        id => Ok(id),
    }
}

fn instance_id(text: &OsStr) -> Result<Name> {
    let allowed = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'-';
    if !(1..=64).contains(&text.len()) || !text.as_bytes().iter().all(allowed) {
        return Err(format!("{text:?} is not 1 to 64 letters, digits and hyphens"));
    }
    Name::new(text)
}
