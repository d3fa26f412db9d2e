//! An Xtensa ELF file: listed, admitted, and run for a few instructions.
#![no_main]

use libfuzzer_sys::fuzz_target;
use opentrn_xtensa::{Bytes, Call, Image, Library, Listing, Sbuf, Storage, Tensor, Window};

fuzz_target!(|input: &[u8]| {
    let Ok(image) = Image::parse(input) else {
        return;
    };
    let listing = Listing::new(&image);
    let _ = (
        listing.to_string(),
        listing.share(),
        image.admit(0, 1),
        image.admit(7, 8),
    );
    let Ok(library) = Library::load(input) else {
        return;
    };
    let mut memories = [vec![0; 128 * 64], vec![1; 256], vec![0; 256], vec![0; 256]];
    let mut windows = memories.iter_mut().zip(0..).map(|(bytes, memory)| Window {
        bytes: Bytes::Changing(std::cell::Cell::from_mut(&mut bytes[..]).as_slice_of_cells()),
        memory,
        start: 0,
    });
    let sbuf = Sbuf {
        window: windows.next().expect("four memories"),
        pitch: 64,
        partition_bytes: 64,
    };
    let shape = [64, 0, 0, 0, 0, 0, 0, 0];
    let tensor = |window| Tensor {
        storage: Storage::Hbm(window),
        dtype: 0x0a,
        element_bytes: 4,
        elements: 64,
        shape,
    };
    let tensors: Vec<_> = windows.map(tensor).collect();
    let _ = library.call(&Call {
        operator: library
            .operators()
            .next()
            .expect("a library has an operator"),
        payloads: &[],
        windows: &[],
        inputs: &tensors[..1],
        outputs: &tensors[1..2],
        scratch: Some(tensors[2]),
        sbuf,
        max_steps: 2000,
        seed: None,
        give_up: None,
        traced: input.len() % 2 == 1,
    });
});
