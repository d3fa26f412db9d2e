//! Reductions over free dimensions.

use opentrn_backend::ir::{Dims, Op};
use opentrn_isa::AluOp;
use opentrn_isa::rules::is_bitwise;

use crate::fit::fits;
use crate::layout::{merged, rounds};
use crate::{Axis, Result, Shape, Tensor, Trace, check};

/// As a kernel writes `axis`: one number, or a tuple.
fn spelled(axis: &Shape) -> String {
    match axis[..] {
        [only] => only.to_string(),
        _ => axis.to_string(),
    }
}

impl Tensor {
    /// How many of the last dimensions `axis` names.
    pub fn reduced_dimensions(&self, axis: &Shape) -> Result<usize> {
        let rank = self.rank() as i64;
        let position = |&dim: &i64| if dim < 0 { dim + rank } else { dim };
        let mut dims: Shape = axis.iter().map(position).collect();
        dims.0.sort_unstable();
        ensure!(
            !dims.contains(&0),
            "axis 0 runs over partitions, and cannot be reduced; transpose, or use \
             nisa.tensor_partition_reduce"
        );
        ensure!(
            dims.first() > Some(&0) && dims.iter().copied().eq(rank - dims.len() as i64..rank),
            "`axis` is {}, but must name the last dimensions of shape {}",
            spelled(axis),
            self.shape()
        );
        ensure!(
            dims.len() <= Dims::MAX,
            "`axis` is {axis}, but at most four dimensions can be reduced"
        );
        Ok(dims.len())
    }
}

impl Trace {
    pub fn tensor_reduce(
        &mut self,
        dst: &Tensor,
        op: AluOp,
        data: &Tensor,
        axis: &Shape,
        negate: bool,
    ) -> Result<()> {
        check::on_chip(named![dst, data])?;
        check::same_partitions(named![dst, data])?;
        check::lists(dst, None, named![data])?;
        let count = data.reduced_dimensions(axis)?;
        let results = rounds(&data.axes[1..data.rank() - count]);
        ensure!(
            results == dst.elements(),
            "reducing {} over {} leaves {results} elements in a partition, but `dst` is {}",
            data.shape(),
            spelled(axis),
            dst.shape()
        );
        if is_bitwise(op) {
            check::bitwise(named![dst, data])?;
            ensure!(!negate, "`negate` is only for arithmetic operators");
        }
        self.fold_innermost(dst, data, op, count, negate)
    }

    /// Reduces the last `count` dimensions, which are free ones.
    pub fn fold_innermost(
        &mut self,
        dst: &Tensor,
        data: &Tensor,
        op: AluOp,
        count: usize,
        negate: bool,
    ) -> Result<()> {
        self.numeric(&[dst, data])?;
        let (kept, folded) = data.free_axes().split_at(data.rank() - 1 - count);
        let mut folded = merged(folded.iter().copied());
        if folded.is_empty() {
            folded.push(Axis::UNIT);
        }
        let mut loops = merged(kept.iter().copied());
        loops.extend_from_slice(&folded);
        if !data.is_direct() || !fits(&loops, Dims::MAX) {
            ensure!(
                !data.is_direct() || !data.is_contiguous(),
                "one instruction cannot count the elements of shape {}; reduce it in parts",
                data.shape()
            );
            let plain = self.copied(data, None, None)?;
            return self.fold_innermost(dst, &plain, op, count, negate);
        }
        let op = Op::Reduce {
            op,
            dims: folded.len() as u32,
            negate,
            src: self.view(data, &loops)?,
            dst: self.target(dst, 4)?,
        };
        self.emit(op, None)
    }
}
