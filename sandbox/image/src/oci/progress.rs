//! Shows the progress of a download or an unpacking on standard error.

use bellglass_policy::Size;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Returns a bar for `len` bytes, which shows nothing if the caller `is_quiet`.
pub fn progress(title: String, len: u64, is_quiet: bool) -> ProgressBar {
    if is_quiet { ProgressBar::hidden() } else { transfer_bar(title, len) }
}

/// Returns a bar for `len` bytes, which is cleared when it is dropped. Where standard error cannot
/// show a bar, prints the title once instead.
fn transfer_bar(title: String, len: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} [{bar:20}] {bytes}/{total_bytes} {eta}");
    let bar = ProgressBar::new(len)
        .with_style(style.expect("the template is valid").progress_chars("=> "));
    if bar.is_hidden() {
        eprintln!("{title} ({})", Size(len));
    }
    bar.with_prefix(title).with_finish(ProgressFinish::AndClear)
}
