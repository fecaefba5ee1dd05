//! The i8042 PS/2 controller, with just enough of it and its keyboard to reset the machine and
//! press Ctrl-Alt-Del.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::bus::{BusDevice, InterruptLine, ShutdownReason, lock};
use crate::report::COUNTERS;

const DATA: u64 = 0;
const COMMAND: u64 = 4;

const READ_CONTROL: u8 = 0x20;
const WRITE_CONTROL: u8 = 0x60;
const TEST_MOUSE_PORT: u8 = 0xa9;
const SELF_TEST: u8 = 0xaa;
const READ_OUTPUT_PORT: u8 = 0xd0;
const WRITE_OUTPUT_PORT: u8 = 0xd1;
const MOUSE_LOOPBACK: u8 = 0xd3;
const RESET_CPU: u8 = 0xfe;

const IDENTIFY_KEYBOARD: u8 = 0xf2;
const RESET_KEYBOARD: u8 = 0xff;
const ACK: u8 = 0xfa;

const STATUS_HAS_DATA: u8 = 1;
const STATUS_UNLOCKED: u8 = 1 << 4;
const CONTROL_INTERRUPTS: u8 = 1;
const CONTROL_TESTED: u8 = 1 << 2;

/// The three keys going down and then up, in scan code set 2.
const CTRL_ALT_DEL: [u8; 11] = [0x14, 0x11, 0xe0, 0x71, 0xe0, 0xf0, 0x71, 0xf0, 0x11, 0xf0, 0x14];
const CAPACITY: usize = 64;

/// The error for keys that do not fit in the controller's buffer, because the guest does not read
/// it.
#[derive(Debug, thiserror::Error)]
#[error("the guest is not reading its keyboard; its kernel needs the i8042 and atkbd drivers")]
pub struct NotListening;

/// The keyboard controller device.
pub struct I8042 {
    state: Mutex<State>,
    line: Arc<dyn InterruptLine>,
}

/// The controller's registers and unread output, which a snapshot stores.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct State {
    control: u8,
    /// A command whose argument is the next data byte.
    pending: Option<u8>,
    output: VecDeque<u8>,
}

impl I8042 {
    /// Creates a controller that has passed its self test, with interrupts on.
    pub fn new(line: Arc<dyn InterruptLine>) -> Self {
        let control = CONTROL_INTERRUPTS | CONTROL_TESTED;
        Self { state: Mutex::new(State { control, pending: None, output: VecDeque::new() }), line }
    }

    /// Returns the state for a snapshot.
    pub fn save(&self) -> State {
        lock(&self.state).clone()
    }

    /// Replaces the state with a saved one.
    pub fn restore(&self, state: State) {
        *lock(&self.state) = state;
    }

    /// Sends the guest Ctrl-Alt-Del, which asks it to reboot.
    pub fn press_ctrl_alt_del(&self) -> Result<(), NotListening> {
        self.queue_output(&mut lock(&self.state), &CTRL_ALT_DEL)
    }

    /// Queues bytes from the keyboard for the guest, all of them or none.
    fn queue_output(&self, state: &mut State, bytes: &[u8]) -> Result<(), NotListening> {
        if state.output.len() + bytes.len() > CAPACITY {
            COUNTERS.i8042.error_count.increment();
            return Err(NotListening);
        }
        state.output.extend(bytes);
        self.interrupt_if_ready(state);
        Ok(())
    }

    /// Raises the interrupt if there is a byte to read and interrupts are on.
    fn interrupt_if_ready(&self, state: &State) {
        if state.control & CONTROL_INTERRUPTS != 0 && !state.output.is_empty() {
            self.line.pulse();
        }
    }
}

impl BusDevice for I8042 {
    fn read(&self, offset: u64, data: &mut [u8]) {
        let state = &mut *lock(&self.state);
        match (offset, data) {
            (DATA, [byte]) => {
                *byte = state.output.pop_front().unwrap_or(0);
                self.interrupt_if_ready(state);
            }
            (COMMAND, [byte]) => {
                *byte = STATUS_UNLOCKED | if state.output.is_empty() { 0 } else { STATUS_HAS_DATA };
            }
            _ => return COUNTERS.i8042.missed_read_count.increment(),
        }
        COUNTERS.i8042.read_count.increment();
    }

    fn write(&self, offset: u64, data: &[u8]) -> Option<ShutdownReason> {
        let (DATA | COMMAND, &[byte]) = (offset, data) else {
            COUNTERS.i8042.missed_write_count.increment();
            return None;
        };
        COUNTERS.i8042.write_count.increment();
        let state = &mut *lock(&self.state);
        match (offset, state.pending.take(), byte) {
            (COMMAND, _, RESET_CPU) => {
                COUNTERS.i8042.reset_count.increment();
                return Some(ShutdownReason::Reboot);
            }
            (COMMAND, _, READ_CONTROL) => state.output = [state.control].into(),
            (COMMAND, _, SELF_TEST) => state.output = [0x55].into(),
            // Prompt wrong answers say that there is no mouse. Silence would make Linux wait.
            (COMMAND, _, TEST_MOUSE_PORT | READ_OUTPUT_PORT) | (_, Some(MOUSE_LOOPBACK), _) => {
                state.output = [1].into();
            }
            (COMMAND, _, WRITE_CONTROL | WRITE_OUTPUT_PORT | MOUSE_LOOPBACK) => {
                state.pending = Some(byte)
            }
            (COMMAND, ..) | (_, Some(WRITE_OUTPUT_PORT), _) => {}
            (_, Some(_), _) => state.control = byte,
            (_, None, IDENTIFY_KEYBOARD) => _ = self.queue_output(state, &[ACK, 0xab, 0x83]),
            (_, None, RESET_KEYBOARD) => _ = self.queue_output(state, &[ACK, 0xaa]),
            (_, None, _) => _ = self.queue_output(state, &[ACK]),
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{CountingLine, seeded};

    fn drain(controller: &I8042) -> Vec<u8> {
        let read = |offset| {
            let mut byte = [0];
            controller.read(offset, &mut byte);
            byte[0]
        };
        std::iter::from_fn(|| (read(COMMAND) & STATUS_HAS_DATA != 0).then(|| read(DATA))).collect()
    }

    #[test]
    fn each_scan_code_comes_with_an_interrupt() {
        let line = Arc::new(CountingLine::default());
        let controller = I8042::new(line.clone());
        controller.press_ctrl_alt_del().unwrap();
        assert_eq!(drain(&controller), CTRL_ALT_DEL);
        assert_eq!(line.take(), CTRL_ALT_DEL.len());
    }

    #[test]
    fn keys_are_refused_once_the_buffer_is_full() {
        let controller = I8042::new(Arc::new(CountingLine::default()));
        for _ in 0..5 {
            controller.press_ctrl_alt_del().unwrap();
        }
        assert!(matches!(controller.press_ctrl_alt_del(), Err(NotListening)));
    }

    proptest! {
        #![proptest_config(seeded(128))]

        #[test]
        fn only_the_reset_command_resets_and_output_stays_bounded(
            writes in prop::collection::vec((0u64..5, any::<u8>()), 0..500),
        ) {
            let controller = I8042::new(Arc::new(CountingLine::default()));
            for (offset, byte) in writes {
                let resets = (offset, byte) == (COMMAND, RESET_CPU);
                prop_assert_eq!(controller.write(offset, &[byte]).is_some(), resets);
            }
            prop_assert!(drain(&controller).len() <= CAPACITY);
        }
    }
}
