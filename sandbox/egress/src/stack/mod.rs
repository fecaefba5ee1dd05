//! The user-space TCP/IP stack in which the guest's packets end. The stack knows no policy and
//! opens no socket: `crate::dispatch` feeds it frames and decides what becomes of each flow.

mod expiry;
pub mod packet;
pub mod tcp;
pub mod wire;
