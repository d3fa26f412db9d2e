//! Compiled kernels run on the emulator, against a plain interpreter of the IR and against f64.

mod accumulators;
mod activation;
mod files;
mod interpreter;
mod modules;
mod random;

use opentrn_backend::ir::Kernel;
use opentrn_backend::{Compiled, compile_with};
use opentrn_num::SplitMix;
use opentrn_runtime::{Model, Options};

/// Verifies after each pass too.
fn compile(kernel: &Kernel) -> Compiled {
    let options = opentrn_backend::Options {
        show: Some(&mut |_, _| {}),
        ..Default::default()
    };
    compile_with(&kernel.clone().into(), options)
        .unwrap_or_else(|error| panic!("{}: {error}", kernel.name))
}

fn run(model: &Model, inputs: &[Vec<u8>], schedule_seed: Option<u64>) -> Vec<Vec<u8>> {
    let mut outputs: Vec<Vec<u8>> = model
        .outputs()
        .iter()
        .map(|output| vec![0; output.bytes()])
        .collect();
    let mut options = Options::default();
    (options.schedule_seed, options.max_steps) = (schedule_seed, Some(10_000_000));
    let inputs: Vec<&[u8]> = inputs.iter().map(Vec::as_slice).collect();
    let mut slices: Vec<&mut [u8]> = outputs.iter_mut().map(Vec::as_mut_slice).collect();
    model
        .execute(&inputs, &mut slices, &options)
        .unwrap_or_else(|error| panic!("seed {schedule_seed:?}: {error}"));
    outputs
}

/// Runs the kernel's NEFF under several schedules, on small whole numbers, for which every sum is
/// exact.
fn assert_matches_interpreter(kernel: &Kernel, schedules: u64) -> Compiled {
    let compiled = compile(kernel);
    let model = Model::from_bytes(&compiled.to_bytes().unwrap()).unwrap();
    let mut rng = SplitMix(7);
    let inputs: Vec<_> = kernel
        .inputs
        .iter()
        .map(|input| interpreter::tensor(input, || rng.below(64u32).into()))
        .collect();
    let expected = interpreter::run(kernel, &inputs);
    assert!(
        expected.iter().flatten().any(|&byte| byte != 0),
        "{} gives only zeros",
        kernel.name
    );
    let findings = model.check_buffers(
        &Vec::from_iter(inputs.iter().map(Vec::as_slice)),
        &Options::default(),
    );
    let report = findings.unwrap().to_string();
    // Some kernels write only part of an output.
    assert!(
        report
            .lines()
            .all(|line| !line.starts_with("error[") || line.ends_with("is never written")),
        "{report}"
    );
    for seed in [None].into_iter().chain((0..schedules).map(Some)) {
        for (n, (got, expected)) in run(&model, &inputs, seed).iter().zip(&expected).enumerate() {
            let wrong = got
                .iter()
                .zip(expected)
                .position(|(got, expected)| got != expected);
            assert_eq!(
                wrong, None,
                "seed {seed:?}: a byte of output {n} of {kernel}"
            );
        }
    }
    compiled
}
