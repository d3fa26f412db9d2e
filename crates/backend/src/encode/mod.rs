//! Writes each core's five instruction streams, and the manifests.
//!
//! It follows the schedule's sequence, so that the synchroniser has seen every node before any that
//! waits for it. Each statement becomes a few instructions on its engine, of which the first takes
//! the waits and the last signals.

#[macro_use]
mod compute;
mod control;
mod descriptors;
mod functions;
mod linkage;
mod memory;
mod names;
mod newer;
mod operands;
mod registers;
mod scans;
mod streams;
mod tensor;

use std::ops::Range;

use index_vec::IndexVec;
use opentrn_isa::{self as isa, Generation, Update, layouts};
use opentrn_neff::{self as neff, Core, DebugInfo, Neff, TensorNames};
use serde_json::json;

use self::control::Branches;
use self::functions::Routine;
pub(crate) use self::linkage::Linkage;
use self::memory::Declarations;
use self::operands::Operands;
use self::streams::Streams;
use self::tensor::TensorEngine;
pub(crate) use self::tensor::loads_in_bands;
use crate::CHECK_EACH_RUN;
use crate::allocate::Layout;
use crate::ir::*;
use crate::liveness::BlockId;
use crate::order::{Graph, NodeId, Schedule, Signal, Synchroniser};
use crate::program::{KernelProgram, Position};
use crate::tables::Tables;

/// The function of an activation, whose table must be loaded.
pub(crate) fn function_of(op: &Op) -> Option<Function> {
    match *op {
        Op::Activate { function, .. }
        | Op::ActivateSum { function, .. }
        | Op::Activate2 { function, .. }
        | Op::ActivateAccumulate { function, .. } => Some(function),
        _ => None,
    }
}

struct Encoder<'a> {
    program: &'a KernelProgram<'a>,
    graph: &'a Graph,
    sequence: &'a [NodeId],
    /// For each block, the functions of its activations.
    activations: &'a IndexVec<BlockId, Vec<Function>>,
    tables: Tables,
    operands: Operands<'a>,
    synchroniser: Synchroniser<'a>,
    streams: Streams,
    memory: Declarations<'a>,
    tensor: TensorEngine,
    names: TensorNames,
    /// For each activation of the block that is still to come, the set of tables to load first.
    table_loads: std::vec::IntoIter<Option<u8>>,
    waits: Vec<isa::Wait>,
    ops: Vec<isa::Op>,
}

/// Encodes the program as the core of this number.
pub(crate) fn encode(
    program: &KernelProgram,
    layout: &Layout,
    graph: &Graph,
    schedule: Schedule,
    linkage: &Linkage,
    core: usize,
) -> (Core, DebugInfo) {
    let kernel = &program.kernel;
    let operands = Operands {
        kernel,
        layout: Some(layout),
    };
    let counts = Engine::ALL.map(|engine| program.on(engine).count());
    let transfers = counts[Engine::Sp as usize] + counts[Engine::Pool as usize];
    let mut encoder = Encoder {
        program,
        graph,
        sequence: &schedule.sequence,
        activations: &schedule.functions,
        tables: Tables::default(),
        operands,
        synchroniser: Synchroniser::new(graph, schedule.waiter_counts, &schedule.takeovers),
        streams: Streams::new(counts),
        memory: Declarations::new(operands, linkage, core, transfers),
        tensor: TensorEngine::new(program),
        names: names::labels(kernel),
        table_loads: Default::default(),
        waits: Vec::new(),
        ops: Vec::new(),
    };
    match &functions::routines(program, graph)[..] {
        [] => encoder.blocks(0..graph.blocks.len()),
        routines => encoder.functions(routines),
    }
    let variables = encoder.memory.finish(&mut encoder.names);
    let (streams, debug_info) = encoder.streams.finish(&kernel.origins, encoder.names);
    let mut core = Core {
        streams,
        activation_sets: encoder.tables.finish(),
        ..variables
    };
    if (kernel.origins.iter()).any(|origin| origin.kind == CHECK_EACH_RUN) {
        core.settings.insert(CHECK_EACH_RUN.into(), true.into());
    }
    (with_settings(kernel.chip, core), debug_info)
}

impl Encoder<'_> {
    /// The calls of all functions, and then the functions.
    fn functions(&mut self, routines: &[Routine]) {
        for routine in routines {
            for table in self.memory.tables(self.program, routine) {
                self.streams.on_every_engine(routine.call(table));
            }
        }
        for routine in routines {
            self.streams.on_every_engine(routine.begin());
            for (engine, swap) in self.memory.begin_function(self.program, routine) {
                self.streams.plain(engine, swap);
            }
            self.blocks(routine.blocks.clone());
            self.memory.end_function(routine);
            (self.streams).on_every_engine(isa::Op::FunctionReturn(Default::default()));
        }
    }

    /// Encodes some blocks, and the control statements between them.
    fn blocks(&mut self, blocks: Range<usize>) {
        let mut control = Branches::default();
        for id in blocks.clone().map(BlockId::new) {
            let block = &self.graph.blocks[id];
            let nodes = &self.sequence[block.nodes.clone()];
            self.table_loads = self.tables.loads(&self.activations[id]).into_iter();
            for &node in nodes {
                match self.graph.position(node) {
                    Some(position) => self.statement(node, position),
                    None => self.synchroniser.join(node),
                }
            }
            let then = block.then.map(|position| self.program.at(position));
            self.end_block(then.map(|then| then.origin).unwrap_or_default());
            if let Some(then) = then.filter(|_| id.index() + 1 < blocks.end) {
                let after_work = !nodes.is_empty();
                control.encode(self.operands, &then.op, after_work, &mut self.streams);
            }
        }
    }

    fn statement(&mut self, node: NodeId, position: Position) {
        let id = self.program.order[position.index()];
        let Statement { op, origin, .. } = self.program.statement(id);
        let engine = self.program.engine(id);
        let Encoder {
            synchroniser,
            streams,
            memory,
            waits,
            ops,
            ..
        } = self;
        streams.origin = *origin;
        let first_slot = streams.slots(engine);
        ops.clear();
        if let Some((signal, transfer)) = memory.transfer(op, engine, |on| synchroniser.total(on)) {
            synchroniser.start(node, engine, signal, waits);
            streams.emit(engine, waits, &[transfer], Update::default());
        } else if let Some((signal, [start, extension])) = memory.collective(op) {
            synchroniser.start(node, engine, signal, waits);
            streams.emit(engine, waits, &[start], Update::increment(signal.semaphore));
            streams.plain(engine, extension);
        } else if let Some(signal) = memory.described_transfer(op, engine, ops) {
            synchroniser.start(node, engine, signal, waits);
            streams.emit(engine, waits, ops, Update::default());
        } else {
            let signal = Signal::of(engine);
            synchroniser.start(node, engine, signal, waits);
            if let Some(set) = function_of(op).and_then(|_| self.table_loads.next().flatten()) {
                let load = layouts::Control {
                    set,
                    ..Default::default()
                };
                streams.plain(engine, isa::Op::LoadTables(load));
            }
            match op {
                Op::Rank { dst, ring, hops } => ops.extend(memory.rank(dst, ring, *hops)),
                Op::Operator {
                    code,
                    outputs,
                    inputs,
                } => memory.operator(code, outputs, inputs, ops),
                _ if engine == Engine::Pe => {
                    (self.tensor).encode(self.operands, position, op, waits.is_empty(), ops)
                }
                _ => compute::encode(self.operands, op, ops),
            }
            streams.emit(engine, waits, ops, Update::increment(signal.semaphore));
        }
        memory.note_writes(op);
        let slots = first_slot..streams.slots(engine);
        names::add_tiles(&mut self.names, self.operands, op, engine, slots);
    }

    /// Has one engine wait for every transfer of the block.
    fn end_block(&mut self, origin: OriginId) {
        self.streams.origin = origin;
        self.synchroniser.end_block(Engine::Pool, &mut self.waits);
        if !self.waits.is_empty() {
            let nop = [isa::Op::Nop(Default::default())];
            (self.streams).emit(Engine::Pool, &mut self.waits, &nop, Update::default());
        }
        self.tensor.forget_weights();
        self.memory.end_block();
    }
}

/// The instructions of a computation, as far as they do not depend on addresses or neighbours.
pub(crate) fn unplaced(kernel: &Kernel, op: &Op) -> Vec<isa::Op> {
    let layout = None;
    let operands = Operands { kernel, layout };
    let mut instructions = Vec::new();
    match op.engines() {
        [Engine::Pe] => tensor::instructions(operands, op, true, |it| instructions.push(it)),
        _ => compute::encode(operands, op, &mut instructions),
    }
    instructions
}

/// Adds what the vendor's definition files say for this chip.
fn with_settings(chip: &Chip, mut core: Core) -> Core {
    let features =
        Vec::from_iter((!core.ucode_libs.is_empty()).then_some("neff_feature_custom_ops"));
    let mut set = |key: &str, value| core.settings.insert(key.into(), value);
    set("neff_features", json!(features));
    set("runtime_event_count", json!(12));
    set(
        "runtime_semaphore_count",
        json!(crate::order::FIRST_SEMAPHORE),
    );
    if chip.generation > Generation::Trn1 {
        let offset = chip.sbuf_bytes - 8;
        let reserved = json!({"base_partition": 0, "offset": offset, "partitions": 128, "size": 8, "type": "evtaccel"});
        set("runtime_statebuffer_reservation", json!([reserved]));
    }
    core.fp8 = chip.has_legacy_fp8().then_some(neff::Fp8Config::LEGACY);
    core
}

/// A NEFF with no core yet. `first` is the kernel of the first.
pub(crate) fn manifest(first: &Kernel, linkage: &Linkage) -> Neff {
    Neff {
        target: first.chip.generation,
        inputs: linkage.inputs.tensors.clone(),
        outputs: linkage.outputs.tensors.clone(),
        cores: Vec::new(),
        origin: neff::Origin {
            name: first.name.clone(),
            compiler: concat!("opentrn ", env!("CARGO_PKG_VERSION")).into(),
            ..Default::default()
        },
    }
}
