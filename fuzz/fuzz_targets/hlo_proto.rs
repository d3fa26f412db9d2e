//! An `HloModuleProto`, through the verifier and the printer.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use opentrn_fuzz::mutate;

fuzz_target!(|input: &[u8]| {
    let _ = opentrn_hlo::read(input).map(|module| module.to_string());
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(mutate::proto, data, size, max_size, seed)
});
