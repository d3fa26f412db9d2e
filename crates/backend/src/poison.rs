//! Makes a new tensor start as poison, even where it takes over the memory of an old one.
//!
//! Without this, a tile that is read before it is written shows whatever the last tile at its
//! address held, and the sanitizer takes those bytes to be initialized. Only a tile that may be
//! read in this way is filled, where its lifetime starts, so most kernels stay as they are.
//!
//! Pinned tiles that overlap are the same memory, so one may rightly read what another wrote. There
//! each address is filled just once, before the first pinned tile uses it.

use crate::allocate::{OnChip, Pins};
use crate::ir::*;
use crate::liveness::Liveness;
use crate::program::{KernelProgram, Position};
use crate::unwritten::reads_old_data;
use crate::{Error, verify_module};

const POISON: u8 = 0xff;
/// The most elements in one loop of a fill: an engine's counts and steps have 16 bits.
const RUN: u32 = 1 << 14;

/// The key of a core's settings that asks the runtime to check each run. A kernel inside a graph
/// asks for it with an origin of this `kind`.
pub const CHECK_EACH_RUN: &str = "opentrn_check";

/// Views that together cover so many elements, in loops that any instruction can count.
fn in_runs(whole: View, elements: u64) -> impl Iterator<Item = View> {
    let runs = (elements / u64::from(RUN)) as u32;
    let rest = (elements % u64::from(RUN)) as u32;
    let body = (runs > 0).then(|| whole.strided(0, [Dim::new(runs, RUN as i32), Dim::new(RUN, 1)]));
    body.into_iter()
        .chain((rest > 0).then(|| whole.run(elements - u64::from(rest), rest)))
}

/// Fills each tile that may be read before it is written, and gives scratch tensors memory that is
/// never reused. Keeps `liveness` true, and returns whether anything changed.
pub(crate) fn poison(program: &mut KernelProgram, liveness: &mut Liveness) -> bool {
    let suspects = reads_old_data(program, liveness, |_| true);
    // Each tile to fill, where to fill it, and the tile that the fill is for.
    let mut fills: Vec<(Position, BufferId, BufferId)> = Vec::new();
    for (tile, &is_suspect) in suspects.iter_enumerated() {
        if is_suspect && program.kernel.pin(tile).is_none() {
            fills.push((liveness.lifetime(tile).first, tile, tile));
        }
    }
    for memory in OnChip::both(program.kernel.chip) {
        for fresh in Pins::of(&program.kernel, liveness, &memory, &suspects).inherited {
            let granule = u64::from(memory.granule);
            let buffer = Buffer {
                address: Some(fresh.granules.start as u32 * memory.granule),
                ..Buffer::new(
                    memory.space(),
                    Chip::PARTITIONS as u32,
                    fresh.granules.len() as u64 * granule,
                )
            };
            let tile = program.kernel.add_buffer(buffer, Dtype::U8).buffer;
            fills.push((fresh.from, tile, fresh.reader));
        }
    }
    let mut changed = !fills.is_empty();
    for buffer in &mut program.kernel.buffers {
        if buffer.space == Space::Scratch {
            buffer.space = Space::Private;
            changed = true;
        }
    }
    if fills.is_empty() {
        return changed;
    }
    fills.sort_unstable();
    let order = std::mem::take(&mut program.order);
    let mut fills = fills.into_iter().peekable();
    for (now, &id) in order.iter().enumerate() {
        while let Some((_, tile, reader)) = fills.next_if(|fill| fill.0.index() == now) {
            let first = liveness
                .mentioned(reader)
                .map_or(now, |at| at.first.index());
            fill(program, tile, program.statement(order[first]).origin);
        }
        program.order.push(id);
    }
    *liveness = Liveness::of(program);
    true
}

fn fill(program: &mut KernelProgram, tile: BufferId, user: OriginId) {
    let origin = OriginId::new(program.kernel.origins.len());
    program.kernel.origins.push(Origin {
        kind: Origin::UNINITIALIZED.into(),
        ..program.kernel.origin(user).clone()
    });
    let whole = program.kernel.all_of(tile);
    for dst in in_runs(whole, whole.elements()) {
        let bits = Word(u32::from_ne_bytes([POISON; 4]));
        program.push(Engine::Dve, Op::Memset { dst, bits }, origin);
    }
}

/// For a kernel inside a graph, whose outputs too take memory that the graph has used.
pub fn poisoned_for_graph(module: &Module) -> Result<Module, Error> {
    verify_module(module)?;
    let poisoned = |kernel| {
        let mut program = KernelProgram::new(kernel);
        let mut liveness = Liveness::of(&program);
        poison(&mut program, &mut liveness);
        program.to_kernel()
    };
    let mut cores = Vec::from_iter(module.cores.iter().map(poisoned));
    if cores.len() > 1 {
        // The first core fills the outputs, and the second must not write them before.
        let barrier = Op::CoreBarrier {
            id: 0,
            data: Vec::new(),
        };
        for kernel in &mut cores {
            kernel.prepend(vec![Statement::new(barrier.clone(), OriginId::default())]);
        }
    }
    fill_outputs(&mut cores[0]);
    Ok(Module { cores })
}

fn fill_outputs(kernel: &mut Kernel) {
    let constant = Space::Constant(Box::new(vec![POISON; RUN as usize].into()));
    let source = kernel.add_buffer(Buffer::new(constant, 1, RUN.into()), Dtype::U8);
    let mut fills = Vec::new();
    for buffer in kernel.buffer_ids() {
        let Buffer { space, bytes, .. } = kernel.buffer(buffer);
        if matches!(space, Space::Output(id) if kernel.outputs[id.index()].alias.is_none()) {
            for dst in in_runs(View { buffer, ..source }, *bytes) {
                let repeat = |dim: &Dim| Dim::new(dim.count, i32::from(dim.step == 1));
                let op = Op::Dma {
                    dst: dst.into(),
                    src: source.region(0, Vec::from_iter(dst.dims.iter().map(repeat))),
                };
                fills.push(Statement::new(op, OriginId::default()));
            }
        }
    }
    kernel.prepend(fills);
}
