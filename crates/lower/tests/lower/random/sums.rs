//! Random reductions and products.

use opentrn_hlo::ElementType::{Bf16, F32, Pred};
use opentrn_hlo::{other_dims, pick};

use super::graph::{Graph, Value, list};

/// The evaluator's multiplications, for each element that an array may have.
const MOST_WORK: usize = 200;

/// One dimension of a window: size, stride, low and high padding, and the dilations of the base and
/// of the window.
type Window = [usize; 6];

fn window_text(window: &[Window]) -> String {
    let field =
        |text: &dyn Fn(&Window) -> String| window.iter().map(text).collect::<Vec<_>>().join("x");
    let [size, stride, base, taps] = [0, 1, 4, 5].map(|n| field(&|w| w[n].to_string()));
    let pad = field(&|w| format!("{}_{}", w[2], w[3]));
    format!("window={{size={size} stride={stride} pad={pad} lhs_dilate={base} rhs_dilate={taps}}}")
}

fn positions(&[taps, stride, low, high, base, dilation]: &Window, size: usize) -> Option<usize> {
    Some(((size - 1) * base + low + high).checked_sub((taps - 1) * dilation)? / stride + 1)
}

impl Graph {
    pub fn sum(&mut self, x: &Value) -> Option<Value> {
        match self.random.below(9) {
            _ if x.dims.is_empty() => None,
            0..3 => Some(self.reduce(x)),
            3 => self.reduce_window(x),
            4..7 => self.dot(x),
            _ => self.convolution(x),
        }
    }

    /// The operand, the initial value, the reducer and the result's bound.
    fn reduction(&mut self, x: &Value, terms: usize) -> (Value, Value, String, u64) {
        let op = self.random.pick(match x.element {
            Pred => &["or"][..],
            Bf16 => &["maximum"],
            _ => &["add", "add", "maximum"],
        });
        let x = self.within(x, terms as u64);
        let bound = x
            .bound
            .saturating_mul(if op == "add" { terms as u64 } else { 1 });
        let initial = self.splat(x.element, &[], 0);
        let reducer = self.reducer(op, x.element);
        (x, initial, reducer, bound)
    }

    fn reduce(&mut self, x: &Value) -> Value {
        let always = self.random.between(0, x.dims.len() - 1);
        let reduced: Vec<usize> = (0..x.dims.len())
            .filter(|&dim| dim == always || self.random.below(4) == 0)
            .collect();
        let kept = other_dims(x.dims.len(), &[&reduced]);
        let (x, initial, reducer, bound) =
            self.reduction(x, pick(&x.dims, &reduced).iter().product());
        let operation = format!(
            "reduce({x}, {initial}), dimensions={{{}}}, to_apply={reducer}",
            list(&reduced)
        );
        let total = self.emit(x.element, &pick(&x.dims, &kept), bound, operation);
        if self.random.below(2) == 0 || x.element == Pred {
            return total;
        }
        // As in softmax, the result meets its own terms again.
        let spread = self.like(
            &total,
            &x.dims,
            format!("broadcast({total}), dimensions={{{}}}", list(&kept)),
        );
        self.emit(
            x.element,
            &x.dims,
            bound.saturating_add(x.bound),
            format!("subtract({x}, {spread})"),
        )
    }

    fn window(&mut self) -> Window {
        let choices: [&[usize]; 6] = [
            &[1, 2, 3, 3, 5],
            &[1, 1, 2, 3],
            &[0, 1, 2],
            &[0, 1],
            &[1, 1, 1, 2],
            &[1, 1, 1, 2],
        ];
        choices.map(|choices| self.random.pick(choices))
    }

    fn reduce_window(&mut self, x: &Value) -> Option<Value> {
        let sliding = [0; 2].map(|_| self.random.between(0, x.dims.len() - 1));
        let one = |dim| {
            if sliding.contains(&dim) {
                self.window()
            } else {
                [1, 1, 0, 0, 1, 1]
            }
        };
        let window: Vec<Window> = (0..x.dims.len()).map(one).collect();
        let dims: Vec<usize> = window
            .iter()
            .zip(&x.dims)
            .map(|(w, &size)| positions(w, size))
            .collect::<Option<_>>()?;
        (dims.iter().product::<usize>() <= 2 * self.most_elements).then_some(())?;
        let (x, initial, reducer, bound) = self.reduction(x, 25);
        let operation = format!(
            "reduce-window({x}, {initial}), {}, to_apply={reducer}",
            window_text(&window)
        );
        Some(self.emit(x.element, &dims, bound, operation))
    }

    /// Both operands of a product with `x`, and the result's type and bound, unless it is too much
    /// work.
    fn factors(
        &mut self,
        x: &Value,
        other: &[usize],
        result: &[usize],
        terms: usize,
    ) -> Option<([Value; 2], Value)> {
        let largest = [other, result].map(|dims| dims.iter().product::<usize>());
        if largest.iter().any(|&count| count > 3 * self.most_elements)
            || largest[1] * terms > MOST_WORK * self.most_elements
        {
            return None;
        }
        let x = if x.element == Pred {
            self.convert(x, F32)
        } else {
            x.clone()
        };
        let (x, y) = (
            self.within(&x, 7 * terms as u64),
            self.fresh(x.element, other),
        );
        let mut shape = x.clone();
        shape.element = if x.element.is_float() { F32 } else { x.element };
        shape.bound = x.bound.saturating_mul(7 * terms as u64);
        Some(([x, y], shape))
    }

    fn dot(&mut self, x: &Value) -> Option<Value> {
        // The dimensions of `x` that are summed, then those that are batched.
        let order = self.random.shuffled(x.dims.len());
        let summed = self.random.pick(&[1, 1, 1, 1, 2, 0]).min(order.len());
        let shared = (summed + self.random.pick(&[0, 0, 1, 2])).min(order.len());
        let mut sizes = pick(&x.dims, &order[..shared]);
        let terms: usize = sizes[..summed].iter().product();
        for _ in 0..self.random.pick(&[1, 1, 1, 2, 0]) {
            sizes.push(
                self.size(
                    sizes
                        .iter()
                        .product::<usize>()
                        .max(sizes[shared..].iter().product::<usize>() * x.count() / terms),
                ),
            );
        }
        let places = self.random.shuffled(sizes.len());
        let other = pick(&sizes, &opentrn_hlo::inverse(&places));
        let mut sides = [(&x.dims, &order), (&other, &places)];
        let swapped = self.random.below(2) == 0;
        sides.rotate_left(usize::from(swapped));
        let free =
            sides.map(|(dims, order)| pick(dims, &other_dims(dims.len(), &[&order[..shared]])));
        let dims = [&sizes[summed..shared], &free[0], &free[1]].concat();
        let (mut operands, shape) = self
            .factors(x, &other, &dims, terms)
            .filter(|_| dims.len() <= 5)?;
        operands.rotate_left(usize::from(swapped));
        let attributes = ["lhs", "rhs"]
            .into_iter()
            .zip(sides)
            .map(|(side, (_, order))| {
                let [contracting, batch] = [&order[..summed], &order[summed..shared]].map(list);
                format!("{side}_contracting_dims={{{contracting}}}, {side}_batch_dims={{{batch}}}")
            });
        Some(self.like(
            &shape,
            &dims,
            format!("dot({}), {}", list(operands), list(attributes)),
        ))
    }

    fn convolution(&mut self, x: &Value) -> Option<Value> {
        let rank = Some(x.dims.len()).filter(|rank| (3..=5).contains(rank))?;
        // For the input, the kernel and the result: the role of each dimension, with the spatial
        // ones from 2.
        let roles = [0; 3].map(|_| self.random.shuffled(rank));
        let input = pick(&x.dims, &opentrn_hlo::inverse(&roles[0]));
        let window: Vec<Window> = (2..rank).map(|_| self.window()).collect();
        let mut groups = [1, 1];
        let grouped = self.random.between(0, 1);
        groups[grouped] = Some(self.random.pick(&[1, 1, 2, 4, input[grouped]]))
            .filter(|n| input[grouped].is_multiple_of(*n))
            .unwrap_or(1);
        let features = groups[grouped] * self.random.pick(&[1, 1, 2, 3, 16, 130]);
        let kernel: Vec<usize> = [features, input[1] / groups[1]]
            .into_iter()
            .chain(window.iter().map(|w| w[0]))
            .collect();
        let spatial = window
            .iter()
            .zip(&input[2..])
            .map(|(w, &size)| positions(w, size));
        let result: Vec<usize> = [Some(input[0] / groups[0]), Some(features)]
            .into_iter()
            .chain(spatial)
            .collect::<Option<_>>()?;
        let dims = pick(&result, &roles[2]);
        let (operands, shape) = self.factors(
            x,
            &pick(&kernel, &roles[1]),
            &dims,
            kernel[1..].iter().product(),
        )?;
        let label = |n: usize, letters: &str| -> String {
            roles[n].iter().map(|&role| &letters[role..=role]).collect()
        };
        let labels = format!(
            "dim_labels={}_{}->{}",
            label(0, "bf012"),
            label(1, "oi012"),
            label(2, "bf012")
        );
        let counts = format!(
            "batch_group_count={}, feature_group_count={}",
            groups[0], groups[1]
        );
        Some(self.like(
            &shape,
            &dims,
            format!(
                "convolution({}), {}, {labels}, {counts}",
                list(operands),
                window_text(&window)
            ),
        ))
    }
}
