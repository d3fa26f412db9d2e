//! Reductions, over dimensions and over windows.

use opentrn_hlo::{
    ArrayShape, BinaryOp, ComputationId, ElementType, Error, PadDim, Result, WindowDim, other_dims,
};

use super::Builder;
use super::array::{Array, Source, factors};
use crate::core::{SHORTEST_RUNNING, running_window};
use crate::nest::{AxisKind, NodeId, NodeOp};
use crate::ranking::LONGEST_ROW;

/// A reduction takes a cycle for each tap, and nearly two if they lie far apart. Element-wise
/// operations take one for each but the first, or on trn1 two.
const MOST_SEPARATE_TAPS: usize = 3;
/// Those read the array once for each tap, so it must stay in SBUF. This is a third of trn1's.
const MOST_TAPPED_BYTES: usize = 8 << 20;

impl Builder<'_> {
    pub(super) fn reducer(&self, reducer: ComputationId) -> Result<BinaryOp> {
        crate::core::reducer(&self.module[reducer])
            .ok_or_else(|| Error::unsupported("this reducer cannot be compiled"))
    }

    pub(super) fn reduce(
        &mut self,
        x: &Array,
        init: &Array,
        dims: &[usize],
        op: BinaryOp,
    ) -> Array {
        let kept = other_dims(x.dims.len(), &[dims]);
        let sizes = x.sizes();
        if x.count() == 0 {
            return init.broadcast(&sizes, &[]).transpose(&kept);
        }
        let aligned = self.align(vec![x.clone(), init.broadcast(&sizes, &[])]);
        let origin = self.origin();
        let mut nest = aligned.nest(2, origin);
        for (axis, _) in nest
            .axes
            .iter_mut()
            .zip(&aligned.axes)
            .filter(|(_, (dim, _))| dims.contains(dim))
        {
            axis.kind = AxisKind::Reduced;
        }
        let [mut value, start] = [0, 1].map(NodeId::new);
        if nest.extent(|axis| axis.is_reduced()) > 1 {
            value = nest.push(NodeOp::Reduce(op), ElementType::F32, &[value], origin);
            if x.element != ElementType::F32 {
                value = nest.push(NodeOp::Convert, x.element, &[value], origin);
            }
        }
        if !is_neutral(init, op) {
            value = nest.push(NodeOp::Binary(op), x.element, &[value, start], origin);
        }
        self.store_new(nest, value, &aligned).transpose(&kept)
    }

    pub(super) fn reduce_window(
        &mut self,
        x: &Array,
        init: &Array,
        window: &[WindowDim],
        op: BinaryOp,
        sizes: &[usize],
    ) -> Array {
        if let &[_, length @ SHORTEST_RUNNING..=LONGEST_ROW] = sizes
            && window == [WindowDim::of_size(1), running_window(length, false)]
            && x.element == ElementType::F32
            && is_neutral(init, op)
        {
            return self.running(x, op);
        }
        // One dimension at a time costs the sum of the window's sizes, not their product, but meets
        // the initial value more often. As in XLA, padding adds nothing.
        let dims: Vec<usize> = (0..sizes.len()).collect();
        let fill = match op {
            BinaryOp::Add => Array::splat(x.element, 0, &[]),
            BinaryOp::Multiply => Array::splat(x.element, x.element.encode(1.0) as u32, &[]),
            _ => init.clone(),
        };
        let mut x = self.pad_for(x, &fill, &dims, window);
        let repeatable =
            is_neutral(init, op) || matches!(op, BinaryOp::Maximum | BinaryOp::Minimum);
        let sliding = dims
            .iter()
            .copied()
            .filter(|&dim| window[dim] != WindowDim::of_size(1));
        let mut passes: Vec<Vec<usize>> = sliding.map(|dim| vec![dim]).collect();
        if !repeatable
            || passes.is_empty()
            || window.iter().map(|dim| dim.size).product::<usize>() <= 4
        {
            passes = vec![dims];
        }
        for pass in passes {
            let mut windows = self.unsplit(&x);
            pass.iter()
                .for_each(|&dim| slide(&mut windows, dim, &window[dim], sizes[dim]));
            let taps: Vec<usize> = (sizes.len()..windows.dims.len()).collect();
            let is_extreme = matches!(op, BinaryOp::Maximum | BinaryOp::Minimum);
            let is_small = x.count() * x.element.bytes() <= MOST_TAPPED_BYTES;
            x = match pass[..] {
                [dim] if is_extreme && is_small && window[dim].size <= MOST_SEPARATE_TAPS => {
                    self.combine_taps(&windows, init, op)
                }
                _ => self.reduce(&windows, init, &taps, op),
            };
        }
        x
    }

    /// Reduces the last dimension by an element-wise operation for each of its elements.
    fn combine_taps(&mut self, windows: &Array, init: &Array, op: BinaryOp) -> Array {
        let last = windows.dims.len() - 1;
        let tap = |n: usize| {
            let mut tap = windows.clone().part(last, n, 1, 1);
            tap.dims.pop();
            tap
        };
        let shape = ArrayShape::new(windows.element, tap(0).sizes());
        let start = (!is_neutral(init, op)).then(|| init.clone());
        let terms = (1..windows.sizes()[last]).map(tap).chain(start);
        terms.fold(tap(0), |total, term| {
            self.elementwise(NodeOp::Binary(op), &shape, &[&total, &term])
        })
    }

    /// Applies the padding and base dilation of a window over `dims`.
    pub(super) fn pad_for(
        &mut self,
        x: &Array,
        fill: &Array,
        dims: &[usize],
        window: &[WindowDim],
    ) -> Array {
        let mut edges = vec![PadDim::default(); x.dims.len()];
        for (&dim, window) in dims.iter().zip(window) {
            edges[dim] = PadDim {
                low: window.pad_low,
                high: window.pad_high,
                interior: window.base_dilation - 1,
            };
        }
        self.pad(x, fill, &edges)
    }
}

/// Makes `dim`, of a padded array, count the positions of a window, and appends a dimension for its
/// taps.
pub fn slide(x: &mut Array, dim: usize, window: &WindowDim, positions: usize) {
    let stride = x.stride(dim);
    x.dims[dim] = factors(positions, stride * window.stride as i64);
    x.dims
        .push(factors(window.size, stride * window.window_dilation as i64));
}

fn is_neutral(init: &Array, op: BinaryOp) -> bool {
    let Source::Splat(bits) = init.source else {
        return false;
    };
    let neutral = match op {
        BinaryOp::Add => 0.0,
        BinaryOp::Multiply => 1.0,
        BinaryOp::Minimum => f64::INFINITY,
        _ if init.element == ElementType::Pred => 0.0,
        _ => f64::NEG_INFINITY,
    };
    u64::from(bits) == init.element.encode(neutral)
}
