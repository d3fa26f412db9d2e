//! Xtensa code, such as bundles, listed and run as the body of an operator in a vendor's library.
//! That puts the firmware's functions, the windows and the DMA queues within its reach.
#![no_main]

use std::cell::Cell;

use libfuzzer_sys::fuzz_target;
use opentrn_xtensa::{
    Bytes, Call, Image, Library, Listing, Outcome, Sbuf, Storage, Tensor, Window, map,
};

/// What comes before the body. It leaves addresses in the registers, so that loads and stores work.
#[rustfmt::skip]
const OPENING: &[&[u8]] = &[
    // The entry point hands over the initialiser.
    b"\x36\x41\x00",                        // entry a1, 32
    b"\x54\x00\x84\x54\x10\x00",            // const16 a5, PRIVATE + 0x10
    b"\x59\x04",                            // s32i.n a5, a4, 0
    RETURN,
    b"f\0\0",
    // The initialiser registers the operator.
    b"\x36\x41\x00",                        // entry a1, 32
    b"\x88\x22",                            // l32i.n a8, a2, 8
    b"\xb4\x00\x84\xb4\x0d\x00",            // const16 a11, PRIVATE + 0x0d
    b"\xc4\x00\x84\xc4\x28\x00",            // const16 a12, PRIVATE + 0x28
    b"\xe0\x08\x00",                        // callx8 a8
    RETURN,
    b"\0\0",
    // The operator.
    b"\x36\x01\x10",                        // entry a1, 2048
    b"\x2d\x01\x3d\x01\x4d\x01\x5d\x01",    // mov.n a2 to a5, a1
    b"\x64\x10\x10\x64\x00\x00",            // const16 a6, the output
    b"\x74\x00\x80\x74\x00\x00",            // const16 a7, SBUF
    b"\x84\x08\x00\x84\x00\x00",            // const16 a8, DATA_RAM
];
/// `retw.n`.
const RETURN: &[u8] = b"\x1d\xf0";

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

fn run(body: &[u8]) -> Option<Outcome> {
    let file = wrapped(&[&OPENING.concat(), body, RETURN].concat());
    let image = Image::parse(&file).expect("the file is sound");
    let _ = Listing::new(&image).to_string();
    let memories = [(); 2].map(|()| vec![Cell::new(0); 128 * 256]);
    let window = |memory: usize| Window {
        bytes: Bytes::Changing(&memories[memory]),
        memory,
        start: 0,
    };
    let output = Tensor {
        storage: Storage::Hbm(window(1)),
        dtype: 0x0a,
        element_bytes: 4,
        elements: 128 * 64,
        shape: [128, 64, 0, 0, 0, 0, 0, 0],
    };
    let library = Library::load_vendors(&[&file]).ok()?;
    let outcome = library.call(&Call {
        operator: "f",
        outputs: &[output],
        inputs: &[],
        scratch: None,
        payloads: &[[1; 64]],
        windows: &[],
        sbuf: Sbuf {
            window: window(0),
            pitch: 256,
            partition_bytes: 256,
        },
        max_steps: 2000,
        seed: None,
        give_up: None,
        traced: body.len() % 2 == 1,
    });
    outcome.ok()
}

fuzz_target!(
    init: assert!(run(&[]).is_some_and(|outcome| outcome.stop.is_none()), "the opening is wrong"),
    |input: &[u8]| {
        run(input);
    }
);
