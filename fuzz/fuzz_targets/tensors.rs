//! safetensors, npy and npz.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use opentrn_fuzz::mutate;

fuzz_target!(|input: &[u8]| {
    let tensors = opentrn_tensors::parse("x.npy".as_ref(), input.to_vec().into());
    tensors.iter().flatten().for_each(opentrn_fuzz::check_size);
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(mutate::tensors, data, size, max_size, seed)
});
