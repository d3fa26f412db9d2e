//! A handle on an array in a graph, with which expansions are written as formulas.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Not, Range, Rem, Shl, Shr, Sub};

use opentrn_hlo::*;

use super::graph::{Graph, Node};

#[derive(Clone, Copy)]
pub struct V<'a> {
    pub graph: &'a Graph<'a>,
    pub node: &'a Node,
}

/// An array, or a number that stands for an array of it.
pub trait Operand<'a>: Copy {
    fn like(self, other: V<'a>) -> V<'a>;
}

impl<'a> Operand<'a> for V<'a> {
    fn like(self, _: V<'a>) -> V<'a> {
        self
    }
}

impl<'a> Operand<'a> for f64 {
    fn like(self, other: V<'a>) -> V<'a> {
        other
            .graph
            .splat(other.shape(), other.element().encode(self))
    }
}

macro_rules! integer_operands {
    ($($type:ty),*) => {$(
        /// Wraps into an integer type.
        impl<'a> Operand<'a> for $type {
            fn like(self, other: V<'a>) -> V<'a> {
                if other.element().is_float() { (self as f64).like(other) } else { other.graph.splat(other.shape(), self as u64) }
            }
        }
    )*};
}
integer_operands!(i32, u32, u64, usize, i128);

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident),*) => {$(
        impl<'a, T: Operand<'a>> $trait<T> for V<'a> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(BinaryOp::$op, other)
            }
        }
    )*};
}
operators!(Add add Add, Sub sub Subtract, Mul mul Multiply, Div div Divide, Rem rem Remainder);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl ShiftLeft, Shr shr ShiftRightLogical);

impl Neg for V<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(UnaryOp::Negate)
    }
}

impl Not for V<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(UnaryOp::Not)
    }
}

impl PartialEq for V<'_> {
    /// Whether both are the same node.
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

macro_rules! methods {
    ($general:ident(self) $type:ident: $($name:ident $op:ident),*) => {$(
        pub fn $name(self) -> Self {
            self.$general($type::$op)
        }
    )*};
    ($general:ident(self, other) $type:ident: $($name:ident $op:ident),*) => {$(
        pub fn $name(self, other: impl Operand<'a>) -> Self {
            self.$general($type::$op, other)
        }
    )*};
}

impl<'a> V<'a> {
    pub fn id(self) -> InstructionId {
        self.node.id
    }

    pub fn op(self) -> &'a Op {
        &self.node.instruction.op
    }

    pub fn operand(self, position: usize) -> Self {
        self.graph.value(self.node.instruction.operands[position])
    }

    pub fn operands(self) -> Vec<Self> {
        self.node
            .instruction
            .operands
            .iter()
            .map(|&id| self.graph.value(id))
            .collect()
    }

    /// The core arrays that hold this one.
    pub fn parts(self) -> Vec<Self> {
        if *self.op() == Op::Tuple {
            self.operands()
        } else {
            vec![self]
        }
    }

    pub fn shape(self) -> &'a ArrayShape {
        self.node.instruction.array()
    }

    pub fn element(self) -> ElementType {
        self.shape().element
    }

    pub fn dims(self) -> &'a [usize] {
        &self.shape().dims
    }

    pub fn rank(self) -> usize {
        self.dims().len()
    }

    pub fn count(self) -> usize {
        self.shape().count()
    }

    /// The bits of every element, if this is a constant of one value.
    pub fn splat(self) -> Option<u64> {
        match self.op() {
            Op::Constant(literal) if self.rank() == 0 => Some(literal.bits_at(0)),
            Op::Broadcast { dimensions } if dimensions.is_empty() => self.operand(0).splat(),
            Op::Tuple => self
                .operands()
                .iter()
                .try_rfold(0, |bits, part| Some(bits << 32 | part.splat()?)),
            _ => None,
        }
    }

    pub fn integer(self) -> Option<i128> {
        self.splat().map(|bits| self.element().integer(bits))
    }

    pub fn float(self) -> Option<f64> {
        self.splat().map(|bits| self.element().decode(bits))
    }

    /// `value` with this array's shape.
    pub fn fill(self, value: impl Operand<'a>) -> Self {
        value.like(self)
    }

    pub fn unary(self, op: UnaryOp) -> Self {
        self.graph
            .emit(Op::Unary(op), self.shape().clone(), &[self])
    }

    pub fn binary(self, op: BinaryOp, other: impl Operand<'a>) -> Self {
        self.graph.emit(
            Op::Binary(op),
            self.shape().clone(),
            &[self, other.like(self)],
        )
    }

    pub fn compare(self, direction: Direction, other: impl Operand<'a>) -> Self {
        let shape = self.shape().with_element(ElementType::Pred);
        self.graph.emit(
            Op::Compare {
                direction,
                total_order: false,
            },
            shape,
            &[self, other.like(self)],
        )
    }

    methods!(unary(self) UnaryOp: abs Abs, exp Exp, ln Log, ln_1p Log1p, exp_m1 Expm1, sqrt Sqrt, rsqrt Rsqrt);
    methods!(binary(self, other) BinaryOp: max Maximum, min Minimum, atan2 Atan2, shr_signed ShiftRightArithmetic);
    methods!(compare(self, other) Direction: equals Eq, differs Ne, lt Lt, le Le, gt Gt, ge Ge);

    /// `other` where `condition` holds, and this array elsewhere.
    pub fn replace(self, condition: Self, other: impl Operand<'a>) -> Self {
        self.graph.emit(
            Op::Select,
            self.shape().clone(),
            &[condition, other.like(self), self],
        )
    }

    pub fn convert(self, to: ElementType) -> Self {
        if to == self.element() {
            self
        } else {
            self.graph
                .emit(Op::Convert, self.shape().with_element(to), &[self])
        }
    }

    pub fn f32(self) -> Self {
        self.convert(ElementType::F32)
    }

    pub fn bitcast(self, to: ElementType) -> Self {
        let mut shape = self.shape().with_element(to);
        let from = self.element();
        if from.bytes() > to.bytes() {
            shape.dims.push(from.bytes() / to.bytes());
        } else if from.bytes() < to.bytes() {
            shape.dims.pop();
        }
        if to == from {
            self
        } else {
            self.graph.emit(Op::BitcastConvert, shape, &[self])
        }
    }

    fn moved(self, op: Op, dims: impl Into<Vec<usize>>) -> Self {
        self.graph
            .emit(op, ArrayShape::new(self.element(), dims), &[self])
    }

    pub fn reshape(self, dims: &[usize]) -> Self {
        if dims == self.dims() {
            self
        } else {
            self.moved(Op::Reshape, dims)
        }
    }

    pub fn broadcast(self, dims: &[usize], dimensions: &[usize]) -> Self {
        if dims.is_empty() {
            self
        } else {
            self.moved(
                Op::Broadcast {
                    dimensions: dimensions.to_vec(),
                },
                dims,
            )
        }
    }

    /// Undoes a reduction over `reduced`, by repeating elements.
    pub fn spread(self, dims: &[usize], reduced: &[usize]) -> Self {
        self.broadcast(dims, &other_dims(dims.len(), &[reduced]))
    }

    pub fn transpose(self, permutation: &[usize]) -> Self {
        self.moved(
            Op::Transpose {
                permutation: permutation.to_vec(),
            },
            pick(self.dims(), permutation),
        )
    }

    pub fn reverse(self, dimensions: &[usize]) -> Self {
        self.moved(
            Op::Reverse {
                dimensions: dimensions.to_vec(),
            },
            self.dims(),
        )
    }

    pub fn slices(self, slices: Vec<SliceDim>) -> Self {
        let dims: Vec<_> = slices
            .iter()
            .map(|slice| (slice.limit - slice.start).div_ceil(slice.stride))
            .collect();
        self.moved(Op::Slice(slices), dims)
    }

    /// `count` elements of one dimension, `stride` apart.
    pub fn every(self, dim: usize, start: usize, stride: usize, count: usize) -> Self {
        let mut slices: Vec<_> = self
            .dims()
            .iter()
            .map(|&limit| SliceDim {
                start: 0,
                limit,
                stride: 1,
            })
            .collect();
        slices[dim] = SliceDim {
            start,
            limit: start + (count * stride).saturating_sub(stride - 1),
            stride,
        };
        self.slices(slices)
    }

    pub fn slice(self, dim: usize, range: Range<usize>) -> Self {
        self.every(dim, range.start, 1, range.len())
    }

    /// One index of a dimension, which goes away.
    pub fn index(self, dim: usize, index: usize) -> Self {
        self.slice(dim, index..index + 1)
            .reshape(&pick(self.dims(), &other_dims(self.rank(), &[&[dim]])))
    }

    pub fn scalar(self, value: impl Operand<'a>) -> Self {
        value.like(self.graph.splat(&ArrayShape::scalar(self.element()), 0))
    }

    pub fn pad(self, padding: Vec<PadDim>, value: impl Operand<'a>) -> Self {
        let dims: Vec<_> = padding
            .iter()
            .zip(self.dims())
            .map(|(pad, &size)| pad.size(size))
            .collect();
        self.graph.emit(
            Op::Pad(padding),
            ArrayShape::new(self.element(), dims),
            &[self, self.scalar(value)],
        )
    }

    pub fn pad_dim(self, dim: usize, low: i64, high: i64, value: impl Operand<'a>) -> Self {
        let mut padding = vec![PadDim::default(); self.rank()];
        padding[dim] = PadDim {
            low,
            high,
            interior: 0,
        };
        self.pad(padding, value)
    }
}
