//! The fast path gives the reference's bits and errors, whatever the SIMD level and the threads.

mod programs;

use std::io::Write;
use std::path::PathBuf;

use fastrand::Rng;
use opentrn_collectives::Communicator;
use opentrn_neff::Neff;
use opentrn_num::DType;
use opentrn_num::simd::Level;
use opentrn_sim::{Options, Program, RoundingStream, Route};

/// The outputs, and the number of instructions or the error.
type Outcome = (Vec<Vec<u8>>, Result<u64, String>);

fn is_thorough() -> bool {
    std::env::var_os("OPENTRN_EVERY").is_some_and(|every| every == "1")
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

fn run(neff: &Neff, program: &Program, inputs: &[Vec<u8>], options: Options) -> Outcome {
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
    let summary = summary.map(|summary| summary.instructions);
    (outputs, summary.map_err(|error| error.to_string()))
}

/// Returns whether the program ran to its end.
fn compare(name: &str, neff: &Neff, levels: &[Level], random: &mut Rng) -> bool {
    let program = Program::load(neff).unwrap_or_else(|error| panic!("{name}: {error}"));
    let inputs = inputs(neff, random);
    let stream = RoundingStream {
        seed: 1,
        execution: 0,
    };
    let reference = Options {
        route: Route::Reference,
        threads: 1,
        stochastic_rounding: (random.usize(..8) == 0).then_some(stream),
        ..Options::default()
    };
    let expected = run(neff, &program, &inputs, reference);
    let routes = [
        (Route::Fast, 1),
        (Route::Fast, random.usize(2..6)),
        (Route::Shuffled(random.u64(..)), 1),
        (Route::Shuffled(random.u64(..)), random.usize(2..4)),
    ];
    for (route, threads) in routes {
        let simd = levels[random.usize(..levels.len())];
        let options = Options {
            route,
            threads,
            simd,
            ..reference
        };
        let (outputs, end) = run(neff, &program, &inputs, options);
        let how = format!(
            "{name}, {route:?} with {threads} threads and {}",
            simd.name()
        );
        assert_eq!(end, expected.1, "{how}");
        for (n, (output, wanted)) in outputs.iter().zip(&expected.0).enumerate() {
            let differs = |at: &usize| output[*at] != wanted[*at];
            let first = (output != wanted).then(|| (0..output.len()).find(differs));
            assert_eq!(first, None, "a byte of output {n} differs: {how}");
        }
    }
    expected.1.is_ok()
}

#[test]
fn random_programs_with_races() {
    let levels = Vec::from_iter(
        Level::ALL
            .iter()
            .copied()
            .filter(|level| level.is_available()),
    );
    let count = if is_thorough() { 3000 } else { 150 };
    let mut finished = 0;
    for seed in 0..count {
        let mut random = Rng::with_seed(seed);
        let text = programs::any(&mut random);
        let name = format!("{text}\nseed {seed}");
        let neff = opentrn_asm::assemble(&text).unwrap_or_else(|error| panic!("{name}: {error}"));
        finished += u64::from(compare(&name, &neff, &levels, &mut random));
    }
    let usual = count / 2..count;
    assert!(
        usual.contains(&finished),
        "{finished} of {count} ran to their end"
    );
}

/// Each loaded row reaches into the next stored one, which another thread may have.
#[test]
fn a_store_waits_for_a_load_of_overlapping_rows() {
    let text = "opentrn-asm 1
        target trn2
        input w bfloat16[16384]
        output y bfloat16[32512]
        output z bfloat16[16384] alias=w
        core 0
        queue q
        block q 0 semaphore=s8
        copy from=z(0)[512,127:256] to=SB(0,0)[512,127:262144]
        copy from=SB(0,4096)[256,128:262144] to=z(0)[256,128:256]
        copy from=SB(0,0)[512,127:262144] to=y(0)[512,127:512]
        engine dve
        memset dst=sbuf(0,4096)[64] dtype=f32 value=0x3f803f80 partitions=128 update=s3++
        engine sp
        trigger queue=q block=0 wait=s3>=1";
    let neff = opentrn_asm::assemble(text).unwrap();
    for seed in 0..16 {
        let random = &mut Rng::with_seed(seed);
        assert!(compare(text, &neff, &[Level::detect()], random));
    }
}

#[test]
fn the_vendors_programs() {
    /// Larger files take seconds each.
    const QUICK_BYTES: u64 = 40_000;
    let default = || Some(std::env::home_dir()?.join(".cache/opentrn/corpus"));
    let folder = std::env::var_os("OPENTRN_CORPUS").map(PathBuf::from);
    let Some(Ok(entries)) = folder.or_else(default).map(std::fs::read_dir) else {
        // Not `eprintln!`, which the test runner would hide.
        return writeln!(std::io::stderr(), "skipped: there is no corpus").unwrap();
    };
    let mut paths = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    paths.retain(|path| path.extension() == Some("neff".as_ref()));
    paths.retain(|path| is_thorough() || path.metadata().unwrap().len() < QUICK_BYTES);
    paths.sort();
    for path in paths.iter().step_by(if is_thorough() { 1 } else { 8 }) {
        let neff = Neff::parse(&std::fs::read(path).unwrap()).unwrap();
        if Program::load(&neff).is_ok() {
            let name = path.display().to_string();
            compare(&name, &neff, &[Level::detect()], &mut Rng::with_seed(0));
        }
    }
}
