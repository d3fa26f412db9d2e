//! Matmuls in the MX formats, in the form that legalisation leaves.

use opentrn_hlo::{ArrayShape, CustomCall, ElementType, Error, Result};

use super::array::{Array, Source};
use super::{Builder, Leaves};
use crate::nest::{Home, Microscaled, ProgramStep, QUAD, ScaledOperand};

impl Builder<'_> {
    pub(super) fn microscaled(
        &mut self,
        call: &CustomCall,
        operands: &[&Leaves],
        shape: &ArrayShape,
    ) -> Result<Leaves> {
        let config = String::from_utf8_lossy(&call.backend_config);
        let formats = Vec::from_iter(config.split(' ').filter_map(ElementType::from_name));
        let (&[left, right], &[batch, rows, columns]) = (&formats[..], &shape.dims[..]) else {
            return Err(Error::internal("a microscaled matmul is malformed"));
        };
        let depth = operands[0][0].sizes()[2] * QUAD;
        let operands = [(0, left), (1, right)].map(|(side, format)| {
            let mut scales: Array = operands[2 * side + 1][0].clone();
            let are_neighbours = scales.dims[1].len() <= 1 && scales.stride(1) == 1;
            if !are_neighbours
                || !matches!(scales.source, Source::Buffer(_))
                || scales.dims.iter().any(|dim| dim.len() > 1)
            {
                scales = self.pack(&scales, &[0, 2, 1]);
            }
            let [values, scales] = [&operands[2 * side][0], &scales].map(|x| {
                let mut access = self.strided(x);
                // It does not move along the other's axis.
                access.at.strides.insert(2 - side, 0);
                access
            });
            ScaledOperand {
                format,
                values,
                scales,
            }
        });
        let result = self.row_major(Home::Temporary, shape);
        let step = Microscaled {
            sizes: [batch, rows, columns],
            depth,
            operands,
            result: self.strided(&result),
            origin: self.origin(),
        };
        self.program
            .steps
            .push(ProgramStep::Microscaled(Box::new(step)));
        Ok(vec![result])
    }
}
