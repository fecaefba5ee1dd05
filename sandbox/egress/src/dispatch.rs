//! Moves frames between the guest's NIC and the tasks that serve its flows.

use std::io;
use std::net::SocketAddrV4;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bellglass_audit::Event;
use bellglass_policy::Denial;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::link::GATEWAY;
use crate::stack::packet::{self, Packet};
use crate::stack::tcp::{Arrival, MAX_CONNECTIONS, Tcp};
use crate::stack::wire::Outbox;
use crate::state::Gate;
use crate::stop::Stop;
use crate::{proxy, resolver};

const RESOLVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY, 53);

/// The most that the VMM passes on.
const LONGEST_FRAME: usize = 65_535 + 18;

/// Over UDP at once. Each may hold a socket of the host's.
const MAX_QUERIES: usize = 64;

/// The link also closes when its guest ends. It has failed if the sandbox outlasts it by this long.
const ENDING_TIME: Duration = Duration::from_secs(5);

pub async fn serve(
    gate: &Arc<Gate>,
    nic: impl AsyncRead + AsyncWrite,
    stop: impl Future<Output = ()>,
) {
    let (reader, writer) = tokio::io::split(nic);
    let mut reader = BufReader::with_capacity(16 << 10, reader);
    let mut tasks = JoinSet::new();
    let served = async {
        // Most sandboxes never send a frame, and need pay for no stack.
        reader.fill_buf().await?;
        let queries = Arc::new(Semaphore::new(MAX_QUERIES));
        let stack = Stack { gate, tcp: Tcp::new(), queries };
        tokio::try_join!(stack.read(reader, &mut tasks), stack.write(writer))
    };
    let mut stop = pin!(stop);
    let failure = tokio::select! {
        served = served => served.err(),
        () = &mut stop => None,
    };
    tasks.shutdown().await;
    let why = match failure {
        Some(error) if error.kind() == io::ErrorKind::InvalidData => error.to_string(),
        Some(error) if timeout(ENDING_TIME, stop).await.is_err() => {
            format!("its link to the VMM closed: {error}")
        }
        _ => return,
    };
    gate.announce(&Stop::Reported(format!("the sandbox's network has stopped: {why}")));
    // A log that refuses it ends the sandbox.
    let _ = gate.log.write(Event::NetworkFailed { error: why.into() });
}

struct Stack<'a> {
    gate: &'a Arc<Gate>,
    tcp: Arc<Tcp>,
    queries: Arc<Semaphore>,
}

impl Stack<'_> {
    async fn read(
        &self,
        mut nic: impl AsyncRead + Unpin,
        tasks: &mut JoinSet<()>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; LONGEST_FRAME];
        loop {
            let len = nic.read_u32().await? as usize;
            let frame = buffer.get_mut(..len).ok_or_else(|| {
                io::Error::new(
                    io::ErrorKind::InvalidData,
                    format!("the VMM sent a frame of {len} bytes"),
                )
            })?;
            nic.read_exact(frame).await?;
            // A guest that does not read its answers is not listened to.
            if self.tcp.core().outbox.is_overfull() {
                continue;
            }
            let is_recorded = self.take(frame, tasks);
            self.tcp.news.notify_one();
            if is_recorded {
                while tasks.try_join_next().is_some() {}
                tokio::task::yield_now().await;
                self.gate.log.pace().await;
            }
        }
    }

    async fn write(&self, mut nic: impl AsyncWrite + Unpin) -> io::Result<()> {
        let mut sending = Outbox::default();
        loop {
            let delay = {
                let mut core = self.tcp.core();
                let delay = core.advance();
                core.outbox.hand_to(&mut sending);
                delay
            };
            if !sending.frames().is_empty() {
                nic.write_all(sending.frames()).await?;
            } else if let Some(delay) = delay {
                let _ =
                    timeout(delay.max(Duration::from_millis(1)), self.tcp.news.notified()).await;
            } else {
                self.tcp.news.notified().await;
            }
        }
    }

    /// Returns whether the frame leads to a record in the log.
    fn take(&self, frame: &[u8], tasks: &mut JoinSet<()>) -> bool {
        if let Some(mac) = frame.get(6..).and_then(<[u8]>::first_chunk) {
            self.tcp.core().outbox.mac = *mac;
        }
        let (gate, tcp) = (self.gate.clone(), self.tcp.clone());
        let (protocol, to, port, ip, why) = match packet::sort(frame) {
            Packet::Complaint => return false,
            Packet::Tcp { flow, is_syn, seq, ip } => match tcp.receive(flow, is_syn, seq, ip) {
                Arrival::Taken => return false,
                Arrival::Asks(syn) => {
                    match flow.to {
                        RESOLVER => tasks.spawn(resolver::serve_stream(gate, syn.accept())),
                        _ => tasks.spawn(proxy::serve(gate, syn)),
                    };
                    return true;
                }
                Arrival::OverLimit => {
                    let why = format!(
                        "the sandbox has its limit of {MAX_CONNECTIONS} connections open; close some"
                    );
                    ("tcp", Some((*flow.to.ip()).into()), flow.to.port(), None, why)
                }
            },
            Packet::Udp { flow, payload, ip } if flow.to == RESOLVER => {
                if let Ok(place) = self.queries.clone().try_acquire_owned() {
                    let query = payload.to_vec();
                    tasks.spawn(async move {
                        if let Some(answer) = resolver::answer(&gate, &query).await {
                            tcp.core().outbox.push(&packet::udp_reply(flow, &answer));
                            tcp.news.notify_one();
                        }
                        drop(place);
                    });
                    return true;
                }
                let why = format!(
                    "the sandbox has its limit of {MAX_QUERIES} lookups under way; try again"
                );
                ("udp", Some(GATEWAY.into()), RESOLVER.port(), Some(ip), why)
            }
            Packet::Udp { flow, ip, .. } => {
                let why = format!("UDP does not leave a sandbox. Use TCP, and {GATEWAY} for DNS");
                ("udp", Some((*flow.to.ip()).into()), flow.to.port(), Some(ip), why)
            }
            Packet::Other { protocol, to, ip } => {
                let why =
                    format!("only TCP over IPv4 leaves a sandbox, and no {protocol} packet does");
                (protocol, to, 0, ip, why)
            }
        };
        gate.refuse(protocol, to, port, Denial(why));
        if let Some(ip) = ip {
            tcp.core().outbox.push(&packet::prohibited(ip));
        }
        true
    }
}
