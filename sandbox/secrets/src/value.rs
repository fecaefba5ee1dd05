//! The type that holds a secret's value in memory. The rest of the crate passes values only in it.

use std::fmt;
use std::sync::Arc;

use zeroize::Zeroizing;

/// The most bytes that a secret's value may have.
pub const MAX_VALUE_LEN: usize = 16 << 10;

/// A secret's value, with that secret's name. Its `Debug` form hides the bytes, so that it cannot
/// be printed by accident, and the bytes are zeroed when the last clone is dropped.
#[derive(Clone)]
pub struct Value(Arc<Inner>);

struct Inner {
    name: String,
    bytes: Zeroizing<Vec<u8>>,
}

impl Value {
    /// Makes a value of a secret called `TEST`.
    #[cfg(test)]
    pub(crate) fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self::named("TEST", bytes)
    }

    /// Makes a value of the secret `name`.
    pub fn named(name: &str, bytes: impl Into<Vec<u8>>) -> Self {
        Self(Arc::new(Inner { name: name.to_owned(), bytes: Zeroizing::new(bytes.into()) }))
    }

    /// Returns the name of the secret that this is a value of.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Returns the secret bytes.
    pub fn expose(&self) -> &[u8] {
        &self.0.bytes
    }

    /// Returns whether the value has a clone, as it does while it is granted.
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Value(..)")
    }
}
