//! Sound chains with any contents, each device against a model. vsock has a target of its own.

pub(crate) mod balloon;
pub(crate) mod block;
pub(crate) mod net;
mod ports;

use crate::Target;
use crate::input::{Number, noise};

pub const TARGET: Target = Target { run, seeds: noise, words: "" };

fn run(bytes: &[u8]) {
    let [device, rest @ ..] = bytes else { return };
    [block::run, net::run, balloon::run, ports::run][usize::from(device % 4)](rest);
}

/// Where a request is cut into descriptors, which must not matter.
type Cuts = [Number; 2];

fn cut(bytes: &[u8], [first, second]: Cuts) -> [&[u8]; 3] {
    let (first, rest) = bytes.split_at(first.below(bytes.len() + 1));
    let (second, third) = rest.split_at(second.below(rest.len() + 1));
    [first, second, third]
}
