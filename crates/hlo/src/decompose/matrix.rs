//! Batches of matrices, as `[batch, rows, columns]`, and loops over them.
//!
//! A loop's arrays keep their shapes, so a row or column that moves with the round is picked with a
//! mask. Rounds and positions are f32, which the engines compare in one instruction.

use super::number::Number;
use crate::builder::{Builder, Value};
use crate::*;

pub const ROWS: usize = 1;
pub const COLUMNS: usize = 2;

impl<'a> Value<'a> {
    /// The greatest of values that are not negative. The dimensions stay, with size 1.
    pub(super) fn greatest(self, dimensions: &[usize]) -> Self {
        self.reduced(BinaryOp::Maximum, self.scalar(0), dimensions)
    }

    /// The dimension stays, with size 1.
    pub(super) fn sum(self, dim: usize) -> Self {
        self.reduced(BinaryOp::Add, self.scalar(0), &[dim])
    }
}

impl<'a> Number<'a> {
    pub fn rows(self) -> usize {
        self.dims()[ROWS]
    }

    pub fn columns(self) -> usize {
        self.dims()[COLUMNS]
    }

    /// Any number of batch dimensions becomes one, and a narrow float becomes f32.
    pub fn as_matrices(self) -> Self {
        let (batch, matrix) = self.dims().split_at(self.dims().len() - 2);
        let widened = |part: Value<'a>| match part.element().bytes() {
            ..4 => part.f32(),
            _ => part,
        };
        self.map(widened)
            .reshape(&[batch.iter().product(), matrix[0], matrix[1]])
    }

    /// Each element's position along a dimension.
    pub fn position(self, dim: usize) -> Value<'a> {
        self.re.graph().iota(ElementType::F32, self.dims(), dim)
    }

    /// Whether each element's position along a dimension compares so with `index`.
    pub fn lies(self, dim: usize, direction: Direction, index: Value<'a>) -> Value<'a> {
        self.position(dim)
            .compare(direction, index.over(self.dims()))
    }

    /// Whether each element's row compares so with its column.
    pub fn triangle(self, direction: Direction) -> Value<'a> {
        self.lies(ROWS, direction, self.position(COLUMNS))
    }

    /// One row or column.
    pub fn at(self, dim: usize, index: Value<'a>) -> Self {
        self.only(self.lies(dim, Direction::Eq, index)).sum(dim)
    }

    pub fn sum(self, dim: usize) -> Self {
        self.map(|part| part.sum(dim))
    }

    /// As a column.
    pub fn diagonal(self) -> Self {
        self.only(self.triangle(Direction::Eq)).sum(COLUMNS)
    }

    /// What to divide by, so that squares neither overflow nor vanish.
    pub fn scale(self, dimensions: &[usize]) -> Value<'a> {
        let greatest = self.largest_part().greatest(dimensions);
        greatest.replace(greatest.equals(0), 1)
    }

    /// A batch of zero matrices like these, with other sizes.
    pub fn zeros(self, rows: usize, columns: usize) -> Self {
        let dims = [self.dims()[0], rows, columns];
        self.map(|part| part.scalar(0).over(&dims))
    }

    pub fn identity(self, rows: usize, columns: usize) -> Self {
        let zeros = self.zeros(rows, columns);
        Self {
            re: zeros.triangle(Direction::Eq).convert(self.re.element()),
            ..zeros
        }
    }

    /// With so many zeros before and after.
    pub fn padded(self, dim: usize, [low, high]: [usize; 2]) -> Self {
        self.map(|part| part.pad_dim(dim, low as i64, high as i64, 0))
    }

    pub fn transposed(self) -> Self {
        self.map(|part| part.transpose(&[0, COLUMNS, ROWS]))
    }

    pub fn adjoint(self) -> Self {
        self.transposed().conj()
    }

    /// The Hermitian matrices that have the same lower, or upper, triangle.
    pub fn hermitian(self, lower: bool) -> Self {
        let own = if lower { self } else { self.adjoint() };
        own.replace(own.triangle(Direction::Lt), own.adjoint())
            .replace(own.triangle(Direction::Eq), own.re)
    }

    pub fn dot(self, other: Self, dims: &DotDims) -> Self {
        self.bilinear(other, |a, b| {
            let sizes = infer::dot(a.dims(), b.dims(), dims);
            let op = Op::Dot(Box::new(dims.clone()));
            a.graph()
                .emit(op, ArrayShape::new(a.element(), sizes), &[a, b])
        })
    }

    pub fn matmul(self, other: Self) -> Self {
        self.contracted(COLUMNS, other)
    }

    /// The transpose of these matrices, times `other`.
    pub fn transposed_matmul(self, other: Self) -> Self {
        self.contracted(ROWS, other)
    }

    fn contracted(self, dim: usize, other: Self) -> Self {
        let dims = DotDims {
            lhs_batch: vec![0],
            rhs_batch: vec![0],
            lhs_contracting: vec![dim],
            rhs_contracting: vec![ROWS],
        };
        self.dot(other, &dims)
    }
}

/// Runs `body` on the round's number and the state, `rounds` times.
pub fn count<'a, const N: usize>(
    rounds: usize,
    state: [Number<'a>; N],
    body: impl for<'b> Fn(Value<'b>, [Number<'b>; N]) -> [Number<'b>; N],
) -> [Number<'a>; N] {
    repeat(state, |round, _| round.lt(rounds), body)
}

/// Runs `body` on the round's number and the state, for as long as `condition` holds of them.
pub fn repeat<'a, const N: usize>(
    state: [Number<'a>; N],
    condition: impl for<'b> Fn(Value<'b>, [Number<'b>; N]) -> Value<'b>,
    body: impl for<'b> Fn(Value<'b>, [Number<'b>; N]) -> [Number<'b>; N],
) -> [Number<'a>; N] {
    let builder = state[0].re.graph();
    let is_complex = state.map(|x| x.im.is_some());
    let looped = || -> Result<[Number<'a>; N]> {
        let first = builder.constant(Literal::scalar(ElementType::F32, 0.0));
        let initial = pack(first, state, is_complex)?;

        let test = builder.nested();
        let (round, own) = unpack(&test, test.parameter(initial.shape().clone()), is_complex);
        let condition = test.finish("condition", condition(round, own))?;

        let step = builder.nested();
        let (round, own) = unpack(&step, step.parameter(initial.shape().clone()), is_complex);
        let body = step.finish("body", pack(round + 1, body(round, own), is_complex)?)?;

        let last = builder.add(Op::While { condition, body }, initial.shape(), &[initial])?;
        Ok(unpack(builder, last, is_complex).1)
    };
    builder.or_refused(looped(), || state)
}

fn pack<'a, const N: usize>(
    round: Value<'a>,
    state: [Number<'a>; N],
    is_complex: [bool; N],
) -> Result<Value<'a>> {
    let mut parts = vec![round];
    for (x, is_complex) in state.into_iter().zip(is_complex) {
        parts.extend(x.complex_if(is_complex).parts());
    }
    round.graph().tuple(&parts)
}

fn unpack<'a, const N: usize>(
    builder: &'a Builder,
    tuple: Value<'a>,
    is_complex: [bool; N],
) -> (Value<'a>, [Number<'a>; N]) {
    let mut parts = builder.parts(tuple).into_iter();
    let mut next = || parts.next().expect("the tuple was packed so");
    let round = next();
    let state = is_complex.map(|is_complex| Number {
        re: next(),
        im: is_complex.then(&mut next),
    });
    (round, state)
}
