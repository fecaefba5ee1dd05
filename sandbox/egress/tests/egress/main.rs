//! Tests of a sandbox's egress and secrets through the public API, as a guest and servers see them.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod amendments;
mod basics;
mod grants;
mod http2;
mod models;
mod placeholders;
mod proxy;
mod reach;
mod replies;
mod requests;
mod streams;
mod transforms;
