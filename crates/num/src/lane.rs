//! The two types in which the engines compute.

use std::fmt::Debug;

use crate::simd::Simd;
use crate::{Element, FloatOp, IntegerOp, Noise, convert, stochastic};

/// `f32` for arithmetic; `i64` for integer work and for moving bits.
pub trait Lane: Copy + Debug + Default + PartialEq + bytemuck::Pod + Send + Sync {
    type Op: Copy + Debug + Send + Sync;

    /// Reads `out.len()` little-endian elements.
    fn widen(simd: Simd, element: Element, bytes: &[u8], out: &mut [Self]);
    /// Writes `values.len()` little-endian elements.
    fn narrow(simd: Simd, element: Element, values: &[Self], bytes: &mut [u8]);
    /// [`Lane::narrow`], which rounds floats stochastically if there is `noise`.
    fn narrow_with(
        simd: Simd,
        element: Element,
        noise: Option<Noise>,
        values: &[Self],
        bytes: &mut [u8],
    );
    /// Mends what `values` were narrowed to, so that a cast to fp8 saturates.
    fn saturate_fp8(element: Element, values: &[Self], bytes: &mut [u8]);
    /// `left = left op right`, element by element.
    fn combine(simd: Simd, op: Self::Op, left: &mut [Self], right: &[Self]);
    /// Folds the nth group of `group` values, in order, into `totals[n]`. Without `seeded` a fold
    /// starts from its group's first value.
    fn fold(op: Self::Op, values: &[Self], group: usize, totals: &mut [Self], seeded: bool);
}

/// Something to do with an operation's scalar function, compiled once for each operation.
pub(crate) trait Visitor<T> {
    fn visit(self, function: impl Fn(T, T) -> T);
}

struct Combine<'a, T>(&'a mut [T], &'a [T]);

impl<T: Copy> Visitor<T> for Combine<'_, T> {
    #[inline(always)]
    fn visit(self, function: impl Fn(T, T) -> T) {
        for (left, &right) in self.0.iter_mut().zip(self.1) {
            *left = function(*left, right);
        }
    }
}

struct Fold<'a, T> {
    values: &'a [T],
    group: usize,
    totals: &'a mut [T],
    seeded: bool,
}

impl<T: Copy> Fold<'_, T> {
    /// Several groups at once, because each fold alone is one chain of dependent operations.
    #[inline(always)]
    fn groups<const N: usize>(&mut self, first: usize, function: &impl Fn(T, T) -> T) {
        let group = self.group;
        let rows: [&[T]; N] = std::array::from_fn(|n| &self.values[(first + n) * group..][..group]);
        let mut totals: [T; N] = std::array::from_fn(|n| {
            if self.seeded {
                self.totals[first + n]
            } else {
                rows[n][0]
            }
        });
        for position in usize::from(!self.seeded)..group {
            for (total, row) in totals.iter_mut().zip(rows) {
                *total = function(*total, row[position]);
            }
        }
        self.totals[first..first + N].copy_from_slice(&totals);
    }
}

impl<T: Copy> Visitor<T> for Fold<'_, T> {
    #[inline(always)]
    fn visit(mut self, function: impl Fn(T, T) -> T) {
        let whole = self.totals.len() / 8 * 8;
        for first in (0..whole).step_by(8) {
            self.groups::<8>(first, &function);
        }
        for first in whole..self.totals.len() {
            self.groups::<1>(first, &function);
        }
    }
}

/// Integer lanes are never rounded.
fn keep_low_bits(simd: Simd, element: Element, _: Noise, values: &[i64], bytes: &mut [u8]) {
    i64::narrow(simd, element, values, bytes);
}

fn saturate_floats(element: Element, values: &[f32], bytes: &mut [u8]) {
    if let Element::Fp8(form) = element {
        form.saturate(values, bytes);
    }
}

macro_rules! lane {
    ($type:ty, $op:ty, $widen:path, $narrow:path, $stochastic:expr, $saturate:expr) => {
        impl Lane for $type {
            type Op = $op;

            fn widen(simd: Simd, element: Element, bytes: &[u8], out: &mut [Self]) {
                let bytes = &bytes[..out.len() * element.bytes()];
                simd.run(
                    #[inline(always)]
                    || $widen(simd, element, bytes, out),
                );
            }

            fn narrow(simd: Simd, element: Element, values: &[Self], bytes: &mut [u8]) {
                let bytes = &mut bytes[..values.len() * element.bytes()];
                simd.run(
                    #[inline(always)]
                    || $narrow(simd, element, values, bytes),
                );
            }

            #[inline]
            fn narrow_with(
                simd: Simd,
                element: Element,
                noise: Option<Noise>,
                values: &[Self],
                bytes: &mut [u8],
            ) {
                match noise {
                    Some(noise) => $stochastic(simd, element, noise, values, bytes),
                    None => Self::narrow(simd, element, values, bytes),
                }
            }

            fn saturate_fp8(element: Element, values: &[Self], bytes: &mut [u8]) {
                $saturate(element, values, bytes);
            }

            fn combine(simd: Simd, op: $op, left: &mut [Self], right: &[Self]) {
                simd.run(
                    #[inline(always)]
                    || op.accept(Combine(left, right)),
                );
            }

            fn fold(op: $op, values: &[Self], group: usize, totals: &mut [Self], seeded: bool) {
                op.accept(Fold {
                    values,
                    group,
                    totals,
                    seeded,
                });
            }
        }
    };
}
lane!(
    f32,
    FloatOp,
    convert::widen_floats,
    convert::narrow_floats,
    stochastic::narrow_floats,
    saturate_floats
);
lane!(
    i64,
    IntegerOp,
    convert::widen_integers,
    convert::narrow_integers,
    keep_low_bits,
    |_, _, _| ()
);
