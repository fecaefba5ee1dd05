//! Completes an image that so far holds only files' contents, by adding the inodes, the folders,
//! the links' targets and the superblock.

use std::fs::File;
use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use anyhow::Result;
use bellglass_protocol::Attributes;
use rustix::fs::{FallocateFlags, fallocate};

use super::format::{
    BLOCK, BLOCK_BITS, BLOCK_DEVICE, CHAR_DEVICE, DIRENT, EXTENDED_INODE, FIFO, FILE, FOLDER,
    MAGIC, SLOT, SOCKET, SUPERBLOCK_AT, SYMLINK, XATTR_HEADER, XATTR_PREFIXES, advance,
};
use crate::builder::tree::{Body, ROOT, Tree};

const BLOCK_LEN: usize = 1 << BLOCK_BITS;

/// The position of one node in the image, and its links.
#[derive(Clone, Copy, Default)]
struct Place {
    /// The inode's number, or zero for a node that the root does not lead to. No real inode gets
    /// zero, since `readdir` would skip it.
    number: u64,
    links: u32,
    parent: usize,
}

/// Writes the metadata of `tree` into the image. `inodes_at` is the first block after the contents.
pub fn write_metadata(image: &File, tree: &Tree, inodes_at: u32) -> Result<()> {
    let (order, places, inodes_len) = place(tree);
    let mut next_block = advance(inodes_at, inodes_len)?;
    let mut inodes = BufWriter::new(image);
    inodes.seek(SeekFrom::Start(u64::from(inodes_at) * BLOCK + EXTENDED_INODE as u64))?;

    for (serial, &index) in (1u32..).zip(&order) {
        let node = &tree.nodes[index];
        let mut append = |bytes: &[u8]| {
            let block = next_block;
            let size = bytes.len() as u64;
            image.write_all_at(bytes, u64::from(block) * BLOCK)?;
            next_block = advance(block, size)?;
            anyhow::Ok((block, size))
        };
        let (block_or_device, size) = match &node.body {
            Body::File { block, size } => (*block, *size),
            Body::Special { device, .. } => (*device, 0),
            Body::Symlink(target) => append(target)?,
            Body::Folder(_) => append(&entries(tree, index, &places)?)?,
        };
        let Attributes { mode, uid, gid, modified, .. } = node.attributes;
        let xattrs = xattrs(&node.attributes);
        let xattr_words = xattrs.len().checked_sub(XATTR_HEADER).map_or(0, |len| len / 4 + 1);
        let mut inode = [
            // The inode has the extended form, with all its data in whole blocks.
            &1u16.to_le_bytes()[..],
            &u16::try_from(xattr_words)?.to_le_bytes(),
            &(file_type(&node.body) | mode).to_le_bytes(),
            &[0; 2],
            &size.to_le_bytes(),
            &block_or_device.to_le_bytes(),
            &serial.to_le_bytes(),
            &uid.to_le_bytes(),
            &gid.to_le_bytes(),
            &modified.0.to_le_bytes(),
            &modified.1.to_le_bytes(),
            &places[index].links.to_le_bytes(),
            &[0; 16],
            &xattrs,
        ]
        .concat();
        inode.resize(inode.len().next_multiple_of(EXTENDED_INODE), 0);
        inodes.write_all(&inode)?;
    }
    inodes.flush()?;

    let superblock = [
        &MAGIC.to_le_bytes()[..],
        // The image has no checksum, and no optional features.
        &[0; 8],
        &[BLOCK_BITS, 0],
        &u16::try_from(places[ROOT].number)?.to_le_bytes(),
        &(order.len() as u64).to_le_bytes(),
        // The build time is left out, so that the same layers give the same image.
        &[0; 12],
        &next_block.to_le_bytes(),
        &inodes_at.to_le_bytes(),
    ];
    image.write_all_at(&superblock.concat(), SUPERBLOCK_AT)?;
    image.set_len(u64::from(next_block) * BLOCK)?;
    erase_hidden(image, tree, &places)?;
    Ok(image.sync_all()?)
}

/// Returns the nodes that the root leads to, where each inode goes, and the bytes that they all
/// take.
fn place(tree: &Tree) -> (Vec<usize>, Vec<Place>, u64) {
    let mut places = vec![Place::default(); tree.nodes.len()];
    let mut order = vec![ROOT];
    let mut done = 0;
    let mut offset = EXTENDED_INODE as u64;
    places[ROOT].links = 1;
    while let Some(&index) = order.get(done) {
        done += 1;
        places[index].number = offset / SLOT;
        let len = EXTENDED_INODE + xattrs(&tree.nodes[index].attributes).len();
        offset += len.next_multiple_of(EXTENDED_INODE) as u64;
        let Some(children) = tree.children(index) else { continue };
        places[index].links += 1;
        for child in children.values().map(|child| child.node) {
            if places[child].links == 0 {
                order.push(child);
            }
            places[child].links += 1;
            places[child].parent = index;
            places[index].links += u32::from(tree.children(child).is_some());
        }
    }
    (order, places, offset)
}

/// Encodes a folder's entries. Each block has a table of entries and then their names. The entries
/// are sorted, because Linux does a binary search of them.
fn entries(tree: &Tree, folder: usize, places: &[Place]) -> Result<Vec<u8>> {
    let children = tree.children(folder).into_iter().flatten();
    let mut entries = Vec::from_iter(children.map(|(name, child)| (&name[..], child.node)));
    entries.extend([(&b"."[..], folder), (b"..", places[folder].parent)]);
    entries.sort_unstable();

    let mut bytes = Vec::new();
    let mut rest = &entries[..];
    while !rest.is_empty() {
        let mut used = 0;
        let fitting = rest.iter().take_while(|(name, _)| {
            used += DIRENT + name.len();
            used <= BLOCK_LEN
        });
        let (block, later) = rest.split_at(fitting.count());
        rest = later;
        bytes.resize(bytes.len().next_multiple_of(BLOCK_LEN), 0);
        let mut name_at = block.len() * DIRENT;
        for &(name, node) in block {
            let kinds = [FILE, FOLDER, CHAR_DEVICE, BLOCK_DEVICE, FIFO, SOCKET, SYMLINK];
            let kind =
                (1u8..).zip(kinds).find(|(_, kind)| *kind == file_type(&tree.nodes[node].body));
            bytes.extend(places[node].number.to_le_bytes());
            bytes.extend(u16::try_from(name_at)?.to_le_bytes());
            bytes.extend([kind.map_or(0, |(number, _)| number), 0]);
            name_at += name.len();
        }
        bytes.extend(block.iter().flat_map(|(name, _)| *name));
    }
    Ok(bytes)
}

/// Encodes an inode's extended attributes, with their header. The result is empty if there are
/// none.
fn xattrs(attributes: &Attributes) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (name, value) in &attributes.xattrs {
        for (index, prefix) in XATTR_PREFIXES {
            // `sanitize_attributes` has checked the lengths.
            if let Some(rest) = name.strip_prefix(prefix)
                && let (Ok(name_len), Ok(value_len)) =
                    (u8::try_from(rest.len()), u16::try_from(value.len()))
            {
                bytes.resize(bytes.len().max(XATTR_HEADER), 0);
                bytes.extend([&[name_len, index], &value_len.to_le_bytes(), rest, value].concat());
                bytes.resize(bytes.len().next_multiple_of(4), 0);
            }
        }
    }
    bytes
}

/// Returns a node's file type, as in `st_mode`.
fn file_type(body: &Body) -> u16 {
    match body {
        Body::File { .. } => FILE,
        Body::Folder(_) => FOLDER,
        Body::Symlink(_) => SYMLINK,
        Body::Special { format, .. } => *format,
    }
}

/// Erases the contents of files that the tree no longer has. A guest can read its whole disk, and a
/// file that a later layer removed may have been a secret.
fn erase_hidden(image: &File, tree: &Tree, places: &[Place]) -> Result<()> {
    for (node, _) in tree.nodes.iter().zip(places).filter(|(_, place)| place.number == 0) {
        let Body::File { block, size: size @ 1.. } = node.body else { continue };
        let (start, len) = (u64::from(block) * BLOCK, size.next_multiple_of(BLOCK));
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if fallocate(image, punch, start, len).is_err() {
            for offset in (start..start + len).step_by(BLOCK_LEN) {
                image.write_all_at(&[0; BLOCK_LEN], offset)?;
            }
        }
    }
    Ok(())
}
