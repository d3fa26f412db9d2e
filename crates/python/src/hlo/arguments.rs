//! Python's values as the builder takes them.

use opentrn_hlo::builder::{AttributeValue, Builder};
use opentrn_hlo::{ArrayShape, ElementType, Literal};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyComplexMethods, PyDict, PyFloat, PyString};

use super::graph::Callee;
use super::malformed;

/// The deepest attribute is a window, whose `pad` holds a pair for each dimension.
const ATTRIBUTE_DEPTH: usize = 3;

pub fn element_named(name: &str) -> PyResult<ElementType> {
    ElementType::from_name(name).ok_or_else(|| malformed(format!("{name:?} is no element type")))
}

/// A Python number as a scalar. It wraps into an integer type, as it does in PyTorch.
pub fn scalar(number: &Bound<PyAny>, element: ElementType) -> PyResult<Literal> {
    if let Ok(complex) = number.cast::<PyComplex>() {
        return Ok(Literal::complex_scalar(
            element,
            [complex.real(), complex.imag()],
        ));
    }
    if !element.is_integer() {
        return Ok(Literal::scalar(element, number.extract()?));
    }
    let whole = match number.extract::<i128>() {
        Ok(whole) => whole,
        Err(_) => number.extract::<f64>()? as i128,
    };
    Ok(Literal::from_bits(
        ArrayShape::scalar(element),
        [whole as u64],
    ))
}

pub fn attributes(
    builder: &Builder,
    given: Option<&Bound<PyDict>>,
) -> PyResult<Vec<(String, AttributeValue)>> {
    given.map_or(Ok(Vec::new()), |given| fields(builder, given, 0))
}

fn fields(
    builder: &Builder,
    given: &Bound<PyDict>,
    depth: usize,
) -> PyResult<Vec<(String, AttributeValue)>> {
    given
        .iter()
        .map(|(key, value)| Ok((key.extract()?, attribute(builder, &value, depth)?)))
        .collect()
}

fn attribute(builder: &Builder, value: &Bound<PyAny>, depth: usize) -> PyResult<AttributeValue> {
    Ok(if let Ok(flag) = value.cast::<PyBool>() {
        AttributeValue::Flag(flag.is_true())
    } else if let Ok(real) = value.cast::<PyFloat>() {
        AttributeValue::Real(real.value())
    } else if let Ok(text) = value.cast::<PyString>() {
        AttributeValue::Text(text.to_string_lossy().into_owned())
    } else if let Ok(callee) = value.cast::<Callee>() {
        AttributeValue::Callee(callee.get().id_in(builder)?)
    } else if let Ok(integer) = value.extract() {
        AttributeValue::Integer(integer)
    } else if depth == ATTRIBUTE_DEPTH {
        return Err(malformed("an attribute is nested too deeply"));
    } else if let Ok(named) = value.cast::<PyDict>() {
        AttributeValue::Fields(fields(builder, named, depth + 1)?)
    } else {
        let items = value.try_iter()?;
        let items = items.map(|item| attribute(builder, &item?, depth + 1));
        AttributeValue::List(items.collect::<PyResult<_>>()?)
    })
}
