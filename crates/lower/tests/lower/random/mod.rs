//! Random graphs, compiled for each chip and run under random schedules, must give the evaluator's
//! values exactly. The sanitizer must find nothing in them. They are too small for a second core to
//! gain, so there each step is split in a way that is drawn at random. In most, so is the
//! schedule of each matmul.
//!
//! `OPENTRN_GRAPHS=FIRST..LAST` tries other seeds, and `OPENTRN_GRAPH_ELEMENTS=N` larger arrays.

mod graph;
mod loops;
mod matmuls;
mod movement;
mod sums;

use opentrn_backend::ir::Chip;
use opentrn_hlo::{ArrayShape, ElementType, Literal, Module, Port, eval, parse};

use crate::Random;
use crate::emulate::{Outcome, compile_with, execute};

/// With this little SBUF, small graphs are evicted and spilled as large ones are on a real chip.
const CRAMPED_BYTES: u32 = 48 << 10;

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
        matmul_seed: (seed % 5 < 3).then_some(seed),
        ..Default::default()
    };
    let model = compile_with(&module, chip, &options)?;
    assert_eq!(model.neff().cores.len(), 1 + usize::from(two_cores));
    let findings = model.check_buffers(
        &inputs.iter().map(Literal::bytes).collect::<Vec<_>>(),
        &Default::default(),
    )?;
    if findings.errors() + findings.warnings() > 0 {
        return Err(findings.to_json().into());
    }
    for schedule in [None, Some(seed)] {
        for (number, (got, wanted)) in execute(&module, &model, &inputs, schedule)?
            .iter()
            .zip(&expected)
            .enumerate()
        {
            let is_float = wanted.shape().element.is_float();
            let differs = |&at: &usize| {
                got.bits_at(at) != wanted.bits_at(at)
                    && !(is_float && got.f64_at(at) == wanted.f64_at(at))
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
