// SPDX-License-Identifier: GPL-2.0 OR Apache-2.0
/*
 * Keeps QEMU from delivering an interrupt to a KVM guest twice.
 *
 * When QEMU's VMRUN injects an interrupt, it leaves the vector behind as a pending exception. If
 * the emulator then pauses for a reason of its own before the guest's next exit, the guest gets the
 * interrupt again, even with interrupts masked, and may deadlock or reset. An exit clears the
 * vector. So we interrupt ourselves, and the guest exits before its handler's first instruction.
 */
#include <linux/kvm_host.h>
#include <linux/module.h>
#include <linux/tracepoint.h>
#include <asm/apic.h>

extern struct tracepoint __tracepoint_kvm_entry;

/* Interrupts are off from here until VMRUN. */
static void on_entry(void *unused, struct kvm_vcpu *vcpu, bool exits_anyway)
{
	if (vcpu->arch.interrupt.injected && !exits_anyway)
		__apic_send_IPI_self(POSTED_INTR_VECTOR); /* its handler does nothing */
}

static int __init attach(void)
{
	return tracepoint_probe_register(&__tracepoint_kvm_entry, on_entry, NULL);
}

module_init(attach);
MODULE_DESCRIPTION("Works around QEMU's repeated injection of interrupts");
MODULE_LICENSE("GPL and additional rights");
