//! The instruction streams, with the origin of each slot.

use opentrn_isa::{Instruction, Op, SLOT_BYTES, Update, Wait, layouts};
use opentrn_neff::{DebugInfo, TensorNames};

use crate::ir::{Bytes, Engine, Origin, OriginId};

pub(super) struct Streams {
    bytes: [Vec<u8>; 5],
    origins: [Vec<u32>; 5],
    /// Of the instructions that follow.
    pub origin: OriginId,
}

impl Streams {
    /// For so many statements on each engine.
    pub fn new(statements: [usize; 5]) -> Streams {
        // Few take more than three slots, and room that is never written takes no memory.
        let slots = statements.map(|count| 3 * count);
        let mut streams = Streams {
            bytes: slots.map(|count| Vec::with_capacity(count * SLOT_BYTES)),
            origins: slots.map(Vec::with_capacity),
            origin: OriginId::default(),
        };
        streams.on_every_engine(Op::SetOrdering(Default::default()));
        streams
    }

    fn push(&mut self, engine: Engine, instruction: Instruction) {
        self.bytes[engine as usize].extend_from_slice(&instruction.encode());
        self.origins[engine as usize].push(self.origin.raw());
    }

    /// How many instructions the engine has so far.
    pub fn slots(&self, engine: Engine) -> u32 {
        self.origins[engine as usize].len() as u32
    }

    pub fn plain(&mut self, engine: Engine, op: Op) {
        self.push(engine, op.into());
    }

    pub fn on_every_engine(&mut self, op: Op) {
        Engine::ALL
            .into_iter()
            .for_each(|engine| self.plain(engine, op));
    }

    /// The first of `ops` takes the first wait, and the last the update. Other waits get slots of
    /// their own.
    pub fn emit(&mut self, engine: Engine, waits: &mut Vec<Wait>, ops: &[Op], update: Update) {
        for pair in waits.get(1..).unwrap_or_default().rchunks(2) {
            let wait2 = pair.get(1).copied().unwrap_or_default();
            let op = Op::Semaphores(layouts::Semaphores {
                wait2,
                ..Default::default()
            });
            self.push(
                engine,
                Instruction {
                    wait: pair[0],
                    ..op.into()
                },
            );
        }
        let mut wait = waits.drain(..).next().unwrap_or_default();
        for (n, &op) in ops.iter().enumerate() {
            let update = if n + 1 == ops.len() {
                update
            } else {
                Update::default()
            };
            self.push(
                engine,
                Instruction {
                    wait: std::mem::take(&mut wait),
                    update,
                    ..op.into()
                },
            );
        }
    }

    pub fn finish(self, origins: &[Origin], tensors: TensorNames) -> ([Bytes; 5], DebugInfo) {
        (
            self.bytes.map(Bytes::from),
            DebugInfo {
                locations: origins.to_vec(),
                slots: self.origins,
                tensors,
            },
        )
    }
}
