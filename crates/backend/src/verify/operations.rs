//! The rules of each operation. Its views are already known to lie inside their buffers. What the
//! chip itself refuses is asked of [`opentrn_isa::rules`].

use opentrn_isa::rules::{self, is_bitwise, only_engine};
use opentrn_isa::{Generation, Memory};
use smallvec::SmallVec;

use super::{Checked, newer};
use crate::ir::*;

/// The one engine that can do this arithmetic, where there is no choice.
pub(crate) fn engine_needed(op: &Op) -> Option<Engine> {
    match *op {
        Op::TensorTensor { op, .. } => only_engine(op),
        Op::TensorScalar { op0, op1, .. } => only_engine(op0).or(only_engine(op1)),
        _ => None,
    }
}

fn memory_of(space: &Space) -> Memory {
    if *space == Space::Psum {
        Memory::Psum
    } else {
        Memory::Sbuf
    }
}

/// The rules of one statement's operation, with no regard to the bounds of its buffers or to other
/// statements.
pub fn check(kernel: &Kernel, statement: &Statement) -> Checked {
    let op = &statement.op;
    let needed = engine_needed(&statement.op);
    if let Some(engine) = statement.engine {
        ensure!(
            op.engines().contains(&engine) && needed.is_none_or(|only| only == engine),
            "{engine} cannot run this"
        );
    }
    if let Op::Operator {
        code,
        outputs,
        inputs,
    } = op
    {
        return super::operators::check(kernel, code, outputs, inputs);
    }
    let rules = Rules(kernel);
    let moves_memory = matches!(
        op,
        Op::Dma { .. }
            | Op::Gather { .. }
            | Op::Scatter { .. }
            | Op::IndirectLoad { .. }
            | Op::IndirectStore { .. }
    );
    let moves_memory = moves_memory || super::transfers::moves_memory(op) || op.involves_ranks();
    let engine = needed.unwrap_or(statement.runs_on());
    let reaches_psum = !moves_memory && !op.is_control() && rules::reaches_psum(engine);
    let mut sources = SmallVec::<[Memory; 4]>::new();
    let mut checked = Ok(());
    op.for_each_operand(|role, view| {
        let space = kernel.space(&view);
        sources.extend((role == Role::Read && !moves_memory).then(|| memory_of(space)));
        if *space == Space::Psum && !reaches_psum {
            checked = Err("DMA, conditions and the GpSimd Engine cannot reach PSUM".into());
        } else if !moves_memory && checked.is_ok() && !newer::is_scales(op, view) {
            let is_wide = matches!(op, Op::IntegerAffine { .. } | Op::RegisterAlu { .. });
            checked = rules.reachable(view, is_wide);
        }
    });
    checked?;
    ensure!(
        rules::can_read_together(sources),
        "only one source may be in PSUM"
    );
    if op.involves_ranks() {
        rules.among_ranks(op)
    } else if let Some(first) = newer::since(op) {
        rules.newer(op, first)
    } else {
        rules.operation(op, engine)
    }
}

pub(crate) fn is_integer(dtype: Dtype) -> bool {
    matches!(
        dtype,
        Dtype::I8
            | Dtype::U8
            | Dtype::I16
            | Dtype::U16
            | Dtype::I32
            | Dtype::U32
            | Dtype::I64
            | Dtype::U64
    )
}

fn countable(dims: &[Dim], most: usize) -> Checked {
    ensure!(
        dims.len() <= most,
        "an operand has {} loops, but the instruction takes {most}",
        dims.len()
    );
    let fits = |dim: &Dim| rules::is_countable(dim.count.into(), dim.step.into());
    ensure!(dims.iter().all(fits), "counts and steps must fit 16 bits");
    Ok(())
}

/// The views have the same partitions, and patterns of at most `loops` loops.
pub(super) fn side_by_side(loops: usize, views: &[&View]) -> Checked {
    ensure!(
        views
            .iter()
            .all(|view| view.partitions == views[0].partitions),
        "the operands' partitions differ"
    );
    views
        .iter()
        .try_for_each(|view| countable(&view.dims.merged(), loops))
}

pub(super) fn elementwise(loops: usize, views: &[&View]) -> Checked {
    ensure!(
        views
            .iter()
            .all(|view| view.elements() == views[0].elements()),
        "the operands' sizes differ"
    );
    side_by_side(loops, views)
}

pub(super) fn same_type(a: &View, b: &View) -> Checked {
    ensure!(a.dtype == b.dtype, "the operands must have the same type");
    Ok(())
}

pub(super) fn contiguous(view: &View) -> Checked {
    let mut next = 1;
    for dim in view.dims.iter().rev().filter(|dim| dim.count > 1) {
        ensure!(
            i64::from(dim.step) == next,
            "the data in SBUF must be contiguous"
        );
        next *= i64::from(dim.count);
    }
    Ok(())
}

pub(super) fn scalar(scalar: &Scalar, dst: &View, allowed: impl Fn(Dtype) -> bool) -> Checked {
    if let Scalar::Column(column) = scalar {
        ensure!(
            column.partitions == dst.partitions,
            "the column's partitions differ from the other operands'"
        );
        ensure!(
            allowed(column.dtype),
            "the column cannot be {} here",
            column.dtype
        );
    }
    Ok(())
}

fn ramp_over(ramp: &Dims, dst: &View) -> Checked {
    ensure!(
        dst.with_dims(*ramp).elements() == dst.elements(),
        "the ramp must have as many elements as `dst`"
    );
    countable(&ramp.merged(), 4)
}

fn eight_of(eight: &View, src: &View) -> Checked {
    ensure!(
        eight.elements() == 8 && rules::SEARCHED_ELEMENTS.contains(&src.elements()),
        "it takes 8 of 8 to 16,384 elements"
    );
    side_by_side(2, &[eight])?;
    side_by_side(4, &[eight, src])
}

pub(super) struct Rules<'a>(pub &'a Kernel);

fn first_plane(view: &View) -> Result<View, String> {
    ensure!(
        rules::has_double_row(view.dtype),
        "double-row mode takes fp8"
    );
    let fits = |(plane, step): &(View, i64)| plane.dims.len() <= 2 && rules::planes_fit(*step);
    let planes = view.planes().filter(fits).map(|(plane, _)| plane);
    planes.ok_or_else(|| {
        "a source must be two planes of at most two loops, a multiple of 16 elements apart".into()
    })
}

impl Rules<'_> {
    fn reachable(&self, view: ViewRef, wide: bool) -> Checked {
        ensure!(self.0.space(&view).on_chip(), "only DMA reaches HBM");
        ensure!(
            wide || bytes_of(view.dtype) < 8,
            "the engines have no 64-bit types"
        );
        let partitions = view.partitions.into();
        ensure!(
            rules::may_start_at(view.first_partition.into(), partitions),
            "{partitions} partitions must start at a multiple of {}",
            rules::start_alignment(partitions)
        );
        Ok(())
    }

    pub fn in_sbuf(&self, views: &[&View]) -> Checked {
        ensure!(
            views.iter().all(|view| *self.0.space(view) == Space::Sbuf),
            "a source must be in SBUF"
        );
        Ok(())
    }

    pub fn in_line(&self, a: &View, b: &View) -> Checked {
        let start = |view: &View| (memory_of(self.0.space(view)), view.first_partition.into());
        ensure!(
            rules::sources_line_up(start(a), start(b)),
            "the sources must start at the same partition"
        );
        Ok(())
    }

    pub fn arithmetic(&self, ops: &[AluOp], views: &[&View]) -> Checked {
        for op in ops {
            ensure!(
                op.since() <= self.0.chip.generation,
                "{} has no `{op}`",
                self.0.chip.name
            );
            if is_bitwise(*op) || op.is_integer() {
                ensure!(
                    views.iter().all(|view| is_integer(view.dtype)),
                    "`{op}` takes integer types"
                );
            }
        }
        Ok(())
    }

    fn indirect(
        &self,
        data: &View,
        table: &View,
        indices: &View,
        index_types: &[Dtype],
    ) -> Checked {
        ensure!(!self.0.space(table).on_chip(), "the table must be in HBM");
        ensure!(
            index_types.contains(&indices.dtype),
            "the indices cannot be {}",
            indices.dtype
        );
        ensure!(
            data.partitions == indices.partitions,
            "the operands' partitions differ"
        );
        ensure!(
            data.elements().is_multiple_of(indices.elements()),
            "each index must have as many elements"
        );
        self.in_sbuf(&[data])?;
        self.reachable(indices.borrowed(), true)?;
        side_by_side(2, &[indices])?;
        contiguous(data)
    }

    pub fn product(&self, dst: &View, weights: &View, moving: &View) -> Checked {
        self.in_sbuf(&[weights, moving])?;
        let (low, high) = dst.span();
        ensure!(
            *self.0.space(dst) == Space::Psum && rules::is_in_one_bank(low, high),
            "`dst` must be in one PSUM bank"
        );
        self.in_line(weights, moving)?;
        ensure!(
            weights.elements() == u64::from(dst.partitions) && moving.elements() == dst.elements(),
            "`dst` needs a partition for each element of one source, and an element for each \
             of the other"
        );
        side_by_side(3, &[weights, moving])?;
        side_by_side(3, &[dst])
    }

    pub fn activation(&self, dst: &View, src: &View, scale: &Scalar, bias: &Scalar) -> Checked {
        scalar(scale, dst, |dtype| dtype == Dtype::F32)?;
        scalar(bias, dst, |dtype| dtype != Dtype::F32R)?;
        elementwise(3, &[dst, src])
    }

    fn operation(&self, op: &Op, engine: Engine) -> Checked {
        let chip = self.0.chip;
        match op {
            Op::Dma { dst, src } => {
                let total = |view: &Region| view.elements().saturating_mul(view.partitions.into());
                ensure!(
                    total(dst) == total(src),
                    "it writes {} elements but reads {}",
                    total(dst),
                    total(src)
                );
                ensure!(
                    total(dst) <= opentrn_neff::limits::MAX_BYTES / 8,
                    "it moves more than any chip holds"
                );
                Ok(())
            }
            Op::Gather {
                dst: data,
                table,
                indices,
                step,
            }
            | Op::Scatter {
                src: data,
                table,
                indices,
                step,
            } => {
                ensure!(
                    u64::from(*step) * bytes_of(table.dtype) < 1 << 31,
                    "the step must be under 2 GiB"
                );
                same_type(data, table)?;
                self.indirect(data, table, indices, &[Dtype::I32, Dtype::U32, Dtype::I64])
            }
            Op::IndirectLoad {
                dst: data,
                table,
                addresses,
            }
            | Op::IndirectStore {
                src: data,
                table,
                addresses,
            } => {
                ensure!(addresses.elements() == 1, "each partition has one address");
                self.indirect(data, table, addresses, &[Dtype::U64])
            }
            Op::Matmul {
                dst,
                weights,
                moving,
                double_row,
                ..
            } => {
                ensure!(
                    rules::can_multiply(weights.dtype, moving.dtype),
                    "the Tensor Engine cannot multiply {} by {}",
                    weights.dtype,
                    moving.dtype
                );
                let results = rules::product_types(chip, weights.dtype);
                ensure!(results.contains(&dst.dtype), "`dst` must be {}", results[0]);
                if *double_row {
                    ensure!(
                        chip.generation >= rules::DOUBLE_ROW_SINCE,
                        "{} has no double-row mode",
                        chip.name
                    );
                    ensure!(
                        rules::double_row_may_start_at(dst.first_partition.into()),
                        "in double-row mode, `dst` starts at partition 0"
                    );
                    return self.product(dst, &first_plane(weights)?, &first_plane(moving)?);
                }
                self.product(dst, weights, moving)
            }
            Op::Transpose { dst, src, identity } => {
                ensure!(
                    chip.transpose_mode,
                    "{} has no transpose mode; multiply by an identity",
                    chip.name
                );
                ensure!(!is_integer(src.dtype), "view the data as floats");
                ensure!(
                    identity.elements() == u64::from(src.partitions),
                    "the identity must be square"
                );
                ensure!(
                    dst.offset.is_multiple_of(rules::PSUM_CELL_BYTES.into()),
                    "`dst` must start at a multiple of 4 bytes"
                );
                same_type(dst, src)?;
                same_type(identity, src)?;
                self.product(dst, src, identity)
            }
            Op::Activate {
                dst,
                src,
                scale,
                bias,
                ..
            } => self.activation(dst, src, scale, bias),
            Op::ActivateSum {
                dst,
                sum,
                src,
                scale,
                bias,
                ..
            } => {
                ensure!(
                    sum.elements() == 1,
                    "`sum` has one element in each partition"
                );
                side_by_side(3, &[dst, sum])?;
                self.activation(dst, src, scale, bias)
            }
            Op::TensorTensor { op, dst, a, b } => {
                self.arithmetic(&[*op], &[dst, a, b])?;
                self.in_line(a, b)?;
                elementwise(3, &[dst, a, b])
            }
            Op::TensorScalar {
                dst,
                src,
                op0,
                scalar0,
                op1,
                scalar1,
                ..
            } => {
                let kind = |op: AluOp| (is_bitwise(op), op.is_integer());
                ensure!(
                    *op1 == AluOp::Bypass || kind(*op0) == kind(*op1),
                    "the two steps must be of one kind"
                );
                let on_floats = kind(*op0) == (false, false);
                let allowed = |dtype| {
                    if on_floats {
                        dtype == Dtype::F32
                    } else {
                        matches!(dtype, Dtype::I32 | Dtype::U32)
                    }
                };
                scalar(scalar0, dst, allowed)?;
                scalar(scalar1, dst, allowed)?;
                self.arithmetic(&[*op0, *op1], &[dst, src])?;
                elementwise(3, &[dst, src])
            }
            Op::IntegerAffine { dst, src, bias, .. } => {
                scalar(bias, dst, is_integer)?;
                ensure!(
                    is_integer(dst.dtype) && is_integer(src.dtype),
                    "it takes integer types"
                );
                elementwise(2, &[dst, src])
            }
            Op::Copy { dst, src } => {
                let as_activation = engine == Engine::Act && chip.generation == Generation::Trn1;
                elementwise(if as_activation { 3 } else { 4 }, &[dst, src])
            }
            Op::Reciprocal { dst, src } => elementwise(4, &[dst, src]),
            Op::Memset { dst, .. } => elementwise(4, &[dst]),
            Op::Reduce {
                op, dst, src, dims, ..
            } => {
                let kept = src
                    .dims
                    .len()
                    .checked_sub(*dims as usize)
                    .filter(|_| *dims > 0);
                let kept =
                    kept.ok_or("`dims` must be from 1 to the number of the source's loops")?;
                ensure!(
                    src.with_dims(&src.dims[..kept]).elements() == dst.elements(),
                    "`dst` has the wrong size"
                );
                self.arithmetic(&[*op], &[dst, src])?;
                countable(&src.dims, 4)?;
                side_by_side(4, &[dst, src])
            }
            Op::LaneReduce { dst, src, .. } => {
                ensure!(dst.partitions == 1, "`dst` has one partition");
                elementwise(4, &[dst, &src.rows(0, 1)])
            }
            Op::CopyPredicated {
                dst,
                predicate,
                src,
            } => {
                ensure!(
                    is_integer(predicate.dtype),
                    "the predicate must be an integer"
                );
                same_type(dst, src)?;
                self.in_line(predicate, src)?;
                elementwise(3, &[dst, predicate, src])
            }
            Op::FillPredicated {
                dst,
                predicate,
                value,
                ..
            } => {
                ensure!(
                    is_integer(predicate.dtype),
                    "the predicate must be an integer"
                );
                scalar(value, dst, |dtype| dtype == Dtype::F32)?;
                elementwise(3, &[dst, predicate])
            }
            Op::Iota { dst, ramp, .. } => ramp_over(ramp, dst).and(elementwise(4, &[dst])),
            Op::AffineSelect { dst, src, ramp, .. } => {
                ramp_over(ramp, dst).and(elementwise(2, &[dst, src]))
            }
            Op::Shuffle { dst, src, .. } | Op::BlockTranspose { dst, src } => {
                let whole = matches!(op, Op::Shuffle { .. }) || src.elements().is_multiple_of(32);
                ensure!(
                    whole && src.partitions.is_multiple_of(32),
                    "it works on whole groups of 32"
                );
                same_type(dst, src)?;
                elementwise(4, &[dst, src])
            }
            Op::Lookup {
                dst,
                table,
                indices,
            }
            | Op::LookupPart {
                dst,
                table,
                indices,
                ..
            } => {
                ensure!(
                    table.elements() <= rules::GATHER_TABLE_ENTRIES.into()
                        && indices.dtype == Dtype::U32,
                    "it takes 512 entries and u32 indices"
                );
                same_type(dst, table)?;
                side_by_side(4, &[dst, table])?;
                elementwise(4, &[dst, indices])
            }
            Op::Max8 { dst, src } => eight_of(dst, src),
            Op::FindIndex8 { dst, src, values } => {
                ensure!(
                    matches!(dst.dtype, Dtype::U16 | Dtype::U32),
                    "positions are u16 or u32"
                );
                eight_of(dst, src).and(eight_of(values, src))
            }
            Op::MatchReplace8 {
                dst, src, values, ..
            } => eight_of(values, src).and(elementwise(4, &[dst, src])),
            Op::While { condition } | Op::If { condition } => {
                let one = condition.partitions == 1 && condition.elements() == 1;
                ensure!(
                    one && matches!(condition.dtype, Dtype::I32 | Dtype::U32),
                    "a condition is one i32 or u32"
                );
                Ok(())
            }
            Op::Loop {} | Op::Rounds { .. } | Op::Else {} | Op::End {} => Ok(()),
            _ if super::transfers::moves_memory(op) => self.transfer(op),
            _ => self.scanning(op, engine),
        }
    }
}
