//! Gather and scatter, by indirect DMA.

use opentrn_backend::ir::Op;
use smallvec::smallvec;

use super::Tiler;
use super::patch::{PARTITIONS, Patch, Span, dim, dtype, pieces};
use super::route::Runs;
use crate::nest::{Access, Affine, Indexed};

/// Of each partition. The number is a guess.
const TILE_BYTES: usize = 8 << 10;
/// Each start becomes a 64-bit address in SBUF. The number is a guess.
const MOST_STARTS: usize = 256;

pub fn runs_in_a_partition(indexed: &Indexed, left: usize) -> usize {
    (left / PARTITIONS).clamp(
        1,
        (TILE_BYTES / indexed.table.element.bytes() / indexed.length).clamp(1, MOST_STARTS),
    )
}

impl Tiler<'_> {
    pub(super) fn indexed(&mut self, indexed: &Indexed, gathers: bool) {
        let Indexed {
            count,
            length,
            table,
            starts,
            runs,
            origin,
        } = indexed;
        self.kernel.resume(*origin);
        let dtype = dtype(table.element);
        let most = TILE_BYTES / table.element.bytes();
        let hbm = if gathers {
            self.saved(table.buffer)
        } else {
            self.evict(table.buffer)
        }
        .typed(dtype);
        let starts = Access {
            at: Affine {
                strides: smallvec![starts.at.strides[0], 0],
                ..starts.at
            },
            ..*starts
        };

        // Full tiles, then one with as many starts in each partition as go round, then one with a
        // start in each.
        let mut first = 0;
        while first < *count {
            let each = runs_in_a_partition(indexed, count - first);
            let partitions = ((count - first) / each).min(PARTITIONS);
            let rows = Some(Span {
                axis: 0,
                count: partitions,
                scale: each,
            });
            let mut patch = Patch {
                origin: smallvec![first, 0],
                rows,
                free: smallvec![Span::new(0, each)],
            };
            let indices = self.fetch(&patch.window(&starts));
            let indices = self.contiguous(&indices, each, 1);
            for (start, length) in pieces(*length, most) {
                patch.origin[1] = start;
                patch.free = smallvec![Span::new(0, each), Span::new(1, length)];
                let window = patch.window(runs);
                let table = hbm.run(table.at.offset as u64 + start as u64, 1);
                if gathers {
                    let dst = self
                        .kernel
                        .sbuf(dtype, partitions as u32, (each * length) as u32);
                    self.kernel.push(Op::Gather {
                        dst,
                        table,
                        indices,
                        step: 1,
                    });
                    self.store(
                        &window,
                        &dst.with_dims(vec![dim(each, length as i64), dim(length, 1)]),
                    );
                } else {
                    let updates = self.fetch(&window);
                    let src = self.contiguous(&updates, each, length);
                    self.kernel.push(Op::Scatter {
                        table,
                        src,
                        indices,
                        step: 1,
                    });
                }
            }
            first += partitions * each;
        }
    }

    /// A tile of `[runs]` or `[runs, length]` as one run in each partition.
    fn contiguous(
        &mut self,
        tile: &super::pattern::Tile,
        runs: usize,
        length: usize,
    ) -> opentrn_backend::ir::View {
        let shape = [dim(runs, length as i64), dim(length, 1)];
        self.laid_out(tile, &Runs::new(&shape[..tile.dims.len()], 1, true))
            .run(0, (runs * length) as u32)
    }
}
