//! safetensors, the index of its shards, npy and npz.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use opentrn_fuzz::mutate;

fuzz_target!(|input: &[u8]| {
    if opentrn_tensors::shards::is_index(input) {
        let shards = opentrn_tensors::shards::parse_index("in/index.json".as_ref(), input)
            .unwrap_or_default();
        assert!(shards.iter().all(|shard| shard.path.starts_with("in")));
    }
    for tensor in
        opentrn_tensors::parse("x.npy".as_ref(), input.to_vec().into()).unwrap_or_default()
    {
        if let Ok(data) = tensor.data() {
            let elements = tensor
                .shape()
                .iter()
                .fold(1usize, |product, &count| product.saturating_mul(count));
            assert_eq!(data.len(), elements * tensor.element_size());
        }
    }
});

/// Changes the text of an npy or safetensors header, and its length.
fn header(file: &mut Vec<u8>, rng: &mut fastrand::Rng) {
    let (at, start, length) = match file[..] {
        [0x93, _, _, _, _, _, 1, _, low, high, ..] => (8, 10, u16::from_le_bytes([low, high])),
        [low, high, 0, 0, ..] => (0, 8, u16::from_le_bytes([low, high])),
        _ => return mutate::bytes(file, rng),
    };
    let place = start..start + usize::from(length);
    let Some(mut text) = file
        .get(place.clone())
        .filter(|_| rng.bool())
        .map(<[u8]>::to_vec)
    else {
        return mutate::bytes(file, rng);
    };
    mutate::text(&mut text, rng);
    file[at..at + 2].copy_from_slice(&(text.len() as u16).to_le_bytes());
    file.splice(place, text);
}

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(header, data, size, max_size, seed)
});
