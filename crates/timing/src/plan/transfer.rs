//! The work of the DMA engines.

use std::ops::Range;

use opentrn_isa::cost::TransferWork;
use opentrn_isa::layouts::{Dge, FunctionBegin, IndirectDma};
use opentrn_isa::{
    Chip, DgeKind, DmaAddress, Engine, Generation, Indirection, Memory, Op, Pattern, Update,
    UpdateMode,
};
use opentrn_neff::{Access, Core, DmaBlock, Triggers, Variable, VariableKind};
use rustc_hash::FxHashMap;

use super::{Plan, Touch, Turn};

/// One descriptor moves at most this much.
const LONGEST_RUN_BYTES: u64 = 64 << 10;

/// How a transfer's descriptors come to be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Launch {
    /// The NEFF holds them.
    Trigger,
    /// A first transfer copies their addresses from SBUF.
    Indirect,
    Hardware,
    Software,
    /// With the time of its whole schedule, which a [`super::Recorder`] fills in.
    Collective {
        ns: f64,
    },
}

#[derive(Clone, Debug)]
pub(crate) struct Transfer {
    pub launch: Launch,
    /// Counted over all cores.
    pub queue: usize,
    /// What its completion does.
    pub done: Update,
    /// In [`Plan::descriptors`].
    pub descriptors: Range<u32>,
    /// Written anywhere.
    pub bytes: u64,
    pub hbm_read: u64,
    pub hbm_written: u64,
}

/// One side of a descriptor.
struct Side {
    /// The address in SBUF. `None` in HBM.
    sbuf: Option<i64>,
    run: u64,
    /// Counts and steps in bytes, innermost first.
    loops: Vec<(u64, i64)>,
}

impl Side {
    fn runs(&self) -> u64 {
        self.loops
            .iter()
            .fold(1, |runs, (count, _)| runs.saturating_mul(*count))
    }

    fn bytes(&self) -> u64 {
        self.runs().saturating_mul(self.run)
    }

    fn crosses_partitions(step: i64) -> bool {
        step.unsigned_abs() >= Memory::Sbuf.stride().into()
    }

    fn engines(&self) -> u32 {
        let down = self
            .loops
            .iter()
            .filter(|(_, step)| self.sbuf.is_some() && Side::crosses_partitions(*step));
        let partitions = down.fold(1u64, |partitions, (count, _)| {
            partitions.saturating_mul(*count)
        });
        if self.sbuf.is_some() {
            partitions.min(Chip::DMA_ENGINES.into()) as u32
        } else {
            Chip::DMA_ENGINES
        }
    }

    fn touch(&self, writes: bool) -> Option<Touch> {
        let across = self
            .loops
            .iter()
            .copied()
            .filter(|(_, step)| !Side::crosses_partitions(*step));
        Some(Touch::of(
            self.sbuf?.rem_euclid(Memory::Sbuf.stride().into()),
            self.run,
            across,
            writes,
        ))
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
        let names = core
            .queues
            .iter()
            .enumerate()
            .flat_map(|(at, queue)| queue.names().map(move |name| (name, at)));
        let dge_table = core
            .variables
            .iter()
            .find_map(|variable| match &variable.kind {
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

    /// `None` for an instruction that starts no transfer.
    pub fn of(
        &self,
        plan: &mut Plan,
        engine: Engine,
        function: Option<&FunctionBegin>,
        op: &Op,
        turn: &mut Turn,
    ) -> Option<Result<Transfer, String>> {
        Some(match op {
            Op::Trigger(trigger) => {
                let missing = || {
                    format!(
                        "queue \"{}\" has no DMA block {}",
                        trigger.queue, trigger.block
                    )
                };
                let function = function.map(|begin| begin.name.as_bytes());
                // The calls of a function move different tensors of the same shapes, so the first
                // stands for all.
                let blocks =
                    self.triggers
                        .blocks(trigger.queue.as_bytes(), trigger.block, function);
                let block = blocks.first().map(|&position| &self.core.dma[position]);
                let found =
                    block.and_then(|block| Some((block, *self.queues.get(block.queue.as_str())?)));
                found
                    .ok_or_else(missing)
                    .map(|(block, queue)| self.block(plan, block, queue))
            }
            Op::Dma(dma) => Ok(self.described(plan, engine, dma)),
            Op::IndirectDma(dma) => self.indirect(plan, dma),
            Op::AllReduce(_) | Op::Collective(_) | Op::Collective2(_) | Op::SendReceive(_) => {
                let done = std::mem::take(&mut turn.updates[0]);
                Ok(self.begin(
                    plan,
                    Launch::Collective { ns: 0.0 },
                    self.queues() - 1,
                    done,
                ))
            }
            _ => return None,
        })
    }

    fn begin(&self, plan: &Plan, launch: Launch, queue: usize, done: Update) -> Transfer {
        let queue = self.first_queue + queue;
        let first = plan.descriptors.len() as u32;
        Transfer {
            launch,
            queue,
            done,
            descriptors: first..first,
            bytes: 0,
            hbm_read: 0,
            hbm_written: 0,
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

    fn block(&self, plan: &mut Plan, block: &DmaBlock, queue: usize) -> Transfer {
        let done = adding(block.semaphore, self.core.queues[queue].num_queues);
        let mut transfer = self.begin(plan, Launch::Trigger, queue, done);
        let side = |access: &Access| Side {
            sbuf: self
                .in_sbuf(access.variable)
                .then_some(access.offset as i64),
            run: access.sizes[0],
            loops: access
                .sizes
                .iter()
                .copied()
                .zip(access.steps.iter().copied())
                .skip(1)
                .collect(),
        };
        for descriptor in &block.descriptors {
            let sources: Vec<_> = descriptor
                .sources
                .iter()
                .map(|source| side(&source.access))
                .collect();
            transfer.add(plan, &sources, &side(&descriptor.destination));
        }
        transfer
    }

    fn described(&self, plan: &mut Plan, engine: Engine, dma: &Dge) -> Transfer {
        let by_gpsimd = engine == Engine::Pool || plan.chip.generation == Generation::Trn1;
        let launch = if by_gpsimd {
            Launch::Software
        } else {
            Launch::Hardware
        };
        let queue = self.core.queues.len() + engine as usize;
        let mut transfer = self.begin(
            plan,
            launch,
            queue,
            adding(dma.semaphore, dma.increment.into()),
        );
        let side = |address, run: u16, pattern: Pattern<2, i32>| {
            let listed = |index: u32| self.dge_table.get(index as usize).copied();
            let (variable, offset) = match address {
                DmaAddress::Variable { id, offset } => (Some(id), offset),
                DmaAddress::VariableAt { id, .. } => (Some(id), 0),
                DmaAddress::Table { index, offset } => (listed(index), offset),
                DmaAddress::TableAt { index, .. } => (listed(index), 0),
                DmaAddress::Registers { .. } | DmaAddress::Raw(_) => (None, 0),
            };
            Side {
                sbuf: variable
                    .is_some_and(|id| self.in_sbuf(id))
                    .then_some(offset.into()),
                run: if run == 0 {
                    LONGEST_RUN_BYTES
                } else {
                    run.into()
                },
                loops: pattern
                    .loops()
                    .map(|(count, step)| (count.into(), step.into()))
                    .into(),
            }
        };
        let mut src = side(dma.src, dma.src_run, dma.src_loops);
        let mut dst = side(dma.dst, dma.dst_run, dma.dst_loops);
        let element_bytes = dma
            .src_type
            .element(plan.chip)
            .map_or(1, |element| element.bytes() as u64);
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
        transfer.add(plan, &[src], &dst);
        transfer
    }

    fn indirect(&self, plan: &mut Plan, dma: &IndirectDma) -> Result<Transfer, String> {
        let marked = self
            .core
            .queues
            .iter()
            .enumerate()
            .find_map(|(position, queue)| {
                Some((
                    position,
                    adding(
                        *queue.semaphores.first().filter(|_| queue.indirect)?,
                        queue.num_queues.wrapping_mul(2),
                    ),
                ))
            });
        let (queue, done) = marked.ok_or("no queue is marked for indirect DMA")?;
        let mut transfer = self.begin(plan, Launch::Indirect, queue, done);
        let loops = dma
            .loops
            .loops()
            .map(|(count, step)| (count.into(), step.into()))
            .into();
        let near = Side {
            sbuf: self.in_sbuf(dma.var.into()).then_some(dma.offset.into()),
            run: dma.run.into(),
            loops,
        };
        let scattered = |run| Side {
            sbuf: None,
            run,
            loops: vec![(near.runs(), i64::MAX)],
        };
        let far = scattered(near.run);
        let addresses = scattered(8);
        transfer.add(plan, &[scattered(8)], &addresses);
        match dma.mode {
            Indirection::Gather => transfer.add(plan, &[far], &near),
            _ => transfer.add(plan, &[near], &far),
        }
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
    fn add(&mut self, plan: &mut Plan, sources: &[Side], dst: &Side) {
        let in_hbm = |side: &Side| if side.sbuf.is_none() { side.bytes() } else { 0 };
        let sum = |each: fn(&Side) -> u64| sources.iter().map(each).fold(0, u64::saturating_add);
        let bytes = sum(Side::bytes).max(dst.bytes());
        let inner_step = dst
            .loops
            .iter()
            .find(|(count, _)| *count > 1)
            .map_or(u64::MAX, |(_, step)| step.unsigned_abs());
        plan.descriptors.push(TransferWork {
            bytes,
            runs: sum(Side::runs)
                .max(dst.runs())
                .max(bytes.div_ceil(LONGEST_RUN_BYTES)),
            engines: sources
                .iter()
                .map(Side::engines)
                .fold(dst.engines(), u32::min),
            reads_hbm: sum(in_hbm) > 0,
            merges: if dst.sbuf.is_none() {
                TransferWork::merges(dst.run, inner_step)
            } else {
                0
            },
        });
        plan.touches.extend(
            sources
                .iter()
                .filter_map(|side| side.touch(false))
                .chain(dst.touch(true)),
        );
        self.descriptors.end += 1;
        self.bytes = self.bytes.saturating_add(dst.bytes());
        self.hbm_read = self.hbm_read.saturating_add(sum(in_hbm));
        self.hbm_written = self.hbm_written.saturating_add(in_hbm(dst));
    }
}
