//! Makes the headers that a tenant's transform sets on a request.

use bellglass_audit::Event;
use bellglass_policy::{Denial, Header, Transform};
use bellglass_secrets::Lent;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use zeroize::Zeroizing;

use crate::connection::Connection;

/// Takes the transform's headers out of the guest's, and returns what goes in their place.
pub async fn replace(
    connection: &Connection,
    transform: &Transform,
    headers: &mut HeaderMap,
    uses: &mut Vec<Event>,
) -> Result<HeaderMap, Denial> {
    let mut due = Vec::new();
    for (name, header) in &transform.headers {
        let sent = || headers.get_all(name).iter().map(HeaderValue::as_bytes);
        if header.required_value.as_ref().is_none_or(|cue| sent().eq([cue.as_bytes()])) {
            due.push((name, header));
        }
        headers.remove(name);
    }
    let mut lent = Lent::new();
    // Only where replies are scrubbed, as they are not on a connection that is older than the rule.
    if connection.passage.has_secrets {
        lent = connection.gate.vault.review_loans().await;
    }
    due.into_iter().map(|(name, header)| fill(connection, name, header, &lent, uses)).collect()
}

fn fill(
    connection: &Connection,
    name: &str,
    header: &Header,
    lent: &Lent,
    uses: &mut Vec<Event>,
) -> Result<(HeaderName, HeaderValue), Denial> {
    let (host, mut text) = (&connection.target.host, Zeroizing::new(Vec::new()));
    for (before, reference) in &header.value.secrets {
        let changed = || Denial(format!("the rules for {host} have just changed; try again"));
        let loan = lent.get(reference).ok_or_else(changed)?.clone()?;
        text.extend(before.as_bytes().iter().chain(loan.value.expose()));
        uses.push(Event::SecretUsed {
            secret: loan.secret,
            grant: loan.grant,
            connection: connection.id,
            host: host.to_string().into(),
            header: name.to_owned(),
        });
    }
    text.extend(header.value.end.as_bytes());
    let made = HeaderName::try_from(name).ok().zip(HeaderValue::from_bytes(&text).ok());
    let (name, mut value) =
        made.ok_or_else(|| Denial(format!("the rule's value is not fit for the {name} header")))?;
    value.set_sensitive(true);
    Ok((name, value))
}
