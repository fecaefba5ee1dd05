//! The daemon's page, in Chromium. The checks are in `page.js`.

use super::{against_a_daemon, node};
use crate::support::cli::home;
use crate::support::{BELLGLASS, program};

tests![long: the_page_shows_sandboxes_and_their_logs_live => 400];

/// Its screenshots stay in `target/tmp`, to be looked at.
fn the_page_shows_sandboxes_and_their_logs_live() {
    let mut node = node("page.js");
    node.env("BELLGLASS", program(BELLGLASS)).env("BELLGLASS_HOME", home());
    node.env("SCREENSHOTS", env!("CARGO_TARGET_TMPDIR"));
    against_a_daemon(node);
}
