//! A guest's output on its way to a terminal, which must get only text and colours.

use bellglass_core::text::terminal_filter::{TerminalFilter, is_text_and_colours};

use crate::Target;
use crate::input::{pieces, seed};

pub const TARGET: Target = Target {
    run,
    seeds,
    words: "\x1b[|\x1b]|\x1bP|\x1b_|\x1b\\|\x07|38;5;|48;2;|38:2:|m|\u{9b}|\u{202e}",
};

fn run(bytes: &[u8]) {
    let [style, output @ ..] = bytes else { return };
    let whole = TerminalFilter::default().push(output);
    assert!(is_text_and_colours(&whole));

    let mut filter = TerminalFilter::default();
    let in_pieces = String::from_iter(pieces(output, *style).map(|piece| filter.push(piece)));
    assert_eq!(in_pieces, whole);
}

fn seeds() -> Vec<Vec<u8>> {
    let outputs = [
        "\x1b[1;38;5;9mred\x1b[0m\r\n\té",
        "\x1b]52;c;aGk=\x07\x1bP$qm\x1b\\\x1b[6n\x1b[?1049h\u{9b}2J",
    ];
    Vec::from_iter(outputs.map(|output| seed(&[0], &[output])))
}
