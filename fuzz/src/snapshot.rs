//! The files that the VMM starts a guest from: state files, kernel images and memory layers.
//!
//! The `virtio` target restores devices from damaged state.

use std::io::Write;

use bellglass_vmm::internals::format::{self, Record, VERSION};
use bellglass_vmm::internals::memory::layer::Layer;
use bellglass_vmm::internals::memory::{self, MIB, PAGE};
use bellglass_vmm::internals::{Image, State};

use crate::Target;
use crate::api::{load_request, reread};
use crate::input::seed;

pub const TARGET: Target =
    Target { run, seeds, words: "null|true|[]|{}|-1|18446744073709551615|BGLSNAP\n|HdrS|Xen\0" };

const FIXTURE: &[u8] = include_bytes!("../../tests/fixtures/snapshot-v1/state");
const RAM: u64 = 4 * MIB;

/// Reads the first byte as a choice of a raw state file, of JSON that is wrapped in a valid record
/// and then corrupted, of a kernel, or of the start of a layer. The second byte picks the place to corrupt.
fn run(bytes: &[u8]) {
    let [mode, place, rest @ ..] = bytes else { return };
    match mode % 4 {
        0 => state_file(rest),
        1 => {
            let mut file = record(rest);
            state_file(&file);
            let place = usize::from(*place) * 257 % file.len();
            file[place] ^= 1 << (mode % 8);
            assert!(format::split(&file).is_err(), "a changed file was taken");
        }
        2 => kernel(rest),
        _ => layer(rest, (*place).into()),
    }
}

fn record(json: &[u8]) -> Vec<u8> {
    let words = [VERSION, json.len() as u32].map(u32::to_le_bytes);
    let checked = [b"BGLSNAP\n", words.as_flattened(), json].concat();
    [&checked[..], &crc32fast::hash(&checked).to_le_bytes()].concat()
}

fn state_file(bytes: &[u8]) {
    let Ok(records) = format::split(bytes) else { return };
    assert!(records.iter().map(Record::to_bytes).collect::<Vec<_>>().concat() == bytes);
    for state in records.iter().flat_map(Record::parse::<State>) {
        let mut state = reread(state);
        if state.config.machine.check().is_ok() {
            assert_eq!(state.memory_size() / MIB, state.config.machine.mem_size_mib);
        }
        let _ = state.config.adapt(&serde_json::from_value(load_request()).unwrap());
    }
}

fn kernel(bytes: &[u8]) {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    let Ok(image) = Image::inspect(&file) else { return };
    let end = image.end;
    assert!(MIB <= image.filled.start && image.filled.end <= end);
    if end <= RAM
        && let Ok((entry, _)) = image.load(&memory::for_tests(std::slice::from_ref(&(0..RAM))))
    {
        assert!((MIB..end).contains(&entry));
    }
}

/// Loads a layer that starts with `bytes` and is this many pages long.
fn layer(bytes: &[u8], pages: u64) {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file.set_len(pages * PAGE).unwrap();
    let Ok(layer) = Layer::open(file) else { return };
    let loaded = layer.load(&memory::for_tests(std::slice::from_ref(&(0..RAM)))).unwrap();
    let runs = Vec::from_iter(loaded.mapped.into_iter().chain(loaded.copied));
    assert!(runs.iter().all(|run| run.end <= RAM.min(layer.memory_size)));
    assert!(runs.iter().map(|run| run.end - run.start).sum::<u64>() < pages * PAGE);
}

/// Little-endian fields, each at its offset.
fn image(len: usize, fields: &[(usize, u64)]) -> Vec<u8> {
    let mut image = vec![0; len];
    for &(offset, value) in fields {
        image[offset..offset + 8].copy_from_slice(&value.to_le_bytes());
    }
    image
}

fn seeds() -> Vec<Vec<u8>> {
    let header = [(0, 0x1_0102_464c_457f), (16, 0x3e_0002), (24, MIB), (32, 64), (54, 0x2_0038)];
    let load = [(64, 1), (72, 176), (88, MIB), (96, 16), (104, 4096)];
    let pvh_note =
        [(120, 4), (128, 176), (152, 20), (176, 0x4_0000_0004), (184, 0x6e_6558_0000_0012)];
    let elf = image(200, &[&header[..], &load, &pvh_note, &[(192, MIB)]].concat());
    let setup = [(0x1f1, 0x2100_0001), (0x202, 0x020f_5372_6448), (0x211, 1), (0x236, 1)];
    let bzimage = image(0x610, &[&setup[..], &[(0x258, 2 * MIB), (0x260, MIB)]].concat());

    let layer_header = [(0, u64::from_le_bytes(*b"BGLLAYR\n")), (8, 0x2_0000_0001), (16, RAM)];
    let layer_runs = [(56, 0), (64, PAGE), (72, MIB), (80, 16 * PAGE)];
    let layer = image(88, &[&layer_header[..], &layer_runs].concat());

    // Most of a real state is hexadecimal, where mutations would be wasted.
    let json = str::from_utf8(&FIXTURE[16..FIXTURE.len() - 4]).unwrap();
    let is_hex = |text: &str| text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let texts =
        json.split('"').map(|text| if is_hex(text) { &text[..text.len().min(2)] } else { text });
    let json = Vec::from_iter(texts).join("\"");
    vec![
        seed(&[0, 0], &[record(b"{}").repeat(2)]),
        seed(&[1, 0], &[json]),
        seed(&[2, 0], &[elf]),
        seed(&[2, 0], &[bzimage]),
        seed(&[3, 18], &[layer]),
    ]
}
