//! Rate limiting with token buckets, for the virtio devices and the serial console.
//!
//! Work is allowed while a bucket is not empty and is paid for afterwards, which may leave the
//! bucket in debt. So a request larger than the bucket passes, and the long-run rate still holds.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::config;

/// A rate limiter with one bucket for bytes and one for operations.
#[derive(Default)]
pub struct Limiter {
    bytes: Option<Bucket>,
    operations: Option<Bucket>,
}

/// A limiter's part of a snapshot: the tokens left in each bucket and in its burst, so that a
/// restore refills neither.
#[derive(Serialize, Deserialize)]
pub struct State([Option<(i64, u64)>; 2]);

impl Limiter {
    /// Creates a limiter with full buckets. Without a `config` it limits nothing.
    pub fn new(config: Option<&config::RateLimiter>, now: Instant) -> Self {
        let mut limiter = Self::default();
        limiter.update(config, now);
        limiter
    }

    /// Replaces the buckets that `config` names and keeps the others.
    pub fn update(&mut self, config: Option<&config::RateLimiter>, now: Instant) {
        let Some(config) = config else { return };
        if let Some(bucket) = &config.bandwidth {
            self.bytes = Bucket::new(bucket, now);
        }
        if let Some(bucket) = &config.ops {
            self.operations = Bucket::new(bucket, now);
        }
    }

    /// Returns the time at which work may go on, if that is later than `now`.
    pub fn blocked_until(&mut self, now: Instant) -> Option<Instant> {
        let buckets = [&mut self.bytes, &mut self.operations];
        buckets.into_iter().flatten().filter_map(|bucket| bucket.empty_until(now)).max()
    }

    /// Returns the buckets' levels, for a snapshot.
    pub fn save(&self) -> State {
        let left = |bucket: &Bucket| {
            (i64::try_from(bucket.level / bucket.period).unwrap_or(i64::MAX), bucket.burst)
        };
        State([&self.bytes, &self.operations].map(|bucket| bucket.as_ref().map(left)))
    }

    /// Sets the buckets to their saved levels.
    pub fn restore(&mut self, state: &State) {
        let buckets = [&mut self.bytes, &mut self.operations];
        for (bucket, saved) in buckets.into_iter().zip(state.0) {
            if let (Some(bucket), Some((tokens, burst))) = (bucket, saved) {
                bucket.level = i128::from(tokens) * bucket.period;
                bucket.burst = burst;
            }
        }
    }

    /// Takes the tokens for one operation that moved `bytes` bytes.
    pub fn charge(&mut self, bytes: usize) {
        if let Some(bucket) = &mut self.bytes {
            bucket.take(bytes as u64);
        }
        if let Some(bucket) = &mut self.operations {
            bucket.take(1);
        }
    }
}

/// One token bucket. Its level counts fractions of a token, `period` to each, so that no refill is
/// lost to rounding.
struct Bucket {
    size: i128,
    /// The time to fill an empty bucket, in nanoseconds.
    period: i128,
    level: i128,
    /// The whole tokens that are spent first and never come back.
    burst: u64,
    /// The time of the last refill.
    filled: Instant,
}

impl Bucket {
    /// Longer refill times are scaled down to this, which keeps the arithmetic within 128 bits.
    const MAX_REFILL_MS: u64 = 1 << 40;

    /// Returns a full bucket, or `None` if `config` has no size or no refill time and so is no
    /// limit.
    fn new(config: &config::TokenBucket, now: Instant) -> Option<Self> {
        let size = i128::from(config.size);
        let period = i128::from(config.refill_time.min(Self::MAX_REFILL_MS)) * 1_000_000;
        let burst = config.one_time_burst.unwrap_or(0);
        config.limits().then_some(Self { size, period, level: size * period, burst, filled: now })
    }

    /// Refills the bucket. If it still lacks a whole token, returns when it will have one.
    fn empty_until(&mut self, now: Instant) -> Option<Instant> {
        let elapsed = now.saturating_duration_since(self.filled).as_nanos().cast_signed();
        self.filled = self.filled.max(now);
        let refilled = self.level.saturating_add(elapsed.saturating_mul(self.size));
        self.level = refilled.min(self.size * self.period);

        let lacking = self.period.saturating_sub(self.level);
        if self.burst > 0 || lacking <= 0 {
            return None;
        }
        let wait = lacking.cast_unsigned().div_ceil(self.size.cast_unsigned());
        Some(now + Duration::from_nanos(u64::try_from(wait).unwrap_or(u64::MAX)))
    }

    fn take(&mut self, tokens: u64) {
        let from_burst = tokens.min(self.burst);
        self.burst -= from_burst;
        self.level = self.level.saturating_sub(i128::from(tokens - from_burst) * self.period);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::{RateLimiter, TokenBucket};
    use crate::testing::seeded;

    fn bandwidth(size: u64, refill_time: u64, one_time_burst: Option<u64>) -> RateLimiter {
        RateLimiter {
            bandwidth: Some(TokenBucket { size, refill_time, one_time_burst }),
            ops: None,
        }
    }

    /// Returns the bytes that a greedy user moves in `seconds`.
    fn moved(limiter: &mut Limiter, start: Instant, request: usize, seconds: u64) -> u64 {
        let mut now = start;
        let mut total = 0;
        while now < start + Duration::from_secs(seconds) {
            match limiter.blocked_until(now) {
                Some(later) => now = later,
                None => {
                    limiter.charge(request);
                    total += request as u64;
                }
            }
        }
        total
    }

    proptest! {
        #![proptest_config(seeded(64))]

        #[test]
        fn the_rate_holds_for_any_request_size(
            size in 1000u64..100_000, refill in 10u64..2000, request in 500usize..300_000,
            burst in 0u64..1_000_000,
        ) {
            let start = Instant::now();
            let mut limiter = Limiter::new(Some(&bandwidth(size, refill, Some(burst))), start);
            let allowed = burst + size + size * 10_000 / refill;
            let moved = moved(&mut limiter, start, request, 10);
            prop_assert!(moved + 2 >= allowed);
            prop_assert!(moved <= allowed + request as u64);
        }

        #[test]
        fn no_setting_overflows(size: u64, refill: u64, burst: Option<u64>, request: u32) {
            let start = Instant::now();
            let mut limiter = Limiter::new(Some(&bandwidth(size, refill, burst)), start);
            prop_assert_eq!(limiter.blocked_until(start), None);
            limiter.charge(request as usize);
            let later = start + Duration::from_secs(1 << 30);
            prop_assert!(limiter.blocked_until(later).is_none_or(|until| until > later));
        }
    }

    #[test]
    fn idle_time_saves_no_more_than_one_bucket() {
        let start = Instant::now();
        let mut limiter = Limiter::new(Some(&bandwidth(1000, 1000, None)), start);
        let later = start + Duration::from_secs(3600);
        assert_eq!(moved(&mut limiter, later, 100, 1), 2000);
    }

    #[test]
    fn an_update_keeps_absent_buckets_and_removes_empty_ones() {
        let now = Instant::now();
        let mut limiter = Limiter::new(Some(&bandwidth(10, 1000, None)), now);
        limiter.charge(10);
        limiter.update(Some(&RateLimiter::default()), now);
        assert!(limiter.blocked_until(now).is_some());
        limiter.update(Some(&bandwidth(0, 0, None)), now);
        assert_eq!(limiter.blocked_until(now), None);
    }
}
