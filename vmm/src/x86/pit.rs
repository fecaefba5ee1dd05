//! The 8254 interval timer, created only if a guest programs it.
//!
//! KVM's PIT costs a kernel thread and milliseconds to create and destroy, and Linux with kvmclock
//! and a TSC-deadline timer never uses it. Other guests hang without one. So these ports stand in
//! for it until the first real command, and KVM's own device takes them over from then on.

use std::sync::{Arc, OnceLock};

use kvm_bindings::{KVM_PIT_SPEAKER_DUMMY, kvm_pit_config, kvm_pit_state2};
use kvm_ioctls::VmFd;

use crate::bus::{BusDevice, ShutdownReason};
use crate::raw::Raw;

const COMMAND_OFFSET: u64 = 3;
/// The command that puts channel 0 in one-shot mode, which is how Linux silences a PIT that it does
/// not want.
const STOP: u8 = 0x30;

/// The timer's ports, which create KVM's PIT at the guest's first real command.
pub struct LazyPit {
    vm: Arc<VmFd>,
    /// Whether creating KVM's PIT worked, once that has been tried.
    created: OnceLock<bool>,
}

impl LazyPit {
    /// Creates the ports, without a PIT behind them.
    pub fn new(vm: Arc<VmFd>) -> Self {
        Self { vm, created: OnceLock::new() }
    }

    /// Returns the PIT's state, if there is a PIT.
    pub fn save(&self) -> Result<Option<Raw<kvm_pit_state2>>, kvm_ioctls::Error> {
        if self.created.get() != Some(&true) {
            return Ok(None);
        }
        Ok(Some(Raw(self.vm.get_pit2()?)))
    }

    /// Creates the PIT with its saved state, if the saved guest had one.
    pub fn restore(&self, state: Option<Raw<kvm_pit_state2>>) -> Result<(), kvm_ioctls::Error> {
        let Some(Raw(state)) = state else { return Ok(()) };
        self.create()?;
        self.created.get_or_init(|| true);
        self.vm.set_pit2(&state)
    }

    fn create(&self) -> Result<(), kvm_ioctls::Error> {
        self.vm.create_pit2(kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() })
    }

    /// Creates the timer as if it had received `command`.
    fn start(&self, command: u8) -> Result<(), kvm_ioctls::Error> {
        self.create()?;
        let mut state = self.vm.get_pit2()?;
        let channel = command >> 6;
        let access = command >> 4 & 3;
        let mode = command >> 1 & 7;
        // The other commands latch a count, and a new timer has none to offer.
        let Some(channel) = state.channels.get_mut(usize::from(channel)).filter(|_| access != 0)
        else {
            return Ok(());
        };
        channel.rw_mode = access;
        channel.read_state = access;
        channel.write_state = access;
        // Modes 6 and 7 are aliases of modes 2 and 3.
        channel.mode = if mode > 5 { mode - 4 } else { mode };
        channel.bcd = command & 1;
        // Port 0x61 has so far ignored the guest's attempt to let channel 2 count.
        channel.gate = 1;
        self.vm.set_pit2(&state)
    }
}

impl BusDevice for LazyPit {
    fn write(&self, offset: u64, data: &[u8]) -> Option<ShutdownReason> {
        if let (COMMAND_OFFSET, &[command]) = (offset, data)
            && command != STOP
        {
            self.created.get_or_init(|| {
                log::debug!("the guest uses the PIT");
                let started = self.start(command);
                if let Err(error) = &started {
                    log::error!("the guest needs a PIT, but KVM gives none: {error}");
                }
                started.is_ok()
            });
        }
        None
    }
}
