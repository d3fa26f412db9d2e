//! Loops and conditionals, as the same branches on every engine.
//!
//! Between two blocks all engines meet, the semaphores are cleared and any condition is read, and
//! they meet again. So every block counts from zero whichever way it is reached, and no engine can
//! overwrite a condition too early. In a loop of so many `rounds`, each engine counts for itself.

use opentrn_isa::{self as isa, BranchMode, BranchTest, ClearMode, Register, layouts};

use super::operands::Operands;
use super::registers::{counter, load, set, with_constant};
use super::streams::Streams;
use crate::ir::*;
use crate::order::{FIRST_SEMAPHORE, SEMAPHORES};

const CONDITION: Register = Register(60);

struct Open {
    /// Where a loop goes round to.
    again: Option<u32>,
    /// Holds the rounds that are left.
    counter: Option<Register>,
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

/// Tests `register` against zero.
fn branch(test: BranchTest, register: Register, label: u32) -> isa::Op {
    let (dtype, src0) = if test == BranchTest::Always {
        Default::default()
    } else {
        (Dtype::I32, register)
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
                counter: None,
                past: self.new_label(),
            }),
            Op::If { .. } => Some(Open {
                again: None,
                counter: None,
                past: self.new_label(),
            }),
            _ => self.open.pop(),
        };
        let Some(mut open) = construct else {
            return;
        };
        let jump = |label| branch(BranchTest::Always, CONDITION, label);
        match op {
            Op::Loop {} => open.again.into_iter().for_each(|again| all(label(again))),
            Op::If { .. } | Op::While { .. } => all(branch(BranchTest::Eq, CONDITION, open.past)),
            Op::Rounds { count } => {
                let depth = self.open.iter().filter_map(|outer| outer.counter).count();
                all(set(*open.counter.insert(counter(depth)), *count));
                all(label(*open.again.insert(self.new_label())));
            }
            Op::Else {} => {
                let otherwise = std::mem::replace(&mut open.past, self.new_label());
                all(jump(open.past));
                all(label(otherwise));
            }
            _ => {
                match (open.again, open.counter) {
                    (Some(again), Some(left)) => {
                        all(with_constant(AluOp::Subtract, Dtype::I32, [left; 2], 1));
                        return all(branch(BranchTest::Ne, left, again));
                    }
                    (Some(again), None) => all(jump(again)),
                    (None, _) => {}
                }
                return all(label(open.past));
            }
        }
        self.open.push(open);
    }
}
