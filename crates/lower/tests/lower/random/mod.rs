//! Random graphs, compiled for each chip and run under random schedules, must give the evaluator's values exactly.
//!
//! `OPENTRN_GRAPHS=FIRST..LAST` tries other seeds, and `OPENTRN_GRAPH_ELEMENTS=N` larger arrays.

mod graph;
mod movement;
mod sums;

use opentrn_backend::ir::Chip;
use opentrn_hlo::{ArrayShape, ElementType, Literal, Module, Port, eval, parse};
use opentrn_runtime::Model;

use crate::Random;

/// With this little SBUF, small graphs are evicted and spilled as large ones are on a real chip.
const CRAMPED_BYTES: u32 = 48 << 10;

fn inputs(module: &Module, random: &mut Random) -> Vec<Literal> {
    let array = |Port { shape, .. }| {
        let ArrayShape { element, .. } = shape;
        let bits = |_| match element {
            ElementType::Pred => random.below(2),
            _ if element.is_float() => element.encode(random.below(2 * graph::INPUT_BOUND + 1) as f64 - 4.0),
            _ => random.integer() & element.mask(),
        };
        Literal::from_bits(shape.clone(), (0..shape.count()).map(bits))
    };
    module.inputs().into_iter().map(array).collect()
}

fn compile(module: &Module, chip: &'static Chip) -> Result<Model, Box<dyn std::error::Error>> {
    let lowered = opentrn_lower::lower(module, chip, &Default::default(), &mut |_, _| {})?;
    Ok(Model::from_bytes(&opentrn_backend::compile(lowered.kernel)?.to_bytes()?)?)
}

fn check(text: &str, seed: u64) -> Result<(), Box<dyn std::error::Error>> {
    let module = parse(text)?;
    let inputs = inputs(&module, &mut Random(seed));
    let expected = eval::evaluate(&module, &inputs)?;
    let mut chip = &Chip::ALL[seed as usize % Chip::ALL.len()];
    if seed.is_multiple_of(4) {
        chip = Box::leak(Box::new(Chip { sbuf_bytes: CRAMPED_BYTES, ..*chip }));
    }
    let model = compile(&module, chip)?;
    let inputs: Vec<&[u8]> = inputs.iter().map(Literal::bytes).collect();
    for schedule in [None, Some(seed)] {
        let mut options = opentrn_runtime::Options::default();
        (options.schedule_seed, options.threads) = (schedule, 1.try_into().ok());
        let mut outputs: Vec<Vec<u8>> = expected.iter().map(|output| vec![0xab; output.bytes().len()]).collect();
        model.execute(&inputs, &mut outputs.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>(), &options)?;
        for (number, (bytes, wanted)) in outputs.iter().zip(&expected).enumerate() {
            let element = wanted.shape().element;
            for (at, bytes) in bytes.chunks(element.bytes()).enumerate() {
                let bits = bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
                if bits != wanted.bits_at(at) && !(element.is_float() && element.decode(bits) == wanted.f64_at(at)) {
                    let (got, wanted) = (element.decode(bits), wanted.f64_at(at));
                    let place = format!("{}, schedule {schedule:?}, output {number} at {at}", chip.name);
                    return Err(format!("{place}: {got}, not {wanted}").into());
                }
            }
        }
    }
    Ok(())
}

#[test]
fn random_graphs_match_the_evaluator() {
    let seeds = std::env::var("OPENTRN_GRAPHS").unwrap_or("0..240".into());
    let (first, last) = seeds.split_once("..").expect("OPENTRN_GRAPHS is FIRST..LAST");
    let elements = std::env::var("OPENTRN_GRAPH_ELEMENTS").map_or(20_000, |text| text.parse().unwrap());
    let mut failed = Vec::new();
    for seed in first.parse().unwrap()..last.parse().unwrap() {
        let text = graph::generate(seed, elements);
        let outcome = std::panic::catch_unwind(|| check(&text, seed).map_err(|error| error.to_string()));
        if let Err(why) = outcome.unwrap_or(Err("a panic".into())) {
            let file = format!("{}/graph{seed}.hlo", env!("CARGO_TARGET_TMPDIR"));
            std::fs::write(&file, text).unwrap();
            failed.push(format!("{file}: {why}"));
        }
    }
    assert!(failed.is_empty(), "{}", failed.join("\n"));
}
