//! Support for tests and fuzz targets: a [`Rig`] with a simulated guest, a log, a resolver and
//! servers around one sandbox's egress.
//!
//! Everything that can be dialled is on loopback, and no lookup goes further than the stub.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod guest;
mod http2;
mod message;
mod resolver;
mod rig;
mod server;
mod wait;

pub use self::guest::{Guest, Socket, ipv4_frame, udp_frame};
pub use self::http2::{Http2Client, Http2Server, grpc_message, read_stream};
pub use self::message::{Message, Peer, chunked, ok};
pub use self::resolver::Resolver;
#[cfg(test)]
pub use self::rig::seeded;
pub use self::rig::{
    ACCESS_DENIED, CANARY, Rig, assert_fails, assert_refused, assert_unresolved, client_hello,
    handshake, noise, trusting,
};
pub use self::server::{AUTHORITY, DeadPort, Server, acceptor};
pub use self::wait::{skip, soon, until};
