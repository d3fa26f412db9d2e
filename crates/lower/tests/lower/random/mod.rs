//! Random graphs, compiled for each chip and run under random schedules, must give the evaluator's
//! values exactly. The sanitizer must find nothing in them. They are too small for a second core to
//! gain, so there each step is split in a way that is drawn at random. In most, so is the
//! schedule of each matmul, and every fusion is made that can be. Only a softmax has a tolerance.
//!
//! `OPENTRN_GRAPHS=FIRST..LAST` tries other seeds, and `OPENTRN_GRAPH_ELEMENTS=N` larger arrays.

mod fusions;
mod graph;
mod layers;
mod loops;
mod matmuls;
mod movement;
mod rows;
mod sums;

use opentrn_backend::ir::Chip;
use opentrn_hlo::{ArrayShape, ElementType, Literal, Module, Port, eval, parse};

use crate::Random;
use crate::emulate::{Outcome, compile_with, execute};

/// With this little SBUF, small graphs are evicted and spilled as large ones are on a real chip.
const CRAMPED_BYTES: u32 = 48 << 10;
/// What a softmax may be off by, as a share of its result's largest element.
const ROUNDING: f64 = 2e-4;

fn inputs(module: &Module, random: &mut Random) -> Vec<Literal> {
    let array = |Port { shape, .. }| {
        let ArrayShape { element, .. } = shape;
        let bits = |_| match element {
            ElementType::Pred => random.below(2),
            _ if element.is_float() => {
                element.encode(random.below(2 * graph::INPUT_BOUND + 1) as f64 - 4.0)
            }
            _ => random.integer() & element.mask(),
        };
        Literal::from_bits(shape.clone(), (0..shape.count()).map(bits))
    };
    module.inputs().into_iter().map(array).collect()
}

/// Of the finite elements, and at least 1.
fn largest(array: &Literal) -> f64 {
    let magnitudes = (0..array.shape().count()).map(|at| array.f64_at(at).abs());
    magnitudes.filter(|it| it.is_finite()).fold(1.0, f64::max)
}

fn check(text: &str, seed: u64, two_cores: bool) -> Outcome<()> {
    let module = parse(text)?;
    let inputs = inputs(&module, &mut Random(seed));
    let expected = eval::evaluate(&module, &inputs)?;
    let chips = &Chip::ALL[usize::from(two_cores)..];
    let mut chip = &chips[seed as usize % chips.len()];
    if seed.is_multiple_of(4) {
        chip = Box::leak(Box::new(Chip {
            sbuf_bytes: CRAMPED_BYTES,
            ..*chip
        }));
    }
    let options = opentrn_lower::Options {
        roll: loops::ALWAYS_ROLLED,
        two_cores,
        split_seed: Some(seed / 2),
        fusion_seed: (!seed.is_multiple_of(7)).then_some(seed),
        matmul_seed: (seed % 5 < 3).then_some(seed),
        ..Default::default()
    };
    let model = compile_with(&module, chip, &options)?;
    assert_eq!(model.neff().cores.len(), 1 + usize::from(two_cores));
    let findings = model.check_buffers(
        &inputs.iter().map(Literal::bytes).collect::<Vec<_>>(),
        &Default::default(),
    )?;
    // A row that is all `-inf` makes a NaN, of which the sanitizer warns.
    let is_rounded = text.contains("exponential(");
    if findings.errors() > 0 || findings.warnings() > 0 && !(is_rounded && text.contains("-inf")) {
        return Err(findings.to_json().into());
    }
    for schedule in [None, Some(seed)] {
        for (number, (got, wanted)) in execute(&module, &model, &inputs, schedule)?
            .iter()
            .zip(&expected)
            .enumerate()
        {
            let is_float = wanted.shape().element.is_float();
            let error = if is_float && is_rounded {
                ROUNDING * largest(wanted)
            } else {
                0.0
            };
            let differs = |&at: &usize| {
                let is_near = || {
                    let [got, wanted] = [got, wanted].map(|it| it.f64_at(at));
                    got == wanted
                        || (got - wanted).abs() <= error
                        || is_rounded && got.is_nan() && wanted.is_nan()
                };
                got.bits_at(at) != wanted.bits_at(at) && !(is_float && is_near())
            };
            if let Some(at) = (0..wanted.shape().count()).find(differs) {
                let place = format!(
                    "{}, schedule {schedule:?}, output {number} at {at}",
                    chip.name
                );
                return Err(
                    format!("{place}: {}, not {}", got.f64_at(at), wanted.f64_at(at)).into(),
                );
            }
        }
    }
    Ok(())
}

#[test]
fn random_graphs_match_the_evaluator() {
    check_all("graph", 240, false, any_graph);
}

#[test]
fn random_graphs_on_two_cores_match_the_evaluator() {
    check_all("graph", 240, true, any_graph);
}

#[test]
fn random_matmuls_match_the_evaluator() {
    check_all("matmuls", 120, false, matmuls::generate);
}

#[test]
fn random_fusions_match_the_evaluator() {
    check_all("fusions", 40, false, fusions::generate);
}

#[test]
fn random_fusions_on_two_cores_match_the_evaluator() {
    check_all("fusions", 20, true, fusions::generate);
}

#[test]
fn random_layers_match_the_evaluator() {
    check_all("layers", 36, false, layers::generate);
}

#[test]
fn random_layers_on_two_cores_match_the_evaluator() {
    check_all("layers", 12, true, layers::generate);
}

fn any_graph(seed: u64) -> String {
    let elements =
        std::env::var("OPENTRN_GRAPH_ELEMENTS").map_or(20_000, |text| text.parse().unwrap());
    graph::generate(seed, elements)
}

fn check_all(name: &str, usual_count: u64, two_cores: bool, generate: fn(u64) -> String) {
    let seeds = std::env::var("OPENTRN_GRAPHS").unwrap_or(format!("0..{usual_count}"));
    let (first, last) = seeds
        .split_once("..")
        .expect("OPENTRN_GRAPHS is FIRST..LAST");
    let mut failed = Vec::new();
    for seed in first.parse().unwrap()..last.parse().unwrap() {
        let text = generate(seed);
        let outcome = std::panic::catch_unwind(|| {
            check(&text, seed, two_cores).map_err(|error| error.to_string())
        });
        if let Err(why) = outcome.unwrap_or(Err("a panic".into())) {
            let file = format!("{}/{name}{seed}.hlo", env!("CARGO_TARGET_TMPDIR"));
            std::fs::write(&file, text).unwrap();
            failed.push(format!("{file}: {why}"));
        }
    }
    assert!(failed.is_empty(), "{}", failed.join("\n"));
}
