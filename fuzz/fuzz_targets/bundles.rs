//! Xtensa code, such as bundles, listed and run as the entry point of a vendor's library. That puts
//! the firmware's functions, the windows and the DMA queues within its reach.
#![no_main]

use libfuzzer_sys::fuzz_target;
use opentrn_xtensa::{Bytes, Call, Image, Library, Listing, Sbuf, Window, map};

/// An ELF file of one segment.
fn wrapped(code: &[u8]) -> Vec<u8> {
    let start = map::PRIVATE;
    let size = code.len() as u32;
    let identity = [u32::from_le_bytes(*b"\x7fELF"), 0x01_0101, 0, 0];
    let header = [
        94 << 16 | 2,
        1,
        start,
        52,
        0,
        0,
        32 << 16 | 52,
        40 << 16 | 1,
        0,
    ];
    let segment = [1, 84, start, start, size, size, 7, 1];
    let words = identity.into_iter().chain(header).chain(segment);
    words
        .flat_map(u32::to_le_bytes)
        .chain(code.iter().copied())
        .collect()
}

fuzz_target!(|input: &[u8]| {
    let file = wrapped(input);
    let image = Image::parse(&file).expect("the file is sound");
    let _ = Listing::new(&image).to_string();
    let Ok(library) = Library::load_vendors(&[&file]) else {
        return;
    };
    let cells = vec![std::cell::Cell::new(0); 128 * 64];
    let window = Window {
        bytes: Bytes::Changing(&cells),
        memory: 0,
        start: 0,
    };
    let _ = library.call(&Call {
        operator: "f",
        outputs: &[],
        inputs: &[],
        scratch: None,
        payloads: &[[1; 64]],
        windows: &[],
        sbuf: Sbuf {
            window,
            pitch: 64,
            partition_bytes: 64,
        },
        max_steps: 2000,
        seed: None,
        give_up: None,
        traced: input.len() % 2 == 1,
    });
});
