//! A policy's file and its decisions. Nothing that it names is opened, run or dialled.

use std::fmt::{Debug, Display};
use std::path::Path;
use std::str::FromStr;

use bellglass_policy::{Endpoint, Host, Name, Policy, Size, Target, Transform};

use crate::input::seed;

/// The file, and then perhaps a host, a method and a path to ask about.
pub fn file(texts: &[&str]) {
    // It would read that variable of the fuzzer's own.
    if texts[0].contains('$') {
        return;
    }
    let policy = match Policy::parse(texts[0], Path::new("/project/policy.toml")) {
        Ok(policy) => policy,
        Err(error) => return assert!(format!("{error:#}").contains("line "), "{error:#}"),
    };
    let [_, host, method, path] = texts else { return };
    let Ok(target) = Target::parse(host, 443) else { return };
    if let Host::Address(address) = target.host {
        let _ = policy.check_address(&target.host, Some(target.port), address, |_| false);
    }
    let request = policy.check_request(&target, method, path);
    if let Ok(passage) = policy.check_target(&target) {
        assert!(target.host.name().is_none_or(|name| policy.check_lookup(name).is_ok()));
        assert!(passage.filters_requests || request.is_ok());
        assert!(passage.inspect || !passage.must_inspect);
        assert!(
            passage.must_inspect
                || !(passage.filters_requests || passage.has_secrets || passage.model_api)
        );
        policy.proxy_for(&target);
    }
}

pub fn values(texts: &[&str]) {
    round_trip::<Name>(texts[0]);
    round_trip::<Host>(texts[0]);
    round_trip::<Endpoint>(texts[0]);
    if let Ok(target) = Target::parse(texts[0], 1) {
        assert_eq!(Target::parse(&target.to_string(), 2).unwrap(), target);
    }
    if let Ok(size) = texts[0].parse::<Size>() {
        assert!(size.to_string().parse::<Size>().unwrap() <= size);
    }
    let headers = texts[1..].as_chunks().0.iter().map(|[name, value]| (*name, *value));
    let _ = Transform::new(texts[0], headers);
}

/// What is shown or recorded must mean what was checked.
fn round_trip<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse::<T>().unwrap(), value);
    }
}

const FILES: [&str; 4] = [
    "version = 1\ngroups.g = ['a.test', '*.b.test:1-9']\n[[allow]]\nhosts = '@g'\nports = [443]
    methods = ['GET']\npaths = ['/a/*/b']\n[[allow]]\nhosts = '*'\nmodel_api = true",
    "allow = ['a.test', '192.0.2.0/24:*', '[2001:db8::/32]']\npins.'a.test' = '192.0.2.1:1'
    [network]\ndeny = 'c.test'\nprivate = '10.0.0.0/8'\nresolvers = '192.0.2.2:53'
    proxy = 'http://u:p%40@p.test:3128'\nno_proxy = '*.test'\nca_files = '~/ca.pem'",
    "allow = 'a.test'\n[secrets]\nA = { env = 'A', hosts = 'a.test', headers = 'x-key' }
    B = { file = 'b', deliver = 'file' }\nC = { command = ['c'], revoke = ['d'], refresh = '5m', hosts = 'a.test' }",
    "redact.patterns = ['k[a-z]{4,}']\n[audit]\nrate = '1G'\nmax_size = '1.5M'\nkeep_days = 1\nsync = true",
];

pub fn seeds() -> Vec<Vec<u8>> {
    let hosts = ["a.test", "192.0.2.1:80", "[::ffff:10.0.0.1]", "*.a.test:1-9", "1.5 GiB"];
    let files =
        FILES.iter().zip(hosts).map(|(file, host)| seed(&[0], &[file, host, "GET", "/a/x/b"]));
    files.chain(hosts.map(|host| seed(&[1], &[host, "X-Key", "a ${e2b.secrets.b} c"]))).collect()
}
