//! Modelled time on the chip.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use opentrn_runtime::profile::{Diff, Needs, Report, Summary};
use opentrn_tensors::atomic;
use pyo3::prelude::*;

use crate::detached;

#[pyclass(frozen, module = "opentrn._native")]
pub struct Profile(pub Report);

#[pymethods]
impl Profile {
    fn text(&self) -> String {
        self.0.to_text()
    }

    fn json(&self) -> String {
        self.0.to_json()
    }

    fn total_ns(&self) -> f64 {
        self.0.total_ns()
    }

    fn critical_ns_by_name(&self) -> BTreeMap<&str, f64> {
        self.0.critical_ns_by_name()
    }

    /// Whether other inputs may take another time.
    fn depends_on_data(&self) -> bool {
        self.0.needs() == Needs::Arithmetic
    }

    /// Takes the JSON of two profiles. Gives that of their difference, and its text.
    #[staticmethod]
    fn diff(py: Python, before: &str, after: &str) -> PyResult<(String, String)> {
        detached(py, || {
            let diff = Diff::new(&Summary::from_json(before)?, &Summary::from_json(after)?);
            Ok((diff.to_json(), diff.to_string()))
        })
    }

    fn html(&self) -> String {
        self.0.to_html()
    }

    /// `form` is `html`, `perfetto` or `ntff`. Never writes in place of one of `inputs`.
    fn save(&self, py: Python, form: &str, path: PathBuf, inputs: Vec<PathBuf>) -> PyResult<()> {
        detached(py, || {
            atomic::check_file(&path, &Vec::from_iter(inputs.iter().map(PathBuf::as_path)))?;
            Ok(atomic::write_file(&path, |file| match form {
                "html" => file.write_all(self.0.to_html().as_bytes()),
                "ntff" => file.write_all(&self.0.to_ntff()),
                _ => self.0.write_perfetto(file),
            })?)
        })
    }
}
