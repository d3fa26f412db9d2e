//! The runtime turns each `dma` into one of four instructions that the device has. This turns them
//! back.

use crate::layouts::{Dge, DgeExtension};
use crate::{Chip, DgeKind, Op, Pattern};

/// What completion adds where the instruction has no field for it: one for each DMA engine, as in
/// every known `dma`.
const INCREMENT: u8 = Chip::DMA_ENGINES as u8;

/// The priority, and the bits that are reserved.
fn configured(config: u8) -> Dge {
    Dge {
        priority: config & 7,
        config: config >> 3,
        increment: INCREMENT,
        ..Dge::default()
    }
}

impl Op {
    /// The `dma` and extension that a `device_` transfer stands for. `None` for every other
    /// instruction.
    pub fn as_dge(&self, chip: &Chip) -> Option<(Dge, DgeExtension)> {
        let one_loop = |pattern: Pattern<1, i32>| Pattern {
            steps: [pattern.steps[0], 1],
            counts: [pattern.counts[0], 1],
        };
        let mut more = DgeExtension::default();
        macro_rules! common {
            ($op:ident) => {
                Dge {
                    dst: $op.dst,
                    dst_type: $op.dst_type,
                    dst_bound: $op.dst_bound,
                    src: $op.src,
                    src_type: $op.src_type,
                    src_bound: $op.src_bound,
                    semaphore: $op.semaphore,
                    ..configured($op.config)
                }
            };
        }
        let dma = match *self {
            Op::DeviceDma(op) => {
                more.compute = op.compute;
                Dge {
                    dst_run: op.dst_run,
                    dst_loops: op.dst_loops,
                    src_run: op.src_run,
                    src_loops: op.src_loops,
                    increment: op.increment,
                    ..common!(op)
                }
            }
            Op::DeviceIndexedDma(op) => {
                more = DgeExtension {
                    mode: op.mode,
                    index_error: op.index_error,
                    repeated_indices: op.repeated_indices,
                    gather_dim: op.gather_dim,
                    scatter_dim: op.scatter_dim,
                    index_partitions: op.index_partitions,
                    compute: op.compute,
                    src_indices: op.src_indices,
                    dst_indices: op.dst_indices,
                    ..more
                };
                Dge {
                    kind: DgeKind::Indirect,
                    dst_run: op.dst_run,
                    dst_loops: one_loop(op.dst_loops),
                    src_run: op.src_run,
                    src_loops: one_loop(op.src_loops),
                    increment: op.increment,
                    ..common!(op)
                }
            }
            Op::DeviceTransposeDma(op) => {
                let bytes = op
                    .src_type
                    .element(chip)
                    .map_or(0, |element| element.bytes() as u16);
                more.tile_row_step = op.tile_row_step;
                more.tile_rows = op.tile_rows;
                more.tile_columns = op.tile_columns;
                Dge {
                    kind: DgeKind::Transpose,
                    dst_run: bytes * u16::from(op.tile_rows),
                    dst_loops: op.dst_loops,
                    src_run: bytes * u16::from(op.tile_columns),
                    src_loops: op.src_loops,
                    ..common!(op)
                }
            }
            Op::DeviceGatherTransposeDma(op) => {
                more.gather_dim = op.gather_dim;
                more.index_partitions = op.index_partitions;
                more.src_indices = op.indices;
                Dge {
                    kind: DgeKind::GatherTranspose,
                    dst_run: op.run,
                    dst_loops: Pattern {
                        steps: [2, op.dst_step],
                        counts: op.dst_counts,
                    },
                    src_run: op.run,
                    src_loops: op.src_loops,
                    ..common!(op)
                }
            }
            _ => return None,
        };
        Some((dma, more))
    }
}
