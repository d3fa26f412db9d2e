//! What work a program is, and the order in which each engine meets it.
//!
//! The instruction table says what each instruction asks for, so nothing here knows an opcode. This
//! adds what only the NEFF's manifests know: the descriptors of transfers, their queues, and the
//! semaphores that a function resets. A workload holds no time, so that the fit can play one
//! against many tables, and no operand in a register: a [`Recorder`] fills those in.

mod forms;
mod record;
mod transfer;

use std::fmt::Display;
use std::ops::Range;

use index_vec::IndexVec;
use opentrn_isa::cost::{Compute, Control, TransferWork, Work};
use opentrn_isa::layouts::{ClearSemaphores, FunctionBegin, SwapQueues};
use opentrn_isa::{
    Chip, ClearMode, Engine, FieldRole, Instruction, Memory, Op, SLOT_BYTES, Update, Wait,
};
use opentrn_neff::{Bytes, Core, Neff};
use opentrn_sim::{Place, mask_of};

pub(crate) use self::forms::Forms;
pub use self::record::Recorder;
pub(crate) use self::transfer::Transfer;
use self::transfer::Transfers;
use crate::Event;
use crate::error::{Error, Result};
use crate::ids::{ClearId, EngineId, Row, TransferId, TurnId};

/// How much of a program must be executed to learn which instructions it runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Needs {
    Nothing,
    /// It has collectives or functions, or it branches or synchronises by registers which no data
    /// reaches.
    Registers,
    Arithmetic,
}

/// An instruction's [`Work`], with all that it names looked up.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Compute(Compute),
    Control(Control),
    Clear(ClearId),
    /// A return at which the function has every semaphore set to zero.
    ReturnAndReset,
    Transfer(TransferId),
}

/// Bytes of each SBUF partition that an instruction reads or writes.
#[derive(Clone, Debug)]
pub(crate) struct SbufTouch {
    pub bytes: Range<u32>,
    pub writes: bool,
}

/// One slot of an engine's stream.
#[derive(Clone, Debug)]
pub(crate) struct Task {
    pub row: Row,
    pub forms: Forms,
    pub action: Action,
    /// In [`Workload::touches`].
    touches: Range<u32>,
}

/// One execution of a task, with operands from registers filled in.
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
pub(crate) struct Script {
    pub bytes: Bytes,
    /// One for each slot.
    pub tasks: Vec<Task>,
    pub turns: IndexVec<TurnId, Turn>,
}

#[derive(Clone)]
pub struct Workload {
    pub chip: &'static Chip,
    pub(crate) name: String,
    pub(crate) uuid: [u8; 16],
    pub(crate) scripts: IndexVec<EngineId, Script>,
    pub(crate) transfers: IndexVec<TransferId, Transfer>,
    descriptors: Vec<TransferWork>,
    pub(crate) queues: usize,
    pub(crate) clears: IndexVec<ClearId, Vec<Update>>,
    touches: Vec<SbufTouch>,
    pub(crate) collectives: Vec<Collective>,
    dependence: Dependence,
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
#[derive(Clone, Default)]
struct Dependence {
    on_registers: bool,
    /// Data reaches a register.
    loads_registers: bool,
    /// By indices that may be skipped, or by custom operators.
    on_data: bool,
    /// By collectives or functions.
    on_a_run: bool,
}

/// Where an instruction stands.
struct Context<'a> {
    core: &'a Core,
    transfers: &'a Transfers<'a>,
    engine: Engine,
    /// The one that holds the instruction.
    function: Option<FunctionBegin>,
}

impl Workload {
    /// Takes each instruction to run once. Unless it [needs](Workload::needs) nothing, a
    /// [`Recorder`] must correct that.
    pub fn new(neff: &Neff) -> Result<Workload> {
        let mut workload = Workload {
            chip: Chip::of(neff.target),
            name: neff.origin.name.clone(),
            uuid: neff.origin.uuid,
            scripts: IndexVec::new(),
            transfers: IndexVec::new(),
            descriptors: Vec::new(),
            queues: 0,
            clears: IndexVec::new(),
            touches: Vec::new(),
            collectives: Vec::new(),
            dependence: Dependence::default(),
        };
        for core in &neff.cores {
            workload.dependence.on_data |= core.ucode_libs.iter().any(|it| !it.is_builtin);
            workload.dependence.on_data |= !core.gpsimd_kernels.is_empty();
            let transfers = Transfers::new(core, workload.queues);
            workload.queues += transfers.queues();
            for (engine, bytes) in Engine::ALL.into_iter().zip(&core.streams) {
                let context = Context {
                    core,
                    transfers: &transfers,
                    engine,
                    function: None,
                };
                let script = workload.read(bytes, context)?;
                workload.scripts.push(script);
            }
        }
        Ok(workload)
    }

    pub fn needs(&self) -> Needs {
        let it = &self.dependence;
        if it.on_data || it.on_registers && it.loads_registers {
            Needs::Arithmetic
        } else if it.on_registers || it.on_a_run {
            Needs::Registers
        } else {
            Needs::Nothing
        }
    }

    pub fn cores(&self) -> usize {
        self.scripts.len() / Engine::ALL.len()
    }

    pub(crate) fn script(&self, core: usize, engine: Engine) -> &Script {
        &self.scripts[EngineId::of(core, engine)]
    }

    pub(crate) fn task(&self, event: &Event) -> &Task {
        &self.script(event.core.into(), event.engine).tasks[event.slot as usize]
    }

    /// The transfer that an event is, or starts.
    pub(crate) fn transfer(&self, event: &Event) -> Option<&Transfer> {
        match self.task(event).action {
            Action::Transfer(id) => Some(&self.transfers[id]),
            _ => None,
        }
    }

    /// The descriptors of the transfer that an event is, or starts.
    pub fn descriptors(&self, event: &Event) -> &[TransferWork] {
        let of = |it: &Transfer| part(&self.descriptors, &it.descriptors);
        self.transfer(event).map_or(&[], of)
    }

    /// What it reads comes before what it writes.
    pub(crate) fn touches(&self, event: &Event) -> &[SbufTouch] {
        part(&self.touches, &self.task(event).touches)
    }

    pub(crate) fn text(&self, place: Place) -> String {
        disassembly(&self.script(place.core, place.engine).bytes, place.index)
    }

    fn read(&mut self, bytes: &Bytes, mut context: Context) -> Result<Script> {
        let core = self.cores();
        let engine = context.engine;
        let at = |index, cause: &dyn Display| {
            let place = Place {
                core,
                engine,
                index,
            };
            format!("{cause}\n  at {place}: {}", disassembly(bytes, index))
        };
        let slots = bytes.len() / SLOT_BYTES;
        let mut tasks: Vec<Task> = Vec::with_capacity(slots);
        let mut turns = IndexVec::with_capacity(slots);
        for (slot, instruction) in opentrn_isa::decode_stream(bytes).enumerate() {
            let instruction = instruction.map_err(|cause| Error::Unsupported(at(slot, &cause)))?;
            let op = &instruction.op;
            let opcode = op.opcode();
            if !opcode.engines.contains(&engine) || self.chip.generation < opcode.since {
                let cause = format!(
                    "illegal instruction: {}'s {engine} has no `{}`",
                    self.chip.name, opcode.name
                );
                return Err(Error::Program(at(slot, &cause)));
            }
            let work = op.work(self.chip);
            if let (Work::Extension { combines: true }, Some(before)) = (work, tasks.last_mut()) {
                before.forms |= Forms::COMBINING;
            }
            let mut turn = Turn::new(slot, &instruction);
            let first_touch = self.touches.len();
            let action = self.action(work, &mut context, &mut turn);
            let action = action.map_err(|error| error.map(|cause| at(slot, &cause)))?;
            self.add_touches(op);
            self.dependence.note(work, &turn);
            let forms = match action {
                Action::Compute(compute) => Forms::of(&compute),
                Action::Transfer(id) => self.transfers[id].forms,
                _ => Forms::default(),
            };
            tasks.push(Task {
                row: Row::of(op),
                forms,
                action,
                touches: first_touch as u32..self.touches.len() as u32,
            });
            turns.push(turn);
        }
        Ok(Script {
            bytes: bytes.clone(),
            tasks,
            turns,
        })
    }

    fn action(&mut self, work: Work, context: &mut Context, turn: &mut Turn) -> Result<Action> {
        let Context {
            transfers,
            function,
            ..
        } = context;
        let transfer = match work {
            Work::Compute(compute) => return Ok(Action::Compute(compute)),
            Work::Control(Control::Return) if function.is_some_and(resets_semaphores) => {
                return Ok(Action::ReturnAndReset);
            }
            Work::Control(control) => return Ok(Action::Control(control)),
            Work::Semaphores(more) => {
                turn.waits[1] = more.wait2;
                turn.updates[1] = more.update2;
                return Ok(Action::Control(Control::Plain));
            }
            Work::Clear(clear) => return Ok(self.clear_range(clear)),
            Work::SwapQueues(swap) => return Ok(self.swap_queues(swap, context.core)),
            Work::FunctionBegin(begin) => {
                *function = Some(*begin);
                return Ok(Action::Control(Control::Nothing));
            }
            Work::Extension { .. } => return Ok(Action::Control(Control::Nothing)),
            Work::Unknown => return Err(Error::Unsupported("timing this instruction".into())),
            Work::Trigger(trigger) => transfers.triggered(self, trigger, function.as_ref())?,
            Work::Described { dma, combines } => {
                transfers.described(self, context.engine, &dma, combines)
            }
            Work::IndirectDma(dma) => transfers.indirect(self, dma)?,
            // Its update comes when it is complete.
            Work::Exchange => transfers.exchange(self, std::mem::take(&mut turn.updates[0])),
        };
        Ok(Action::Transfer(self.transfers.push(transfer)))
    }

    fn add_touches(&mut self, op: &Op) {
        let first = self.touches.len();
        op.for_each_operand(&mut |operand| {
            if let (Some((Memory::Sbuf, _, offset)), false) =
                (operand.address.place(), operand.is_listed)
            {
                let size = operand.element_bytes;
                let in_bytes =
                    |(count, step)| (u64::from(count), i64::from(step) * i64::from(size));
                let loops = operand.pattern.loops().map(in_bytes);
                let writes = operand.role == FieldRole::Write;
                let touch = SbufTouch::new(offset.into(), size.into(), loops, writes);
                self.touches.push(touch);
            }
        });
        self.touches[first..].sort_unstable_by_key(|touch| touch.writes);
    }

    fn clear(&mut self, mask: &[u32; 8], events: bool) -> Action {
        let updates = opentrn_sim::cleared(mask, events).collect();
        Action::Clear(self.clears.push(updates))
    }

    fn clear_range(&mut self, clear: &ClearSemaphores) -> Action {
        let mask = match clear.mode {
            ClearMode::Mask => clear.mask,
            ClearMode::Events | ClearMode::Range => mask_of(clear.first..=clear.last),
        };
        self.clear(&mask, clear.mode == ClearMode::Events)
    }

    fn swap_queues(&mut self, swap: &SwapQueues, core: &Core) -> Action {
        if swap.reset_semaphores == 0 {
            return Action::Control(Control::Drain);
        }
        let is_it = |name: &str| name.as_bytes() == swap.queue.as_bytes();
        let named = core.queues.iter().filter(|queue| queue.names().any(is_it));
        let semaphores = named.flat_map(|queue| &queue.semaphores);
        self.clear(&mask_of(semaphores.copied()), false)
    }
}

impl Turn {
    fn new(slot: usize, instruction: &Instruction) -> Turn {
        Turn {
            slot: slot as u32,
            share: 1.0,
            operator_steps: 0.0,
            waits: [instruction.wait, Wait::default()],
            updates: [instruction.update, Update::default()],
        }
    }
}

impl SbufTouch {
    /// From the first byte to the last. `loops` are counts, and steps in bytes.
    fn new(
        offset: i64,
        run_bytes: u64,
        loops: impl IntoIterator<Item = (u64, i64)>,
        writes: bool,
    ) -> SbufTouch {
        let mut low = i128::from(offset);
        let mut high = i128::from(offset) + i128::from(run_bytes);
        for (count, step) in loops {
            let reach = i128::from(count.saturating_sub(1).min(u32::MAX.into())) * i128::from(step);
            low += reach.min(0);
            high += reach.max(0);
        }
        let within = |byte: i128| byte.clamp(0, Memory::Sbuf.stride().into()) as u32;
        SbufTouch {
            bytes: within(low)..within(high),
            writes,
        }
    }
}

impl Dependence {
    fn note(&mut self, work: Work, turn: &Turn) {
        let waits = turn.waits.iter().map(|wait| wait.mode as u8);
        let updates = turn.updates.iter().map(|update| update.mode as u8);
        self.on_registers |= waits.chain(updates).any(by_register);
        match work {
            Work::Control(Control::Jump) => self.on_registers = true,
            Work::Control(Control::Load) => self.loads_registers = true,
            Work::Control(Control::Call) | Work::FunctionBegin(_) | Work::Exchange => {
                self.on_a_run = true;
            }
            Work::Described { dma, .. } => {
                self.on_data |= dma.src_bound.skips() || dma.dst_bound.skips();
            }
            _ => {}
        }
    }
}

fn resets_semaphores(function: FunctionBegin) -> bool {
    function.reset_semaphores != 0
}

/// The modes of waits and updates from 128 take their operand from a register.
fn by_register(mode: u8) -> bool {
    mode >= 128
}

fn part<'a, T>(all: &'a [T], range: &Range<u32>) -> &'a [T] {
    &all[range.start as usize..range.end as usize]
}

/// The slot before decides how an extension reads.
fn disassembly(stream: &[u8], slot: usize) -> String {
    opentrn_isa::disassemble(&stream[slot.saturating_sub(1) * SLOT_BYTES..])
        .nth(slot.min(1))
        .unwrap_or_default()
}
