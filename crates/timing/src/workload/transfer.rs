//! The work of the DMA engines: each transfer's queue, descriptors and semaphore.
//!
//! An address matters only for which memory it lies in, so one in a register is as good as any.

use std::ops::Range;

use opentrn_isa::cost::{LONGEST_RUN_BYTES, Launch, Side, TransferWork};
use opentrn_isa::layouts::{Dge, FunctionBegin, IndirectDma, Trigger};
use opentrn_isa::{DgeKind, DmaAddress, Engine, Indirection, Memory, Pattern, Update, UpdateMode};
use opentrn_neff::{Access, Core, DmaOp, Triggers, Variable, VariableKind};
use rustc_hash::FxHashMap;

use super::{Forms, SbufTouch, Workload};
use crate::error::{Error, Result};
use crate::ids::QueueId;

#[derive(Clone, Debug)]
pub(crate) struct Transfer {
    pub launch: Launch,
    pub queue: QueueId,
    /// What its completion does.
    pub done: Update,
    /// In [`Workload::descriptors`].
    pub(super) descriptors: Range<u32>,
    pub forms: Forms,
    /// Written anywhere.
    pub bytes: u64,
    /// For a collective, the time of its whole schedule, which a [`super::Recorder`] fills in.
    pub collective_ns: Option<f64>,
}

/// One side of a descriptor, with its place.
struct Placed {
    /// The address in SBUF. `None` in HBM.
    sbuf: Option<i64>,
    run: u64,
    /// Counts, and steps in bytes, innermost first.
    loops: Vec<(u64, i64)>,
}

impl Placed {
    fn side(&self) -> Side {
        Side::new(self.sbuf.is_none(), self.run, self.loops.iter().copied())
    }

    fn touch(&self, writes: bool) -> Option<SbufTouch> {
        let offset = self.sbuf?.rem_euclid(Memory::Sbuf.stride().into());
        let loops = self.loops.iter().copied();
        let within = loops.filter(|&(_, step)| !Side::crosses_partitions(step));
        Some(SbufTouch::new(offset, self.run, within, writes))
    }
}

/// Finds the transfers of one core.
pub(super) struct Transfers<'a> {
    core: &'a Core,
    first_queue: usize,
    triggers: Triggers<'a>,
    /// The position of the queue that each name stands for.
    queues: FxHashMap<&'a str, usize>,
    dge_table: &'a [u32],
}

impl<'a> Transfers<'a> {
    pub fn new(core: &'a Core, first_queue: usize) -> Self {
        let queues = core.queues.iter().enumerate();
        let names = queues.flat_map(|(at, queue)| queue.names().map(move |name| (name, at)));
        let dge_table = core.variables.iter().find_map(|it| match &it.kind {
            VariableKind::DgeTable(ids) => Some(ids.as_slice()),
            _ => None,
        });
        Transfers {
            core,
            first_queue,
            triggers: Triggers::new(core),
            queues: names.collect(),
            dge_table: dge_table.unwrap_or_default(),
        }
    }

    /// Those that the core declares, one for each engine's own transfers, and one for collectives.
    pub fn queues(&self) -> usize {
        self.core.queues.len() + Engine::ALL.len() + 1
    }

    /// `queue` is a position among the core's own.
    fn begin(&self, workload: &Workload, launch: Launch, queue: usize, done: Update) -> Transfer {
        let first = workload.descriptors.len() as u32;
        Transfer {
            launch,
            queue: QueueId::new(self.first_queue + queue),
            done,
            descriptors: first..first,
            forms: Forms::default(),
            bytes: 0,
            collective_ns: None,
        }
    }

    fn in_sbuf(&self, variable: u32) -> bool {
        self.core
            .variable(variable)
            .is_some_and(|variable| match variable.kind {
                VariableKind::StateBuffer => true,
                VariableKind::Remote { .. } => {
                    Variable::remote_name(&variable.name).is_some_and(|(name, _)| name == "SB")
                }
                _ => false,
            })
    }

    pub fn exchange(&self, workload: &Workload, done: Update) -> Transfer {
        Transfer {
            collective_ns: Some(0.0),
            ..self.begin(workload, Launch::Trigger, self.queues() - 1, done)
        }
    }

    pub fn triggered(
        &self,
        workload: &mut Workload,
        trigger: &Trigger,
        function: Option<&FunctionBegin>,
    ) -> Result<Transfer> {
        let Trigger { queue, block, .. } = trigger;
        let missing = || Error::Program(format!("queue \"{queue}\" has no DMA block {block}"));
        let function = function.map(|begin| begin.name.as_bytes());
        // The calls of a function move different tensors of the same shapes, so the first stands
        // for all.
        let blocks = self.triggers.blocks(queue.as_bytes(), *block, function);
        let block = &self.core.dma[*blocks.first().ok_or_else(missing)?];
        let queue = *self.queues.get(block.queue.as_str()).ok_or_else(missing)?;
        let done = adding(block.semaphore, self.core.queues[queue].num_queues);
        let mut transfer = self.begin(workload, Launch::Trigger, queue, done);
        let placed = |access: &Access| {
            let loops = access
                .sizes
                .iter()
                .copied()
                .zip(access.steps.iter().copied());
            Placed {
                sbuf: Some(access.offset as i64).filter(|_| self.in_sbuf(access.variable)),
                run: access.sizes[0],
                loops: loops.skip(1).collect(),
            }
        };
        for descriptor in &block.descriptors {
            let sources = Vec::from_iter(descriptor.sources.iter().map(|it| placed(&it.access)));
            let transposes = matches!(descriptor.op, DmaOp::Transpose { .. });
            let destination = placed(&descriptor.destination);
            transfer.add(workload, &sources, &destination, transposes);
            transfer.forms |= Forms::CONVERTING.when(descriptor.op == DmaOp::Cast);
            transfer.forms |= Forms::COMBINING.when(descriptor.op.combines());
        }
        Ok(transfer)
    }

    fn addressed(&self, address: DmaAddress, run: u16, pattern: Pattern<2, i32>) -> Placed {
        let listed = |index: u32| self.dge_table.get(index as usize).copied();
        let (variable, offset) = match address {
            DmaAddress::Variable { id, offset } => (Some(id), offset),
            DmaAddress::VariableAt { id, .. } => (Some(id), 0),
            DmaAddress::Table { index, offset } => (listed(index), offset),
            DmaAddress::TableAt { index, .. } => (listed(index), 0),
            DmaAddress::Registers { .. } | DmaAddress::Raw(_) => (None, 0),
        };
        let in_sbuf = variable.is_some_and(|id| self.in_sbuf(id));
        let loops = pattern
            .loops()
            .map(|(count, step)| (count.into(), step.into()));
        Placed {
            sbuf: in_sbuf.then_some(offset.into()),
            run: if run == 0 {
                LONGEST_RUN_BYTES
            } else {
                run.into()
            },
            loops: loops.into(),
        }
    }

    pub fn described(
        &self,
        workload: &mut Workload,
        engine: Engine,
        dma: &Dge,
        combines: bool,
    ) -> Transfer {
        let mut src = self.addressed(dma.src, dma.src_run, dma.src_loops);
        let mut dst = self.addressed(dma.dst, dma.dst_run, dma.dst_loops);
        let element_bytes = dma.src_type.bytes() as u64;
        let partition_step = i64::from(Memory::Sbuf.stride());
        match dma.kind {
            DgeKind::Direct | DgeKind::Indirect => {}
            // The runs of each side are as many as a run of the other has elements.
            DgeKind::Transpose => {
                src.loops
                    .insert(0, (dst.run / element_bytes, partition_step));
                dst.loops
                    .insert(0, (src.run / element_bytes, partition_step));
            }
            DgeKind::GatherTranspose => {
                dst.run = element_bytes * dst.loops[0].0;
                dst.loops[0] = (src.run / element_bytes, partition_step);
            }
        }
        let transposes = matches!(dma.kind, DgeKind::Transpose | DgeKind::GatherTranspose);
        let is_indirect = matches!(dma.kind, DgeKind::Indirect | DgeKind::GatherTranspose);
        let indices = if is_indirect { src.side().runs } else { 0 };
        let launch = Launch::described(workload.chip, engine, indices);
        let queue = self.core.queues.len() + engine as usize;
        let done = adding(dma.semaphore, dma.increment.into());
        let mut transfer = self.begin(workload, launch, queue, done);
        transfer.add(workload, &[src], &dst, transposes);
        transfer.forms |= Forms::INDIRECT.when(is_indirect);
        transfer.forms |= Forms::CONVERTING.when(dma.src_type != dma.dst_type);
        transfer.forms |= Forms::COMBINING.when(combines);
        transfer
    }

    pub fn indirect(&self, workload: &mut Workload, dma: &IndirectDma) -> Result<Transfer> {
        let mut queues = self.core.queues.iter().enumerate();
        let marked = queues.find(|(_, queue)| queue.indirect && !queue.semaphores.is_empty());
        let missing = || Error::Program("no queue is marked for indirect DMA".into());
        let (position, queue) = marked.ok_or_else(missing)?;
        // It signals twice: when the addresses have been read, and when the data have moved.
        let done = adding(queue.semaphores[0], queue.num_queues.wrapping_mul(2));
        let mut transfer = self.begin(workload, Launch::Indirect, position, done);
        let loops = dma.loops.loops();
        let near = Placed {
            sbuf: self.in_sbuf(dma.var.into()).then_some(dma.offset.into()),
            run: dma.run.into(),
            loops: loops
                .map(|(count, step)| (count.into(), step.into()))
                .into(),
        };
        let gathers = dma.mode == Indirection::Gather;
        let descriptors = TransferWork::indirect(near.side(), gathers);
        workload.descriptors.extend(descriptors);
        workload.touches.extend(near.touch(gathers));
        transfer.descriptors.end += descriptors.len() as u32;
        transfer.bytes = near.side().bytes();
        Ok(transfer)
    }
}

fn adding(semaphore: u8, value: u32) -> Update {
    Update {
        mode: UpdateMode::Add,
        semaphore,
        value,
    }
}

impl Transfer {
    fn add(&mut self, workload: &mut Workload, sources: &[Placed], dst: &Placed, transposes: bool) {
        let sides = Vec::from_iter(sources.iter().map(Placed::side));
        let work = TransferWork::new(&sides, &dst.side(), transposes);
        workload.descriptors.push(work);
        let reads = sources.iter().filter_map(|source| source.touch(false));
        workload.touches.extend(reads.chain(dst.touch(true)));
        self.descriptors.end += 1;
        self.forms |= Forms::of_descriptor(&work);
        self.bytes = self.bytes.saturating_add(dst.side().bytes());
    }
}
