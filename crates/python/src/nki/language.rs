//! The functions of `nki.language` that are native throughout.

use opentrn_backend::ir::Bytes;
use opentrn_nki::types::{self, DType};
use opentrn_nki::{Memory, Tensor};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString, PyTuple};

use super::convert::{self, Any, alu_op, optional, shown, tensor, tile};
use super::tensor::NkiTensor;
use super::trace::{NkiInstruction, issuing, making, tracing};
use super::{Outcome, add_functions, refusal};

type Made = Outcome<NkiTensor>;

fn chosen_type(dtype: Option<Any>) -> Outcome<Option<DType>> {
    dtype.map(convert::dtype).transpose()
}

fn address(given: Any) -> Outcome<[i64; 2]> {
    if (given.is_instance_of::<PyTuple>() || given.is_instance_of::<PyList>())
        && let [partition, offset] = convert::integers(given, "an address")?[..]
    {
        return Ok([partition, offset]);
    }
    Err(refusal(format!(
        "an address is (partition, byte offset), not {}",
        shown(given)
    )))
}

#[pyfunction]
#[pyo3(signature = (shape, dtype, buffer = None, name = None, address = None))]
fn allocate(
    py: Python,
    shape: Any,
    dtype: Any,
    buffer: Option<Any>,
    name: Option<Any>,
    address: Option<Any>,
) -> Made {
    let shape = convert::shape(shape)?;
    let dtype = convert::dtype(dtype)?;
    let memory = buffer.map_or(Ok(Memory::Sbuf), convert::memory)?;
    let address = address.map(self::address).transpose()?;
    let text = name.map(|name| name.str()).transpose()?;
    let text = text.as_ref().map_or(Ok(""), |text| text.to_str())?;
    let tensor = tracing(py, |trace| {
        trace.allocate(&shape, dtype, memory, text, address)
    })?;
    Ok(match name.filter(|_| !text.is_empty()) {
        Some(name) => NkiTensor::named(tensor, name),
        None => tensor.into(),
    })
}

/// [`allocate`], which takes no memory by its name.
#[pyfunction]
fn ndarray(
    py: Python,
    shape: Any,
    dtype: Any,
    buffer: Option<Any>,
    name: Option<Any>,
    address: Option<Any>,
) -> Made {
    if let Some(text) = buffer.filter(|buffer| buffer.is_instance_of::<PyString>()) {
        return Err(refusal(format!(
            "`buffer` is the string {}, but must be nl.sbuf, nl.psum, nl.hbm, nl.private_hbm or \
             nl.shared_hbm",
            shown(text)
        )));
    }
    allocate(py, shape, dtype, buffer, name, address)
}

#[pyfunction]
fn constant(py: Python, shape: Any, dtype: Any, data: &[u8]) -> Made {
    let shape = convert::shape(shape)?;
    let dtype = convert::dtype(dtype)?;
    making(py, |trace| {
        trace.constant(&shape, dtype, Bytes::copy_from_slice(data))
    })
}

#[pyfunction]
fn load(py: Python, src: Any, dtype: Option<Any>) -> Made {
    let src = tensor("src", src)?;
    let dtype = chosen_type(dtype)?;
    making(py, |trace| trace.load(src, dtype))
}

#[pyfunction]
fn store(py: Python, dst: Any, value: Any) -> Outcome<()> {
    let dst = tensor("dst", dst)?;
    let value = tensor("value", value)?;
    tracing(py, |trace| trace.store(dst, value))
}

#[pyfunction]
fn assign(py: Python, dst: &NkiTensor, value: Any) -> Outcome<NkiInstruction> {
    let value = convert::value(value)?;
    issuing(py, |trace| trace.assign(&dst.tensor, &value))
}

#[pyfunction]
fn like(py: Python, x: Any, dtype: Option<Any>) -> Made {
    let x = tile("x", x)?;
    let dtype = chosen_type(dtype)?;
    making(py, |trace| trace.like(x, dtype))
}

#[pyfunction]
fn duplicate(py: Python, x: Any, dtype: Option<Any>) -> Made {
    let x = tile("x", x)?;
    let dtype = chosen_type(dtype)?;
    making(py, |trace| trace.duplicate(x, dtype))
}

#[pyfunction]
fn unary(py: Python, function: &str, x: Any, dtype: Option<Any>) -> Made {
    let function = convert::function(function)?;
    let x = tile("x", x)?;
    let dtype = chosen_type(dtype)?;
    making(py, |trace| trace.unary(function, x, dtype))
}

#[pyfunction]
#[pyo3(signature = (code, x, y, dtype = None, is_the_kernels = false))]
fn compute(
    py: Python,
    code: &str,
    x: Any,
    y: Any,
    dtype: Option<Any>,
    is_the_kernels: bool,
) -> Made {
    let op = alu_op(code)?;
    let x = convert::value(x)?;
    let y = convert::value(y)?;
    let dtype = chosen_type(dtype)?;
    making(py, |trace| {
        if is_the_kernels {
            trace.check_portable(op, &x, &y);
        }
        trace.compute(op, x, y, dtype)
    })
}

#[pyfunction]
fn reduction(py: Python, code: &str, x: Any, axis: Any, dtype: Any, keepdims: Any) -> Made {
    let op = alu_op(code)?;
    let x = tile("x", x)?;
    let axis = convert::integers(axis, "an axis")?;
    let dtype = optional(dtype, convert::dtype)?;
    let keepdims = keepdims.is_truthy()?;
    making(py, |trace| trace.reduction(op, x, &axis, dtype, keepdims))
}

#[pyfunction]
fn transposed(py: Python, x: Any, dtype: Option<Any>) -> Made {
    let x = tile("x", x)?;
    let dtype = chosen_type(dtype)?;
    making(py, |trace| trace.transposed(x, dtype))
}

#[pyfunction]
fn product(py: Python, x: Any, y: Any, transpose_x: Any) -> Made {
    let x = tile("x", x)?;
    let y = tile("y", y)?;
    let transpose_x = transpose_x.is_truthy()?;
    making(py, |trace| trace.product(x, y, transpose_x))
}

fn all<'a>(tiles: &'a [Bound<NkiTensor>]) -> Vec<&'a Tensor> {
    tiles.iter().map(|tile| &tile.get().tensor).collect()
}

#[pyfunction]
fn promoted(tiles: Vec<Bound<NkiTensor>>) -> Option<&'static str> {
    Tensor::promoted(&all(&tiles)).map(types::name)
}

#[pyfunction]
fn common_shape(tiles: Vec<Bound<NkiTensor>>) -> Outcome<Vec<i64>> {
    Ok(Tensor::common_shape(&all(&tiles))?.to_vec())
}

#[pyfunction]
fn spread(py: Python, x: &NkiTensor, shape: Any) -> Made {
    let shape = convert::shape(shape)?;
    making(py, |trace| {
        Ok(trace.spread(&x.tensor, &shape)?.into_owned())
    })
}

#[pyfunction]
fn stretched(py: Python, x: &NkiTensor, shape: Any) -> Made {
    let shape = convert::shape(shape)?;
    making(py, |trace| trace.stretched(&x.tensor, &shape))
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    add_functions!(module: allocate, ndarray, constant, load, store, assign, like, duplicate, unary);
    add_functions!(module: compute, reduction, transposed, product);
    add_functions!(module: promoted, common_shape, spread, stretched);
    Ok(())
}
