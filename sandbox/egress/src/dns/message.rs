//! The little of DNS that we speak: one question, and addresses for an answer.

use std::net::{IpAddr, Ipv4Addr};

use bellglass_policy::Name;
use smoltcp::wire::{DnsQuestion, DnsRecord, DnsRecordData};

pub const A: u16 = 1;
pub const PTR: u16 = 12;
pub const AAAA: u16 = 28;

const HEADER: usize = 12;
const INTERNET: [u8; 2] = [0, 1];

/// How long the guest may keep an address of ours, in seconds.
const TTL: u32 = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    Fine = 0,
    Failure = 2,
    NoSuchName = 3,
}

pub struct Query<'a> {
    /// The header and the question.
    start: &'a [u8],
    /// With dots between its labels.
    pub name: Vec<u8>,
    has_dotted_label: bool,
    pub kind: u16,
}

impl<'a> Query<'a> {
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let (header, mut rest) = message.split_first_chunk::<HEADER>()?;
        if header[2] & 0xf8 != 0 || header[4..6] != [0, 1] {
            return None;
        }
        let mut labels = Vec::new();
        while let len @ 1.. = usize::from(*rest.split_off_first()?) {
            labels.push(rest.split_off(..len).filter(|_| len < 64)?);
        }
        let (&[high, low, class @ ..], rest) = rest.split_first_chunk::<4>()?;
        let (start, name) = (&message[..message.len() - rest.len()], labels.join(&b'.'));
        let has_dotted_label = labels.iter().any(|label| label.contains(&b'.'));
        (class == INTERNET && name.len() <= 253).then(|| Self {
            start,
            name,
            has_dotted_label,
            kind: u16::from_be_bytes([high, low]),
        })
    }

    pub fn host_name(&self) -> Option<Name> {
        str::from_utf8(&self.name).ok()?.parse().ok().filter(|_| !self.has_dotted_label)
    }

    pub fn kind_name(&self) -> String {
        let known = [(A, "A"), (2, "NS"), (5, "CNAME"), (6, "SOA"), (PTR, "PTR"), (15, "MX")];
        let more = [(16, "TXT"), (AAAA, "AAAA"), (33, "SRV"), (65, "HTTPS"), (255, "ANY")];
        let found = known.iter().chain(&more).find(|(kind, _)| *kind == self.kind);
        found.map_or(format!("TYPE{}", self.kind), |(_, name)| (*name).to_owned())
    }

    pub fn reply(&self, code: Code, address: Option<Ipv4Addr>) -> Vec<u8> {
        let mut reply = self.start.to_vec();
        let flags = [0x80 | (reply[2] & 1), 0x80 | code as u8];
        reply[2..4].copy_from_slice(&flags);
        reply[6..HEADER].copy_from_slice(&[0, address.is_some().into(), 0, 0, 0, 0]);
        if let Some(address) = address {
            let same_name = [0xc0, 12];
            let parts: [&[u8]; 6] = [
                &same_name,
                &A.to_be_bytes(),
                &INTERNET,
                &TTL.to_be_bytes(),
                &[0, 4],
                &address.octets(),
            ];
            reply.extend(parts.concat());
        }
        reply
    }
}

/// Nothing of the guest's own query is in it but the name.
pub fn query(id: [u8; 2], name: &Name, kind: u16) -> Vec<u8> {
    let mut query = vec![id[0], id[1], 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.as_str().split('.').chain([""]) {
        query.push(label.len().try_into().expect("a name's labels are short"));
        query.extend(label.bytes());
    }
    [&query[..], &kind.to_be_bytes(), &INTERNET].concat()
}

#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    /// None, for a name that does not exist.
    Addresses(Vec<IpAddr>),
    Truncated,
    Failure(u8),
}

/// `None` unless `reply` answers `query`.
pub fn answer(query: &[u8], reply: &[u8]) -> Option<Answer> {
    let (header, rest) = reply.split_first_chunk::<HEADER>()?;
    let (mut records, _) = DnsQuestion::parse(rest).ok()?;
    let question = &rest[..rest.len() - records.len()];
    if header[..2] != query[..2]
        || header[2] & 0x80 == 0
        || !question.eq_ignore_ascii_case(&query[HEADER..])
    {
        return None;
    }
    match header[3] & 15 {
        _ if header[2] & 2 != 0 => return Some(Answer::Truncated),
        0 | 3 => {}
        code => return Some(Answer::Failure(code)),
    }
    let mut addresses = Vec::new();
    for _ in 0..u16::from_be_bytes([header[6], header[7]]) {
        let (rest, DnsRecord { data, .. }) = DnsRecord::parse(records).ok()?;
        records = rest;
        match data {
            DnsRecordData::A(address) => addresses.push(address.into()),
            DnsRecordData::Other(kind, data) if u16::from(kind) == AAAA => {
                addresses.push(<[u8; 16]>::try_from(data).ok()?.into());
            }
            _ => {}
        }
    }
    Some(Answer::Addresses(addresses))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_damaged_query_is_dropped_or_passed_on_as_just_its_name(
            changes in prop::collection::vec((0..33usize, any::<u8>()), 0..3),
            len in 20..50usize,
        ) {
            let mut message = query([1, 2], &"www.example.com".parse().unwrap(), A);
            changes.into_iter().for_each(|(place, byte)| message[place] = byte);
            message.resize(len, 7);
            if let Some((asked, name)) = Query::parse(&message).and_then(|it| it.host_name().map(|name| (it, name))) {
                let ours = query([message[0], message[1]], &name, asked.kind);
                prop_assert!(ours[HEADER..].eq_ignore_ascii_case(&asked.start[HEADER..]));
                let reply = asked.reply(Code::Fine, Some(Ipv4Addr::LOCALHOST));
                prop_assert_eq!(answer(&ours, &reply), Some(Answer::Addresses(vec![Ipv4Addr::LOCALHOST.into()])));
            }
        }

        #[test]
        fn a_reply_to_another_id_or_name_is_no_answer(place in 0..49usize, flip in 1..32u8) {
            let ours = query([1, 2], &"www.example.com".parse().unwrap(), A);
            let mut reply = Query::parse(&ours).unwrap().reply(Code::Fine, Some(Ipv4Addr::LOCALHOST));
            reply[place] ^= flip;
            let is_identity = place < 2 || (HEADER..ours.len()).contains(&place);
            prop_assert!(answer(&ours, &reply).is_none() || !is_identity);
        }
    }
}
