//! Reducers, comparators and other computations from scalars to scalars, which are called once for
//! each element.

use super::{Evaluator, scalar};
use crate::*;

pub(super) struct Function<'a> {
    evaluator: &'a Evaluator<'a>,
    id: ComputationId,
    /// The arguments come first.
    registers: Vec<u64>,
    steps: Vec<ScalarOp<'a>>,
    /// The registers that hold the result; `None` for a body that needs the whole evaluator.
    outputs: Option<Vec<usize>>,
    results: Vec<u64>,
    /// The first failure. Callers are inner loops, so it is reported at the end.
    error: Option<Error>,
}

struct ScalarOp<'a> {
    op: &'a Op,
    from: ElementType,
    to: ElementType,
    operands: [usize; 3],
    result: usize,
}

impl<'a> Function<'a> {
    pub fn new(evaluator: &'a Evaluator<'a>, id: ComputationId) -> Self {
        let computation = &evaluator.computations[id.index()];
        let arguments = computation.parameters.len();
        let results = vec![0; computation.result().leaf_count()];
        let mut function = Self {
            evaluator,
            id,
            registers: vec![0; arguments],
            steps: Vec::new(),
            outputs: None,
            results,
            error: None,
        };
        function.outputs =
            function.flatten(id, (0..arguments).map(|register| vec![register]).collect());
        function
    }

    /// Appends a computation's steps, given the registers of each argument.
    fn flatten(&mut self, id: ComputationId, arguments: Vec<Vec<usize>>) -> Option<Vec<usize>> {
        let computation = &self.evaluator.computations[id.index()];
        let mut values = Vec::<Vec<usize>>::new();
        let mut ranges = crate::LeafRanges::default();
        for instruction in &computation.instructions {
            if instruction
                .shape
                .leaves()
                .iter()
                .any(|array| array.count() != 1)
            {
                return None;
            }
            let operands: Vec<_> = instruction
                .operands
                .iter()
                .map(|id| values[id.index()].clone())
                .collect();
            let last = instruction
                .operands
                .last()
                .map(|&id| &computation[id].shape);
            let result = self.registers.len();
            values.push(match &instruction.op {
                Op::Parameter(number) => arguments[*number].clone(),
                Op::Tuple | Op::Reshape | Op::Broadcast { .. } | Op::Copy => operands.concat(),
                Op::GetTupleElement(index) => operands[0][ranges.of(last?, &[*index])?].to_vec(),
                Op::Call(callee) | Op::Fusion(callee) => self.flatten(*callee, operands)?,
                Op::Constant(literal) => {
                    self.registers.push(literal.bits_at(0));
                    vec![result]
                }
                op if op.is_elementwise() || *op == Op::BitcastConvert => {
                    let from = last?.as_array()?.element;
                    let to = instruction.array().element;
                    let operands = [0, 1, 2].map(|n| operands.get(n).unwrap_or(&operands[0])[0]);
                    self.steps.push(ScalarOp {
                        op,
                        from,
                        to,
                        operands,
                        result,
                    });
                    self.registers.push(0);
                    vec![result]
                }
                _ => return None,
            });
        }
        Some(values.swap_remove(computation.root.index()))
    }

    #[inline]
    pub fn call(&mut self, arguments: impl IntoIterator<Item = u64>) -> &[u64] {
        let Some(outputs) = &self.outputs else {
            return self.call_slowly(arguments.into_iter().collect());
        };
        self.registers
            .iter_mut()
            .zip(arguments)
            .for_each(|(register, bits)| *register = bits);
        for step in &self.steps {
            let [a, b, c] = step.operands;
            let operands = [self.registers[a], self.registers[b], self.registers[c]];
            self.registers[step.result] = scalar::apply(step.op, step.from, step.to, operands);
        }
        self.results
            .iter_mut()
            .zip(outputs)
            .for_each(|(result, &register)| *result = self.registers[register]);
        &self.results
    }

    fn call_slowly(&mut self, arguments: Vec<u64>) -> &[u64] {
        if self.error.is_none() {
            let computation = &self.evaluator.computations[self.id.index()];
            let shapes = computation
                .parameters
                .iter()
                .map(|&id| computation[id].array().clone());
            let arguments = shapes
                .zip(arguments)
                .map(|(shape, bits)| Literal::from_bits(shape, [bits]))
                .collect();
            match self.evaluator.call(self.id, arguments, &mut |_, _, _| {}) {
                Ok(results) => {
                    self.results = results.iter().map(|result| result.bits_at(0)).collect()
                }
                Err(error) => self.error = Some(error),
            }
        }
        &self.results
    }

    /// Gives `value`, unless a call failed.
    pub fn finish<T>(self, value: T) -> Result<T> {
        self.error.map_or(Ok(value), Err)
    }
}
