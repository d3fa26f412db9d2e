//! The types in which the engines compute.

use std::fmt::Debug;

use crate::fold::{FREE_LANES, Fold};
use crate::simd::{Grid, Simd, Source, Stored, zip};
use crate::{Element, FloatOp, IntegerOp, Noise, convert, stochastic};

/// `f32` for arithmetic; `i64` for integer work and for moving bits; `i32` for the same where no
/// element and no operation is wider.
pub trait Lane: Copy + Debug + Default + PartialEq + bytemuck::Pod + Send + Sync {
    type Op: Copy + Debug + Send + Sync;
    /// The element that is kept as the lane itself is.
    const ELEMENT: Element;

    /// Reads `out.len()` little-endian elements.
    fn widen(simd: Simd, element: Element, bytes: &[u8], out: &mut [Self]);
    /// Writes `values.len()` little-endian elements.
    fn narrow(simd: Simd, element: Element, values: &[Self], bytes: &mut [u8]);
    /// [`Lane::narrow`], which rounds floats stochastically if there is `noise`.
    #[inline]
    fn narrow_with(
        simd: Simd,
        element: Element,
        _: Option<Noise>,
        values: &[Self],
        bytes: &mut [u8],
    ) {
        Self::narrow(simd, element, values, bytes);
    }
    /// Mends what `values` were narrowed to, so that a cast to fp8 saturates.
    fn saturate_fp8(_element: Element, _values: &[Self], _bytes: &mut [u8]) {}

    /// Whether the kernel of `op`, or that of a copy, reads and writes grids of `element`.
    fn takes(op: Option<Self::Op>, element: Element) -> bool;
    /// `dst = source`, in one pass. [`Lane::takes`] both elements.
    fn copy_rows(simd: Simd, dst: Grid, source: Source<Self>);
    /// `dst = left op right`, in one pass. [`Lane::takes`] all three elements.
    fn combine_rows(simd: Simd, op: Self::Op, dst: Grid, left: Source<Self>, right: Source<Self>);
    /// `left = left op right`, element by element.
    fn combine(simd: Simd, op: Self::Op, left: &mut [Self], right: &[Self]) {
        let width = left.len().min(right.len());
        let left = Grid::of_mut(&mut left[..width], width);
        let right = Source::Grid(Grid::of(right, width));
        Self::combine_rows(simd, op, left, Source::Grid(left), right);
    }

    /// Folds the nth group of `group` values, in order, into `totals[n]`. Without `seeded` a fold
    /// starts from its group's first value.
    fn fold(
        simd: Simd,
        op: Self::Op,
        values: &[Self],
        group: usize,
        totals: &mut [Self],
        seeded: bool,
    );
}

/// Something to do with an operation's scalar function, compiled once for each operation.
pub(crate) trait Visitor<T> {
    fn visit(self, function: impl Fn(T, T) -> T + Copy);
}

struct Combine<'a, L> {
    dst: Grid<'a>,
    left: Source<'a, L>,
    right: Source<'a, L>,
}

/// For operands that are all kept as lanes.
impl<L: Lane + Stored<L>> Visitor<L> for Combine<'_, L> {
    #[inline(always)]
    fn visit(self, function: impl Fn(L, L) -> L + Copy) {
        zip::<L, L, L, L, _>(self.dst, self.left, self.right, |_| function);
    }
}

/// Expands to `$body` with `$type` as the way that an fp32 lane is kept in `$element`.
macro_rules! stored_as {
    ($element:expr, $type:ident => $body:expr) => {
        if $element == $crate::Element::Bf16 {
            type $type = $crate::convert::Bf16;
            $body
        } else {
            type $type = f32;
            $body
        }
    };
}
pub(crate) use stored_as;

impl Combine<'_, f32> {
    #[inline(always)]
    fn in_any_types(self, function: impl Fn(f32, f32) -> f32 + Copy) {
        let Combine { dst, left, right } = self;
        stored_as!(left.element(), Left => stored_as!(right.element(), Right =>
            stored_as!(dst.element(), Dst =>
                zip::<f32, Left, Right, Dst, _>(dst, left, right, |_| function))))
    }
}

impl Lane for f32 {
    type Op = FloatOp;
    const ELEMENT: Element = Element::F32;

    fn widen(simd: Simd, element: Element, bytes: &[u8], out: &mut [f32]) {
        let bytes = &bytes[..out.len() * element.bytes()];
        simd.run(
            #[inline(always)]
            || convert::widen_floats(simd, element, bytes, out),
        );
    }

    fn narrow(simd: Simd, element: Element, values: &[f32], bytes: &mut [u8]) {
        let bytes = &mut bytes[..values.len() * element.bytes()];
        simd.run(
            #[inline(always)]
            || convert::narrow_floats(simd, element, values, bytes),
        );
    }

    #[inline]
    fn narrow_with(
        simd: Simd,
        element: Element,
        noise: Option<Noise>,
        values: &[f32],
        bytes: &mut [u8],
    ) {
        match noise {
            Some(noise) => stochastic::narrow_floats(simd, element, noise, values, bytes),
            None => f32::narrow(simd, element, values, bytes),
        }
    }

    fn saturate_fp8(element: Element, values: &[f32], bytes: &mut [u8]) {
        if let Element::Fp8(form) = element {
            form.saturate(values, bytes);
        }
    }

    /// Each pair of an operation and its operands' types is a loop of its own, so only the
    /// operations that bf16 models are made of take bf16.
    #[inline]
    fn takes(op: Option<FloatOp>, element: Element) -> bool {
        use FloatOp::*;
        element == Element::F32
            || element == Element::Bf16 && matches!(op, None | Some(Add | Subtract | Multiply))
    }

    fn copy_rows(simd: Simd, dst: Grid, source: Source<f32>) {
        let unused = Source::Constant(0.0);
        simd.run(
            #[inline(always)]
            || {
                stored_as!(source.element(), Src => stored_as!(dst.element(), Dst =>
                    zip::<f32, Src, f32, Dst, _>(dst, source, unused, |_| |value, _| value)))
            },
        );
    }

    fn combine_rows(simd: Simd, op: FloatOp, dst: Grid, left: Source<f32>, right: Source<f32>) {
        let work = Combine { dst, left, right };
        let has_bf16 = [dst.element(), left.element(), right.element()].contains(&Element::Bf16);
        simd.run(
            #[inline(always)]
            || match op {
                FloatOp::Add if has_bf16 => work.in_any_types(|a, b| a + b),
                FloatOp::Subtract if has_bf16 => work.in_any_types(|a, b| a - b),
                FloatOp::Multiply if has_bf16 => work.in_any_types(|a, b| a * b),
                _ => op.accept(work),
            },
        );
    }

    fn fold(
        simd: Simd,
        op: FloatOp,
        values: &[f32],
        group: usize,
        totals: &mut [f32],
        seeded: bool,
    ) {
        let fold = Fold {
            values,
            group,
            totals,
            seeded,
        };
        match op {
            FloatOp::Max | FloatOp::Min if group >= FREE_LANES => simd.run(
                #[inline(always)]
                || fold.extreme(op),
            ),
            _ => op.accept(fold),
        }
    }
}

macro_rules! integer_lane {
    ($type:ty, $element:expr, $accept:ident) => {
        impl Stored<$type> for $type {
            #[inline(always)]
            fn to_lane(self) -> $type {
                self
            }

            #[inline(always)]
            fn from_lane(lane: $type) -> $type {
                lane
            }
        }

        impl Lane for $type {
            type Op = IntegerOp;
            const ELEMENT: Element = $element;

            fn widen(simd: Simd, element: Element, bytes: &[u8], out: &mut [Self]) {
                let bytes = &bytes[..out.len() * element.bytes()];
                simd.run(
                    #[inline(always)]
                    || convert::widen_integers(element, bytes, out, |wide| wide as $type),
                );
            }

            fn narrow(simd: Simd, element: Element, values: &[Self], bytes: &mut [u8]) {
                let bytes = &mut bytes[..values.len() * element.bytes()];
                simd.run(
                    #[inline(always)]
                    || convert::narrow_integers(element, values, bytes),
                );
            }

            #[inline]
            fn takes(_: Option<IntegerOp>, element: Element) -> bool {
                element.bytes() == size_of::<Self>()
            }

            fn copy_rows(simd: Simd, dst: Grid, left: Source<Self>) {
                let right = Source::Constant(0);
                simd.run(
                    #[inline(always)]
                    || Combine { dst, left, right }.visit(|value, _| value),
                );
            }

            fn combine_rows(
                simd: Simd,
                op: IntegerOp,
                dst: Grid,
                left: Source<Self>,
                right: Source<Self>,
            ) {
                simd.run(
                    #[inline(always)]
                    || op.$accept(Combine { dst, left, right }),
                );
            }

            fn fold(
                _: Simd,
                op: IntegerOp,
                values: &[Self],
                group: usize,
                totals: &mut [Self],
                seeded: bool,
            ) {
                op.$accept(Fold {
                    values,
                    group,
                    totals,
                    seeded,
                });
            }
        }
    };
}
integer_lane!(i32, Element::I32, accept_32);
integer_lane!(i64, Element::I64, accept_64);
