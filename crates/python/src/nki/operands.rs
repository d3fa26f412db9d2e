//! What an instruction that is written in Python is made of: temporary tiles, fitted operands,
//! transfers, and a statement by the name of its row in the IR.

use std::borrow::Cow;

use opentrn_backend::ir::{FieldValue, Op, Region, Scalar, View};
use opentrn_nki::types::DType;
use opentrn_nki::{Refusal, Tensor};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::convert::{self, Any, bug, engine_named, optional, shown};
use super::tensor::NkiTensor;
use super::trace::{NkiInstruction, consulting, issuing, making, tracing};
use super::{Outcome, add_functions};

/// A value for a field of `emit`.
#[pyclass(frozen, module = "opentrn.nki._core")]
struct Operand(FieldValue);

impl From<Region> for Operand {
    fn from(region: Region) -> Operand {
        Operand(FieldValue::View(region))
    }
}

impl From<View> for Operand {
    fn from(view: View) -> Operand {
        Region::from(view).into()
    }
}

fn field_value(value: Any) -> Outcome<FieldValue> {
    if let Ok(operand) = value.cast::<Operand>() {
        Ok(operand.get().0.clone())
    } else if let Ok(name) = value.cast::<PyString>() {
        Ok(FieldValue::Name(name.to_str()?.into()))
    } else if value.hasattr(pyo3::intern!(value.py(), "__index__"))? {
        Ok(FieldValue::Integer(convert::integer(value, "a number")?))
    } else if let Ok(items) = value.try_iter() {
        let items = items.map(|item| field_value(&item?));
        Ok(FieldValue::List(items.collect::<Outcome<_>>()?))
    } else {
        Err(bug(format!("{} is no value of a field", shown(value))))
    }
}

/// The operation, or why a value does not suit its field.
fn operation(name: &str, fields: Option<&Bound<PyDict>>) -> Outcome<Result<Op, String>> {
    let mut op = Op::named(name).ok_or_else(|| bug(format!("the IR has no `{name}`")))?;
    for (field, value) in fields
        .into_iter()
        .flatten()
        .filter(|(_, value)| !value.is_none())
    {
        let field = field.cast::<PyString>().map_err(PyErr::from)?.to_str()?;
        if let Err(why) = op.assign(field, field_value(&value)?) {
            return Ok(Err(format!("`{field}` of `{name}`: {why}")));
        }
    }
    Ok(Ok(op))
}

#[pyfunction]
#[pyo3(signature = (name, /, on = "unknown", **fields))]
fn emit(
    py: Python,
    name: &str,
    on: &str,
    fields: Option<&Bound<PyDict>>,
) -> Outcome<NkiInstruction> {
    let op = operation(name, fields)?.map_err(bug)?;
    issuing(py, |trace| trace.emit(op, engine_named(on)))
}

#[pyfunction]
#[pyo3(signature = (name, /, **fields))]
fn emit_verified(
    py: Python,
    name: &str,
    fields: Option<&Bound<PyDict>>,
) -> Outcome<NkiInstruction> {
    let op = operation(name, fields)?.map_err(Refusal)?;
    issuing(py, |trace| trace.emit_verified(op, None))
}

#[pyfunction]
fn source(py: Python, tile: &NkiTensor, most_loops: usize) -> Outcome<Operand> {
    // Most tiles are taken as they are, which needs no line of the kernel.
    let fit = |trace: &mut opentrn_nki::Trace| trace.source(&tile.tensor, most_loops);
    match tile.tensor.is_walkable(most_loops) {
        true => consulting(py, fit),
        false => tracing(py, fit),
    }
    .map(Operand::from)
}

#[pyfunction]
fn sources(
    py: Python,
    a: &NkiTensor,
    b: &NkiTensor,
    most_loops: usize,
) -> Outcome<(Operand, Operand)> {
    let [a, b] = tracing(py, |trace| trace.sources(&a.tensor, &b.tensor, most_loops))?;
    Ok((a.into(), b.into()))
}

#[pyfunction]
#[pyo3(signature = (tile, most_loops, keeps = false))]
fn target(py: Python, tile: &NkiTensor, most_loops: usize, keeps: bool) -> Outcome<Operand> {
    let fit = |trace: &mut opentrn_nki::Trace| match keeps {
        true => trace.updated(&tile.tensor, most_loops),
        false => trace.target(&tile.tensor, most_loops),
    };
    match tile.tensor.is_walkable(most_loops) {
        true => consulting(py, fit),
        false => tracing(py, fit),
    }
    .map(Operand::from)
}

#[pyfunction]
fn total(py: Python, name: &str, tile: Any, like: &NkiTensor) -> Outcome<Option<Operand>> {
    let Some(tile) = optional(tile, |given| convert::tile(name, given))? else {
        return Ok(None);
    };
    Ok(tracing(py, |trace| trace.total(name, Some(tile), &like.tensor))?.map(Operand::from))
}

#[pyfunction]
#[pyo3(signature = (name, value, like, any_type = false))]
fn scalar(
    py: Python,
    name: &str,
    value: Any,
    like: &NkiTensor,
    any_type: bool,
) -> Outcome<Operand> {
    let value = convert::value(value)?;
    let dtype = (!any_type).then_some(DType::F32);
    let fit = |trace: &mut opentrn_nki::Trace| trace.scalar(name, &value, &like.tensor, dtype);
    let scalar = match value.tensor() {
        None => consulting(py, fit)?,
        Some(_) => tracing(py, fit)?,
    };
    Ok(match scalar {
        Scalar::Immediate(word) => Operand(FieldValue::Integer(word.0.into())),
        Scalar::Column(column) => column.region(0, []).into(),
    })
}

#[pyfunction]
fn float_bits(value: Any) -> Outcome<u32> {
    let number = convert::value(value)?.number();
    let refused = || super::refusal(format!("expected a number, not {}", shown(value)));
    Ok(number.ok_or_else(refused)?.as_fp32().0)
}

#[pyfunction]
fn as_loops(pattern: Any) -> Outcome<Vec<(i64, i64)>> {
    let axes = convert::pattern(pattern)?;
    Ok(axes.iter().map(|axis| (axis.count, axis.step)).collect())
}

#[pyfunction]
fn countable(loops: Vec<(i64, i64)>) -> Option<Vec<(i64, i64)>> {
    let axes = opentrn_nki::countable(&convert::loops(loops))?;
    Some(axes.iter().map(|axis| (axis.count, axis.step)).collect())
}

#[pyfunction]
fn walk(py: Python, tensor: &NkiTensor, loops: Vec<(i64, i64)>) -> Outcome<Operand> {
    consulting(py, |trace| {
        trace.region(&tensor.tensor, &convert::loops(loops))
    })
    .map(Operand::from)
}

#[pyfunction]
#[pyo3(signature = (shape, dtype = None, first_partition = 0))]
fn tile(py: Python, shape: Any, dtype: Option<Any>, first_partition: i64) -> Outcome<NkiTensor> {
    let shape = convert::shape(shape)?;
    let dtype = dtype.map_or(Ok(DType::F32), convert::dtype)?;
    making(py, |trace| trace.tile(&shape, dtype, first_partition))
}

#[pyfunction]
#[pyo3(signature = (tile, dtype = None, partition = None))]
fn copied(
    py: Python,
    tile: &NkiTensor,
    dtype: Option<Any>,
    partition: Option<i64>,
) -> Outcome<NkiTensor> {
    let dtype = dtype.map(convert::dtype).transpose()?;
    making(py, |trace| trace.copied(&tile.tensor, dtype, partition))
}

#[pyfunction]
fn packed(py: Python, tile: &NkiTensor) -> Outcome<NkiTensor> {
    making(py, |trace| trace.packed(&tile.tensor).map(Cow::into_owned))
}

#[pyfunction]
fn gather(py: Python, tile: &NkiTensor, group: i64) -> Outcome<NkiTensor> {
    making(py, |trace| {
        trace.gather(&tile.tensor, group).map(Cow::into_owned)
    })
}

#[pyfunction]
fn widened(py: Python, tile: &NkiTensor, rows: i64, first: i64) -> Outcome<NkiTensor> {
    consulting(py, |trace| trace.widened(&tile.tensor, rows, first)).map(NkiTensor::from)
}

#[pyfunction]
fn word(py: Python, value: Any) -> Outcome<NkiTensor> {
    let value =
        convert::run_time_value(value)?.ok_or_else(|| bug("it is no run-time value".into()))?;
    making(py, |trace| trace.word(&value))
}

#[pyfunction]
fn copy(py: Python, dst: &NkiTensor, src: &NkiTensor) -> Outcome<NkiInstruction> {
    issuing(py, |trace| trace.copy(&dst.tensor, &src.tensor, None))
}

#[pyfunction]
#[pyo3(signature = (dst, src, skip = false))]
fn transfer(py: Python, dst: &NkiTensor, src: &NkiTensor, skip: bool) -> Outcome<NkiInstruction> {
    issuing(py, |trace| match skip {
        true => trace.transfer_within_bounds(&dst.tensor, &src.tensor),
        false => trace.transfer(&dst.tensor, &src.tensor),
    })
}

#[pyfunction]
fn transfer_transposed(py: Python, dst: &NkiTensor, src: &NkiTensor) -> Outcome<NkiInstruction> {
    issuing(py, |trace| {
        trace.transfer_transposed(&dst.tensor, &src.tensor, false)
    })
}

#[pyfunction]
fn add_indexed(
    py: Python,
    dst: &NkiTensor,
    src: &NkiTensor,
    skip: bool,
) -> Outcome<NkiInstruction> {
    issuing(py, |trace| {
        trace.add_indexed(&dst.tensor, &src.tensor, skip)
    })
}

#[pyfunction]
fn add_up(py: Python, dst: &NkiTensor, sources: Vec<Bound<NkiTensor>>) -> Outcome<NkiInstruction> {
    let sources: Vec<&Tensor> = sources.iter().map(|each| &each.get().tensor).collect();
    issuing(py, |trace| trace.add_up(&dst.tensor, &sources))
}

#[pyfunction]
#[pyo3(signature = (tensor, region, is_read = true))]
fn as_one_run<'py>(
    tensor: &Bound<'py, NkiTensor>,
    region: Any,
    is_read: bool,
) -> Outcome<Bound<'py, NkiTensor>> {
    let py = tensor.py();
    let memory = convert::memory(region)?;
    Ok(
        match tracing(py, |trace| {
            trace.as_one_run(&tensor.get().tensor, memory, is_read)
        })? {
            Cow::Borrowed(_) => tensor.clone(),
            Cow::Owned(stand_in) => Bound::new(py, NkiTensor::from(stand_in))?,
        },
    )
}

#[pyfunction]
fn note_written(py: Python, tensor: &NkiTensor) -> Outcome<()> {
    consulting(py, |trace| trace.note_written(&tensor.tensor))
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Operand>()?;
    add_functions!(module: emit, emit_verified, source, sources, target, total, scalar, float_bits, walk);
    add_functions!(module: as_loops, countable, tile, copied, packed, gather, widened, word, copy);
    add_functions!(module: transfer, transfer_transposed, add_indexed, add_up, as_one_run, note_written);
    Ok(())
}
