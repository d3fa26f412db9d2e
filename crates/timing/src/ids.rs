//! A type for each kind of index.

use opentrn_isa::{Engine, OPCODES, Op, Opcode};

index_vec::define_index_type! {
    /// A position in a timeline's events.
    pub struct EventId = u32;
}

index_vec::define_index_type! {
    /// A position in a workload's transfers.
    pub(crate) struct TransferId = u32;
}

index_vec::define_index_type! {
    /// The updates that clear some semaphores.
    pub(crate) struct ClearId = u32;
}

index_vec::define_index_type! {
    /// A DMA queue, counted over all cores.
    pub(crate) struct QueueId = u32;
}

index_vec::define_index_type! {
    /// One engine of one core.
    pub(crate) struct EngineId = u32;
}

index_vec::define_index_type! {
    /// One execution of an instruction, among those of its engine.
    pub(crate) struct TurnId = u32;
}

impl EngineId {
    pub fn of(core: usize, engine: Engine) -> EngineId {
        EngineId::new(core * Engine::ALL.len() + engine as usize)
    }

    pub const fn core(self) -> usize {
        self.index() / Engine::ALL.len()
    }

    pub const fn engine(self) -> Engine {
        Engine::ALL[self.index() % Engine::ALL.len()]
    }
}

/// A row of the instruction table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Row(u8);

impl Row {
    pub fn of(op: &Op) -> Row {
        Row(op.row() as u8)
    }

    pub fn opcode(self) -> &'static Opcode {
        &OPCODES[usize::from(self.0)]
    }
}
