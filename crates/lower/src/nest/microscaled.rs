//! Matmuls in the OCP microscaling (MX) formats, which trn3 has an instruction for.

use std::fmt::{self, Display, Formatter};

use opentrn_backend::ir::OriginId;
use opentrn_hlo::ElementType;

use super::{Access, PerAxis};

/// The values along the depth that one partition holds.
pub const QUAD: usize = 4;
/// The values along the depth that share a scale.
pub const SCALED_BLOCK: usize = 32;

/// Every access has strides for `[batch, rows, columns]`, and then those that its field names.
#[derive(Clone, Debug, PartialEq)]
pub struct Microscaled {
    /// `[batch, rows, columns]`. The rows are even.
    pub sizes: [usize; 3],
    /// It fills whole quadrants of partitions.
    pub depth: usize,
    /// That of the rows, then that of the columns.
    pub operands: [ScaledOperand; 2],
    pub result: Access,
    pub origin: OriginId,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ScaledOperand {
    /// Of its values: `f8e4m3fn`, `f8e5m2`, or `f4e2m1fn` with two in a byte.
    pub format: ElementType,
    /// Bytes, also over `[quads, the bytes of one]`.
    pub values: Access,
    /// The bytes of `f8e8m0fnu`, also over the blocks. They are neighbours along its own axis.
    pub scales: Access,
}

impl ScaledOperand {
    pub fn quad_bytes(&self) -> usize {
        QUAD * self.format.bits() as usize / 8
    }
}

impl Microscaled {
    /// Each access with the sizes of its axes. The result is the last.
    pub fn boxes(&self) -> impl Iterator<Item = (&Access, PerAxis<usize>)> {
        let with = |more: &[usize]| self.sizes.iter().chain(more).copied().collect();
        let operands = self.operands.iter().flat_map(move |operand| {
            let values = with(&[self.depth / QUAD, operand.quad_bytes()]);
            [
                (&operand.values, values),
                (&operand.scales, with(&[self.depth / SCALED_BLOCK])),
            ]
        });
        operands.chain([(&self.result, with(&[]))])
    }

    pub(super) fn for_each_access(&self, mut visit: impl FnMut(&Access, bool)) {
        for ScaledOperand { values, scales, .. } in &self.operands {
            visit(values, false);
            visit(scales, false);
        }
        visit(&self.result, true);
    }

    pub fn accesses_mut(&mut self) -> impl Iterator<Item = &mut Access> {
        let operands = self.operands.iter_mut();
        (operands.flat_map(|it| [&mut it.values, &mut it.scales])).chain([&mut self.result])
    }
}

impl Display for Microscaled {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "microscaled {:?} {}", self.sizes, self.depth)?;
        for ScaledOperand {
            format,
            values,
            scales,
        } in &self.operands
        {
            write!(f, " {format} {values} {scales}")?;
        }
        write!(f, " to {}", self.result)
    }
}
