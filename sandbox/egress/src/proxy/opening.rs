//! Waits for the guest's first bytes, in the clear or within TLS, until they show their protocol.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;

use crate::relay::Duplex;
use crate::sniff::{HANDSHAKE, LONGEST_OPENING, Opening, is_http2_settings, sniff};

/// A client that stops in the middle of a word is waiting for an answer, and so is not HTTP.
const UNFINISHED_LINE: Duration = Duration::from_secs(2);

/// How a connection began.
#[derive(Default)]
pub struct Start {
    /// `None` if the guest closed its side without sending anything.
    pub opening: Option<Opening>,
    /// What has been read from either side, and not yet passed on.
    pub from_guest: Vec<u8>,
    pub from_server: Vec<u8>,
    pub server_has_spoken: bool,
    pub server_has_closed: bool,
}

/// Meanwhile it passes on what the server says, since in some protocols that speaks first. With
/// `is_web`, and from an HTTP/2 server, that is kept for the proxy's own client instead.
pub async fn read(
    guest: &mut dyn Duplex,
    server: &mut dyn Duplex,
    is_web: bool,
) -> io::Result<Start> {
    let mut start = Start { from_guest: Vec::with_capacity(4096), ..Start::default() };
    let mut greeting = [0; 4096];
    while start.opening.is_none() {
        let may_give_up = !is_web && start.from_guest.first().is_some_and(|it| *it != HANDSHAKE);
        let listens = start.from_server.is_empty() && !start.server_has_closed;
        let mut room = (&mut *guest).take((LONGEST_OPENING - start.from_guest.len()) as u64);
        tokio::select! {
            biased;
            read = room.read_buf(&mut start.from_guest) => match read {
                Ok(0) | Err(_) if start.from_guest.is_empty() => break,
                Ok(0) => start.opening = Some(Opening::Other),
                read => start.opening = read.map(|_| sniff(&start.from_guest))?,
            },
            read = server.read(&mut greeting), if listens => {
                let greeting = &greeting[..read?];
                if greeting.is_empty() {
                    start.server_has_closed = true;
                    guest.shutdown().await?;
                } else if is_web || (!start.server_has_spoken && is_http2_settings(greeting)) {
                    start.from_server = greeting.to_vec();
                } else {
                    guest.write_all(greeting).await?;
                    guest.flush().await?;
                }
                start.server_has_spoken = true;
            },
            () = sleep(UNFINISHED_LINE), if may_give_up => start.opening = Some(Opening::Other),
        }
    }
    Ok(start)
}
