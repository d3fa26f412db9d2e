//! From the kernel IR that the NKI front end writes to a NEFF.

use opentrn_backend::{Error, compile, link};
use pyo3::exceptions::PyMemoryError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::InputError;

/// Takes each core's text. Gives the NEFF, and the bytes that each core spills.
#[pyfunction]
pub fn compile_kernel<'py>(py: Python<'py>, cores: Vec<String>) -> PyResult<(Bound<'py, PyBytes>, Vec<u64>)> {
    let built = py.detach(|| {
        let cores = cores.into_iter().map(|text| compile(text.parse()?)).collect::<Result<Vec<_>, _>>()?;
        let spilled = cores.iter().map(|core| core.spilled_bytes).collect();
        Ok((link(cores)?, spilled))
    });
    match built {
        Ok((neff, spilled)) => Ok((PyBytes::new(py, &neff), spilled)),
        Err(Error::TooLarge(why)) => Err(PyMemoryError::new_err(why)),
        Err(Error::Invalid(why)) => Err(InputError::new_err(why)),
    }
}
