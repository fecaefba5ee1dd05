//! Tests of the whole crate that need its private items. The others are in `tests/egress/`.

mod expiry;
mod frames;
mod inspection;
mod lookups;
mod tls;
