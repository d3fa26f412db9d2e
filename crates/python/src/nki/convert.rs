//! A kernel's arguments as the tracer's types.

use opentrn_backend::ir::{Accumulate, AluOp, Engine, Function};
use opentrn_nki::types::DType;
use opentrn_nki::{
    AluStage, Axes, Axis, Memory, Number, NumberKind, Shape, StepOperator, Tensor, Value,
};
use pyo3::exceptions::PyOverflowError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyList, PyRange, PyString, PyTuple};

use super::names::{self, Enumeration, Names};
use super::tensor::NkiTensor;
use super::{Failure, Outcome, refusal};
use crate::InternalError;

pub type Any<'a, 'py> = &'a Bound<'py, PyAny>;

pub fn shown(value: Any) -> String {
    let errors = value.py().import("opentrn.nki._errors");
    errors
        .and_then(|errors| errors.call_method1("described", (value,)))
        .map_or_else(|_| "this".into(), |text| text.to_string())
}

/// For a mistake of the package's own Python.
pub fn bug(message: String) -> Failure {
    InternalError::new_err(opentrn_runtime::Error::internal(message).to_string()).into()
}

pub fn as_tensor<'a>(value: Any<'a, '_>) -> Option<&'a Tensor> {
    value
        .cast::<NkiTensor>()
        .ok()
        .map(|tensor| &tensor.get().tensor)
}

pub fn tensor<'a>(name: &str, value: Any<'a, '_>) -> Outcome<&'a Tensor> {
    let refused = || refusal(format!("`{name}` must be a tensor, not {}", shown(value)));
    as_tensor(value).ok_or_else(refused)
}

/// As [`tensor`], for an operand that must be on the chip.
pub fn tile<'a>(name: &str, value: Any<'a, '_>) -> Outcome<&'a Tensor> {
    let refused = || refusal(format!("`{name}` must be a tile, not {}", shown(value)));
    as_tensor(value).ok_or_else(refused)
}

/// A tile or a tensor as it is, or the word that holds a register.
pub fn run_time_value(value: Any) -> PyResult<Option<Tensor>> {
    if let Some(tensor) = as_tensor(value) {
        return Ok(Some(tensor.clone()));
    }
    let cell = value.getattr_opt(intern!(value.py(), "_cell"))?;
    Ok(cell.as_ref().and_then(as_tensor).cloned())
}

pub fn optional<'a, 'py, T>(
    value: Any<'a, 'py>,
    convert: impl FnOnce(Any<'a, 'py>) -> Outcome<T>,
) -> Outcome<Option<T>> {
    (!value.is_none()).then(|| convert(value)).transpose()
}

/// `what` is the subject of the message.
pub fn integer(value: Any, what: &str) -> Outcome<i64> {
    value.extract().map_err(|error: PyErr| {
        refusal(match error.is_instance_of::<PyOverflowError>(value.py()) {
            true => format!(
                "{what} is {}, which is past any limit of the chip",
                shown(value)
            ),
            false => format!(
                "{what} must be an integer that is known while the kernel is traced, not {}",
                shown(value)
            ),
        })
    })
}

/// A tuple, list or range of integers, or one alone.
pub fn integers(value: Any, what: &str) -> Outcome<Shape> {
    let mut numbers = Shape::default();
    if let Ok(tuple) = value.cast::<PyTuple>() {
        for item in tuple.iter_borrowed() {
            numbers.0.push(integer(&item, what)?);
        }
    } else if value.is_instance_of::<PyList>() || value.is_instance_of::<PyRange>() {
        for item in value.try_iter()? {
            numbers.0.push(integer(&item?, what)?);
        }
    } else {
        numbers.0.push(integer(value, what)?);
    }
    Ok(numbers)
}

pub fn shape(value: Any) -> Outcome<Shape> {
    integers(value, "a size")
}

/// Whether it is a list of pairs, of which one has a register or a scalar.
pub fn has_run_time_values(pattern: Any) -> bool {
    let pairs = pattern.extract::<Vec<[Bound<PyAny>; 2]>>();
    let is_run_time = |slot: &Bound<PyAny>| slot.hasattr("_is_run_time").unwrap_or(false);
    pairs.is_ok_and(|pairs| pairs.iter().flatten().any(is_run_time))
}

/// From a kernel's `[step, count]` pairs.
pub fn pattern(value: Any) -> Outcome<Axes> {
    let is_sequence =
        |value: Any| value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>();
    let malformed = || {
        refusal(format!(
            "`pattern` must be a list of [step, count] pairs, not {}",
            shown(value)
        ))
    };
    if !is_sequence(value) || value.is_empty()? {
        return Err(malformed());
    }
    let mut axes = Axes::new();
    for pair in value.try_iter()? {
        let pair = pair?;
        if !is_sequence(&pair) || pair.len()? != 2 {
            return Err(malformed());
        }
        let step = integer(&pair.get_item(0)?, "a size")?;
        axes.push(Axis::new(integer(&pair.get_item(1)?, "a size")?, step));
    }
    if axes.iter().any(|axis| axis.count < 1) {
        return Err(refusal(format!(
            "the counts of {} must be positive",
            shown(value)
        )));
    }
    Ok(axes)
}

/// From the package's own `(count, step)` pairs.
pub fn loops(pairs: Vec<(i64, i64)>) -> Axes {
    pairs
        .into_iter()
        .map(|(count, step)| Axis::new(count, step))
        .collect()
}

pub fn dtype(value: Any) -> Outcome<DType> {
    let names = names::get(value.py())?;
    let find = |value: Any| names.dtypes.iter().find(|(known, _)| known.is(value));
    let found = match find(value) {
        None => find(&names.as_dtype.bind(value.py()).call1((value,))?),
        found => found,
    };
    let found = found.ok_or_else(|| bug(format!("the tracer lacks the type {}", shown(value))))?;
    Ok(found.1)
}

pub fn memory(value: Any) -> Outcome<Memory> {
    let names = names::get(value.py())?;
    let find = |value: Any| names.memories.iter().position(|known| known.is(value));
    let position = match find(value) {
        None => find(&names.as_region.bind(value.py()).call1((value,))?),
        found => found,
    };
    let position = position.ok_or_else(|| bug(format!("{} is no memory", shown(value))))?;
    Ok(Memory::ALL[position])
}

fn plain_number(value: Any) -> PyResult<Option<Number>> {
    if let Ok(float) = value.cast::<PyFloat>() {
        return Ok(Some(Number::float(float.value())));
    }
    if !value.is_instance_of::<PyInt>() {
        return Ok(None);
    }
    Ok(Some(match value.extract() {
        Ok(integer) => Number::integer(integer),
        Err(_) => Number {
            value: match value.extract() {
                Ok(near) => near,
                Err(_) if value.gt(0)? => f64::INFINITY,
                Err(_) => f64::NEG_INFINITY,
            },
            low_bits: Some(value.bitand(u32::MAX)?.extract()?),
            kind: NumberKind::Integer,
        },
    }))
}

pub fn value<'a>(given: Any<'a, '_>) -> PyResult<Value<'a>> {
    if given.is_none() {
        return Ok(Value::None);
    }
    if let Some(number) = plain_number(given)? {
        return Ok(Value::Number(number));
    }
    if let Some(tensor) = as_tensor(given) {
        return Ok(Value::Tensor(tensor));
    }
    let plain = names::get(given.py())?
        .plain_number
        .bind(given.py())
        .call1((given,))?;
    Ok(match plain_number(&plain)? {
        Some(number) if number.kind == NumberKind::Float => Value::Number(Number {
            kind: NumberKind::NarrowFloat,
            ..number
        }),
        Some(number) => Value::Number(number),
        None => Value::Other(shown(given)),
    })
}

/// The name of the member that the parameter `name` has. With none `allowed`, all are.
pub fn choice(
    enumeration: fn(&'static Names) -> &'static Enumeration,
    name: &str,
    value: Any,
    allowed: &[&str],
) -> Outcome<&'static str> {
    let py = value.py();
    let names = names::get(py)?;
    let Enumeration { class, members } = enumeration(names);
    let find = |value: Any| {
        let (_, member) = members.iter().find(|(member, _)| member.is(value))?;
        (allowed.is_empty() || allowed.contains(&member.as_str())).then_some(member.as_str())
    };
    match find(value) {
        Some(member) => Ok(member),
        None => {
            let member = names
                .choice
                .bind(py)
                .call1((class, name, value, allowed.join(" ")))?;
            find(&member).ok_or_else(|| bug(format!("{} is not allowed", shown(&member))))
        }
    }
}

/// By its name in `nisa.engine`.
pub fn engine_named(name: &str) -> Option<Engine> {
    match name {
        "tensor" => Some(Engine::Pe),
        "scalar" => Some(Engine::Act),
        "gpsimd" => Some(Engine::Pool),
        "vector" => Some(Engine::Dve),
        "sync" => Some(Engine::Sp),
        _ => None,
    }
}

pub fn engine(value: Any, allowed: &[&str]) -> Outcome<Option<Engine>> {
    let name = optional(value, |value| {
        choice(|names| &names.engine, "engine", value, allowed)
    })?;
    Ok(name.and_then(engine_named))
}

/// By its name in `nisa.reduce_cmd`.
pub fn command_named(name: &str) -> Accumulate {
    match name {
        "reset" => Accumulate::Zero,
        "reduce" => Accumulate::Add,
        "reset_reduce" => Accumulate::ZeroAdd,
        "load_reduce" => Accumulate::LoadAdd,
        _ => Accumulate::Idle,
    }
}

/// The IR's name for the operator that the parameter `name` has. `table` has those that it may.
pub fn operator<'py>(
    name: &str,
    op: Any<'_, 'py>,
    table: &Bound<'py, PyDict>,
) -> Outcome<Bound<'py, PyString>> {
    let py = op.py();
    if let Ok(own) = op.getattr(intern!(py, "__name__"))
        && let Ok(Some(code)) = table.get_item(own)
        && let Ok(code) = code.cast_into::<PyString>()
        // These depend on the chip.
        && !code.to_str()?.starts_with("abs_")
    {
        return Ok(code);
    }
    let code = names::get(py)?.operator.bind(py).call1((name, op, table))?;
    Ok(code.cast_into().map_err(PyErr::from)?)
}

pub fn alu_op(code: &str) -> Outcome<AluOp> {
    let found = AluOp::ALL.iter().find(|op| op.name() == code);
    found
        .copied()
        .ok_or_else(|| bug(format!("the IR has no operator `{code}`")))
}

pub fn function(code: &str) -> Outcome<Function> {
    let found = Function::ALL
        .iter()
        .find(|function| function.name() == code);
    found
        .copied()
        .ok_or_else(|| bug(format!("the IR has no function `{code}`")))
}

pub fn step_operator(name: &str, op: Any, table: &Bound<PyDict>) -> Outcome<StepOperator> {
    match operator(name, op, table)?.to_str()? {
        "reciprocal" => Ok(StepOperator::Reciprocal),
        code => alu_op(code).map(StepOperator::Alu),
    }
}

/// The package's own form of a step: the IR's name for an operator, its operand, and whether that is
/// on the left.
pub type GivenStep<'py> = (Bound<'py, PyString>, Bound<'py, PyAny>, Bound<'py, PyAny>);

pub fn step<'a>((code, operand, is_reversed): &'a GivenStep) -> Outcome<AluStage<'a>> {
    Ok(AluStage {
        op: alu_op(code.to_str()?)?,
        operand: value(operand)?,
        is_reversed: is_reversed.is_truthy()?,
    })
}
