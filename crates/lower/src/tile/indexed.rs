//! Gather and scatter, by indirect DMA.

use opentrn_backend::ir::{Dtype, Op, View, bytes_of};
use opentrn_hlo::ElementType;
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
    let most = TILE_BYTES / indexed.table.element.bytes() / indexed.length;
    super::rows::rows_in_a_partition(left, most.clamp(1, MOST_STARTS))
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
        let may_drop = starts.element == ElementType::U32;
        // A start of 64 bits is fetched as its two words.
        let words = starts.element.bytes() / 4;
        let starts = Access {
            buffer: starts.buffer,
            element: if words == 1 {
                starts.element
            } else {
                ElementType::U32
            },
            at: Affine {
                offset: starts.at.offset * words as i64,
                strides: smallvec![starts.at.strides[0] * words as i64, 1],
            },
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
            if let Some(rows) = rows.filter(|_| gathers && first == 0) {
                self.admit_rows(runs, [*count, *length], rows);
            }
            let mut patch = Patch {
                origin: smallvec![first, 0],
                rows,
                free: smallvec![Span::new(0, each)],
            };
            patch.free.extend((words > 1).then(|| Span::new(1, words)));
            let indices = self.fetch(&patch.window(&starts));
            let mut indices = self.contiguous(&indices, each, words);
            if words > 1 {
                let own = self
                    .kernel
                    .sbuf(Dtype::U32, partitions as u32, 2 * each as u32);
                self.kernel.copy(own, indices);
                indices = own.typed(Dtype::I64).run(0, each as u32);
            }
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
                    if may_drop {
                        self.scatter_or_drop(table, src, indices);
                    } else {
                        self.kernel.push(Op::Scatter {
                            table,
                            src,
                            indices,
                            step: 1,
                        });
                    }
                }
            }
            first += partitions * each;
        }
    }

    /// DGE leaves out each run that would pass the table's end. It takes an index from each
    /// partition in turn, so it moves one column of runs at a time.
    fn scatter_or_drop(&mut self, table: View, src: View, indices: View) {
        let length = src.elements() / indices.elements();
        for column in 0..indices.elements() {
            self.kernel.push(Op::IndexedDma {
                dst: table.run(0, length as u32).into(),
                src: src.run(column * length, length as u32).into(),
                indices: indices.run(column, 1),
                step: bytes_of(table.dtype) as u32,
                on_dst: true,
                skip: true,
                add: false,
            });
        }
    }

    /// A tile of `[runs]` or `[runs, length]` as one run in each partition.
    fn contiguous(&mut self, tile: &super::pattern::Tile, runs: usize, length: usize) -> View {
        let shape = [dim(runs, length as i64), dim(length, 1)];
        self.laid_out(tile, &Runs::new(&shape[..tile.dims.len()], 1, true))
            .run(0, (runs * length) as u32)
    }
}
