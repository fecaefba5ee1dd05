//! PID 1 of a bellglass guest: it sets the guest up, then runs commands for the host.
//!
//! There is one thread and one `poll` loop, in [`server`]. What may block forks: [`files`] and [`ports`].

mod cgroup;
mod claim;
mod command;
mod connection;
mod files;
mod input;
#[cfg(feature = "fuzzing")]
pub mod internals;
mod isolation;
mod journal;
mod network;
mod ports;
mod refresh;
mod secrets;
mod server;
mod session;
mod setup;
mod shortage;
mod spawn;
mod stdio;
mod sys;
mod usage;
mod user;
mod witness;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::ExitCode;
use std::time::Duration;

use bellglass_protocol::{AGENT_PORT, GREETING_PORT, Greeting, Ready, encode};
use rustix::system::{RebootCommand, reboot};
use rustix::time::{ClockId, clock_gettime};
use vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockListener, VsockStream};

use crate::cgroup::Cgroups;
use crate::server::Server;

const USAGE: &str = "\
bellglass-agent is PID 1 of a bellglass guest. You may be looking for `bellglass run`.

  bellglass-agent                    as PID 1: set up a microVM and serve the host over vsock
  bellglass-agent --serve-port PATH  as PID 1: serve one request on a serial port, and power off
                                     when the host closes it
  bellglass-agent --serve-stdin      serve one request on the socket that is standard input";

/// How long a guest that is about to end waits for the host to show that it heard why.
const LAST_WORDS: Duration = Duration::from_secs(1);

pub fn main() -> ExitCode {
    let init_at = uptime();
    let is_init = rustix::process::getpid().is_init();
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    match args.as_slice() {
        [flag] if flag == "--serve-stdin" => report(serve_stdin()),
        [flag, path] if flag == "--serve-port" && is_init => {
            let port = File::options().read(true).write(true).open(path).context(path.display());
            report(port.and_then(|port| serve_port(port, init_at)));
            rustix::fs::sync();
            report(reboot(RebootCommand::PowerOff).context("cannot power off"))
        }
        // Any other arguments are words of the kernel's command line that it did not know.
        _ if is_init => {
            report(serve_microvm(init_at));
            // A reset ends a microVM too and, unlike a poweroff, does so without ACPI.
            report(reboot(RebootCommand::Restart).context("cannot end the guest"))
        }
        _ => {
            eprintln!("{USAGE}");
            ExitCode::from(2)
        }
    }
}

fn serve_microvm(init_at: Duration) -> io::Result<()> {
    let prepared = setup::prepare_guest().and_then(|()| {
        let listener = VsockListener::bind_with_cid_port(VMADDR_CID_ANY, AGENT_PORT)
            .context("cannot listen on vsock")?;
        Ok((Server::new(Some(Cgroups::open()?))?, listener))
    });
    let host = dial_and_greet(&prepared, init_at).context("cannot greet the host");
    match prepared {
        Ok((server, listener)) => {
            // A host that does not listen for the greeting can still dial.
            report(host.map(drop));
            server.serve_all(listener, init_at)
        }
        Err(error) => {
            let _ = host.and_then(|mut host| {
                host.set_read_timeout(Some(LAST_WORDS))?;
                host.read(&mut [0])
            });
            Err(error)
        }
    }
}

fn serve_port(mut port: File, init_at: Duration) -> io::Result<()> {
    let server = Cgroups::open().and_then(|cgroups| Server::new(Some(cgroups)));
    greet(&mut port, &server, init_at).context("cannot greet the host")?;
    server?.serve_one(port.into())
}

/// The agent as an ordinary process, which leaves its machine's cgroups alone.
fn serve_stdin() -> io::Result<()> {
    let socket: OwnedFd = io::stdin().as_fd().try_clone_to_owned()?;
    Server::new(None)?.serve_one(socket)
}

fn dial_and_greet<T>(setup: &io::Result<T>, init_at: Duration) -> io::Result<VsockStream> {
    let mut host = VsockStream::connect_with_cid_port(VMADDR_CID_HOST, GREETING_PORT)?;
    greet(&mut host, setup, init_at).map(|()| host)
}

fn greet<T>(host: &mut impl Write, setup: &io::Result<T>, init_at: Duration) -> io::Result<()> {
    let greeting = match setup {
        Ok(_) => Greeting::Ready(Ready { init_at, ready_at: uptime() }),
        Err(error) => Greeting::Failed(error.to_string()),
    };
    host.write_all(&encode(&greeting).map_err(io::Error::other)?)
}

fn uptime() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

fn report(result: io::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    // `eprintln!` would panic if a workload had hung up the console.
    let _ = writeln!(io::stderr(), "bellglass-agent: {error}");
    ExitCode::FAILURE
}

/// Adds to an error what it was that failed.
trait Context<T> {
    fn context(self, what: impl Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, what: impl Display) -> io::Result<T> {
        self.map_err(|error| io::Error::other(format!("{what}: {}", error.into())))
    }
}
