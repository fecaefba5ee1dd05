//! Finds the tools that builds need from the system, and installs the Debian packages that provide
//! them.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::{env, fs, io};

use anyhow::{Context, Result, ensure};
use rustix::process::geteuid;

/// How long apt waits for another program, such as unattended-upgrades, to finish installing.
const LOCK_TIMEOUT: &str = "-oDPkg::Lock::Timeout=600";

const KERNEL_SOURCE: &str = "linux-source-6.12";

pub(crate) const BUSYBOX_PACKAGE: &str = "busybox-static";

/// The package of QEMU, followed by those of its modules and its firmware.
pub(crate) const QEMU_PACKAGES: [&str; 5] =
    ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios", "ipxe-qemu"];

/// Something that a build needs from the system. A tool is looked for by its files, so that any
/// distribution's will do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    Program {
        name: &'static str,
        package: &'static str,
    },
    ElfHeaders,
    KernelSource,
    /// A static BusyBox on `PATH`, or lists from which apt can download one. It is never installed.
    StaticBusybox,
    /// Package lists that are recent enough for apt to download Debian's kernel.
    PackageLists,
}

const fn program(name: &'static str, package: &'static str) -> Tool {
    Tool::Program { name, package }
}

impl Tool {
    /// The emulator that runs the emulated host.
    pub const QEMU: Self = program("qemu-system-x86_64", "qemu-system-x86");
    const BINUTILS: Self = program("objcopy", "binutils");
    const GCC: Self = program("gcc", "gcc");
    const MAKE: Self = program("make", "make");
    const XZ: Self = program("xz", "xz-utils");

    pub(crate) const KERNEL_BUILD: &[Self] = &[
        program("bc", "bc"),
        program("bison", "bison"),
        program("flex", "flex"),
        program("patch", "patch"),
        program("perl", "perl"),
        Self::GCC,
        Self::MAKE,
        Self::BINUTILS,
        Self::XZ,
        Self::ElfHeaders,
    ];
    pub(crate) const TEMPLATE_BUILD: &[Self] =
        &[program("mkfs.erofs", "erofs-utils"), Self::StaticBusybox];
    pub(crate) const BOOTSTRAP: &[Self] = &[
        program("mmdebstrap", "mmdebstrap"),
        program("fakechroot", "fakechroot"),
        program("fakeroot", "fakeroot"),
    ];
    /// The tools that make a blank disk.
    pub const DISK_BUILD: &[Self] = &[program("mke2fs", "e2fsprogs")];
    pub(crate) const STOCK_KERNEL_BUILD: &[Self] = &[
        program("zstd", "zstd"),
        Self::GCC,
        Self::MAKE,
        Self::BINUTILS,
        Self::XZ,
        Self::ElfHeaders,
        Self::StaticBusybox,
    ];

    /// Returns the tool's path if it is installed. A tool that apt downloads gives its package's
    /// name.
    pub fn find(self) -> Option<PathBuf> {
        let file = |path: &str| Some(PathBuf::from(path)).filter(|path| path.exists());
        match self {
            Self::Program { name, .. } => programs_named(name).next(),
            Self::ElfHeaders => file("/usr/include/gelf.h"),
            Self::KernelSource => file("/usr/src/linux-source-6.12.tar.xz"),
            Self::StaticBusybox => Busybox::find().map(|busybox| busybox.location().into()),
            Self::PackageLists => stock_kernel_packages().map(|[image, ..]| image.into()),
        }
    }

    /// Returns the tool's path, or fails with advice on how to install it.
    pub fn require(self) -> Result<PathBuf> {
        self.find().with_context(|| Packages::lacking([self]).advice())
    }

    fn package(self) -> Option<&'static str> {
        match self {
            Self::Program { package, .. } => Some(package),
            Self::ElfHeaders => Some("libelf-dev"),
            Self::KernelSource => Some(KERNEL_SOURCE),
            Self::StaticBusybox | Self::PackageLists => None,
        }
    }
}

/// The packages that must be installed before some builds can go ahead.
#[derive(Debug)]
pub struct Packages {
    lacking: Vec<Tool>,
}

impl Packages {
    /// Returns the packages for those of `tools` that are not installed.
    pub fn lacking(tools: impl IntoIterator<Item = Tool>) -> Self {
        Self { lacking: tools.into_iter().filter(|tool| tool.find().is_none()).collect() }
    }

    /// Returns the package of the guest kernel's source, if it is installed and apt offers another
    /// version.
    pub fn kernel_source_upgrade() -> Option<Self> {
        let Versions { installed, candidate } = Versions::of(KERNEL_SOURCE);
        (installed? != candidate?).then(|| Self { lacking: vec![Tool::KernelSource] })
    }

    /// Returns whether nothing needs installing.
    pub fn is_empty(&self) -> bool {
        self.lacking.is_empty()
    }

    /// Returns whether this host has `apt-get` to install packages with.
    pub fn can_install() -> bool {
        programs_named("apt-get").next().is_some()
    }

    /// Returns the command line that [`Packages::install`] amounts to.
    pub fn command_line(&self) -> String {
        let sudo = if geteuid().is_root() { "" } else { "sudo " };
        let update = format!("{sudo}apt-get update");
        match self.install_arguments() {
            Some(arguments) => format!("{update} && {sudo}apt-get {}", arguments.join(" ")),
            None => update,
        }
    }

    /// Returns one sentence that says what is missing and what to do about it.
    pub fn advice(&self) -> String {
        if Self::can_install() {
            let line = self.command_line();
            return format!(
                "system packages are missing: run `bellglass setup`, which offers to run `{line}`"
            );
        }
        let remedies = self.lacking.iter().map(|tool| match (tool, tool.package()) {
            (Tool::KernelSource, _) => "a Linux 6.12 tarball, by --kernel-source".to_owned(),
            (Tool::StaticBusybox, _) => "a static BusyBox on PATH".to_owned(),
            (_, Some(package)) => format!("what Debian calls {package}"),
            (_, None) => "Debian's Linux 6.12, by --host-kernel-packages".to_owned(),
        });
        let remedies = Vec::from_iter(remedies.collect::<BTreeSet<_>>()).join("; ");
        format!("this system has no apt-get, so `bellglass setup` must be given: {remedies}")
    }

    /// Installs or upgrades the packages. Fails if apt would have to remove another package.
    pub fn install(&self) -> Result<()> {
        let status = self.apt_get(&["update".to_owned()])?;
        // One unreachable repository fails an update, and may not be one that matters.
        ensure!(status.success() || status.code() == Some(100), self.failure(status));
        // What to install is decided only now, because it depends on the fresh lists.
        if let Some(arguments) = self.install_arguments() {
            let status = self.apt_get(&arguments)?;
            ensure!(status.success(), self.failure(status));
        }
        Ok(())
    }

    fn apt_get(&self, arguments: &[String]) -> Result<ExitStatus> {
        let mut command = Command::new(if geteuid().is_root() { "env" } else { "sudo" });
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-q", "-y", LOCK_TIMEOUT]);
        command.args(arguments);
        // Standard output belongs to the command that `bellglass` is asked to run.
        command.stdin(Stdio::null()).stdout(io::stderr().as_fd().try_clone_to_owned()?);
        command.status().with_context(|| {
            format!("no sudo: have an administrator run `{}`", self.command_line())
        })
    }

    fn failure(&self, status: ExitStatus) -> String {
        format!("apt-get failed ({status}): have an administrator run `{}`", self.command_line())
    }

    /// Returns the arguments of `apt-get install`, if there is any package to install.
    fn install_arguments(&self) -> Option<Vec<String>> {
        let packages_of = |tool: &Tool| match *tool {
            Tool::QEMU => qemu_packages_to_install(),
            other => Vec::from_iter(other.package().map(str::to_owned)),
        };
        let packages: BTreeSet<_> = self.lacking.iter().flat_map(packages_of).collect();
        let install = ["install", "--no-install-recommends", "--no-remove"].map(str::to_owned);
        (!packages.is_empty()).then(|| install.into_iter().chain(packages).collect())
    }
}

/// The versions that apt knows of one package.
pub(crate) struct Versions {
    pub installed: Option<String>,
    /// The version that apt would install or download.
    pub candidate: Option<String>,
}

impl Versions {
    /// Asks apt for a package's versions. Both are absent where there is no apt.
    pub fn of(package: &str) -> Self {
        let answer = apt_cache(&["policy", package]).unwrap_or_default();
        let field = |label| {
            let version = answer.lines().find_map(|line| line.trim().strip_prefix(label))?;
            (version != "(none)").then(|| version.to_owned())
        };
        Self { installed: field("Installed: "), candidate: field("Candidate: ") }
    }
}

fn apt_cache(arguments: &[&str]) -> Option<String> {
    let output = Command::new("apt-cache").args(arguments).env("LC_ALL", "C").output().ok()?;
    String::from_utf8(output.stdout).ok()
}

/// Returns the names of the newest Linux 6.12 image that apt can download, and of what builds its
/// modules.
pub(crate) fn stock_kernel_packages() -> Option<[String; 4]> {
    // 6.12 is an extra series in Debian 12, and the default one in Debian 13.
    let answer = apt_cache(&["depends", "linux-image-6.12-amd64", "linux-image-amd64"])?;
    let mut releases =
        answer.split_whitespace().filter_map(|word| word.strip_prefix("linux-image-"));
    let release = releases.find(|release| release.starts_with("6.12."))?.strip_suffix("-amd64")?;
    Some([
        format!("linux-image-{release}-amd64"),
        format!("linux-headers-{release}-amd64"),
        format!("linux-headers-{release}-common"),
        format!("linux-kbuild-{release}"),
    ])
}

/// Returns `PATH`, and the folders of administrators' tools that an ordinary user's leaves out.
pub(crate) fn search_path() -> OsString {
    let mut path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    path.push(":/usr/sbin:/sbin");
    path
}

/// Returns each file of that name on [`search_path`], in order.
pub(crate) fn programs_named(name: &str) -> impl Iterator<Item = PathBuf> {
    let folders: Vec<_> = env::split_paths(&search_path()).collect();
    let candidates = folders.into_iter().map(move |folder| folder.join(name));
    candidates.filter(|path| path.is_absolute() && path.is_file())
}

/// Returns whether this is a 64-bit ELF program that asks for no dynamic loader.
pub fn is_static(program: &Path) -> bool {
    const PT_INTERP: [u8; 4] = 3u32.to_le_bytes();
    const PROGRAM_HEADER: usize = 56;
    let check = |elf: Vec<u8>| {
        elf.strip_prefix(b"\x7fELF\x02")?;
        // These two fields of the ELF header are `e_phoff` and `e_phnum`.
        let table = usize::from_le_bytes(*elf.get(0x20..)?.first_chunk()?);
        let count = u16::from_le_bytes(*elf.get(0x38..)?.first_chunk()?);
        let mut headers = elf.get(table..)?.chunks(PROGRAM_HEADER).take(count.into());
        Some(headers.all(|header| !header.starts_with(&PT_INTERP)))
    };
    fs::read(program).ok().and_then(check).unwrap_or(false)
}

/// Where a static BusyBox can be had.
pub(crate) enum Busybox {
    Installed(PathBuf),
    /// A package that apt can download, as `NAME=VERSION`.
    Package(String),
}

impl Busybox {
    /// Looks for a static BusyBox.
    pub fn find() -> Option<Self> {
        if let Some(path) = programs_named("busybox").find(|path| is_static(path)) {
            return Some(Self::Installed(path));
        }
        let version = Versions::of(BUSYBOX_PACKAGE).candidate?;
        Some(Self::Package(format!("{BUSYBOX_PACKAGE}={version}")))
    }

    /// Returns the program's path, or the package that holds it.
    pub fn location(self) -> OsString {
        match self {
            Self::Installed(path) => path.into(),
            Self::Package(package) => package.into(),
        }
    }
}

/// Returns the packages to install for QEMU: its own, or only its libraries if apt would otherwise
/// have to remove a package.
pub(crate) fn qemu_packages_to_install() -> Vec<String> {
    let mut simulation = Command::new("apt-get");
    simulation.args(["--simulate", "install", "--no-install-recommends", QEMU_PACKAGES[0]]);
    let plan = simulation.output().map(|output| output.stdout).unwrap_or_default();
    qemu_packages_from_plan(&String::from_utf8_lossy(&plan))
}

/// Reads the output of `apt-get --simulate`, which has a line for each package that would change.
fn qemu_packages_from_plan(plan: &str) -> Vec<String> {
    if !plan.lines().any(|line| line.starts_with("Remv ")) {
        return vec![QEMU_PACKAGES[0].to_owned()];
    }
    let installed = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    installed.filter(|name| !QEMU_PACKAGES.contains(name)).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const INSTALLS: &str = "Inst libfdt1 (1.6.1-4+b1 Debian:12.15/oldstable [amd64])\n\
        Inst seabios (1.16.2-1 Debian:12.15/oldstable [all])\n\
        Inst qemu-system-x86 (1:7.2+dfsg-7 Debian:12.15/oldstable [amd64])\n\
        Conf libfdt1 (1.6.1-4+b1 Debian:12.15/oldstable [amd64])\n";

    #[test]
    fn qemu_is_installed_when_apt_would_remove_nothing() {
        assert_eq!(qemu_packages_from_plan(INSTALLS), ["qemu-system-x86"]);
    }

    #[test]
    fn only_its_libraries_are_installed_when_apt_would_remove_a_package() {
        let plan = format!("Remv qemu-utils [1:10.0.2+ds-2]\n{INSTALLS}");
        assert_eq!(qemu_packages_from_plan(&plan), ["libfdt1"]);
    }
}
