//! Reductions of tiles: within each partition, across them, and from one patch to the next.

use opentrn_backend::ir::{
    Accumulate, AluOp, Dim, Dtype, LaneReduceOp, Op, Reverse, Scalar, StatementId, View,
};

use super::Tiler;
use super::patch::dim;
use super::pattern::{Tile, has_long_step, merged, moves, view};
use super::select::LEAST_FOR_DOCUMENTED;

/// From here, halving a row saves the Vector Engine twice what one more instruction costs it.
const LEAST_HALVED: u32 = 512;

impl Tiler<'_> {
    /// Reduces the free loops marked in `reduced`, and combines the result with the `total` so far.
    pub(super) fn accumulate(
        &mut self,
        op: AluOp,
        total: Option<Tile>,
        terms: &Tile,
        reduced: &[bool],
    ) -> Tile {
        let sums_nothing = terms
            .dims
            .iter()
            .zip(reduced)
            .all(|(dim, &reduced)| !reduced || dim.count == 1);
        let part = match (sums_nothing, &total) {
            (true, Some(_)) => terms.clone(),
            (true, None) => self.packed_copy(terms, Dtype::F32),
            (false, _) => self.reduce(op, terms, reduced),
        };
        self.combine(op, total, part)
    }

    pub(super) fn combine(&mut self, op: AluOp, total: Option<Tile>, part: Tile) -> Tile {
        let Some(total) = total else { return part };
        let rows = total.clone().rows(0, part.partitions.into());
        self.tensor_tensor(op, &rows, &rows, &part);
        total
    }

    /// Has the last statement take in one more term, if it has just combined a part with this
    /// total.
    pub(super) fn combine_also(&mut self, with: AluOp, total: &Tile, term: f32) -> bool {
        let Some(last) = self.kernel.last() else {
            return false;
        };
        let old = &mut self.kernel.statement_mut(last).op;
        match *old {
            Op::TensorTensor { op, dst, a, b } if op == with && dst.buffer == total.buffer => {
                *old = Op::ScalarTensorTensor {
                    dst,
                    a,
                    op0: op,
                    scalar: term.into(),
                    op1: op,
                    b,
                    reverse: Reverse::None,
                };
                true
            }
            _ => false,
        }
    }

    /// Has a statement reduce all that it writes as it goes, if its instruction can, and returns
    /// where the result will be.
    pub(super) fn reduce_on_the_way(
        &mut self,
        op: AluOp,
        statement: StatementId,
        made: &Tile,
    ) -> Option<Tile> {
        let is_large = made.elements() >= LEAST_FOR_DOCUMENTED as u64;
        let old = &self.kernel.kernel().statements[statement.index()].op;
        let fold = |dst, src, op0, scalar, reverse, total| Op::TensorScalarReduce {
            dst,
            src,
            op0,
            scalar,
            op1: op,
            reverse,
            accumulate: Accumulate::ZeroAdd,
            initial: Scalar::default(),
            running: false,
            total: Some(total),
            negate: false,
        };
        let folds = is_large && made.dtype == Dtype::F32 && op != AluOp::Multiply;
        let new: Box<dyn FnOnce(View) -> Op> = match *old {
            Op::Activate {
                function,
                dst,
                src,
                scale,
                bias,
            } if op == AluOp::Add => Box::new(move |sum| Op::ActivateSum {
                function,
                dst,
                sum,
                src,
                scale,
                bias,
            }),
            Op::TensorScalar {
                dst,
                src,
                op0,
                scalar0,
                op1: AluOp::Bypass,
                reverse,
                ..
            } if folds && dst.dtype == Dtype::F32 => {
                Box::new(move |total| fold(dst, src, op0, scalar0, reverse, total))
            }
            Op::Copy { dst, src } if folds && dst.dims.len().max(src.dims.len()) <= 3 => {
                let one = 1.0.into();
                Box::new(move |total| fold(dst, src, AluOp::Multiply, one, Reverse::None, total))
            }
            Op::SelectReduce {
                dst,
                predicate,
                src,
                other,
                reverse,
                ..
            } if op == AluOp::Max => Box::new(move |total| Op::SelectReduce {
                dst,
                predicate,
                src,
                other,
                reverse,
                accumulate: Accumulate::ZeroAdd,
                total: Some(Box::new(total)),
            }),
            _ => return None,
        };
        let shape: Vec<Dim> = made.dims.iter().map(|dim| Dim::new(dim.count, 0)).collect();
        let result = self.tile(Dtype::F32, made.partitions.into(), &shape);
        self.kernel.statement_mut(statement).op = new(flat(&result));
        Some(result)
    }

    /// The reduced loops are the last ones.
    pub(super) fn reduce(&mut self, op: AluOp, terms: &Tile, reduced: &[bool]) -> Tile {
        let (kept, summed) = terms
            .dims
            .split_at(reduced.iter().filter(|reduced| !**reduced).count());
        let outer = merged(kept.iter().copied().filter(moves));
        let inner = merged(summed.iter().copied());
        if outer.len() + inner.len() > 4 || terms.dims.iter().any(has_long_step) {
            let shape = kept
                .iter()
                .copied()
                .chain(summed.iter().map(|dim| Dim::new(dim.count, 1)));
            let packed = self.tile(
                terms.dtype,
                terms.partitions.into(),
                &shape.collect::<Vec<_>>(),
            );
            self.copy(&packed, terms);
            return self.reduce(op, &packed, reduced);
        }
        // Two neighbours of 16 bits pass in one cycle, but only element-wise.
        if let (AluOp::Max | AluOp::Min, Dtype::Bf16 | Dtype::F16, [], &[Dim { count, step: 1 }]) =
            (op, terms.dtype, &outer[..], &inner[..])
            && count >= LEAST_HALVED
        {
            let half = vec![Dim::new(count.div_ceil(2), 1)];
            let better = self.tile(terms.dtype, terms.partitions.into(), &half);
            let first = terms.with_dims(half);
            self.tensor_tensor(
                op,
                &better,
                &first,
                &first.clone().advanced((count / 2).into()),
            );
            let dims = terms
                .dims
                .iter()
                .map(|dim| Dim::new(dim.count, 0))
                .collect();
            return self.reduce(op, &better, &[true]).with_dims(dims);
        }
        let shape: Vec<Dim> = kept
            .iter()
            .copied()
            .chain(summed.iter().map(|dim| Dim::new(dim.count, 0)))
            .collect();
        let result = self.tile(Dtype::F32, terms.partitions.into(), &shape);
        let dst = flat(&result);
        let src = view(terms, &[&outer[..], &inner[..]].concat());
        self.kernel.push(Op::Reduce {
            op,
            dst,
            src,
            dims: inner.len() as u32,
            negate: false,
        });
        result
    }

    pub(super) fn reduce_partitions(&mut self, op: AluOp, total: &Tile) -> Tile {
        if op == AluOp::Add {
            let result = self.tile(Dtype::F32, 1, &total.dims);
            self.kernel.push(Op::LaneReduce {
                op: LaneReduceOp::Add,
                dst: flat(&result),
                src: flat(total),
            });
            return result;
        }
        let place = total.dims.len();
        let with_loop = |dim: Dim| total.dims.iter().copied().chain([dim]).collect::<Vec<_>>();
        let turned = self.tile(
            Dtype::F32,
            1,
            &with_loop(Dim::new(total.partitions.into(), 1)),
        );
        self.transpose(&turned, &total.with_dims(with_loop(dim(1, 0))), place);
        let mut result = self.reduce(
            op,
            &turned,
            &(0..=place).map(|n| n == place).collect::<Vec<_>>(),
        );
        result.dims.pop();
        result
    }
}

/// A packed tile as one run.
fn flat(tile: &Tile) -> View {
    view(tile, &merged(tile.dims.iter().copied().filter(moves)))
}
