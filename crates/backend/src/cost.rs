//! Rough times in nanoseconds, after the SDK's architecture guide. They steer choices and never affect results.

use crate::ir::*;

/// From the end of one operation to the start of one that waits for it.
pub(crate) const SIGNAL: u64 = 100;
/// From a trigger to the first byte.
pub(crate) const DMA_START: u64 = 1300;
const TRIGGER: u64 = 60;
const VECTOR_START: u64 = 80;
const BYTES_PER_NS: u64 = 256;
/// Shorter runs take as long as this one.
const LEAST_RUN_BYTES: u64 = 256;

#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    /// How long the engine is taken.
    pub engine: u32,
    /// How long the DMA engines are taken; 0 for an operation that is no transfer.
    pub transfer: u32,
}

fn transfer(view: ViewRef) -> u64 {
    let run = view.dims.last().filter(|dim| dim.step == 1).map_or(1, |dim| u64::from(dim.count));
    let runs = view.elements() / run * u64::from(view.partitions);
    runs.saturating_mul((run * bytes_of(view.dtype)).max(LEAST_RUN_BYTES)) / BYTES_PER_NS
}

pub(crate) fn cost(op: &Op) -> Cost {
    let (engine, transfer) = match op {
        Op::DmaSum { sources, .. } => (TRIGGER, sources.iter().map(|source| transfer(source.borrowed())).sum()),
        Op::Collective { dst, .. } | Op::VariableCollective { dst, .. } => {
            (TRIGGER, 2 * (DMA_START + transfer(dst.borrowed())))
        }
        Op::CoreBarrier { .. } => (DMA_START, 0),
        Op::Dma { dst, src }
        | Op::DmaTranspose { dst, src }
        | Op::DynamicDma { dst, src, .. }
        | Op::IndexedDma { dst, src, .. } => (TRIGGER, transfer(dst.borrowed()).max(transfer(src.borrowed()))),
        Op::IndirectLoad { dst: data, .. } | Op::IndirectStore { src: data, .. } => {
            (TRIGGER, transfer(data.borrowed()))
        }
        Op::Matmul { weights, moving, .. } => {
            let passes = if weights.dtype == Dtype::F32 { 4 } else { 1 };
            (moving.elements().max(64) * passes * 2 / 5, 0)
        }
        Op::Transpose { identity, .. } => (identity.elements().max(64), 0),
        _ => {
            let mut longest = 0;
            op.for_each_operand(|_, view| longest = longest.max(view.elements()));
            let passes = if matches!(op, Op::Reciprocal { .. }) { 8 } else { 1 };
            (VECTOR_START + longest.min(1 << 24) * passes, 0)
        }
    };
    let narrow = |time: u64| u32::try_from(time).unwrap_or(u32::MAX);
    Cost { engine: narrow(engine), transfer: narrow(transfer) }
}
