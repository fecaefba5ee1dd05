//! Decompresses layers and archives in gzip or zstd. A stream's first bytes say which, since media
//! types are often wrong.

use std::io::{self, BufRead, BufReader, Read};

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

const BUFFER: usize = 256 << 10;

/// Returns a reader of the decompressed contents of `source`, and whether `source` was compressed.
pub fn decompress<'a>(source: impl Read + 'a) -> io::Result<(Box<dyn Read + 'a>, bool)> {
    let mut source = BufReader::with_capacity(BUFFER, source);
    let decoder: Box<dyn Read> = match source.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(source)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(Zstd::new(source)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', ..] | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            return Err(io::Error::other(
                "the archive is compressed with xz or bzip2; use gzip or zstd",
            ));
        }
        _ => return Ok((Box::new(source), false)),
    };
    Ok((Box::new(BufReader::with_capacity(BUFFER, decoder)), true))
}

/// A reader of a zstd stream with any number of frames. Layers that can be fetched in parts have
/// many frames, some of them skippable.
struct Zstd<R> {
    source: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Zstd<R> {
    fn new(source: R) -> io::Result<Self> {
        // The decoder bounds the window, and so its memory, only from its second frame on.
        // So an empty frame is decoded first.
        let mut empty: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd, 0x20, 0, 1, 0, 0];
        let mut frame = FrameDecoder::new();
        frame.reset(&mut empty).map_err(damaged)?;
        frame.decode_blocks(empty, BlockDecodingStrategy::All).map_err(damaged)?;
        Ok(Self { source, frame })
    }
}

impl<R: BufRead> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                let one_block = BlockDecodingStrategy::UptoBlocks(1);
                self.frame.decode_blocks(&mut self.source, one_block).map_err(damaged)?;
            } else if self.source.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                match self.frame.reset(&mut self.source) {
                    Err(FrameDecoderError::ReadFrameHeaderError(
                        ReadFrameHeaderError::SkipFrame { length, .. },
                    )) => {
                        let mut skipped = (&mut self.source).take(length.into());
                        io::copy(&mut skipped, &mut io::sink())?;
                    }
                    began => began.map_err(damaged)?,
                }
            }
        }
        self.frame.read(buffer)
    }
}

fn damaged(error: FrameDecoderError) -> io::Error {
    io::Error::other(format!("the zstd stream cannot be read: {error}"))
}
