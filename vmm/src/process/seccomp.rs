//! The system calls that each kind of thread may make. Any other ends the process with code 148.

use kvm_bindings::*;
use libc::*;

use super::bpf::Allow::{self, Any, With, Without};
use super::bpf::compile;

/// The kind of a thread, which decides the system calls that it may make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Main,
    Api,
    Vcpu,
    Disk,
}

/// Builds the number of a KVM ioctl, which holds a direction and the size of the argument `T`.
const fn kvm<T>(direction: u64, number: u64) -> u64 {
    direction << 30 | (size_of::<T>() as u64) << 16 | 0xae << 8 | number
}
const IOC_WRITE: u64 = 1;
const IOC_READ: u64 = 2;

const KVM_GET_DIRTY_LOG: u64 = kvm::<kvm_dirty_log>(IOC_WRITE, 0x42);
const KVM_IRQ_LINE: u64 = kvm::<kvm_irq_level>(IOC_WRITE, 0x61);
const KVM_GET_IRQCHIP: u64 = kvm::<kvm_irqchip>(IOC_WRITE | IOC_READ, 0x62);
const KVM_CREATE_PIT2: u64 = kvm::<kvm_pit_config>(IOC_WRITE, 0x77);
const KVM_GET_CLOCK: u64 = kvm::<kvm_clock_data>(IOC_READ, 0x7c);
const KVM_RUN: u64 = kvm::<()>(0, 0x80);
const KVM_GET_REGS: u64 = kvm::<kvm_regs>(IOC_READ, 0x81);
const KVM_GET_SREGS: u64 = kvm::<kvm_sregs>(IOC_READ, 0x83);
const KVM_GET_MSRS: u64 = kvm::<kvm_msrs>(IOC_WRITE | IOC_READ, 0x88);
const KVM_GET_LAPIC: u64 = kvm::<kvm_lapic_state>(IOC_READ, 0x8e);
const KVM_GET_CPUID2: u64 = kvm::<kvm_cpuid2>(IOC_WRITE | IOC_READ, 0x91);
const KVM_GET_MP_STATE: u64 = kvm::<kvm_mp_state>(IOC_READ, 0x98);
const KVM_GET_PIT2: u64 = kvm::<kvm_pit_state2>(IOC_READ, 0x9f);
const KVM_GET_VCPU_EVENTS: u64 = kvm::<kvm_vcpu_events>(IOC_READ, 0x9f);
const KVM_SET_PIT2: u64 = kvm::<kvm_pit_state2>(IOC_WRITE, 0xa0);
const KVM_GET_DEBUGREGS: u64 = kvm::<kvm_debugregs>(IOC_READ, 0xa1);
const KVM_GET_TSC_KHZ: u64 = kvm::<()>(0, 0xa3);
const KVM_GET_XSAVE: u64 = kvm::<kvm_xsave>(IOC_READ, 0xa4);
const KVM_GET_XCRS: u64 = kvm::<kvm_xcrs>(IOC_READ, 0xa6);
const KVM_KVMCLOCK_CTRL: u64 = kvm::<()>(0, 0xad);

const EVERY_THREAD: &[Allow] = &[
    // These serve locks, channels and time.
    Any(SYS_futex),
    Any(SYS_sched_yield),
    Any(SYS_clock_gettime),
    Any(SYS_restart_syscall),
    // These serve the allocator. Nothing new may become executable.
    Any(SYS_brk),
    Without(SYS_mmap, 2, PROT_EXEC),
    Any(SYS_mremap),
    Any(SYS_munmap),
    With(SYS_madvise, 2, &[MADV_DONTNEED as u64]),
    // These serve eventfds, logs and metrics.
    Any(SYS_write),
    Any(SYS_ppoll),
    // These drop a descriptor, which a debug build checks first.
    Any(SYS_close),
    With(SYS_fcntl, 1, &[F_GETFD as u64]),
    // Any thread may take a fatal signal, restore the terminal and end the process.
    Any(SYS_rt_sigaction),
    Any(SYS_rt_sigprocmask),
    Any(SYS_rt_sigreturn),
    Any(SYS_getpid),
    Any(SYS_gettid),
    With(SYS_ioctl, 1, &[TCSETS, TCSETS2]),
    Any(SYS_exit),
    Any(SYS_exit_group),
];

const MAIN: &[Allow] = &[
    // These serve the event loop.
    Any(SYS_epoll_wait),
    Any(SYS_epoll_ctl),
    Any(SYS_timerfd_settime),
    With(SYS_ioctl, 1, &[KVM_IRQ_LINE]),
    // These move the devices' data.
    Any(SYS_read),
    Any(SYS_preadv2),
    Any(SYS_pwritev2),
    Any(SYS_getrandom),
    // These serve the Unix sockets of vsock and of the socket NIC.
    With(SYS_socket, 0, &[AF_UNIX as u64]),
    Any(SYS_connect),
    Any(SYS_accept4),
    Any(SYS_recvfrom),
    Any(SYS_sendto),
    Any(SYS_writev),
    Any(SYS_shutdown),
    // These open the new file when a drive is replaced.
    Any(SYS_openat),
    Any(SYS_statx),
    // Where a container blocks `statx`, an older C library uses the first of these and a newer the second.
    Any(SYS_newfstatat),
    Any(SYS_fstat),
    Any(SYS_fstatfs),
    Any(SYS_lseek),
    // These write snapshots.
    With(SYS_ioctl, 1, &[KVM_GET_DIRTY_LOG, KVM_GET_IRQCHIP, KVM_GET_CLOCK, KVM_GET_PIT2]),
    Any(SYS_mincore),
    With(SYS_madvise, 2, &[MADV_COLLAPSE as u64]),
    Any(SYS_sysinfo),
    Any(SYS_readlink),
    Any(SYS_pread64),
    Any(SYS_pwrite64),
    Any(SYS_ftruncate),
    Any(SYS_fsync),
    Any(SYS_fdatasync),
    Any(SYS_rename),
    Any(SYS_unlink),
];

const API: &[Allow] = &[
    Any(SYS_epoll_wait),
    Any(SYS_epoll_ctl),
    Any(SYS_accept4),
    Any(SYS_recvfrom),
    Any(SYS_sendto),
];

const VCPU: &[Allow] = &[
    With(SYS_ioctl, 1, &[KVM_RUN, KVM_IRQ_LINE, KVM_KVMCLOCK_CTRL]),
    With(SYS_ioctl, 1, &[KVM_CREATE_PIT2, KVM_GET_PIT2, KVM_SET_PIT2]),
    // These save the vCPU for a snapshot.
    With(
        SYS_ioctl,
        1,
        &[KVM_GET_REGS, KVM_GET_SREGS, KVM_GET_XSAVE, KVM_GET_XCRS, KVM_GET_DEBUGREGS],
    ),
    With(SYS_ioctl, 1, &[KVM_GET_MSRS, KVM_GET_CPUID2, KVM_GET_TSC_KHZ]),
    With(SYS_ioctl, 1, &[KVM_GET_LAPIC, KVM_GET_MP_STATE, KVM_GET_VCPU_EVENTS]),
    // A driver's features take effect on the thread that wrote them.
    With(SYS_ioctl, 1, &[TUNSETOFFLOAD]),
];

const DISK: &[Allow] =
    &[Any(SYS_preadv2), Any(SYS_pwritev2), Any(SYS_fdatasync), Any(SYS_fallocate)];

/// Puts the calling thread behind the filter of its role, for good.
pub fn install(role: Role) -> Result<(), seccompiler::Error> {
    let own = match role {
        Role::Main => MAIN,
        Role::Api => API,
        Role::Vcpu => VCPU,
        Role::Disk => DISK,
    };
    // Signals go to our own threads only: to pause a vCPU, or to die of SIGTERM.
    let pid = [std::process::id().into()];
    let rules = EVERY_THREAD.iter().chain(own).copied().chain([With(SYS_tgkill, 0, &pid)]);
    seccompiler::apply_filter(&compile(rules))
}
