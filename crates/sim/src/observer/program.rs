//! What can be told of a program without running it.

use std::ops::Range;

use opentrn_isa::{Engine, Instruction, Op, SLOT_BYTES, Update, UpdateMode};

use super::Memory;
use crate::operation::{Operation, Task};
use crate::{Error, Place, Program};

/// A named piece of HBM. Several may overlap.
#[derive(Clone, Debug)]
pub struct Variable<'a> {
    /// Among those of its core.
    pub id: u32,
    pub name: &'a str,
    /// The core that declares it.
    pub core: usize,
    pub memory: Memory,
    pub bytes: Range<usize>,
}

impl Program {
    pub fn core_count(&self) -> usize {
        self.cores.len()
    }

    pub fn calls_operators(&self) -> bool {
        self.calls_operators
    }

    /// Whether what it does may depend on its rank, or on other ranks.
    pub fn has_collective_instructions(&self) -> bool {
        self.cores
            .iter()
            .any(|core| !core.collectives.instructions.is_empty())
    }

    pub fn chip(&self) -> &'static opentrn_isa::Chip {
        self.cores[0].variables.chip()
    }

    /// Every instruction of one engine.
    pub fn places(
        &self,
        core: usize,
        engine: Engine,
    ) -> impl ExactSizeIterator<Item = Place> + use<> {
        (0..self.cores[core].steps[engine as usize].len()).map(move |index| Place {
            core,
            engine,
            index,
        })
    }

    /// The first byte of an instruction.
    pub fn opcode_at(&self, place: Place) -> u8 {
        self.cores[place.core].streams[place.engine as usize][place.index * SLOT_BYTES]
    }

    pub fn instruction_at(&self, place: Place) -> Option<Instruction> {
        let stream = &self.cores[place.core].streams[place.engine as usize];
        // What an extension means depends on the slot before it.
        let slots = stream
            .get(place.index.saturating_sub(1) * SLOT_BYTES..(place.index + 1) * SLOT_BYTES)?;
        opentrn_isa::decode_stream(slots).last()?.ok()
    }

    /// What an instruction does to semaphores, itself or through the DMA that it starts.
    pub fn signals_at(&self, place: Place) -> Vec<Update> {
        let code = &self.cores[place.core];
        let Some(instruction) = self.instruction_at(place) else {
            return vec![];
        };
        let add = |semaphore, value| Update {
            mode: UpdateMode::Add,
            semaphore,
            value,
        };
        let op = instruction
            .op
            .as_dge(self.chip())
            .map_or(instruction.op, |(dma, _)| Op::Dma(dma));
        let other = match (op, self.step(place).map(|step| step.task)) {
            (Op::Semaphores(more), _) => more.update2,
            (Op::Dma(dma), _) => add(dma.semaphore, dma.increment.into()),
            (_, Some(Task::Trigger(trigger))) => {
                let completion = code.blocks[code.triggers[trigger as usize][0]].completion;
                add(completion.semaphore, completion.amount)
            }
            (_, Some(Task::Operation(index))) => match &code.operations[index as usize] {
                Operation::Dma(dma) => add(dma.completion.semaphore, dma.completion.amount),
                Operation::ClearSemaphores { mask, events } => {
                    return crate::semaphores::cleared(mask, *events)
                        .chain([instruction.update])
                        .collect();
                }
                _ => Update::default(),
            },
            _ => Update::default(),
        };
        [instruction.update, other]
            .into_iter()
            .filter(|update| update.mode != UpdateMode::None)
            .collect()
    }

    /// The error that an instruction gives whenever it is reached.
    pub fn fault_at(&self, place: Place) -> Option<&Error> {
        let code = &self.cores[place.core];
        match self.step(place)?.task {
            Task::Trigger(trigger) => code.triggers[trigger as usize]
                .iter()
                .find_map(|&block| code.blocks[block].transfers.as_ref().err()),
            Task::Operation(index)
            | Task::Branch { test: index, .. }
            | Task::CopyToCore {
                operation: index, ..
            } => match &code.operations[index as usize] {
                Operation::Fault(fault) => Some(fault),
                _ => None,
            },
            _ => None,
        }
    }

    /// The variables of every core.
    pub fn variables(&self) -> impl Iterator<Item = Variable<'_>> {
        self.cores.iter().enumerate().flat_map(|(core, code)| {
            code.variables
                .in_hbm()
                .map(move |(id, name, region, bytes)| Variable {
                    id,
                    name,
                    core,
                    memory: Memory::Hbm(region),
                    bytes,
                })
        })
    }
}
