//! The work that a statement is.
//!
//! A computation is encoded, with no addresses, and the instruction table says what its
//! instructions take. So a new operation needs nothing here, unless it is a transfer: those have
//! their work in the manifest's descriptors, which are slow to make, and are read from their views.

use opentrn_isa::Memory;
use opentrn_isa::cost::{
    Compute, Control, Launch, Side, TransferWork, VectorKind, VectorWork, Work,
};
use smallvec::SmallVec;

use crate::encode;
use crate::ir::*;

pub(super) enum Part<'a> {
    Control(Control),
    Compute(Compute),
    Transfer(Transfer<'a>),
}

pub(super) struct Transfer<'a> {
    pub launch: Launch,
    pub descriptors: &'a [TransferWork],
    /// The least number of steps between ranks.
    pub hops: u8,
    /// Whether it reads or writes an input or an output, which have queues of their own.
    pub touches_ports: bool,
}

pub(super) fn for_each_part(kernel: &Kernel, op: &Op, engine: Engine, mut visit: impl FnMut(Part)) {
    let (launch, hops) = match op {
        Op::Dma { .. } | Op::DmaSum { .. } | Op::DmaTranspose { .. } => (Launch::Trigger, 0),
        Op::Collective { .. } | Op::VariableCollective { .. } => (Launch::Trigger, 2),
        Op::Send { .. } | Op::Receive { .. } => (Launch::Trigger, 1),
        Op::DynamicDma {
            limit: NO_LIMIT, ..
        } => {
            // Mostly, a register has the displacement from an earlier transfer.
            visit(Part::Control(Control::Plain));
            (Launch::described(kernel.chip, engine, 0), 0)
        }
        Op::DynamicDma { .. } => {
            // The index is loaded, and five operations on registers make an address of it.
            visit(Part::Control(Control::Load));
            (0..5).for_each(|_| visit(Part::Control(Control::Plain)));
            (Launch::described(kernel.chip, engine, 0), 0)
        }
        Op::IndexedDma { indices, .. } => {
            let count = indices.elements() * u64::from(indices.partitions);
            (Launch::described(kernel.chip, engine, count), 0)
        }
        Op::IndirectLoad { dst: data, .. } | Op::IndirectStore { src: data, .. } => {
            let gathers = matches!(op, Op::IndirectLoad { .. });
            return visit(Part::Transfer(Transfer {
                launch: Launch::Indirect,
                descriptors: &TransferWork::indirect(side(kernel, data.borrowed()), gathers),
                hops: 0,
                touches_ports: false,
            }));
        }
        Op::Operator { .. } => {
            // All that is known of its code is that it passes over its tensors.
            return op.for_each_operand(|_, view| {
                let elements = view.elements().try_into().unwrap_or(u32::MAX);
                let work = VectorWork::new(VectorKind::Serial, elements);
                visit(Part::Compute(Compute::Vector(work)));
            });
        }
        _ => {
            for instruction in encode::unplaced(kernel, op) {
                visit(match instruction.work(kernel.chip) {
                    Work::Compute(work) => Part::Compute(work),
                    Work::Control(control) => Part::Control(control),
                    // With no `_`, so that a new class of work cannot go unpriced.
                    Work::Semaphores(_)
                    | Work::Clear(_)
                    | Work::SwapQueues(_)
                    | Work::FunctionBegin(_)
                    | Work::Trigger(_)
                    | Work::Described { .. }
                    | Work::Extension { .. }
                    | Work::IndirectDma(_)
                    | Work::Exchange
                    | Work::Unknown => Part::Control(Control::Plain),
                });
            }
            return;
        }
    };
    let mut sources = SmallVec::<[Side; 2]>::new();
    let mut destination = None;
    let mut touches_ports = false;
    op.for_each_operand(|role, view| {
        touches_ports |= matches!(
            kernel.space(&view),
            Space::Input(_) | Space::Output(_) | Space::Argument(_)
        );
        match role {
            Role::Read => sources.push(side(kernel, view)),
            _ => destination = destination.or(Some(side(kernel, view))),
        }
    });
    if op.displaced().is_some() {
        // The other is its indices.
        sources.truncate(1);
    }
    // What is sent is written on another rank.
    let mut destination = destination.unwrap_or_else(|| sources[0]);
    if let (Op::Dma { dst, src }, [source]) = (op, &sources[..]) {
        // Its descriptors have the same loops on both sides, so the source's runs cut the others.
        let run_bytes = source.run_bytes / bytes_of(src.dtype) * bytes_of(dst.dtype);
        if run_bytes < destination.run_bytes {
            destination.runs = source.runs;
            destination.run_bytes = run_bytes;
            destination.step_bytes = run_bytes;
        }
    }
    let transposes = matches!(op, Op::DmaTranspose { .. });
    visit(Part::Transfer(Transfer {
        launch,
        descriptors: &[TransferWork::new(&sources, &destination, transposes)],
        hops,
        touches_ports,
    }));
}

/// With the longest run that the innermost loops make.
fn side(kernel: &Kernel, view: ViewRef) -> Side {
    let size = bytes_of(view.dtype);
    let moving = view.dims.iter().rev().filter(|dim| dim.count > 1);
    let mut loops = moving
        .map(|dim| (u64::from(dim.count), i64::from(dim.step) * size as i64))
        .peekable();
    let mut run_bytes = size;
    while let Some((count, _)) = loops.next_if(|&(_, step)| step == run_bytes as i64) {
        run_bytes *= count;
    }
    let across = (view.partitions.into(), Memory::Sbuf.stride().into());
    let in_hbm = !kernel.space(&view).on_chip();
    Side::new(in_hbm, run_bytes, loops.chain([across]))
}
