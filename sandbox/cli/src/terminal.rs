//! Reads the size of the user's terminal and puts it in raw mode, for a command that has `--tty`.

use std::io::{self, IsTerminal};

use bellglass_protocol::TerminalSize;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

/// Returns the terminal's size, or 24 rows of 80 columns if there is none.
pub fn size() -> TerminalSize {
    let sizes = [tcgetwinsize(io::stdout()), tcgetwinsize(io::stdin())];
    let size = sizes.into_iter().flatten().find(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or(TerminalSize { rows: 24, columns: 80 }, |size| TerminalSize {
        rows: size.ws_row,
        columns: size.ws_col,
    })
}

/// A guard that keeps the terminal in raw mode, in which every key goes to the guest as typed,
/// Ctrl-C included. Dropping the guard restores the terminal.
pub struct RawMode(Termios);

impl RawMode {
    /// Puts the terminal in raw mode. Returns `None` if standard input is not a terminal.
    pub fn enter() -> io::Result<Option<Self>> {
        if !io::stdin().is_terminal() {
            return Ok(None);
        }
        let saved = tcgetattr(io::stdin())?;
        let mut raw = saved.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Some(Self(saved)))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // This call fails only if the terminal has gone.
        let _ = tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}
