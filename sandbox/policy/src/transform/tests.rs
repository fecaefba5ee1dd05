//! Tests of a tenant's header rules.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::{Policy, Target};

fn with(rules: &[(&str, &[(&str, &str)])]) -> Result<Policy> {
    let all = rules.iter().map(|(hosts, headers)| Transform::new(hosts, headers.iter().copied()));
    let policy = Policy::allowing(vec!["*.example.com:*".parse()?]);
    policy.transforming(all.collect::<Result<_>>()?)
}

fn target(text: &str) -> Target {
    Target::parse(text, 443).unwrap()
}

#[test]
fn the_closest_transform_alone_applies_and_allows_nothing() {
    let policy = with(&[
        ("*.b.example.com", &[("X", "first"), ("x", " below b\t")]),
        ("*.example.com", &[("X", "any"), ("Y", "${e2b.secrets.Key}")]),
        ("A.b.example.com", &[("X", "exact")]),
        ("bare.example.com", &[]),
        ("example.org", &[("X", "closed")]),
    ])
    .unwrap();
    for (host, text, has_secrets) in [
        ("a.b.example.com", Some("exact"), false),
        ("c.d.b.example.com", Some("below b"), false),
        ("b.example.com", Some("any"), true),
        ("b.example.com:22", None, false),
        ("bare.example.com", None, false),
    ] {
        let transform = policy.transform_for(&target(host));
        let found = transform.map(|transform| &*transform.headers["x"].value.end);
        let verdict = policy.check_target(&target(host)).unwrap();
        assert_eq!(found, text, "{host}");
        assert_eq!(verdict.must_inspect, text.is_some(), "{host}");
        assert_eq!(verdict.has_secrets, has_secrets, "{host}");
    }
    assert!(policy.inspects());
    let denial = policy.check_target(&target("example.org")).unwrap_err();
    assert!(denial.0.starts_with("no rule allows"), "{denial}");
    assert_eq!(Vec::from_iter(policy.references()), [&Reference::new("key")]);
    assert!(!policy.summary().to_string().contains("exact"));
}

#[test]
fn a_bad_transform_is_refused_without_its_value() {
    let many = "${e2b.secrets.a}".repeat(5);
    for (hosts, name, value, words) in [
        ("*", "A", "", "give a name"),
        ("203.0.113.7", "A", "", "give a name"),
        ("a.example.com", "A B", "", "not a header's name"),
        ("a.example.com", "Host", "", "no rule may set it"),
        ("a.example.com", "X_HTTP_Method_Override", "", "no rule may set it"),
        ("a.example.com", "A", "hush\r\nB: c", "control character"),
        ("a.example.com", "A", "hush${e2b.secrets.a", "lacks its }"),
        ("a.example.com", "A", "hush${e2b.secrets.}", "a secret's name"),
        ("a.example.com", "A", "hush${e2b.identity.tokens.a}", "iam"),
        ("a.example.com", "A", &many, "at most 4"),
    ] {
        let error = format!("{:#}", with(&[(hosts, &[(name, value)])]).unwrap_err());
        assert!(error.contains(words), "{error}");
        assert!(!error.contains("hush"), "{error}");
    }
}

#[test]
fn two_transforms_for_the_same_hosts_are_refused() {
    let twice = with(&[("a.example.com", &[]), ("A.example.com:443", &[])]);
    assert!(twice.unwrap_err().to_string().contains("twice"));
}

#[test]
fn too_many_secrets_or_headers_are_refused() {
    for (count, words) in [(17, "16 secrets"), (33, "32 headers")] {
        let all = Vec::from_iter((0..count).map(|n| Reference::new(&format!("n{n}"))));
        let texts = Vec::from_iter(all.iter().map(Reference::placeholder));
        let headers = all.iter().zip(&texts).map(|(name, text)| (name.as_str(), text.as_str()));
        let error = with(&[("a.example.com", &Vec::from_iter(headers))]).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn a_template_loses_nothing_and_leaves_no_placeholder_in_its_text(
        text in r"(\$\{e2b\.secrets\.[a-z]\}|\$\{e2b\.secrets\.|[${}aé ]){0,6}",
    ) {
        if let Ok(SecretTemplate { secrets, end }) = SecretTemplate::parse(&text) {
            let mut texts = secrets.iter().map(|(before, _)| before).chain([&end]);
            prop_assert!(!texts.any(|text| text.contains(Reference::START)));
            let parts = secrets.iter().map(|(before, secret)| before.clone() + &secret.placeholder());
            prop_assert_eq!(String::from_iter(parts) + &end, text);
        }
    }
}
