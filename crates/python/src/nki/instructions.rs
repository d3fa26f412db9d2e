//! The instructions of `nki.isa` that are native throughout, with their arguments as the kernel gave
//! them, and the parts of them from which Python composes others.
#![allow(clippy::too_many_arguments, reason = "they are NKI's")]

use opentrn_nki::{
    Activation, AluStage, Descriptors, DmaOptions, MatmulOptions, Mode, Shape, Tiling, Value,
};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use super::convert::{
    self, Any, GivenStep, alu_op, choice, engine_named, operator, optional, step_operator, tensor,
    tile,
};
use super::tensor::NkiTensor;
use super::trace::{NkiInstruction, consulting, issuing, making};
use super::{Outcome, add_functions, refusal};

type Issued = Outcome<NkiInstruction>;
/// The operators that a parameter may have: the IR's name for each of `nl`'s.
type Table<'a, 'py> = &'a Bound<'py, PyDict>;

fn dma_options(oob_mode: Any, dge_mode: Any) -> Outcome<DmaOptions> {
    let mode = optional(dge_mode, |mode| {
        choice(|names| &names.dge_mode, "dge_mode", mode, &[])
    })?;
    Ok(DmaOptions {
        descriptors: match mode {
            Some("swdge") => Descriptors::Software,
            Some("hwdge") => Descriptors::Hardware,
            Some("none") => Descriptors::Static,
            _ => Descriptors::Unknown,
        },
        skip: choice(|names| &names.oob_mode, "oob_mode", oob_mode, &[])? == "skip",
        engine: None,
    })
}

#[pyfunction]
fn dma_copy(py: Python, dst: Any, src: Any, oob_mode: Any, dge_mode: Any, engine: Any) -> Issued {
    let dst = tensor("dst", dst)?;
    let src = tensor("src", src)?;
    let options = DmaOptions {
        engine: convert::engine(engine, &["unknown", "sync", "scalar"])?,
        ..dma_options(oob_mode, dge_mode)?
    };
    issuing(py, |trace| trace.dma_copy(dst, src, options))
}

#[pyfunction]
fn dma_transpose(
    py: Python,
    dst: Any,
    src: Any,
    axes: Any,
    oob_mode: Any,
    dge_mode: Any,
) -> Issued {
    let dst = tensor("dst", dst)?;
    let src = tensor("src", src)?;
    let axes = optional(axes, |axes| convert::integers(axes, "an axis"))?;
    let options = dma_options(oob_mode, dge_mode)?;
    issuing(py, |trace| {
        trace.dma_transpose(dst, src, axes.as_ref(), options)
    })
}

#[pyfunction]
fn tensor_copy(py: Python, dst: Any, src: Any, engine: Any) -> Issued {
    let engine = convert::engine(engine, &["unknown", "vector", "scalar", "gpsimd"])?;
    let dst = tile("dst", dst)?;
    let src = tile("src", src)?;
    issuing(py, |trace| trace.tensor_copy(dst, src, engine))
}

#[pyfunction]
fn memset(py: Python, dst: Any, value: Any, engine: Any) -> Issued {
    let dst = tensor("dst", dst)?;
    let value = convert::value(value)?;
    let engine = convert::engine(engine, &["unknown", "vector", "gpsimd"])?;
    issuing(py, |trace| trace.memset(dst, &value, engine))
}

#[pyfunction]
fn shuffle(py: Python, dst: &NkiTensor, src: &NkiTensor, selectors: [u8; 32]) -> Issued {
    issuing(py, |trace| {
        trace.shuffle(&dst.tensor, &src.tensor, selectors)
    })
}

#[pyfunction]
fn tensor_tensor(
    py: Python,
    dst: Any,
    data1: Any,
    data2: Any,
    op: Any,
    table: Table,
    engine: Any,
) -> Issued {
    let op = alu_op(operator("op", op, table)?.to_str()?)?;
    let engine = convert::engine(engine, &["unknown", "vector", "gpsimd"])?;
    let dst = tile("dst", dst)?;
    let data1 = tile("data1", data1)?;
    let data2 = tile("data2", data2)?;
    issuing(py, |trace| {
        trace.tensor_tensor(dst, data1, data2, op, engine)
    })
}

#[pyfunction]
fn combine(py: Python, dst: &NkiTensor, a: &NkiTensor, b: &NkiTensor, code: &str) -> Issued {
    let op = alu_op(code)?;
    issuing(py, |trace| {
        trace.combine(&dst.tensor, &a.tensor, &b.tensor, op, None)
    })
}

#[pyfunction]
fn tensor_scalar(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any,
    reverse0: Any,
    op1: Any,
    operand1: Any,
    reverse1: Any,
    table: Table,
    engine: Any,
) -> Issued {
    let py = dst.py();
    let engine = convert::engine(engine, &["unknown", "vector", "scalar", "gpsimd"])?;
    let dst = tile("dst", dst)?;
    let data = tile("data", data)?;
    if op1.is_none() && !operand1.is_none() {
        return Err(refusal("`operand1` must be None where there is no `op1`"));
    }
    let op0 = step_operator("op0", op0, table)?;
    let op1 = optional(op1, |op| step_operator("op1", op, table))?;
    let operand0 = convert::value(operand0)?;
    let operand1 = convert::value(operand1)?;
    let reverse0 = reverse0.is_truthy()?;
    let reverse1 = reverse1.is_truthy()?;
    issuing(py, |trace| {
        let first = trace.step("op0", op0, operand0, reverse0)?;
        let second = op1.map_or(Ok(AluStage::none()), |op| {
            trace.step("op1", op, operand1, reverse1)
        })?;
        trace.tensor_scalar(dst, data, first, second, engine)
    })
}

/// The step that a kernel asks for, in the form of [`GivenStep`].
#[pyfunction]
fn step<'py>(
    name: &str,
    op: Any,
    operand: Any<'_, 'py>,
    table: Table,
) -> Outcome<(&'static str, Bound<'py, PyAny>, bool)> {
    let py = operand.py();
    let operator = step_operator(name, op, table)?;
    let given = convert::value(operand)?;
    let step = consulting(py, |trace| trace.step(name, operator, given, false))?;
    let operand = match step.operand {
        Value::Number(number) => number.value.into_bound_py_any(py)?,
        _ => operand.clone(),
    };
    Ok((step.op.name(), operand, step.is_reversed))
}

#[pyfunction]
#[pyo3(signature = (dst, data, first, second = None, engine = "unknown"))]
fn apply(
    py: Python,
    dst: &NkiTensor,
    data: &NkiTensor,
    first: GivenStep,
    second: Option<GivenStep>,
    engine: &str,
) -> Issued {
    let first = convert::step(&first)?;
    let second = second
        .as_ref()
        .map_or(Ok(AluStage::none()), convert::step)?;
    issuing(py, |trace| {
        trace.apply(
            &dst.tensor,
            &data.tensor,
            first,
            second,
            engine_named(engine),
        )
    })
}

#[pyfunction]
fn apply_exactly(py: Python, dst: &NkiTensor, data: &NkiTensor, step: GivenStep) -> Issued {
    let step = convert::step(&step)?;
    issuing(py, |trace| {
        trace.apply_exactly(&dst.tensor, &data.tensor, [&step, &AluStage::none()])
    })
}

#[pyfunction]
fn scalar_tensor_tensor(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any,
    op1: Any,
    operand1: Any,
    reverse0: Any,
    reverse1: Any,
    table: Table,
) -> Issued {
    let py = dst.py();
    let dst = tile("dst", dst)?;
    let data = tile("data", data)?;
    let operand1 = tile("operand1", operand1)?;
    let first = AluStage {
        op: alu_op(operator("op0", op0, table)?.to_str()?)?,
        operand: convert::value(operand0)?,
        is_reversed: reverse0.is_truthy()?,
    };
    let second = AluStage {
        op: alu_op(operator("op1", op1, table)?.to_str()?)?,
        operand: Value::None,
        is_reversed: reverse1.is_truthy()?,
    };
    issuing(py, |trace| {
        trace.scalar_tensor_tensor(dst, data, first, operand1, second)
    })
}

#[pyfunction]
#[pyo3(signature = (dst, a, first, b, second, is_scan = false))]
fn three_operands(
    py: Python,
    dst: &NkiTensor,
    a: &NkiTensor,
    first: GivenStep,
    b: &NkiTensor,
    second: GivenStep,
    is_scan: bool,
) -> Issued {
    let first = convert::step(&first)?;
    let second = convert::step(&second)?;
    issuing(py, |trace| {
        trace.three_operands(is_scan, &dst.tensor, &a.tensor, first, &b.tensor, second)
    })
}

#[pyfunction]
fn reciprocal(py: Python, dst: Any, data: Any) -> Issued {
    let dst = tile("dst", dst)?;
    let data = tile("data", data)?;
    issuing(py, |trace| trace.reciprocal(dst, data))
}

#[pyfunction]
fn activation(
    dst: Any,
    op: Any,
    table: Table,
    data: Any,
    bias: Any,
    scale: Any,
    reduce_res: Any,
    reduce_cmd: Any,
) -> Issued {
    let py = dst.py();
    let function = convert::function(operator("op", op, table)?.to_str()?)?;
    let dst = tile("dst", dst)?;
    let data = tile("data", data)?;
    let allowed = ["idle", "reset", "reduce", "reset_reduce"];
    let command = choice(
        |names| &names.reduce_cmd,
        "reduce_cmd",
        reduce_cmd,
        &allowed,
    )?;
    let given = Activation {
        function,
        scale: convert::value(scale)?,
        bias: convert::value(bias)?,
        accumulate: convert::command_named(command),
        total: optional(reduce_res, |total| tile("reduce_res", total))?,
    };
    issuing(py, |trace| trace.activation(dst, data, given))
}

#[pyfunction]
#[pyo3(signature = (dst, function, data, scale = None, bias = None, command = "idle", result = None))]
fn activate(
    dst: &Bound<NkiTensor>,
    function: &str,
    data: &NkiTensor,
    scale: Option<Any>,
    bias: Option<Any>,
    command: &str,
    result: Option<Any>,
) -> Issued {
    let activation = Activation {
        function: convert::function(function)?,
        scale: scale.map_or(Ok(Value::float(1.0)), convert::value)?,
        bias: bias.map_or(Ok(Value::float(0.0)), convert::value)?,
        accumulate: convert::command_named(command),
        total: result.map(|total| tile("reduce_res", total)).transpose()?,
    };
    issuing(dst.py(), |trace| {
        trace.activate(&dst.get().tensor, &data.tensor, &activation)
    })
}

/// The IR's name for the member of `nisa.reduce_cmd` that has this name.
#[pyfunction]
fn accumulator_code(command: &str) -> &'static str {
    convert::command_named(command).name()
}

#[pyfunction]
fn tensor_reduce(
    py: Python,
    dst: Any,
    op: Any,
    table: Table,
    data: Any,
    axis: Any,
    negate: Any,
) -> Issued {
    let op = alu_op(operator("op", op, table)?.to_str()?)?;
    let dst = tile("dst", dst)?;
    let data = tile("data", data)?;
    let axis = convert::integers(axis, "an axis")?;
    let negate = negate.is_truthy()?;
    issuing(py, |trace| {
        trace.tensor_reduce(dst, op, data, &axis, negate)
    })
}

#[pyfunction]
fn fold_innermost(
    py: Python,
    dst: &NkiTensor,
    data: &NkiTensor,
    code: &str,
    count: usize,
) -> Issued {
    let op = alu_op(code)?;
    issuing(py, |trace| {
        trace.fold_innermost(&dst.tensor, &data.tensor, op, count, false)
    })
}

fn tiling(position: Any, size: Any) -> Outcome<Tiling> {
    let pair = |given: Any| match given.is_truthy()? {
        true => convert::shape(given),
        false => Ok(Shape::default()),
    };
    Ok(Tiling {
        position: pair(position)?,
        size: pair(size)?,
    })
}

fn accumulates(accumulate: Any) -> Outcome<Option<bool>> {
    // Earlier releases of NKI had `tile_position` in this position.
    if accumulate.is_instance_of::<PyTuple>() || accumulate.is_instance_of::<PyList>() {
        return Err(refusal(format!(
            "`accumulate` must be True, False or None, not {}; give `tile_position` by keyword",
            convert::shown(accumulate)
        )));
    }
    optional(accumulate, |given| Ok(given.is_truthy()?))
}

#[pyfunction]
fn nc_matmul(
    dst: Any,
    stationary: Any,
    moving: Any,
    is_transpose: Any,
    accumulate: Any,
    tile_position: Any,
    tile_size: Any,
    perf_mode: Any,
) -> Issued {
    let py = dst.py();
    let dst = tile("dst", dst)?;
    let stationary = tile("stationary", stationary)?;
    let moving = tile("moving", moving)?;
    let mode = || choice(|names| &names.perf_mode, "perf_mode", perf_mode, &[]);
    let options = MatmulOptions {
        is_transpose: is_transpose.is_truthy()?,
        accumulate: accumulates(accumulate)?,
        double_row: perf_mode.is_truthy()? && mode()? == "double_row",
        tiling: tiling(tile_position, tile_size)?,
    };
    issuing(py, |trace| {
        trace.nc_matmul(dst, stationary, moving, &options)
    })
}

#[pyfunction]
fn check_product(
    py: Python,
    dst: &NkiTensor,
    stationary: &NkiTensor,
    moving: &NkiTensor,
    position: Any,
    size: Any,
) -> Outcome<()> {
    let tiling = tiling(position, size)?;
    let sources = [&stationary.tensor, &moving.tensor];
    consulting(py, |trace| {
        trace.check_product(&dst.tensor, sources, 1, &tiling)
    })
}

#[pyfunction]
fn multiply_scaled(
    py: Python,
    dst: &NkiTensor,
    stationary: &NkiTensor,
    moving: &NkiTensor,
    stationary_scales: &NkiTensor,
    moving_scales: &NkiTensor,
    accumulate: Any,
) -> Issued {
    let accumulate = accumulates(accumulate)?;
    let sources = [&stationary.tensor, &moving.tensor];
    let mode = Mode::Scaled([&stationary_scales.tensor, &moving_scales.tensor]);
    issuing(py, |trace| {
        trace.multiply(&dst.tensor, sources, accumulate, mode)
    })
}

#[pyfunction]
fn nc_transpose(py: Python, dst: Any, data: Any, engine: Any) -> Issued {
    let engine = convert::engine(engine, &["unknown", "tensor", "vector"])?;
    let dst = tile("dst", dst)?;
    let data = tile("data", data)?;
    issuing(py, |trace| trace.nc_transpose(dst, data, engine))
}

#[pyfunction]
fn identity(py: Python, dtype: Any) -> Outcome<NkiTensor> {
    let dtype = convert::dtype(dtype)?;
    making(py, |trace| trace.identity(dtype))
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    add_functions!(module: dma_copy, dma_transpose, tensor_copy, memset, shuffle, tensor_tensor, combine);
    add_functions!(module: tensor_scalar, step, apply, apply_exactly, scalar_tensor_tensor, three_operands);
    add_functions!(module: reciprocal, activation, activate, accumulator_code, tensor_reduce, fold_innermost);
    add_functions!(module: nc_matmul, check_product, multiply_scaled, nc_transpose, identity);
    Ok(())
}
