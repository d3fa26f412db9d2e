//! Custom operators, which take whole arrays in row-major order.

use opentrn_backend::ir::Operator;
use opentrn_hlo::{ArrayShape, CustomCall, Error, Result, Shape};

use super::array::{Array, Source};
use super::{Builder, Leaves};
use crate::nest::{Access, Affine, Home, OperatorCall, ProgramStep};

impl Builder<'_> {
    pub(super) fn operator(
        &mut self,
        call: &CustomCall,
        operands: &[&Leaves],
        shape: &Shape,
    ) -> Result<Leaves> {
        let code: Operator = String::from_utf8_lossy(&call.backend_config)
            .parse()
            .map_err(Error::malformed)?;
        let inputs = operands
            .iter()
            .copied()
            .flatten()
            .map(|x| self.in_one_run(x))
            .collect();
        let mut outputs = Vec::new();
        let mut results = Leaves::new();
        for leaf in shape.leaves() {
            // An empty array still needs an address.
            let buffer = self.buffer(Home::Temporary, leaf.bytes().max(leaf.element.bytes()));
            outputs.push(Access {
                buffer,
                element: leaf.element,
                at: Affine::default(),
            });
            results.push(match leaf.count() {
                0 => Array::splat(leaf.element, 0, &leaf.dims),
                _ => Array::packed(
                    buffer,
                    leaf.element,
                    &leaf.dims,
                    &Vec::from_iter(0..leaf.rank()),
                ),
            });
        }
        let call = OperatorCall {
            code,
            outputs,
            inputs,
            origin: self.origin(),
        };
        self.program
            .steps
            .push(ProgramStep::Operator(Box::new(call)));
        Ok(results)
    }

    /// The place of the first element. It is a buffer's first, which suits the alignment of any
    /// type.
    fn in_one_run(&mut self, x: &Array) -> Access {
        let shape = ArrayShape::new(x.element, [x.count().max(1)]);
        let x = if x.count() == 0 {
            Array::splat(x.element, 0, &shape.dims)
        } else {
            x.clone()
        };
        let is_run =
            |flat: &Array| flat.dims[0].len() <= 1 && (flat.stride(0) == 1 || flat.count() == 1);
        let flat = x
            .reshape(&shape.dims)
            .filter(|flat| matches!(flat.source, Source::Buffer(_)) && flat.offset == 0)
            .filter(|flat| !self.is_window(flat));
        let flat = flat
            .filter(is_run)
            .unwrap_or_else(|| self.pack_row_major(&x));
        Access {
            at: Affine::default(),
            ..self.strided(&flat)
        }
    }
}
