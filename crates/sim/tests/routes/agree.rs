//! One program on each route, planned and replayed. The fuzzer uses this too.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fastrand::Rng;
use opentrn_collectives::Communicator;
use opentrn_neff::Neff;
use opentrn_num::DType;
use opentrn_num::simd::Level;
use opentrn_sim::{Options, Program, RoundingStream, Route, Summary};

/// The outputs, and the summary or the error.
pub type Outcome = (Vec<Vec<u8>>, Result<Summary, String>);

/// What became of a program.
pub struct Ends {
    /// It ran to its end.
    pub is_finished: bool,
    /// A recording was replayed on its own inputs, and then on others.
    pub is_replayed: [bool; 2],
}

/// Each pair of bytes is a float of about 1, in bf16 and as the upper half of an fp32. Integers are
/// 0 or 1, which are good indices.
fn inputs(neff: &Neff, random: &mut Rng) -> Vec<Vec<u8>> {
    let mut data = |dtype: DType, bytes: usize| -> Vec<u8> {
        let size = dtype.size();
        let byte = |n: usize| match dtype.float_format() {
            Some(_) if n % 2 == 1 => 0x3e | random.u8(..) & 0x81,
            Some(_) => random.u8(..),
            None => u8::from(n.is_multiple_of(size) && random.bool()),
        };
        (0..bytes).map(byte).collect()
    };
    let inputs = neff.inputs.iter();
    inputs
        .map(|input| data(input.dtype, input.bytes()))
        .collect()
}

pub fn run(neff: &Neff, program: &Program, inputs: &[Vec<u8>], options: Options) -> Outcome {
    let is_stale = options.route != Route::Reference;
    let first_contents = |output: &opentrn_neff::Tensor| match output.alias {
        Some(input) => inputs[input].clone(),
        None => vec![if is_stale { 0x3f } else { 0xff }; output.bytes()],
    };
    let mut outputs = Vec::from_iter(neff.outputs.iter().map(first_contents));
    let stale = Vec::from_iter(
        neff.outputs
            .iter()
            .map(|each| is_stale && each.alias.is_none()),
    );
    let alone = Communicator::imagined(0, program.ranks(), Default::default());
    let options = Options {
        stale_outputs: &stale,
        peers: Some(&alone),
        ..options
    };
    let read = Vec::from_iter(inputs.iter().map(Vec::as_slice));
    let mut written = Vec::from_iter(outputs.iter_mut().map(Vec::as_mut_slice));
    let summary = program.run(&read, &mut written, &options);
    (outputs, summary.map_err(|error| error.to_string()))
}

pub fn is_replayed((_, end): &Outcome) -> bool {
    end.as_ref().is_ok_and(|summary| summary.is_replayed)
}

pub fn assert_same((outputs, end): &Outcome, expected: &Outcome, how: &str) {
    let instructions = |end: &Result<Summary, _>| end.clone().map(|summary| summary.instructions);
    assert_eq!(instructions(end), instructions(&expected.1), "{how}");
    for (n, (output, wanted)) in outputs.iter().zip(&expected.0).enumerate() {
        let differs = |at: &usize| output[*at] != wanted[*at];
        let first = (output != wanted).then(|| (0..output.len()).find(differs));
        assert_eq!(first, None, "a byte of output {n} differs: {how}");
    }
}

/// Interrupts a run once it has asked `patience` times. It has to leave what the reference does
/// after as many instructions. Returns whether it stopped before its end.
pub fn interrupt(
    (name, neff, program): (&str, &Neff, &Program),
    inputs: &[Vec<u8>],
    options: Options,
    patience: usize,
) -> bool {
    let asked = AtomicUsize::new(0);
    let interrupted = Options {
        give_up: Some(&|| asked.fetch_add(1, Relaxed) >= patience),
        ..options
    };
    let outcome = run(neff, program, inputs, interrupted);
    let message = outcome.1.as_ref().err();
    let steps = message.and_then(|message| {
        let (_, rest) = message.split_once("was stopped after ")?;
        rest.split(' ').next()?.parse().ok()
    });
    let reference = Options {
        route: Route::Reference,
        max_steps: steps.unwrap_or(options.max_steps),
        ..options
    };
    let mut expected = run(neff, program, inputs, reference);
    if steps.is_some() {
        expected.1 = outcome.1.clone();
    }
    assert_same(&outcome, &expected, &format!("{name}, interrupted"));
    steps.is_some()
}

pub fn routes(
    name: &str,
    neff: &Neff,
    program: &Program,
    levels: &[Level],
    max_steps: u64,
    random: &mut Rng,
) -> Ends {
    let inputs = [(); 2].map(|()| inputs(neff, random));
    let stream = RoundingStream {
        seed: 1,
        execution: 0,
    };
    let reference = Options {
        route: Route::Reference,
        threads: 1,
        max_steps,
        stochastic_rounding: (random.usize(..8) == 0).then_some(stream),
        ..Options::default()
    };
    let expected = [0, 1].map(|n| run(neff, program, &inputs[n], reference));
    let routes = [
        (Route::Fast, 1),
        (Route::Fast, random.usize(2..6)),
        (Route::Shuffled(random.u64(..)), 1),
        (Route::Shuffled(random.u64(..)), random.usize(2..4)),
    ];
    let repeated = random.usize(..routes.len());
    let mut replays = [false; 2];
    for (number, (route, most_threads)) in routes.into_iter().enumerate() {
        // A program's first run is planned, and its second recorded.
        let program = Program::load(neff).expect("it has been loaded before");
        let turns: &[usize] = match number == repeated {
            true => &[0, 0, 0, 1, 0, 0],
            false => &[0],
        };
        for (turn, &n) in turns.iter().enumerate() {
            let simd = levels[random.usize(..levels.len())];
            let threads = match turn {
                0 | 1 => most_threads,
                _ => random.usize(1..=most_threads + 1),
            };
            let options = Options {
                route,
                threads,
                simd,
                ..reference
            };
            let simd = simd.name();
            let how = format!("{name}, {route:?} with {threads} threads and {simd}, turn {turn}");
            if turn == 5 {
                interrupt(
                    (&how, neff, &program),
                    &inputs[n],
                    options,
                    random.usize(..4),
                );
                continue;
            }
            let outcome = run(neff, &program, &inputs[n], options);
            assert_same(&outcome, &expected[n], &how);
            replays[n] |= is_replayed(&outcome);
        }
    }
    Ends {
        is_finished: expected[0].1.is_ok(),
        is_replayed: replays,
    }
}

pub fn available_levels() -> Vec<Level> {
    let levels = Level::ALL.iter().copied();
    levels.filter(|level| level.is_available()).collect()
}
