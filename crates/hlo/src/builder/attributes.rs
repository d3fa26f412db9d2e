//! An operation from XLA's names for its opcode and attributes, for front ends in other languages.
//! The attributes fill the message that a proto or a text would give, and the reader does the rest.

use crate::read::attributes::{self, Source};
use crate::read::messages::*;
use crate::{ComputationId, Error, Op, Result, Shape};

#[derive(Clone, Debug)]
pub enum AttributeValue {
    Flag(bool),
    Integer(i64),
    Real(f64),
    Text(String),
    List(Vec<AttributeValue>),
    /// A window's `size`, `stride` and so on, each with a value for every dimension.
    Fields(Vec<(String, AttributeValue)>),
    Callee(ComputationId),
}

/// Any operation but a parameter, a constant or a `bitcast`. `shape` is the result's.
pub fn operation(opcode: &str, shape: &Shape, given: &[(String, AttributeValue)]) -> Result<Op> {
    let mut p = InstructionProto {
        opcode: opcode.to_owned(),
        largest: true,
        ..Default::default()
    };
    let mut called = Vec::new();
    for (key, value) in given {
        set(key, value, &mut p, &mut called)
            .map_err(|error| Error::malformed(format!("`{key}` of {opcode}: {}", error.message)))?;
    }
    let is_missing = |name: &&&str| given.iter().all(|(key, _)| key.as_str() != **name);
    if let Some(missing) = attributes::required(opcode).iter().find(is_missing) {
        let why = format!("{opcode} needs the attribute `{missing}`");
        return Err(Error::malformed(why));
    }
    match opcode {
        "parameter" => Err(Error::malformed("the builder numbers its own parameters")),
        _ => crate::read::op::build(&mut p, shape, called),
    }
}

fn set(
    key: &str,
    mut value: &AttributeValue,
    p: &mut InstructionProto,
    called: &mut Vec<ComputationId>,
) -> Result<()> {
    match (key, value) {
        (_, &AttributeValue::Callee(id)) if attributes::FIRST_CALLEES.contains(&key) => {
            called.insert(0, id)
        }
        (_, &AttributeValue::Callee(id)) if attributes::SECOND_CALLEES.contains(&key) => {
            called.push(id)
        }
        ("slice", _) => {
            p.slice = value.each(|dim| {
                let [start, limit, stride] = dim.integers()?.map(|number| number as u64);
                Ok(SliceProto {
                    start,
                    limit,
                    stride,
                })
            })?
        }
        ("padding", _) => {
            p.padding.dimensions = value.each(|dim| {
                let [low, high, interior] = dim.integers()?;
                Ok(PadProto {
                    low,
                    high,
                    interior: interior as u64,
                })
            })?
        }
        ("window", AttributeValue::Fields(fields)) => {
            for (key, values) in fields {
                let parts = values.each(|value| match key.as_str() {
                    "pad" => value.integers(),
                    _ => Ok([value.integer()?, 0]),
                })?;
                attributes::set_window_field(&mut p.window.dimensions, key, &parts)?;
            }
        }
        ("dim_labels", _) => {
            let labels = value.named(attributes::LABELS, attributes::dim_labels)?;
            p.convolution = Some(Box::new(labels));
        }
        ("replica_groups" | "source_target_pairs", _) => {
            p.replica_groups = value.each(|mut group| {
                let ids = group.unsigned_list()?;
                Ok(ReplicaGroup { ids })
            })?
        }
        _ if attributes::set(&mut value, key, p)? => {}
        _ => return Err(Error::malformed("no such attribute takes this value")),
    }
    Ok(())
}

impl AttributeValue {
    fn expected<T>(&self, what: &str) -> Result<T> {
        Err(Error::malformed(format!("expected {what}, found {self:?}")))
    }

    fn integer(&self) -> Result<i64> {
        match self {
            Self::Integer(number) => Ok(*number),
            _ => self.expected("an integer"),
        }
    }

    fn each<T>(&self, item: impl Fn(&Self) -> Result<T>) -> Result<Vec<T>> {
        match self {
            Self::List(items) => items.iter().map(item).collect(),
            _ => self.expected("a list"),
        }
    }

    fn integers<const N: usize>(&self) -> Result<[i64; N]> {
        let numbers = self.each(Self::integer)?.try_into();
        numbers.or_else(|_| self.expected(&format!("{N} integers")))
    }
}

impl Source for &AttributeValue {
    fn unsigned<T: TryFrom<u64>>(&mut self) -> Result<T> {
        let number = u64::try_from(self.integer()?).ok();
        let number = number.and_then(|number| T::try_from(number).ok());
        number.map_or_else(|| self.expected("a number in range"), Ok)
    }

    fn unsigned_list(&mut self) -> Result<Vec<u64>> {
        self.each(|mut item| item.unsigned())
    }

    fn real(&mut self) -> Result<f32> {
        match **self {
            AttributeValue::Real(number) => Ok(number as f32),
            _ => self.integer().map(|number| number as f32),
        }
    }

    fn flag(&mut self) -> Result<bool> {
        match **self {
            AttributeValue::Flag(flag) => Ok(flag),
            _ => self.expected("true or false"),
        }
    }

    fn text(&mut self) -> Result<Vec<u8>> {
        self.named("a string", |text| Some(text.into()))
    }

    fn named<T>(&mut self, what: &str, find: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        match self {
            AttributeValue::Text(text) => find(text).map_or_else(|| self.expected(what), Ok),
            _ => self.expected(what),
        }
    }
}
