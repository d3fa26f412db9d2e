//! A trace, joined to the program that it holds and shown in every form.
#![no_main]

use fastrand::Rng;
use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use opentrn_fuzz::mutate;
use opentrn_timing::{Needs, Report, Trace, Workload};

const HEADER_BYTES: usize = 128;

fuzz_target!(|input: &[u8]| {
    let Ok(trace) = Trace::parse(input.to_vec().into()) else {
        return;
    };
    let Ok(workload) = Workload::new(&trace.program()) else {
        return;
    };
    if workload.needs() != Needs::Nothing {
        return drop(trace.join(&workload));
    }
    if let Ok(mut report) = Report::new(workload)
        && report.set_trace(&trace).is_ok()
    {
        opentrn_fuzz::render(&report);
    }
});

/// Changes the message, and its length in the header.
fn message(file: &mut Vec<u8>, rng: &mut Rng) {
    let length = file
        .get(1..)
        .and_then(|rest| rest.first_chunk())
        .map_or(0, |&length| u32::from_le_bytes(length));
    let place = HEADER_BYTES..HEADER_BYTES + length as usize;
    let Some(mut message) = file
        .get(place.clone())
        .filter(|_| rng.bool())
        .map(<[u8]>::to_vec)
    else {
        return mutate::bytes(file, rng);
    };
    mutate::proto(&mut message, rng);
    file[1..9].copy_from_slice(&(message.len() as u64).to_le_bytes());
    file.splice(place, message);
}

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(message, data, size, max_size, seed)
});
