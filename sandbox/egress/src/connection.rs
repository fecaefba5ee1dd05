//! One TCP connection of the guest's, from its SYN to its record.

use std::io::{self, Cursor};
use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bellglass_audit::{Event, Text};
use bellglass_policy::{Host, Passage, Policy, Proxy, Target};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, sleep};

use crate::gate::{Gate, Stop};
use crate::meter::{Counts, Metered};
use crate::permit::Permit;
use crate::sniff::{LONGEST_OPENING, Opening, sniff};
use crate::stack::{Stream, Syn};
use crate::{dial, dns, http, lock, micros, tls};

const CHUNK: usize = 64 << 10;

/// A client that stops in the middle of a word is waiting for an answer, and so is not HTTP.
const UNFINISHED_LINE: Duration = Duration::from_secs(2);

/// TLS's "access denied".
const ALERT: &[u8] = b"\x15\x03\x03\x00\x02\x02\x31";

/// A connection that the policy allows.
pub struct Connection {
    pub gate: Arc<Gate>,
    /// The number of its `net.dial` record.
    pub id: u64,
    pub target: Target,
    pub passage: Passage,
    /// Set where the far end is this proxy, and not yet the target.
    pub plain_proxy: Option<Proxy>,
}

/// Is written when dropped, so that a connection which its sandbox's end cuts short has one too.
struct Record {
    gate: Arc<Gate>,
    id: Option<u64>,
    target: Target,
    address: Option<IpAddr>,
    counts: Arc<Counts>,
    began: Instant,
    stop: Option<Stop>,
}

pub async fn serve(gate: Arc<Gate>, syn: Syn) {
    let to = syn.flow.to;
    let name = lock(&gate.names).name_at((*to.ip()).into());
    let address = name.is_none().then_some((*to.ip()).into());
    let host = name.map_or(Host::Address((*to.ip()).into()), Host::Name);
    let target = Target { host, port: to.port() };
    let counts = Arc::new(Counts::within(gate.bytes_transferred.clone()));
    let mut record =
        Record { gate, id: None, target, address, counts, began: Instant::now(), stop: None };
    let mut policies = record.gate.policies.subscribe();
    let policy = policies.borrow_and_update().clone();
    match record.open(policy, to).await {
        Ok((connection, server, permit)) => {
            record.stop = tokio::select! {
                // Not a byte more moves once it is withdrawn.
                biased;
                stop = permit.withdrawn(policies) => Some(stop),
                carried = connection.carry(syn.accept(), server, &permit) => carried.err(),
            }
        }
        Err(stop) => {
            record.stop = Some(stop);
            // On record before the guest hears of it.
            drop(record);
        }
    }
}

impl Record {
    async fn open(
        &mut self,
        policy: Arc<Policy>,
        to: SocketAddrV4,
    ) -> Result<(Connection, Metered, Permit), Stop> {
        let (gate, target) = (self.gate.clone(), self.target.clone());
        if target.host.name().is_none() && dns::is_ours(*to.ip()) {
            let why = format!(
                "{} came from no lookup of this sandbox's; look the name up again",
                to.ip()
            );
            return Err(Stop::denied(why));
        }
        let passage = policy.check_target(&target)?;
        let addresses = match &target.host {
            Host::Address(address) => vec![*address],
            Host::Name(name) => {
                let fresh = lock(&gate.names).fresh_answer(name);
                match fresh {
                    Some(addresses) => addresses,
                    None => dns::resolve(&policy, name).await?,
                }
            }
        };
        dns::check_all(&policy, &target.host, Some(target.port), &addresses)?;

        let (proxy, port) = (policy.proxy_for(&target), target.port);
        let dial = Event::Dial {
            name: self.name(),
            addresses: addresses.clone(),
            port,
            proxied: proxy.is_some(),
        };
        let id = *self.id.insert(gate.log.write(dial)?);
        // Proxies seldom tunnel to this port.
        let plain_proxy = proxy.filter(|_| port == 80).cloned();
        let server = match (proxy, target.host.name().and_then(|name| policy.pins.get(name))) {
            (Some(proxy), _) => {
                dial::through(&policy.network, proxy, plain_proxy.is_none().then_some(&target))
                    .await?
            }
            (None, Some(pins)) => {
                let pinned =
                    pins.iter().map(|pin| SocketAddr::new(pin.address, pin.port.unwrap_or(port)));
                dial::directly(pinned.collect()).await?
            }
            (None, None) => {
                dial::directly(addresses.iter().map(|it| (*it, port).into()).collect()).await?
            }
        };
        self.address = self.address.or(server.peer_addr().ok().map(|peer| peer.ip()));
        let server = Metered::new(server, self.counts.clone(), gate.rate.clone());
        let permit = Permit { target: target.clone(), addresses, passage, alias: OnceLock::new() };
        Ok((Connection { gate, id, target, passage, plain_proxy }, server, permit))
    }

    fn name(&self) -> Option<Text> {
        self.target.host.name().map(|name| name.as_str().into())
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        if let Some(Stop::Denied(denial)) = &self.stop {
            self.gate.announce(denial);
        }
        let (denied, error) = Stop::fields(self.stop.as_ref());
        // A log that refuses it ends the sandbox.
        let _ = self.gate.log.write(Event::Connection {
            connection: self.id,
            protocol: "tcp".to_owned(),
            name: self.name(),
            address: self.address,
            port: self.target.port,
            sent_bytes: self.counts.sent.load(Ordering::Relaxed),
            received_bytes: self.counts.received.load(Ordering::Relaxed),
            duration_us: micros(self.began.elapsed()),
            denied,
            error,
        });
    }
}

impl Connection {
    /// None of the guest's bytes goes further before we know what they are.
    async fn carry(
        self,
        mut guest: Stream,
        mut server: Metered,
        permit: &Permit,
    ) -> Result<(), Stop> {
        let (opening, start) = self.read_opening(&mut guest, &mut server).await?;
        let (reader, writer) = tokio::io::split(guest);
        let mut guest = tokio::io::join(Cursor::new(start).chain(reader), writer);
        let target = &self.target;
        let refusal = match opening {
            Opening::Http => return http::serve(self, false, guest, Ok(server)).await,
            Opening::Other if !self.passage.web_only => {
                // HTTP and TLS tell by themselves that they were cut short.
                server.needs_shutdown = true;
                return relay(guest, server, self.watch_for_placeholders(false), None).await;
            }
            Opening::Other => return Err(Stop::denied(format!("{target} takes only HTTP or TLS"))),
            Opening::BrokenTls => format!("the TLS hello to {target} cannot be read"),
            Opening::Tls { .. } if self.plain_proxy.is_some() => {
                format!(
                    "{target} is reached through a proxy, which takes only plain HTTP on that port"
                )
            }
            Opening::Tls { server_name } => {
                let claimed = server_name.as_deref().and_then(|name| name.parse().ok());
                match (claimed, &target.host) {
                    (Some(claimed), _) if self.agrees_with(&claimed) => {
                        permit.alias.get_or_init(|| claimed);
                        return self.carry_tls(guest, server).await;
                    }
                    (None, Host::Address(_)) if server_name.is_none() => {
                        return self.carry_tls(guest, server).await;
                    }
                    (Some(claimed), _) => format!(
                        "the connection is to {target}, but its TLS hello asks for {claimed}. \
                         Connect to the name that you mean"
                    ),
                    (None, _) => {
                        format!("the TLS hello must name {} as its server (SNI)", target.host)
                    }
                }
            }
        };
        let _ = guest.write_all(ALERT).await.and(guest.shutdown().await);
        Err(Stop::denied(refusal))
    }

    /// Meanwhile it passes on what the server says, since in some protocols that speaks first.
    async fn read_opening(
        &self,
        guest: &mut Stream,
        server: &mut Metered,
    ) -> io::Result<(Opening, Vec<u8>)> {
        let (mut start, mut greeting) = (Vec::with_capacity(4096), [0; 4096]);
        let (is_web, mut server_is_open) = (self.passage.web_only, true);
        loop {
            if let Some(opening) = sniff(&start) {
                return Ok((opening, start));
            }
            let may_give_up = !is_web && start.first().is_some_and(|first| *first != 0x16);
            let mut room = (&mut *guest).take((LONGEST_OPENING - start.len()) as u64);
            tokio::select! {
                read = room.read_buf(&mut start) => if read? == 0 {
                    // With nothing to check, there is nothing to deny.
                    let opening = if is_web && start.is_empty() { Opening::Http } else { Opening::Other };
                    return Ok((opening, start));
                },
                read = server.read(&mut greeting), if !is_web && server_is_open => match read? {
                    0 => server_is_open = guest.shutdown().await.map(|()| false)?,
                    len => guest.write_all(&greeting[..len]).await?,
                },
                () = sleep(UNFINISHED_LINE), if may_give_up => return Ok((Opening::Other, start)),
            }
        }
    }

    async fn carry_tls(self, guest: impl Duplex, server: Metered) -> Result<(), Stop> {
        let gate = self.gate.clone();
        let Some(inspector) = gate.inspector.get().filter(|_| self.passage.inspect) else {
            return relay(guest, server, |_| Ok(()), None).await;
        };
        let host = &self.target.host;
        let (guest, server) = tokio::join!(
            inspector.accept(host, guest),
            dial::in_time(inspector.connect(host, server))
        );
        let guest = guest.map_err(|error| {
            Stop::Failed(format!("the guest's TLS failed; it may not trust the proxy: {error}"))
        })?;
        let server = server
            .map_err(|error| format!("cannot make a verified TLS connection to {host}: {error}"));
        http::serve(self, true, tls::ending_softly(guest), server.map(tls::ending_softly)).await
    }

    /// Whether the guest may call the far end `claimed`. One that was dialled by its address may go
    /// by any name that would be let through unread.
    pub fn agrees_with(&self, claimed: &Host) -> bool {
        let by_name = Target { host: claimed.clone(), port: self.target.port };
        *claimed == self.target.host
            || (self.target.host.name().is_none()
                && !self.passage.inspect
                && self.gate.policy().check_target(&by_name).is_ok_and(|passage| !passage.inspect))
    }

    /// Is to be given all that the guest sends, in order.
    pub fn watch_for_placeholders(
        &self,
        is_tls: bool,
    ) -> impl FnMut(&[u8]) -> Result<(), Stop> + use<> {
        let (vault, target, mut seam) = (self.gate.vault.clone(), self.target.clone(), Vec::new());
        move |bytes| Ok(vault.watch_stream(&mut seam, bytes, is_tls.then_some(&target), &target)?)
    }
}

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin + 'static> Duplex for S {}

/// Copies both ways until both have ended. `check` sees what goes out.
pub async fn relay(
    guest: impl Duplex,
    server: impl Duplex,
    mut check: impl FnMut(&[u8]) -> Result<(), Stop>,
    mut scrub: Option<http::Scrubber>,
) -> Result<(), Stop> {
    let (mut from_guest, mut to_guest) = tokio::io::split(guest);
    let (mut from_server, mut to_server) = tokio::io::split(server);
    let outward = async {
        let mut buffer = Vec::with_capacity(CHUNK);
        while from_guest.read_buf(&mut buffer).await? > 0 {
            check(&buffer)?;
            // A server that stops reading may still have something to say.
            if to_server.write_all(&buffer).await.and(to_server.flush().await).is_err() {
                break;
            }
            buffer.clear();
        }
        let _ = to_server.shutdown().await;
        Ok::<_, Stop>(())
    };
    let inward = async {
        let mut buffer = Vec::with_capacity(2 * CHUNK);
        while from_server.read_buf(&mut buffer).await? > 0 {
            let scrubbed = scrub.as_mut().map(|scrub| scrub.push(&buffer));
            to_guest.write_all(scrubbed.as_ref().unwrap_or(&buffer)).await?;
            to_guest.flush().await?;
            buffer.clear();
        }

        Ok(to_guest.shutdown().await?)
    };
    tokio::try_join!(outward, inward).map(drop)
}
