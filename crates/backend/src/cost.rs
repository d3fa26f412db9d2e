//! What a statement costs, by the table that `profile` uses. It steers choices and never affects
//! results.

use opentrn_isa::cost::{Costs, Time, TransferWork, VectorKind, VectorWork, Walk};

use crate::ir::*;

/// In nanoseconds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    /// How long the engine is taken.
    pub engine: u32,
    /// From then until the result is in memory, or until a transfer reaches the DMA engines.
    pub latency: u32,
    /// How long the DMA engines are taken; 0 for an operation that is no transfer.
    pub transfer: u32,
}

impl Cost {
    fn new(Time { busy, latency }: Time, transfer: f64) -> Cost {
        Cost {
            engine: busy as u32,
            latency: latency as u32,
            transfer: transfer as u32,
        }
    }
}

fn walk(kernel: &Kernel, view: ViewRef) -> Walk {
    let step = view
        .dims
        .iter()
        .rfind(|dim| dim.count > 1)
        .map_or(1, |dim| dim.step.unsigned_abs());
    let psum = *kernel.space(&view) == Space::Psum;
    Walk {
        element_bytes: bytes_of(view.dtype) as u8,
        step: step.try_into().unwrap_or(u16::MAX),
        psum,
    }
}

/// The elements of one contiguous run, and the step from each run to the next.
fn run_of(view: ViewRef) -> (u64, u64) {
    let mut run = 1;
    for dim in view.dims.iter().rev().filter(|dim| dim.count > 1) {
        if i64::from(dim.step) != run as i64 {
            return (run, dim.step.unsigned_abs().into());
        }
        run *= u64::from(dim.count);
    }
    (run, u32::MAX.into())
}

fn transfer(kernel: &Kernel, op: &Op, costs: &Costs) -> Cost {
    let mut work = TransferWork {
        engines: Chip::DMA_ENGINES,
        ..TransferWork::default()
    };
    op.for_each_operand(|role, view| {
        let (run, step) = run_of(view);
        let size = bytes_of(view.dtype);
        let on_chip = kernel.space(&view).on_chip();
        let elements = view.elements().saturating_mul(view.partitions.into());
        work.reads_hbm |= role == Role::Read && !on_chip;
        // Of a table, only what the other side holds is moved.
        if on_chip || !matches!(op, Op::IndirectLoad { .. } | Op::IndirectStore { .. }) {
            (work.bytes, work.runs) = (
                work.bytes.max(elements.saturating_mul(size)),
                work.runs.max(elements / run),
            );
            if on_chip {
                work.engines = work.engines.min(view.partitions.into());
            } else if role != Role::Read {
                work.merges = TransferWork::merges(run * size, step * size);
            }
        }
    });
    let (busy, start) = match op {
        Op::DynamicDma { .. } | Op::IndexedDma { .. } => {
            (costs.software_dge_ns, costs.software_dge_start_ns)
        }
        Op::IndirectLoad { .. } | Op::IndirectStore { .. } => (
            2.0 * costs.trigger_ns,
            2.0 * costs.trigger_start_ns + costs.dma_finish_ns,
        ),
        Op::Collective { .. } | Op::VariableCollective { .. } => {
            (costs.trigger_ns, 2.0 * costs.collective_hop_ns)
        }
        Op::Send { .. } | Op::Receive { .. } => (costs.trigger_ns, costs.collective_hop_ns),
        _ => (costs.trigger_ns, costs.trigger_start_ns),
    };
    let latency = start + costs.transfer_latency(&work) - costs.dma_finish_ns;
    Cost::new(
        Time { busy, latency },
        costs.transfer(&work).max(costs.least_transfer()),
    )
}

/// The next product's weights load while this one streams, so the longer of the two counts.
fn product(
    kernel: &Kernel,
    [dst, weights, moving]: [&View; 3],
    passes: f64,
    costs: &Costs,
) -> Cost {
    let in_bands = bytes_of(weights.dtype) == 2 && dst.partitions == 128;
    let load = costs.load_weights(
        dst.partitions.into(),
        walk(kernel, weights.borrowed()),
        in_bands,
    );
    let time = costs.matmul(costs.matmul_stream(
        moving.elements() as u32,
        walk(kernel, moving.borrowed()),
        1.0,
    ));
    Cost::new(
        Time {
            busy: passes * time.busy.max(load),
            ..time
        },
        0.0,
    )
}

fn vector(kernel: &Kernel, op: &Op, engine: Engine, costs: &Costs) -> Cost {
    let mut work = VectorWork {
        kind: VectorKind::Stream,
        elements: 0,
        sources: [None; 2],
        destination: None,
        pointers: 0,
    };
    op.for_each_operand(|role, view| {
        work.elements = work
            .elements
            .max(view.elements().try_into().unwrap_or(u32::MAX));
        match role {
            Role::Read if view.dims.is_empty() && work.sources[0].is_some() => work.pointers += 1,
            Role::Read => {
                work.sources[usize::from(work.sources[0].is_some())] = Some(walk(kernel, view))
            }
            _ => work.destination = work.destination.or(Some(walk(kernel, view))),
        }
    });
    work.kind = match op {
        Op::Copy { .. } | Op::TensorScalar { .. } => VectorKind::Map,
        Op::Activate { .. } | Op::ActivateSum { .. } | Op::ActivateAccumulate { .. } => {
            VectorKind::Activate
        }
        Op::Memset { .. } => VectorKind::Fill,
        Op::Reciprocal { .. } => VectorKind::Reciprocal,
        Op::LaneReduce { src, .. } => VectorKind::AcrossPartitions(src.partitions),
        _ if work.sources[1].is_some() => VectorKind::Zip,
        _ => VectorKind::Stream,
    };
    Cost::new(costs.vector(engine, &work), 0.0)
}

pub(crate) fn cost(kernel: &Kernel, op: &Op, engine: Engine) -> Cost {
    let costs = kernel.chip.costs();
    match op {
        Op::Dma { .. } | Op::DmaSum { .. } | Op::DmaTranspose { .. } => transfer(kernel, op, costs),
        Op::DynamicDma { .. } | Op::IndexedDma { .. } => transfer(kernel, op, costs),
        Op::IndirectLoad { .. } | Op::IndirectStore { .. } => transfer(kernel, op, costs),
        Op::Collective { .. } | Op::VariableCollective { .. } => transfer(kernel, op, costs),
        Op::Send { .. } | Op::Receive { .. } => transfer(kernel, op, costs),
        Op::CoreBarrier { .. } => Cost::new(
            Time {
                busy: costs.dma_finish_ns,
                latency: 0.0,
            },
            0.0,
        ),
        Op::Matmul {
            dst,
            weights,
            moving,
            double_row: true,
            ..
        } => {
            let moving = moving.planes().map_or(*moving, |(plane, _)| plane);
            product(kernel, [dst, weights, &moving], 1.0, costs)
        }
        Op::Matmul {
            dst,
            weights,
            moving,
            ..
        } => product(
            kernel,
            [dst, weights, moving],
            if bytes_of(weights.dtype) == 4 {
                2.0
            } else {
                1.0
            },
            costs,
        ),
        Op::Transpose { dst, src, identity } => product(kernel, [dst, src, identity], 1.0, costs),
        _ => vector(kernel, op, engine, costs),
    }
}
