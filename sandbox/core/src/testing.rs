//! Provides helpers for the unit tests of the sandbox's crates.

use proptest::test_runner::{Config, RngSeed};

/// Returns the settings under which a property test tries the same cases every time.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
