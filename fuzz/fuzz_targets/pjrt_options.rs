//! A PJRT client's compile options, bare or in a serialised executable.
#![no_main]

use std::collections::HashSet;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use opentrn_fuzz::mutate;
use opentrn_pjrt::options::Source;

fuzz_target!(|input: &[u8]| {
    let source = Source::deserialise(input);
    if let Ok(source) = &source {
        assert_eq!(source.serialise(), input);
    }
    let Ok(options) = source.unwrap_or(Source::new(input, &[])).decode_options() else {
        return;
    };
    let ranks = options.replicas() * options.partitions();
    assert_eq!(options.devices.len(), ranks);
    assert_eq!(HashSet::<_>::from_iter(&options.devices).len(), ranks);
    options.assignment();
    options.partitioning(false);
});

fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(mutate::proto, data, size, max_size, seed)
});
