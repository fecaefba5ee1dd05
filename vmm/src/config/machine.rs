//! The configuration of the guest's vCPUs, its memory and its boot source.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{CpuTemplate, Invalid, ensure, keywords, or_default};

/// The largest number of vCPUs that a guest can have.
pub const MAX_VCPUS: u8 = 32;
/// The largest size of guest memory, which is the most that KVM takes in one memory slot.
const MAX_MEMORY_MIB: u64 = (8 << 20) - 1;

keywords! {
    /// The kind of huge pages that back the guest's memory. `Explicit` takes them from hugetlbfs.
    #[derive(Default)]
    HugePages { #[default] None = "None", Transparent = "Transparent", Explicit = "2M" }
}

/// The guest's vCPUs and memory, which are the body of `PUT /machine-config`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Machine {
    pub vcpu_count: u8,
    pub mem_size_mib: u64,
    #[serde(default, deserialize_with = "or_default")]
    pub smt: bool,
    #[serde(
        default,
        deserialize_with = "or_default",
        skip_serializing_if = "CpuTemplate::is_none"
    )]
    pub cpu_template: CpuTemplate,
    #[serde(default, deserialize_with = "or_default")]
    pub track_dirty_pages: bool,
    #[serde(default, deserialize_with = "or_default")]
    pub huge_pages: HugePages,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            vcpu_count: 1,
            mem_size_mib: 128,
            smt: false,
            cpu_template: CpuTemplate::None,
            track_dirty_pages: false,
            huge_pages: HugePages::None,
        }
    }
}

impl Machine {
    /// Refuses a number of vCPUs or a size of memory that cannot be run.
    pub fn check(&self) -> Result<(), Invalid> {
        let Self { vcpu_count, mem_size_mib, .. } = self;
        ensure!(
            (1..=MAX_VCPUS).contains(vcpu_count),
            "vcpu_count is {vcpu_count}, but must be from 1 to {MAX_VCPUS}"
        );
        ensure!(
            !self.smt || *vcpu_count == 1 || vcpu_count.is_multiple_of(2),
            "vcpu_count is {vcpu_count}, but with smt it must be 1 or even"
        );
        ensure!(
            (1..=MAX_MEMORY_MIB).contains(mem_size_mib),
            "mem_size_mib is {mem_size_mib}, but must be from 1 to {MAX_MEMORY_MIB}"
        );
        ensure!(
            self.huge_pages == HugePages::None || mem_size_mib.is_multiple_of(2),
            "mem_size_mib is {mem_size_mib}, but with huge_pages it must be even"
        );
        Ok(())
    }
}

/// The body of `PATCH /machine-config`.
#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MachinePatch {
    pub vcpu_count: Option<u8>,
    pub mem_size_mib: Option<u64>,
    pub smt: Option<bool>,
    pub cpu_template: Option<CpuTemplate>,
    pub track_dirty_pages: Option<bool>,
    pub huge_pages: Option<HugePages>,
}

impl MachinePatch {
    /// Returns `machine` with the fields that this patch names replaced.
    pub fn applied_to(&self, machine: &Machine) -> Machine {
        Machine {
            vcpu_count: self.vcpu_count.unwrap_or(machine.vcpu_count),
            mem_size_mib: self.mem_size_mib.unwrap_or(machine.mem_size_mib),
            smt: self.smt.unwrap_or(machine.smt),
            cpu_template: self.cpu_template.unwrap_or(machine.cpu_template),
            track_dirty_pages: self.track_dirty_pages.unwrap_or(machine.track_dirty_pages),
            huge_pages: self.huge_pages.unwrap_or(machine.huge_pages),
        }
    }
}

/// The kernel to boot, which is the body of `PUT /boot-source`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BootSource {
    pub kernel_image_path: PathBuf,
    pub initrd_path: Option<PathBuf>,
    pub boot_args: Option<String>,
}
