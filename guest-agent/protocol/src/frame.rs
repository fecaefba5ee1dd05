//! Encodes messages as frames, and decodes a stream of frames. A frame is a version byte, the
//! body's length as a little-endian `u32`, and a postcard body.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The version byte of each frame. It changes only when an existing message does, and not when a
/// variant is appended to an enum.
pub const VERSION: u8 = 1;

/// The largest body, and so the limit on a command's arguments and environment together.
pub const MAX_BODY: usize = 1024 * 1024;

const HEADER: usize = 5;

/// Why a message could not be encoded or decoded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("the peer speaks agent protocol {0}, but this build speaks {VERSION}")]
    Version(u8),
    #[error("a message of {0} bytes is over the agent protocol's limit of {MAX_BODY}")]
    TooLarge(usize),
    #[error("a message is malformed, or newer than this build")]
    Malformed,
}

/// Returns the frame that carries `message`.
pub fn encode(message: &impl Serialize) -> Result<Vec<u8>, FrameError> {
    let header = vec![VERSION, 0, 0, 0, 0];
    let mut frame = postcard::to_io(message, header).map_err(|_| FrameError::Malformed)?;
    let len = frame.len() - HEADER;
    match u32::try_from(len) {
        Ok(field) if len <= MAX_BODY => frame[1..HEADER].copy_from_slice(&field.to_le_bytes()),
        _ => return Err(FrameError::TooLarge(len)),
    }
    Ok(frame)
}

/// Turns a byte stream, cut anywhere, back into messages.
///
/// A caller that pushes only after [`Decoder::pop`] has returned `None` holds at most one frame
/// and one push in memory, whatever the peer sends.
#[derive(Debug, Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    consumed: usize,
}

impl Decoder {
    /// Adds the next bytes of the stream.
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..self.consumed);
        self.consumed = 0;
        self.buffer.extend_from_slice(bytes);
    }

    /// Frees the memory of the messages that have been popped, for a stream that has gone quiet.
    pub fn shrink(&mut self) {
        self.push(&[]);
        if self.buffer.is_empty() {
            self.buffer = Vec::new();
        }
    }

    /// Returns the next message, once all of it has been pushed. An error ends the stream.
    pub fn pop<T: DeserializeOwned>(&mut self) -> Result<Option<T>, FrameError> {
        let unread = &self.buffer[self.consumed..];
        let Some((&[version, len @ ..], rest)) = unread.split_first_chunk::<HEADER>() else {
            return Ok(None);
        };
        if version != VERSION {
            return Err(FrameError::Version(version));
        }
        let len = u32::from_le_bytes(len) as usize;
        if len > MAX_BODY {
            return Err(FrameError::TooLarge(len));
        }
        let Some(body) = rest.get(..len) else { return Ok(None) };
        let Ok((message, [])) = postcard::take_from_bytes(body) else {
            return Err(FrameError::Malformed);
        };
        self.consumed += HEADER + len;
        Ok(Some(message))
    }
}
