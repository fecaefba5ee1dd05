//! Adds a certificate to Java's `cacerts`, or removes it. `keytool` would take seconds to start.
//!
//! The file is JKS with Java's usual password, or since Java 18 PKCS #12 with no password. Any
//! other is left alone.

use sha1_smol::Sha1;

/// The name that Debian's tools would give the entry, so that they replace it and add no second.
const ALIAS: &str = "debian:bellglass.pem";

const JKS_START: &[u8] = b"\xfe\xed\xfe\xed\0\0\0\x02";
const JKS_PASSWORD: &str = "changeit";
const JKS_PRIVATE_KEY: usize = 1;
const JKS_CERTIFICATE: usize = 2;

// The tags of DER.
const OCTETS: u8 = 0x04;
const UTF_16: u8 = 0x1e;
const SEQUENCE: u8 = 0x30;
const SET: u8 = 0x31;
const EXPLICIT: u8 = 0xa0;

// Whole elements of DER: PKCS #12's version, and object identifiers.
const VERSION: &[u8] = b"\x02\x01\x03";
const DATA: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01";
const CERTIFICATE_BAG: &[u8] = b"\x06\x0b\x2a\x86\x48\x86\xf7\x0d\x01\x0c\x0a\x01\x03";
const X509: &[u8] = b"\x06\x0a\x2a\x86\x48\x86\xf7\x0d\x01\x09\x16\x01";
const FRIENDLY_NAME: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x09\x14";
const JAVA_TRUSTED_FOR: &[u8] = b"\x06\x0c\x60\x86\x48\x01\x86\xf9\x66\xad\xca\x7b\x01\x01";
const ANY_PURPOSE: &[u8] = b"\x06\x04\x55\x1d\x25\x00";

/// Returns `store` with or without `certificate`, which is in DER. Returns `None` if the store is
/// not understood.
pub fn edit(store: &[u8], certificate: &[u8], is_trusted: bool) -> Option<Vec<u8>> {
    if store.starts_with(JKS_START) {
        edit_jks(store, certificate, is_trusted)
    } else {
        edit_pkcs12(store, certificate, is_trusted)
    }
}

fn edit_jks(store: &[u8], certificate: &[u8], is_trusted: bool) -> Option<Vec<u8>> {
    let (signed, digest) = store.split_last_chunk()?;
    let mut rest = signed.strip_prefix(JKS_START).filter(|_| jks_digest(signed) == *digest)?;
    let mut entries = Vec::new();
    for _ in 0..number(&mut rest, 4)? {
        let start = rest;
        skip_jks_entry(&mut rest)?;
        entries.push(&start[..start.len() - rest.len()]);
    }
    entries.retain(|entry| !entry.ends_with(certificate));
    let kind = big_endian(JKS_CERTIFICATE, 4);
    let date = vec![0; 8];
    let ours = [kind, sized(ALIAS.as_bytes(), 2), date, sized(b"X.509", 2), sized(certificate, 4)];
    let ours = ours.concat();
    if is_trusted {
        entries.push(&ours);
    }
    let signed = [JKS_START, &big_endian(entries.len(), 4), &entries.concat(), rest].concat();
    Some([&signed[..], &jks_digest(&signed)].concat())
}

fn skip_jks_entry(bytes: &mut &[u8]) -> Option<()> {
    let skip_sized = |bytes: &mut &[u8], width| {
        let len = number(bytes, width)?;
        bytes.split_off(..len).map(drop)
    };
    let kind = number(bytes, 4)?;
    // The entry's alias comes next, and then its date.
    skip_sized(bytes, 2)?;
    bytes.split_off(..8)?;
    let certificates = match kind {
        JKS_PRIVATE_KEY => skip_sized(bytes, 4).and_then(|()| number(bytes, 4))?,
        JKS_CERTIFICATE => 1,
        _ => return None,
    };
    // Each certificate has a type and its bytes.
    for _ in 0..certificates {
        skip_sized(bytes, 2)?;
        skip_sized(bytes, 4)?;
    }
    Some(())
}

fn jks_digest(signed: &[u8]) -> [u8; 20] {
    let mut digest = Sha1::from(utf_16(JKS_PASSWORD));
    // The format has this constant.
    digest.update(b"Mighty Aphrodite");
    digest.update(signed);
    digest.digest().bytes()
}

fn edit_pkcs12(store: &[u8], certificate: &[u8], is_trusted: bool) -> Option<Vec<u8>> {
    // With a password, a MAC follows the content, and `in_data` refuses that.
    let content = inside(store, SEQUENCE)?.strip_prefix(VERSION)?;
    let ours = certificate_bag(certificate);
    let mut to_add = is_trusted.then_some(&ours[..]);
    let mut safes = Vec::new();
    for safe in in_data(content)? {
        let mut bags = in_data(safe)?;
        bags.retain(|bag| !bag.windows(certificate.len()).any(|part| part == certificate));
        bags.extend(to_add.take());
        safes.push(data(&bags));
    }
    let safes: Vec<&[u8]> = safes.iter().map(Vec::as_slice).collect();
    Some(element(SEQUENCE, &[VERSION, &data(&safes)]))
}

fn certificate_bag(certificate: &[u8]) -> Vec<u8> {
    let attribute = |kind, value: &[u8]| element(SEQUENCE, &[kind, &element(SET, &[value])]);
    let name = attribute(FRIENDLY_NAME, &element(UTF_16, &[&utf_16(ALIAS)]));
    let attributes = element(SET, &[&attribute(JAVA_TRUSTED_FOR, ANY_PURPOSE), &name]);
    let value = element(EXPLICIT, &[&typed_octets(X509, certificate)]);
    element(SEQUENCE, &[CERTIFICATE_BAG, &value, &attributes])
}

/// Encodes a `ContentInfo` of the type `data`, which holds a sequence of `items`.
fn data(items: &[&[u8]]) -> Vec<u8> {
    typed_octets(DATA, &element(SEQUENCE, items))
}

/// Decodes what [`data`] encodes, and returns its items.
fn in_data(content_info: &[u8]) -> Option<Vec<&[u8]>> {
    let content = inside(content_info, SEQUENCE)?.strip_prefix(DATA)?;
    let mut rest = inside(inside(inside(content, EXPLICIT)?, OCTETS)?, SEQUENCE)?;
    let mut items = Vec::new();
    while !rest.is_empty() {
        let start = rest;
        take_element(&mut rest)?;
        items.push(&start[..start.len() - rest.len()]);
    }
    Some(items)
}

fn typed_octets(kind: &[u8], octets: &[u8]) -> Vec<u8> {
    element(SEQUENCE, &[kind, &element(EXPLICIT, &[&element(OCTETS, &[octets])])])
}

/// Encodes one element of DER, whose contents are `parts` joined.
fn element(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let contents = parts.concat();
    let mut length = contents.len().to_be_bytes().to_vec();
    while length.len() > 1 && length[0] == 0 {
        length.remove(0);
    }
    if contents.len() >= 0x80 {
        length.insert(0, 0x80 | length.len().to_le_bytes()[0]);
    }
    [vec![tag], length, contents].concat()
}

/// Returns the contents of `bytes`, if they are one element with this tag.
fn inside(mut bytes: &[u8], tag: u8) -> Option<&[u8]> {
    let is_tagged = bytes.first() == Some(&tag);
    take_element(&mut bytes).filter(|_| is_tagged && bytes.is_empty())
}

/// Takes an element, and returns its contents.
fn take_element<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    bytes.split_off_first()?;
    let len = match number(bytes, 1)? {
        short @ 0..=0x7f => short,
        long @ 0x81..=0x84 => number(bytes, long - 0x80)?,
        _ => return None,
    };
    bytes.split_off(..len)
}

/// Takes a big-endian number of `width` bytes.
fn number(bytes: &mut &[u8], width: usize) -> Option<usize> {
    Some(bytes.split_off(..width)?.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte)))
}

fn big_endian(number: usize, width: usize) -> Vec<u8> {
    number.to_be_bytes()[size_of::<usize>() - width..].to_vec()
}

/// Returns `bytes` after their length, which takes `width` bytes.
fn sized(bytes: &[u8], width: usize) -> Vec<u8> {
    [&big_endian(bytes.len(), width), bytes].concat()
}

fn utf_16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_be_bytes).collect()
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Returns a store of each format, with no certificate in it.
    pub fn empty_stores() -> [Vec<u8>; 2] {
        let jks = [JKS_START, &[0; 4]].concat();
        [
            [&jks[..], &jks_digest(&jks)].concat(),
            element(SEQUENCE, &[VERSION, &data(&[&data(&[])])]),
        ]
    }

    #[test]
    fn a_certificate_is_added_once_and_removed_without_a_trace() {
        let theirs = [1; 300];
        let ours = [2; 70_000];
        for empty in empty_stores() {
            let before = edit(&empty, &theirs, true).unwrap();
            let added = edit(&before, &ours, true).unwrap();
            assert!(added.len() > before.len() + ours.len());
            assert!(edit(&added, &ours, true).unwrap() == added);
            assert!(edit(&added, &ours, false).unwrap() == before);
        }
    }

    #[test]
    fn a_damaged_store_is_refused_or_keeps_what_it_has() {
        for empty in empty_stores() {
            let store = edit(&empty, &[1; 200], true).unwrap();
            for place in 0..store.len() {
                assert_eq!(edit(&store[..place], &[2; 9], true), None);
                for byte in [0, 0x7f, 0x80, 0x84, 0xff] {
                    let mut damaged = store.clone();
                    damaged[place] = byte;
                    let edited = edit(&damaged, &[2; 9], false);
                    assert!(edited.is_none_or(|edited| edited == damaged), "{place} {byte}");
                }
            }
        }
    }
}
