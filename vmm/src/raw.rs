//! A structure of the kernel's in a snapshot: its bytes in hexadecimal, less trailing zeroes.
//!
//! KVM's ABI fixes these layouts for good, so they need no mirror that could drift from them.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const DIGITS: &[u8; 16] = b"0123456789abcdef";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Raw<T>(pub T);

impl<T: IntoBytes + Immutable> Serialize for Raw<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = self.0.as_bytes();
        let used = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
        let halves = bytes[..used].iter().flat_map(|byte| [byte >> 4, byte & 15]);
        serializer.serialize_str(
            &halves.map(|half| char::from(DIGITS[usize::from(half)])).collect::<String>(),
        )
    }
}

impl<'de, T: IntoBytes + FromBytes> Deserialize<'de> for Raw<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let half = |digit: u8| match digit {
            b'0'..=b'9' => Ok(digit - b'0'),
            b'a'..=b'f' => Ok(digit - b'a' + 10),
            _ => Err(D::Error::custom("a structure is not in hexadecimal")),
        };
        let mut value = T::new_zeroed();
        let text = String::deserialize(deserializer)?;
        let (pairs, odd) = text.as_bytes().as_chunks();
        if pairs.len() > size_of::<T>() || !odd.is_empty() {
            return Err(D::Error::custom("a structure has the wrong length"));
        }
        for (byte, [high, low]) in value.as_mut_bytes().iter_mut().zip(pairs) {
            *byte = half(*high)? << 4 | half(*low)?;
        }
        Ok(Self(value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_survive_and_bad_text_is_refused() {
        let value = Raw([0u8, 0xab, 1, 0]);
        assert_eq!(serde_json::to_string(&value).unwrap(), "\"00ab01\"");
        assert_eq!(serde_json::from_str::<Raw<[u8; 4]>>("\"00ab01\"").unwrap(), value);
        for bad in ["\"0\"", "\"0g\"", "\"0000000000\"", "7"] {
            assert!(serde_json::from_str::<Raw<[u8; 4]>>(bad).is_err(), "{bad}");
        }
    }
}
