//! Calls of a kernel, which reads and writes whole buffers in C order.

use opentrn_hlo::{CustomCall, Result, Shape};

use super::array::{Array, Source};
use super::{Builder, Leaves};
use crate::legalize::kernel::parse;
use crate::nest::{Home, KernelCall, ProgramStep};

impl Builder<'_> {
    pub(super) fn kernel(
        &mut self,
        call: &CustomCall,
        operands: &[&Leaves],
        shape: &Shape,
    ) -> Result<Leaves> {
        let (kernel, partner) = parse(&call.backend_config)?;
        let mut inputs: Leaves = operands.iter().map(|leaves| leaves[0].clone()).collect();
        let mut results = Vec::new();
        for (tensor, shape) in kernel.outputs.iter().zip(shape.leaves()) {
            results.push(match tensor.alias {
                // The kernel updates a copy, since others may read the operand later.
                Some(input) => {
                    inputs[input] = self.pack_row_major(&inputs[input]);
                    let Source::Buffer(buffer) = inputs[input].source else {
                        unreachable!("it has just been packed")
                    };
                    Array::packed(
                        buffer,
                        shape.element,
                        &shape.dims,
                        &Vec::from_iter(0..shape.rank()),
                    )
                }
                None => self.row_major(Home::Temporary, shape),
            });
        }
        let mut whole = |x: &Array| {
            let x = if self.fills_its_buffer(x) && !self.is_window(x) {
                x.clone()
            } else {
                self.pack_row_major(x)
            };
            let Source::Buffer(buffer) = x.source else {
                unreachable!("it fills a buffer")
            };
            x.access(buffer, Default::default())
        };
        let inputs = inputs.iter().map(&mut whole).collect();
        let outputs = results.iter().map(whole).collect();
        let origin = self.origin();
        self.program
            .steps
            .push(ProgramStep::Kernel(Box::new(KernelCall {
                kernel,
                partner,
                inputs,
                outputs,
                origin,
            })));
        Ok(results)
    }

    fn fills_its_buffer(&self, x: &Array) -> bool {
        let Source::Buffer(buffer) = x.source else {
            return false;
        };
        let mut run = 1;
        let mut factors = x
            .dims
            .iter()
            .flatten()
            .rev()
            .filter(|factor| factor.size > 1);
        factors.all(|factor| {
            factor.stride == std::mem::replace(&mut run, factor.stride * factor.size as i64)
        }) && self.program.buffers[buffer].bytes == x.count() * x.element.bytes()
    }
}
