//! Tests of redaction, for streams that are cut at every place.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::redact::marks;
use crate::redact::output::{Redacted, RedactingOutput};

const KEY: &str = "p@ss/wörd +\"<9>?~~~";

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Returns a redactor that hides `patterns`, and whose guest has been given `values`.
fn knowing(values: &[&str], patterns: &[&str]) -> Redactor {
    let patterns = Vec::from_iter(patterns.iter().map(|pattern| (*pattern).to_owned()));
    let redactor = Redactor::new(&patterns).unwrap();
    let values = || Vec::from_iter(values.iter().map(|value| Value::new(*value)));
    for value in values() {
        redactor.learn(&value);
    }
    if !values().is_empty() {
        redactor.note_given(&values());
    }
    redactor
}

/// Returns what a client is shown of a stream that arrives in `parts`.
fn through<'a>(mut stream: RedactingOutput, parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let mut out = Vec::from_iter(parts.into_iter().flat_map(|part| stream.push(part).shown));
    out.extend(stream.finish().shown);
    String::from_utf8(out).unwrap()
}

fn scrub<'a>(mut stream: StreamScrubber, parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let out = Vec::from_iter(parts.into_iter().flat_map(|part| stream.push(part)));
    String::from_utf8([out, stream.finish()].concat()).unwrap()
}

/// Redacts `text`, and checks that the result is the same whole, cut at any one place, and byte by
/// byte.
#[track_caller]
fn redacted(redactor: &Redactor, text: &str) -> String {
    let bytes = text.as_bytes();
    let whole = through(redactor.output(), [bytes]);
    assert_eq!(through(redactor.output(), bytes.chunks(1)), whole);
    for place in 0..bytes.len() {
        assert_eq!(through(redactor.output(), [&bytes[..place], &bytes[place..]]), whole);
    }
    whole
}

#[test]
fn each_spelling_is_hidden_at_each_split() {
    let redactor = knowing(&[KEY], &[]);
    for spelling in [
        KEY,
        "704073732f77c3b67264202b223c393e3f7e7e7e",
        "704073732F77C3B67264202B223C393E3F7E7E7E",
        "p%40ss%2Fw%C3%B6rd%20%2B%22%3C9%3E%3F~~~",
        "p%40ss/w%C3%B6rd%20%2B%22%3C9%3E%3F~~~",
        "p%40ss%2fw%c3%b6rd+%2b%22%3c9%3e%3f~~~",
        r#"p@ss/wörd +\"<9>?~~~"#,
        r#"p@ss/w\u00f6rd +\"<9>?~~~"#,
        r#"p@ss\/w\u00f6rd +\"<9>?~~~"#,
        r#"p@ss/wörd +\"\u003c9\u003e?~~~"#,
        &STANDARD.encode(KEY),
        &STANDARD.encode(format!("{KEY}\n")),
    ] {
        assert_eq!(redacted(&redactor, &format!("({spelling})")), "([REDACTED])", "{spelling}");
    }
}

#[test]
fn base64_is_hidden_at_each_alignment_as_in_basic_auth() {
    let redactor = knowing(&[KEY], &[]);
    for user in ["ab:", "abc:", "abcd:"] {
        for engine in [STANDARD, URL_SAFE_NO_PAD] {
            let encoded = engine.encode(format!("{user}{KEY}!"));
            let shown = redacted(&redactor, &encoded);
            let (before, after) = shown.split_once("[REDACTED]").unwrap();
            // A character at each end is shared with its neighbour.
            assert!(before.len() <= (8 * user.len()).div_ceil(6), "{shown}");
            assert!(after.trim_end_matches('=').len() <= 2, "{shown}");
        }
    }
}

#[test]
fn a_value_of_many_lines_is_hidden_whole_by_the_line_and_as_tools_wrap_it() {
    let key = "BEGIN\nthe first long line of the key\nthe second long line of the key\nEND";
    let redactor = knowing(&[key], &[]);
    let wrapped = |text: &str, width| Vec::from_iter(text.as_bytes().chunks(width)).join(&b'\n');
    for spelling in [
        key.into(),
        key.replace('\n', "\r\n").into(),
        key.replace('\n', "\\n").into(),
        "the second long line of the key".into(),
        wrapped(&STANDARD.encode(key), 76),
        wrapped(&STANDARD.encode(format!("{key}\n")), 64),
        wrapped(&bellglass_audit::hex(key.as_bytes()), 60),
    ] {
        let text = format!("> {}\n", String::from_utf8(spelling).unwrap());
        assert_eq!(redacted(&redactor, &text), "> [REDACTED]\n", "{text}");
    }
    assert_eq!(redacted(&redactor, "END of it\n"), "END of it\n");
}

#[test]
fn one_secret_never_unmasks_part_of_another() {
    for (one, other, text) in [
        ("abcd", "abcdefgh", "abcdefgh"),
        ("efgh", "abcdefgh", "abcdefgh"),
        ("cdef", "abcdefgh", "abcdefgh"),
        ("abcdef", "defghi", "abcdefghi"),
        ("abab", "abab", "ababab"),
    ] {
        for redactor in [
            knowing(&[one, other], &[]),
            knowing(&[other, one], &[]),
            knowing(&[one], &[other]),
            knowing(&[other], &[one]),
            knowing(&[], &[one, other]),
            knowing(&[], &[other, one]),
        ] {
            assert_eq!(redacted(&redactor, &format!("<{text}>")), "<[REDACTED]>", "{one} {other}");
        }
    }
}

#[test]
fn a_stream_that_ends_in_a_secret_does_not_show_its_start() {
    let redactor = knowing(&["0123456789abcdef"], &[]);
    assert_eq!(redacted(&redactor, "cut: 0123456789abcde"), "cut: [REDACTED]");
    assert_eq!(redacted(&redactor, "cut: 01234567"), "cut: [REDACTED]");
    assert_eq!(redacted(&redactor, "chance: 0123456"), "chance: 0123456");
}

#[test]
fn nothing_confirms_a_guess_at_a_value_that_the_guest_lacks() {
    let value = "0123456789abcdef";
    let [operators, tenants] = [(); 2].map(|()| knowing(&["another-value"], &[]));
    operators.learn(&Value::new(value));
    tenants.learn_leased([Value::new(value)].iter());
    for redactor in [operators, tenants] {
        for len in 0..value.len() {
            let mut stream = redactor.output();
            let (guess, rest) = value.as_bytes().split_at(len);
            // A last letter may begin a form of the other value.
            let shown =
                [stream.push(guess).shown, redactor.output().push(&[guess, b"~"].concat()).shown];
            let unknowing = knowing(&["another-value"], &[]).output().push(guess).shown;
            assert_eq!(shown, [unknowing, [guess, b"~"].concat()]);
            assert_eq!(through(redactor.output(), [guess]).as_bytes(), guess);
            assert!(
                [stream.push(rest).shown, stream.finish().shown].concat().ends_with(marks::PLAIN),
                "{len}"
            );
        }
    }
}

#[test]
fn only_what_could_become_a_secret_is_held_back() {
    let mut stream = knowing(&["secret-value"], &["tok_[0-9]{4}"]).output();
    for (sent, shown, is_holding) in [
        ("no line break> ", "no line break> ", false),
        ("a secr", "a ", true),
        ("et!", "secret!", false),
        ("secret-value", "[REDACTED]", false),
        (" tok_12", " ", true),
        ("34!", "[REDACTED]!", false),
    ] {
        assert_eq!(String::from_utf8(stream.push(sent.as_bytes()).shown).unwrap(), shown);
        assert_eq!(stream.held_len() > 0, is_holding, "{sent}");
    }
}

#[test]
fn a_typed_letter_may_be_let_out_but_not_the_rest_of_a_secret() {
    let mut stream = knowing(&["secret-value"], &[]).output();
    let mut shown = Vec::new();
    for byte in *b"see secret-value." {
        shown.extend([stream.push(&[byte]).shown, stream.release().shown].concat());
    }
    assert_eq!(String::from_utf8(shown).unwrap(), "see sec[REDACTED].");
}

#[test]
fn patterns_see_their_surroundings_across_splits() {
    let redactor = knowing(&[], &[r"\bghp_\w{4,}", r"^pin=\d+$"]);
    let shown = redacted(&redactor, "xghp_abcd ghp_abcdef ghp_a\npin=12\na pin=12\npin=34");
    assert_eq!(shown, "xghp_abcd [REDACTED] ghp_a\n[REDACTED]\na pin=12\n[REDACTED]");
}

#[test]
fn a_pattern_holds_back_a_bounded_amount() {
    let mut stream = knowing(&[], &["<[a-z]*>"]).output();
    assert_eq!(stream.push(format!("<{}", "a".repeat(5000)).as_bytes()).shown.len(), 5001);
}

#[test]
fn a_copy_of_a_guest_and_a_stream_under_way_learn_what_is_new() {
    let copy = knowing(&[], &[]);
    let mut stream = copy.output();
    assert!(copy.is_idle());
    copy.learn_from(&knowing(&["secret-value"], &[]));
    assert_eq!(stream.push(b"secret-value!").shown, b"[REDACTED]!");
}

#[test]
fn old_values_are_forgotten_but_never_one_that_is_still_lent() {
    let redactor = knowing(&[], &[]);
    let leased = Value::new("still-lent");
    redactor.learn(&leased);
    // A later step had it too, and has ended.
    redactor.learn(&Value::new("still-lent"));
    let minted = (0..MAX_VALUES).map(|count| Value::new(format!("minted-{count:03}")));
    lock(&redactor.known).values.extend(minted);
    redactor.learn(&Value::new("the-newest"));
    let shown = through(redactor.output(), [&b"still-lent minted-000 minted-255 the-newest."[..]]);
    assert_eq!(shown, "[REDACTED] minted-000 [REDACTED] [REDACTED].");
}

#[test]
fn a_record_names_each_secret_and_a_tenants_hides_no_name_or_short_word() {
    let redactor = knowing(&[], &["pin=[0-9]+"]);
    redactor.learn(&Value::named("KEY", "operators"));
    let leased = [("a", "evil.example.com"), ("b", "/payload"), ("c", "curl")];
    redactor.learn_leased(leased.map(|(name, value)| Value::named(name, value)).iter());
    let text = "curl evil.example.com/payload operators pin=12";
    let redacted_by = |redact: fn(&Redactor, &mut Vec<u8>)| {
        let mut text = Vec::from(text);
        redact(&redactor, &mut text);
        String::from_utf8(text).unwrap().replace(":no-key", "")
    };
    assert_eq!(redacted_by(Redactor::redact), ["[REDACTED]"; 4].join(" "));
    let operators = "[REDACTED:policy.KEY] [REDACTED:pattern]";
    let record = format!("curl [REDACTED:project.a][REDACTED:project.b] {operators}");
    assert_eq!(redacted_by(Redactor::redact_record), record);
    let name = format!("curl evil.example.com/payload {operators}");
    assert_eq!(redacted_by(Redactor::redact_name), name);

    let mut stream = redactor.output();
    let recorded = [stream.push(text.as_bytes()).recorded, stream.finish().recorded].concat();
    assert_eq!(String::from_utf8(recorded).unwrap().replace(":no-key", ""), record);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_stream_that_is_cut_and_sent_again_shows_and_records_each_byte_once(
        values in prop::collection::vec("[xy]{4,7}", 1..4),
        text in "[xy ]{0,60}",
        cuts in (0..60usize, 0..60usize),
    ) {
        let redactor = knowing(&Vec::from_iter(values.iter().map(String::as_str)), &[]);
        let shown_cut = cuts.0.min(cuts.1).min(text.len());
        let recorded_cut = cuts.0.max(cuts.1).min(text.len());
        let text = text.as_bytes();
        let mut first = redactor.output();
        let Redacted { mut shown, mut recorded } = first.push(&text[..shown_cut]);
        let delivered = shown_cut - first.held_len();
        recorded.extend(first.push(&text[shown_cut..recorded_cut]).recorded);

        let mut second = redactor.output();
        second.skip(delivered, recorded_cut - first.held_len());
        for rest in [second.push(text), second.finish()] {
            shown.extend(rest.shown);
            recorded.extend(rest.recorded);
        }
        let plain = |text: &[u8]| {
            let text = String::from_utf8_lossy(text).replace("[REDACTED]", "");
            text.replace("[REDACTED:policy.TEST:no-key]", "")
        };
        let whole = plain(through(redactor.output(), [text]).as_bytes());
        prop_assert_eq!([plain(&shown), plain(&recorded)], [whole.clone(), whole]);
    }

    #[test]
    fn exactly_the_bytes_that_a_match_covers_are_hidden(
        values in prop::collection::vec("[xy]{4,7}", 1..4),
        text in "[xy ]{0,20}[xy]{0,40}",
        size in 1..9usize,
    ) {
        let mut scrubbed = text.clone();
        for (start, value) in (0..text.len()).flat_map(|start| values.iter().map(move |value| (start, value))) {
            if text[start..].starts_with(value) {
                scrubbed.replace_range(start..start + value.len(), &"*".repeat(value.len()));
            }
        }
        let mut marked = scrubbed.clone().into_bytes();
        marked.dedup_by(|a, b| a == b && *a == b'*');
        let marked = String::from_utf8(marked).unwrap().replace('*', "[REDACTED]");

        let values = Vec::from_iter(values.iter().map(String::as_str));
        let parts = || text.as_bytes().chunks(size);
        prop_assert_eq!(scrub(knowing(&values, &[]).scrubbing(), parts()), scrubbed);
        prop_assert_eq!(&through(knowing(&values, &[]).output(), parts()), &marked);
        prop_assert_eq!(&through(knowing(&values[..1], &values[1..]).output(), parts()), &marked);
    }
}
