//! Turns a fuzzer's bytes into sections, steps and values.
//!
//! Everything is read from the front, so that a mutation leaves the steps before it as they were.

use std::iter::from_fn;
use std::ops::Deref;
use std::sync::LazyLock;

use arbitrary::{Arbitrary, Result, Unstructured};
use bellglass_vmm::internals::pattern;
use memchr::memmem;

pub const SEPARATOR: &str = "<~>";
const MOST_STEPS: usize = 96;

/// There is at least one.
pub fn sections(bytes: &[u8]) -> Vec<&[u8]> {
    let mut start = 0;
    let ends = memmem::find_iter(bytes, SEPARATOR).chain([bytes.len()]);
    ends.map(|end| &bytes[std::mem::replace(&mut start, end + SEPARATOR.len())..end]).collect()
}

/// The selector bytes, and then the sections.
pub fn seed<T: AsRef<[u8]>>(selectors: &[u8], sections: &[T]) -> Vec<u8> {
    let sections = Vec::from_iter(sections.iter().map(T::as_ref));
    [selectors, &sections.join(SEPARATOR.as_bytes())].concat()
}

/// Seeds for a target to which any bytes are steps. Each first byte up to 16 has some.
pub fn noise() -> Vec<Vec<u8>> {
    let mut state = 1u64;
    let mut byte = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        Some((state >> 56) as u8)
    };
    (0..128)
        .map(|first| [first].into_iter().chain(from_fn(&mut byte).take(400)).collect())
        .collect()
}

/// A setting, and the steps to take under it.
pub fn script<'a, Setting: Arbitrary<'a>, Step: Arbitrary<'a>>(
    bytes: &'a [u8],
) -> (Setting, Vec<Step>) {
    let mut input = Unstructured::new(bytes);
    let setting = input.arbitrary().unwrap();
    let steps = from_fn(|| if input.is_empty() { None } else { input.arbitrary().ok() });
    (setting, steps.take(MOST_STEPS).collect())
}

/// Pieces of uneven lengths, none empty. `style` 0 cuts everywhere.
pub fn pieces(mut bytes: &[u8], style: u8) -> impl Iterator<Item = &[u8]> {
    let mut state = usize::from(style);
    from_fn(move || {
        state = (state * 75 + 74) % 65_537;
        let len = bytes.len().min(1 + state % (usize::from(style) + 1));
        bytes.split_off(..len).filter(|piece| !piece.is_empty())
    })
}

/// A stretch of one endless stream, so that any byte can be checked by its place alone.
pub fn stream_at(offset: usize, len: usize) -> &'static [u8] {
    const PERIOD: usize = 1 << 16;
    static STREAM: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(PERIOD).repeat(10));
    &STREAM[offset % PERIOD..][..len]
}

pub fn contains(text: &[u8], part: impl AsRef<[u8]>) -> bool {
    memmem::find(text, part.as_ref()).is_some()
}

pub fn pick<T>(choices: &[T], choice: u8) -> &T {
    &choices[usize::from(choice) % choices.len()]
}

/// Mostly small, and otherwise often near a power of two.
#[derive(Clone, Copy)]
pub struct Number(pub u64);

impl Number {
    pub fn below(self, limit: usize) -> usize {
        self.0 as usize % limit
    }
}

impl Arbitrary<'_> for Number {
    fn arbitrary(input: &mut Unstructured) -> Result<Self> {
        Ok(Self(match input.arbitrary::<u8>()? {
            small @ 0..128 => u64::from(small % 16),
            128..176 => input.arbitrary::<u8>()?.into(),
            176..208 => input.arbitrary::<u16>()?.into(),
            208..248 => {
                let (shift, nudge): (u8, i8) = input.arbitrary()?;
                let power = 1u64.checked_shl(u32::from(shift % 65)).unwrap_or(0);
                power.wrapping_add_signed(i64::from(nudge / 4))
            }
            248.. => input.arbitrary()?,
        }))
    }
}

/// Up to 255 bytes of the input itself.
#[derive(Clone, Copy)]
pub struct Bytes<'a>(pub &'a [u8]);

impl<'a> Arbitrary<'a> for Bytes<'a> {
    fn arbitrary(input: &mut Unstructured<'a>) -> Result<Self> {
        let len = input.arbitrary::<Number>()?.below(256);
        input.bytes(len.min(input.len())).map(Self)
    }
}

impl Deref for Bytes<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0
    }
}
