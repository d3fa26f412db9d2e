//! The instruction streams, with the origin of each slot.

use opentrn_isa::{Instruction, Op, Update, Wait, layouts};
use opentrn_neff::DebugInfo;

use crate::ir::{Bytes, Engine, Origin, OriginId};

pub(super) struct Streams {
    bytes: [Vec<u8>; 5],
    origins: [Vec<u32>; 5],
    /// Of the instructions that follow.
    pub origin: OriginId,
}

impl Streams {
    pub fn new() -> Streams {
        let mut streams = Streams {
            bytes: Default::default(),
            origins: Default::default(),
            origin: OriginId::default(),
        };
        streams.on_every_engine(Op::SetOrdering(Default::default()));
        streams
    }

    fn push(&mut self, engine: Engine, instruction: Instruction) {
        self.bytes[engine as usize].extend_from_slice(&instruction.encode());
        self.origins[engine as usize].push(self.origin.0);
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

    pub fn finish(self, origins: &[Origin]) -> ([Bytes; 5], DebugInfo) {
        (
            self.bytes.map(Bytes::from),
            DebugInfo {
                locations: origins.to_vec(),
                slots: self.origins,
            },
        )
    }
}
