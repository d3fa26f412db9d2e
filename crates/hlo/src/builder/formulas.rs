//! Operations on arrays, written as formulas. Each takes its shape from [`crate::infer`] and goes
//! to [`Emit::emit`], where a [`super::Builder`] checks and appends it, and the compiler folds or
//! expands it.

use std::ops::Range;

use crate::*;

/// A handle on a computation that is being built.
pub trait Emit: Copy {
    type Value: ArrayValue<Graph = Self>;

    fn emit(self, op: Op, shape: ArrayShape, operands: &[Self::Value]) -> Self::Value;

    fn constant(self, literal: Literal) -> Self::Value {
        let shape = literal.shape().clone();
        self.emit(Op::Constant(literal), shape, &[])
    }

    /// An array whose elements all have these bits.
    fn splat(self, shape: &ArrayShape, bits: u64) -> Self::Value {
        let scalar = Literal::from_bits(ArrayShape::scalar(shape.element), [bits]);
        self.constant(scalar).broadcast(&shape.dims, &[])
    }

    fn iota(self, element: ElementType, dims: &[usize], dimension: usize) -> Self::Value {
        self.emit(Op::Iota { dimension }, ArrayShape::new(element, dims), &[])
    }

    /// Panics if there are no parts.
    fn concatenate(self, parts: &[Self::Value], dimension: usize) -> Self::Value {
        let others = parts[1..].iter().map(ArrayValue::array_shape);
        let shape = infer::concatenated(parts[0].array_shape(), others, dimension);
        self.emit(Op::Concatenate { dimension }, shape, parts)
    }

    /// Joins arrays along a new last dimension.
    fn stack(self, parts: &[Self::Value]) -> Self::Value {
        let dims = [&parts[0].array_shape().dims[..], &[1]].concat();
        let columns: Vec<_> = parts.iter().map(|part| part.reshape(&dims)).collect();
        self.concatenate(&columns, dims.len() - 1)
    }
}

/// An array, or a number that stands for an array of it.
pub trait Operand<A>: Copy {
    fn like(self, other: A) -> A;
}

impl<A: ArrayValue> Operand<A> for A {
    fn like(self, _: A) -> A {
        self
    }
}

impl<A: ArrayValue> Operand<A> for f64 {
    fn like(self, other: A) -> A {
        let scalar = other
            .graph()
            .constant(Literal::scalar(other.element(), self));
        scalar.broadcast(&other.array_shape().dims, &[])
    }
}

macro_rules! integer_operands {
    ($($type:ty),*) => {$(
        /// Wraps into an integer type.
        impl<A: ArrayValue> Operand<A> for $type {
            fn like(self, other: A) -> A {
                match other.element().part().is_float() {
                    true => other.fill(self as f64),
                    false => other.graph().splat(other.array_shape(), self as u64),
                }
            }
        }
    )*};
}
integer_operands!(i32, u32, u64, usize, i128);

/// Gives Rust's operators to an [`ArrayValue`] that has one lifetime.
#[macro_export]
macro_rules! array_operators {
    ($type:ident) => {
        $crate::array_operators!($type: Add add Add, Sub sub Subtract, Mul mul Multiply);
        $crate::array_operators!($type: Div div Divide, Rem rem Remainder);
        $crate::array_operators!($type: BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);
        $crate::array_operators!($type: Shl shl ShiftLeft, Shr shr ShiftRightLogical);
        $crate::array_operators!($type unary: Neg neg Negate, Not not Not);
    };
    ($type:ident: $($trait:ident $method:ident $op:ident),*) => {$(
        impl<'a, T: $crate::Operand<$type<'a>>> std::ops::$trait<T> for $type<'a> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                $crate::ArrayValue::binary(self, $crate::BinaryOp::$op, other)
            }
        }
    )*};
    ($type:ident unary: $($trait:ident $method:ident $op:ident),*) => {$(
        impl std::ops::$trait for $type<'_> {
            type Output = Self;

            fn $method(self) -> Self {
                $crate::ArrayValue::unary(self, $crate::UnaryOp::$op)
            }
        }
    )*};
}

macro_rules! methods {
    ($general:ident(self) $type:ident: $($name:ident $op:ident),*) => {$(
        fn $name(self) -> Self {
            self.$general($type::$op)
        }
    )*};
    ($general:ident(self, other) $type:ident: $($name:ident $op:ident),*) => {$(
        fn $name(self, other: impl Operand<Self>) -> Self {
            self.$general($type::$op, other)
        }
    )*};
}

/// A handle on an array in a computation that is being built.
pub trait ArrayValue: Copy {
    type Graph: Emit<Value = Self>;

    fn graph(self) -> Self::Graph;

    fn array_shape(&self) -> &ArrayShape;

    fn element(self) -> ElementType {
        self.array_shape().element
    }

    fn rank(self) -> usize {
        self.array_shape().rank()
    }

    fn count(self) -> usize {
        self.array_shape().count()
    }

    /// `value` with this array's shape.
    fn fill(self, value: impl Operand<Self>) -> Self {
        value.like(self)
    }

    /// `value` as a scalar of this array's type.
    fn scalar(self, value: impl Operand<Self>) -> Self {
        value.like(self.graph().splat(&ArrayShape::scalar(self.element()), 0))
    }

    fn unary(self, op: UnaryOp) -> Self {
        elementwise(Op::Unary(op), &[self])
    }

    fn binary(self, op: BinaryOp, other: impl Operand<Self>) -> Self {
        elementwise(Op::Binary(op), &[self, other.like(self)])
    }

    fn compare(self, direction: Direction, other: impl Operand<Self>) -> Self {
        let op = Op::Compare {
            direction,
            total_order: false,
        };
        elementwise(op, &[self, other.like(self)])
    }

    methods!(unary(self) UnaryOp: abs Abs, sqrt Sqrt, rsqrt Rsqrt);
    methods!(unary(self) UnaryOp: exp Exp, ln Log, ln_1p Log1p, exp_m1 Expm1);
    methods!(binary(self, other) BinaryOp: max Maximum, min Minimum, atan2 Atan2);
    methods!(binary(self, other) BinaryOp: shr_signed ShiftRightArithmetic);
    methods!(compare(self, other) Direction: equals Eq, differs Ne, lt Lt, le Le, gt Gt, ge Ge);

    /// `other` where `condition` holds, and this array elsewhere.
    fn replace(self, condition: Self, other: impl Operand<Self>) -> Self {
        let operands = [condition, other.like(self), self];
        let shape = self.array_shape().clone();
        self.graph().emit(Op::Select, shape, &operands)
    }

    fn convert(self, to: ElementType) -> Self {
        if to == self.element() {
            return self;
        }
        let shape = self.array_shape().with_element(to);
        self.graph().emit(Op::Convert, shape, &[self])
    }

    fn f32(self) -> Self {
        self.convert(ElementType::F32)
    }

    fn bitcast(self, to: ElementType) -> Self {
        if to == self.element() {
            return self;
        }
        let shape = infer::bitcast(self.array_shape(), to);
        self.graph().emit(Op::BitcastConvert, shape, &[self])
    }

    fn reshape(self, dims: &[usize]) -> Self {
        if dims == self.array_shape().dims {
            return self;
        }
        let shape = ArrayShape::new(self.element(), dims);
        self.graph().emit(Op::Reshape, shape, &[self])
    }

    /// Dimension `i` becomes `dimensions[i]`.
    fn broadcast(self, dims: &[usize], dimensions: &[usize]) -> Self {
        if dims.is_empty() {
            return self;
        }
        let dimensions = dimensions.to_vec();
        let shape = ArrayShape::new(self.element(), dims);
        let op = Op::Broadcast { dimensions };
        self.graph().emit(op, shape, &[self])
    }

    /// Undoes a reduction over `reduced`, by repeating elements.
    fn spread(self, dims: &[usize], reduced: &[usize]) -> Self {
        self.broadcast(dims, &other_dims(dims.len(), &[reduced]))
    }

    fn transpose(self, permutation: &[usize]) -> Self {
        let shape = infer::transposed(self.array_shape(), permutation);
        let permutation = permutation.to_vec();
        let op = Op::Transpose { permutation };
        self.graph().emit(op, shape, &[self])
    }

    fn reverse(self, dimensions: &[usize]) -> Self {
        let dimensions = dimensions.to_vec();
        let op = Op::Reverse { dimensions };
        self.graph().emit(op, self.array_shape().clone(), &[self])
    }

    fn slices(self, slices: Vec<SliceDim>) -> Self {
        let shape = infer::sliced(self.array_shape(), &slices);
        self.graph().emit(Op::Slice(slices), shape, &[self])
    }

    /// `count` elements of one dimension, `stride` apart. Panics if there is no such dimension.
    fn every(self, dim: usize, start: usize, stride: usize, count: usize) -> Self {
        let whole = |&limit: &usize| SliceDim {
            start: 0,
            limit,
            stride: 1,
        };
        let mut slices: Vec<_> = self.array_shape().dims.iter().map(whole).collect();
        slices[dim] = SliceDim {
            start,
            limit: start + (count * stride).saturating_sub(stride - 1),
            stride,
        };
        self.slices(slices)
    }

    fn slice(self, dim: usize, range: Range<usize>) -> Self {
        self.every(dim, range.start, 1, range.len())
    }

    /// One index of a dimension, which goes away.
    fn index(self, dim: usize, index: usize) -> Self {
        let kept = other_dims(self.rank(), &[&[dim]]);
        self.slice(dim, index..index + 1)
            .reshape(&pick(&self.array_shape().dims, &kept))
    }

    fn pad(self, padding: Vec<PadDim>, value: impl Operand<Self>) -> Self {
        let shape = infer::padded(self.array_shape(), &padding);
        let operands = [self, self.scalar(value)];
        self.graph().emit(Op::Pad(padding), shape, &operands)
    }

    fn pad_dim(self, dim: usize, low: i64, high: i64, value: impl Operand<Self>) -> Self {
        let mut padding = vec![PadDim::default(); self.rank()];
        padding[dim] = PadDim {
            low,
            high,
            interior: 0,
        };
        self.pad(padding, value)
    }
}

fn elementwise<A: ArrayValue>(op: Op, operands: &[A]) -> A {
    let shape = infer::elementwise(&op, operands[0].array_shape());
    operands[0].graph().emit(op, shape, operands)
}
