//! Shows on standard error how far a plan has got: a bar on a terminal, plain lines in a log.
//!
//! Nothing here draws by itself, so nothing is drawn while a run is being timed.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// The progress bar of a run.
pub struct Progress(ProgressBar);

impl Progress {
    /// Starts a bar for that many samples.
    pub fn start(samples: u64) -> Self {
        let style = ProgressStyle::with_template("[{bar:24}] {pos}/{len} {elapsed} {wide_msg}")
            .expect("the template is valid")
            .progress_chars("=> ");
        let bar = ProgressBar::new(samples).with_style(style).with_finish(ProgressFinish::AndClear);
        bar.set_message("starting");
        Self(bar)
    }

    /// Shows that `batch` has begun.
    pub fn begin(&self, batch: String) {
        let Self(bar) = self;
        if bar.is_hidden() {
            eprintln!("[{}/{}] {batch}", bar.position(), bar.length().unwrap_or_default());
        }
        bar.set_message(batch);
    }

    /// Redraws the bar, to show that the run is alive.
    pub fn tick(&self) {
        self.0.tick();
    }

    /// Counts one more sample.
    pub fn advance(&self) {
        self.0.inc(1);
    }
}
