//! Custom operators, which work on HBM.

use opentrn_backend::ir::{Op, Region, bytes_of};

use super::Tiler;
use super::patch::dtype;
use crate::nest::OperatorCall;

impl Tiler<'_> {
    pub(super) fn operator(
        &mut self,
        OperatorCall {
            code,
            outputs,
            inputs,
            origin,
        }: &OperatorCall,
    ) {
        self.kernel.resume(*origin);
        let mut views = Vec::new();
        for (position, (access, (declared, shape))) in
            outputs.iter().chain(inputs).zip(code.tensors()).enumerate()
        {
            let hbm = if position < outputs.len() {
                self.evict(access.buffer)
            } else {
                self.saved(access.buffer)
            };
            let bytes =
                shape.iter().map(|&size| u64::from(size)).product::<u64>() * bytes_of(*declared);
            let elements = (bytes / access.element.bytes() as u64).max(1) as u32;
            views.push(Region::from(
                hbm.typed(dtype(access.element))
                    .run(access.at.offset as u64, elements),
            ));
        }
        let inputs = views.split_off(outputs.len());
        self.kernel.push(Op::Operator {
            code: Box::new(code.clone()),
            outputs: views,
            inputs,
        });
    }
}
