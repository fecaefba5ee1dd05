//! What a VMM costs in memory, apart from its guest's RAM.

use std::fs;

use anyhow::{Context, Result, ensure};

/// Guest RAM has no name in `smaps`, so it is taken to be the writable mappings of this size or
/// more. They must add up to the guest's RAM, or there is no answer.
const LARGE_KIB: u64 = 8 * 1024;

pub fn resident_beside_guest_kib(pid: u32, guest_mib: u32) -> Result<u64> {
    let smaps = fs::read_to_string(format!("/proc/{pid}/smaps")).context("cannot read smaps")?;
    count(&smaps, u64::from(guest_mib) * 1024)
}

fn count(smaps: &str, guest_kib: u64) -> Result<u64> {
    let (mut writable, mut size, mut large, mut beside) = (false, 0, 0, 0);
    for line in smaps.lines() {
        let mut words = line.split_whitespace();
        match words.next().zip(words.next()) {
            Some(("Size:", kib)) => size = kib.parse()?,
            Some(("Rss:", _)) if writable && size >= LARGE_KIB => large += size,
            Some(("Rss:", kib)) => beside += kib.parse::<u64>()?,
            Some((range, access)) if !range.ends_with(':') => writable = access.starts_with("rw"),
            _ => {}
        }
    }
    ensure!(
        large == guest_kib,
        "cannot tell guest RAM from the VMM's own: its large mappings are {large} KiB, not {guest_kib}"
    );
    Ok(beside)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mapping(access: &str, size: u64, resident: u64) -> String {
        format!("0-1 {access} 0 00:00 0\nSize: {size} kB\nRss: {resident} kB\nVmFlags: rd wr\n")
    }

    #[test]
    fn all_but_guest_ram_is_counted_and_a_large_heap_is_not_mistaken_for_it() {
        let ours =
            mapping("r-xp", 900, 700) + &mapping("rw-p", 132, 40) + &mapping("---p", 65404, 0);
        let smaps = ours + &mapping("rw-p", 131_072, 30_000);
        assert_eq!(count(&smaps, 131_072).unwrap(), 740);
        assert!(count(&(smaps + &mapping("rw-p", 9000, 9000)), 131_072).is_err());
    }
}
