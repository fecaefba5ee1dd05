//! Answers the guest's DNS queries, and checks the addresses that a name resolves to.
//!
//! Only a name that the policy allows ever goes upstream, and only ever in a query of our own. The
//! guest is told a synthetic address from `dns::names`, and never the real one.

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
use crate::state::EgressState;
use crate::stop::StopReason;
use crate::util::lock;

/// The time limit for resolving a name that goes through the upstream proxy. It is well within the
/// five seconds that the guest's C library waits.
const WAIT_BEHIND_PROXY: Duration = Duration::from_secs(3);

/// Returns the addresses at which `target` would be dialled, or why they are denied. This makes a
/// lookup, but no connection.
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
    Ok(check_addresses(policy, &target.host, Some(target.port), &addresses).map(|()| addresses))
}

/// Resolves a name for a sandbox. The name is in the audit log before it goes upstream.
pub async fn resolve_and_record(
    state: &EgressState,
    policy: &Policy,
    name: &Name,
) -> Result<Vec<IpAddr>, StopReason> {
    if !policy.pins.contains_key(name) {
        state.lookup_rate.wait().await;
        state.log.write(Event::Resolving { name: name.as_str().into() })?;
        state.log.wait_for_disk().await?;
    }
    Ok(resolve(policy, name).await??)
}

/// Returns the addresses that the policy pins `name` to, or else asks the host's resolvers.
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

/// Returns the denial for a proxied name that the host cannot resolve. Whoever runs a name's
/// servers can make its lookup fail, so a failure must not skip the checks.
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

/// Checks each address of `host` against the policy. One denied address denies them all. A pinned
/// name is not checked, since the operator chose its addresses.
pub fn check_addresses(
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

/// Returns the reply to one DNS message from the guest. Returns `None` if the message is no query,
/// or if the lookup cannot be recorded.
pub async fn answer(state: &EgressState, message: &[u8]) -> Option<Vec<u8>> {
    let Some(query) = Query::parse(message) else {
        let denial = Denial("the resolver takes only plain queries for one name".into());
        state.refuse("dns", None, 53, denial);
        return None;
    };
    let mut record =
        LookupRecord { state, query: &query, addresses: Vec::new(), is_written: false };
    let outcome = look_up(state, &query, &mut record.addresses).await;
    record.write(outcome.as_ref().err()).ok()?;
    Some(match outcome {
        Ok((code, address)) => query.reply(code, address),
        Err(StopReason::Failed(_) | StopReason::Reported(_)) => query.reply(Code::ServFail, None),
        Err(denial @ StopReason::Denied(_)) => {
            // Reverse lookups are not announced: programs make them in passing, and do without.
            if query.kind != PTR {
                state.announce(&denial);
            }
            // On "refused", some C libraries would ask again for five seconds.
            query.reply(Code::NxDomain, None)
        }
    })
}

/// The audit record of one lookup. If the sandbox's end cuts the lookup short, dropping this writes
/// a record that says so.
struct LookupRecord<'a> {
    state: &'a EgressState,
    query: &'a Query<'a>,
    addresses: Vec<IpAddr>,
    is_written: bool,
}

impl LookupRecord<'_> {
    fn write(&mut self, stop: Option<&StopReason>) -> Result<u64, Refused> {
        self.is_written = true;
        let name = self.query.name.clone().into();
        let record_type = self.query.kind_name();
        let addresses = self.addresses.clone();
        let (denied, error) = StopReason::fields(stop);
        self.state.log.write(Event::Lookup { name, record_type, addresses, denied, error })
    }
}

impl Drop for LookupRecord<'_> {
    fn drop(&mut self) {
        if !self.is_written {
            let stop = StopReason::Failed("the sandbox stopped before the answer came".into());
            let _ = self.write(Some(&stop));
        }
    }
}

/// Decides on a query, and returns the response code and the address for the guest. The real
/// addresses go in `addresses`, for the record.
async fn look_up(
    state: &EgressState,
    query: &Query<'_>,
    addresses: &mut Vec<IpAddr>,
) -> Result<(Code, Option<Ipv4Addr>), StopReason> {
    state.vault.check_for_leaks(&query.name, None, "a DNS lookup")?;
    if query.kind == PTR {
        return Err(StopReason::denied("reverse lookups are not answered"));
    }
    let name = query
        .host_name()
        .ok_or_else(|| StopReason::denied("the lookup is not for a host's name"))?;
    let policy = state.policy();
    policy.check_lookup(&name)?;
    if query.kind != A {
        return Ok((Code::NoError, None));
    }
    *addresses = resolve_and_record(state, &policy, &name).await?;
    check_addresses(&policy, &Host::Name(name.clone()), None, addresses)?;
    if addresses.is_empty() && !may_be_proxied(&policy, &name) {
        return Ok((Code::NxDomain, None));
    }
    Ok((Code::NoError, Some(lock(&state.names).bind(&name, addresses.clone()))))
}

/// Answers queries over one TCP connection, until the guest closes it or a query gets no answer.
pub async fn serve_stream(state: Arc<EgressState>, mut stream: Stream) {
    while let Ok(query) = upstream::read_message(&mut stream).await
        && let Some(reply) = answer(&state, &query).await
        && upstream::write_message(&mut stream, &reply).await.is_ok()
    {
        tokio::task::yield_now().await;
        state.log.pace().await;
    }
    let _ = stream.shutdown().await;
}
