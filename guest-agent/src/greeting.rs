//! Tells the host that the guest is ready, or why it could not be set up.

use std::io::{self, Write};
use std::time::Duration;

use bellglass_protocol::{GREETING_PORT, Greeting, Ready, encode};
use rustix::time::{ClockId, clock_gettime};
use vsock::{VMADDR_CID_HOST, VsockStream};

/// Connects to the host's vsock port for greetings, greets it, and returns the connection.
pub fn dial_and_greet<T>(setup: &io::Result<T>, init_at: Duration) -> io::Result<VsockStream> {
    let mut host = VsockStream::connect_with_cid_port(VMADDR_CID_HOST, GREETING_PORT)?;
    greet(&mut host, setup, init_at)?;
    Ok(host)
}

/// Sends the greeting for the result of `setup`. `init_at` is the uptime at which the agent
/// started.
pub fn greet<T>(host: &mut impl Write, setup: &io::Result<T>, init_at: Duration) -> io::Result<()> {
    let greeting = match setup {
        Ok(_) => Greeting::Ready(Ready { init_at, ready_at: uptime() }),
        Err(error) => Greeting::Failed(error.to_string()),
    };
    host.write_all(&encode(&greeting).map_err(io::Error::other)?)
}

/// Returns the time on the guest's monotonic clock.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}
