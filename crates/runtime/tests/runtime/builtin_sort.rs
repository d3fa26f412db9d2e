//! Each call of the vendor's sort and merge in its own programs, against an ordinary sort.

use std::collections::HashMap;
use std::path::PathBuf;

use opentrn_runtime::{DType, Model, Options, TensorSpec, Tensors};
use opentrn_sim::Place;
use opentrn_sim::observer::{Access, Control, Effect, Memories, Observer, OperatorRun, State};

/// An observer is told of a call only after its effects, and can read memory only during one. So a
/// first run lists the calls, and a second reads their arguments.
#[derive(Default)]
struct Lister {
    effects: usize,
    /// Their number when the present instruction began.
    began: usize,
    /// By the number of effects before a call, its inputs. An output may overwrite them.
    starts: HashMap<usize, Vec<Access>>,
    /// By the number up to its end, whether it merges, and its output.
    ends: HashMap<usize, (bool, Access)>,
}

#[derive(Default)]
struct Checker {
    listed: Lister,
    effects: usize,
    inputs: Vec<Vec<u32>>,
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

impl Observer for Lister {
    fn admit(&mut self, _: Place, _: &State) -> Control {
        self.began = self.effects;
        Control::Go
    }

    fn after(&mut self, _: &Effect, _: &Memories) {
        self.effects += 1;
    }

    fn operator_ran(&mut self, _: Place, run: &OperatorRun) {
        assert!(run.races.is_empty() && run.steps.iter().all(|&steps| steps > 0));
        let merges = run.name.contains("merge");
        self.starts.insert(self.began, run.arguments[1..].to_vec());
        self.ends.insert(self.effects, (merges, run.arguments[0]));
    }
}

impl Observer for Checker {
    fn after(&mut self, _: &Effect, memories: &Memories) {
        self.effects += 1;
        let read = |access: &Access| words(memories.bytes(access));
        if let Some((merges, output)) = self.listed.ends.remove(&self.effects) {
            self.check(merges, read(&output));
        }
        if let Some(inputs) = self.listed.starts.remove(&self.effects) {
            self.inputs = inputs.iter().map(read).collect();
        }
    }
}

impl Checker {
    fn check(&mut self, merges: bool, output: Vec<u32>) {
        let (source, runs) = match merges {
            false => (self.inputs[0].clone(), 8),
            true => (
                self.sources[&self.inputs[0]].clone(),
                self.inputs[1][0] as usize / 2,
            ),
        };
        let value = |&index: &usize| f32::from_bits(source[index]);
        let (values, indices) = output.split_at(source.len());
        let found: Vec<_> = indices
            .iter()
            .map(|&bits| f32::from_bits(bits) as usize)
            .collect();
        let length = source.len() / 8 * (8 / runs);
        let mut order = Vec::from_iter(0..source.len());
        // The last run also has the remainder.
        order.sort_by(|a, b| {
            let run = |index: &usize| index.checked_div(length).unwrap_or(runs).min(runs - 1);
            run(a).cmp(&run(b)).then(value(a).total_cmp(&value(b)))
        });
        let sorted: Vec<_> = order.iter().map(|&index| source[index]).collect();
        assert_eq!(
            (values, &found),
            (&sorted[..], &order),
            "call {}",
            self.calls
        );
        self.calls += 1;
        self.telling += usize::from(runs == 1 && !order.is_sorted());
        self.sources.insert(output, source);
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
        let inputs = made_up(model.inputs());
        let options = Options::default();
        model
            .run_observed(&inputs, &options, &mut checker.listed)
            .unwrap();
        model.run_observed(&inputs, &options, &mut checker).unwrap();
        assert_eq!(checker.calls, calls);
        telling += checker.telling;
    }
    // On random inputs many rows of costs are all NaN.
    assert!(telling > 0, "every input was in order already");
}
