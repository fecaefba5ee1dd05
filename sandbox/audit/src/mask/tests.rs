//! Tests of the masks on texts, and on streams that are cut anywhere.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

/// Each text, and its masked form with `*` for the mask.
const SAMPLES: [(&str, &str); 19] = [
    ("git clone https://u:hunter2@example.com/r.git", "git clone https://*@example.com/r.git"),
    ("https://ghp_token@example.com", "https://*@example.com"),
    ("postgres://u:p@ss@db.example.com:5432/x", "postgres://*@db.example.com:5432/x"),
    ("s3://key:ab/cd+e?f#g'h@example.com/x", "s3://*@example.com/x"),
    ("redis://:pass@[::1]:6379", "redis://*@[::1]:6379"),
    ("http://example.com,http://u:p@example.com", "http://example.com,http://*@example.com"),
    ("'https://example.com/?a=1&flag&b=&c=x=y' ok", "'https://example.com/?a=*&flag&b=&c=*' ok"),
    ("> GET /v1?key=abc HTTP/1.1\r\n", "> GET /v1?key=* HTTP/1.1\r\n"),
    ("https://example.com/?to=https://u:p@example.com/&k=1", "https://example.com/?to=*&k=*"),
    (r#"{"run":"curl \"h/?a=1\u0026b=2\"\nls"}"#, r#"{"run":"curl \"h/?a=*\u0026b=*\"\nls"}"#),
    ("https://example.com/?q=it's&key=1", "https://example.com/?q=*'s&key=*"),
    ("https://example.com:8443/@scope/package", ""),
    ("https://[2001:db8::1]/a@b", ""),
    (r#"{"url":"https://example.com","mail":"a@example.com"}"#, ""),
    ("see https://example.com or write to a@example.com", ""),
    ("https://example.com", ""),
    ("make 2>&1 && echo $? A=1", ""),
    ("(?=x) a &= b", ""),
    ("Password:", ""),
];

fn whole(text: &str) -> String {
    let mut bytes = text.as_bytes().to_vec();
    mask_urls(&mut bytes);
    String::from_utf8(bytes).unwrap()
}

fn ended(status: Option<u8>) -> Event {
    Event::CommandEnded {
        command: 1,
        status,
        signal: None,
        timed_out: false,
        error: None,
        stdin_bytes: 0,
        stdout_bytes: 0,
        stderr_bytes: 0,
    }
}

/// Returns what is recorded of a command's stdout, when other output comes between its parts.
fn streamed<'a>(parts: impl IntoIterator<Item = &'a [u8]>, last: Event) -> String {
    let mut masker = Masker::default();
    let mut events = Vec::new();
    for part in parts {
        masker.mask(
            Event::Output { command: 1, stream: Stream::Stdout, data: part.into(), source: None },
            &mut events,
        );
        masker.mask(
            Event::Output { command: 1, stream: Stream::Stderr, data: " ".into(), source: None },
            &mut events,
        );
    }
    masker.mask(last.clone(), &mut events);
    assert!(masker.streams.is_empty());
    assert_eq!(events.pop(), Some(last));
    let stdout = events.into_iter().filter_map(|event| match event {
        Event::Output { stream: Stream::Stdout, data, .. } => Some(data.0),
        _ => None,
    });
    String::from_utf8(stdout.flatten().collect()).unwrap()
}

#[test]
fn credentials_are_masked_and_other_text_is_kept() {
    for (text, masked) in SAMPLES {
        let masked = if masked.is_empty() { text } else { masked }.replace('*', "[REDACTED]");
        assert_eq!(whole(text), masked);
        for len in 1..=text.len() {
            assert_eq!(streamed(text.as_bytes().chunks(len), ended(Some(0))), masked, "{len}");
        }
    }
}

#[test]
fn output_that_is_cut_inside_a_password_does_not_show_its_start() {
    for last in [Event::OutputCapped { command: 1 }, Event::Paused, ended(None)] {
        assert_eq!(streamed([&b"to https://u:hunt"[..]], last), "to https://[REDACTED]");
    }
}

#[test]
fn a_stream_holds_back_a_bounded_part() {
    let mut mask = UserinfoMask::default();
    let mut part = format!("a://{}", "x".repeat(9000)).into_bytes();
    mask.push(&mut part);
    assert_eq!(part.len(), 9004);
}

#[test]
fn only_an_ampersand_ends_a_value_in_a_request() {
    let mut target = br#"/a?q='x"\y&flag&empty=&k=1"#.to_vec();
    query::mask_request_target(&mut target);
    assert_eq!(target, b"/a?q=[REDACTED]&flag&empty=&k=[REDACTED]");
}

proptest! {
    #![proptest_config(Config { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_stream_is_masked_like_the_whole_text_wherever_it_is_cut(
        parts in prop::collection::vec("(://|[a1:/@?&= '\\\\\\[]){0,6}", 1..8),
    ) {
        let recorded = streamed(parts.iter().map(String::as_bytes), ended(Some(0)));
        prop_assert_eq!(recorded, whole(&parts.concat()));
    }

    #[test]
    fn no_password_or_value_is_left(before in "[ -~]{0,9}", password in "[!-9;-?A-~]{0,9}") {
        let text = format!("{before} https://u:§{password}§@example.com/?k=§ {before}");
        prop_assert!(!whole(&text).contains('§'), "{}", whole(&text));
    }
}
