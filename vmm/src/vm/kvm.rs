//! The calls that set a VM up in KVM: its memory slots, its interrupt controller, its ioeventfds
//! and its interrupt lines.

#![allow(unsafe_code, reason = "hands guest RAM to KVM")]

use std::ops::Range;
use std::os::fd::{AsFd, FromRawFd, IntoRawFd};
use std::sync::Arc;

use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_MEM_LOG_DIRTY_PAGES, KVM_MEM_READONLY, KVM_PMU_CAP_DISABLE, KVMIO,
    kvm_enable_cap, kvm_pre_fault_memory, kvm_userspace_memory_region,
};
use kvm_ioctls::{Cap, IoEventAddress, Kvm, NoDatamatch, VcpuFd, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::ioctl::{_IOC_READ, _IOC_WRITE, ioctl_expr, ioctl_with_mut_ref};

use super::{Error, failed_to};
use crate::bus::InterruptLine;
use crate::event_loop::EventFd;
use crate::memory::Memory;
use crate::virtio::RegisterPages;
use crate::x86::layout;

/// Opens `/dev/kvm`. The error says how to get access to it.
pub fn open() -> Result<Kvm, Error> {
    Kvm::new().map_err(|error| Error::OpenKvm {
        error,
        fix: match error.errno() {
            libc::EACCES => "add this user to the group that owns it, usually kvm",
            _ => "enable virtualisation on this host and load its KVM module",
        },
    })
}

/// Creates a VM with its memory and its interrupt controller.
///
/// Memory comes first: changing a slot waits out the SRCU grace period that registering any device,
/// the interrupt controller included, has started. That is milliseconds.
pub fn create(
    kvm: &Kvm,
    memory: &Memory,
    register_pages: &RegisterPages,
    log_dirty_pages: bool,
) -> Result<Arc<VmFd>, Error> {
    let vm = loop {
        match kvm.create_vm() {
            // A signal, or only a busy host, interrupts the call.
            Err(error) if error.errno() == libc::EINTR => {}
            result => break result.map_err(failed_to("create a VM"))?,
        }
    };
    disable_performance_counters(&vm)?;
    for (slot, region) in (0..).zip(memory.iter()) {
        let slot = kvm_userspace_memory_region {
            slot,
            flags: if log_dirty_pages { KVM_MEM_LOG_DIRTY_PAGES } else { 0 },
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
        };
        // SAFETY: `slot` spans exactly one mapping, and mappings never overlap. KVM writes to them
        // only once a vCPU has run, and `Vm::assemble` leaks a reference to `memory` before that.
        unsafe { vm.set_user_memory_region(slot) }
            .map_err(failed_to("give the guest its memory"))?;
    }
    show_register_pages(&vm, memory.num_regions(), register_pages)?;
    vm.set_tss_address(layout::KVM_TSS).map_err(failed_to("place the task segment"))?;
    vm.create_irq_chip().map_err(failed_to("create the interrupt controller"))?;
    Ok(Arc::new(vm))
}

/// Lets the guest read the virtio devices' registers without an exit, through the memory slot with the
/// number `slot`. Where KVM has no read-only slots, the reads reach the bus instead.
fn show_register_pages(vm: &VmFd, slot: usize, pages: &RegisterPages) -> Result<(), Error> {
    if !vm.check_extension(Cap::ReadonlyMem) {
        return Ok(());
    }
    let slot = kvm_userspace_memory_region {
        slot: u32::try_from(slot).expect("RAM has at most two regions"),
        flags: KVM_MEM_READONLY,
        guest_phys_addr: layout::VIRTIO_REGISTERS,
        memory_size: pages.mapping().size() as u64,
        userspace_addr: pages.mapping().as_ptr() as u64,
    };
    // SAFETY: `slot` spans exactly one mapping, in the gap that no RAM lies in. KVM reads it only once
    // a vCPU has run, and `Vm::assemble` leaks a reference to it before that.
    unsafe { vm.set_user_memory_region(slot) }.map_err(failed_to("map the devices' registers"))
}

/// Keeps the CPU's performance counters from the guest, since they help side channels and reach the
/// host's own code for them. The CPUID is not enough, because AMD's first four are always there.
fn disable_performance_counters(vm: &VmFd) -> Result<(), Error> {
    // KVM lacks the capability if it gives no guest any counters, and before Linux 5.18.
    if vm.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) <= 0 {
        return Ok(());
    }
    let args = [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0];
    vm.enable_cap(&kvm_enable_cap { cap: KVM_CAP_PMU_CAPABILITY, args, ..Default::default() })
        .map_err(failed_to("turn the performance counters off"))
}

/// Has KVM map `ranges` before the guest runs, which saves an exit for each page.
///
/// This needs Linux 6.11 and nested paging. Without them, the guest maps the pages as it comes to
/// them.
pub fn pre_fault(vcpu: &VcpuFd, mut ranges: Vec<Range<u64>>) {
    const SIZE: u32 = 64;
    const _: () = assert!(SIZE as usize == size_of::<kvm_pre_fault_memory>());
    let pre_fault_memory = ioctl_expr(_IOC_READ | _IOC_WRITE, KVMIO, 0xd5, SIZE);
    // Ranges that touch are joined, since each costs a call.
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, joined| {
        let touches = next.start <= joined.end;
        if touches {
            joined.end = joined.end.max(next.end);
        }
        touches
    });
    for Range { start, end } in ranges {
        let mut range =
            kvm_pre_fault_memory { gpa: start, size: end - start, ..Default::default() };
        // SAFETY: the request's number holds the size of `range`, which is all that KVM touches.
        if unsafe { ioctl_with_mut_ref(vcpu, pre_fault_memory, &mut range) } < 0 {
            return log::debug!("KVM maps no pages ahead: {}", std::io::Error::last_os_error());
        }
    }
}

/// Has KVM signal `event_fd` for a write of `value` to `address`, or for any write there, without
/// leaving the kernel.
pub fn register_ioeventfd(
    vm: &VmFd,
    address: u64,
    value: Option<u32>,
    event_fd: &EventFd,
) -> Result<(), Error> {
    let copy = event_fd.as_fd().try_clone_to_owned().map_err(failed_to("copy a descriptor"))?;
    // SAFETY: `copy` is an open eventfd, and its ownership moves.
    let event = unsafe { vmm_sys_util::eventfd::EventFd::from_raw_fd(copy.into_raw_fd()) };
    let address = IoEventAddress::Mmio(address);
    match value {
        Some(value) => vm.register_ioevent(&event, &address, value),
        None => vm.register_ioevent(&event, &address, NoDatamatch),
    }
    .map_err(failed_to("register an ioeventfd"))
}

/// Returns the interrupt line with the number `irq`.
pub fn line(vm: &Arc<VmFd>, irq: u8) -> Arc<dyn InterruptLine> {
    Arc::new(IrqPin { vm: vm.clone(), irq: irq.into() })
}

/// A pin of KVM's interrupt controller.
///
/// The pin is set directly rather than through an irqfd, which hands I/O APIC interrupts to a
/// kernel worker: a context switch for each, and one that may still be under way when the VM is
/// paused.
struct IrqPin {
    vm: Arc<VmFd>,
    irq: u32,
}

impl InterruptLine for IrqPin {
    fn pulse(&self) {
        for level in [true, false] {
            self.vm.set_irq_line(self.irq, level).expect("the interrupt controller exists");
        }
    }
}
