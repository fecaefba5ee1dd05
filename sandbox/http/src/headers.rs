//! Checks the two headers from which the daemon builds URLs: `Host` and `X-Forwarded-Proto`.

use std::net::Ipv6Addr;

use hyper::header::{HOST, HeaderMap, HeaderValue};

use crate::error::{ApiError, ApiResult};

const SCHEME: &str = "x-forwarded-proto";

/// The longest name in DNS.
const LONGEST_NAME: usize = 253;

/// Refuses any `Host` but one name or address, with or without a port. HTTP/1.0 needs none.
pub fn check_host(headers: &HeaderMap) -> ApiResult<()> {
    match Vec::from_iter(headers.get_all(HOST))[..] {
        [] => Ok(()),
        [host] if host.to_str().is_ok_and(is_host) => Ok(()),
        _ => Err(ApiError::invalid("give one Host header, with a name or an address and its port")),
    }
}

fn is_host(text: &str) -> bool {
    let name = match text.rsplit_once(':') {
        Some((name, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => {
            if port.parse::<u16>().is_err() {
                return false;
            }
            name
        }
        _ => text,
    };
    if let Some(address) = name.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        return address.parse::<Ipv6Addr>().is_ok();
    }
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    (1..=LONGEST_NAME).contains(&name.len()) && name.bytes().all(is_plain)
}

/// Sets `X-Forwarded-Proto` to the scheme that the client used, which only a trusted proxy may state.
pub fn set_scheme(headers: &mut HeaderMap, is_tls: bool, trusts_proxy: bool) {
    let stated = headers.get(SCHEME).filter(|_| trusts_proxy).and_then(|it| it.to_str().ok());
    // Each proxy of a chain adds its own to the list, so the first is the client's.
    let is_https = match stated.and_then(|list| list.split(',').next()) {
        Some(first) => first.trim().eq_ignore_ascii_case("https"),
        None => is_tls,
    };
    headers.insert(SCHEME, HeaderValue::from_static(if is_https { "https" } else { "http" }));
}

#[cfg(test)]
mod tests {
    use hyper::Uri;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(bellglass_core::testing::seeded())]

        #[test]
        fn a_host_that_passes_is_only_the_host_of_a_url(host in r"[a1.:@/?#\[\] %+]{0,7}") {
            if is_host(&host) {
                let url: Uri = format!("http://{host}/path").parse().unwrap();
                prop_assert!(host.starts_with(url.host().unwrap()));
                prop_assert_eq!((url.path(), url.query()), ("/path", None));
            }
        }
    }
}
