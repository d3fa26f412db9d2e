//! A core's five streams, with labels, triggers and barriers resolved.

use foldhash::HashMap;
use opentrn_isa::layouts::{Activate, Activate2, DgeExtension};
use opentrn_isa::{
    Chip, CoreGroup, Engine, Instruction, Op, Register, RuntimeAction, SLOT_BYTES, Update,
    UpdateMode, Wait, WaitMode,
};
use opentrn_neff::{Bytes, Core, Triggers};

use super::functions::Functions;
use super::operands::checked_register;
use super::staging::Staging;
use super::tensor::fuse_fp32_pairs;
use super::{Collectives, Decoder, Queues, Table, tables};
use crate::error::{Result, ensure, error};
use crate::evidence::{Reliance, Rule};
use crate::gpsimd;
use crate::operation::{Block, Completion, DecodedSlot, Operation, Registers, Task};
use crate::schedule::Call;
use crate::variables::Variables;
use crate::{Error, ErrorKind, Fp32Passes, Place};

/// Numbers the ids of core barriers, across all cores.
pub(crate) type Barriers = HashMap<u64, u32>;
/// The id of the barrier at which `copy_to_core` waits, which no `core_barrier` can have.
const COPY_BARRIER: u64 = u64::MAX;

/// Everything that one core runs.
pub(crate) struct CoreCode {
    pub chip: &'static Chip,
    pub collectives: Collectives,
    pub variables: Variables,
    pub queues: Queues,
    pub steps: [Vec<DecodedSlot>; 5],
    pub operations: Vec<Operation>,
    /// For each operation, whether more than one instruction uses it.
    pub repeated: Vec<bool>,
    pub blocks: Vec<Block>,
    /// For each trigger, the block of each call of its function, or the one block of all calls.
    pub triggers: Vec<Vec<usize>>,
    /// For each set, the functions that the program uses.
    pub tables: Vec<Vec<Table>>,
    pub streams: [Bytes; 5],
    reads_indices: bool,
}

/// What is needed only while loading.
struct Loader<'a> {
    code: CoreCode,
    number: usize,
    passes: Fp32Passes,
    relies: &'a Reliance,
    barriers: &'a mut Barriers,
    triggers: Triggers<'a>,
    activations: [bool; 256],
    set_names: Vec<&'a str>,
    /// Those of the stream that is being loaded.
    functions: Functions,
    /// Whether a call of that stream brings a table of its own, so that no `table(...)` address is
    /// known ahead.
    swaps_tables: bool,
    operators: gpsimd::Functions,
    /// How many `custom_argument`s of the last call are still to come.
    payloads: u16,
}

impl CoreCode {
    pub fn load(
        (number, core): (usize, &Core),
        chip: &'static Chip,
        passes: Fp32Passes,
        variables: Variables,
        relies: &Reliance,
        barriers: &mut Barriers,
    ) -> Result<CoreCode> {
        let code = CoreCode {
            chip,
            collectives: Collectives::new(core),
            variables,
            queues: Queues::new(core),
            steps: Default::default(),
            operations: Vec::new(),
            repeated: Vec::new(),
            blocks: Vec::new(),
            triggers: Vec::new(),
            tables: Vec::new(),
            streams: core.streams.clone(),
            reads_indices: false,
        };
        let mut loader = Loader {
            code,
            number,
            passes,
            relies,
            barriers,
            triggers: Triggers::new(core),
            activations: [false; 256],
            set_names: core
                .activation_sets
                .iter()
                .map(|set| set.name.as_str())
                .collect(),
            functions: Functions::default(),
            swaps_tables: false,
            operators: gpsimd::Functions::load(core, chip)?,
            payloads: 0,
        };
        loader.load_blocks(core)?;
        for engine in Engine::ALL {
            loader.load_stream(engine)?;
        }
        for set in &core.activation_sets {
            let any = loader.activations.contains(&true);
            loader.code.tables.push(if any {
                tables::tables(set, &loader.activations)?
            } else {
                Vec::new()
            });
        }
        relies.on_if(
            loader
                .code
                .tables
                .iter()
                .flatten()
                .any(|table| table.parametric),
            Rule::ParametricRelu,
        );
        Ok(loader.code)
    }

    pub fn decoder<'a>(
        &'a self,
        engine: Engine,
        registers: &'a Registers,
        relies: &'a Reliance,
    ) -> Decoder<'a> {
        let CoreCode {
            chip,
            variables,
            queues,
            ..
        } = self;
        Decoder {
            chip,
            engine,
            variables,
            queues,
            relies,
            registers,
            registers_read: 0.into(),
            arguments: None,
            table_read: false.into(),
            reads_indices: self.reads_indices,
            staging: Staging::new(engine),
        }
    }

    pub fn block(&self, trigger: u32, call: Call) -> Result<&Block> {
        let position = match self.triggers[trigger as usize][..] {
            [only] => only,
            ref each => *each.get(call.number as usize).ok_or_else(|| {
                error!(
                    Illegal,
                    "the queue has blocks for {} calls of this function, and this is one more",
                    each.len()
                )
            })?,
        };
        Ok(&self.blocks[position])
    }

    pub fn text(&self, place: Place) -> String {
        let slots =
            &self.streams[place.engine as usize][place.index.saturating_sub(1) * SLOT_BYTES..];
        opentrn_isa::disassemble(slots)
            .nth(place.index.min(1))
            .unwrap_or_default()
    }

    pub fn blame(&self, error: Error, place: Place) -> Error {
        error.at(place, &self.text(place))
    }
}

/// A fault of the program stops it only where it is reached. What we cannot run is refused at once.
fn deferred<T>(result: Result<T>) -> Result<Result<T>> {
    match result {
        Err(error) if error.kind == ErrorKind::Unsupported => Err(error),
        result => Ok(result),
    }
}

impl<'a> Loader<'a> {
    fn load_blocks(&mut self, core: &'a Core) -> Result {
        let mut queues = HashMap::default();
        for (position, queue) in core.queues.iter().enumerate() {
            queues.extend(
                queue
                    .names()
                    .map(|name| (name, (position, queue.num_queues))),
            );
        }
        for block in &core.dma {
            let decoder = self
                .code
                .decoder(Engine::Sp, &[0; Chip::REGISTERS], self.relies);
            let transfers: Result<_> = block
                .descriptors
                .iter()
                .map(|each| decoder.descriptor(each))
                .collect();
            let noted = |error: Error| {
                error.noting(format_args!(
                    "DMA block {} of queue {:?}",
                    block.id, block.queue
                ))
            };
            let (queue, amount) = queues[block.queue.as_str()];
            let completion = Completion {
                queue,
                semaphore: block.semaphore,
                amount,
            };
            self.code.blocks.push(Block {
                transfers: deferred(transfers.map_err(noted))?,
                completion,
            });
        }
        Ok(())
    }

    fn load_stream(&mut self, engine: Engine) -> Result {
        let bytes = self.code.streams[engine as usize].clone();
        let core = self.number;
        let place = |index| Place {
            core,
            engine,
            index,
        };
        let mut stream = Vec::with_capacity(bytes.len() / SLOT_BYTES);
        for (index, decoded) in opentrn_isa::decode_stream(&bytes).enumerate() {
            let instruction = decoded.map_err(|cause| {
                self.code
                    .blame(error!(Unsupported, "{cause}"), place(index))
            })?;
            self.relies.on_opcode(instruction.op.row());
            match instruction.op {
                Op::Activate(Activate { function, .. })
                | Op::Activate2(Activate2 { function, .. }) => {
                    self.activations[usize::from(function)] = true;
                }
                Op::ReadIndices(_) => self.code.reads_indices = true,
                _ => {}
            }
            stream.push(instruction);
        }
        let fuses = engine == Engine::Pe && self.passes == Fp32Passes::Fused;
        self.relies
            .on_if(fuses && fuse_fp32_pairs(&mut stream), Rule::Fp32Pair);

        self.functions = Functions::of(&stream);
        self.swaps_tables = stream
            .iter()
            .any(|each| matches!(each.op, Op::FunctionCall(call) if call.arguments != 0));
        self.relies.on_if(self.swaps_tables, Rule::CallArguments);
        let mut known = HashMap::default();
        let mut steps = Vec::with_capacity(stream.len());
        for index in 0..stream.len() {
            let step = self.step(engine, &stream, index, &mut known);
            steps.push(step.map_err(|error| self.code.blame(error, place(index)))?);
        }
        self.code.steps[engine as usize] = steps;
        Ok(())
    }

    fn step(
        &mut self,
        engine: Engine,
        stream: &[Instruction],
        index: usize,
        known: &mut HashMap<Op, Task>,
    ) -> Result<DecodedSlot> {
        let instruction = &stream[index];
        let mut waits = [instruction.wait, Wait::default()];
        let mut updates = [instruction.update, Update::default()];
        let task = match instruction.op {
            Op::Semaphores(more) => {
                waits[1] = more.wait2;
                updates[1] = more.update2;
                Task::Nothing
            }
            Op::Trigger(trigger) => {
                ensure!(
                    trigger.raw_count == 0,
                    Unsupported,
                    "a trigger that counts descriptors"
                );
                let function = self
                    .functions
                    .around(index)
                    .map(|begin| begin.name.as_bytes());
                let blocks =
                    self.triggers
                        .blocks(trigger.queue.as_bytes(), trigger.block, function);
                ensure!(
                    !blocks.is_empty(),
                    Illegal,
                    "queue \"{}\" has no DMA block {}",
                    trigger.queue,
                    trigger.block
                );
                self.code.triggers.push(blocks);
                Task::Trigger(self.code.triggers.len() as u32 - 1)
            }
            Op::FunctionBegin(_) => Task::End,
            Op::FunctionCall(call) => {
                let has_table = call.arguments == 0 || self.code.variables.is_table(call.arguments);
                ensure!(
                    has_table,
                    Unsupported,
                    "a call whose `arguments` is no `dge-table` variable"
                );
                self.functions.call(&call)?
            }
            Op::FunctionReturn(_) => self.functions.return_from(index)?,
            Op::Branch(branch) => {
                let target = self.functions.label(index, branch.target as u32)?;
                match self.add(engine, instruction, None)? {
                    Task::Operation(test) => Task::Branch { target, test },
                    other => other,
                }
            }
            Op::AllReduce(_)
            | Op::Collective(_)
            | Op::Collective2(_)
            | Op::SendReceive(_)
            | Op::CurrentRank(_)
            | Op::GlobalRank(_) => {
                let next = stream.get(index + 1).map(|next| next.op);
                let extension = if let Some(Op::CollectiveExtension(more)) = next {
                    Some(more)
                } else {
                    None
                };
                let decoder = self
                    .code
                    .decoder(engine, &[0; Chip::REGISTERS], self.relies);
                let work = decoder.collective(&instruction.op, extension.as_ref())?;
                Task::Collective(self.code.collectives.add(
                    (*instruction, extension),
                    &work,
                    &mut updates[0],
                )?)
            }
            Op::CollectiveExtension(_) => Task::Nothing,
            Op::EngineBarrier(_) => Task::EngineBarrier,
            Op::CoreBarrier(barrier) => {
                let next = self.barriers.len() as u32;
                match self.add(engine, instruction, None)? {
                    Task::Nothing => {
                        Task::CoreBarrier(*self.barriers.entry(barrier.id.into()).or_insert(next))
                    }
                    fault => fault,
                }
            }
            Op::CopyToCore(copy) if copy.cores == CoreGroup::Two => {
                let next = self.barriers.len() as u32;
                let barrier = *self.barriers.entry(COPY_BARRIER).or_insert(next);
                match self.add(engine, instruction, None)? {
                    Task::Operation(operation) => Task::CopyToCore { barrier, operation },
                    other => other,
                }
            }
            Op::Runtime(runtime) if runtime.action == RuntimeAction::Exit => Task::Exit,
            Op::LoadNamedTables(load) if engine == Engine::Act => {
                let set = self
                    .set_names
                    .iter()
                    .position(|name| name.as_bytes() == load.set.as_bytes());
                let missing = || {
                    Operation::Fault(error!(
                        Illegal,
                        "there is no activation table set \"{}\"", load.set
                    ))
                };
                self.keep(set.map_or_else(missing, Operation::LoadTables))
            }
            Op::Dma(_) => match stream.get(index + 1).map(|next| next.op) {
                Some(Op::DmaExtension(extension)) => {
                    self.add(engine, instruction, Some(extension))?
                }
                _ => self.add(engine, instruction, None)?,
            },
            Op::DmaExtension(_) => {
                let follows_dma = index > 0 && matches!(stream[index - 1].op, Op::Dma(_));
                ensure!(follows_dma, Illegal, "an extension must follow a `dma`");
                Task::Nothing
            }
            Op::CustomCall(call) => {
                let decoder = self
                    .code
                    .decoder(engine, &[0; Chip::REGISTERS], self.relies);
                let decoded =
                    deferred(decoder.custom_call(&call, &stream[index + 1..], &self.operators))?;
                let is_kernel = self.operators.is_kernel_call(&stream[index + 1..]);
                self.payloads = if is_kernel { 0 } else { call.payloads };
                self.keep(
                    decoded.map_or_else(Operation::Fault, |call| Operation::Custom(call.into())),
                )
            }
            Op::CustomArgument(_) => {
                ensure!(
                    self.payloads > 0,
                    Illegal,
                    "this `custom_argument` belongs to no `custom_call`"
                );
                self.payloads -= 1;
                Task::Nothing
            }
            op => match known.get(&op) {
                Some(&task) => {
                    if let Task::Operation(shared) = task {
                        self.code.repeated[shared as usize] = true;
                    }
                    task
                }
                None => *known
                    .entry(op)
                    .or_insert(self.add(engine, instruction, None)?),
            },
        };
        for (wait, update) in waits.iter().zip(&updates) {
            let rare = !matches!(wait.mode, WaitMode::None | WaitMode::Ge)
                || !matches!(update.mode, UpdateMode::None | UpdateMode::Increment);
            self.relies.on_if(rare, Rule::RareSynchronisation);
            for (mode, value) in [
                (wait.mode as u8, wait.value),
                (update.mode as u8, update.value),
            ] {
                if mode >= 128 {
                    self.relies.on(Rule::RegisterSynchronisation);
                    checked_register(Register(value.min(255) as u8))?;
                }
            }
        }
        Ok(DecodedSlot {
            waits,
            task,
            updates,
        })
    }

    fn add(
        &mut self,
        engine: Engine,
        instruction: &Instruction,
        extension: Option<DgeExtension>,
    ) -> Result<Task> {
        let decoder = self
            .code
            .decoder(engine, &[0; Chip::REGISTERS], self.relies);
        let operation = match deferred(decoder.operation(&instruction.op, extension.as_ref()))? {
            _ if decoder.registers_read.get() != 0
                || self.swaps_tables && decoder.table_read.get() =>
            {
                Operation::Late(Box::new((
                    *instruction,
                    extension,
                    decoder.registers_read.get(),
                )))
            }
            Ok(Operation::Nothing) => return Ok(Task::Nothing),
            Ok(operation) => operation,
            Err(fault) => Operation::Fault(fault),
        };
        Ok(self.keep(operation))
    }

    fn keep(&mut self, operation: Operation) -> Task {
        self.code.operations.push(operation);
        self.code.repeated.push(false);
        Task::Operation(self.code.operations.len() as u32 - 1)
    }
}
