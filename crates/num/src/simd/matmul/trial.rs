//! The check by which a processor earns its faster kernels.
//!
//! It runs them beside kernels that are trusted, on products whose sizes leave every kind of tile
//! and edge, and whose values round differently under any other order or rounding.

use super::bf16_dot::LEAST_EXPONENT_SUM;
use super::{Kernels, Matrix, Product, Stretch, Workspace};
use crate::simd::{Grid, Simd};
use crate::{Element, split_mix};

/// What the operands hold.
#[derive(Clone, Copy, PartialEq)]
enum Values {
    Ordinary,
    /// The least that the bf16 dot product takes.
    Tiny,
    /// Some too small for it.
    Underflowing,
    /// Products near fp32's largest value, and so a few that pass it, an infinity and a NaN.
    Huge,
}

/// Element, values, depth, rows and columns.
const PRODUCTS: [(Element, Values, usize, usize, usize); 7] = [
    (Element::Bf16, Values::Ordinary, 101, 19, 75),
    (Element::Bf16, Values::Tiny, 34, 8, 48),
    (Element::Bf16, Values::Underflowing, 6, 8, 17),
    (Element::Bf16, Values::Huge, 4, 8, 17),
    (Element::Bf16, Values::Ordinary, 37, 1, 21),
    (Element::F16, Values::Ordinary, 35, 21, 7),
    (Element::F32, Values::Ordinary, 9, 9, 49),
];

/// Whether both give the same bits.
///
/// # Safety
/// The processor has the instructions of both.
pub(super) unsafe fn agree(simd: Simd, kernels: [&Kernels; 2]) -> bool {
    let workspace = &mut Workspace::default();
    let seed = &mut 0;
    PRODUCTS.iter().all(|&(element, values, depth, rows, len)| {
        let operands = [rows, len].map(|width| operand(element, values, depth * width, seed));
        let term = operands.each_ref().map(|bytes| {
            let pitch = bytes.len() / depth;
            Matrix::new(Grid::over(
                bytes,
                pitch,
                [depth, pitch / element.bytes()],
                element,
            ))
        });

        let [first, second] = kernels.map(|kernels| {
            let mut sums = vec![0; rows * len];
            let product = Product {
                terms: &[term; 2],
                out: Grid::of_mut::<f32>(bytemuck::cast_slice_mut::<u32, _>(&mut sums), len),
                stretches: &[Stretch::whole(len)],
                accumulate: false,
            };
            // SAFETY: the caller's promise.
            unsafe { kernels.multiply(simd, product, workspace) };
            sums
        });
        first == second
    })
}

fn operand(element: Element, values: Values, count: usize, seed: &mut u64) -> Vec<u8> {
    let least = match values {
        Values::Ordinary => 120,
        Values::Tiny => LEAST_EXPONENT_SUM / 2,
        Values::Underflowing => 56,
        Values::Huge => 184,
    };
    let size = element.bytes();
    let mut bytes = Vec::with_capacity(count * size);
    for n in 0..count {
        let random = split_mix(seed) as u32;
        // Read as fp16, the upper half of an ordinary value is an ordinary value too.
        let bits = match (values, n) {
            (Values::Huge, 3) => f32::INFINITY.to_bits(),
            (Values::Huge, 14) => u32::MAX,
            _ => random & 0x807f_ffff | (least + (random >> 23 & 7)) << 23,
        };
        bytes.extend_from_slice(&bits.to_le_bytes()[size_of::<u32>() - size..]);
    }
    bytes
}
