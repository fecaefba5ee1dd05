//! The request that gives every guest new entropy, the time and its identity before its first
//! command.

use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use bellglass_audit::random;
use bellglass_protocol::{Identity as GuestIdentity, Refresh, Request};
use serde::{Deserialize, Serialize};

/// Whether a guest is a new sandbox, or an old one that carries on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Identity {
    #[serde(rename = "New")]
    Regenerate,
    #[serde(rename = "Kept")]
    Preserve,
}

/// Builds the refresh request. The request holds the present time, so it must be sent at once.
pub fn request(identity: Identity) -> Result<Request> {
    let identity = match identity {
        Identity::Regenerate => {
            // Apart from the machine id, which unlike a host name is meant to stay private.
            let hostname = format!("sandbox-{:016x}", u64::from_le_bytes(random()?));
            Some(GuestIdentity { hostname, machine_id: u128::from_le_bytes(random()?) })
        }
        Identity::Preserve => None,
    };
    let wall_clock = UNIX_EPOCH.elapsed().context("this machine's clock is before 1970")?;
    Ok(Request::Refresh(Refresh { entropy: random()?, wall_clock, identity }))
}
