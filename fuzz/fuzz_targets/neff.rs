//! A whole NEFF, or its bare members, as far as `inspect`, `disasm` and loading read it.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use opentrn_fuzz::{members, mutate};
use opentrn_neff::{Neff, Package};

fuzz_target!(|input: &[u8]| {
    let Some(package) = members::package(input).or_else(|| Package::parse(input).ok()) else {
        return;
    };
    let Ok(neff) = Neff::from_package(&package) else {
        return;
    };
    for (number, core) in neff.cores.iter().enumerate() {
        let _ = neff.origin.provenance.decode(number);
        core.activation_sets
            .iter()
            .for_each(|set| drop(set.functions()));
    }
    opentrn_asm::disassemble(&neff);
    let _ = (neff.to_package(&[]), opentrn_sim::Program::load(&neff));
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(mutate::manifests, data, size, max_size, seed)
});
