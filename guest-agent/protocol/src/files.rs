//! The messages of file operations. Paths and names are bytes, as they are to Linux.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileRequest {
    /// Links on the way to it are followed. A relative one starts at `/`.
    pub path: Vec<u8>,
    /// Whose rights the operation has, as in [`Exec::user`](crate::Exec::user).
    pub user: Option<String>,
    pub operation: FileOperation,
}

/// Each ends with [`Event::Done`](crate::Event::Done). Those that make something also make its
/// missing parents.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileOperation {
    /// Answered by [`Piece::Data`], up to the end of a regular file.
    Read {
        offset: u64,
    },
    /// Takes [`Piece::Data`] up to a [`Piece::End`], and only then makes or overwrites a regular file.
    Write,
    /// Answered by a [`Piece::Entry`] for each name in a folder.
    List,
    /// Answered by one [`Piece::Entry`]. A link is described, not followed.
    Stat,
    /// A folder that exists already is left as it is. A new one goes to `owner`, if given.
    MakeFolder {
        owner: Option<String>,
    },
    Move {
        to: Vec<u8>,
    },
    Remove {
        recursive: bool,
    },
    /// Answered by [`Change::Watching`], and by more changes until the host closes the connection.
    Watch {
        recursive: bool,
    },
    /// Answered by the tree at the path.
    Pack,
    /// Takes a tree, and gives it to `owner`. A folder is merged with one that is there. A file
    /// goes inside one, under its own name.
    Unpack {
        owner: Option<String>,
    },
    /// Answered by a tree of all that differs from the template. The path is not used.
    Changes,
    /// As [`FileOperation::Pack`], but an entry below the path that cannot be read, or that would
    /// take the files' sizes together past `max_size`, is left out and the rest is still sent.
    PackWithin {
        max_size: u64,
    },
}

/// A tree is one entry and [`Piece::End`]. A file's entry is followed by its data, and a folder's
/// by its entries and [`Piece::Leave`]. No piece holds a path, so none can point elsewhere.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Piece {
    Entry(Box<Entry>),
    /// In a tree, offsets only rise, and what they skip is a hole.
    Data {
        offset: u64,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Leave,
    End,
    /// Stands in for an entry that cannot be read. Only [`FileOperation::PackWithin`] sends this
    /// piece and the next two.
    Omitted {
        name: Vec<u8>,
        reason: String,
    },
    /// Stands in for a file that does not fit in what is left of the size limit.
    TooLarge {
        name: Vec<u8>,
    },
    /// Withdraws the file whose data was being sent, for this reason.
    Abandoned(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub name: Vec<u8>,
    pub kind: Kind,
    pub attributes: Attributes,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    File {
        size: u64,
    },
    Folder,
    Symlink {
        target: Vec<u8>,
    },
    Fifo,
    Socket,
    CharDevice {
        major: u32,
        minor: u32,
    },
    BlockDevice {
        major: u32,
        minor: u32,
    },
    /// Only among changes: another name for the file at this path, which came earlier.
    HardLink {
        target: Vec<u8>,
    },
    /// Only among changes: what the template has under this name is gone.
    Removed,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    /// The permission bits, with setuid, setgid and sticky.
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    /// Seconds and nanoseconds since the Unix epoch.
    pub modified: (i64, u32),
    /// Names and values. Only changes have them.
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

/// What a watch sees. Paths are relative to the watched one, which is the empty path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// Every change from here on is reported.
    Watching,
    Created(Vec<u8>),
    Written(Vec<u8>),
    /// Its mode, owner or times.
    Attributes(Vec<u8>),
    Removed(Vec<u8>),
    MovedFrom(Vec<u8>),
    MovedTo(Vec<u8>),
    /// The host read too slowly, and changes were dropped.
    Lost,
}
