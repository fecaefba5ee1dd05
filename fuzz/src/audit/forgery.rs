//! A forger who can do anything but sign. No record that it changes may count as signed.

use std::fs;
use std::sync::LazyLock;

use arbitrary::Arbitrary;
use bellglass_audit::{EndReason, Event, LogLimits, PublicKey, Store, Stream, Verdict, verify};
use bellglass_image::internals::Digest;
use memchr::memmem;

use crate::input::{Bytes, Number, script};

const HASH_FIELD: &str = ",\"hash\":\"";

static GENUINE: LazyLock<(Vec<u8>, PublicKey)> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(&folder.path().join("logs"), &folder.path().join("key")).unwrap();
    let log = store.create("0".repeat(24).parse().unwrap(), LogLimits::default(), None).unwrap();
    let output = |data: &[u8]| Event::Output {
        command: 1,
        stream: Stream::Stdout,
        data: data.into(),
        source: None,
    };
    log.write_all([output(b"one"), Event::Checkpoint, output(b"\xff"), Event::Pausing]).unwrap();
    log.end(EndReason::Stopped, None).unwrap();
    (fs::read(store.path(log.id())).unwrap(), store.key().public())
});

#[derive(Arbitrary)]
enum Edit<'a> {
    Splice { line: u8, place: Number, is_from_end: bool, removed: Number, added: Bytes<'a> },
    Flip { line: u8, place: u16, bit: u8 },
    Remove(u8),
    Copy(u8, u8),
    Swap(u8, u8),
    Renumber,
    Rehash,
}

pub fn run(bytes: &[u8]) {
    let (genuine, key) = &*GENUINE;
    let mut lines = Vec::from_iter(genuine.split_inclusive(|it| *it == b'\n').map(<[u8]>::to_vec));
    script::<(), Edit>(bytes).1.into_iter().take(12).for_each(|edit| edit.apply(&mut lines));
    let forged = lines.concat();
    let (is_same, verified) = (records(&forged) == records(genuine), verify(&forged[..], key));
    let Ok(report) = verified else { return assert!(!is_same) };
    assert_eq!(report.verdict == Verdict::Intact, is_same, "{report}");
    let signed = report.signed_through as usize;
    // A signature vouches for the bodies before it, and not for the signatures among them.
    let bodies = |log| Vec::from_iter(records(log).into_iter().take(signed).map(body));
    assert_eq!(bodies(&forged), bodies(genuine));
}

/// Without what an editor may put around them.
fn records(log: &[u8]) -> Vec<&[u8]> {
    let lines = log.split(|byte| *byte == b'\n');
    let tidy = lines.map(|it| it.strip_prefix("\u{feff}".as_bytes()).unwrap_or(it).trim_ascii());
    tidy.filter(|line| !line.is_empty()).collect()
}

fn body(line: &[u8]) -> &[u8] {
    &line[..memmem::rfind(line, HASH_FIELD.as_bytes()).unwrap_or(line.len())]
}

impl Edit<'_> {
    fn apply(self, lines: &mut Vec<Vec<u8>>) {
        let count = lines.len();
        let at = |line: u8| usize::from(line) % count;
        match self {
            _ if count == 0 => {}
            Self::Splice { line, place, is_from_end, removed, added } => {
                let line = &mut lines[at(line)];
                let place = place.below(line.len() + 1);
                let start = if is_from_end { line.len() - place } else { place };
                let end = start + removed.below(line.len() - start + 1);
                line.splice(start..end, added.iter().copied());
            }
            Self::Flip { line, place, bit } => {
                if let Some(byte) = lines[at(line)].get_mut(usize::from(place % 300)) {
                    *byte ^= 1 << (bit % 8);
                }
            }
            Self::Remove(line) => drop(lines.remove(at(line))),
            Self::Copy(from, to) => lines.insert(at(to) + 1, lines[at(from)].clone()),
            Self::Swap(first, second) => lines.swap(at(first), at(second)),
            Self::Renumber => {
                for (seq, line) in (1..).zip(lines) {
                    let comma = line.iter().position(|byte| *byte == b',').unwrap_or(0);
                    line.splice(..comma, format!("{{\"seq\":{seq}").into_bytes());
                }
            }
            Self::Rehash => {
                let mut hash = String::new();
                for line in lines {
                    hash = Digest::of(&[hash.as_bytes(), body(line)].concat()).hex().to_owned();
                    let start = body(line).len() + HASH_FIELD.len();
                    if let Some(field) = line.get_mut(start..start + hash.len()) {
                        field.copy_from_slice(hash.as_bytes());
                    }
                }
            }
        }
    }
}
