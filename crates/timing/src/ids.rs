//! A type for each kind of index.

use std::ops::{Index, IndexMut};

use opentrn_isa::{Engine, OPCODES, Op, Opcode};

/// Declares `Id => Item`: a position in a list of such items, which can index no other list.
macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident => $($item:ty),*;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub(crate) struct $name(u32);

        impl $name {
            pub const fn new(position: usize) -> $name {
                $name(position as u32)
            }
        }

        $(impl Index<$name> for Vec<$item> {
            type Output = $item;

            fn index(&self, id: $name) -> &$item {
                &self[id.0 as usize]
            }
        }

        impl IndexMut<$name> for Vec<$item> {
            fn index_mut(&mut self, id: $name) -> &mut $item {
                &mut self[id.0 as usize]
            }
        })*
    )*};
}

ids! {
    EventId => crate::Event;
    TransferId => crate::workload::Transfer;
    /// The updates that clear some semaphores.
    ClearId => Vec<opentrn_isa::Update>;
    /// A DMA queue, counted over all cores.
    QueueId => crate::model::Queue;
    /// One engine of one core.
    EngineId => crate::workload::Script, crate::model::EngineState;
    /// One execution of an instruction, among those of its engine.
    TurnId => crate::workload::Turn;
}

impl EngineId {
    pub const fn of(core: usize, engine: Engine) -> EngineId {
        EngineId::new(core * Engine::ALL.len() + engine as usize)
    }

    pub const fn core(self) -> usize {
        self.0 as usize / Engine::ALL.len()
    }

    pub const fn engine(self) -> Engine {
        Engine::ALL[self.0 as usize % Engine::ALL.len()]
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
