//! Writes the five instruction streams and the manifests.

#[macro_use]
mod compute;
mod control;
mod descriptors;
mod linkage;
mod memory;
mod operands;
mod registers;
mod scans;
mod streams;
mod tensor;

use opentrn_isa::{self as isa, Generation, Update, layouts};
use opentrn_neff::{self as neff, Core, DebugInfo, Neff};
use serde_json::json;

pub(crate) use self::compute::is_bitwise;
use self::control::Control;
pub(crate) use self::linkage::Linkage;
use self::memory::Memory;
use self::operands::Operands;
use self::streams::Streams;
use self::tensor::TensorEngine;
use crate::allocate::Layout;
use crate::ir::*;
use crate::order::{Graph, NodeId, Schedule, Signal, Synchroniser};
use crate::tables::Tables;

pub(crate) fn encode(
    kernel: &Kernel,
    layout: &Layout,
    graph: &Graph,
    schedule: Schedule,
    linkage: &mut Linkage,
    core: usize,
) -> (Core, DebugInfo) {
    let operands = Operands { kernel, layout };
    let statement_of = |node: &NodeId| {
        graph.statements[*node as usize].map(|index| &kernel.statements[index as usize])
    };
    let mut synchroniser = Synchroniser::new(graph, schedule.successor_counts);
    let mut streams = Streams::new();
    let mut control = Control::default();
    let mut tables = Tables::default();
    let mut memory = Memory::new(operands, linkage, core);
    let mut tensor = TensorEngine::new(kernel, graph);
    let mut waits = Vec::new();
    let mut ops = Vec::new();
    for block in &graph.blocks {
        let nodes = &schedule.sequence[block.nodes.start as usize..block.nodes.end as usize];
        let functions =
            nodes
                .iter()
                .filter_map(statement_of)
                .filter_map(|statement| match statement.op {
                    Op::Activate { function, .. }
                    | Op::ActivateSum { function, .. }
                    | Op::ActivateAccumulate { function, .. } => Some(function),
                    _ => None,
                });
        let mut table_loads = tables.loads(&functions.collect::<Vec<_>>()).into_iter();
        for node in nodes {
            let Some(statement) = statement_of(node) else {
                synchroniser.join(*node);
                continue;
            };
            let op = &statement.op;
            let engine = statement.runs_on();
            streams.origin = statement.origin;
            if let Some((signal, transfer)) =
                memory.transfer(op, engine, |semaphore| synchroniser.total(semaphore))
            {
                synchroniser.start(*node, engine, signal, &mut waits);
                streams.emit(engine, &mut waits, &[transfer], Update::default());
                continue;
            }
            if let Some((signal, [start, extension])) = memory.collective(op) {
                synchroniser.start(*node, engine, signal, &mut waits);
                streams.emit(
                    engine,
                    &mut waits,
                    &[start],
                    Update::increment(signal.semaphore),
                );
                streams.plain(engine, extension);
                continue;
            }
            ops.clear();
            if let Some(signal) = memory.described_transfer(op, engine, &mut ops) {
                synchroniser.start(*node, engine, signal, &mut waits);
                streams.emit(engine, &mut waits, &ops, Update::default());
                continue;
            }
            synchroniser.start(*node, engine, Signal::of(engine), &mut waits);
            if matches!(
                op,
                Op::Activate { .. } | Op::ActivateSum { .. } | Op::ActivateAccumulate { .. }
            ) && let Some(set) = table_loads.next().flatten()
            {
                streams.plain(
                    engine,
                    isa::Op::LoadTables(layouts::Control {
                        set,
                        ..Default::default()
                    }),
                );
            }
            match op {
                Op::Rank { dst, ring, hops } => ops.extend(memory.rank(dst, ring, *hops)),
                Op::Operator {
                    code,
                    outputs,
                    inputs,
                } => memory.operator(code, outputs, inputs, &mut ops),
                _ if engine == Engine::Pe => {
                    tensor.encode(operands, *node, op, waits.is_empty(), &mut ops)
                }
                _ => compute::encode(operands, op, &mut ops),
            }
            streams.emit(
                engine,
                &mut waits,
                &ops,
                Update::increment(Signal::of(engine).semaphore),
            );
        }
        let then = block.then.map(|index| &kernel.statements[index as usize]);
        streams.origin = then.map_or(OriginId::default(), |statement| statement.origin);
        synchroniser.end_block(Engine::Pool, &mut waits);
        if !waits.is_empty() {
            streams.emit(
                Engine::Pool,
                &mut waits,
                &[isa::Op::Nop(Default::default())],
                Update::default(),
            );
        }
        if let Some(statement) = then {
            control.encode(operands, &statement.op, !nodes.is_empty(), &mut streams);
            tensor.forget_weights();
        }
    }
    let (streams, debug_info) = streams.finish(&kernel.origins);
    let core = Core {
        streams,
        activation_sets: tables.finish(),
        ..memory.finish()
    };
    (with_settings(kernel.chip, core), debug_info)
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

/// `first` is the kernel of the first core.
pub(crate) fn manifest(first: &Kernel, linkage: Linkage, cores: Vec<Core>) -> Neff {
    Neff {
        target: first.chip.generation,
        inputs: linkage.inputs.tensors,
        outputs: linkage.outputs.tensors,
        cores,
        origin: neff::Origin {
            name: first.name.clone(),
            compiler: concat!("opentrn ", env!("CARGO_PKG_VERSION")).into(),
            ..Default::default()
        },
    }
}
