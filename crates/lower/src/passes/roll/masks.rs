//! Masks that all rounds share. Scheduling skips masked blocks only where it sees how the mask
//! follows from indices, so each round makes its own.

use opentrn_hlo::BinaryOp;

use super::find::Survey;
use crate::nest::{Home, NestBufferId, NodeOp, Program, ProgramStep};

/// The most nests of a mask that is made again in each round. An additive causal one has four.
const MOST_REMADE_NESTS: usize = 8;

/// Makes a buffer again if it follows from indices by a few cheap nests. Returns the new one, after
/// adding its nests to `nests`, the last first.
pub fn remade(
    program: &mut Program,
    survey: &Survey,
    buffer: NestBufferId,
    nests: &mut Vec<ProgramStep>,
) -> Option<NestBufferId> {
    let life = survey.lives[buffer].clone();
    let ProgramStep::Nest(mut nest) = program.steps[life.start].clone() else {
        return None;
    };
    let is_cheap = nest.nodes.iter().all(|node| {
        use NodeOp::*;
        !matches!(
            node.op,
            Unary(_) | Reduce(_) | Product(_) | Binary(BinaryOp::Divide)
        )
    });
    let is_temporary = program.buffers[buffer].home == Home::Temporary;
    (is_cheap && is_temporary && nest.stores.len() == 1).then_some(())?;
    nests.push(ProgramStep::End);
    (nests.len() <= MOST_REMADE_NESTS).then_some(())?;
    let place = nests.len() - 1;
    let mut writes = 0;
    for step in &program.steps[life] {
        step.for_each_access(|access, is_write| {
            writes += usize::from(is_write && access.buffer == buffer)
        });
    }
    (writes == 1).then_some(())?;
    let copy = program.buffers.push(program.buffers[buffer].clone());
    for access in nest.accesses_mut() {
        access.buffer = match access.buffer {
            own if own == buffer => copy,
            other => remade(program, survey, other, nests)?,
        };
    }
    nests[place] = ProgramStep::Nest(nest);
    Some(copy)
}
