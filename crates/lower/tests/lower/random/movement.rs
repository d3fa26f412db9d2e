//! Random operations that only move elements.

use opentrn_hlo::ElementType::S32;
use opentrn_hlo::pick;

use super::graph::{Graph, Value, list};

impl Graph {
    pub fn movement(&mut self, x: &Value) -> Option<Value> {
        let rank = x.dims.len();
        let mut dims = x.dims.clone();
        let kind = if rank == 0 { 0 } else { self.random.below(13) };
        let dim = self.random.between(0, rank.max(1) - 1);
        let operation = match kind {
            0 if rank < 5 => {
                let place = self.random.between(0, rank);
                dims.insert(place, self.size(x.count()));
                format!(
                    "broadcast({x}), dimensions={{{}}}",
                    list((0..=rank).filter(|&dim| dim != place))
                )
            }
            0..3 => {
                let order = self.random.shuffled(rank);
                dims = pick(&dims, &order);
                format!("transpose({x}), dimensions={{{}}}", list(order))
            }
            3..5 => {
                dims = vec![x.count()];
                for _ in 0..self.random.below(4) {
                    let divisors: Vec<usize> = (1..=dims[0].min(600))
                        .filter(|&n| dims[0].is_multiple_of(n))
                        .collect();
                    let inner = self.random.pick(&divisors);
                    dims.splice(..1, [dims[0] / inner, inner]);
                }
                format!("reshape({x})")
            }
            5 => format!(
                "reverse({x}), dimensions={{{}}}",
                list((0..rank).filter(|&n| n == dim || self.random.below(3) == 0))
            ),
            6 => format!(
                "slice({x}), slice={{{}}}",
                list(dims.iter_mut().map(|size| self.cut(size)))
            ),
            7 => {
                let edges: Vec<String> = dims.iter_mut().map(|size| self.pad(size)).collect();
                let fill = self.fresh(x.element, &[]);
                let operation = format!("pad({x}, {fill}), padding={}", edges.join("x"));
                return self.fitting(x, &dims, &fill, operation);
            }
            8 => {
                dims[dim] = self.size(x.count() / dims[dim]);
                let other = self.fresh(x.element, &dims);
                let parts =
                    self.random
                        .pick(&[vec![x, &other], vec![&other, x], vec![x, &other, x]]);
                dims[dim] = parts.iter().map(|part| part.dims[dim]).sum();
                return self.fitting(
                    x,
                    &dims,
                    &other,
                    format!("concatenate({}), dimensions={{{dim}}}", list(parts)),
                );
            }
            9..11 => {
                dims[dim] = self.random.between(1, dims[dim]);
                let starts = list((0..rank).map(|_| self.fresh(S32, &[])));
                if kind == 10 {
                    let update = self.fresh(x.element, &dims);
                    return self.fitting(
                        x,
                        &x.dims,
                        &update,
                        format!("dynamic-update-slice({x}, {update}, {starts})"),
                    );
                }
                format!(
                    "dynamic-slice({x}, {starts}), dynamic_slice_sizes={{{}}}",
                    list(&dims)
                )
            }
            _ => return self.indexed(x, dim, kind == 11),
        };
        Some(self.like(x, &dims, operation))
    }

    fn fitting(
        &mut self,
        x: &Value,
        dims: &[usize],
        other: &Value,
        operation: String,
    ) -> Option<Value> {
        let fits = dims.iter().product::<usize>() <= 3 * self.most_elements;
        fits.then(|| self.emit(x.element, dims, x.bound.max(other.bound), operation))
    }

    fn cut(&mut self, size: &mut usize) -> String {
        if self.random.below(2) == 0 {
            return format!("[0:{size}]");
        }
        let start = self.random.between(0, *size / 3);
        let stride = self.random.pick(&[1, 1, 2, 3]);
        let limit = self.random.between((*size * 2 / 3).max(start + 1), *size);
        *size = (limit - start).div_ceil(stride);
        format!("[{start}:{limit}:{stride}]")
    }

    fn pad(&mut self, size: &mut usize) -> String {
        let edges: &[i64] = if *size > 2 {
            &[0, 0, 0, 1, 3, -1]
        } else {
            &[0, 0, 1, 2]
        };
        let [low, high, interior] =
            [edges, edges, &[0, 0, 0, 0, 1]].map(|choices| self.random.pick(choices));
        *size = (*size as i64 + low + high + (*size as i64 - 1) * interior) as usize;
        format!("{low}_{high}_{interior}")
    }

    /// Whole slices at run-time places in one dimension, some of them out of range.
    fn indexed(&mut self, x: &Value, dim: usize, gathers: bool) -> Option<Value> {
        let mut dims = x.dims.clone();
        dims[dim] = self.size(x.count() / dims[dim]).min(300);
        let wild = self.fresh(S32, &[dims[dim]]);
        let mask = x.dims[dim].next_power_of_two() as u64 - 1;
        let mask = self.splat(S32, &[dims[dim]], mask);
        let indices = self.like(&wild, &wild.dims, format!("and({wild}, {mask})"));
        let window = list((0..dims.len()).filter(|&other| other != dim));
        if gathers {
            let sizes = list(
                dims.iter()
                    .enumerate()
                    .map(|(other, &size)| if other == dim { 1 } else { size }),
            );
            let layout = format!(
                "offset_dims={{{window}}}, collapsed_slice_dims={{{dim}}}, start_index_map={{{dim}}}"
            );
            let operation = format!(
                "gather({x}, {indices}), {layout}, index_vector_dim=1, slice_sizes={{{sizes}}}"
            );
            return Some(self.like(x, &dims, operation));
        }
        let op = if x.element.is_integer() || x.element.bytes() == 4 {
            "add"
        } else {
            "maximum"
        };
        let (x, updates, combiner) = (
            self.within(x, 2),
            self.fresh(x.element, &dims),
            self.reducer(op, x.element),
        );
        let layout = format!("update_window_dims={{{window}}}, inserted_window_dims={{{dim}}}");
        let places = format!("scatter_dims_to_operand_dims={{{dim}}}, index_vector_dim=1");
        let operation =
            format!("scatter({x}, {indices}, {updates}), {layout}, {places}, to_apply={combiner}");
        Some(self.emit(
            x.element,
            &x.dims,
            x.bound.saturating_add(7 * dims[dim] as u64),
            operation,
        ))
    }
}
