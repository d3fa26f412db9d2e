//! A mutated program, for a few instructions: alone, under the sanitizer, or through the timing
//! model.
#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use opentrn_collectives::Communicator;
use opentrn_fuzz::{members, mutate};
use opentrn_neff::{Neff, Tensor};
use opentrn_sanitize::Subject;
use opentrn_sim::{Options, Program};
use opentrn_timing::{Needs, Recorder, Report, Workload};

fuzz_target!(|input: &[u8]| {
    let Some(Ok(neff)) = members::package(input).map(|package| Neff::from_package(&package)) else {
        return;
    };
    if opentrn_fuzz::is_small(&neff) {
        exercise(
            &neff,
            input.iter().fold(0, |sum, &byte| sum.wrapping_add(byte)),
        );
    }
});

fn exercise(neff: &Neff, choice: u8) -> Option<()> {
    let workload = choice
        .is_multiple_of(4)
        .then(|| Workload::new(neff).ok())
        .flatten();
    if workload
        .as_ref()
        .is_some_and(|workload| workload.needs() == Needs::Nothing)
    {
        return Report::new(workload?)
            .ok()
            .map(|report| opentrn_fuzz::render(&report));
    }
    let program = Program::load(neff)
        .map_err(|refusal| opentrn_sanitize::of_refusal(&refusal))
        .ok()?;
    // One pattern has bytes that differ, so that a misplaced one shows.
    let byte = |n: usize| [0, 1, 0x30 + (n % 13) as u8, 0xff][usize::from(choice >> 6)];
    let filled = |tensor: &Tensor| Vec::from_iter((0..tensor.bytes()).map(byte));
    let inputs: Vec<_> = neff.inputs.iter().map(filled).collect();
    let mut outputs: Vec<_> = neff.outputs.iter().map(filled).collect();
    let inputs: Vec<&[u8]> = inputs.iter().map(|data| &data[..]).collect();
    let mut outputs: Vec<&mut [u8]> = outputs.iter_mut().map(|data| &mut data[..]).collect();
    let alone = Communicator::imagined(0, program.ranks(), Default::default());
    let schedule_seed = (choice & 4 != 0).then_some(choice.into());
    let options = Options {
        max_steps: 300,
        threads: 1,
        schedule_seed,
        peers: Some(&alone),
        ..Options::default()
    };
    if let Some(workload) = workload {
        let options = Options {
            registers_only: workload.needs() == Needs::Registers,
            schedule_seed: None,
            ..options
        };
        let mut recorder = Recorder::new(workload);
        program
            .run_observed(&inputs, &mut outputs, &options, Some(&mut recorder))
            .ok()?;
        opentrn_fuzz::render(&Report::new(recorder.finish().ok()?).ok()?);
    } else if choice % 4 == 1 {
        let subject = Subject::new(
            &program,
            &neff.inputs,
            &neff.outputs,
            &neff.origin.provenance,
        );
        let scope = opentrn_sanitize::Scope::All;
        let verdict = std::sync::OnceLock::new();
        let findings =
            opentrn_sanitize::check(&subject, &inputs, &mut outputs, &options, scope, &verdict)
                .ok()?
                .findings;
        let _ = (findings.to_string(), findings.to_json());
    } else {
        program.run(&inputs, &mut outputs, &options).ok()?;
    }
    Some(())
}

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(mutate::instructions, data, size, max_size, seed)
});
