//! What a guest may have come to rely on in its host's CPU, and so what any later host must have.

use serde::{Deserialize, Serialize};

use super::cpuid::{Table, Vendor};
use crate::config::Register::{self, Eax, Ebx, Ecx, Edx};
use crate::config::{Invalid, ensure};

/// The registers whose every bit is a feature.
const FLAGS: [(u32, u32, Register); 11] = [
    (0x1, 0, Ecx),
    (0x1, 0, Edx),
    (0x7, 0, Ebx),
    (0x7, 0, Ecx),
    (0x7, 0, Edx),
    (0x7, 1, Eax),
    (0xd, 0, Eax),
    (0xd, 1, Eax),
    (0x8000_0001, 0, Ecx),
    (0x8000_0001, 0, Edx),
    (0x8000_0008, 0, Ebx),
];

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Features {
    vendor: String,
    /// A leaf, a subleaf, a register and its bits.
    flags: Vec<(u32, u32, Register, u32)>,
}

impl Features {
    /// What the guest was shown and the host really has. A template may hide one or feign another.
    pub(super) fn used(guest: &Table, host: &Table) -> Self {
        let common = |(leaf, subleaf, register)| {
            (
                leaf,
                subleaf,
                register,
                guest.get(leaf, subleaf, register) & host.get(leaf, subleaf, register),
            )
        };
        Self { vendor: vendor(host), flags: FLAGS.map(common).into() }
    }

    pub(super) fn check(&self, host: &Table) -> Result<(), Invalid> {
        let (then, now) = (&self.vendor, vendor(host));
        ensure!(
            *then == now,
            "the snapshot was taken on a {then:?} CPU, but this host's is {now:?}"
        );
        for &(leaf, subleaf, register, bits) in &self.flags {
            let lacking = bits & !offered(host, leaf, subleaf, register);
            ensure!(
                lacking == 0,
                "this host lacks a CPU feature that the guest was given: CPUID leaf {leaf:#x}, subleaf \
                 {subleaf}, {register:?} bits {lacking:#x}; restore on a like host, or hide the \
                 feature with a CPU template before booting"
            );
        }
        Ok(())
    }
}

/// The features in one register that a restored guest can use on this host.
fn offered(host: &Table, leaf: u32, subleaf: u32, register: Register) -> u32 {
    const SPEC_CTRL: u32 = 1 << 26;
    const AMD_IBPB_AND_IBRS: u32 = 1 << 12 | 1 << 14;
    let listed = host.get(leaf, subleaf, register);
    // Only older kernels list Intel's bit for these two on an AMD CPU. The MSRs are the same.
    let has_amds_bits = host.vendor() == Vendor::Amd
        && host.get(0x8000_0008, 0, Ebx) & AMD_IBPB_AND_IBRS == AMD_IBPB_AND_IBRS;
    match (leaf, subleaf, register) {
        (0x7, 0, Edx) if has_amds_bits => listed | SPEC_CTRL,
        _ => listed,
    }
}

fn vendor(table: &Table) -> String {
    let letters = [Ebx, Edx, Ecx].map(|register| table.get(0, 0, register).to_le_bytes());
    String::from_utf8_lossy(letters.as_flattened()).into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::x86::cpuid::tests::host;

    #[test]
    fn a_host_needs_what_the_guest_saw_and_the_first_host_had() {
        let with = |vendor, extended_features| {
            let mut table = host(vendor, 0, &[(7, 0)]);
            table.0[2].ebx = extended_features;
            table
        };
        let features = Features::used(&with(b"Genu", 0b0111), &with(b"Genu", 0b1110));
        assert_eq!(features.check(&with(b"Genu", 0b0110)), Ok(()));
        let error = features.check(&with(b"Genu", 0b1011)).unwrap_err().0;
        assert!(error.contains("leaf 0x7, subleaf 0, Ebx bits 0x4"), "{error}");
        assert!(features.check(&with(b"Auth", u32::MAX)).is_err());
    }

    #[test]
    fn an_amd_host_need_not_keep_listing_intels_bit_for_speculation_control() {
        let old_kernel = host(b"Auth", 0, &[(7, 0), (0x8000_0008, 0)]);
        let mut new_kernel = old_kernel.clone();
        new_kernel.0[2].edx &= !(1 << 26);
        assert_eq!(Features::used(&old_kernel, &old_kernel).check(&new_kernel), Ok(()));

        let [mut guest, mut without_ibrs] = [old_kernel.clone(), new_kernel];
        (guest.0[3].ebx, without_ibrs.0[3].ebx) = (0, 1 << 12);
        let error = Features::used(&guest, &old_kernel).check(&without_ibrs).unwrap_err().0;
        assert!(error.contains("leaf 0x7, subleaf 0, Edx bits 0x4000000"), "{error}");
    }
}
