//! Matmuls in the MX formats, on trn3's instruction for them.
//!
//! A partition holds a quad of neighbouring values of the depth, so one matmul sums 512. Where a
//! quad's bytes are neighbours, it is fetched as one word, and transposed as any word would be.
//! Otherwise a copy interleaves them. The 16 scales of a matmul's column lie in four partitions of
//! each quadrant, and those of four matmuls share a tile.
//!
//! A panel of the rows' operand stays in SBUF while strips of the other pass through.

use opentrn_backend::ir::{Chip, Dim, Dtype, Op, Region, View};
use opentrn_hlo::{ElementType, Result};
use opentrn_isa::rules::QUADRANT;

use super::Tiler;
use super::patch::{PARTITIONS, Window, dim, dtype, pieces, unsigned};
use crate::nest::{Access, Microscaled, QUAD, SCALED_BLOCK};

const BANK_ELEMENTS: usize = Chip::PSUM_BANK_BYTES as usize / 4;
/// The partitions of a quadrant that hold one matmul's scales.
const SCALE_ROWS: usize = QUADRANT as usize * QUAD / SCALED_BLOCK;
/// The matmuls whose scales the instruction can find in one tile.
const STEPS_IN_A_CELL: usize = 4;

/// Some steps of the depth, for some rows or columns, in SBUF.
struct Cell {
    /// `[steps, count]` words.
    values: View,
    scales: View,
    steps: usize,
    step_words: i64,
    count: usize,
}

/// Where a strip of an operand is.
#[derive(Clone, Copy)]
struct Strip {
    /// 0 for the rows' operand, and 1 for the columns'.
    side: usize,
    batch: usize,
    first: usize,
    count: usize,
}

impl Strip {
    fn offset(self, access: &Access) -> i64 {
        let at = &access.at;
        at.offset
            + self.batch as i64 * at.strides[0]
            + self.first as i64 * at.strides[1 + self.side]
    }
}

impl Tiler<'_> {
    pub(super) fn microscaled(&mut self, step: &Microscaled) -> Result<()> {
        let [batches, rows, columns] = step.sizes;
        let steps = (step.depth / QUAD).div_ceil(PARTITIONS);
        let tiles = rows.div_ceil(PARTITIONS) * columns.div_ceil(BANK_ELEMENTS);
        self.check_size(batches.saturating_mul(tiles * steps), step.origin)?;
        self.kernel.resume(step.origin);
        self.evict_all();
        // The panel takes half of SBUF. A strip takes an eighth, so that two and their staging fit.
        let sbuf = self.kernel.chip().sbuf_bytes as usize;
        let fitting = |side: usize, bytes: usize| {
            let each = steps * step.operands[side].quad_bytes() + steps.div_ceil(STEPS_IN_A_CELL);
            (bytes / each / PARTITIONS).max(1) * PARTITIONS
        };
        let panel = rows
            .div_ceil(rows.div_ceil(fitting(0, sbuf / 2)))
            .next_multiple_of(PARTITIONS);
        let width = fitting(1, sbuf / 8).min(BANK_ELEMENTS);
        for batch in 0..batches {
            for (top, height) in pieces(rows, panel) {
                let mut held: Vec<Vec<Cell>> = Vec::new();
                for (first, count) in pieces(columns, width) {
                    let moving = Strip {
                        side: 1,
                        batch,
                        first,
                        count,
                    };
                    let passing = self.fetch_cells(step, moving);
                    for (number, (first, count)) in pieces(height, PARTITIONS).enumerate() {
                        let stationary = Strip {
                            side: 0,
                            batch,
                            first: top + first,
                            count,
                        };
                        if number == held.len() {
                            held.push(self.fetch_cells(step, stationary));
                        }
                        let sum = self.scaled_sum(step, [&held[number], &passing]);
                        self.store_sum(&step.result, [stationary, moving], sum);
                    }
                }
            }
        }
        Ok(())
    }

    fn scaled_sum(&mut self, step: &Microscaled, [stationary, moving]: [&[Cell]; 2]) -> View {
        let dst = self.kernel.psum(
            Dtype::F32,
            stationary[0].count as u32,
            moving[0].count as u32,
        );
        let mut begin = true;
        for cells in stationary.iter().zip(moving) {
            for number in 0..cells.0.steps {
                let (weights, weights_scales) = cells.0.step(number, step.operands[0].format);
                let (moving, moving_scales) = cells.1.step(number, step.operands[1].format);
                self.kernel.push(Op::Matmul {
                    dst,
                    weights,
                    moving,
                    begin: std::mem::take(&mut begin),
                    double_row: false,
                    scales: vec![weights_scales, moving_scales],
                });
            }
        }
        dst
    }

    fn store_sum(&mut self, result: &Access, [rows, columns]: [Strip; 2], sum: View) {
        let strides = &result.at.strides;
        let window = Window {
            buffer: result.buffer,
            dtype: dtype(result.element),
            offset: rows.offset(result) + columns.first as i64 * strides[2],
            rows: dim(rows.count, strides[1]),
            free: vec![dim(columns.count, strides[2])],
        };
        let tile = self.packed_copy(&sum.with_dims(vec![dim(columns.count, 1)]), window.dtype);
        self.store(&window, &tile);
    }

    /// The whole depth of a strip. Its last step may have fewer partitions, and is then a cell.
    fn fetch_cells(&mut self, step: &Microscaled, strip: Strip) -> Vec<Cell> {
        let quads = step.depth / QUAD;
        let whole = pieces(quads / PARTITIONS, STEPS_IN_A_CELL)
            .map(|(first, steps)| (first, steps, PARTITIONS));
        let rest = (!quads.is_multiple_of(PARTITIONS)).then_some((
            quads / PARTITIONS,
            1,
            quads % PARTITIONS,
        ));
        let operand = &step.operands[strip.side];
        let cell = |(first, steps, partitions)| {
            let (values, step_words) = self.fetch_quads(
                &operand.values,
                operand.quad_bytes(),
                strip,
                [first, steps, partitions],
            );
            Cell {
                values,
                scales: self.fetch_scales(&operand.scales, strip, [first, steps, partitions]),
                steps,
                step_words,
                count: strip.count,
            }
        };
        whole.chain(rest).map(cell).collect()
    }

    /// The first word, and the words from one step to the next. A step's words are one run.
    fn fetch_quads(
        &mut self,
        values: &Access,
        bytes: usize,
        strip: Strip,
        [first, steps, partitions]: [usize; 3],
    ) -> (View, i64) {
        let [own, quad, byte] = [1 + strip.side, 3, 4].map(|axis| values.at.strides[axis]);
        let offset = strip.offset(values) + (first * PARTITIONS) as i64 * quad;
        let are_words = byte == 1 && [offset, own, quad].iter().all(|at| at % bytes as i64 == 0);
        let unit = if are_words { bytes } else { 1 };
        let parts = bytes / unit;
        let [offset, own, quad] = [offset, own, quad].map(|at| at / unit as i64);
        let mut free = vec![dim(steps, PARTITIONS as i64 * quad), dim(strip.count, own)];
        free.extend((!are_words).then(|| dim(parts, byte)));
        let mut tile = self.fetch(&Window {
            buffer: values.buffer,
            dtype: unsigned(unit as u64),
            offset,
            rows: dim(partitions, quad),
            free,
        });
        if !are_words || tile.dims[1] != dim(strip.count, 1) {
            let run = strip.count * parts;
            let mut dims = vec![
                dim(steps, run as i64),
                dim(strip.count, parts as i64),
                dim(parts, 1),
            ];
            dims.truncate(tile.dims.len());
            let packed = self
                .kernel
                .sbuf(tile.dtype, partitions as u32, (steps * run) as u32)
                .with_dims(dims);
            self.copy(&packed, &tile);
            tile = packed;
        }
        let step_words = i64::from(tile.dims[0].step) / parts as i64;
        (tile.typed(unsigned(bytes as u64)).run(0, 1), step_words)
    }

    fn fetch_scales(
        &mut self,
        scales: &Access,
        strip: Strip,
        [first, steps, partitions]: [usize; 3],
    ) -> View {
        let hbm = self.saved(scales.buffer).typed(Dtype::U8);
        let tile = self
            .kernel
            .sbuf(Dtype::U8, partitions as u32, strip.count as u32);
        let block = scales.at.strides[3];
        let in_a_step = PARTITIONS * QUAD / SCALED_BLOCK;
        for quadrant in 0..partitions / QUADRANT as usize {
            let offset =
                strip.offset(scales) + (first * in_a_step + quadrant * SCALE_ROWS) as i64 * block;
            let dims = [
                dim(steps, in_a_step as i64 * block),
                dim(SCALE_ROWS, block),
                dim(strip.count, 1),
            ];
            let rows = tile.rows(quadrant as u32 * QUADRANT, (steps * SCALE_ROWS) as u32);
            self.transfer(&rows.into(), &hbm.region(offset as u64, dims));
        }
        tile
    }
}

impl Cell {
    /// The values and the scales of one matmul.
    fn step(&self, number: usize, format: ElementType) -> (View, Region) {
        let count = self.count as u32;
        let start = self.values.advanced(number as i64 * self.step_words);
        let values = match format {
            ElementType::F8E4M3Fn => start.typed(Dtype::Fp8E4).run(0, QUAD as u32 * count),
            ElementType::F8E5M2 => start.typed(Dtype::Fp8E5).run(0, QUAD as u32 * count),
            _ => start.run(0, count),
        };
        let spanned = u32::from(self.scales.partitions) - QUADRANT + SCALE_ROWS as u32;
        let scales = self.scales.rows((number * SCALE_ROWS) as u32, spanned);
        (values, scales.region(0, [Dim::new(count, 1)]))
    }
}
