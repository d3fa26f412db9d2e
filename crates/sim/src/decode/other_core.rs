//! GPSIMD's copy to the other core's SBUF.

use opentrn_isa::CoreGroup;
use opentrn_isa::layouts::CopyToCore;

use super::Decoder;
use crate::error::{Result, ensure};
use crate::evidence::Rule;
use crate::memory::View;
use crate::operation::Operation;
use crate::sequence::{Part, Sweep};

/// The most that one partition sends, by the vendor's instruction set header.
const MAX_ELEMENTS: u32 = 256;

impl Decoder<'_> {
    /// Only the copy. The schedule has the cores meet before and after it.
    pub(super) fn copy_to_core(&self, op: &CopyToCore) -> Result<Operation> {
        let [dst, src] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.src, op.src_type),
            op.partitions,
        )?;
        ensure!(
            op.dst_type == op.src_type,
            Illegal,
            "this instruction moves bits and cannot convert"
        );
        ensure!(
            src.len <= MAX_ELEMENTS,
            Illegal,
            "a partition sends at most {MAX_ELEMENTS} elements, not {}",
            src.len
        );
        let direct = dst.space == src.space && dst.space == crate::memory::Space::Sbuf;
        ensure!(
            direct,
            Illegal,
            "this instruction takes no indirect operand"
        );
        let whole = |view: View| Sweep {
            view,
            stream: view.stream(0..op.partitions.into()),
        };
        let from = whole(src);
        let to = whole(dst);
        self.relies.on(Rule::CopyToCore);
        ensure!(
            matches!(op.cores, CoreGroup::One | CoreGroup::Two),
            Illegal,
            "`cores` must be 1 or 2"
        );
        let part = if op.cores == CoreGroup::One {
            Part::Rearrange { from, to }
        } else {
            Part::Send { from, to }
        };
        Ok(Operation::Sequence(vec![part]))
    }
}
