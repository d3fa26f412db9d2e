//! Loops and branches on run-time values.

use opentrn_hlo::{
    ArrayShape, Computation, ComputationId, Direction, ElementType, LeafRanges, Op, Result, Shape,
};

use super::array::Array;
use super::{Builder, Leaves};
use crate::nest::{Access, Home, NodeOp, ProgramStep};

/// For each leaf of a loop's state, whether the body hands it on untouched.
fn invariant_leaves(body: &Computation) -> Vec<bool> {
    let mut ranges = LeafRanges::default();
    let mut sources: Vec<Vec<Option<usize>>> = Vec::with_capacity(body.instructions.len());
    for (_, instruction) in body.iter() {
        let operands = instruction
            .operands
            .iter()
            .map(|operand| &sources[operand.index()]);
        let leaves = match (&instruction.op, instruction.shape.leaf_count()) {
            (Op::Parameter(_), count) => (0..count).map(Some).collect(),
            (Op::Tuple, _) => operands.flatten().copied().collect(),
            (&Op::GetTupleElement(index), _) => {
                let tuple = instruction.operands[0];
                sources[tuple.index()][ranges.of(&body[tuple].shape, &[index]).expect("verified")]
                    .to_vec()
            }
            (_, count) => vec![None; count],
        };
        sources.push(leaves);
    }
    sources[body.root.index()]
        .iter()
        .enumerate()
        .map(|(leaf, &source)| source == Some(leaf))
        .collect()
}

impl Builder<'_> {
    pub(super) fn while_loop(
        &mut self,
        condition: ComputationId,
        body: ComputationId,
        init: &[Array],
    ) -> Result<Leaves> {
        let module = self.module;
        let own = (self.current, self.origin());
        let variable = |(x, invariant): (&Array, bool)| {
            if invariant {
                x.clone()
            } else {
                self.pack_row_major(x)
            }
        };
        let state: Leaves = init
            .iter()
            .zip(invariant_leaves(&module[body]))
            .map(variable)
            .collect();

        self.program.steps.push(ProgramStep::Loop);
        let verdict = self.computation(&module[condition], &state)?;
        (self.current, self.origin) = own;
        let flag = self.flag(&verdict[0]);
        self.program.steps.push(ProgramStep::While(flag));
        let next = self.computation(&module[body], &state)?;
        (self.current, self.origin) = own;
        self.assign_all(state.iter().cloned().zip(next).collect());
        self.program.steps.push(ProgramStep::End);
        Ok(state)
    }

    pub(super) fn conditional(
        &mut self,
        branches: &[ComputationId],
        operands: &[&Leaves],
        shape: &Shape,
    ) -> Result<Leaves> {
        let module = self.module;
        let own = (self.current, self.origin());
        let selector = &operands[0][0];
        let results: Leaves = shape
            .leaves()
            .into_iter()
            .map(|leaf| self.row_major(Home::Temporary, leaf))
            .collect();
        for (number, (&branch, arguments)) in branches.iter().zip(&operands[1..]).enumerate() {
            let is_last = number + 1 == branches.len();
            if !is_last {
                let mut taken = selector.clone();
                if selector.element != ElementType::Pred {
                    let number = Array::splat(selector.element, number as u32, &[]);
                    let pred = ElementType::Pred;
                    taken = self.elementwise(
                        NodeOp::Compare(Direction::Eq),
                        &ArrayShape::scalar(pred),
                        &[selector, &number],
                    );
                }
                let flag = self.flag(&taken);
                self.program.steps.push(ProgramStep::If(flag));
            }
            let values = self.computation(&module[branch], arguments)?;
            (self.current, self.origin) = own;
            results
                .iter()
                .zip(&values)
                .for_each(|(result, value)| self.copy(result, value));
            self.program
                .steps
                .extend((!is_last).then_some(ProgramStep::Else));
        }
        self.program
            .steps
            .extend(vec![ProgramStep::End; branches.len() - 1]);
        Ok(results)
    }

    fn flag(&mut self, predicate: &Array) -> Access {
        let flag = self.convert(predicate, ElementType::S32);
        self.strided(&flag)
    }
}
