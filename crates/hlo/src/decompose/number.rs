//! Arrays that are real or complex, so that one formula serves for both and costs a real array
//! nothing. Where two operands differ in size, a dimension of size 1 is repeated.

use std::ops::{Add, Div, Mul, Neg, Range, Sub};

use crate::builder::Value;
use crate::*;

#[derive(Clone, Copy)]
pub struct Number<'a> {
    pub re: Value<'a>,
    pub im: Option<Value<'a>>,
}

impl<'a> From<Value<'a>> for Number<'a> {
    fn from(re: Value<'a>) -> Self {
        Self { re, im: None }
    }
}

impl<'a> Value<'a> {
    /// Repeats a scalar, or the dimensions of size 1.
    pub(super) fn over(self, dims: &[usize]) -> Self {
        match self.dims() == dims {
            true => self,
            false => self.broadcast(dims, &Vec::from_iter(0..self.rank())),
        }
    }

    /// Applies `op` at the sizes that both fit.
    fn stretched(self, op: BinaryOp, other: Self) -> Self {
        let sizes = self.dims().iter().zip(other.dims());
        let dims = Vec::from_iter(sizes.map(|(&a, &b)| if a == 1 { b } else { a }));
        self.over(&dims).binary(op, other.over(&dims))
    }

    /// Whether the sign bit is set.
    pub(super) fn is_negative(self) -> Self {
        let op = Op::Compare {
            direction: Direction::Lt,
            total_order: true,
        };
        let shape = self.array_shape().with_element(ElementType::Pred);
        self.graph().emit(op, shape, &[self, self.fill(0)])
    }

    pub(super) fn negated_where(self, condition: Self) -> Self {
        self.replace(condition, -self)
    }
}

impl<'a> Number<'a> {
    pub fn new(re: Value<'a>, im: Value<'a>) -> Self {
        Self { re, im: Some(im) }
    }

    pub fn dims(self) -> &'a [usize] {
        self.re.dims()
    }

    pub fn imag(self) -> Value<'a> {
        self.im.unwrap_or_else(|| self.re.fill(0))
    }

    pub fn parts(self) -> impl Iterator<Item = Value<'a>> {
        std::iter::once(self.re).chain(self.im)
    }

    /// With an imaginary part just if `element` has one.
    pub fn of_kind(self, element: ElementType) -> Self {
        self.complex_if(element.is_complex())
    }

    pub fn complex_if(self, is_complex: bool) -> Self {
        Self {
            re: self.re,
            im: is_complex.then(|| self.imag()),
        }
    }

    /// Applies a linear function to each part.
    pub fn map(self, f: impl Fn(Value<'a>) -> Value<'a>) -> Self {
        Self {
            re: f(self.re),
            im: self.im.map(f),
        }
    }

    /// The product that `times` gives for real operands.
    pub fn bilinear(self, other: Self, times: impl Fn(Value<'a>, Value<'a>) -> Value<'a>) -> Self {
        match (self.im, other.im) {
            (None, _) => other.map(|part| times(self.re, part)),
            (_, None) => self.map(|part| times(part, other.re)),
            (Some(b), Some(d)) => Self::new(
                times(self.re, other.re) - times(b, d),
                times(self.re, d) + times(b, other.re),
            ),
        }
    }

    pub fn conj(self) -> Self {
        Self {
            re: self.re,
            im: self.im.map(Neg::neg),
        }
    }

    pub fn times_i(self) -> Self {
        Self::new(-self.imag(), self.re)
    }

    pub fn over_i(self) -> Self {
        Self::new(self.imag(), -self.re)
    }

    pub fn abs_squared(self) -> Value<'a> {
        let square = self.re * self.re;
        self.im.map_or(square, |im| square + im * im)
    }

    /// The magnitude to within a factor of the root of 2, with no risk of overflow.
    pub fn largest_part(self) -> Value<'a> {
        self.im
            .map_or(self.re.abs(), |im| self.re.abs().max(im.abs()))
    }

    /// `other` where `condition` holds.
    pub fn replace(self, condition: Value<'a>, other: impl Into<Self>) -> Self {
        let other: Self = other.into();
        let dims = self.dims();
        let condition = condition.over(dims);
        let is_complex = self.im.is_some() || other.im.is_some();
        Self {
            re: self.re.replace(condition, other.re.over(dims)),
            im: is_complex.then(|| self.imag().replace(condition, other.imag().over(dims))),
        }
    }

    /// Zero where `condition` does not hold.
    pub fn only(self, condition: Value<'a>) -> Self {
        self.map(|part| part.fill(0).replace(condition.over(part.dims()), part))
    }

    pub fn reshape(self, dims: &[usize]) -> Self {
        self.map(|part| part.reshape(dims))
    }

    pub fn slice(self, dim: usize, range: Range<usize>) -> Self {
        self.map(|part| part.slice(dim, range.clone()))
    }

    pub fn concatenate(pieces: &[Self], dim: usize) -> Self {
        let builder = pieces[0].re.graph();
        let joined = |part: fn(Self) -> Value<'a>| {
            builder.concatenate(&Vec::from_iter(pieces.iter().copied().map(part)), dim)
        };
        let is_complex = pieces.iter().any(|piece| piece.im.is_some());
        Self {
            re: joined(|piece| piece.re),
            im: is_complex.then(|| joined(Self::imag)),
        }
    }

    fn termwise(self, op: BinaryOp, other: Self) -> Self {
        let is_complex = self.im.is_some() || other.im.is_some();
        Self {
            re: self.re.stretched(op, other.re),
            im: is_complex.then(|| self.imag().stretched(op, other.imag())),
        }
    }
}

impl<'a, T: Into<Number<'a>>> Add<T> for Number<'a> {
    type Output = Self;

    fn add(self, other: T) -> Self {
        self.termwise(BinaryOp::Add, other.into())
    }
}

impl<'a, T: Into<Number<'a>>> Sub<T> for Number<'a> {
    type Output = Self;

    fn sub(self, other: T) -> Self {
        self.termwise(BinaryOp::Subtract, other.into())
    }
}

impl<'a, T: Into<Number<'a>>> Mul<T> for Number<'a> {
    type Output = Self;

    fn mul(self, other: T) -> Self {
        self.bilinear(other.into(), |a, b| a.stretched(BinaryOp::Multiply, b))
    }
}

impl<'a, T: Into<Number<'a>>> Div<T> for Number<'a> {
    type Output = Self;

    /// Smith's method, which squares nothing: the divisor's lesser part is taken as a share of
    /// its greater one.
    fn div(self, other: T) -> Self {
        let other: Self = other.into();
        let Some(im) = other.im else {
            return self.map(|part| part.stretched(BinaryOp::Divide, other.re));
        };
        let is_turned = other.re.abs().lt(im.abs());
        let greater = other.re.replace(is_turned, im);
        let lesser = im.replace(is_turned, -other.re);
        let is_plain = lesser.equals(0) | greater.abs().equals(f64::INFINITY);
        let share = (lesser / greater).replace(is_plain, 0);
        let divisor = (greater + lesser * share).replace(is_plain, greater);
        let x = self.replace(is_turned, self.over_i());
        (x + (x.over_i() * share).only(!is_plain)) / divisor
    }
}

impl Neg for Number<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.map(Neg::neg)
    }
}
