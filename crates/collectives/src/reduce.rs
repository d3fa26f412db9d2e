//! The arithmetic of a reduction.

use opentrn_num::simd::Simd;
use opentrn_num::{Element, FloatOp, IntegerKind, IntegerOp, Lane};

use crate::compose::{Buffer, Slice, Sum};
use crate::execute::Buffers;

/// Elements at a time, so that the partial sums stay in the first cache. The number is a guess.
const BLOCK: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reduction {
    Add,
    Max,
    Min,
}

impl Reduction {
    pub fn name(self) -> &'static str {
        match self {
            Reduction::Add => "add",
            Reduction::Max => "max",
            Reduction::Min => "min",
        }
    }

    /// `left = left op right`, element by element.
    pub fn apply(self, simd: Simd, element: Element, left: &mut [u8], right: &[u8]) {
        let [dst, other] = [Buffer::Output, Buffer::Input].map(|buffer| Slice {
            buffer,
            start: 0,
            len: left.len(),
        });
        let mut buffers = Buffers {
            input: right,
            output: left,
            scratch: &mut [],
        };
        self.sum(
            simd,
            element,
            &Sum {
                dst,
                terms: vec![dst, other],
            },
            &mut buffers,
        );
    }

    /// Floats are summed from the left in fp32 and rounded once. Integers are exact, and wrap.
    pub(crate) fn sum(self, simd: Simd, element: Element, sum: &Sum, buffers: &mut Buffers) {
        let (float, kind) = match self {
            Reduction::Add => (FloatOp::Add, IntegerKind::Add),
            Reduction::Max => (FloatOp::Max, IntegerKind::Max),
            Reduction::Min => (FloatOp::Min, IntegerKind::Min),
        };
        if element.is_float() {
            fold::<f32>(simd, element, float, sum, buffers);
        } else {
            let op = IntegerOp {
                kind,
                signed: element.is_signed_integer(),
                bits: 8 * element.bytes() as u8,
            };
            fold::<i64>(simd, element, op, sum, buffers);
        }
    }
}

fn fold<L: Lane>(
    simd: Simd,
    element: Element,
    op: L::Op,
    Sum { dst, terms }: &Sum,
    buffers: &mut Buffers,
) {
    let mut total = [L::default(); BLOCK];
    let mut term = [L::default(); BLOCK];
    let size = element.bytes();
    for at in (0..dst.len).step_by(BLOCK * size) {
        let count = BLOCK.min((dst.len - at) / size);
        let total = &mut total[..count];
        let term = &mut term[..count];
        L::widen(simd, element, &buffers.get(terms[0])[at..], total);
        for &next in &terms[1..] {
            L::widen(simd, element, &buffers.get(next)[at..], term);
            L::combine(simd, op, total, term);
        }
        L::narrow(simd, element, total, &mut buffers.get_mut(*dst)[at..]);
    }
}
