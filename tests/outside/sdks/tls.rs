//! The SDK with only a domain to go by, over TLS.

use std::process::Command;
use std::{fs, io};

use rustix::process::Signal;

use super::{HERE, python};
use crate::HOST;
use crate::support::cli::{Outcome, bellglass, home};
use crate::support::daemon::{Daemon, KEY};
use crate::support::scratch;

tests![long: the_python_sdk_works_by_domain_alone => 300];
tests![
    an_operators_certificate_is_served_and_a_bad_one_is_refused,
    a_names_certificate_is_made_only_once,
];

fn the_python_sdk_works_by_domain_alone() {
    let daemon = Daemon::start(&["--host", HOST, "--tls"]);
    let domain = daemon.events("listening")[0]["domain"].as_str().unwrap().to_owned();
    let mut tests = python(&["by_domain"]);
    tests.envs([("E2B_DOMAIN", &*domain), ("E2B_API_KEY", KEY)]);
    tests.env("SSL_CERT_FILE", home().join("serve/authority.pem"));
    let verdict = tests.current_dir(HERE).stdout(io::stderr()).status().unwrap();
    assert!(verdict.success(), "{}", daemon.log());
    assert_eq!(daemon.end_with(Signal::TERM), Some(0));
}

fn a_names_certificate_is_made_only_once() {
    let daemon = Daemon::start(&["--host", HOST, "--tls"]);
    let [first, other, again] = ["api.localhost", "other.localhost", "api.localhost"].map(|name| {
        let mut client = Command::new("openssl");
        client.args(["s_client", "-servername", name, "-connect", &daemon.url["http://".len()..]]);
        let said = Outcome::of(&mut client).stdout;
        said.split("CERTIFICATE-----").nth(1).expect(&said).to_owned()
    });
    assert_eq!(first, again);
    assert_ne!(first, other);
}

fn an_operators_certificate_is_served_and_a_bad_one_is_refused() {
    let folder = scratch();
    let path = |name: &str| folder.join(name).display().to_string();
    for name in ["ours", "other"] {
        let made = rcgen::generate_simple_self_signed(["*.example.com".to_owned()]).unwrap();
        let as_saved = |pem: String| format!("\u{feff}{}", pem.replace('\n', "\r\n"));
        fs::write(path(&format!("{name}.ca")), made.cert.pem()).unwrap();
        fs::write(path(&format!("{name}.pem")), as_saved(made.cert.pem())).unwrap();
        fs::write(path(&format!("{name}.key")), as_saved(made.signing_key.serialize_pem()))
            .unwrap();
    }
    for (chain, key, cause) in [
        ("ours.pem", "other.key", "not the key"),
        ("ours.key", "ours.key", "no certificate"),
        ("ours.pem", "ours.pem", "no key"),
        ("missing", "ours.key", "--tls-cert"),
    ] {
        let mut serve = bellglass(&["serve", "--host", HOST, "--listen=127.0.0.1:0"]);
        Outcome::of(serve.args(["--tls-cert", &path(chain), "--tls-key", &path(key)]))
            .failure(125, &[cause]);
    }

    let daemon = Daemon::start(&[
        "--host",
        HOST,
        "--tls-cert",
        &path("ours.pem"),
        "--tls-key",
        &path("ours.key"),
    ]);
    let is_trusted_by = |authority| {
        let mut client = Command::new("openssl");
        client.args(["s_client", "-verify_return_error", "-verify_hostname", "api.example.com"]);
        client.args(["-CAfile", &path(authority), "-connect", &daemon.url["http://".len()..]]);
        Outcome::of(&mut client).status == Some(0)
    };
    assert_eq!(["ours.ca", "other.ca"].map(is_trusted_by), [true, false]);
    daemon.ask("GET /healthz", &[], b"").expect(200, "ok");
}
