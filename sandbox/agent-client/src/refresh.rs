//! Builds the request that gives every guest new entropy, the time and its identity before its
//! first command.

use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use bellglass_audit::random;
use bellglass_protocol::{Identity as GuestIdentity, Refresh, Request};
use serde::{Deserialize, Serialize};

/// Whether a guest is a new sandbox, or an old one that carries on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Identity {
    /// The guest gets a new host name and machine id.
    #[serde(rename = "New")]
    Regenerate,
    /// The guest keeps its host name and machine id.
    #[serde(rename = "Kept")]
    Preserve,
}

/// Builds the refresh request. The request holds the present time, so it must be sent at once.
pub fn request(identity: Identity) -> Result<Request> {
    let identity = match identity {
        Identity::Regenerate => {
            // The host name is not derived from the machine id, which is meant to stay private.
            let hostname = format!("sandbox-{:016x}", u64::from_le_bytes(random()?));
            Some(GuestIdentity { hostname, machine_id: u128::from_le_bytes(random()?) })
        }
        Identity::Preserve => None,
    };
    let wall_clock = UNIX_EPOCH.elapsed().context("this machine's clock is before 1970")?;
    Ok(Request::Refresh(Refresh { entropy: random()?, wall_clock, identity }))
}
