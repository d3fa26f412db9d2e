//! Cuts a program into functions at the loops that become calls.
//!
//! An outermost loop of a few `rounds` is a function, which is called once for each round. As in the
//! vendor's programs, what lies before, between and after such loops is a function too, so that the
//! main program only calls, and each return is a barrier that sets the semaphores to zero.

use std::ops::Range;

use opentrn_isa::{self as isa, Name, Register, layouts};

use crate::ir::*;
use crate::liveness::BlockId;
use crate::order::Graph;
use crate::program::{Position, Program};

/// As in the vendor's programs.
const RETURN_ADDRESS: [Register; 2] = [Register(62), Register(63)];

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

    pub fn statements<'a>(
        &self,
        program: &'a Program,
    ) -> impl Iterator<Item = (Engine, &'a Op)> + use<'a> {
        let ids = program.order[self.positions.clone()].iter();
        ids.map(|&id| (program.engine(id), &program.statement(id).op))
    }
}

/// The program's functions, in the order of their calls. It has none unless a loop needs one.
pub(super) fn routines(program: &Program, graph: &Graph) -> Vec<Routine> {
    let control = |block: usize| graph.blocks.get(BlockId::new(block))?.then;
    let mut routines = Vec::new();
    let mut add = |blocks: Range<usize>, calls| {
        let before = blocks.start.checked_sub(1).and_then(control);
        let end = control(blocks.end - 1).map_or(program.order.len(), Position::index);
        let positions = before.map_or(0, |before| before.index() + 1)..end;
        routines.extend((!positions.is_empty()).then_some(Routine {
            number: routines.len(),
            blocks,
            positions,
            calls,
        }));
    };
    let mut first = 0;
    let mut depth = 0;
    let mut calls = None;
    for block in 0..graph.blocks.len() {
        match control(block).map(|position| &program.at(position).op) {
            Some(Op::Loop {} | Op::If { .. }) => depth += 1,
            Some(&Op::Rounds { count }) if depth == 1 && count <= MOST_CALLS => {
                // This block, between `loop` and `rounds`, is empty.
                add(first..block, 1);
                first = block + 1;
                calls = Some(count);
            }
            Some(Op::End {}) => {
                depth -= 1;
                if let Some(calls) = calls.take_if(|_| depth == 0) {
                    add(first..block + 1, calls);
                    first = block + 1;
                }
            }
            _ => {}
        }
    }
    if first > 0 {
        add(first..graph.blocks.len(), 1);
    }
    routines
}
