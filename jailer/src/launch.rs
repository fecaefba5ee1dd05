//! Executes the VMM inside the finished jail, in the jailer's own process or in a child.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{self, Command};
use std::time::Duration;

use rustix::process::{Pid, Signal, getpid, kill_process, setsid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::thread::UnshareFlags;
use rustix::time::{ClockId, clock_gettime};

use crate::args::Config;
use crate::confine::confine;
use crate::dir::Dir;
use crate::error::{Context, Result};
use crate::{root, sys};

/// The clocks' readings at the jailer's start. They let the VMM count the jailer's work in its
/// start-up metrics.
#[derive(Clone, Copy)]
pub struct StartTime {
    monotonic: Duration,
    cpu: Duration,
    parent_cpu: Duration,
}

impl StartTime {
    /// Reads the clocks.
    pub fn now() -> Self {
        Self {
            monotonic: read(ClockId::Monotonic),
            cpu: read(ClockId::ProcessCPUTime),
            parent_cpu: Duration::ZERO,
        }
    }

    /// Returns the readings to pass to a forked child, whose CPU clock starts again from zero.
    fn for_child(self) -> Self {
        let parent_cpu = read(ClockId::ProcessCPUTime).saturating_sub(self.cpu);
        Self { cpu: Duration::ZERO, parent_cpu, ..self }
    }
}

fn read(clock: ClockId) -> Duration {
    clock_gettime(clock).try_into().unwrap_or_default()
}

/// Everything that is needed to execute the VMM once the host's files are out of reach.
pub struct Launch<'a> {
    config: &'a Config,
    start: StartTime,
    /// The host's `/dev/null`, which replaces the standard streams of a daemon.
    null: Option<File>,
}

impl<'a> Launch<'a> {
    /// Takes from the host what will be out of reach inside the jail.
    pub fn prepare(config: &'a Config, start: StartTime) -> Result<Self> {
        let open_null = || File::options().read(true).write(true).open("/dev/null");
        let null = config.options.daemonize.then(open_null).transpose();
        Ok(Self { config, start, null: null.context("cannot open /dev/null")? })
    }

    /// Writes the pid file and executes the VMM. Returns only on failure, or in the parent after a
    /// fork.
    pub fn run(self, root: &Dir) -> Result<()> {
        if self.config.options.daemonize || self.config.options.new_pid_ns {
            return self.fork(root);
        }
        self.write_pid_file(root, getpid())?;
        match self.exec()? {}
    }

    /// Executes the VMM in a child. Returns once the child has done so, so that a failure is
    /// reported even for a daemon.
    fn fork(mut self, root: &Dir) -> Result<()> {
        if self.config.options.new_pid_ns {
            sys::unshare(UnshareFlags::NEWPID).context("cannot make a PID namespace")?;
        }
        // The exit of a session's leader hangs up whatever is left in the session.
        let new_session = self.config.options.daemonize || sys::leads_session();
        let (mut reader, mut writer) = io::pipe().context("cannot make a pipe")?;
        self.start = self.start.for_child();
        let Some(child) = sys::fork().context("cannot fork")? else {
            let Err(error) =
                self.detach(new_session).context("cannot detach").and_then(|()| self.exec());
            let _ = writer.write_all(error.as_bytes());
            process::exit(1);
        };
        drop(writer);

        // A VMM whose pid nobody can learn must not be left running.
        if let Err(error) = self.write_pid_file(root, child) {
            let _ = kill_process(child, Signal::KILL);
            return Err(error);
        }
        let mut error = String::new();
        reader.read_to_string(&mut error).context("cannot read the child's report")?;
        if error.is_empty() { Ok(()) } else { Err(error) }
    }

    fn detach(&self, new_session: bool) -> io::Result<()> {
        if new_session {
            setsid()?;
        }
        if let Some(null) = &self.null {
            dup2_stdin(null)?;
            dup2_stdout(null)?;
            dup2_stderr(null)?;
        }
        Ok(())
    }

    fn write_pid_file(&self, root: &Dir, pid: Pid) -> Result<()> {
        root.create_file(&root::pid_file(self.config)?)?
            .write_all(pid.as_raw_pid().to_string().as_bytes())
            .context("cannot write the pid file")
    }

    fn exec(&self) -> Result<Infallible> {
        let Self { config, start, .. } = self;
        let program = Path::new("/").join(config.exec_name.as_path());
        confine(config, &program)?;
        let mut command = Command::new(program);
        if !config.options.plain_program {
            command
                .args(["--id", &config.id.to_string()])
                .args(["--start-time-us", &start.monotonic.as_micros().to_string()])
                .args(["--start-time-cpu-us", &start.cpu.as_micros().to_string()])
                .args(["--parent-cpu-time-us", &start.parent_cpu.as_micros().to_string()]);
        }
        let error = command.env_clear().args(&config.options.vmm_args).exec();
        let hint = match error.kind() {
            io::ErrorKind::PermissionDenied => "executable by --uid, and not on a noexec mount",
            _ => "a statically linked program",
        };
        Err(format!(
            "cannot execute {} in the jail: {error}; it must be {hint}",
            config.exec_file.display()
        ))
    }
}
