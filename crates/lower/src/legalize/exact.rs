//! The forms of division, roots, powers and logarithms for where the last bit is
//! [seen](super::demand).
//!
//! Each gives the exact result wherever its type holds that. A narrower float than f32 needs none
//! of them, because rounding the cheap form to it does the same, unless a function is spelt with
//! several operations.

use std::f64::consts::{FRAC_2_SQRT_PI, LN_2};

use opentrn_hlo::BinaryOp::*;
use opentrn_hlo::ElementType::*;
use opentrn_hlo::UnaryOp::*;
use opentrn_hlo::*;

use super::demand::Demand;
use super::extended::{self, Split};
use super::graph::Context;
use super::value::V;
use super::{cast, functions, range, simplify};

/// The value of an instruction of the source, if it needs an exact form. `values` has those before
/// it.
pub fn value<'a>(
    context: &Context,
    id: ComputationId,
    position: InstructionId,
    values: &[Vec<V<'a>>],
) -> Option<V<'a>> {
    let source = Source {
        computation: &context.source[id],
        values,
    };
    let op = &source.computation[position].op;
    if !matches!(op, Op::Unary(_) | Op::Binary(_)) {
        return None;
    }
    let operands: Vec<_> = source.computation[position]
        .operands
        .iter()
        .map(|&id| source.value(id))
        .collect();
    let first = operands[0];
    let demand = context.demands.on(id, position);
    if demand == Demand::None && *op == Op::Binary(BinaryOp::Divide) {
        return super::range::divide_by_table(first, operands[1]).map(cast::rounded);
    }
    if demand == Demand::None || !first.element().is_float() || first.count() == 0 {
        return None;
    }
    let result = source
        .spelt_out(position)
        .or_else(|| single(op, &operands, demand))?;
    Some(cast::rounded(result.convert(first.element())))
}

struct Source<'a, 'b> {
    computation: &'b Computation,
    values: &'b [Vec<V<'a>>],
}

impl<'a> Source<'a, '_> {
    fn value(&self, id: InstructionId) -> V<'a> {
        self.values[id.index()][0]
    }

    /// The operand, if the instruction is a logarithm or broadcasts one.
    fn logarithm_of(&self, id: InstructionId) -> Option<V<'a>> {
        let argument = |id: InstructionId| {
            let instruction = &self.computation[id];
            (instruction.op == Op::Unary(Log))
                .then(|| cast::rounded(self.value(instruction.operands[0])).f32())
        };
        let Op::Broadcast { dimensions } = &self.computation[id].op else {
            return argument(id);
        };
        let x = argument(self.computation[id].operands[0])?;
        let dims = self.value(id).dims();
        Some(if x.dims() == dims {
            x
        } else {
            x.broadcast(dims, dimensions)
        })
    }

    /// The operands of a product in both orders, or nothing for another operation.
    fn factors(&self, id: InstructionId) -> Vec<[InstructionId; 2]> {
        match (&self.computation[id].op, &self.computation[id].operands[..]) {
            (Op::Binary(Multiply), &[a, b]) => vec![[a, b], [b, a]],
            _ => Vec::new(),
        }
    }

    /// The tables have no other base than e, nor had HLO until JAX 0.12. So `log2(x)` becomes
    /// `log(x) / log(2)`, or a product with the reciprocal, and `exp2(x)` becomes
    /// `exp(x * log(2))`. No rounding of the steps would make those exact.
    fn spelt_out(&self, id: InstructionId) -> Option<V<'a>> {
        let operands = &self.computation[id].operands;
        let cheap = |a, op, b| self.value(a).f32().binary(op, self.value(b).f32());
        let argument = || cast::rounded(self.value(operands[0])).f32();
        match self.computation[id].op {
            Op::Unary(Exp2) => Some(extended::exp2(argument())),
            Op::Unary(Log2) => Some(logarithm_to(argument(), 2.0, argument().unary(Log2))),
            Op::Binary(Divide) => {
                let x = self.logarithm_of(operands[0])?;
                let cheap = cheap(operands[0], Divide, operands[1]);
                match self.logarithm_of(operands[1]) {
                    Some(base) => Some(logarithm(x, base, cheap)),
                    None => Some(logarithm_to(
                        x,
                        whole_base(self.value(operands[1]), |ln| ln)?,
                        cheap,
                    )),
                }
            }
            Op::Binary(Multiply) => self.factors(id).into_iter().find_map(|[log, factor]| {
                let base = whole_base(self.value(factor), f64::recip)?;
                Some(logarithm_to(
                    self.logarithm_of(log)?,
                    base,
                    cheap(log, Multiply, factor),
                ))
            }),
            Op::Unary(Exp) => self
                .factors(operands[0])
                .into_iter()
                .find_map(|[x, factor]| {
                    whole_base(self.value(factor), |ln| ln).filter(|&base| base == 2.0)?;
                    let x = cast::rounded(self.value(x)).f32();
                    Some(
                        self.value(operands[0])
                            .f32()
                            .exp()
                            .replace(extended::nearest_exponent(x).equals(x), extended::exp2(x)),
                    )
                }),
            Op::Binary(Add) => self.interpolation(operands[0], operands[1]),
            _ => None,
        }
    }

    /// `a * (1 - i / n) + b * (i / n)` for a constant n, which is how JAX writes `linspace`, and so
    /// a histogram's edges. The fraction is seldom exact even where the sum is, so the division is
    /// done last.
    fn interpolation(&self, first: InstructionId, second: InstructionId) -> Option<V<'a>> {
        let operands_of = |id: InstructionId, op| {
            (self.computation[id].op == Op::Binary(op))
                .then(|| [0, 1].map(|n| self.computation[id].operands[n]))
        };
        let [a, complement] = operands_of(first, Multiply)?;
        let [b, fraction] = operands_of(second, Multiply)?;
        let [one, subtracted] = operands_of(complement, Subtract)?;
        let [i, n] = operands_of(fraction, Divide)?.map(|id| self.value(id));
        let is_plain =
            i.element() == F32 && !cast::narrows(i) && n.float().is_some_and(f64::is_normal);
        (is_plain && subtracted == fraction && self.value(one).float() == Some(1.0)).then(|| {
            let exact = Split::weighted_sum([self.value(a), self.value(b)], [n - i, i])
                .rounded_quotient(Split::of(n));
            (self.value(first) + self.value(second)).replace(exact.abs().lt(f64::INFINITY), exact)
        })
    }
}

/// The whole number b for which a constant is `form(ln(b))`, rounded to its type. `form` is its own
/// inverse.
fn whole_base(constant: V, form: fn(f64) -> f64) -> Option<f64> {
    let base = form(constant.float()?).exp().round();
    // The fewer bits a constant has, the more bases it would match by chance.
    let is_likely = if constant.element() == F32 {
        (2.0..=1024.0).contains(&base)
    } else {
        base == 2.0 || base == 10.0
    };
    (is_likely && constant.splat() == Some(constant.element().encode(form(base.ln()))))
        .then_some(base)
}

fn logarithm_to<'a>(x: V<'a>, base: f64, cheap: V<'a>) -> V<'a> {
    let exact = extended::log2(x).rounded_product(Split::constant(x, LN_2 / base.ln()));
    cheap.replace(extended::has_logarithm(x), exact)
}

fn logarithm<'a>(x: V<'a>, base: V<'a>, cheap: V<'a>) -> V<'a> {
    if let Some(base) = base.float().filter(|base| base.ln().is_normal()) {
        return logarithm_to(x, base, cheap);
    }
    let is_defined = extended::has_logarithm(x) & extended::has_logarithm(base) & base.differs(1);
    cheap.replace(
        is_defined,
        extended::log2(x).rounded_quotient(extended::log2(base)),
    )
}

/// `None` where the cheap form is exact already.
fn single<'a>(op: &Op, operands: &[V<'a>], demand: Demand) -> Option<V<'a>> {
    let x = operands[0];
    let y = operands[operands.len() - 1];
    let has_form = matches!(
        op,
        Op::Binary(Divide | Power) | Op::Unary(Sqrt | Rsqrt | Cbrt | Tanh | Erf)
    );
    // The root of an f16 can lie closer to halfway between two others than the table's error.
    let is_fine = x.element() == F32 || (x.element() == F16 && *op == Op::Unary(Sqrt));
    if !has_form || !is_fine || cast::narrows(x) {
        return None;
    }
    if let Some(folded) = simplify::fold(x.graph, op, x.shape(), operands) {
        return Some(folded);
    }
    let is_power_of_two = |x: V| x.splat().is_some_and(|bits| bits & 0x7f_ffff == 0);
    // The Scalar Engine takes a subnormal as 0.
    let with_slope = |function, slope: f64| {
        x.unary(function)
            .replace(x.abs().lt(f64::from(f32::MIN_POSITIVE)), x * slope)
    };
    Some(match op {
        // The reciprocal itself is rounded correctly, and a softmax has an exact result only where
        // it divides 0 or 1.
        Op::Binary(Divide)
            if is_power_of_two(x) || is_power_of_two(y) || y.is_sum_of_exponentials() =>
        {
            return None;
        }
        Op::Binary(Divide) => divide(x, y),
        Op::Binary(Power) => power(x, y)?,
        Op::Unary(Sqrt) => sqrt(x.f32()).replace(x.equals(0), x.f32()),
        Op::Unary(Rsqrt) => functions::rsqrt(x, sqrt(x)),
        Op::Unary(Cbrt) => {
            extended::power(x.abs(), Split::constant(x, 1.0 / 3.0), x.abs()).with_sign_of(x)
        }
        Op::Unary(Tanh) if demand == Demand::Direct => with_slope(Tanh, 1.0),
        Op::Unary(Erf) if demand == Demand::Direct => with_slope(Erf, FRAC_2_SQRT_PI),
        _ => return None,
    })
}

/// `estimate + correction`, unless that is zero and might lose its sign, or came from 0 / 0 or an
/// infinity.
fn corrected<'a>(estimate: V<'a>, correction: V<'a>) -> V<'a> {
    estimate.replace(
        correction.abs().gt(0) & correction.abs().lt(f64::INFINITY),
        estimate + correction,
    )
}

/// `x - a b` with no rounding, where the product is close to x.
fn residual<'a>(x: V<'a>, a: V<'a>, b: V<'a>) -> V<'a> {
    let a = Split::of(a);
    let b = Split::of(b);
    if b.tail.float() == Some(0.0) {
        return x - a.head * b.head - a.tail * b.head;
    }
    x - a.head * b.head - a.head * b.tail - a.tail * b.head - a.tail * b.tail
}

/// `a b + c` in f32, with the errors of the product and of the sum added back.
pub fn multiply_add<'a>(a: V<'a>, b: V<'a>, c: V<'a>) -> V<'a> {
    // A product below 2^129 overflows though the sum may not, so the terms are then quartered.
    let overflows = (a * b).abs().equals(f64::INFINITY);
    let share = a.fill(1).replace(overflows, 0.25);
    let factor = a * share;
    let addend = c * share;
    let product = factor * b;
    let correction = extended::error_of_sum(product, addend) - residual(product, factor, b);
    let sum = corrected(product + addend, correction) * overflows.factor(2);
    // No product of finite numbers cancels an infinity.
    let is_finite = a.abs().lt(f64::INFINITY) & b.abs().lt(f64::INFINITY);
    sum.replace(is_finite & c.abs().equals(f64::INFINITY), c)
}

fn divide<'a>(x: V<'a>, y: V<'a>) -> V<'a> {
    // The residual's last bit is 2^-48 of x. If scaling overflows one operand, the quotient is 0 or
    // infinite anyway. Products with a whole number, as in a mean, lose no bit at any size.
    let is_whole = y.float().is_some_and(|y| y.fract() == 0.0);
    let scale = if is_whole {
        x.fill(1)
    } else {
        x.abs().min(y.abs()).lt(2f64.powi(-100)).factor(48)
    };
    let x = x * scale;
    let y = y * scale;
    let inverse = x.fill(1).core_divide(y);
    corrected(x * inverse, residual(x, x * inverse, y) * inverse)
}

fn sqrt(x: V) -> V {
    range::sqrt(x, |x| {
        let root = x.core_unary(Sqrt);
        // Newton's step overshoots a little, which decides the root of the float below a power of
        // 4.
        let excess = x * (1.5 * 2f64.powi(-48));
        let refined = root + (residual(x, root, root) - excess) * x.fill(0.5).core_divide(root);
        // At 0 and infinity that is NaN.
        root.replace(refined.equals(refined), refined)
    })
}

fn power<'a>(x: V<'a>, y: V<'a>) -> Option<V<'a>> {
    Some(match y.float() {
        Some(0.5) => functions::half_power(x, sqrt(x)),
        Some(-0.5) => x.fill(1) / functions::half_power(x, sqrt(x)),
        Some(n) if functions::is_multiplied_out(n) => return None,
        _ if x.float() == Some(2.0) => extended::exp2(y),
        _ => functions::signed_power(
            x,
            y,
            extended::power(x.abs(), Split::of(y), (y * x.abs().ln()).exp()),
        ),
    })
}
