//! Keeps the daemon's credentials from a guest's servers, and a guest's cookies from other hosts.

use hyper::header::{COOKIE, HeaderMap, HeaderValue, SET_COOKIE};

use bellglass_node::constant_time_eq;

/// The headers in which the daemon takes a key or a token. A guest's server may use them too, for
/// credentials of its own.
const SHARED_HEADERS: [&str; 3] = ["authorization", "x-access-token", "x-api-key"];

/// The headers that are only for the daemon.
const OWN_HEADERS: [&str; 3] = ["e2b-sandbox-id", "e2b-sandbox-port", "e2b-traffic-access-token"];

/// Every API key is this prefix and at least so many hexadecimal digits.
const KEY_PREFIX: &str = "e2b_";
const KEY_DIGITS: usize = 32;

/// Says whether a request came to the host of the port itself. One that names its sandbox only in
/// headers came to the daemon's host, whose cookies are not the guest's.
pub fn is_to_own_host(headers: &HeaderMap, port: u16) -> bool {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    let Some(id) = text("e2b-sandbox-id") else { return true };
    let first_label = text("host").and_then(|host| host.split('.').next());
    first_label.is_some_and(|label| label.eq_ignore_ascii_case(&format!("{port}-{id}")))
}

/// Removes from a request the sandbox's `tokens`, any API key, and the cookies of the daemon's host.
pub fn screen_request(headers: &mut HeaderMap, tokens: [&str; 2], is_to_own_host: bool) {
    // A key is known by its form. A lookup would tell the guest which keys are valid.
    let is_credential = |word: &str| {
        let digits = word.strip_prefix(KEY_PREFIX).and_then(|rest| rest.get(..KEY_DIGITS));
        digits.is_some_and(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()))
            || tokens.iter().any(|token| word.len() == token.len() && constant_time_eq(word, token))
    };
    let has_credential = |value: &HeaderValue| {
        String::from_utf8_lossy(value.as_bytes()).split([' ', '\t', ',']).any(is_credential)
    };
    for name in SHARED_HEADERS {
        if headers.get_all(name).iter().any(has_credential) {
            headers.remove(name);
        }
    }
    for name in OWN_HEADERS {
        headers.remove(name);
    }
    if !is_to_own_host {
        headers.remove(COOKIE);
    }
}

/// Leaves an answer only the cookies that stay with the port's own host.
pub fn screen_answer(headers: &mut HeaderMap, is_to_own_host: bool) {
    let cookies = Vec::from_iter(headers.get_all(SET_COOKIE).iter().filter_map(without_domain));
    // `Clear-Site-Data` would delete the cookies of the whole domain.
    for name in ["set-cookie", "set-cookie2", "clear-site-data"] {
        headers.remove(name);
    }
    if is_to_own_host {
        headers.extend(cookies.into_iter().map(|cookie| (SET_COOKIE, cookie)));
    }
}

/// Removes a cookie's `Domain` attributes, so that it is only for the host that sets it.
///
/// Some clients also start an attribute at a space or a comma. A cookie in which they would still
/// find a domain is dropped.
fn without_domain(cookie: &HeaderValue) -> Option<HeaderValue> {
    let mut parts = cookie.as_bytes().split(|byte| *byte == b';');
    let mut kept = parts.next()?.to_vec();
    for attribute in parts.filter(|attribute| !is_domain(attribute)) {
        kept.push(b';');
        kept.extend_from_slice(attribute);
    }
    let hides_domain = kept.iter().enumerate().any(|(index, byte)| {
        let ends_word = !byte.is_ascii_alphanumeric() && !b"-_.=&?:|".contains(byte);
        ends_word && starts_with_domain(&kept[index + 1..])
    });
    HeaderValue::from_bytes(&kept).ok().filter(|_| !hides_domain)
}

fn is_domain(attribute: &[u8]) -> bool {
    starts_with_domain(attribute.trim_ascii_start())
}

/// Says whether `text` starts with `domain=`, in any case and with any space before the sign.
fn starts_with_domain(text: &[u8]) -> bool {
    text.split_at_checked("domain".len()).is_some_and(|(name, rest)| {
        name.eq_ignore_ascii_case(b"domain") && rest.trim_ascii_start().starts_with(b"=")
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn screened(cookie: &str) -> Option<String> {
        without_domain(&cookie.parse().unwrap()).map(|it| it.to_str().unwrap().to_owned())
    }

    #[test]
    fn a_cookie_keeps_all_but_its_domain() {
        let cookie = "a=b; Expires=Wed, 21 Oct 2099 07:28:00 GMT; Domain=example.com; Secure";
        assert_eq!(screened(cookie).unwrap(), cookie.replace("; Domain=example.com", ""));
        for harmless in ["domain=example.com", "my_domain=a; Path=/", "a=domain=b&domain=c"] {
            assert_eq!(screened(harmless).unwrap(), harmless);
        }
    }

    proptest! {
        #![proptest_config(bellglass_core::testing::seeded())]

        #[test]
        fn no_spelling_of_a_domain_passes(
            cookie in "a=b(; Secure)?([;, \t$]{1,3}[dD]o[mM]ai[nN][ \t]{0,2}= ?\"?\\.?parent){1,3}(; Path=/)?",
        ) {
            prop_assert!(screened(&cookie).is_none_or(|kept| !kept.contains("parent")));
        }
    }
}
