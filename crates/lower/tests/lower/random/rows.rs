//! Random operations that take each row as a list: top-k, sorts and cumulative reductions.

use opentrn_hlo::ElementType::{Bf16, Pred, S32};

use super::graph::{Graph, Value, list};

impl Graph {
    pub fn along_rows(&mut self, x: &Value) -> Option<Value> {
        let dim = self.random.between(0, x.dims.len().checked_sub(1)?);
        match self.random.below(3) {
            0 => Some(self.top_k(x)),
            1 => Some(self.sort(x, dim)),
            _ => self.running(x, dim),
        }
    }

    /// The values or the positions, from an operation that gives both.
    fn one_of_pair(&mut self, x: &Value, dims: &[usize], operation: String) -> Value {
        let name = format!("pair{}", self.splat(S32, &[], 0));
        let sizes = list(dims);
        let shape = format!("({}[{sizes}], s32[{sizes}])", x.element);
        self.lines += &format!("  {name} = {shape} {operation}\n");
        let index = self.random.between(0, 1);
        let operation = format!("get-tuple-element({name}), index={index}");
        self.emit([x.element, S32][index], dims, x.bound, operation)
    }

    fn top_k(&mut self, x: &Value) -> Value {
        // The sign of a computed zero is left open, and the total order would show it.
        let x = &match x.element.is_float() {
            true => self.convert(x, S32),
            false => x.clone(),
        };
        let mut dims = x.dims.clone();
        let last = dims.len() - 1;
        dims[last] = self.random.pick(&[1, 2, 8, 13, 50, 300]).min(dims[last]);
        let largest = self.random.pick(&[true, false]);
        let operation = format!("topk({x}), k={}, largest={largest}", dims[last]);
        self.one_of_pair(x, &dims, operation)
    }

    fn sort(&mut self, x: &Value, dim: usize) -> Value {
        let direction = self.random.pick(&["LT", "GT"]);
        let comparator = self.callee(|graph| {
            let parameter = |graph: &mut Graph, n: usize| {
                let element = [x.element, S32][n / 2];
                graph.emit(element, &[], 0, format!("parameter({n})"))
            };
            let [a, b, ..] = [0, 1, 2, 3].map(|n| parameter(graph, n));
            let operation = format!("compare({a}, {b}), direction={direction}");
            graph.emit(Pred, &[], 1, operation);
        });
        let other = self.fresh(S32, &x.dims);
        let options = format!("dimensions={{{dim}}}, is_stable=true, to_apply={comparator}");
        self.one_of_pair(x, &x.dims, format!("sort({x}, {other}), {options}"))
    }

    fn running(&mut self, x: &Value, dim: usize) -> Option<Value> {
        let length = x.dims[dim];
        // The evaluator takes time in proportion to this.
        (x.count() * length <= 200 * self.most_elements).then_some(())?;
        let op = self.random.pick(match x.element {
            Pred => &["or"][..],
            Bf16 => &["maximum"],
            _ => &["add", "add", "maximum", "minimum"],
        });
        let x = self.within(x, length as u64);
        let initial = self.splat(x.element, &[], 0);
        let reducer = self.reducer(op, x.element);
        let mut sizes = vec!["1".to_owned(); x.dims.len()];
        let mut padding = vec!["0_0".to_owned(); x.dims.len()];
        sizes[dim] = length.to_string();
        let sides = [format!("{}_0", length - 1), format!("0_{}", length - 1)];
        padding[dim] = self.random.pick(&sides);
        let window = format!("size={} pad={}", sizes.join("x"), padding.join("x"));
        let operation =
            format!("reduce-window({x}, {initial}), window={{{window}}}, to_apply={reducer}");
        let bound = x.bound.saturating_mul(length as u64);
        Some(self.emit(x.element, &x.dims, bound, operation))
    }
}
