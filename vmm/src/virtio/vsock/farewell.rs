//! Tells a restored guest that its connections are gone (virtio 1.2, section 5.10.6.7).
//!
//! The guest handles that event at its leisure and drops every connection that it has by then, so
//! nothing else may reach it until it has put the event's buffer back.

use serde::{Deserialize, Serialize};

use crate::virtio::{Fault, Queue};

const TRANSPORT_RESET: u32 = 0;

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Farewell {
    #[default]
    Done,
    Owed,
    /// Sent, when the event queue held this many buffers.
    Awaited(usize),
}

impl Farewell {
    /// Returns whether packets may go to the guest.
    pub fn advance(&mut self, events: &mut Queue) -> Result<bool, Fault> {
        if *self == Self::Owed {
            *self = Self::Awaited(events.count_offered()?);
            if let Some(mut chain) = events.pop()? {
                chain.writable.write(&TRANSPORT_RESET.to_le_bytes())?;
                events.complete(chain.head, size_of::<u32>());
            }
        }
        if let Self::Awaited(buffers) = *self
            && events.count_offered()? >= buffers
        {
            *self = Self::Done;
        }
        Ok(*self == Self::Done)
    }
}
