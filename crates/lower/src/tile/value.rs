//! Values that may not have been computed yet, so that their one user can absorb them or say where
//! they go.

use opentrn_backend::ir::{
    Accumulate, AffineTest, AluOp, Dim, Dtype, Function, Op, Reverse, Scalar, bytes_of,
};
use smallvec::{SmallVec, smallvec};

use super::Tiler;
use super::patch::unsigned;
use super::pattern::{Tile, in_any_order};

/// `x op scalar`, or if `reversed`, `scalar op x`.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub op: AluOp,
    pub scalar: Scalar,
    pub reversed: bool,
}

impl Link {
    pub fn new(op: AluOp, scalar: Scalar) -> Link {
        Link {
            op,
            scalar,
            reversed: false,
        }
    }
}

/// A test of an affine value against zero. The tile's own addresses are the values, and each
/// partition adds the step.
pub type Test = (Tile, i32, AffineTest);

pub type Links = SmallVec<[Link; 2]>;

#[derive(Clone, Debug)]
pub enum Value {
    Ready(Tile),
    Constant(u32),
    /// The tile's own addresses are the values, and each partition adds the step.
    Iota(Tile, i32),
    /// Up to two steps in fp32. With none it is a conversion, which is also how a product leaves
    /// PSUM.
    Chain(Tile, Links),
    /// Up to two steps on bits.
    Bits(Tile, Links),
    Pair(AluOp, Tile, Tile),
    /// A step on the first tile, and then an operation with the second, which if the flag is set
    /// is its left operand.
    Triple(Tile, Link, AluOp, Tile, bool),
    /// With a scale and a bias.
    Function(Function, Tile, Scalar, Scalar),
    /// A predicate, what it picks when true, and what when false.
    Select(Tile, Tile, Box<Value>),
    /// The same in one instruction, in fp32 and with a constant for false.
    Filled(Tile, Tile, f32),
    /// The tile where all tests hold, and elsewhere a constant.
    Masked(Tile, Vec<Test>, f32),
}

impl Value {
    /// The tiles that it is made of element by element, in one pass or in place.
    pub fn sources(&self) -> SmallVec<[&Tile; 2]> {
        match self {
            Value::Ready(a) | Value::Chain(a, _) | Value::Bits(a, _) => smallvec![a],
            Value::Function(_, a, ..) | Value::Masked(a, ..) | Value::Filled(_, a, _) => {
                smallvec![a]
            }
            Value::Pair(_, a, b) | Value::Triple(a, _, _, b, _) => smallvec![a, b],
            Value::Constant(_) | Value::Iota(..) | Value::Select(..) => smallvec![],
        }
    }

    /// Whether it is worked out in fp32 and rounded once, to whatever type its destination has.
    pub fn rounds_on_write(&self) -> bool {
        match self {
            Value::Pair(op, ..) => !is_on_words(*op),
            _ => matches!(
                self,
                Value::Chain(..) | Value::Triple(..) | Value::Function(..)
            ),
        }
    }
}

/// Whether it takes 32-bit integers as they are, and not as fp32.
fn is_on_words(op: AluOp) -> bool {
    op.is_integer() || opentrn_isa::rules::is_bitwise(op)
}

impl Tiler<'_> {
    pub(super) fn compute(&mut self, dst: &Tile, value: &Value) {
        let typed = |tile: &Tile, dtype: Dtype| tile.clone().typed(dtype);
        match value {
            Value::Ready(src) => self.copy(dst, src),
            Value::Chain(src, links) if links.is_empty() => self.copy(dst, src),
            Value::Constant(bits) => self.fill(dst, *bits),
            Value::Iota(values, partition_step) => {
                in_any_order([dst, values], 4, |[dst, values]| {
                    let base = values.offset as i32;
                    let ramp = values.dims;
                    self.kernel.push(Op::Iota {
                        dst,
                        base,
                        partition_step: *partition_step,
                        ramp,
                    });
                })
            }
            Value::Chain(src, links) => self.tensor_scalar(dst, src, links),
            Value::Bits(src, links) => {
                let bits = match links.iter().any(|link| link.op == AluOp::ArithShiftRight) {
                    true => Dtype::I32,
                    false => unsigned(bytes_of(dst.dtype)),
                };
                self.tensor_scalar(&typed(dst, bits), &typed(src, bits), links);
            }
            Value::Pair(op, a, b) if is_on_words(*op) => {
                self.tensor_tensor(
                    *op,
                    &typed(dst, Dtype::I32),
                    &typed(a, Dtype::I32),
                    &typed(b, Dtype::I32),
                );
            }
            Value::Pair(op, a, b) => self.tensor_tensor(*op, dst, a, b),
            &Value::Triple(ref a, link, op1, ref b, reversed) => {
                in_any_order([dst, a, b], 2, |[dst, a, b]| {
                    self.kernel.push(Op::ScalarTensorTensor {
                        dst,
                        a,
                        op0: link.op,
                        scalar: link.scalar,
                        op1,
                        b,
                        reverse: Reverse::of(link.reversed, reversed),
                    })
                });
            }
            &Value::Filled(ref predicate, ref src, other) => {
                in_any_order([dst, predicate, src], 2, |[dst, predicate, src]| {
                    self.kernel.push(Op::SelectReduce {
                        dst,
                        predicate,
                        src,
                        other: other.into(),
                        reverse: false,
                        accumulate: Accumulate::Idle,
                        total: None,
                    })
                });
            }
            &Value::Masked(ref src, ref tests, fill) => {
                for (number, &(ref values, partition_step, test)) in tests.iter().enumerate() {
                    let src = if number == 0 { src } else { dst };
                    in_any_order([dst, src, values], 2, |[dst, src, values]| {
                        self.kernel.push(Op::AffineSelect {
                            dst,
                            src,
                            base: values.offset as i32,
                            partition_step,
                            ramp: values.dims,
                            test,
                            fill: fill.into(),
                        })
                    });
                }
            }
            &Value::Function(function, ref src, scale, bias) => {
                in_any_order([dst, src], 3, |[dst, src]| {
                    self.kernel.push(Op::Activate {
                        function,
                        dst,
                        src,
                        scale,
                        bias,
                    })
                });
            }
            Value::Select(predicate, on_true, on_false) => {
                self.compute(dst, on_false);
                in_any_order([dst, predicate, on_true], 3, |[dst, predicate, src]| {
                    self.kernel.push(Op::CopyPredicated {
                        dst,
                        predicate,
                        src,
                    });
                });
            }
        }
    }

    pub(super) fn tensor_tensor(&mut self, op: AluOp, dst: &Tile, a: &Tile, b: &Tile) {
        in_any_order([dst, a, b], 3, |[dst, a, b]| {
            self.kernel.tensor_tensor(op, dst, a, b)
        });
    }

    fn tensor_scalar(&mut self, dst: &Tile, src: &Tile, links: &[Link]) {
        let nothing = Link::new(AluOp::Bypass, Scalar::default());
        let [first, second] = [0, 1].map(|n| links.get(n).copied().unwrap_or(nothing));
        let reverse = Reverse::of(first.reversed, second.reversed);
        let op0 = first.op;
        let scalar0 = first.scalar;
        let op1 = second.op;
        let scalar1 = second.scalar;
        in_any_order([dst, src], 3, |[dst, src]| {
            self.kernel.push(Op::TensorScalar {
                dst,
                src,
                op0,
                scalar0,
                op1,
                scalar1,
                reverse,
            });
        });
    }

    pub(super) fn reciprocal(&mut self, src: &Tile) -> Tile {
        let dst = self.tile(Dtype::F32, src.partitions.into(), &src.dims);
        in_any_order([&dst, src], 4, |[dst, src]| {
            self.kernel.push(Op::Reciprocal { dst, src })
        });
        dst
    }

    /// `function(links(src))`, if the activation engine's own scale and bias can do the links.
    pub(super) fn absorb(
        &mut self,
        function: Function,
        src: &Tile,
        links: &[Link],
    ) -> Option<Value> {
        let (scale, rest) = match links {
            [
                Link {
                    op: AluOp::Multiply,
                    scalar,
                    ..
                },
                rest @ ..,
            ] => (*scalar, rest),
            _ => (1.0.into(), links),
        };
        // The engine adds to the unrounded product. A column may come from the rounded one, as a
        // softmax's maximum does, and would then fail to cancel it.
        let is_exact = matches!(scale, Scalar::Immediate(word) if word.0 << 9 == 0);
        if !is_exact
            && matches!(
                rest,
                [Link {
                    scalar: Scalar::Column(_),
                    ..
                }]
            )
        {
            return None;
        }
        let bias = match rest {
            // Adding +0 would turn -0 into +0.
            [] => (-0.0).into(),
            [
                Link {
                    op: AluOp::Add,
                    scalar,
                    ..
                },
            ] => *scalar,
            [
                Link {
                    op: AluOp::Subtract,
                    scalar,
                    reversed: false,
                },
            ] => match scalar {
                Scalar::Immediate(word) => Scalar::bits(word.0 ^ (1 << 31)),
                Scalar::Column(column) => {
                    let negated = self.kernel.sbuf(Dtype::F32, column.partitions.into(), 1);
                    self.kernel.tensor_scalar(
                        AluOp::Multiply,
                        negated,
                        column.strided(0, [Dim::new(1, 1)]),
                        -1.0,
                    );
                    negated.column(0).into()
                }
            },
            _ => return None,
        };
        Some(Value::Function(function, src.clone(), scale, bias))
    }
}
