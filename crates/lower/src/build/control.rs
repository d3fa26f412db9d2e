//! Loops and branches on run-time values.

use opentrn_backend::ir::{MOST_CALLS, MOST_COUNTERS};
use opentrn_hlo::{ArrayShape, ComputationId, Direction, ElementType, Result, Shape};

use super::array::{Array, Source};
use super::dynamic::Calls;
use super::{Builder, Leaves};
use crate::legalize::size;
use crate::nest::{Access, Home, NodeOp, ProgramStep};
use crate::rounds;

/// A loop gives its windows a place for each round only if its rounds together have at most this
/// [size](size), since each round then has descriptors of its own in the NEFF. Llama 3 8B's layers
/// come to 2 million for 2,048 tokens.
const MOST_CALLED_SIZE: usize = 8 << 20;

impl<'a> Builder<'a> {
    pub(super) fn while_loop(
        &mut self,
        condition: ComputationId,
        body: ComputationId,
        init: &[Array],
    ) -> Result<Leaves> {
        let module = self.module;
        let steps = rounds::steps(module, body);
        let number = |x: &Array| match x.source {
            Source::Splat(bits) if x.dims.is_empty() && x.element.is_integer() => Some(bits.into()),
            _ => None,
        };
        let first = Vec::from_iter(init.iter().map(number));
        // One register is left for a loop of repeated layers around this one.
        let counted = rounds::counted(module, condition, &steps, &first)
            .filter(|counted| (1..=i32::MAX as u64).contains(&counted.rounds))
            .filter(|_| self.counters + 1 < MOST_COUNTERS);

        // A dimension of several factors would be packed in each round that slices it.
        let unsplit = |(x, step): (&Array, &Option<u64>)| match step {
            Some(0) => self.unsplit(x),
            _ => x.clone(),
        };
        let mut state: Leaves = init.iter().zip(&steps).map(unsplit).collect();
        let first_own = self.program.buffers.next_idx();
        for (x, _) in (state.iter_mut().zip(&steps)).filter(|(_, step)| **step != Some(0)) {
            *x = self.pack_row_major(x);
        }

        self.program.steps.push(ProgramStep::Loop);
        let is_outermost = self.depth == 0;
        let test = match counted {
            Some(rounds::Counted { rounds, counter }) => {
                let rounds = rounds as u32;
                let numbers_rounds = (first[counter], steps[counter]) == (Some(0), Some(1));
                let size = size::of_computation(&module[body], &module.computations);
                let fits = rounds <= MOST_CALLS && size * rounds as usize <= MOST_CALLED_SIZE;
                if is_outermost && fits && numbers_rounds {
                    self.calls = Some(Calls {
                        counter: state[counter].clone(),
                        rounds,
                        first_own,
                    });
                }
                ProgramStep::Rounds(rounds)
            }
            None => {
                let verdict = self.nested(condition, &state)?;
                ProgramStep::While(self.flag(&verdict[0]))
            }
        };
        self.program.steps.push(test);
        self.counters += usize::from(counted.is_some());
        let next = self.nested(body, &state)?;
        self.counters -= usize::from(counted.is_some());
        self.calls.take_if(|_| is_outermost);
        self.assign_all(state.iter().cloned().zip(next).collect());
        self.program.steps.push(ProgramStep::End);
        Ok(state)
    }

    /// Builds a computation of the loop or the branch at hand.
    fn nested(&mut self, id: ComputationId, arguments: &[Array]) -> Result<Leaves> {
        let module: &'a _ = self.module;
        let own = (self.current, self.origin());
        self.depth += 1;
        let results = self.computation(&module[id], arguments)?;
        self.depth -= 1;
        (self.current, self.origin) = own;
        Ok(results)
    }

    pub(super) fn conditional(
        &mut self,
        branches: &[ComputationId],
        operands: &[&Leaves],
        shape: &Shape,
    ) -> Result<Leaves> {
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
            let values = self.nested(branch, arguments)?;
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
