//! Shows a build's progress on standard error: a live line on a terminal, plain lines in a log.

use std::time::Duration;

use bellglass_core::text::printable;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The progress display of one step of a build.
pub struct Step {
    title: String,
    bar: ProgressBar,
}

impl Step {
    /// Starts showing a step. `lines` is about how many lines of output the step will give, if that
    /// is known.
    pub fn start(title: String, lines: Option<u64>) -> Self {
        let (bar, template) = match lines {
            Some(lines) => {
                (ProgressBar::new(lines), "{prefix} [{bar:20}] {percent}% {elapsed} {wide_msg}")
            }
            None => (ProgressBar::new_spinner(), "{prefix} {spinner} {elapsed} {wide_msg}"),
        };
        let style = ProgressStyle::with_template(template).expect("the templates are valid");
        let bar = bar
            .with_style(style.progress_chars("=> "))
            .with_prefix(title.clone())
            .with_finish(ProgressFinish::AndClear);
        if bar.is_hidden() {
            eprintln!("{title}");
        } else {
            bar.enable_steady_tick(Duration::from_millis(120));
        }
        Self { title, bar }
    }

    /// Shows `line` as the step's latest output.
    pub fn advance(&mut self, line: &str) {
        self.bar.set_message(printable(line.trim()));
        let Some(total) = self.bar.length() else { return };
        let done = self.bar.position() + 1;
        // The total is an estimate, so only finishing fills the bar.
        if done * 100 < total * 99 {
            self.bar.inc(1);
            // A log gets one line for each tenth of the work.
            if self.bar.is_hidden() && done * 10 % total < 10 {
                eprintln!("{}: {}%", self.title, done * 100 / total);
            }
        }
    }

    /// Ends the display of a step that has succeeded.
    pub fn finish(self) {
        self.bar.finish_and_clear();
        eprintln!("{}: done in {:.0} s", self.title, self.bar.elapsed().as_secs_f64());
    }
}
