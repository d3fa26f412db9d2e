//! The classes of work that the rows of the instruction table name.
//!
//! A class turns an instruction into its [`Work`]. Most are a [`VectorKind`], which takes all that
//! it needs from the roles of the layout's fields, or a [`Control`], which needs nothing. An
//! instruction whose work depends on other fields has a function here.

use super::{
    Compute, Control, GPSIMD_CORES, MatmulWork, VectorKind, VectorWork, Walk, WeightsWork, Work,
};
use crate::declare::Layout;
use crate::layouts::*;
use crate::{Chip, CoreGroup, DgeCompute, FieldRole, Fp32Part, Op, PerfMode, RuntimeAction};

pub(crate) trait Class<L> {
    fn work<'a>(self, op: &Op, operands: &'a L, chip: &Chip) -> Work<'a>;
}

impl<L: Layout> Class<L> for VectorKind {
    fn work<'a>(self, _: &Op, operands: &'a L, _: &Chip) -> Work<'a> {
        at_least(0, self, operands)
    }
}

impl<L> Class<L> for Control {
    fn work<'a>(self, _: &Op, _: &'a L, _: &Chip) -> Work<'a> {
        Work::Control(self)
    }
}

impl<L> Class<L> for Compute {
    fn work<'a>(self, _: &Op, _: &'a L, _: &Chip) -> Work<'a> {
        Work::Compute(self)
    }
}

impl<L> Class<L> for Work<'static> {
    fn work<'a>(self, _: &Op, _: &'a L, _: &Chip) -> Work<'a> {
        self
    }
}

impl<L, Function: Fn(&L) -> Work<'_>> Class<L> for Function {
    fn work<'a>(self, _: &Op, operands: &'a L, _: &Chip) -> Work<'a> {
        self(operands)
    }
}

/// A `dma`, or one of the instructions that the runtime turns it into.
pub(crate) struct Described;

impl<L> Class<L> for Described {
    fn work<'a>(self, op: &Op, _: &'a L, chip: &Chip) -> Work<'a> {
        let parts = match op {
            Op::Dma(dma) => Some((*dma, DgeExtension::default())),
            _ => op.as_dge(chip),
        };
        parts.map_or(Work::Unknown, |(dma, extension)| Work::Described {
            dma,
            combines: extension.compute != DgeCompute::None,
        })
    }
}

/// Work on as many elements as the longest operand has, or on `elements` if that is more.
fn at_least(elements: u64, kind: VectorKind, operands: &impl Layout) -> Work<'static> {
    let mut work = VectorWork::new(kind, elements.try_into().unwrap_or(u32::MAX));
    operands.for_each_operand(|operand| {
        let walk = match operand.role {
            FieldRole::Scalar => return work.pointers += 1,
            FieldRole::Read => &mut work.sources[usize::from(work.sources[0].is_some())],
            FieldRole::Write => &mut work.destination,
        };
        *walk = Some(Walk::from(&operand));
        work.elements = work.elements.max(operand.elements());
    });
    Work::Compute(Compute::Vector(work))
}

/// The elements and the walk of an instruction's one operand in this role.
fn only(role: FieldRole, operands: &impl Layout) -> (u32, Walk) {
    let mut found = None;
    operands.for_each_operand(|operand| {
        if operand.role == role {
            found = Some((operand.elements(), Walk::from(&operand)));
        }
    });
    found.expect("the layout has a field in this role")
}

fn loading(columns: u8, in_bands: bool, operands: &impl Layout) -> Work<'static> {
    Work::Compute(Compute::Weights(WeightsWork {
        columns,
        walk: only(FieldRole::Read, operands).1,
        in_bands,
    }))
}

pub(crate) fn weights(op: &LoadWeights) -> Work<'_> {
    // Four bands of 32 columns have a loop of their own.
    loading(op.columns, op.src.pattern.counts[1..].contains(&4), op)
}

pub(crate) fn tags(op: &LoadTags) -> Work<'_> {
    loading(op.columns, false, op)
}

pub(crate) fn weights_mx(op: &LoadWeightsMx) -> Work<'_> {
    loading(op.columns, false, op)
}

/// A matmul with a column for each moving element. `weights` are its rows and columns, and `groups`
/// their bands of the array.
fn product(weights: [u8; 2], groups: [u8; 2], operands: &impl Layout) -> MatmulWork {
    let (columns, walk) = only(FieldRole::Read, operands);
    let [row_groups, column_groups] = groups;
    let rows = (0..4).filter(|row| row_groups >> row & 1 == 1);
    let tiles = rows.map(|row| u16::from(column_groups & 0xf) << (4 * row));
    MatmulWork {
        columns,
        walk,
        tiles: tiles.sum(),
        perf: PerfMode::None,
        transposes: false,
        flops: 2.0 * f32::from(weights[0]) * f32::from(weights[1]) * columns as f32,
    }
}

pub(crate) fn matmul(op: &Matmul) -> Work<'_> {
    let mut work = product([op.rows, op.columns], [op.row_groups, op.column_groups], op);
    work.perf = op.perf;
    work.transposes = op.transpose || op.transpose_flag;
    if work.walk.element_bytes == 4 && op.part == Fp32Part::Whole {
        // Two such matmuls make one product.
        work.flops /= 2.0;
    } else if work.walk.element_bytes == 4 {
        // Half of each value is read, in one cycle.
        work.walk.element_bytes = 2;
        work.walk.step = work.walk.step.saturating_mul(2);
    }
    match op.perf {
        // Each step takes two elements.
        PerfMode::DoublePixel => work.flops *= 2.0,
        // The pattern walks both planes, which enter side by side.
        PerfMode::DoubleRow => work.columns = work.columns.div_ceil(2),
        PerfMode::None | PerfMode::DoubleColumn => {}
    }
    if work.transposes {
        work.flops = 0.0;
    }
    Work::Compute(Compute::Matmul(work))
}

pub(crate) fn matmul_mx(op: &MatmulMx) -> Work<'_> {
    let mut work = product([op.rows, op.columns], [op.row_groups, op.column_groups], op);
    // An element of four values takes one cycle, as one of bf16 does.
    work.flops *= 4.0;
    work.walk.element_bytes = 2;
    Work::Compute(Compute::Matmul(work))
}

pub(crate) fn sparse_matmul(op: &SparseMatmul) -> Work<'_> {
    Work::Compute(Compute::Matmul(MatmulWork {
        columns: only(FieldRole::Write, op).0,
        ..product([op.rows, op.columns], [op.row_groups, op.column_groups], op)
    }))
}

pub(crate) fn across_partitions(op: &LaneReduce) -> Work<'_> {
    at_least(0, VectorKind::AcrossPartitions(op.partitions), op)
}

/// The cycles are those that the NKI reference estimates.
pub(crate) fn top_k(op: &TopK) -> Work<'_> {
    let cycles = 4 * u64::from(op.n) + u64::from(op.k);
    at_least(cycles, VectorKind::Serial, op)
}

/// No source gives its time, but a sort compares each element about log n times.
pub(crate) fn sort(op: &Sort) -> Work<'_> {
    let elements = u64::from(op.src.pattern.counts[0]).max(1);
    let comparisons = elements * u64::from(elements.ilog2());
    at_least(comparisons, VectorKind::Serial, op)
}

/// What an operator does with a tensor is unknown, but its cores must at least pass over it.
pub(crate) fn custom_argument(op: &CustomArgument) -> Work<'_> {
    let sizes = op.shape.into_iter().map(|size| u64::from(size.max(1)));
    let elements = sizes.fold(1, u64::saturating_mul);
    let share = elements.div_ceil(GPSIMD_CORES.into());
    at_least(share, VectorKind::Serial, op)
}

pub(crate) fn copy_to_core(op: &CopyToCore) -> Work<'_> {
    match op.cores {
        // The cores wait for each other, and the copy is short beside that.
        CoreGroup::Two => Work::Control(Control::CoreBarrier(u32::MAX)),
        _ => at_least(0, VectorKind::Serial, op),
    }
}

pub(crate) fn core_barrier(op: &CoreBarrier) -> Work<'_> {
    Work::Control(Control::CoreBarrier(op.id))
}

pub(crate) fn runtime(op: &Runtime) -> Work<'_> {
    Work::Control(match op.action {
        RuntimeAction::Exit => Control::Jump,
        _ => Control::Plain,
    })
}

pub(crate) fn dma_extension(op: &DgeExtension) -> Work<'_> {
    Work::Extension {
        combines: op.compute != DgeCompute::None,
    }
}

pub(crate) fn semaphores(op: &Semaphores) -> Work<'_> {
    Work::Semaphores(op)
}

pub(crate) fn clear(op: &ClearSemaphores) -> Work<'_> {
    Work::Clear(op)
}

pub(crate) fn swap_queues(op: &SwapQueues) -> Work<'_> {
    Work::SwapQueues(op)
}

pub(crate) fn function_begin(op: &FunctionBegin) -> Work<'_> {
    Work::FunctionBegin(op)
}

pub(crate) fn trigger(op: &Trigger) -> Work<'_> {
    Work::Trigger(op)
}

pub(crate) fn indirect_dma(op: &IndirectDma) -> Work<'_> {
    Work::IndirectDma(op)
}
