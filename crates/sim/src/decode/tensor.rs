//! The tensor engine's instructions.

use opentrn_isa::{Dtype, Fp32Part, Generation, Instruction, Op, Pattern, PerfMode, Tile, layouts};
use opentrn_num::simd::Change;
use opentrn_num::{Element, FloatOp};

use super::Decoder;
use crate::error::{Result, ensure, error};
use crate::evidence::Rule;
use crate::memory::{Space, View};
use crate::operation::{ArrayTile, LoadWeights, Matmul, Opening, Operation};

/// The rows or columns that a mask of 32-wide groups and a count select.
pub(super) fn band(groups: u8, count: u8, what: &str) -> Result<std::ops::Range<usize>> {
    ensure!(
        matches!(groups, 1 | 2 | 4 | 8 | 3 | 12 | 15),
        Illegal,
        "the mask of {what} groups is {groups:#x}"
    );
    let first = 32 * groups.trailing_zeros() as usize;
    let most = 32 * groups.count_ones() as usize;
    ensure!(
        (1..=most).contains(&count.into()),
        Illegal,
        "{count} {what}s do not fit in groups {groups:#x}"
    );
    Ok(first..first + usize::from(count))
}

/// In double-pixel mode, each step of a pattern takes two neighbouring elements.
fn with_pixel_pairs(tile: &Tile<3>, mode: PerfMode) -> Tile<4> {
    let Pattern {
        steps: [s0, s1, s2],
        counts: [c0, c1, c2],
    } = tile.pattern;
    let pattern = match mode {
        PerfMode::DoublePixel => Pattern {
            steps: [1, s0, s1, s2],
            counts: [2, c0, c1, c2],
        },
        _ => Pattern {
            steps: [s0, s1, s2, 0],
            counts: [c0, c1, c2, 1],
        },
    };
    Tile {
        address: tile.address,
        pattern,
    }
}

/// In double-row mode, the outermost loop of a pattern leads from one plane of elements to the
/// other.
fn planes(both: View) -> Result<[View; 2]> {
    let (count, step) = both.loops[2];
    let valid = count == 2 && step % 16 == 0;
    ensure!(
        valid,
        Illegal,
        "with `double_row`, the third loop has a count of 2 and a step that is a multiple of 16"
    );
    let first = View {
        len: both.len / 2,
        loops: [both.loops[0], both.loops[1], (1, 0), (1, 0)],
        ..both
    };
    Ok([
        first,
        View {
            offset: first.offset.wrapping_add_signed(step.into()),
            ..first
        },
    ])
}

/// The last column is loaded first, so the columns in order are the pattern walked backwards.
fn backwards(mut src: View) -> Result<View> {
    for (count, step) in &mut src.loops {
        let span = (i32::from(*count) - 1) * i32::from(*step) * src.element.bytes() as i32;
        ensure!(
            *step != i16::MIN || *count == 1,
            Unsupported,
            "weights with a step of {step}"
        );
        src.offset = src.offset.wrapping_add_signed(span);
        *step = step.wrapping_neg();
    }
    Ok(src)
}

/// Only fp32 has parts, and only u8 a zero point.
fn change(part: Option<FloatOp>, zero_point: u8) -> Change {
    match (part, zero_point) {
        (Some(part), _) => Change::Part(part),
        (None, 0) => Change::None,
        (None, _) => Change::Subtract(zero_point),
    }
}

impl Decoder<'_> {
    fn check_mode(&self, mode: PerfMode, element: Element, column_groups: u8) -> Result {
        match (mode, element) {
            (PerfMode::None, _) => {}
            (PerfMode::DoublePixel, Element::U8) => self.relies.on(Rule::DoublePixel),
            (PerfMode::DoubleRow, Element::Fp8(_)) => {
                ensure!(
                    self.chip.generation >= Generation::Trn2,
                    Illegal,
                    "`double_row` of fp8 needs trn2"
                );
                ensure!(
                    column_groups == 15,
                    Illegal,
                    "`double_row` takes all column groups"
                );
                self.relies.on(Rule::DoubleRow);
            }
            (_, Element::U8) => {
                return Err(error!(
                    Unsupported,
                    "`{mode}` of u8, whose operands no source describes"
                ));
            }
            _ => return Err(error!(Illegal, "`{mode}` does not take {element:?}")),
        }
        Ok(())
    }

    /// An indirect source, if this is one. The rules are those of NKI's reference for `nc_matmul`.
    fn indirect_source(
        &self,
        src: &Tile<3>,
        dtype: Dtype,
        mode: PerfMode,
        tile: &ArrayTile,
    ) -> Result<Option<View>> {
        let Some(listed) = src.listed() else {
            return Ok(None);
        };
        ensure!(
            mode == PerfMode::None,
            Unsupported,
            "an indirect operand with `{mode}`"
        );
        let allowed = matches!(
            dtype,
            Dtype::Bf16 | Dtype::F16 | Dtype::Fp8E4 | Dtype::Fp8E5
        );
        ensure!(
            allowed,
            Illegal,
            "an indirect operand of the Tensor Engine is bf16, f16, fp8_e4 or fp8_e5"
        );
        let is_first = tile.rows.start == 0 && tile.columns.start == 0;
        ensure!(
            is_first,
            Illegal,
            "with an indirect operand, the rows and columns start at 0"
        );
        self.listed(listed, dtype, tile.rows.len() as u8).map(Some)
    }

    /// The field has a byte for each element of a pair, and the vendor's compiler makes the two
    /// equal.
    fn zero_point(&self, quant_offset: u16, element: Element) -> Result<u8> {
        let [low, high] = quant_offset.to_le_bytes();
        ensure!(
            quant_offset == 0 || element == Element::U8,
            Illegal,
            "only u8 has a quantisation offset"
        );
        ensure!(
            low == high,
            Unsupported,
            "a `quant_offset` whose two bytes differ"
        );
        self.relies.on_if(low != 0, Rule::ZeroPoint);
        Ok(low)
    }

    fn part(&self, part: Fp32Part, element: Element) -> Result<Option<FloatOp>> {
        let supported = element.is_float() || element == Element::U8;
        ensure!(supported, Unsupported, "a matmul of {element:?}");
        let op = match part {
            Fp32Part::None | Fp32Part::Whole => return Ok(None),
            Fp32Part::Low => FloatOp::LowPart,
            Fp32Part::High => FloatOp::HighPart,
        };
        ensure!(
            matches!(element, Element::F32 | Element::F32R),
            Illegal,
            "only fp32 has a {part} part"
        );
        self.relies.on(Rule::Fp32Split);
        Ok(Some(op))
    }

    pub(super) fn load_weights(&self, op: &layouts::LoadWeights) -> Result<Operation> {
        let rows = band(op.row_groups, op.rows, "row")?;
        let tile = ArrayTile {
            rows,
            columns: band(op.column_groups, op.columns, "column")?,
        };
        let indirect = self.indirect_source(&op.src, op.dtype, op.perf, &tile)?;
        // No source says whether a list is followed from the last column, as a pattern is.
        ensure!(
            indirect.is_none() || op.forward,
            Unsupported,
            "indirect weights without `forward`"
        );
        let src = indirect.map_or_else(|| self.view(&op.src, op.dtype, op.rows), Ok)?;
        ensure!(src.space != Space::Psum, Illegal, "weights come from SBUF");
        self.check_mode(op.perf, src.element, op.column_groups)?;
        let zero_point = self.zero_point(op.quant_offset, src.element)?;
        let double_row = op.perf == PerfMode::DoubleRow;
        let [src, second_plane] = if double_row { planes(src)? } else { [src; 2] };
        ensure!(
            src.len == u32::from(op.columns),
            Illegal,
            "`src` has {} elements for {} columns",
            src.len,
            op.columns
        );
        let in_order = |plane| {
            if op.forward {
                Ok(plane)
            } else {
                backwards(plane)
            }
        };
        let src = in_order(src)?;
        let element = src.element;
        let transpose = op.transpose || op.transpose_flag;
        let trn3_form = op.forward || op.transpose_flag || op.background;
        ensure!(
            !trn3_form || self.chip.generation >= Generation::Trn3,
            Illegal,
            "these load flags need trn3"
        );
        let plain = op.perf == PerfMode::None && zero_point == 0;
        ensure!(
            plain || !transpose,
            Illegal,
            "a transpose has no `perf` mode and no quantisation offset"
        );
        if transpose {
            ensure!(
                self.chip.transpose_mode,
                Illegal,
                "{} has no transpose mode",
                self.chip.name
            );
            ensure!(
                element.bytes() <= 4,
                Illegal,
                "the array holds at most 32 bits"
            );
        }
        let part = if transpose || double_row {
            None
        } else {
            self.part(op.part, element)?
        };
        Ok(Operation::LoadWeights(LoadWeights {
            src,
            second_plane: double_row.then(|| in_order(second_plane)).transpose()?,
            change: change(part, zero_point),
            tile,
            transpose,
        }))
    }

    pub(super) fn matmul(&self, op: &layouts::Matmul) -> Result<Operation> {
        let rows = band(op.row_groups, op.rows, "row")?;
        let tile = ArrayTile {
            rows,
            columns: band(op.column_groups, op.columns, "column")?,
        };
        let indirect = self.indirect_source(&op.src, op.dtype, op.perf, &tile)?;
        let transposes = op.transpose || op.transpose_flag;
        ensure!(
            indirect.is_none() || !transposes,
            Illegal,
            "a transpose's moving operand cannot be indirect"
        );
        ensure!(
            op.dst.listed().is_none(),
            Unsupported,
            "an indirect destination of a matmul"
        );
        let src = indirect.map_or_else(
            || self.view(&with_pixel_pairs(&op.src, op.perf), op.dtype, op.rows),
            Ok,
        )?;
        ensure!(src.space != Space::Psum, Illegal, "a matmul reads SBUF");
        self.check_mode(op.perf, src.element, op.column_groups)?;
        let zero_point = self.zero_point(op.quant_offset, src.element)?;
        let planes = (op.perf == PerfMode::DoubleRow)
            .then(|| planes(src))
            .transpose()?;
        let (src, second_plane) =
            planes.map_or((src, None), |[first, second]| (first, Some(second)));
        let destination = |dtype| {
            let dst = self.view(&with_pixel_pairs(&op.dst, op.perf), dtype, op.columns)?;
            ensure!(dst.space == Space::Psum, Illegal, "a matmul writes PSUM");
            self.same_length(&dst, &[src])?;
            ensure!(
                dst.stream(0..1).is_disjoint(),
                Unsupported,
                "a matmul whose destination may repeat elements"
            );
            Ok(dst)
        };
        let sum_type = match op.dst_type {
            Dtype::Bf16 => Dtype::Bf16,
            _ if src.element.is_float() => Dtype::F32,
            _ => Dtype::U32,
        };
        let known_type = [Dtype::Invalid, sum_type, op.dtype].contains(&op.dst_type);
        ensure!(
            known_type,
            Unsupported,
            "matmul results of type `{}`",
            op.dst_type
        );
        let trn3_form = op.dst_type != Dtype::Invalid || op.add_flag || op.transpose_flag;
        ensure!(
            !trn3_form || self.chip.generation >= Generation::Trn3,
            Illegal,
            "these matmul flags need trn3"
        );
        let fresh_banks = if op.begin {
            1 << op.zero_banks as usize
        } else {
            0
        };
        self.relies.on(Rule::SummationOrder);
        self.relies.on_if(
            fresh_banks > 1 || op.begin_adding || sum_type == Dtype::Bf16,
            Rule::RareAccumulation,
        );
        self.relies.on_if(op.add_flag, Rule::AddFlag);
        self.relies.on_if(tile.columns.start > 0, Rule::ArrayTiling);
        let part = if src.element.is_float() {
            self.part(op.part, src.element)?
        } else {
            None
        };
        Ok(Operation::Matmul(Matmul {
            opening: Opening {
                fresh_banks,
                always_add: op.begin_adding,
            },
            change: change(part, zero_point),
            src,
            second_plane,
            sums: destination(sum_type),
            moved: destination(op.dtype),
            tile,
        }))
    }
}

/// Turns each fp32 pair (load low, matmul, load high, matmul) into one load and one matmul of whole
/// values.
///
/// That halves the time, and leaves out the rounding between a chip's passes. The first two
/// instructions become `nop`s that keep their waits. Returns whether any pair was found.
pub(super) fn fuse_fp32_pairs(stream: &mut [Instruction]) -> bool {
    let work: Vec<_> = (0..stream.len())
        .filter(|&n| !matches!(stream[n].op, Op::Semaphores(_)))
        .collect();
    let mut fused = false;
    for (position, &[a, b, c, d]) in work.array_windows().enumerate() {
        let (Op::LoadWeights(low), Op::Matmul(first), Op::LoadWeights(high), Op::Matmul(second)) =
            (stream[a].op, stream[b].op, stream[c].op, stream[d].op)
        else {
            continue;
        };
        let one_product = (low.part, high.part) == (Fp32Part::Low, Fp32Part::High)
            && !(low.transpose || low.transpose_flag || second.begin_adding)
            && layouts::LoadWeights {
                part: high.part,
                bus: high.bus,
                ..low
            } == high
            && layouts::Matmul {
                begin: false,
                end: second.end,
                add_flag: second.add_flag,
                bus: second.bus,
                ..first
            } == second;
        // A signal from the first half would let another engine act between the halves.
        let signals = |instruction: &Instruction| match instruction.op {
            Op::Semaphores(more) if more.update2 != Default::default() => true,
            _ => instruction.update != Default::default(),
        };
        let next_load = work[position + 4..]
            .iter()
            .find_map(|&n| match stream[n].op {
                Op::LoadWeights(next) => Some(
                    next.row_groups & high.row_groups != 0
                        && next.column_groups & high.column_groups != 0,
                ),
                Op::Matmul(_) | Op::Branch(_) | Op::FunctionCall(_) | Op::FunctionReturn(_) => {
                    Some(false)
                }
                _ => None,
            });
        if one_product && next_load != Some(false) && !stream[a..d].iter().any(signals) {
            stream[a].op = Op::Nop(Default::default());
            stream[b].op = Op::Nop(Default::default());
            stream[c].op = Op::LoadWeights(layouts::LoadWeights {
                part: Fp32Part::Whole,
                ..high
            });
            stream[d].op = Op::Matmul(layouts::Matmul {
                begin: first.begin,
                ..second
            });
            fused = true;
        }
    }
    fused
}
