//! The types of everything that can be configured, in Firecracker's JSON shapes. The API and the
//! config file share them.
//!
//! Only checks that need nothing but the value itself are made here. [`crate::resources`] makes the
//! rest.

mod cpu;
mod devices;
mod file;
mod machine;
mod outputs;
mod snapshot;

pub use cpu::*;
pub use devices::*;
pub use file::*;
pub use machine::*;
pub use outputs::*;
pub use snapshot::*;

/// A value that is well formed but not allowed. The text names the field and the fix.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Returns an [`Invalid`] with the formatted message, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::config::Invalid(format!($($message)+)).into());
        }
    };
}
pub(crate) use ensure;

/// Declares an enum that is written as one of a few words, in any letter case.
macro_rules! keywords {
    ($(#[$attribute:meta])* $name:ident {
        $($(#[$variant_attribute:meta])* $variant:ident = $word:literal $(| $alias:literal)*),+ $(,)?
    }) => {
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
        #[serde(try_from = "String")]
        pub enum $name {
            $($(#[$variant_attribute])* #[serde(rename(serialize = $word))] $variant),+
        }

        impl TryFrom<String> for $name {
            type Error = $crate::config::Invalid;

            fn try_from(word: String) -> Result<Self, $crate::config::Invalid> {
                $(if [$word $(, $alias)*].iter().any(|known| known.eq_ignore_ascii_case(&word)) {
                    return Ok(Self::$variant);
                })+
                let known = [$($word),+].join(", ");
                Err($crate::config::Invalid(format!("{word:?} is not one of {known}")))
            }
        }
    };
}
pub(crate) use keywords;

/// Reads `null` like an absent field.
fn or_default<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    T: serde::Deserialize<'de> + Default,
{
    serde::Deserialize::deserialize(deserializer).map(Option::unwrap_or_default)
}
