//! The type that holds a secret's value in memory. The rest of the crate passes values only in it.

use std::fmt;
use std::sync::Arc;

use zeroize::Zeroizing;

/// The most bytes that a value may have.
pub const LONGEST: usize = 16 << 10;

/// A secret's value, with that secret's name. It cannot be printed by accident.
#[derive(Clone)]
pub struct Value(Arc<(String, Zeroizing<Vec<u8>>)>);

impl Value {
    #[cfg(test)]
    pub(crate) fn new(bytes: impl Into<Vec<u8>>) -> Self {
        Self::named("TEST", bytes)
    }

    pub fn named(name: &str, bytes: impl Into<Vec<u8>>) -> Self {
        Self(Arc::new((name.to_owned(), Zeroizing::new(bytes.into()))))
    }

    pub fn name(&self) -> &str {
        &self.0.0
    }

    pub fn expose(&self) -> &[u8] {
        &self.0.1
    }

    /// Whether it has a clone, as it does while it is granted.
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Value(..)")
    }
}
