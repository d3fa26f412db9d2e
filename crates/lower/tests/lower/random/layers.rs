//! Random parts of a transformer's layer, in layouts that keep them from being done the plain way:
//! norms down the columns, rotations of halves by a shared table, and weights with the depth
//! innermost.

use opentrn_hlo::ElementType::{Bf16, F32};

use super::graph::{Graph, INPUT_BOUND, Value};

/// The multiplications of one matmul.
const MOST_WORK: usize = 12 << 20;

impl Graph {
    fn binary(&mut self, op: &str, a: &Value, b: &Value) -> Value {
        let bound = match op {
            "multiply" => a.bound * b.bound,
            _ => a.bound + b.bound,
        };
        self.emit(a.element, &a.dims, bound, format!("{op}({a}, {b})"))
    }

    fn spread_like(&mut self, part: &Value, x: &Value, kept: &str) -> Value {
        let operation = format!("broadcast({part}), dimensions={{{kept}}}");
        self.like(part, &x.dims, operation)
    }

    /// Takes each column's sum from its elements, perhaps twice. The sums may be `results` too.
    fn centred(&mut self, x: &Value, results: &mut Vec<Value>) -> Value {
        let mut x = self.convert(x, F32);
        for _ in 0..self.random.between(1, 2) {
            x = self.within(&x, 64 * x.dims[0] as u64);
            let other = self.partner(&x);
            let terms = self.binary("add", &x, &other);
            let zero = self.splat(F32, &[], 0);
            let add = self.reducer("add", F32);
            let operation = format!("reduce({terms}, {zero}), dimensions={{0}}, to_apply={add}");
            let bound = terms.bound * x.dims[0] as u64;
            let sums = self.emit(F32, &x.dims[1..], bound, operation);
            let offsets = self.partner(&sums);
            let sums = self.binary("add", &sums, &offsets);
            results.extend((self.random.below(3) == 0).then(|| sums.clone()));
            let sums = self.spread_like(&sums, &x, "1");
            x = self.binary("subtract", &x, &sums);
        }
        x
    }

    /// `x` has its features in dimension `depth`, and the result in `depth` or else the other.
    fn projected(&mut self, x: &Value, depth: usize, stays: bool) -> Value {
        let element = self.random.pick(&[Bf16, Bf16, F32]);
        let x = self.convert(x, element);
        let sizes = [32, 96, 128, 160, 512, 1024];
        let fitting = sizes.partition_point(|size| size * x.count() <= MOST_WORK);
        let features = self.random.pick(&sizes[..fitting.max(1)]);
        let weights = self.fresh(element, &[features, x.dims[depth]]);
        let mut sides = [(&weights, 1), (&x, depth)];
        let mut dims = [features, x.dims[1 - depth]];
        if stays == (depth == 1) {
            sides.reverse();
            dims.reverse();
        }
        let [(a, left), (b, right)] = sides;
        let operation = format!(
            "dot({a}, {b}), lhs_contracting_dims={{{left}}}, rhs_contracting_dims={{{right}}}"
        );
        let bound = x.bound * 2 * INPUT_BOUND * x.dims[depth] as u64;
        self.emit(F32, &dims, bound, operation)
    }

    /// The rows of `x` are positions and then `sequences`, and only the position picks a factor.
    fn rotated(&mut self, x: &Value, sequences: usize) -> Value {
        let dims = [x.dims[0] / sequences, sequences, x.dims[1] / 16, 16];
        let x = self.within(x, 64);
        let x = self.like(&x, &dims, format!("reshape({x})"));
        let half = [dims[0], dims[1], dims[2], 8];
        let [a, b] = [0, 8].map(|first| {
            let outer = format!("[0:{}], [0:{}], [0:{}]", dims[0], dims[1], dims[2]);
            let slice = format!("slice({x}), slice={{{outer}, [{first}:{}]}}", first + 8);
            let part = self.like(&x, &half, slice);
            let table = self.fresh(F32, &[dims[0], 8]);
            let table = self.spread_like(&table, &part, "0,3");
            self.binary("multiply", &part, &table)
        });
        self.binary("subtract", &a, &b)
    }
}

pub fn generate(seed: u64) -> String {
    let mut graph = Graph::new(seed, 0);
    let width = graph.random.pick(&[130, 256, 512, 1000, 1024, 1024]);
    let sequences = graph.random.pick(&[1, 2, 4]);
    let tokens = sequences * graph.random.pick(&[1, 33, 64]);
    let element = graph.random.pick(&[Bf16, F32]);
    let mut x = graph.fresh(element, &[width, tokens]);
    let mut results = Vec::new();
    for _ in 0..graph.random.between(1, 3) {
        x = match graph.random.below(2) {
            0 => graph.centred(&x, &mut results),
            _ => graph.projected(&x, 0, true),
        };
    }
    let mut x = graph.projected(&x, 0, false);
    if graph.random.below(2) == 0 {
        x = graph.projected(&x, 1, true);
    }
    results.push(graph.rotated(&x, sequences));
    graph.finish(seed, &results, "")
}
