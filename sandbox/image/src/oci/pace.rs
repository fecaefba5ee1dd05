//! Enforces a minimum speed on downloads from a registry. A time limit on each read alone would let
//! a very slow download last for ever.

use std::io::{self, ErrorKind, Read};
use std::time::{Duration, Instant};

use bellglass_policy::Size;

/// A download must bring [`LEAST_IN_A_PERIOD`] in each period of this length.
const PERIOD: Duration = Duration::from_secs(60);
const LEAST_IN_A_PERIOD: Size = Size(256 << 10);

/// Returns the time that a body of `len` bytes takes at the slowest pace that is allowed.
///
/// [`Paced`] sees only the reads that return, and a server can stretch a single read by trickling
/// its framing. This limit on the whole body covers that.
pub fn time_for(len: u64) -> Duration {
    let periods = u32::try_from(len / LEAST_IN_A_PERIOD.0 + 1).unwrap_or(u32::MAX);
    PERIOD * periods
}

/// A reader that fails with `TimedOut` once its source has been too slow for a period.
pub struct Paced<R> {
    source: R,
    period_began: Instant,
    received: u64,
}

impl<R> Paced<R> {
    /// Wraps `source`, and starts timing it now.
    pub fn new(source: R) -> Self {
        Self { source, period_began: Instant::now(), received: 0 }
    }
}

impl<R: Read> Read for Paced<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.source.read(buffer)?;
        self.received += len as u64;
        if self.received >= LEAST_IN_A_PERIOD.0 {
            self.period_began = Instant::now();
            self.received = 0;
        } else if len > 0 && self.period_began.elapsed() > PERIOD {
            let why = format!("less than {LEAST_IN_A_PERIOD} came in {} s", PERIOD.as_secs());
            return Err(io::Error::new(ErrorKind::TimedOut, why));
        }
        Ok(len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_must_bring_enough() {
        let read_late = |len| {
            let mut paced = Paced::new(io::repeat(0));
            paced.period_began -= PERIOD + Duration::from_secs(1);
            paced.read_exact(&mut vec![0; len])?;
            paced.read(&mut [0])
        };
        assert_eq!(read_late(256 << 10).unwrap(), 1);
        assert_eq!(read_late(1000).unwrap_err().to_string(), "less than 256 KiB came in 60 s");
    }
}
