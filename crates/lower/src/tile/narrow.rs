//! Widens tiles of narrow types, fp8 among them.
//!
//! A tile of fp8 is bytes wherever it only moves. The engines read e5m2, e3m4 and one of the two
//! e4m3 types. The other e4m3 is put together bit by bit.

use opentrn_backend::ir::{AluOp, Chip, Dtype, Function, Op, Scalar};
use opentrn_hlo::ElementType;

use super::Tiler;
use super::patch::dtype;
use super::pattern::{Tile, in_patterns};
use super::value::{Link, Links, Value};

/// What the engines call an fp8 type, if they have it.
pub fn engine_fp8(element: ElementType, chip: &Chip) -> Option<Dtype> {
    match element {
        ElementType::F8E5M2 => Some(Dtype::Fp8E5),
        ElementType::F8E3M4 => Some(Dtype::Fp8E3),
        _ => (element.fp8() == Some(chip.e4m3)).then_some(Dtype::Fp8E4),
    }
}

/// The type in which the Tensor Engine takes an operand of a product in `wide`.
pub fn multiplied_as(element: ElementType, wide: ElementType, chip: &Chip) -> Dtype {
    let own = engine_fp8(element, chip).filter(|_| wide.bytes() == 2);
    own.unwrap_or(dtype(wide))
}

impl Tiler<'_> {
    /// The numbers that a tile of `element` holds.
    pub(super) fn numbers(&mut self, tile: Tile, element: ElementType) -> Value {
        match engine_fp8(element, self.kernel.chip()) {
            Some(fp8) => Value::Chain(tile.typed(fp8), Links::new()),
            None if element.fp8().is_some() => self.other_e4m3(&tile, element),
            None => Value::Chain(tile, Links::new()),
        }
    }

    /// In the low bits of an f16's exponent and the high bits of its mantissa, the seven bits are
    /// the number over 256, subnormals too. The exponent's top bit then makes an infinity or a NaN
    /// of those that are, which are the ones that carry into it when a little is added.
    fn other_e4m3(&mut self, bytes: &Tile, element: ElementType) -> Value {
        let finite_codes = if element == ElementType::F8E4M3Fn {
            0x7f
        } else {
            0x78
        };
        let shifted = self.tile(Dtype::I16, bytes.partitions.into(), &bytes.dims);
        in_patterns(
            [&shifted, &bytes.clone().typed(Dtype::I8)],
            3,
            |[dst, src]| {
                self.kernel.push(Op::Activate {
                    function: Function::Copy,
                    dst,
                    src,
                    scale: 128.0.into(),
                    bias: 0.0.into(),
                })
            },
        );
        let elements = (self.kernel.kernel().buffer(shifted.buffer).bytes / 2) as u32;
        let bits = shifted.run(0, elements).typed(Dtype::U16);
        let top = (self.kernel).sbuf(Dtype::U16, bytes.partitions.into(), elements);
        let kernel = &mut self.kernel;
        kernel.tensor_scalar(AluOp::And, bits, bits, Scalar::bits(0xbf80));
        kernel.tensor_scalar(AluOp::Add, top, bits, ((0x80 - finite_codes) << 7) as f32);
        kernel.tensor_scalar(AluOp::And, top, top, Scalar::bits(0x4000));
        kernel.tensor_tensor(AluOp::Or, bits, bits, top);
        let scale = Link {
            op: AluOp::Multiply,
            scalar: 256.0.into(),
            reversed: false,
        };
        Value::Chain(shifted.typed(Dtype::F16), Links::from_slice(&[scale]))
    }

    /// A tile of `element` as the Tensor Engine takes it in a product in `wide`. A copy has its
    /// loops in the same order in memory.
    pub(super) fn widened(&mut self, tile: &Tile, element: ElementType, wide: ElementType) -> Tile {
        let wanted = multiplied_as(element, wide, self.kernel.chip());
        if element == wide || wanted != dtype(wide) {
            return tile.clone().typed(wanted);
        }
        let mut order: Vec<usize> = (0..tile.dims.len()).collect();
        order.sort_by_key(|&place| std::cmp::Reverse(tile.dims[place].step.abs()));
        let ordered = tile.with_dims(
            order
                .iter()
                .map(|&place| tile.dims[place])
                .collect::<Vec<_>>(),
        );
        let copy = self.tile(wanted, tile.partitions.into(), &ordered.dims);
        let numbers = self.numbers(ordered, element);
        self.compute(&copy, &numbers);
        let mut dims = tile.dims.clone();
        for (place, one) in order.into_iter().zip(&copy.dims) {
            dims[place] = *one;
        }
        copy.with_dims(dims)
    }
}
