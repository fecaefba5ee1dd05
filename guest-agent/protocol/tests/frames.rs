//! Tests of encoding and decoding frames.

use bellglass_protocol::*;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn decoder(bytes: &[u8]) -> Decoder {
    let mut decoder = Decoder::default();
    decoder.push(bytes);
    decoder
}

fn control() -> impl Strategy<Value = Control> {
    prop_oneof![
        vec(any::<u8>(), 0..300).prop_map(Control::Input),
        any::<i32>().prop_map(Control::Signal),
        any::<(u16, u16)>()
            .prop_map(|(rows, columns)| Control::Resize(TerminalSize { rows, columns })),
        Just(Control::InputEnd),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn messages_survive_being_cut_anywhere(sent in vec(control(), 0..20), cut in 1..400usize) {
        let stream: Vec<u8> = sent.iter().flat_map(|message| encode(message).unwrap()).collect();
        let mut decoder = Decoder::default();
        let mut received = Vec::<Control>::new();
        for piece in stream.chunks(cut) {
            decoder.push(piece);
            while let Some(message) = decoder.pop()? {
                received.push(message);
            }
        }
        prop_assert_eq!(received, sent);
    }

    #[test]
    fn arguments_need_not_be_text(argv in vec(vec(any::<u8>(), 0..20), 0..5)) {
        let request = Request::Exec(Exec::new(argv));
        prop_assert_eq!(decoder(&encode(&request)?).pop()?, Some(request));
    }

    #[test]
    fn any_whole_frame_is_a_message_or_an_error(tag in 0..9u8, rest in vec(any::<u8>(), 0..12)) {
        let header = [VERSION, u8::try_from(rest.len())? + 1, 0, 0, 0, tag];
        let frame = [&header[..], &rest].concat();
        prop_assert_ne!(decoder(&frame).pop::<Event>(), Ok(None));
        prop_assert_ne!(decoder(&frame).pop::<Greeting>(), Ok(None));
        prop_assert_ne!(decoder(&frame).pop::<Request>(), Ok(None));
    }
}

#[test]
fn the_wire_format_is_stable() {
    assert_eq!(encode(&Event::Stderr(b"hi".to_vec())).unwrap(), b"\x01\x04\0\0\0\x02\x02hi");
    assert_eq!(encode(&Event::Exited(Exit::Signal(9))).unwrap(), b"\x01\x03\0\0\0\x04\x01\x09");
    let request = Request::Exec(Exec::new(["ls"]));
    assert_eq!(encode(&request).unwrap(), b"\x01\x0a\0\0\0\0\x01\x02ls\0\0\0\0\0");
}

#[test]
fn a_bad_header_is_refused_before_its_body_arrives() {
    assert_eq!(decoder(&[2, 1, 0, 0, 0]).pop::<Event>(), Err(FrameError::Version(2)));
    assert_eq!(decoder(&[1, 0, 0, 16, 0]).pop::<Event>(), Ok(None));
    assert_eq!(decoder(&[1, 1, 0, 16, 0]).pop::<Event>(), Err(FrameError::TooLarge(MAX_BODY + 1)));
}

#[test]
fn a_body_must_be_exactly_one_message() {
    assert_eq!(decoder(&[1, 1, 0, 0, 0, 5]).pop(), Ok(Some(Event::Done)));
    assert_eq!(decoder(&[1, 2, 0, 0, 0, 5, 5]).pop::<Event>(), Err(FrameError::Malformed));
    let four_gib_of_output = [1, 6, 0, 0, 0, 1, 0xff, 0xff, 0xff, 0xff, 0x0f];
    assert_eq!(decoder(&four_gib_of_output).pop::<Event>(), Err(FrameError::Malformed));
}

#[test]
fn an_oversized_message_is_not_encoded() {
    assert!(matches!(encode(&Control::Input(vec![0; MAX_BODY])), Err(FrameError::TooLarge(_))));
}
