//! The objects of the Python package that native code takes, gives or calls, found once.

use opentrn_nki::Memory;
use opentrn_nki::types::{self, DType};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// An enumeration of `nki.isa`.
pub struct Enumeration {
    pub class: Py<PyAny>,
    pub members: Vec<(Py<PyAny>, String)>,
}

pub struct Names {
    pub get_frame: Py<PyAny>,
    pub get_active: Py<PyAny>,
    /// The folder of the package's own files.
    pub package: String,
    pub refusal: Py<PyAny>,
    pub dtypes: Vec<(Py<PyAny>, DType)>,
    pub as_dtype: Py<PyAny>,
    /// In the order of [`Memory::ALL`].
    pub memories: Vec<Py<PyAny>>,
    pub as_region: Py<PyAny>,
    pub plain_number: Py<PyAny>,
    pub dynamic_slice: Py<PyAny>,
    pub choice: Py<PyAny>,
    pub operator: Py<PyAny>,
    pub engine: Enumeration,
    pub dge_mode: Enumeration,
    pub oob_mode: Enumeration,
    pub reduce_cmd: Enumeration,
    pub perf_mode: Enumeration,
}

pub fn get(py: Python<'_>) -> PyResult<&'static Names> {
    static NAMES: PyOnceLock<Names> = PyOnceLock::new();
    NAMES.get_or_try_init(py, || find(py))
}

fn find(py: Python) -> PyResult<Names> {
    let item = |module: &str, name: &str| py.import(format!("opentrn.nki.{module}"))?.getattr(name);
    let enumeration = |name: &str| -> PyResult<Enumeration> {
        let class = item("isa.constants", name)?;
        let mut members = Vec::new();
        for member in class.try_iter()? {
            let member = member?;
            let name = member.getattr("name")?.extract()?;
            members.push((member.unbind(), name));
        }
        Ok(Enumeration {
            class: class.unbind(),
            members,
        })
    };
    let as_dtype = item("_dtypes", "as_dtype")?;
    let dtype = |dtype| Ok((as_dtype.call1((types::name(dtype),))?.unbind(), dtype));
    let regions = item("_trace", "MemoryRegion")?;
    let region = |memory: Memory| regions.getattr(memory.name()).map(Bound::unbind);
    Ok(Names {
        get_frame: py.import("sys")?.getattr("_getframe")?.unbind(),
        get_active: item("_trace", "active")?.getattr("get")?.unbind(),
        package: item("_errors", "PACKAGE")?.extract()?,
        refusal: item("_errors", "refusal")?.unbind(),
        dtypes: types::ALL.into_iter().map(dtype).collect::<PyResult<_>>()?,
        as_dtype: as_dtype.clone().unbind(),
        memories: Memory::ALL
            .into_iter()
            .map(region)
            .collect::<PyResult<_>>()?,
        as_region: item("_trace", "as_region")?.unbind(),
        plain_number: item("_numbers", "plain_number")?.unbind(),
        dynamic_slice: item("_tensor", "DynamicSlice")?.unbind(),
        choice: item("isa._common", "choice")?.unbind(),
        operator: item("isa._common", "operator")?.unbind(),
        engine: enumeration("engine")?,
        dge_mode: enumeration("dge_mode")?,
        oob_mode: enumeration("oob_mode")?,
        reduce_cmd: enumeration("reduce_cmd")?,
        perf_mode: enumeration("matmul_perf_mode")?,
    })
}
