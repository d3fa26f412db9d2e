//! Views as instruction fields. The verifier has made sure that they fit.

use opentrn_isa::{self as isa, Address, Memory, Pattern, Tile};

use crate::allocate::Layout;
use crate::ir::*;

#[derive(Clone, Copy)]
pub(super) struct Operands<'a> {
    pub kernel: &'a Kernel,
    /// `None` before allocation, when every buffer is taken to lie at 0.
    pub layout: Option<&'a Layout>,
}

/// Loops that are not needed have one round of `unused_step`.
pub(super) fn pattern<const N: usize>(dims: &[Dim], unused_step: i16) -> Pattern<N> {
    let mut pattern = Pattern {
        steps: [unused_step; N],
        counts: [1; N],
    };
    pattern.steps[0] = 1;
    for (n, dim) in dims
        .iter()
        .rev()
        .enumerate()
        .filter(|(_, dim)| dim.count > 1)
    {
        (pattern.counts[n], pattern.steps[n]) = (dim.count as u16, dim.step as i16);
    }
    pattern
}

impl Operands<'_> {
    pub fn base(&self, buffer: BufferId) -> u64 {
        self.layout.map_or(0, |layout| layout.address(buffer))
    }

    pub fn address<D>(&self, view: &View<D>) -> Address {
        let memory = if *self.kernel.space(view) == Space::Psum {
            Memory::Psum
        } else {
            Memory::Sbuf
        };
        Address::new(
            memory,
            view.first_partition.into(),
            (self.base(view.buffer) + view.offset) as u32,
        )
    }

    pub fn tile<const N: usize>(&self, view: &View) -> Tile<N> {
        Tile {
            address: self.address(view),
            pattern: pattern(&view.dims.merged(), 1),
        }
    }

    /// From the last element to the first.
    pub fn backwards<const N: usize>(&self, view: &View) -> Tile<N> {
        let last = view
            .dims
            .iter()
            .map(|dim| i64::from(dim.count - 1) * i64::from(dim.step))
            .sum();
        let Pattern { steps, counts } = pattern(&view.dims.merged(), 0);
        Tile {
            address: self.address(&view.advanced(last)),
            pattern: Pattern {
                steps: steps.map(|step| -step),
                counts,
            },
        }
    }

    pub fn scalar(&self, scalar: &Scalar) -> isa::Scalar {
        match scalar {
            Scalar::Immediate(word) => isa::Scalar::Immediate(*word),
            Scalar::Column(column) => isa::Scalar::Pointer(self.address(column)),
        }
    }
}
