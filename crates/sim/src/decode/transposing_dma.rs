//! DGE transfers that transpose on their way into SBUF.

use opentrn_isa::layouts::{Dge, DgeExtension};
use opentrn_isa::{Generation, Memory};
use opentrn_num::Element;
use smallvec::smallvec;

use super::Decoder;
use super::dma::check_size;
use crate::error::{Result, ensure};
use crate::evidence::Rule;
use crate::memory::Loop;
use crate::operation::{DmaWork, Side, Transfer, TransferKind, Window};

impl Decoder<'_> {
    /// The bytes of an element.
    fn transposed_element(&self, op: &Dge, more: &DgeExtension, dst: &Window) -> Result<usize> {
        ensure!(
            self.chip.generation >= Generation::Trn2,
            Illegal,
            "{} has no transposing DGE",
            self.chip.name
        );
        let copies = op.src_type == op.dst_type && more.compute == Default::default();
        ensure!(
            copies,
            Illegal,
            "a transposing transfer can neither convert nor combine"
        );
        let into_sbuf = self.variables.span(dst.var, 0, 1, &[])?.columns.is_some();
        ensure!(
            into_sbuf && dst.offset % 32 == 0,
            Illegal,
            "a transposing transfer writes SBUF, at a multiple of 32"
        );
        Ok(self.element(op.src_type)?.bytes())
    }

    /// The loops of each side step from tile to tile. A source's row and a destination's partition
    /// are one run.
    pub(super) fn transposed_tiles(
        &self,
        op: &Dge,
        more: &DgeExtension,
        src: Window,
        dst: Window,
    ) -> Result<DmaWork> {
        let element_bytes = self.transposed_element(op, more, &dst)?;
        let rows = usize::from(more.tile_rows);
        let columns = usize::from(more.tile_columns);
        let one_tile = src.run == columns * element_bytes && dst.run == rows * element_bytes;
        ensure!(
            one_tile,
            Unsupported,
            "a transposing transfer whose runs are not the rows and columns of its tile"
        );
        self.relies.on(Rule::DgeTranspose);
        let side = |window: Window, within: Loop, bound| {
            let span = self.bounded(&window, &[within, window.loops[0], window.loops[1]], bound)?;
            Result::Ok(span.map(|span| Side {
                span,
                element: Element::U8,
                scale: 1.0,
            }))
        };
        let from = side(
            src,
            Loop {
                count: rows,
                step: more.tile_row_step as isize,
            },
            op.src_bound,
        )?;
        let to = side(
            dst,
            Loop {
                count: columns,
                step: Memory::Sbuf.stride() as isize,
            },
            op.dst_bound,
        )?;
        let (Some(from), Some(to)) = (from, to) else {
            return Ok(DmaWork::Skipped);
        };
        let kind = TransferKind::Transpose {
            rows,
            columns,
            element_bytes,
        };
        Transfer::checked(kind, smallvec![from], to).map(DmaWork::Direct)
    }

    pub(super) fn gather_transpose(
        &self,
        op: &Dge,
        more: &DgeExtension,
        src: Window,
        dst: Window,
    ) -> Result<DmaWork> {
        ensure!(
            self.transposed_element(op, more, &dst)? == 2,
            Illegal,
            "a gather transposes elements of 16 bits"
        );
        ensure!(
            src.run <= 256 && src.run.is_multiple_of(2),
            Illegal,
            "a run has 1 to 128 elements, one a partition"
        );
        let [runs, rows] = src.loops;
        let [columns, blocks] = dst.loops;
        let known = more.gather_dim == 1
            && columns.count == rows.count
            && columns.step == 2
            && blocks.count == runs.count;
        ensure!(
            known,
            Unsupported,
            "a transposing gather whose rows do not become neighbouring columns"
        );
        ensure!(
            rows.count.is_multiple_of(16),
            Illegal,
            "a transposing gather takes a multiple of 16 indices"
        );
        check_size(rows.count * runs.count, src.run)?;
        self.relies.on(Rule::DgeGatherTranspose);
        let indices = self.index_window(more.src_indices, more.index_partitions, rows.count)?;
        Ok(DmaWork::GatherTranspose {
            indices,
            src,
            dst,
            skip: op.src_bound.skips(),
        })
    }
}
