//! Operands that may be numbers or tiles.

use std::fmt;

use opentrn_isa::Word;

use crate::Tensor;

/// How a kernel wrote a number, on which the type of a result may depend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NumberKind {
    Integer,
    /// Python's own.
    Float,
    /// Such as `numpy.float32`, which never makes a result a float.
    NarrowFloat,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Number {
    pub value: f64,
    /// Its whole part modulo 2^32. `None` if it is not finite.
    pub low_bits: Option<u32>,
    pub kind: NumberKind,
}

impl Number {
    pub fn integer(value: i64) -> Number {
        Number {
            value: value as f64,
            low_bits: Some(value as u32),
            kind: NumberKind::Integer,
        }
    }

    pub fn float(value: f64) -> Number {
        Number {
            value,
            // Past the range of an i128, a float is a multiple of 2^32.
            low_bits: value.is_finite().then(|| match value.abs() < 1e38 {
                true => value as i128 as u32,
                false => 0,
            }),
            kind: NumberKind::Float,
        }
    }

    pub fn as_fp32(self) -> Word {
        Word::from(self.value as f32)
    }

    pub(crate) fn is_whole(self) -> bool {
        self.value.is_finite() && self.value == self.value.trunc()
    }

    /// Whether it is an integer that an i32 or a u32 holds.
    pub(crate) fn fits_a_word(self) -> bool {
        let range = f64::from(i32::MIN)..=f64::from(u32::MAX);
        self.kind != NumberKind::Float && self.is_whole() && range.contains(&self.value)
    }
}

/// As Python prints it.
impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.kind {
            _ if self.value.is_nan() => f.write_str("nan"),
            NumberKind::Integer => write!(f, "{}", self.value),
            _ => write!(f, "{:?}", self.value),
        }
    }
}

#[derive(Clone, Debug)]
pub enum Value<'a> {
    None,
    Number(Number),
    Tensor(&'a Tensor),
    /// Anything else, as Python shows it. It is refused where it is used.
    Other(String),
}

impl<'a> Value<'a> {
    pub fn integer(value: i64) -> Value<'a> {
        Value::Number(Number::integer(value))
    }

    pub fn float(value: f64) -> Value<'a> {
        Value::Number(Number::float(value))
    }

    pub fn tensor(&self) -> Option<&'a Tensor> {
        match self {
            Value::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    pub fn number(&self) -> Option<Number> {
        match self {
            Value::Number(number) => Some(*number),
            _ => None,
        }
    }

    pub fn is_none(&self) -> bool {
        matches!(self, Value::None)
    }

    pub(crate) fn or(self, default: f64) -> Value<'a> {
        match self {
            Value::None => Value::float(default),
            given => given,
        }
    }
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Value::None => f.write_str("None"),
            Value::Number(number) => number.fmt(f),
            Value::Tensor(tensor) => tensor.fmt(f),
            Value::Other(text) => f.write_str(text),
        }
    }
}
