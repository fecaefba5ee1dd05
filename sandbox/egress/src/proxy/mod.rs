//! One TCP connection of the guest's, from its SYN to its record.

mod opening;
mod permit;
mod protocol;

use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use bellglass_audit::{Event, Text};
use bellglass_policy::{Host, Policy, Target};
use tokio::time::Instant;

use self::permit::Permit;
use crate::connection::Connection;
use crate::dns::names;
use crate::meter::{Counts, Metered};
use crate::stack::tcp::Syn;
use crate::state::Gate;
use crate::stop::Stop;
use crate::util::lock;
use crate::{dial, resolver};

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
            let guest = syn.accept();
            let expired = guest.expired();
            record.stop = tokio::select! {
                // Not a byte more moves once it is withdrawn.
                biased;
                stop = permit.withdrawn(policies) => Some(stop),
                Ok(expiry) = expired => Some(Stop::Failed(expiry.to_string())),
                carried = connection.carry(guest, server, &permit) => carried.err(),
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
        if target.host.name().is_none() && names::is_ours(*to.ip()) {
            let why = format!(
                "{} came from no lookup of this sandbox's; look the name up again",
                to.ip()
            );
            return Err(Stop::denied(why));
        }
        let passage = policy.check_target(&target)?;
        gate.connection_rate.wait().await;
        let addresses = match &target.host {
            Host::Address(address) => vec![*address],
            Host::Name(name) => {
                let fresh = lock(&gate.names).fresh_answer(name);
                match fresh {
                    Some(addresses) => addresses,
                    None => resolver::resolve_on_record(&gate, &policy, name).await?,
                }
            }
        };
        resolver::check_all(&policy, &target.host, Some(target.port), &addresses)?;

        let (proxy, port) = (policy.proxy_for(&target), target.port);
        let dial = Event::Dial {
            name: self.name(),
            addresses: addresses.clone(),
            port,
            proxied: proxy.is_some(),
        };
        let id = *self.id.insert(gate.log.write(dial)?);
        gate.log.wait_for_disk().await?;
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
        if let Some(stop @ (Stop::Denied(_) | Stop::Reported(_))) = &self.stop {
            self.gate.announce(stop);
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
            duration_us: self.began.elapsed().as_micros().try_into().unwrap_or(u64::MAX),
            denied,
            error,
        });
    }
}
