//! `Graph`: one computation that is being built.

use std::collections::BTreeMap;
use std::sync::Arc;

use opentrn_hlo::builder::{Builder, Value, operation};
use opentrn_hlo::{
    Alias, ArrayShape, ArrayValue, ComputationId, Emit, Literal, Metadata, Op, ParameterPart, Shape,
};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use super::arguments::{self, element_named, scalar};
use super::value::Array;
use super::{malformed, refused};

#[pyclass(frozen, module = "opentrn._native")]
pub struct Graph(pub Builder);

/// A finished computation, which the graphs of one module may call.
#[pyclass(frozen, name = "Computation", module = "opentrn._native")]
pub struct Callee {
    pub caller: Py<Graph>,
    pub id: ComputationId,
}

impl Callee {
    pub fn id_in(&self, builder: &Builder) -> PyResult<ComputationId> {
        match self.caller.get().0.shares_module_with(builder) {
            true => Ok(self.id),
            false => Err(malformed("a computation belongs to another module")),
        }
    }
}

type Arrays<'py> = Vec<Bound<'py, Array>>;

fn values<'a>(arrays: &'a [Bound<Array>]) -> Vec<Value<'a>> {
    arrays.iter().map(|array| array.get().value()).collect()
}

/// The arrays of a tuple, or the one array.
fn parts(graph: &Bound<Graph>, whole: Value) -> PyResult<Vec<Array>> {
    let builder = &graph.get().0;
    let parts = builder.parts(builder.value(whole.id())).into_iter();
    parts.map(|part| Array::new(graph, part)).collect()
}

fn nested<'py>(graph: &Bound<'py, Graph>) -> PyResult<Bound<'py, Graph>> {
    Bound::new(graph.py(), Graph(graph.get().0.nested()))
}

/// Ends a computation with what a Python function returned: an array, or several as a tuple.
fn finish(graph: &Graph, name: &str, returned: &Bound<PyAny>) -> PyResult<ComputationId> {
    let builder = &graph.0;
    match returned.cast::<Array>() {
        Ok(array) => builder.finish(name, array.get().value()),
        Err(_) => {
            let arrays: Arrays = returned.extract()?;
            let root = builder.tuple(&values(&arrays));
            root.and_then(|root| builder.finish(name, root))
        }
    }
    .map_err(refused)
}

/// The computation that calls `function` with its graph and the parts of a tuple, and the shape of
/// its result.
fn on_tuple(
    caller: &Bound<Graph>,
    name: &str,
    function: &Bound<PyAny>,
    tuple: Value,
) -> PyResult<(ComputationId, Shape)> {
    let py = caller.py();
    let graph = nested(caller)?;
    let mut arguments = vec![graph.clone().into_any()];
    for part in parts(&graph, graph.get().0.parameter(tuple.shape().clone()))? {
        arguments.push(Bound::new(py, part)?.into_any());
    }
    let returned = function.call1(PyTuple::new(py, arguments)?)?;
    let id = finish(graph.get(), name, &returned)?;
    Ok((id, graph.get().0.result_of(id)))
}

#[pymethods]
impl Graph {
    #[new]
    fn new() -> Self {
        Self(Builder::default())
    }

    fn __len__(&self) -> usize {
        self.0.instruction_count()
    }

    fn __bool__(&self) -> bool {
        true
    }

    #[getter]
    fn parameters(&self) -> usize {
        self.0.parameter_count()
    }

    /// Starts the name of each instruction that follows.
    #[setter]
    fn set_prefix(&self, name: &str) {
        self.0.set_name(name);
    }

    /// Says where the instructions that follow come from.
    fn locate(&self, name: &str, operation: String, file: &Bound<PyString>, line: u32) {
        self.0.set_name(name);
        self.0.set_metadata(Some(Arc::new(Metadata {
            op_name: operation,
            source_file: file.to_string_lossy().into_owned(),
            source_line: line,
            ..Metadata::default()
        })));
    }

    fn parameter(slf: &Bound<Self>, element: &str, shape: Vec<usize>) -> PyResult<Array> {
        let shape = Shape::array(element_named(element)?, shape);
        Array::new(slf, slf.get().0.parameter(shape))
    }

    #[pyo3(signature = (value, element, shape=Vec::new()))]
    fn full(
        slf: &Bound<Self>,
        value: &Bound<PyAny>,
        element: &str,
        shape: Vec<usize>,
    ) -> PyResult<Array> {
        let builder = &slf.get().0;
        let scalar = builder.constant(scalar(value, element_named(element)?)?);
        Array::new(slf, scalar.broadcast(&shape, &[]))
    }

    /// `data` has the elements in row-major order.
    fn constant(
        slf: &Bound<Self>,
        element: &str,
        shape: Vec<usize>,
        data: &[u8],
    ) -> PyResult<Array> {
        let builder = &slf.get().0;
        let shape = ArrayShape::new(element_named(element)?, shape);
        if data.len() != shape.bytes() {
            return Err(malformed(format!("{} bytes are no {shape}", data.len())));
        }
        Array::new(slf, builder.constant(Literal::from_slice(shape, data)))
    }

    #[pyo3(signature = (shape, dimension, element="s32"))]
    fn iota(
        slf: &Bound<Self>,
        shape: Vec<usize>,
        dimension: usize,
        element: &str,
    ) -> PyResult<Array> {
        let builder = &slf.get().0;
        let counts = builder.iota(element_named(element)?, &shape, dimension);
        Array::new(slf, counts)
    }

    /// Any operation that gives an array, by XLA's names. With no `shape`, that is inferred.
    #[pyo3(signature = (op, element, shape, /, *operands, **attributes))]
    fn emit<'py>(
        slf: &Bound<'py, Self>,
        op: &str,
        element: &str,
        shape: Option<Vec<usize>>,
        operands: &Bound<'py, PyTuple>,
        attributes: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Array> {
        let builder = &slf.get().0;
        let arrays: Arrays = operands.extract()?;
        let operands = values(&arrays);
        let is_given = shape.is_some();
        let first = || operands.first().map(|x| x.array_shape().dims.clone());
        let dims = shape.or_else(first).unwrap_or_default();
        let shape = Shape::array(element_named(element)?, dims);
        let attributes = arguments::attributes(builder, attributes)?;
        let added = operation(op, &shape, &attributes).and_then(|op| match is_given {
            true => builder.add(op, &shape, &operands),
            false => builder.infer(op, &shape, &operands),
        });
        Array::new(slf, added.map_err(refused)?)
    }

    /// Any operation that gives a tuple of arrays, each of `parts` being an element type and a
    /// shape. With no `parts`, they are inferred.
    #[pyo3(signature = (op, parts, /, *operands, **attributes))]
    fn emit_tuple<'py>(
        slf: &Bound<'py, Self>,
        op: &str,
        parts: Option<Vec<(String, Vec<usize>)>>,
        operands: &Bound<'py, PyTuple>,
        attributes: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Vec<Array>> {
        let builder = &slf.get().0;
        let arrays: Arrays = operands.extract()?;
        let operands = values(&arrays);
        let is_given = parts.is_some();
        let shape = Shape::Tuple(match parts {
            Some(parts) => parts
                .into_iter()
                .map(|(element, dims)| Ok(Shape::array(element_named(&element)?, dims)))
                .collect::<PyResult<_>>()?,
            None => operands.iter().map(|x| x.shape().clone()).collect(),
        });
        let attributes = arguments::attributes(builder, attributes)?;
        let added = operation(op, &shape, &attributes).and_then(|op| match is_given {
            true => builder.add(op, &shape, &operands),
            false => builder.infer(op, &shape, &operands),
        });
        self::parts(slf, added.map_err(refused)?)
    }

    /// Adds a function of scalars to the module.
    #[pyo3(signature = (combine, *elements))]
    fn computation(
        slf: &Bound<Self>,
        combine: &Bound<PyAny>,
        elements: &Bound<PyTuple>,
    ) -> PyResult<Callee> {
        let graph = nested(slf)?;
        let mut scalars = Vec::new();
        for element in elements.extract::<Vec<String>>()? {
            scalars.push(Self::parameter(&graph, &element, Vec::new())?);
        }
        let returned = combine.call1(PyTuple::new(slf.py(), scalars)?)?;
        Ok(Callee {
            caller: slf.clone().unbind(),
            id: finish(graph.get(), "scalar", &returned)?,
        })
    }

    /// Each branch is called with a graph of its own and its view of `operands`. A `pred` selects
    /// the first when it is true.
    fn conditional<'py>(
        slf: &Bound<'py, Self>,
        selector: &Bound<'py, Array>,
        branches: Vec<Bound<'py, PyAny>>,
        operands: Arrays<'py>,
    ) -> PyResult<Vec<Array>> {
        let builder = &slf.get().0;
        let argument = builder.tuple(&values(&operands)).map_err(refused)?;
        let mut operands = vec![selector.get().value()];
        let mut ids = Vec::new();
        let mut shape = Shape::Token;
        for branch in &branches {
            let (id, result) = on_tuple(slf, "branch", branch, argument)?;
            operands.push(argument);
            ids.push(id);
            shape = result;
        }
        let chosen = builder.add(Op::Conditional { branches: ids }, &shape, &operands);
        parts(slf, chosen.map_err(refused)?)
    }

    /// Both functions are called with a graph of their own and their view of `state`.
    fn while_loop<'py>(
        slf: &Bound<'py, Self>,
        condition: &Bound<'py, PyAny>,
        body: &Bound<'py, PyAny>,
        state: Arrays<'py>,
    ) -> PyResult<Vec<Array>> {
        let builder = &slf.get().0;
        let state = builder.tuple(&values(&state)).map_err(refused)?;
        let op = Op::While {
            condition: on_tuple(slf, "condition", condition, state)?.0,
            body: on_tuple(slf, "body", body, state)?.0,
        };
        let last = builder.add(op, state.shape(), &[state]);
        parts(slf, last.map_err(refused)?)
    }

    /// The module so far. `aliases` has, by a result's position, the parameter that it replaces.
    #[pyo3(signature = (name, results, aliases=None))]
    fn text(
        &self,
        name: &str,
        results: Arrays,
        aliases: Option<BTreeMap<usize, usize>>,
    ) -> PyResult<String> {
        let mut module = self.0.module(name, &values(&results)).map_err(refused)?;
        for (result, number) in aliases.unwrap_or_default() {
            module.aliases.push(Alias {
                output: vec![result],
                parameter: ParameterPart {
                    number,
                    path: Vec::new(),
                },
                must_alias: true,
            });
        }
        Ok(module.to_string())
    }
}
