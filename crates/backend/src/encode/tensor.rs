//! The tensor engine's instructions.

use index_vec::{IndexVec, index_vec};
use opentrn_isa::{self as isa, Fp32Part, Generation, PerfMode, Tile, layouts};

use super::newer::scale_partition;
use super::operands::{Operands, pattern};
use crate::ir::*;
use crate::program::{KernelProgram, Position};

pub(super) struct TensorEngine {
    /// For each statement, whether it is the last matmul of its group.
    ends_group: IndexVec<Position, bool>,
    loaded: Option<layouts::LoadWeights>,
}

/// The mask of the 32-wide bands of the array that these partitions use.
fn bands(view: &View) -> u8 {
    let count = view.partitions.div_ceil(32).next_power_of_two();
    ((1 << count) - 1) << (view.first_partition / 32)
}

fn tile(operands: Operands, view: &View) -> Tile<3> {
    Tile {
        address: operands.address(view),
        pattern: pattern(&view.dims.merged(), 0),
    }
}

/// As in the vendor's programs, 128 columns of 16 bits come as four bands, which the array takes in
/// at once.
pub(crate) const fn loads_in_bands(columns: usize, element_bytes: usize) -> bool {
    columns == Chip::PARTITIONS && element_bytes == 2
}

/// Weights load from the last column to the first.
fn weights_tile(operands: Operands, weights: &View) -> Tile<3> {
    let mut tile: Tile<3> = operands.backwards(weights);
    if let [columns, 1, 1] = tile.pattern.counts
        && loads_in_bands(columns.into(), bytes_of(weights.dtype) as usize)
        && let Some(band) = (tile.pattern.steps[0].checked_mul(32)).filter(|&step| step > i16::MIN)
    {
        (tile.pattern.counts, tile.pattern.steps[1]) = ([32, 4, 1], band);
    }
    tile
}

/// A source of a matmul. In double-row mode, the third loop leads from its first plane to its
/// second.
fn source(view: &View, perf: PerfMode, tile_of: impl Fn(&View) -> Tile<3>) -> Tile<3> {
    let Some((plane, step)) = (perf == PerfMode::DoubleRow)
        .then(|| view.planes())
        .flatten()
    else {
        return tile_of(view);
    };
    let mut tile = tile_of(&plane);
    tile.pattern.counts[2] = 2;
    tile.pattern.steps[2] = step as i16;
    tile
}

impl TensorEngine {
    pub fn new(program: &KernelProgram) -> TensorEngine {
        let mut ends_group = index_vec![true; program.order.len()];
        // For each tile, a mask of the banks whose next matmul adds to the group before it.
        let mut continued: IndexVec<BufferId, u8> = index_vec![0; program.kernel.buffers.len()];
        for (position, statement) in program.on(Engine::Pe).rev() {
            if let Op::Matmul { dst, begin, .. } = &statement.op {
                let banks = &mut continued[dst.buffer];
                let bank = 1 << (dst.offset / u64::from(Chip::PSUM_BANK_BYTES));
                ends_group[position] = *banks & bank == 0;
                *banks = if *begin {
                    *banks & !bank
                } else {
                    *banks | bank
                };
            }
        }
        TensorEngine {
            ends_group,
            loaded: None,
        }
    }

    pub fn forget_weights(&mut self) {
        self.loaded = None;
    }

    /// `undisturbed` says that the operation has no wait, so that the last weights cannot have been
    /// written since.
    pub fn encode(
        &mut self,
        operands: Operands,
        position: Position,
        op: &Op,
        undisturbed: bool,
        out: &mut Vec<isa::Op>,
    ) {
        let ends_group = self.ends_group[position];
        instructions(operands, op, ends_group, |instruction| match instruction {
            isa::Op::LoadWeights(load)
                if self.loaded.replace(load) == Some(load) && undisturbed => {}
            isa::Op::LoadWeightsMx(_) => {
                self.loaded = None;
                out.push(instruction);
            }
            _ => out.push(instruction),
        });
    }
}

/// The format of microscaled values. Those of fp4 lie in fours in a u16.
fn format_of(values: &View) -> Dtype {
    match values.dtype {
        Dtype::U16 => Dtype::Fp4E2,
        fp8 => fp8,
    }
}

/// A microscaled matmul, after the load of its weights from the last column to the first.
fn microscaled(
    operands: Operands,
    [dst, weights, moving]: [&View; 3],
    scales: &[Region],
    begin: bool,
    end: bool,
) -> [isa::Op; 2] {
    let [of_weights, of_moving] = [0, 1].map(|n| scales[n].with_dims(Dims::default()));
    let last_column = i64::from(dst.partitions) - 1;
    let column_elements = weights.elements() as i64 / i64::from(dst.partitions);
    let load = layouts::LoadWeightsMx {
        src: operands.address(&weights.advanced(last_column * column_elements)),
        dtype: format_of(weights),
        count: 4 * u16::from(dst.partitions),
        step: -1,
        scales: operands.address(&of_weights.advanced(last_column)),
        scale_partition: scale_partition(&of_weights),
        rows: weights.partitions,
        columns: dst.partitions,
        row_groups: bands(weights),
        column_groups: 0xf,
    };
    let matmul = layouts::MatmulMx {
        dst: tile(operands, dst),
        dst_type: dst.dtype,
        src: operands.address(moving),
        dtype: format_of(moving),
        count: 4 * dst.elements() as u16,
        step: 1,
        scales: operands.address(&of_moving),
        scale_partition: scale_partition(&of_moving),
        rows: load.rows,
        columns: load.columns,
        row_groups: load.row_groups,
        column_groups: load.column_groups,
        begin,
        end,
        ..Default::default()
    };
    [isa::Op::LoadWeightsMx(load), isa::Op::MatmulMx(matmul)]
}

/// Each matmul follows a load of its weights.
pub(super) fn instructions(
    operands: Operands,
    op: &Op,
    ends_group: bool,
    mut emit: impl FnMut(isa::Op),
) {
    let (dst, weights, moving, begin, transpose) = match op {
        Op::Matmul {
            dst,
            weights,
            moving,
            begin,
            scales,
            ..
        } if !scales.is_empty() => {
            let both = microscaled(operands, [dst, weights, moving], scales, *begin, ends_group);
            return both.into_iter().for_each(emit);
        }
        Op::Matmul {
            dst,
            weights,
            moving,
            begin,
            ..
        } => (dst, weights, moving, *begin, false),
        Op::Transpose { dst, src, identity } => (dst, src, identity, true, true),
        _ => return,
    };
    let perf = if matches!(
        op,
        Op::Matmul {
            double_row: true,
            ..
        }
    ) {
        PerfMode::DoubleRow
    } else {
        PerfMode::None
    };
    let fp32 = bytes_of(weights.dtype) == 4;
    let rows = weights.partitions;
    let columns = dst.partitions;
    let row_groups = bands(weights);
    // A product into some of a tile's partitions leaves the other bands of the array to others.
    let is_tiled = columns < operands.kernel.buffer(dst.buffer).partitions
        && perf == PerfMode::None
        && !transpose;
    let column_groups = if is_tiled || dst.first_partition > 0 {
        bands(dst)
    } else {
        0xf
    };
    // As in the vendor's programs: no document explains these values.
    let (load_bus, matmul_bus) = match operands.kernel.chip.generation {
        Generation::Trn1 if column_groups != 0xf => (1, 1),
        Generation::Trn1 => (if fp32 || columns < 128 { 2 } else { 15 }, 16),
        _ => (0, 0),
    };
    // As in the vendor's trn3 program, a matmul of floats names the type of its result, and a
    // transpose does not.
    let names_result = operands.kernel.chip.generation >= Generation::Trn3
        && !transpose
        && dst.dtype != Dtype::U32;
    let parts: &[Fp32Part] = match (fp32, transpose) {
        (false, _) => &[Fp32Part::None],
        (true, true) => &[Fp32Part::Low],
        (true, false) => &[Fp32Part::Low, Fp32Part::High],
    };
    for (n, &part) in parts.iter().enumerate() {
        let load = layouts::LoadWeights {
            src: source(weights, perf, |plane| weights_tile(operands, plane)),
            dtype: weights.dtype,
            part,
            perf,
            transpose,
            rows,
            columns,
            row_groups,
            column_groups,
            bus: load_bus,
            ..Default::default()
        };
        emit(isa::Op::LoadWeights(load));
        emit(isa::Op::Matmul(layouts::Matmul {
            dst: tile(operands, dst),
            src: source(moving, perf, |plane| tile(operands, plane)),
            perf,
            dtype: moving.dtype,
            part: if fp32 {
                Fp32Part::Whole
            } else {
                Fp32Part::None
            },
            begin: begin && n == 0,
            end: ends_group && n + 1 == parts.len(),
            bus: matmul_bus,
            dst_type: if names_result {
                dst.dtype
            } else {
                Dtype::Invalid
            },
            transpose,
            rows,
            columns,
            row_groups,
            column_groups,
            ..Default::default()
        }));
    }
}
