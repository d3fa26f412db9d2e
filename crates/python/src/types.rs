//! The table of element types, for Python.

use std::collections::BTreeMap;

use opentrn_backend::ir::Dtype;
use opentrn_runtime::DType;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;

/// The limits are `None` for a type with several values in an element, and those of floats are also
/// `None` for integers.
#[pyclass(frozen, get_all, module = "opentrn._native")]
pub struct ElementType {
    name: &'static str,
    size: usize,
    bits: u32,
    kind: &'static str,
    stored_as: &'static str,
    /// The spelling of instructions and of the kernel IR.
    code: Option<&'static str>,
    lowest: Option<Py<PyAny>>,
    largest: Option<Py<PyAny>>,
    least_normal: Option<f64>,
    epsilon: Option<f64>,
    mantissa_bits: Option<u32>,
}

impl ElementType {
    fn new(py: Python, dtype: DType) -> PyResult<ElementType> {
        let format = dtype.float_format();
        let range = match (dtype.integer_range(), format) {
            (Some((least, greatest)), _) => Some((
                (least as i64).into_py_any(py)?,
                (greatest as u64).into_py_any(py)?,
            )),
            (_, Some(format)) => {
                let lowest = match format.is_scale() {
                    true => format.least_normal(),
                    false => -format.largest(),
                };
                Some((lowest.into_py_any(py)?, format.largest().into_py_any(py)?))
            }
            _ => None,
        };
        let (lowest, largest) = range.unzip();
        // Instructions move scales and packed values as unsigned integers.
        let moved_as = match dtype {
            DType::F8E8M0Fnu => DType::U8,
            _ => dtype.stored_as(),
        };
        Ok(ElementType {
            name: dtype.name(),
            size: dtype.size(),
            bits: dtype.bits(),
            kind: dtype.kind().name(),
            stored_as: dtype.stored_as().name(),
            code: Dtype::of(dtype).or(Dtype::of(moved_as)).map(Dtype::name),
            lowest,
            largest,
            least_normal: format.map(|format| format.least_normal()),
            epsilon: format.map(|format| format.epsilon()),
            mantissa_bits: format.map(|format| format.mantissa_bits),
        })
    }
}

#[pyfunction]
pub fn element_types(py: Python) -> PyResult<BTreeMap<&'static str, ElementType>> {
    let row = |&dtype: &DType| Ok((dtype.name(), ElementType::new(py, dtype)?));
    DType::KNOWN.iter().map(row).collect()
}
