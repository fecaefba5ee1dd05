//! Audit logs: the verifier on a signed one that is tampered with, the views on any, and the
//! masking of URLs on any text.

mod forgery;
mod masks;
mod views;

use crate::Target;
use crate::input::{noise, seed};

pub const TARGET: Target = Target {
    run,
    seeds,
    words: "null|true|18446744073709551615|\\u001b|\\u202e|</script>|{\"base64\":\"/w==\"}|\
        9999-12-31T23:59:59Z|,\"hash\":\"|\",\"signature\":\"|sandbox.ended|\u{feff}",
};

/// The first byte of an input for the masks.
const MASKS: u8 = 5;

fn run(bytes: &[u8]) {
    match bytes {
        [MASKS, rest @ ..] => masks::run(rest),
        [mode, rest @ ..] if mode % 2 == 0 => forgery::run(rest),
        [mode, rest @ ..] => views::run(rest, mode & 2 != 0),
        [] => {}
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let forgeries = noise().into_iter().step_by(2).map(|seed| seed[..24].to_vec());
    views::logs()
        .flat_map(|log| [1, 3].map(|mode| seed(&[mode], &[&log])))
        .chain(forgeries)
        .chain([seed(&[MASKS], &["git clone https://u:p/q@example.com/r?a=b&c=d"])])
        .collect()
}
