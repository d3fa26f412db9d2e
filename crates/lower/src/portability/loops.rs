//! Tells a counted loop from one that runs as long as its data says.

use opentrn_hlo::{Computation, Instruction, InstructionId, Module, Op};

/// Whether constants alone decide how often a loop of a legalised module runs. Its state is a flat
/// tuple.
pub fn has_fixed_rounds(module: &Module, caller: &Computation, position: InstructionId) -> bool {
    let Op::While { condition, body } = caller[position].op else {
        unreachable!("only loops come here")
    };
    let condition = &module[condition];
    let body = &module[body];
    let initial = &caller[caller[position].operands[0]].operands;

    let mut in_caller = Walk::new(caller);
    let mut in_body = Walk::new(body);
    let Some(mut pending) = Walk::new(condition).state_behind(condition.root) else {
        return false;
    };
    while let Some(part) = pending.pop() {
        let starts_fixed = in_caller
            .state_behind(initial[part])
            .is_some_and(|parts| parts.is_empty());
        match in_body.state_behind(body[body.root].operands[part]) {
            Some(parts) if starts_fixed => pending.extend(parts),
            _ => return false,
        }
    }
    true
}

/// Goes back through a computation, and meets each instruction once.
struct Walk<'a> {
    computation: &'a Computation,
    seen: Vec<bool>,
}

impl<'a> Walk<'a> {
    fn new(computation: &'a Computation) -> Self {
        Walk {
            computation,
            seen: vec![false; computation.instructions.len()],
        }
    }

    /// The parts of the tuple parameter that a value depends on, but for those met before. `None`
    /// if it depends on anything else that is not constant.
    fn state_behind(&mut self, id: InstructionId) -> Option<Vec<usize>> {
        let mut pending = vec![id];
        let mut parts = Vec::new();
        while let Some(id) = pending.pop() {
            let Instruction { op, operands, .. } = &self.computation[id];
            match op {
                _ if std::mem::replace(&mut self.seen[id.index()], true) => {}
                Op::GetTupleElement(part)
                    if matches!(self.computation[operands[0]].op, Op::Parameter(_)) =>
                {
                    parts.push(*part)
                }
                Op::Parameter(_) | Op::ReplicaId | Op::RngState => return None,
                Op::Collective(_) | Op::Receive(_) | Op::CustomCall(_) => return None,
                _ => pending.extend(operands),
            }
        }
        Some(parts)
    }
}
