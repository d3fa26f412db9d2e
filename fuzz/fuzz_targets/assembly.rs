//! Assembly. What assembles can be written, read and listed.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use opentrn_fuzz::mutate;
use opentrn_neff::Neff;

fuzz_target!(|input: &[u8]| {
    opentrn_asm::is_assembly(input);
    let Ok(neff) = opentrn_asm::assemble(input) else {
        return;
    };
    opentrn_asm::listing(&neff);
    if let Ok(package) = neff.to_package(&[]) {
        Neff::from_package(&package).expect("what we write can be read");
    }
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(mutate::text, data, size, max_size, seed)
});
