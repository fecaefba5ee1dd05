//! Moves frames between the guest's NIC and the stack, and starts a task for each new flow:
//! `resolver` for DNS, and `proxy` for any other TCP connection. All other packets are refused
//! here.

use std::io;
use std::net::{IpAddr, SocketAddrV4};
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
use crate::stack::packet::{self, Flow, Packet};
use crate::stack::tcp::{Arrival, MAX_CONNECTIONS, Tcp};
use crate::stack::wire::Outbox;
use crate::state::EgressState;
use crate::stop::StopReason;
use crate::{proxy, resolver};

const RESOLVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY, 53);

/// The length of the longest frame that the VMM passes on.
const MAX_FRAME_LEN: usize = 65_535 + 18;

/// The most DNS queries over UDP that may be under way at once. Each may hold a socket of the
/// host's.
const MAX_QUERIES: usize = 64;

/// The link also closes when its guest ends. It has failed if the sandbox outlasts it by this long.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

/// Serves the guest at the far end of `nic` until that closes or `stop` is ready, and records a
/// failure of the link.
pub async fn serve(
    state: &Arc<EgressState>,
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
        let dispatcher = Dispatcher { state, tcp: Tcp::new(), queries };
        tokio::try_join!(dispatcher.read(reader, &mut tasks), dispatcher.write(writer))
    };
    let mut stop = pin!(stop);
    let failure = tokio::select! {
        served = served => served.err(),
        () = &mut stop => None,
    };
    tasks.shutdown().await;
    let why = match failure {
        Some(error) if error.kind() == io::ErrorKind::InvalidData => error.to_string(),
        Some(error) if timeout(SHUTDOWN_GRACE, stop).await.is_err() => {
            format!("its link to the VMM closed: {error}")
        }
        _ => return,
    };
    state.announce(&StopReason::Reported(format!("the sandbox's network has stopped: {why}")));
    // A log that refuses this record ends the sandbox.
    let _ = state.log.write(Event::NetworkFailed { error: why.into() });
}

/// The state that the link's reader and its writer share.
struct Dispatcher<'a> {
    state: &'a Arc<EgressState>,
    tcp: Arc<Tcp>,
    /// The permits for DNS queries over UDP.
    queries: Arc<Semaphore>,
}

impl Dispatcher<'_> {
    /// Reads frames from the guest, each after its length, until the link fails.
    async fn read(
        &self,
        mut nic: impl AsyncRead + Unpin,
        tasks: &mut JoinSet<()>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; MAX_FRAME_LEN];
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
            let is_recorded = self.handle_frame(frame, tasks);
            self.tcp.wakeup.notify_one();
            if is_recorded {
                while tasks.try_join_next().is_some() {}
                tokio::task::yield_now().await;
                self.state.log.pace().await;
            }
        }
    }

    /// Runs the stack's timers, and writes its frames to the guest, until the link fails.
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
                    timeout(delay.max(Duration::from_millis(1)), self.tcp.wakeup.notified()).await;
            } else {
                self.tcp.wakeup.notified().await;
            }
        }
    }

    /// Handles one frame from the guest, and returns whether that leads to a record in the log.
    fn handle_frame(&self, frame: &[u8], tasks: &mut JoinSet<()>) -> bool {
        if let Some(mac) = frame.get(6..).and_then(<[u8]>::first_chunk) {
            self.tcp.core().outbox.mac = *mac;
        }
        match packet::classify(frame) {
            Packet::IcmpError => return false,
            Packet::Tcp { flow, is_syn, seq, ip } => {
                match self.tcp.receive(flow, is_syn, seq, ip) {
                    Arrival::Handled => return false,
                    Arrival::NewConnection(syn) if flow.to == RESOLVER => {
                        tasks.spawn(resolver::serve_stream(self.state.clone(), syn.accept()));
                    }
                    Arrival::NewConnection(syn) => {
                        tasks.spawn(proxy::serve(self.state.clone(), syn));
                    }
                    Arrival::OverLimit => {
                        let why = format!(
                            "the sandbox has its limit of {MAX_CONNECTIONS} connections open; close some"
                        );
                        self.refuse("tcp", Some((*flow.to.ip()).into()), flow.to.port(), None, why);
                    }
                }
            }
            Packet::Udp { flow, payload, ip } if flow.to == RESOLVER => {
                self.start_query(flow, payload, ip, tasks)
            }
            Packet::Udp { flow, ip, .. } => {
                let why = format!("UDP does not leave a sandbox. Use TCP, and {GATEWAY} for DNS");
                self.refuse("udp", Some((*flow.to.ip()).into()), flow.to.port(), Some(ip), why);
            }
            Packet::Other { protocol, to, ip } => {
                let why =
                    format!("only TCP over IPv4 leaves a sandbox, and no {protocol} packet does");
                self.refuse(protocol, to, 0, ip, why);
            }
        }
        true
    }

    /// Starts a task that answers a DNS query over UDP, unless too many are under way.
    fn start_query(&self, flow: Flow, payload: &[u8], ip: &[u8], tasks: &mut JoinSet<()>) {
        let Ok(permit) = self.queries.clone().try_acquire_owned() else {
            let why =
                format!("the sandbox has its limit of {MAX_QUERIES} lookups under way; try again");
            return self.refuse("udp", Some(GATEWAY.into()), RESOLVER.port(), Some(ip), why);
        };
        let state = self.state.clone();
        let tcp = self.tcp.clone();
        let query = payload.to_vec();
        tasks.spawn(async move {
            if let Some(answer) = resolver::answer(&state, &query).await {
                tcp.core().outbox.push(&packet::udp_reply(flow, &answer));
                tcp.wakeup.notify_one();
            }
            drop(permit);
        });
    }

    /// Records the denial of a packet. If `ip` has the packet, the guest gets an ICMP error too.
    fn refuse(
        &self,
        protocol: &str,
        to: Option<IpAddr>,
        port: u16,
        ip: Option<&[u8]>,
        why: String,
    ) {
        self.state.refuse(protocol, to, port, Denial(why));
        if let Some(ip) = ip {
            self.tcp.core().outbox.push(&packet::prohibited(ip));
        }
    }
}
