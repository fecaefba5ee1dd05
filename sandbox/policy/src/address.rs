//! Tells the public internet's addresses from all others. No other module knows these ranges.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;

const METADATA: &str = "a cloud's metadata service";

/// The ranges that are not public. The first that holds an address counts. A metadata service is a
/// range of its own, so that listing the range around it does not open it.
const RANGES: &[(&str, &str)] = &[
    ("169.254.169.254/32", METADATA),
    ("169.254.170.2/32", METADATA),
    ("169.254.170.23/32", METADATA),
    ("168.63.129.16/32", METADATA),
    ("100.100.100.200/32", METADATA),
    ("192.0.0.192/32", METADATA),
    ("fd00:ec2::254/128", METADATA),
    ("fd00:ec2::23/128", METADATA),
    ("fd20:ce::254/128", METADATA),
    ("127.0.0.0/8", "a loopback address"),
    ("::1/128", "a loopback address"),
    ("169.254.0.0/16", "a link-local address"),
    ("fe80::/10", "a link-local address"),
    ("10.0.0.0/8", "a private address"),
    ("100.64.0.0/10", "a private address"),
    ("172.16.0.0/12", "a private address"),
    ("192.168.0.0/16", "a private address"),
    ("fc00::/7", "a private address"),
    ("0.0.0.0/8", "a reserved address"),
    ("192.0.0.0/24", "a reserved address"),
    ("198.18.0.0/15", "a reserved address"),
    ("224.0.0.0/3", "a reserved address"),
    ("2001::/23", "a reserved address"),
    ("::/3", "a reserved address"),
    ("4000::/2", "a reserved address"),
    ("8000::/1", "a reserved address"),
];

/// The range of an address that is not public. It is the widest block that counts as listing the
/// address.
pub struct SpecialRange {
    pub range: IpNet,
    /// What kind of address it is, in words for a denial.
    pub what: &'static str,
}

/// Returns the special range of an address, or `None` if it is public. `address` must be
/// [`unwrapped`].
pub fn classify(address: IpAddr) -> Option<SpecialRange> {
    let parse =
        |&(range, what): &(&str, _)| SpecialRange { range: range.parse().expect("a block"), what };
    RANGES.iter().map(parse).find(|special| special.range.contains(&address))
}

/// Returns the IPv4 address that a packet to `address` would end up at, or else `address` itself.
pub fn unwrapped(address: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = address else { return address };
    let embedded = match v6.segments() {
        [0, 0, 0, 0, 0, 0, 0, 0 | 1] => return address,
        // These are the compatible, mapped, translated, NAT64 and 6to4 forms.
        [0, 0, 0, 0, 0, 0 | 0xffff, high, low]
        | [0, 0, 0, 0, 0xffff, 0, high, low]
        | [0x64, 0xff9b, 0, 0, 0, 0, high, low]
        | [0x2002, high, low, ..] => u32::from(high) << 16 | u32::from(low),
        _ => return address,
    };
    Ipv4Addr::from_bits(embedded).into()
}
