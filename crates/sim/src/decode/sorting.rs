//! GPSIMD's sorts and searches.

use opentrn_isa::layouts::{SequenceBounds, Sort, TopK};
use opentrn_isa::{AluOp, Dtype};
use opentrn_num::Element;

use super::Decoder;
use super::staging::Axis::{Across, Down};
use super::staging::{sweep, walk};
use crate::error::{Result, ensure};
use crate::evidence::Rule;
use crate::memory::View;
use crate::operation::{AlongRows, Computation, Compute, Operand};
use crate::sequence::{LIST_ROWS, Part};

/// The most elements that `sort` takes, by the vendor's instruction set header.
const MAX_SORTED: u32 = 8192;

impl Decoder<'_> {
    pub(super) fn sort(&self, op: &Sort) -> Result<Compute> {
        let dst = self.view(&op.dst, op.dst_type, op.partitions)?;
        let src = self.view(&op.src, op.src_type, op.partitions)?;
        let sortable = op.dst_type == op.src_type
            && matches!(src.element.bytes(), 2 | 4)
            && op.src_type != Dtype::F32R;
        ensure!(
            sortable,
            Illegal,
            "a sort takes and gives one type of 16 or 32 bits"
        );
        ensure!(
            matches!(op.test, AluOp::Lt | AluOp::Gt),
            Illegal,
            "`test` must be lt or gt"
        );
        ensure!(
            src.len <= MAX_SORTED,
            Illegal,
            "a sort takes at most {MAX_SORTED} elements, not {}",
            src.len
        );
        let pairs = dst.loops[0].0 == 2 && dst.len <= 2 * src.len;
        ensure!(
            pairs,
            Illegal,
            "the destination takes pairs of a value and an index, at most one for each element"
        );
        self.relies.on(Rule::SortOrder);
        let computation = AlongRows::Sort {
            element: src.element,
            descending: op.test == AluOp::Gt,
        };
        let inputs = [
            Operand::View(src.raw()),
            self.scalar(op.index_offset, Dtype::U32, op.partitions)?,
        ];
        Ok(self.compute(
            Computation::Along(computation),
            op.partitions,
            dst.raw(),
            &inputs,
        ))
    }

    /// Each 16 partitions hold one list, and get one list of results. Here a list is sorted in a
    /// row of its own.
    pub(super) fn top_k(&self, op: &TopK) -> Result<Compute> {
        let src = self.view(&op.src, op.dtype, op.partitions)?;
        let values = self.view(&op.values, op.dtype, op.partitions)?;
        let indices = self.view(&op.indices, Dtype::U32, op.partitions)?;
        ensure!(
            op.dtype == Dtype::Bf16,
            Unsupported,
            "`top_k` of `{}`",
            op.dtype
        );
        ensure!(
            op.partitions.is_multiple_of(LIST_ROWS as u8),
            Illegal,
            "each GpSimd core takes 16 partitions"
        );
        let allowed = (8..1 << 16).contains(&op.n) && (1..1 << 15).contains(&op.k) && op.k <= op.n;
        ensure!(
            allowed,
            Illegal,
            "`n` is from 8 to 65,535, and `k` from 1 to 32,767 and at most `n`"
        );
        let n = op.n as usize;
        let k = op.k as usize;
        let result_columns = k.div_ceil(LIST_ROWS);
        let fits = n <= LIST_ROWS * src.len() && result_columns <= values.len().min(indices.len());
        ensure!(
            fits,
            Illegal,
            "16 partitions of the source must hold `n` elements, and of each destination `k`"
        );
        self.relies.on(Rule::TopKOrder);

        let lists = op.partitions / LIST_ROWS as u8;
        let down_then_across = |columns| {
            [
                Down(LIST_ROWS, 1),
                Across(columns, 1),
                Down(lists.into(), LIST_ROWS as isize),
            ]
        };
        let columns = n.div_ceil(LIST_ROWS);
        // Staged as pairs, since whole columns can be one element more than a row counts.
        let list = self.staged(Element::U32, columns * LIST_ROWS / 2)?;
        let list = walk(
            View {
                element: Element::U16,
                ..list
            },
            0,
            &[(n as u16, 1)],
        );
        self.first(Part::Rearrange {
            from: sweep(self.packed(src, op.partitions)?, &down_then_across(columns)),
            to: sweep(
                list,
                &[Across(columns * LIST_ROWS, 1), Down(lists.into(), 1)],
            ),
        });

        // The places past `k` in the last column get all ones, which is NaN and no index.
        let places = result_columns * LIST_ROWS;
        let all_ones = [Operand::Constant(u32::MAX.into())];
        let pairs = self.stage(
            Computation::Integers([None; 2]),
            lists,
            (Element::U32, places),
            &all_ones,
        )?;
        let pairs = View {
            element: Element::U16,
            ..pairs
        };
        let largest_last = walk(pairs, 2 * (k - 1), &[(2, 1), (k as u16, -2)]);
        let sort = Computation::Along(AlongRows::Sort {
            element: src.element,
            descending: true,
        });
        self.first_compute(self.compute(sort, lists, largest_last, &[Operand::View(list)]));

        let result = |half: usize, dst: View| -> Result<Compute> {
            let spread = self.staged(Element::U16, result_columns)?;
            let from = sweep(
                walk(pairs, half, &[]),
                &[Across(places, 2), Down(lists.into(), 1)],
            );
            self.first(Part::Rearrange {
                from,
                to: sweep(spread, &down_then_across(result_columns)),
            });
            let written = walk(dst.raw(), 0, &[(result_columns as u16, dst.loops[0].1)]);
            Ok(self.compute(
                Computation::Integers([None; 2]),
                op.partitions,
                written,
                &[Operand::View(spread)],
            ))
        };
        self.first_compute(result(0, values)?);
        result(1, indices)
    }

    pub(super) fn sequence_bounds(&self, op: &SequenceBounds) -> Result<Compute> {
        let dst = self.view(&op.dst, op.dst_type, op.partitions)?;
        let src = self.view(&op.src, op.src_type, op.partitions)?;
        let known = [op.dst_type, op.src_type]
            .iter()
            .all(|dtype| matches!(dtype, Dtype::I32 | Dtype::F32));
        ensure!(
            known && op.partitions == 1,
            Illegal,
            "this instruction takes one partition of i32 or f32"
        );
        let halves = dst.len == 2 * src.len && dst.loops[2].0 == 2;
        ensure!(
            halves,
            Illegal,
            "the destination's third loop has two iterations, each as long as the source"
        );
        Ok(self.compute(
            Computation::Along(AlongRows::SequenceBounds),
            1,
            dst,
            &[Operand::View(src)],
        ))
    }
}
