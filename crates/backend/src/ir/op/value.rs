//! Values for the fields of operations, from a front end in a language without our types.

use crate::ir::text::Field;
use crate::ir::*;

#[derive(Clone, Debug)]
pub enum FieldValue {
    /// A number, a truth value, or the bits of an immediate.
    Integer(i64),
    /// A member of an enumeration, or a custom operator, as the text form spells it.
    Name(String),
    /// With no loops, it also serves as a column.
    View(Region),
    /// A loop is a list of its count and its step.
    List(Vec<FieldValue>),
}

pub(super) trait FromValue: Sized {
    fn from_value(value: FieldValue) -> Result<Self, String>;
}

/// `types: pattern => conversion`, where a conversion that gives `None` refuses the value.
macro_rules! conversions {
    ($($($type:ty),+: $pattern:pat => $convert:expr;)*) => {$($(
        impl FromValue for $type {
            fn from_value(value: FieldValue) -> Result<Self, String> {
                let converted = match value {
                    $pattern => $convert,
                    _ => None,
                };
                converted.ok_or_else(|| format!("the value is no {}", stringify!($type)))
            }
        }
    )+)*};
}

fn items<T: FromValue>(list: Vec<FieldValue>) -> Option<Vec<T>> {
    list.into_iter()
        .map(|item| T::from_value(item).ok())
        .collect()
}

conversions! {
    u8, i32, u32: FieldValue::Integer(number) => number.try_into().ok();
    bool: FieldValue::Integer(number) => Some(number != 0);
    Word: FieldValue::Integer(bits) => bits.try_into().ok().map(Word);
    Accumulate, AffineTest, AluOp, CollectiveKind, Function, LaneReduceOp, Reverse:
        FieldValue::Name(name) => Field::parse(&name).ok();
    Region: FieldValue::View(region) => Some(region);
    View: FieldValue::View(region) => Dims::new(&region.dims).map(|dims| region.with_dims(dims));
    Vec<u32>, Vec<Vec<u32>>, Vec<Region>: FieldValue::List(list) => items(list);
    [u8; 32]: FieldValue::List(list) => items::<u8>(list).and_then(|bytes| bytes.try_into().ok());
    Dim: FieldValue::List(pair) => match pair[..] {
        [FieldValue::Integer(count), FieldValue::Integer(step)] => {
            let loop_ = count.try_into().ok().zip(step.try_into().ok());
            loop_.map(|(count, step)| Dim::new(count, step))
        }
        _ => None,
    };
    Dims: FieldValue::List(list) => items::<Dim>(list).and_then(|dims| Dims::new(&dims));
}

impl FromValue for Option<View> {
    fn from_value(value: FieldValue) -> Result<Self, String> {
        View::from_value(value).map(Some)
    }
}

impl FromValue for Option<Box<View>> {
    fn from_value(value: FieldValue) -> Result<Self, String> {
        Ok(Some(Box::new(View::from_value(value)?)))
    }
}

impl FromValue for Scalar {
    fn from_value(value: FieldValue) -> Result<Self, String> {
        match value {
            FieldValue::View(region) if region.dims.is_empty() => Ok(region.column(0).into()),
            other => Word::from_value(other).map(Scalar::Immediate),
        }
    }
}

impl FromValue for Box<Operator> {
    fn from_value(value: FieldValue) -> Result<Self, String> {
        match value {
            FieldValue::Name(text) => Field::parse(&text),
            _ => Err("the value is no operator".into()),
        }
    }
}
