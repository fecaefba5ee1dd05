//! Reads tar archives: ustar, with PAX's and GNU's long names.
//!
//! The `tar` crate decodes the headers' fields. Its own reader holds an extended header of any
//! size in memory, and cuts PAX values at a newline, which a file's capabilities may hold.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};

use anyhow::{Context, Result, bail, ensure};
use bellglass_core::text::path_text;
use bellglass_protocol::{Attributes, Kind};
use tar::{EntryType, Header};

const BLOCK: u64 = 512;

/// The most bytes in all the extended headers of one member.
const MAX_EXTENSIONS: u64 = 1 << 20;

const MAX_PATH: usize = 4096;

/// The header of one entry of an archive.
pub struct Member {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub attributes: Attributes,
}

/// A tar archive that is read in order. Its `Read` gives the contents of the latest member.
pub struct Archive<R> {
    source: R,
    position: u64,
    /// The number of bytes that are left of the latest member's contents.
    unread: u64,
}

/// The keys and values that extended headers give for the next member.
type Extensions = BTreeMap<Vec<u8>, Vec<u8>>;

impl<R: Read> Archive<R> {
    /// Starts reading the archive in `source`.
    pub fn new(source: R) -> Self {
        Self { source, position: 0, unread: 0 }
    }

    /// Returns the number of bytes of the archive that have been read.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Returns the header of the next member, or `None` at the archive's end.
    pub fn next_member(&mut self) -> Result<Option<Member>> {
        let mut extensions = Extensions::new();
        let mut room = MAX_EXTENSIONS;
        while let Some(header) = self.next_header()? {
            let key: Option<&[u8]> = match header.entry_type() {
                EntryType::GNULongName => Some(b"path"),
                EntryType::GNULongLink => Some(b"linkpath"),
                EntryType::XHeader | EntryType::XGlobalHeader => None,
                _ => {
                    let member = member(&header, extensions)?;
                    self.unread = if let Kind::File { size } = member.kind { size } else { 0 };
                    return Ok(Some(member));
                }
            };
            self.unread = header.entry_size().ok().context("a header's size is malformed")?;
            room = (room.checked_sub(self.unread.saturating_add(BLOCK)))
                .context("a member's extended headers are over the limit of 1 MiB")?;
            let mut body = Vec::new();
            self.read_to_end(&mut body)?;
            if let Some(key) = key {
                body.pop_if(|byte| *byte == 0);
                extensions.insert(key.to_vec(), body);
            } else if header.entry_type() == EntryType::XHeader {
                parse_pax(&body, &mut extensions).context("a PAX header is malformed")?;
            }
        }
        ensure!(extensions.is_empty(), "the archive is cut short");
        Ok(None)
    }

    /// Reads the next header. Some builders end an archive with its last file's contents, unpadded.
    fn next_header(&mut self) -> Result<Option<Header>> {
        io::copy(self, &mut io::sink())?;
        let padding = self.position.next_multiple_of(BLOCK) - self.position;
        let mut bytes = Vec::new();
        self.position += (&mut self.source).take(padding + BLOCK).read_to_end(&mut bytes)? as u64;
        let bytes = bytes.get(usize::try_from(padding)?..).unwrap_or_default();
        if bytes.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        ensure!(bytes.len() as u64 == BLOCK, "the archive is cut short, or is not a tar archive");
        let header = Header::from_byte_slice(bytes).clone();
        let mut expected = header.clone();
        expected.set_cksum();
        ensure!(
            header.cksum().ok() == expected.cksum().ok(),
            "a header's checksum is wrong: the archive is damaged, or is not a tar archive"
        );
        Ok(Some(header))
    }
}

impl<R: Read> Read for Archive<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = (&mut self.source).take(self.unread).read(buffer)?;
        if len == 0 && self.unread > 0 && !buffer.is_empty() {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the archive is cut short"));
        }
        self.unread -= len as u64;
        self.position += len as u64;
        Ok(len)
    }
}

/// Parses PAX records into `extensions`. Each record is `LENGTH KEY=VALUE\n`, and its length counts
/// all of that.
fn parse_pax(mut records: &[u8], extensions: &mut Extensions) -> Option<()> {
    while !records.is_empty() {
        let space = records.iter().position(|&byte| byte == b' ')?;
        let (record, rest) = records.split_at_checked(number(&records[..space])?)?;
        let record = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = record.iter().position(|&byte| byte == b'=')?;
        extensions.insert(record[..equals].to_vec(), record[equals + 1..].to_vec());
        records = rest;
    }
    Some(())
}

fn number<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// Decodes a member from its header and its extended headers, which take precedence.
fn member(header: &Header, mut extensions: Extensions) -> Result<Member> {
    let path = extensions.remove(&b"path"[..]).unwrap_or_else(|| header.path_bytes().into());
    ensure!(path.len() <= MAX_PATH, "a path is longer than {MAX_PATH} bytes");
    let kind = kind(header, &path, &extensions).with_context(|| path_text(&path))?;
    let attributes = attributes(header, &extensions)
        .context("the member's header is malformed")
        .with_context(|| path_text(&path))?;
    Ok(Member { path, kind, attributes })
}

fn kind(header: &Header, path: &[u8], extensions: &Extensions) -> Result<Kind> {
    let plain = header.entry_size().ok().context("the member's size is malformed")?;
    let size = extensions.get(&b"size"[..]).map_or(Some(plain), |text| number(text));
    let size = size.context("the member's size is malformed")?;
    // Readers that believe different sizes see different members. Zero stands for "see PAX".
    ensure!(
        plain == size || plain == 0,
        "the PAX and ustar headers disagree about the member's size: {size} and {plain} bytes"
    );
    let target = || match extensions.get(&b"linkpath"[..]) {
        Some(target) => target.clone(),
        None => header.link_name_bytes().unwrap_or_default().into(),
    };
    let device = || Some((header.device_major().ok()??, header.device_minor().ok()??));
    let device = || device().context("the member's device number is malformed");
    let is_sparse = extensions.keys().any(|key| key.starts_with(b"GNU.sparse."));
    let kind = match header.entry_type() {
        other if is_sparse || other == EntryType::GNUSparse => {
            bail!("the member is stored sparse, which layers may not be; pack it without --sparse")
        }
        EntryType::Regular if path.ends_with(b"/") => Kind::Folder,
        EntryType::Regular | EntryType::Continuous => return Ok(Kind::File { size }),
        EntryType::Directory => Kind::Folder,
        EntryType::Symlink => Kind::Symlink { target: target() },
        EntryType::Link => Kind::HardLink { target: target() },
        EntryType::Fifo => Kind::Fifo,
        EntryType::Char => device().map(|(major, minor)| Kind::CharDevice { major, minor })?,
        EntryType::Block => device().map(|(major, minor)| Kind::BlockDevice { major, minor })?,
        other => bail!("the member has the unknown type {:?}", char::from(other.as_byte())),
    };
    // Only a file has contents, whatever size another member gives. Container engines agree.
    Ok(kind)
}

/// Decodes a member's mode, owner, time and extended attributes. Returns `None` if one is
/// malformed.
fn attributes(header: &Header, extensions: &Extensions) -> Option<Attributes> {
    // A field that is left blank means zero.
    let field = |bytes: &[u8], value: io::Result<u64>| {
        value.ok().or(bytes.iter().all(|byte| b"\0 ".contains(byte)).then_some(0))
    };
    let old = header.as_old();
    let id = |key: &[u8], plain: Option<u64>| match extensions.get(key) {
        Some(text) => number(text),
        None => u32::try_from(plain?).ok(),
    };
    let modified = match extensions.get(&b"mtime"[..]) {
        Some(text) => {
            let text = str::from_utf8(text).ok()?;
            let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
            (seconds.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?)
        }
        None => (field(&old.mtime, header.mtime())?.cast_signed(), 0),
    };
    let xattr = |(key, value): (&Vec<u8>, &Vec<u8>)| {
        Some((key.strip_prefix(b"SCHILY.xattr.")?.to_vec(), value.clone()))
    };
    Some(Attributes {
        mode: (field(&old.mode, header.mode().map(u64::from))? & 0o7777) as u16,
        uid: id(b"uid", field(&old.uid, header.uid()))?,
        gid: id(b"gid", field(&old.gid, header.gid()))?,
        modified,
        xattrs: extensions.iter().filter_map(xattr).collect(),
    })
}
