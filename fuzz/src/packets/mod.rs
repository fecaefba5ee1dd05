//! A guest's frames, on their way into the egress's stack. Nothing here can be dialled.

mod closed;
mod streams;

use crate::input::noise;
use crate::{Target, paused_runtime};

pub const TARGET: Target = Target { run, seeds: noise, words: "" };

fn run(bytes: &[u8]) {
    match bytes {
        [mode, rest @ ..] if mode % 2 == 0 => paused_runtime().block_on(streams::run(rest)),
        [_, rest @ ..] => paused_runtime().block_on(closed::run(rest)),
        [] => {}
    }
}

/// Takes a frame, which follows its length.
fn next_frame<'a>(link: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = link.split_first_chunk()?;
    let frame;
    (frame, *link) = rest.split_at_checked(u32::from_be_bytes(*len) as usize)?;
    Some(frame)
}
