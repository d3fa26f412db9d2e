//! Loops and conditionals, as the same branches on every engine.
//!
//! Between two blocks all engines meet, the semaphores are cleared and any condition is read, and
//! they meet again. So every block counts from zero whichever way it is reached, and no engine can
//! overwrite a condition too early.

use opentrn_isa::{self as isa, BranchMode, BranchTest, ClearMode, Register, layouts};

use super::operands::Operands;
use super::registers::load;
use super::streams::Streams;
use crate::ir::*;
use crate::order::{FIRST_SEMAPHORE, SEMAPHORES};

const CONDITION: Register = Register(60);

struct Open {
    /// Where a loop goes round to.
    again: Option<u32>,
    /// The label at the next `else` or `end`.
    past: u32,
}

#[derive(Default)]
pub(super) struct Branches {
    open: Vec<Open>,
    labels: u32,
}

fn label(id: u32) -> isa::Op {
    isa::Op::Label(layouts::Label { id, align: 0 })
}

fn branch(test: BranchTest, label: u32) -> isa::Op {
    let (dtype, src0) = if test == BranchTest::Always {
        Default::default()
    } else {
        (Dtype::I32, CONDITION)
    };
    let mode = BranchMode::RelativeImmediate;
    let target = label as i32;
    isa::Op::Branch(layouts::Branch {
        test,
        dtype,
        src0,
        mode,
        target,
        ..Default::default()
    })
}

impl Branches {
    fn new_label(&mut self) -> u32 {
        self.labels += 1;
        self.labels
    }

    /// `after_work` is whether the block before has any statement.
    pub fn encode(&mut self, operands: Operands, op: &Op, after_work: bool, streams: &mut Streams) {
        let condition = if let Op::While { condition } | Op::If { condition } = op {
            Some(condition)
        } else {
            None
        };
        if after_work || condition.is_some() {
            let mode = ClearMode::Range;
            let first = FIRST_SEMAPHORE;
            let last = SEMAPHORES as u8 - 1;
            streams.on_every_engine(isa::Op::EngineBarrier(layouts::Empty {}));
            condition.into_iter().for_each(|condition| {
                streams.on_every_engine(load(operands, CONDITION, condition))
            });
            streams.plain(
                Engine::Pool,
                isa::Op::ClearSemaphores(layouts::ClearSemaphores {
                    mode,
                    first,
                    last,
                    mask: [0; 8],
                }),
            );
            streams.on_every_engine(isa::Op::EngineBarrier(layouts::Empty {}));
        }
        let mut all = |op| streams.on_every_engine(op);
        let construct = match op {
            Op::Loop {} => Some(Open {
                again: Some(self.new_label()),
                past: self.new_label(),
            }),
            Op::If { .. } => Some(Open {
                again: None,
                past: self.new_label(),
            }),
            _ => self.open.pop(),
        };
        let Some(Open { again, mut past }) = construct else {
            return;
        };
        match op {
            Op::Loop {} => again.into_iter().for_each(|again| all(label(again))),
            Op::If { .. } | Op::While { .. } => all(branch(BranchTest::Eq, past)),
            Op::Else {} => {
                let otherwise = std::mem::replace(&mut past, self.new_label());
                all(branch(BranchTest::Always, past));
                all(label(otherwise));
            }
            _ => {
                again
                    .into_iter()
                    .for_each(|again| all(branch(BranchTest::Always, again)));
                return all(label(past));
            }
        }
        self.open.push(Open { again, past });
    }
}
