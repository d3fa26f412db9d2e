//! Cuts a program into functions at the loops that become calls.
//!
//! An outermost loop of a few `rounds` is a function, which is called once for each round. As in
//! the vendor's programs, what lies before, between and after such loops is a function too, so that
//! the main program only calls, and each return is a barrier that sets the semaphores to zero.

use std::ops::Range;

use opentrn_isa::{self as isa, Name, Register, layouts};

use crate::ir::*;
use crate::liveness::BlockId;
use crate::order::Graph;
use crate::program::{KernelProgram, Position};

/// As in the vendor's programs.
const RETURN_ADDRESS: [Register; 2] = [Register(62), Register(63)];

/// A loop that needs no calls is made of them only if they add at most so many blocks of
/// descriptors, which take 0.2 s to write.
const MOST_REPEATED_BLOCKS: usize = 1 << 16;

/// Some blocks in a row, which hold whole loops and branches.
pub(super) struct Routine {
    pub number: usize,
    pub blocks: Range<usize>,
    /// Its statements.
    pub positions: Range<usize>,
    pub calls: u32,
}

impl Routine {
    pub fn name(&self) -> String {
        format!("sg{:04}", self.number)
    }

    pub fn call(&self, arguments: u32) -> isa::Op {
        let name = Name::new(&self.name()).unwrap_or_default();
        isa::Op::FunctionCall(layouts::FunctionCall { name, arguments })
    }

    pub fn begin(&self) -> isa::Op {
        isa::Op::FunctionBegin(layouts::FunctionBegin {
            name: Name::new(&self.name()).unwrap_or_default(),
            reset_semaphores: 1,
            return_address: RETURN_ADDRESS,
        })
    }

    /// Whether it has arguments, or each call would add few descriptors.
    fn is_worth_calls(&self, program: &KernelProgram) -> bool {
        let mut has_arguments = false;
        let mut repeated = 0;
        for (_, op) in self.statements(program) {
            op.for_each_operand(|_, view| match program.kernel.space(&view) {
                Space::Argument(_) => has_arguments = true,
                Space::Input(_) | Space::Output(_) => repeated += self.calls as usize,
                _ => {}
            });
        }
        has_arguments || repeated <= MOST_REPEATED_BLOCKS
    }

    pub fn statements<'a>(
        &self,
        program: &'a KernelProgram,
    ) -> impl Iterator<Item = (Engine, &'a Op)> + use<'a> {
        let ids = program.order[self.positions.clone()].iter();
        ids.map(|&id| (program.engine(id), &program.statement(id).op))
    }
}

/// The program's functions, in the order of their calls. It has none unless a loop needs one.
pub(super) fn routines(program: &KernelProgram, graph: &Graph) -> Vec<Routine> {
    let control = |block: usize| graph.blocks.get(BlockId::new(block))?.then;
    let routine = |blocks: Range<usize>, calls| {
        let before = blocks.start.checked_sub(1).and_then(control);
        let end = control(blocks.end - 1).map_or(program.order.len(), Position::index);
        Routine {
            number: 0,
            blocks,
            positions: before.map_or(0, |before| before.index() + 1)..end,
            calls,
        }
    };
    let mut routines = Vec::new();
    // The first block that is in no function yet.
    let mut first = 0;
    let mut depth = 0;
    // The block that `rounds` ends, which is empty, and the count.
    let mut counted = None;
    for block in 0..graph.blocks.len() {
        match control(block).map(|position| &program.at(position).op) {
            Some(Op::Loop {} | Op::If { .. }) => depth += 1,
            Some(&Op::Rounds { count }) if depth == 1 && count <= MOST_CALLS => {
                counted = Some((block, count));
            }
            Some(Op::End {}) => {
                depth -= 1;
                if let Some((head, count)) = counted.take_if(|_| depth == 0)
                    && let body = routine(head + 1..block + 1, count)
                    && body.is_worth_calls(program)
                {
                    routines.extend([routine(first..head, 1), body]);
                    first = block + 1;
                }
            }
            _ => {}
        }
    }
    routines.extend((first > 0).then(|| routine(first..graph.blocks.len(), 1)));
    routines.retain(|routine| !routine.positions.is_empty());
    (routines.iter_mut().enumerate()).for_each(|(number, routine)| routine.number = number);
    routines
}
