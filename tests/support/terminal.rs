//! A pseudo-terminal to type on.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcgetattr, tcsetwinsize};

pub struct Terminal {
    keyboard: File,
    unread: String,
}

const FLAGS: OpenptFlags = OpenptFlags::RDWR.union(OpenptFlags::NOCTTY).union(OpenptFlags::CLOEXEC);

impl Terminal {
    pub fn open() -> Self {
        let keyboard = File::from(openpt(FLAGS).unwrap());
        unlockpt(&keyboard).unwrap();
        Self { keyboard, unread: String::new() }
    }

    /// Runs `command` in a session that has this terminal.
    pub fn spawn(&self, command: &Command) -> Child {
        let side = || ioctl_tiocgptpeer(&self.keyboard, FLAGS).unwrap();
        let mut setsid = Command::new("/usr/bin/setsid");
        setsid.arg("--ctty").arg(command.get_program()).args(command.get_args());
        setsid.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        setsid.stdin(side()).stdout(side()).stderr(side()).spawn().unwrap()
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.keyboard, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })
            .unwrap();
    }

    pub fn type_keys(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Reads up to the end of `text`.
    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        while !self.unread.contains(text) {
            let mut buffer = [0; 4096];
            let Ok(len @ 1..) = self.keyboard.read(&mut buffer) else {
                panic!("the terminal closed before it showed {text:?}");
            };
            let shown = String::from_utf8_lossy(&buffer[..len]);
            eprint!("{}", shown.replace('\x1b', "^["));
            self.unread += &shown;
        }
        self.unread = self.unread.split_once(text).unwrap().1.to_owned();
    }

    /// All its settings, in a form to compare.
    pub fn settings(&self) -> String {
        format!("{:?}", tcgetattr(&self.keyboard).unwrap())
    }
}
