//! Layers whose members have sound headers, and names that meet.

use arbitrary::Arbitrary;
use tar::{EntryType, Header};

use crate::input::{Bytes, Number, pick};

const NAMES: [&str; 10] = ["a", "b", "c", "a", ".wh.a", ".wh.b", ".wh..wh..opq", "..", ".", ""];
const KEYS: [&str; 9] = [
    "path",
    "linkpath",
    "size",
    "uid",
    "mtime",
    "SCHILY.xattr.user.a",
    "SCHILY.xattr.security.",
    "SCHILY.xattr.system.posix_acl_access",
    "SCHILY.xattr.trusted.overlay.opaque",
];

#[derive(Arbitrary)]
pub enum Member<'a> {
    File(Name, Bytes<'a>),
    Folder(Name),
    Symlink(Name, Name),
    HardLink(Name, Name),
    Other { kind: u8, name: Name, size: Number },
    Pax { key: u8, more: Option<Bytes<'a>>, value: Bytes<'a> },
    LongName { part: Bytes<'a>, count: u8 },
    NextLayer,
}

#[derive(Arbitrary)]
pub struct Name(u8, [Option<u8>; 2]);

impl Name {
    fn spell(&self) -> String {
        let parts = [self.0].into_iter().chain(self.1.into_iter().flatten());
        Vec::from_iter(parts.map(|part| *pick(&NAMES, part))).join("/")
    }
}

pub fn layers(members: &[Member]) -> Vec<Vec<u8>> {
    let layers = members.split(|member| matches!(member, Member::NextLayer));
    layers.map(|layer| Vec::from_iter(layer.iter().map(Member::spell)).concat()).collect()
}

/// One member of each kind.
pub fn sample() -> Vec<u8> {
    [
        pax(b"SCHILY.xattr.user.a", b"b"),
        holding(EntryType::Regular, "a/file", b"contents"),
        holding(EntryType::GNULongName, "", b"a/long"),
        raw(EntryType::Symlink, "", "../a", 0),
        raw(EntryType::Link, "hard", "a/file", 0),
        pax(b"mtime", b"1.5"),
        raw(EntryType::Directory, "b/", "", 0),
        raw(EntryType::Char, "b/device", "", 0),
    ]
    .concat()
}

impl Member<'_> {
    fn spell(&self) -> Vec<u8> {
        match self {
            Self::File(name, contents) => holding(EntryType::Regular, &name.spell(), contents),
            Self::Folder(name) => raw(EntryType::Directory, &name.spell(), "", 0),
            Self::Symlink(name, to) => raw(EntryType::Symlink, &name.spell(), &to.spell(), 0),
            Self::HardLink(name, to) => raw(EntryType::Link, &name.spell(), &to.spell(), 0),
            Self::Other { kind, name, size } => {
                raw(EntryType::new(*pick(b"03467gxKS", *kind)), &name.spell(), "", size.0)
            }
            Self::Pax { key, more, value } => {
                let more = more.as_deref().unwrap_or_default();
                pax(&[pick(&KEYS, *key).as_bytes(), more].concat(), value)
            }
            Self::LongName { part, count } => {
                holding(EntryType::GNULongName, "", &part.repeat((*count).into()))
            }
            Self::NextLayer => Vec::new(),
        }
    }
}

fn pax(key: &[u8], value: &[u8]) -> Vec<u8> {
    let length = format!("{:03} ", key.len() + value.len() + 6);
    holding(EntryType::XHeader, "", &[length.as_bytes(), key, b"=", value, b"\n"].concat())
}

fn holding(kind: EntryType, path: &str, contents: &[u8]) -> Vec<u8> {
    let mut member = [&raw(kind, path, "", contents.len() as u64), contents].concat();
    member.resize(member.len().next_multiple_of(512), 0);
    member
}

fn raw(kind: EntryType, path: &str, target: &str, size: u64) -> Vec<u8> {
    let mut header = Header::new_ustar();
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_device_major(1).and(header.set_device_minor(3)).unwrap();
    header.set_cksum();
    header.as_bytes().to_vec()
}
