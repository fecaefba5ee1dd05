use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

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
        let found = policy.transform_for(&target(host)).map(|it| &*it.headers["x"].value.end);
        let passage = policy.check_target(&target(host)).unwrap();
        assert_eq!(found, text, "{host}");
        assert_eq!(
            (passage.must_inspect, passage.has_secrets),
            (text.is_some(), has_secrets),
            "{host}"
        );
    }
    assert!(policy.inspects() && policy.check_target(&target("example.org")).is_err());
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
        assert!(error.contains(words) && !error.contains("hush"), "{error}");
    }
    let twice = with(&[("a.example.com", &[]), ("A.example.com:443", &[])]);
    assert!(twice.unwrap_err().to_string().contains("twice"));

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
    fn a_filling_loses_nothing_and_leaves_no_placeholder_in_its_text(
        text in r"(\$\{e2b\.secrets\.[a-z]\}|\$\{e2b\.secrets\.|[${}aé ]){0,6}",
    ) {
        if let Ok(Filling { secrets, end }) = Filling::parse(&text) {
            let mut texts = secrets.iter().map(|(before, _)| before).chain([&end]);
            prop_assert!(!texts.any(|it| it.contains(Reference::START)));
            let parts = secrets.iter().map(|(before, it)| before.clone() + &it.placeholder());
            prop_assert_eq!(String::from_iter(parts) + &end, text);
        }
    }
}
