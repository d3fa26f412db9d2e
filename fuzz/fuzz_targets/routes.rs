//! The fast path against the reference loop, bit for bit: with threads, in a shuffled order, at
//! each SIMD level, and replayed. An input is assembly text or a NEFF's members.
#![no_main]

#[allow(dead_code, reason = "only the tests count how programs end")]
#[path = "../../crates/sim/tests/routes/agree.rs"]
mod agree;
#[path = "../../crates/sim/tests/routes/programs.rs"]
mod programs;

use fastrand::Rng;
use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use opentrn_fuzz::{members, mutate};
use opentrn_neff::Neff;
use opentrn_sim::Program;

/// Enough for the longest of `programs`, with its three rounds.
const MAX_STEPS: u64 = 5000;

fuzz_target!(|input: &[u8]| {
    let neff = match members::package(input) {
        Some(package) => Neff::from_package(&package).ok(),
        None => assembled(input),
    };
    if let Some(neff) = neff.filter(opentrn_fuzz::is_small)
        && let Ok(program) = Program::load(&neff)
    {
        let seed = input.iter().map(|&byte| u64::from(byte)).sum();
        let levels = agree::available_levels();
        agree::routes(
            "the input",
            &neff,
            &program,
            &levels,
            MAX_STEPS,
            &mut Rng::with_seed(seed),
        );
    }
});

/// Through a file, which checks what the assembler leaves to the reader.
fn assembled(text: &[u8]) -> Option<Neff> {
    let neff = opentrn_asm::assemble(text).ok()?;
    Neff::from_package(&neff.to_package(&[]).ok()?).ok()
}

fn change(input: &mut Vec<u8>, rng: &mut Rng) {
    if rng.u8(..32) == 0 {
        *input = programs::any(rng).into_bytes();
    } else if members::split(input).is_some() {
        mutate::instructions(input, rng);
    } else {
        mutate::text(input, rng);
    }
}

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(change, data, size, max_size, seed)
});
