//! The whole crate, as a guest and the world's servers see it.

mod amendments;
mod basics;
mod expiry;
mod frames;
mod grants;
mod http2;
mod inspection;
mod lookups;
mod models;
mod placeholders;
mod proxy;
mod reach;
mod replies;
mod requests;
mod streams;
mod tls;
mod transforms;
