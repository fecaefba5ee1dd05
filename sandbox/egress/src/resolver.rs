//! The guest's resolver. Only a name that the policy allows ever goes upstream, and only ever in a
//! question of our own.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use bellglass_audit::{Event, Refused};
use bellglass_policy::{Denial, Host, Name, Policy, Target};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use crate::dial::is_own;
use crate::dns::message::{A, Code, PTR, Query};
use crate::dns::upstream;
use crate::stack::tcp::Stream;
use crate::state::Gate;
use crate::stop::Stop;
use crate::util::lock;

/// Well within the five seconds that the guest's C library waits.
const WAIT_BEHIND_PROXY: Duration = Duration::from_secs(3);

/// Where `target` would be dialled, or why not. It makes a lookup, but no connection.
///
/// There are no addresses if the name has none, or only the upstream proxy knows them.
pub async fn addresses_of(
    policy: &Policy,
    target: &Target,
) -> io::Result<Result<Vec<IpAddr>, Denial>> {
    let addresses = match &target.host {
        Host::Name(name) => match resolve(policy, name).await? {
            Ok(addresses) => addresses,
            denied => return Ok(denied),
        },
        Host::Address(address) => vec![*address],
    };
    Ok(check_all(policy, &target.host, Some(target.port), &addresses).map(|()| addresses))
}

/// Resolves a name for a sandbox. It is on record before it goes upstream.
pub async fn resolve_on_record(
    gate: &Gate,
    policy: &Policy,
    name: &Name,
) -> Result<Vec<IpAddr>, Stop> {
    if !policy.pins.contains_key(name) {
        gate.lookup_rate.wait().await;
        gate.log.write(Event::Resolving { name: name.as_str().into() })?;
        gate.log.wait_for_disk().await?;
    }
    Ok(resolve(policy, name).await??)
}

async fn resolve(policy: &Policy, name: &Name) -> io::Result<Result<Vec<IpAddr>, Denial>> {
    if let Some(pins) = policy.pins.get(name) {
        return Ok(Ok(pins.iter().map(|pin| pin.address).collect()));
    }
    let resolved = upstream::resolve(&policy.network, name);
    if !may_be_proxied(policy, name) {
        return resolved.await.map(Ok);
    }
    Ok(match timeout(WAIT_BEHIND_PROXY, resolved).await {
        Ok(Ok(addresses)) => Ok(addresses),
        _ if policy.network.proxy_resolves => Ok(Vec::new()),
        _ => Err(unresolved(name)),
    })
}

/// Whoever runs a name's servers can make its lookup fail, so a failure must not skip the checks.
fn unresolved(name: &Name) -> Denial {
    Denial(format!(
        "the host cannot resolve {name}, and so cannot check its addresses before it asks the proxy \
         for it. If only the proxy can resolve such names, the operator can add \
         `proxy_resolves = true` under [network]"
    ))
}

fn may_be_proxied(policy: &Policy, name: &Name) -> bool {
    policy.proxy_for(&Target { host: Host::Name(name.clone()), port: 443 }).is_some()
}

/// One bad address spoils the answer. A pin is the operator's own word, and is not questioned.
pub fn check_all(
    policy: &Policy,
    host: &Host,
    port: Option<u16>,
    addresses: &[IpAddr],
) -> Result<(), Denial> {
    if host.name().is_some_and(|name| policy.pins.contains_key(name)) {
        return Ok(());
    }
    let target = Target { host: host.clone(), port: port.unwrap_or(443) };
    if let Some(name) = host.name()
        && addresses.is_empty()
        && policy.proxy_for(&target).is_some()
        && !policy.may_leave_to_proxy(name)
    {
        return Err(unresolved(name));
    }
    addresses.iter().try_for_each(|address| policy.check_address(host, port, *address, is_own))
}

/// `None` for what is no query, or cannot be put on record.
pub async fn answer(gate: &Gate, message: &[u8]) -> Option<Vec<u8>> {
    let Some(query) = Query::parse(message) else {
        gate.refuse(
            "dns",
            None,
            53,
            Denial("the resolver takes only plain queries for one name".into()),
        );
        return None;
    };
    let mut record = Record { gate, query: &query, addresses: Vec::new(), is_written: false };
    let outcome = look_up(gate, &query, &mut record.addresses).await;
    record.write(outcome.as_ref().err()).ok()?;
    Some(match outcome {
        Ok((code, address)) => query.reply(code, address),
        Err(Stop::Failed(_) | Stop::Reported(_)) => query.reply(Code::Failure, None),
        Err(denial @ Stop::Denied(_)) => {
            // Programs make these in passing, and do well without.
            if query.kind != PTR {
                gate.announce(&denial);
            }
            // On "refused", some C libraries would ask again for five seconds.
            query.reply(Code::NoSuchName, None)
        }
    })
}

/// A lookup that its sandbox's end cuts short has one too, which says so.
struct Record<'a> {
    gate: &'a Gate,
    query: &'a Query<'a>,
    addresses: Vec<IpAddr>,
    is_written: bool,
}

impl Record<'_> {
    fn write(&mut self, stop: Option<&Stop>) -> Result<u64, Refused> {
        self.is_written = true;
        let (name, record_type) = (self.query.name.clone().into(), self.query.kind_name());
        let (addresses, (denied, error)) = (self.addresses.clone(), Stop::fields(stop));
        self.gate.log.write(Event::Lookup { name, record_type, addresses, denied, error })
    }
}

impl Drop for Record<'_> {
    fn drop(&mut self) {
        if !self.is_written {
            let _ = self
                .write(Some(&Stop::Failed("the sandbox stopped before the answer came".into())));
        }
    }
}

async fn look_up(
    gate: &Gate,
    query: &Query<'_>,
    addresses: &mut Vec<IpAddr>,
) -> Result<(Code, Option<Ipv4Addr>), Stop> {
    gate.vault.watch(&query.name, None, "a DNS lookup")?;
    if query.kind == PTR {
        return Err(Stop::denied("reverse lookups are not answered"));
    }
    let name =
        query.host_name().ok_or_else(|| Stop::denied("the lookup is not for a host's name"))?;
    let policy = gate.policy();
    policy.check_lookup(&name)?;
    if query.kind != A {
        return Ok((Code::Fine, None));
    }
    *addresses = resolve_on_record(gate, &policy, &name).await?;
    check_all(&policy, &Host::Name(name.clone()), None, addresses)?;
    if addresses.is_empty() && !may_be_proxied(&policy, &name) {
        return Ok((Code::NoSuchName, None));
    }
    Ok((Code::Fine, Some(lock(&gate.names).bind(&name, addresses.clone()))))
}

pub async fn serve_stream(gate: Arc<Gate>, mut stream: Stream) {
    while let Ok(query) = upstream::read_message(&mut stream).await
        && let Some(reply) = answer(&gate, &query).await
        && upstream::write_message(&mut stream, &reply).await.is_ok()
    {
        tokio::task::yield_now().await;
        gate.log.pace().await;
    }
    let _ = stream.shutdown().await;
}
