//! What work a program is, and the order in which each engine meets it.

mod compute;
mod record;
mod transfer;

use std::ops::Range;

use opentrn_isa::cost::{TransferWork, VectorWork, Walk};
use opentrn_isa::{
    Chip, ClearMode, CoreGroup, Engine, Instruction, Op, RuntimeAction, SLOT_BYTES, Update, Wait,
    layouts,
};
use opentrn_neff::{Bytes, Core, Neff, Queue};
use opentrn_sim::{Place, mask_of};

pub use self::record::Recorder;
use self::transfer::Transfers;
pub(crate) use self::transfer::{Launch, Transfer};
use crate::error::{Error, Result};

/// How much of a program must be executed to learn which instructions it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Needs {
    Nothing,
    /// It has collectives or functions, or it branches or synchronises by registers which no data
    /// reaches.
    Registers,
    Arithmetic,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    /// A label, or more operands for the instruction before.
    Nothing,
    Control,
    /// Waits for the engine's earlier instructions.
    Drain,
    RegisterAccess,
    /// An index into [`Plan::clears`].
    Clear(u32),
    EngineBarrier,
    CoreBarrier(u32),
    /// A barrier of the engines too, at which the function may have every semaphore set to zero.
    Return {
        resets_semaphores: bool,
    },
    LoadTables,
    LoadWeights {
        columns: u8,
        walk: Walk,
        buses: bool,
    },
    /// `tiles` has a bit for each 32 by 32 part of the array that it takes.
    Matmul {
        columns: u32,
        walk: Walk,
        tiles: u16,
        flops: f32,
    },
    Vector(VectorWork),
    /// An index into [`Plan::transfers`].
    Transfer(u32),
}

/// Bytes of each SBUF partition that an instruction reads or writes.
#[derive(Clone, Debug)]
pub(crate) struct Touch {
    pub bytes: Range<u32>,
    pub writes: bool,
}

/// One slot of a stream.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub row: u8,
    pub work: Work,
    /// In [`Plan::touches`].
    pub touches: Range<u32>,
}

/// One execution of a step, with operands from registers filled in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    pub slot: u32,
    /// How much of its transfer is carried out.
    pub share: f32,
    /// For a custom operator, the instructions of its busiest core.
    pub operator_steps: f32,
    pub waits: [Wait; 2],
    pub updates: [Update; 2],
}

/// What one engine does.
#[derive(Clone, Default)]
pub(crate) struct Stream {
    pub bytes: Bytes,
    pub steps: Vec<Step>,
    pub turns: Vec<Turn>,
}

#[derive(Clone)]
pub struct Plan {
    pub chip: &'static Chip,
    pub(crate) name: String,
    pub(crate) uuid: [u8; 16],
    /// Five for each core.
    pub(crate) streams: Vec<Stream>,
    pub(crate) transfers: Vec<Transfer>,
    pub(crate) descriptors: Vec<TransferWork>,
    pub(crate) queues: usize,
    pub(crate) clears: Vec<Vec<Update>>,
    pub(crate) touches: Vec<Touch>,
    pub(crate) collectives: Vec<Collective>,
    needs: Needs,
}

/// All the collectives of a run that ask for the same.
#[derive(Clone, serde::Serialize)]
pub(crate) struct Collective {
    pub kind: &'static str,
    pub algorithm: &'static str,
    pub ranks: usize,
    /// Of each rank's input.
    pub bytes: usize,
    pub count: usize,
    pub each_ns: f64,
}

/// What decides [`Needs`].
#[derive(Default)]
struct Dependence {
    on_registers: bool,
    loads_registers: bool,
    on_indices: bool,
    on_ranks: bool,
    on_calls: bool,
    on_operators: bool,
}

impl Plan {
    /// Takes each instruction to run once. Unless [`Plan::needs`] nothing, a [`Recorder`] must
    /// correct that.
    pub fn new(neff: &Neff) -> Result<Plan> {
        let mut plan = Plan {
            chip: Chip::of(neff.target),
            name: neff.origin.name.clone(),
            uuid: neff.origin.uuid,
            streams: Vec::new(),
            transfers: Vec::new(),
            descriptors: Vec::new(),
            queues: 0,
            clears: Vec::new(),
            touches: Vec::new(),
            collectives: Vec::new(),
            needs: Needs::Nothing,
        };
        let mut dependence = Dependence::default();
        for core in &neff.cores {
            plan.add_core(core, &mut dependence)?;
        }
        plan.needs = match dependence {
            Dependence {
                on_operators: true, ..
            } => Needs::Arithmetic,
            Dependence {
                on_indices: true, ..
            }
            | Dependence {
                on_registers: true,
                loads_registers: true,
                ..
            } => Needs::Arithmetic,
            Dependence {
                on_registers: true, ..
            }
            | Dependence { on_ranks: true, .. }
            | Dependence { on_calls: true, .. } => Needs::Registers,
            _ => Needs::Nothing,
        };
        Ok(plan)
    }

    pub fn needs(&self) -> Needs {
        self.needs
    }

    pub fn cores(&self) -> usize {
        self.streams.len() / Engine::ALL.len()
    }

    pub(crate) fn stream(&self, core: usize, engine: Engine) -> &Stream {
        &self.streams[stream_number(core, engine)]
    }

    pub(crate) fn step(&self, event: &crate::Event) -> &Step {
        &self.stream(event.core.into(), event.engine).steps[event.slot as usize]
    }

    /// The transfer that an event is, or starts.
    pub(crate) fn transfer(&self, event: &crate::Event) -> Option<&Transfer> {
        match self.step(event).work {
            Work::Transfer(index) => Some(&self.transfers[index as usize]),
            _ => None,
        }
    }

    /// The descriptors of the transfer that an event is, or starts.
    pub fn descriptors(&self, event: &crate::Event) -> &[TransferWork] {
        self.transfer(event).map_or(&[], |it| {
            &self.descriptors[it.descriptors.start as usize..it.descriptors.end as usize]
        })
    }

    pub(crate) fn text(&self, place: Place) -> String {
        disassembly(&self.stream(place.core, place.engine).bytes, place.index)
    }

    fn add_core(&mut self, core: &Core, dependence: &mut Dependence) -> Result<()> {
        dependence.on_operators |= core.ucode_libs.iter().any(|library| !library.is_builtin);
        let transfers = Transfers::new(core, self.queues);
        self.queues += transfers.queues();
        for (engine, bytes) in Engine::ALL.into_iter().zip(&core.streams) {
            let number = self.cores();
            let at = |index, cause: &dyn std::fmt::Display| {
                format!(
                    "{cause}\n  at {}: {}",
                    Place {
                        core: number,
                        engine,
                        index
                    },
                    disassembly(bytes, index)
                )
            };
            let slots = bytes.len() / SLOT_BYTES;
            let mut steps = Vec::with_capacity(slots);
            let mut turns = Vec::with_capacity(slots);
            let mut function = None;
            for (slot, instruction) in opentrn_isa::decode_stream(bytes).enumerate() {
                let Instruction {
                    op, wait, update, ..
                } = instruction.map_err(|cause| Error::Unsupported(at(slot, &cause)))?;
                let opcode = op.opcode();
                if !opcode.engines.contains(&engine) || self.chip.generation < opcode.since {
                    let cause = format!(
                        "illegal instruction: {}'s {engine} has no `{}`",
                        self.chip.name, opcode.name
                    );
                    return Err(Error::Program(at(slot, &cause)));
                }
                if let Op::FunctionBegin(begin) = op {
                    function = Some(begin);
                }
                let row = op.row() as u8;
                let op = op.as_dge(self.chip).map_or(op, |(dma, _)| Op::Dma(dma));
                let more = if let Op::Semaphores(more) = op {
                    more
                } else {
                    layouts::Semaphores::default()
                };
                let waits = [wait, more.wait2];
                let updates = [update, more.update2];
                let mut turn = Turn {
                    slot: slot as u32,
                    share: 1.0,
                    operator_steps: 0.0,
                    waits,
                    updates,
                };
                let first_touch = self.touches.len() as u32;
                let work = match transfers.of(self, engine, function.as_ref(), &op, &mut turn) {
                    Some(transfer) => {
                        self.transfers
                            .push(transfer.map_err(|cause| Error::Program(at(slot, &cause)))?);
                        Work::Transfer(self.transfers.len() as u32 - 1)
                    }
                    None => self
                        .work(core, &op, function.as_ref())
                        .ok_or_else(|| Error::Unsupported(at(slot, &"timing this instruction")))?,
                };
                dependence.note(&op, &turn);
                steps.push(Step {
                    row,
                    work,
                    touches: first_touch..self.touches.len() as u32,
                });
                turns.push(turn);
            }
            self.streams.push(Stream {
                bytes: bytes.clone(),
                steps,
                turns,
            });
        }
        Ok(())
    }

    fn clear(&mut self, mask: &[u32; 8], events: bool) -> Work {
        self.clears
            .push(opentrn_sim::cleared(mask, events).collect());
        Work::Clear(self.clears.len() as u32 - 1)
    }

    /// `function` is the one that holds the instruction.
    fn work(
        &mut self,
        core: &Core,
        op: &Op,
        function: Option<&layouts::FunctionBegin>,
    ) -> Option<Work> {
        Some(match op {
            Op::Label(_)
            | Op::FunctionBegin(_)
            | Op::DmaExtension(_)
            | Op::CollectiveExtension(_) => Work::Nothing,
            Op::SwapQueues(swap) if swap.reset_semaphores != 0 => {
                let is_named = |queue: &&Queue| {
                    queue
                        .names()
                        .any(|name| name.as_bytes() == swap.queue.as_bytes())
                };
                let semaphores = core
                    .queues
                    .iter()
                    .filter(is_named)
                    .flat_map(|queue| &queue.semaphores);
                self.clear(&mask_of(semaphores.copied()), false)
            }
            Op::Drain(_) | Op::DmaBarrier(_) | Op::SwapQueues(_) => Work::Drain,
            Op::Load(_) | Op::Store(_) | Op::LoadMemory(_) | Op::StoreMemory(_) => {
                Work::RegisterAccess
            }
            Op::EngineBarrier(_) => Work::EngineBarrier,
            Op::CoreBarrier(barrier) => Work::CoreBarrier(barrier.id),
            Op::LoadTables(_) | Op::LoadNamedTables(_) => Work::LoadTables,
            Op::ClearSemaphores(clear) => {
                let mask = if clear.mode == ClearMode::Mask {
                    clear.mask
                } else {
                    mask_of(clear.first..=clear.last)
                };
                self.clear(&mask, clear.mode == ClearMode::Events)
            }
            Op::FunctionReturn(_) => Work::Return {
                resets_semaphores: function.is_some_and(|begin| begin.reset_semaphores != 0),
            },
            Op::DecodeJpeg(_) => return None,
            // The cores wait for each other, and the copy is short beside that.
            Op::CopyToCore(copy) if copy.cores == CoreGroup::Two => Work::CoreBarrier(u32::MAX),
            _ => compute::work(op, self.chip, &mut self.touches).unwrap_or(Work::Control),
        })
    }
}

impl Dependence {
    fn note(&mut self, op: &Op, turn: &Turn) {
        self.on_registers |= turn.waits.iter().any(|wait| by_register(wait.mode as u8))
            || turn
                .updates
                .iter()
                .any(|update| by_register(update.mode as u8));
        match op {
            Op::Branch(_) => self.on_registers = true,
            Op::Runtime(runtime) => self.on_registers |= runtime.action == RuntimeAction::Exit,
            Op::FunctionBegin(_) | Op::FunctionCall(_) => self.on_calls = true,
            Op::AllReduce(_) | Op::Collective(_) | Op::Collective2(_) | Op::SendReceive(_) => {
                self.on_ranks = true
            }
            Op::Load(_) | Op::LoadMemory(_) => self.loads_registers = true,
            Op::Dma(dma) => self.on_indices |= dma.src_bound.skips() || dma.dst_bound.skips(),
            _ => {}
        }
    }
}

/// The modes of waits and updates from 128 take their operand from a register.
fn by_register(mode: u8) -> bool {
    mode >= 128
}

pub(crate) fn stream_number(core: usize, engine: Engine) -> usize {
    core * Engine::ALL.len() + engine as usize
}

/// The slot before decides how an extension reads.
fn disassembly(stream: &[u8], slot: usize) -> String {
    opentrn_isa::disassemble(&stream[slot.saturating_sub(1) * SLOT_BYTES..])
        .nth(slot.min(1))
        .unwrap_or_default()
}
