//! Random inputs on which a wrong program shows: signed, varied, never near zero, and as the graph
//! needs them.

mod needs;

use opentrn_hlo::{ArrayShape, BinaryOp, ElementType, Module, Op, UnaryOp};
use opentrn_num::split_mix;
use opentrn_runtime::{Error, Fault, Model, TensorSpec, Tensors};
use rustc_hash::FxHashMap;

use self::needs::Need;
use crate::flow::Span;
use crate::ports;

/// Magnitudes, as powers of two, whose mean square is about 1.
const MODEST: Span = Span::new(-2.0, 1.0);
/// For a graph in which nothing grows fast. They pass the usual limits of clamps, such as ReLU6's.
const WIDE: Span = Span::new(-3.0, 3.0);
/// In a graph that only moves, adds and bounds values, one float in this many is this many times
/// larger. They are too few to move the median, by which an element's error is judged, and two of
/// them multiply within f16. The number is a guess.
const OUTLIER: usize = 16;
/// For the same graphs. They pass 8 bits, and a product of two stays exact in fp32.
const LARGEST_INTEGER: f64 = 4000.0;
/// torch-xla makes a parameter of each rate, decay and probability.
const FRACTION: Span = Span::new(-1.5, -0.25);
/// Integers up to this fit 8 bits, and products of three stay exact in fp32.
const LARGE_INTEGER: f64 = 100.0;
/// For quantized weights, and for a scalar, which may count the rounds of a loop.
const SMALL_INTEGER: f64 = 7.0;
/// Floats keep away from the ends of a span by this share of its width, as a function may have a
/// pole there. The number is a guess.
const EDGE: f64 = 0.05;
/// A larger array takes its floats from a table of this many, since real weights have billions. The
/// number is a guess.
const TABLE: usize = 1 << 12;

struct Random(u64);

impl Random {
    fn bits(&mut self) -> u64 {
        split_mix(&mut self.0)
    }

    fn within(&mut self, span: Span) -> f64 {
        span.least + (span.greatest - span.least) * (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }
}

/// How to make one input.
struct Recipe<'a> {
    shape: &'a ArrayShape,
    need: Need,
    /// Of its floats, as powers of two.
    magnitudes: Span,
    may_be_large: bool,
}

/// The same seed gives the same data.
pub fn made_up(model: &Model, module: &Module, mut seed: u64) -> Result<Tensors, Error> {
    let ports = module.inputs();
    let positions: FxHashMap<_, _> = ports
        .iter()
        .enumerate()
        .map(|(at, port)| (port.name.as_str(), at))
        .collect();
    let needs = needs::of(module);
    let magnitudes = if grows_fast(module) { MODEST } else { WIDE };
    let may_be_large = takes_any_magnitude(module);
    let has_arrays = ports.iter().any(|port| port.shape.count() > 1);
    let seed = split_mix(&mut seed);
    let make = |spec: &TensorSpec| {
        let position = positions[spec.name.as_str()];
        let port = &ports[position];
        let shape = &ports::shape_in_neff(port, spec.bytes());
        let mut recipe = Recipe {
            shape,
            need: needs[position],
            magnitudes,
            may_be_large,
        };
        if has_arrays && port.shape.count() == 1 && port.shape.element.is_float() {
            recipe.magnitudes = FRACTION;
            recipe.need.span = recipe.need.span.or(Some(Span::new(0.0, f64::INFINITY)));
        }
        let mut data = Vec::new();
        opentrn_tensors::heap::try_reserve(&mut data, spec.bytes()).map_err(|_| {
            Error::new(
                Fault::Input,
                format!(
                    "this machine has no room for the {} bytes of {:?}",
                    spec.bytes(),
                    spec.name
                ),
            )
        })?;
        recipe.fill(
            &mut data,
            &mut Random(split_mix(&mut (seed ^ position as u64))),
        );
        Ok(data.into())
    };
    Ok(Tensors::from_parts(
        model.inputs(),
        model
            .inputs()
            .iter()
            .map(make)
            .collect::<Result<_, Error>>()?,
    ))
}

fn grows_fast(module: &Module) -> bool {
    let mut instructions = module
        .computations
        .iter()
        .flat_map(|computation| &computation.instructions);
    instructions.any(|each| match each.op {
        Op::Unary(op) => matches!(
            op,
            UnaryOp::Exp | UnaryOp::Exp2 | UnaryOp::Expm1 | UnaryOp::Sinh | UnaryOp::Cosh
        ),
        Op::Dot(_) | Op::Convolution(_) | Op::While { .. } | Op::Binary(BinaryOp::Power) => true,
        Op::Reduce { .. } | Op::ReduceWindow { .. } => true,
        _ => false,
    })
}

/// Whether large inputs can neither overflow, saturate a function nor settle a comparison.
fn takes_any_magnitude(module: &Module) -> bool {
    let ops = || {
        module
            .computations
            .iter()
            .flat_map(|computation| &computation.instructions)
            .map(|each| &each.op)
    };
    let is_tame = |op: &Op| match op {
        Op::Unary(op) => matches!(op, UnaryOp::Abs | UnaryOp::Negate | UnaryOp::Not),
        Op::Binary(op) => op.commutes() || *op == BinaryOp::Subtract,
        Op::Parameter(_) | Op::Constant(_) | Op::Tuple | Op::Copy | Op::Convert => true,
        Op::Broadcast { .. } | Op::Reshape | Op::Transpose { .. } => true,
        _ => false,
    };
    ops().all(is_tame)
        && ops()
            .filter(|op| matches!(op, Op::Binary(BinaryOp::Multiply)))
            .count()
            <= 1
}

impl Recipe<'_> {
    fn fill(&self, data: &mut Vec<u8>, random: &mut Random) {
        let element = self.shape.element;
        let count = self.shape.count();
        if !element.is_float() {
            return self.fill_integers(data, random);
        }
        if let [.., rows, columns] = self.shape.dims[..]
            && self.need.is_inverted
            && rows == columns
        {
            let mut value = |at: usize| match at % columns == at / columns % rows {
                true => random.within(Span::new(1.0, 2.0)),
                false => random.within(Span::new(-0.5, 0.5)) / (columns as f64).sqrt(),
            };
            return append(
                data,
                element,
                (0..count).map(|at| element.encode(value(at))),
            );
        }
        let is_scale = element == ElementType::F8E8M0Fnu;
        let table: Vec<u64> = (0..count.min(TABLE))
            .map(|at| self.float(at, random))
            .map(|value| element.encode(if is_scale { value.abs() } else { value }))
            .collect();
        if count <= TABLE {
            return append(data, element, table.into_iter());
        }
        // Random low bits keep equal values rare, in the types that have bits to spare.
        let has_spare_bits =
            element.bytes() >= 4 && self.need.span.and_then(Span::only_value).is_none();
        let spare = if has_spare_bits {
            (1 << (element.mantissa_bits() - 10)) - 1
        } else {
            0
        };
        let pick = |bits: u64| table[bits as usize % TABLE] ^ (bits >> 12 & spare);
        append(data, element, (0..count).map(|_| pick(random.bits())));
    }

    /// The first two have unlike signs, so that the smallest array has both.
    fn float(&self, at: usize, random: &mut Random) -> f64 {
        let mut magnitude =
            || libm::exp2(random.within(self.magnitudes)) * self.need.scale.unwrap_or(1.0);
        match self.need.span {
            Some(span) if span.greatest == f64::INFINITY => span.least + magnitude(),
            Some(span) if span.least == f64::NEG_INFINITY => span.greatest - magnitude(),
            Some(span) => {
                let edge = EDGE * (span.greatest - span.least);
                random.within(Span::new(span.least + edge, span.greatest - edge))
            }
            None => {
                let is_outlier = self.may_be_large && at % OUTLIER == OUTLIER - 1;
                let magnitude = magnitude() * if is_outlier { OUTLIER as f64 } else { 1.0 };
                let is_negative = if at < 2 {
                    at == 0
                } else {
                    random.bits() & 1 == 0
                };
                if is_negative { -magnitude } else { magnitude }
            }
        }
    }

    fn integers(&self) -> Span {
        let is_scalar = self.shape.count() == 1;
        let large = if self.may_be_large {
            LARGEST_INTEGER
        } else {
            LARGE_INTEGER
        };
        let reach = if is_scalar || self.need.scale.is_some() {
            SMALL_INTEGER
        } else {
            large
        };
        match self.need.span {
            Some(span) if span.greatest == f64::INFINITY => {
                Span::new(span.least + 1.0, span.least + reach)
            }
            Some(span) if span.least == f64::NEG_INFINITY => {
                Span::new(span.greatest - reach, span.greatest - 1.0)
            }
            Some(span) => span,
            None if is_scalar => Span::new(2.0, reach),
            None => Span::new(-reach, reach),
        }
    }

    /// Indices are all different where there are enough, since a scatter that repeats one has no
    /// defined result.
    fn fill_integers(&self, data: &mut Vec<u8>, random: &mut Random) {
        let element = self.shape.element;
        let count = self.shape.count();
        let (lowest, highest) = if element == ElementType::Pred {
            (0, 1)
        } else {
            element.integer_range()
        };
        let wanted = if element == ElementType::Pred {
            Span::new(0.0, 1.0)
        } else {
            self.integers()
        };
        let least = (wanted.least.ceil() as i128).clamp(lowest, highest);
        let choices = ((wanted.greatest.floor() as i128).clamp(least, highest) - least + 1) as u128;
        let are_distinct = self.need.span.is_some() && count as u128 <= choices;
        // Fisher and Yates's shuffle, which holds only the places that it has changed.
        let mut moved = FxHashMap::default();
        let mut choice = |at: u128| {
            if !are_distinct {
                return u128::from(random.bits()) % choices;
            }
            let other = at + u128::from(random.bits()) % (choices - at);
            let displaced = moved.get(&at).copied().unwrap_or(at);
            moved.insert(other, displaced).unwrap_or(other)
        };
        append(
            data,
            element,
            (0..count).map(|at| (least + choice(at as u128) as i128) as u64),
        );
    }
}

/// Takes each element from the low end of a word.
fn append(data: &mut Vec<u8>, element: ElementType, words: impl Iterator<Item = u64>) {
    match element.bytes() {
        1 => data.extend(words.map(|word| word as u8)),
        2 => data.extend(words.flat_map(|word| (word as u16).to_le_bytes())),
        4 => data.extend(words.flat_map(|word| (word as u32).to_le_bytes())),
        _ => data.extend(words.flat_map(u64::to_le_bytes)),
    }
}
