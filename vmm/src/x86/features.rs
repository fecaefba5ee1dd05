//! What a guest may have come to rely on in its host's CPU, and so what any later host must have.

use serde::{Deserialize, Serialize};

use super::cpuid::Table;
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
            let lacking = bits & !host.get(leaf, subleaf, register);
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
}
