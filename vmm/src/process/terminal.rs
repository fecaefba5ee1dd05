//! The terminal on standard input, which is the guest's while it runs.

use std::sync::OnceLock;

use rustix::stdio::stdin;
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcgetpgrp, tcsetattr};

static ORIGINAL: OnceLock<Termios> = OnceLock::new();

/// Whether standard input is a terminal that belongs to another job. Using it would stop us.
pub fn is_someone_elses() -> bool {
    tcgetpgrp(stdin()).is_ok_and(|owner| owner != rustix::process::getpgrp())
}

/// Passes every key to the guest, Ctrl-C included. Does nothing if there is no terminal.
pub fn take_over() {
    let Ok(mut settings) = tcgetattr(stdin()) else { return };
    ORIGINAL.get_or_init(|| settings.clone());
    settings.local_modes -= LocalModes::ICANON | LocalModes::ECHO | LocalModes::ISIG;
    if let Err(error) = tcsetattr(stdin(), OptionalActions::Now, &settings) {
        log::warn!("cannot put the terminal into raw mode: {error}");
    }
}

pub fn give_back() {
    if let Some(settings) = ORIGINAL.get() {
        let _ = tcsetattr(stdin(), OptionalActions::Now, settings);
    }
}
