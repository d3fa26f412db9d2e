//! Element-wise operations on whole arrays. The commonest ones have loops of their own, for speed
//! alone.

use bytemuck::Pod;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use super::scalar;
use crate::{ArrayShape, BinaryOp, ElementType, Literal, Op, UnaryOp};

pub(super) fn apply(op: &Op, mut x: Vec<Literal>, shape: &ArrayShape) -> Literal {
    match (op, shape.element) {
        (Op::Convert, to) => convert(&x[0], to),
        (Op::Binary(BinaryOp::Add), ElementType::F32) => zip_f32(x, |a, b| a + b),
        (Op::Binary(BinaryOp::Subtract), ElementType::F32) => zip_f32(x, |a, b| a - b),
        (Op::Binary(BinaryOp::Multiply), ElementType::F32) => zip_f32(x, |a, b| a * b),
        (Op::Binary(BinaryOp::Divide), ElementType::F32) => zip_f32(x, |a, b| a / b),
        (Op::Unary(UnaryOp::Logistic), ElementType::F32) => {
            x[0].as_mut_slice::<f32>()
                .iter_mut()
                .for_each(|a| *a = scalar::logistic((*a).into()) as f32);
            x.remove(0)
        }
        (Op::Select, _) if x[0].shape().dims == shape.dims => match shape.element.bytes() {
            1 => select::<u8>(x),
            2 => select::<u16>(x),
            4 => select::<u32>(x),
            _ => select::<u64>(x),
        },
        (Op::Unary(UnaryOp::Exp), ElementType::F32) => {
            x[0].as_mut_slice::<f32>()
                .iter_mut()
                .for_each(|a| *a = f64::from(*a).exp() as f32);
            x.remove(0)
        }
        _ => {
            let from = x[x.len() - 1].shape().element;
            // Scalars stand for whole arrays, and missing operands are never looked at.
            let operands = [0, 1, 2].map(|n| {
                x.get(n)
                    .map_or((&x[0], 0), |x| (x, x.shape().rank().min(1)))
            });
            let element = |index: usize| {
                scalar::apply(
                    op,
                    from,
                    shape.element,
                    operands.map(|(x, step)| x.bits_at(index * step)),
                )
            };
            Literal::from_bits(shape.clone(), (0..shape.count()).map(element))
        }
    }
}

fn select<T: Pod>(mut x: Vec<Literal>) -> Literal {
    let mut y = x.remove(2);
    let choices = x[0].bytes().iter().zip(x[1].as_slice::<T>());
    y.as_mut_slice()
        .iter_mut()
        .zip(choices)
        .for_each(|(y, (&chosen, &x))| *y = if chosen != 0 { x } else { *y });
    y
}

fn zip_f32(mut x: Vec<Literal>, combine: impl Fn(f32, f32) -> f32) -> Literal {
    let b = x.remove(1);
    let mut a = x.remove(0);
    if a.is_shared() && !b.is_shared() {
        let mut b = b;
        b.as_mut_slice::<f32>()
            .iter_mut()
            .zip(a.as_slice())
            .for_each(|(b, a)| *b = combine(*a, *b));
        return b;
    }
    a.as_mut_slice::<f32>()
        .iter_mut()
        .zip(b.as_slice())
        .for_each(|(a, b)| *a = combine(*a, *b));
    a
}

/// HLO's `bitcast-convert`. Two 4-bit elements share a byte, the first in its low half.
pub(super) fn bitcast(x: &Literal, shape: &ArrayShape) -> Literal {
    match [x.shape().element.bits(), shape.element.bits()] {
        [4, (8..)] => {
            let bytes = (0..shape.bytes()).map(|at| x.bits_at(2 * at) | x.bits_at(2 * at + 1) << 4);
            Literal::from_iter(shape.clone(), bytes.map(|byte| byte as u8))
        }
        [(8..), 4] => {
            let halves = x.bytes().iter().flat_map(|&byte| [byte & 0xf, byte >> 4]);
            Literal::from_iter(shape.clone(), halves)
        }
        _ => x.reinterpreted(shape.clone()),
    }
}

/// HLO's `convert`.
pub fn convert(x: &Literal, to: ElementType) -> Literal {
    let from = x.shape().element;
    let shape = x.shape().with_element(to);
    match (from, to) {
        _ if from == to => x.clone(),
        (ElementType::F32, ElementType::F64) => {
            Literal::from_iter(shape, x.as_slice::<f32>().iter().map(|&a| f64::from(a)))
        }
        (ElementType::F64, ElementType::F32) => {
            Literal::from_iter(shape, x.as_slice::<f64>().iter().map(|&a| a as f32))
        }
        (ElementType::F32, ElementType::Bf16) => Literal::from_iter(
            shape,
            x.as_slice().iter().map(|&a| bf16::from_f32(a).to_bits()),
        ),
        (ElementType::Bf16, ElementType::F32) => Literal::from_iter(
            shape,
            x.as_slice::<u16>().iter().map(|&a| u32::from(a) << 16),
        ),
        (ElementType::F16, ElementType::F32) => {
            let mut y = Literal::zeros(shape);
            x.as_slice::<u16>()
                .reinterpret_cast::<f16>()
                .convert_to_f32_slice(y.as_mut_slice());
            y
        }
        _ => Literal::from_bits(
            shape,
            (0..x.shape().count()).map(|index| scalar::convert(from, to, x.bits_at(index))),
        ),
    }
}
