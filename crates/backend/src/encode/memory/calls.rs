//! The transfers of a function, and how each call finds its own arguments.
//!
//! As in the vendor's programs, block ids start again in each function. Transfers within the
//! program's own memory are on an instance of their queue that belongs to the function. The others
//! have a block for each call, in which an argument is that call's variable. DGE reaches an
//! argument through the table that the call names.

use opentrn_isa::{self as isa, Name, layouts};
use opentrn_neff::{DmaBlock, VariableKind};

use super::{Declarations, Traffic};
use crate::encode::functions::Routine;
use crate::ir::*;
use crate::program::KernelProgram;

/// Until a function ends, a variable id from this one on stands for the buffer of that much more.
/// Real ones have 24 bits.
pub(super) const FIRST_STAND_IN: u32 = 1 << 31;

/// The function that is being encoded.
pub(super) struct Callee {
    number: usize,
    first_block: usize,
    /// The arguments that DGE reaches, in the order of each call's table.
    listed: Vec<BufferId>,
}

fn listed_arguments(program: &KernelProgram, routine: &Routine) -> Vec<BufferId> {
    let mut listed = Vec::new();
    for (_, op) in routine.statements(program) {
        if let Op::DynamicDma { dst, src, .. } | Op::IndexedDma { dst, src, .. } = op {
            let sides = [dst, src].into_iter();
            let is_argument = |side: &&Region| program.kernel.places(side.buffer).is_some();
            listed.extend(sides.filter(is_argument).map(|side| side.buffer));
        }
    }
    listed.sort_unstable();
    listed.dedup();
    listed
}

impl Declarations<'_> {
    /// For each call of the function, the id of its table, or 0 if it needs none.
    pub fn tables(&mut self, program: &KernelProgram, routine: &Routine) -> Vec<u32> {
        let listed = listed_arguments(program, routine);
        let table = |call: usize| {
            if listed.is_empty() {
                return 0;
            }
            let ids = listed.iter().map(|&buffer| self.in_call(buffer, call).0);
            let kind = VariableKind::DgeTable(ids.collect());
            let name = self.unique(format!("{}_arguments{call}", routine.name()));
            self.declare(name, 0, kind)
        };
        (0..routine.calls as usize).map(table).collect()
    }

    /// Returns the instructions with which engines take up the function's instances of queues.
    pub fn begin_function(
        &mut self,
        program: &KernelProgram,
        routine: &Routine,
    ) -> Vec<(Engine, isa::Op)> {
        self.queues.iter_mut().for_each(|queue| queue.2 = 0);
        self.callee = Some(Callee {
            number: routine.number,
            first_block: self.core.dma.len(),
            listed: listed_arguments(program, routine),
        });
        let mut swaps: Vec<(Engine, isa::Op)> = Vec::new();
        for (engine, op) in routine.statements(program) {
            let is_new = swaps.iter().all(|(known, _)| *known != engine);
            if is_new && self.traffic(op, engine) == Some(Traffic::Internal) {
                let position = self.queue(engine, Traffic::Internal);
                let instance = self.ring_name(position);
                let swap = layouts::SwapQueues {
                    queue: Name::new(&instance).unwrap_or_default(),
                    ..Default::default()
                };
                self.core.queues[position].instances.push(instance);
                swaps.push((engine, isa::Op::SwapQueues(swap)));
            }
        }
        swaps
    }

    /// What blocks and triggers call the queue at this position.
    pub(super) fn ring_name(&self, position: usize) -> String {
        let name = &self.core.queues[position].name;
        match (&self.callee, self.queues[position].1) {
            (Some(callee), Traffic::Internal) => format!("{name}_defId_{}", callee.number),
            _ => name.clone(),
        }
    }

    /// An argument's place in the table of each call.
    pub(super) fn listed(&self, buffer: BufferId) -> Option<u32> {
        let listed = &self.callee.as_ref()?.listed;
        listed.binary_search(&buffer).ok().map(|at| at as u32)
    }

    /// Gives each call its blocks.
    pub fn end_function(&mut self, routine: &Routine) {
        let Some(callee) = self.callee.take() else {
            return;
        };
        let mut own = self.core.dma.split_off(callee.first_block);
        for block in own.iter_mut().filter(|block| block.id == 0) {
            block.function_start = Some(routine.name());
        }
        let queues = &self.core.queues;
        let (each_call, all_calls): (Vec<DmaBlock>, _) = (own.into_iter())
            .partition(|block| queues.iter().any(|queue| queue.name == block.queue));
        self.core.dma.extend(all_calls);
        self.core
            .dma
            .reserve(each_call.len() * routine.calls as usize);
        for call in 0..routine.calls as usize {
            for mut block in each_call.iter().cloned() {
                for descriptor in &mut block.descriptors {
                    let sources = descriptor.sources.iter_mut().map(|it| &mut it.access);
                    for access in sources.chain([&mut descriptor.destination]) {
                        if let Some(buffer) = access.variable.checked_sub(FIRST_STAND_IN) {
                            let (variable, offset) = self.in_call(BufferId::from_raw(buffer), call);
                            access.variable = variable;
                            access.offset += offset;
                        }
                    }
                }
                self.core.dma.push(block);
            }
        }
    }

    /// The variable that an argument, or a pointer to one, is in this call, and the offset in it.
    fn in_call(&mut self, buffer: BufferId, call: usize) -> (u32, u64) {
        match &self.operands.kernel.buffer(buffer).space {
            Space::Argument(places) => {
                let (buffer, offset) = places.0[call];
                (self.variable(buffer), offset)
            }
            &Space::Pointer(argument) => {
                let (target, _) = self.in_call(argument, call);
                if !self.pointers.contains_key(&target) {
                    let name = self.unique(format!("address_of{target}"));
                    let pointer = self.declare(name, 8, VariableKind::Pointer(target));
                    self.pointers.insert(target, pointer);
                }
                (self.pointers[&target], 0)
            }
            _ => (self.variable(buffer), 0),
        }
    }
}
