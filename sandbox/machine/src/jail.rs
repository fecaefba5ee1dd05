//! The folder that is all that a sandbox's VMM can see, and the command that confines it there.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, lchown, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};

use anyhow::{Context, Result, ensure};
use bellglass_core::child::{
    DetachedProcess, die_with_parent, outlive_parent, outlive_parent_in_jail,
};
use bellglass_core::run_dir::RunDir;
use bellglass_core::text::last_lines;
use bellglass_setup::Installation;
use bellglass_setup::installation::{JAILER, VMM};
use rustix::fs::{Mode, OFlags};
use rustix::process::geteuid;
use tokio::net::UnixListener;

use crate::process::VmmProcess;

/// Root's VMMs run under ids from here up, which by convention nothing else uses.
const FIRST_ID: u32 = 0x7000_0000;
const IDS: u64 = 0x0f00_0000;

const JAIL_ID: &str = "sandbox";

/// What messages call the process in a jail.
pub const NAME: &str = "the VMM";

/// Says which process a detached jail holds.
const PROCESS: &str = "process";

const ANYONE_MAY_RUN: u32 = 0o005;

/// One VMM's folder, and how the VMM is confined to it.
pub struct Jail {
    folder: RunDir,
    /// The VMM's root, relative to `folder`.
    root: PathBuf,
    confinement: Confinement,
    shown: Vec<(PathBuf, &'static str)>,
    /// Whether its VMM outlives this process.
    pub is_detached: bool,
}

/// How a jail gets the rights to confine its program.
#[derive(Clone, Copy)]
pub enum Confinement {
    /// The program drops to this user and group.
    As(u32),
    Rootless,
    None,
}

impl Confinement {
    /// Finds the strongest confinement that this user can give to a jail in `folder`.
    pub fn strongest(folder: &Path) -> Result<Self> {
        if !may_take_any_id() {
            return Ok(Self::Rootless);
        }
        // Live folders have distinct inodes, so VMMs all but never share an id.
        Ok(Self::As(FIRST_ID + u32::try_from(fs::metadata(folder)?.ino() % IDS)?))
    }

    /// Returns the jailer's flags for it. There are none where the jailer is not used.
    pub fn flags(self) -> Vec<String> {
        match self {
            Self::As(id) => vec!["--uid".into(), id.to_string(), "--gid".into(), id.to_string()],
            Self::Rootless => vec!["--rootless".into()],
            Self::None => Vec::new(),
        }
    }
}

impl Jail {
    /// Unless `confined`, the VMM merely runs in the folder.
    pub fn create(installation: &Installation, confined: bool) -> Result<Self> {
        let folder =
            RunDir::create_in(&installation.home.jails()).context("cannot make a run folder")?;
        let (root, is_detached) = (root(), installation.home.is_detached());
        fs::create_dir_all(folder.path().join(&root))?;
        let confinement =
            if confined { Confinement::strongest(folder.path())? } else { Confinement::None };
        Ok(Self { folder, root, confinement, shown: Vec::new(), is_detached })
    }

    /// Opens a detached jail whose daemon has died. No other VMM can be started in it, and it stays
    /// when this is dropped, until [`Jail::take_ownership`].
    pub fn inherit(folder: PathBuf) -> Result<Self> {
        let (folder, confinement) = (RunDir::inherit(folder)?, Confinement::None);
        Ok(Self { folder, root: root(), confinement, shown: Vec::new(), is_detached: true })
    }

    /// Has the folder of an inherited jail removed when this is dropped.
    pub fn take_ownership(&mut self) {
        self.folder.take_ownership();
    }

    /// Finds the VMM of a detached jail, if it still runs.
    pub fn find_vmm(&self) -> Result<Option<DetachedProcess>> {
        DetachedProcess::find(&self.host_only_path(PROCESS))
    }

    /// Returns a path that lasts as long as the jail, and that the VMM cannot reach.
    pub fn host_only_path(&self, name: &str) -> PathBuf {
        self.folder.short_path(name)
    }

    /// Starts the VMM, with a command from [`Jail::command`].
    pub fn spawn(&self, mut command: Command) -> Result<VmmProcess> {
        command.stdin(Stdio::null());
        let record = self.host_only_path(PROCESS);
        // A jailer arranges by itself to outlive this process, or to die with it. With nothing to run
        // before it executes, it is started without a copy of this process's address space.
        match (self.confinement, self.is_detached) {
            (Confinement::None, true) => outlive_parent(&mut command, &record)?,
            (Confinement::None, false) => die_with_parent(&mut command),
            (_, true) => outlive_parent_in_jail(&mut command, &record)?,
            (_, false) => _ = command.process_group(0),
        }
        VmmProcess::spawn_detached(NAME, command)
    }

    /// Lets the VMM read a file of the host's, as `name`.
    pub fn bind_readonly(&mut self, file: PathBuf, name: &'static str) {
        self.shown.push((file, name));
    }

    /// Makes a new file of the VMM's.
    pub fn create_file(&self, name: &str) -> Result<File> {
        let file = File::create_new(self.path(name))?;
        self.hand_over(name)?;
        Ok(file)
    }

    /// Makes a socket that the VMM can dial.
    pub fn listen(&self, name: &str) -> Result<UnixListener> {
        let listener = UnixListener::bind(self.path(name))?;
        self.hand_over(name)?;
        Ok(listener)
    }

    /// Pins a socket that the VMM made. A subverted VMM could leave a link there, to have us
    /// dial something else with our own rights.
    pub fn pin_socket(&self, name: &str) -> Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let socket = File::from(rustix::fs::open(self.path(name), flags, Mode::empty())?);
        ensure!(socket.metadata()?.file_type().is_socket(), "the VMM's {name} is not a socket");
        Ok(socket.into())
    }

    /// Opens the folder itself. Whatever is in it is the VMM's to forge.
    pub fn open_root(&self) -> Result<File> {
        Ok(File::open(self.path("."))?)
    }

    /// Returns the command that becomes the VMM. Its own arguments come next.
    pub fn command(&self, installation: &Installation) -> Result<Command> {
        let vmm = installation.program(VMM)?;
        if matches!(self.confinement, Confinement::None) {
            return self.unconfined(&vmm);
        }
        let identity = self.confinement.flags();
        let mut jailer = Command::new(installation.program(JAILER)?);
        jailer.args(identity).args(["--id", JAIL_ID, "--new-netns", "--exec-file"]).arg(&vmm);
        // A copy would take a fifth of the start, and clones share their guests' pages anyway.
        if fs::metadata(&vmm)?.mode() & ANYONE_MAY_RUN == ANYONE_MAY_RUN {
            jailer.arg("--bind-exec-file");
        }
        jailer.arg("--chroot-base-dir").arg(self.folder.path());
        jailer.arg("--bind-pagemap");
        if self.is_detached {
            jailer.arg("--detach");
        } else {
            jailer.args(["--die-with-parent", &process::id().to_string()]);
        }
        for (file, name) in &self.shown {
            jailer.arg("--ro-bind").arg(file).arg(format!("/{name}"));
        }
        jailer.arg("--");
        Ok(jailer)
    }

    fn unconfined(&self, vmm: &Path) -> Result<Command> {
        for (file, name) in &self.shown {
            symlink(file, self.path(name))?;
        }
        let mut command = Command::new(vmm);
        command.current_dir(self.folder.path().join(&self.root)).env_clear();
        Ok(command)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.short_path(self.root.join(name))
    }

    fn hand_over(&self, name: &str) -> Result<()> {
        if let Confinement::As(id) = self.confinement {
            lchown(self.path(name), Some(id), Some(id))?;
        }
        Ok(())
    }
}

fn root() -> PathBuf {
    [VMM, JAIL_ID, "root"].iter().collect()
}

/// Jails a VMM that only prints its version. Says how it was jailed, or why it could not be.
pub fn check(installation: &Installation) -> Result<&'static str> {
    let mut jail = Jail::create(installation, true)?;
    jail.is_detached = false;
    let output = jail.command(installation)?.arg("--version").output()?;
    ensure!(output.status.success(), "{}", last_lines(&output.stderr, 5).join("; "));
    Ok(match jail.confinement {
        Confinement::As(_) => "each VMM runs as a user of its own",
        _ => "rootless, in a user namespace",
    })
}

/// Root in a container often has only a few ids to give out.
fn may_take_any_id() -> bool {
    let identity = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    geteuid().is_root() && fs::read_to_string("/proc/self/uid_map").map_or(true, identity)
}
