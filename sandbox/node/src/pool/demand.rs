//! Tracks how many spares a pool has lately been asked for in a short time.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// Requests this close together count as a burst, which no refill could keep up with.
const BURST: Duration = Duration::from_secs(5);

/// How long a burst is remembered.
const MEMORY: Duration = Duration::from_secs(300);

/// The recent bursts of requests to one pool.
#[derive(Default)]
pub struct Demand {
    /// When each began, and its size. The oldest is first.
    bursts: VecDeque<(Instant, usize)>,
}

impl Demand {
    /// Counts a request.
    pub fn add(&mut self) {
        self.bursts.retain(|(began, _)| began.elapsed() < MEMORY);
        match self.bursts.back_mut() {
            Some((began, size)) if began.elapsed() < BURST => *size += 1,
            _ => self.bursts.push_back((Instant::now(), 1)),
        }
    }

    /// Returns the size of the largest burst that is remembered.
    pub fn peak(&self) -> usize {
        let recent = self.bursts.iter().filter(|(began, _)| began.elapsed() < MEMORY);
        recent.map(|(_, size)| *size).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_remembered_for_a_while_and_a_trickle_is_none() {
        let mut demand = Demand::default();
        (0..7).for_each(|_| demand.add());
        for minute in 1..20 {
            sleep(Duration::from_secs(60)).await;
            demand.add();
            assert_eq!(demand.peak(), if minute < 5 { 7 } else { 1 }, "{minute}");
        }
        sleep(MEMORY).await;
        assert_eq!(demand.peak(), 0);
    }
}
