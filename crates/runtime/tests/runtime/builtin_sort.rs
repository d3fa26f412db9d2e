//! Each call of the built-in sort and merge in the vendor's programs, against an ordinary sort.

use std::collections::HashMap;
use std::path::PathBuf;

use opentrn_runtime::{DType, Model, Options, TensorSpec, Tensors};
use opentrn_sim::Place;
use opentrn_sim::observer::{Effect, Memories, Observer, OperatorRun};

#[derive(Default)]
struct Checker {
    /// Of the last effect with four inputs.
    inputs: Vec<Vec<u32>>,
    output: Vec<u32>,
    /// For each result, the values that its chain of calls began with.
    sources: HashMap<Vec<u32>, Vec<u32>>,
    calls: usize,
    /// Whole sorts whose input was not in order already.
    telling: usize,
}

fn words(bytes: Option<Vec<u8>>) -> Vec<u32> {
    bytes
        .unwrap_or_default()
        .as_chunks()
        .0
        .iter()
        .map(|word| u32::from_le_bytes(*word))
        .collect()
}

impl Observer for Checker {
    fn before(&mut self, effect: &Effect, memories: &Memories) {
        if effect.reads.len() == 4 {
            self.inputs = effect
                .reads
                .iter()
                .map(|(access, _)| words(memories.bytes(access)))
                .collect();
        }
    }

    fn after(&mut self, effect: &Effect, memories: &Memories) {
        if let Some(write) = effect.write.filter(|_| effect.reads.len() == 4) {
            self.output = words(memories.bytes(&write));
        }
    }

    fn operator_ran(&mut self, _: Place, run: &OperatorRun) {
        let (source, runs) = match run.name {
            "partial_sort_multicore_compute" => (self.inputs[0].clone(), 8),
            _ => (
                self.sources[&self.inputs[0]].clone(),
                self.inputs[1][0] as usize / 2,
            ),
        };
        // An insertion sort of each run, on keys that order as IEEE total order does.
        let key = |index: usize| {
            source[index]
                ^ if source[index] >> 31 == 1 {
                    !0
                } else {
                    1 << 31
                }
        };
        let length = source.len().div_ceil(8) * 8 / runs;
        let mut order = Vec::<usize>::new();
        for index in 0..source.len() {
            let smaller = order[index / length * length..]
                .iter()
                .filter(|&&other| key(other) <= key(index))
                .count();
            order.insert(index / length * length + smaller, index);
        }
        let values = order.iter().map(|&n| source[n]);
        let indices = order.iter().map(|&n| (n as f32).to_bits());
        assert_eq!(
            self.output,
            values.chain(indices).collect::<Vec<_>>(),
            "call {}",
            self.calls
        );
        self.calls += 1;
        self.telling += usize::from(runs == 1 && !order.is_sorted());
        self.sources.insert(self.output.clone(), source);
    }
}

/// Weights that keep a deep network finite, and other values in (0, 1).
fn made_up(specs: &[TensorSpec]) -> Tensors {
    let mut state = 1u32;
    let mut uniform = move || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 8) as f32 / (1 << 24) as f32
    };
    let values = |tensor: &TensorSpec| {
        let value = |_| match tensor.shape[..] {
            [_, inputs, rows, columns] if rows <= 3 => {
                (uniform() - 0.5) * (12.0 / (inputs * rows * columns) as f32).sqrt()
            }
            // The graphs take their constants as scalars. With others, their logarithms give NaN.
            [1] => 1.0,
            _ => 0.05 + 0.9 * uniform(),
        };
        match tensor.dtype {
            DType::F32 => (0..tensor.bytes() / 4)
                .map(value)
                .flat_map(f32::to_le_bytes)
                .collect(),
            // Lists of anchors, which must differ if their costs are to.
            _ if tensor.shape[0] > 100 => (0..tensor.shape[0] as u64)
                .flat_map(|n| (17 * n).to_le_bytes())
                .collect(),
            _ => vec![0; tensor.bytes()],
        }
    };
    Tensors::new(specs, specs.iter().map(values).collect()).unwrap()
}

#[test]
fn every_built_in_call_agrees_with_an_ordinary_sort() {
    let usual = || {
        std::env::home_dir()
            .unwrap_or_default()
            .join(".cache/opentrn/corpus")
    };
    let corpus = std::env::var_os("OPENTRN_CORPUS").map_or_else(usual, PathBuf::from);
    let mut telling = 0;
    for (id, calls) in [
        ("1663a7a38ff4", 36),
        ("720f7e8665c4", 56),
        ("c91ce84790e0", 76),
    ] {
        let Ok(file) = std::fs::read(corpus.join(format!("{id}.neff"))) else {
            return eprintln!("skipped: there is no corpus in {}", corpus.display());
        };
        let model = Model::from_bytes(&file).unwrap();
        let mut checker = Checker::default();
        model
            .run_observed(&made_up(model.inputs()), &Options::default(), &mut checker)
            .unwrap();
        assert_eq!(checker.calls, calls);
        telling += checker.telling;
    }
    // On made-up inputs many rows of costs are all NaN.
    assert!(telling > 0, "every input was in order already");
}
