//! The compile cache and the files that settings ask for, for `opentrn._cache`, `opentrn._graphs`
//! and `opentrn._reports`.

use std::num::NonZeroU16;
use std::path::PathBuf;

use opentrn_runtime::framework::{self, Cache, Graph};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::compile::{Note, as_tuples};
use crate::detached;
use crate::model::Model;
use crate::settings::{self, Flags};
use crate::signals::abandonable;

/// The NEFF, its model, the warnings, the stem of its files, and whether it was in the cache.
type BuiltGraph = (Vec<u8>, Model, Vec<Note>, String, bool);

#[pyfunction]
fn build_graph(
    py: Python,
    name: String,
    hlo: PyBackedBytes,
    flags: &Flags,
    grid: [NonZeroU16; 2],
) -> PyResult<BuiltGraph> {
    let settings = settings::current(py)?;
    let compiler = flags.0;
    let built = abandonable(py, move || {
        let graph = Graph {
            name: &name,
            hlo: &hlo,
            compiler,
            grid,
        };
        graph.build(&settings)
    })?;
    let model = Model(built.model);
    let notes = as_tuples(built.notes);
    Ok((built.neff, model, notes, built.stem, built.was_cached))
}

fn with_cache<T: Send>(py: Python, work: impl FnOnce(Cache) -> T + Send) -> PyResult<T> {
    let cache = Cache::of(&settings::current(py)?);
    detached(py, || Ok(work(cache)))
}

#[pyfunction]
fn cache_key(parts: Vec<PyBackedBytes>) -> String {
    Cache::key(&Vec::from_iter(parts.iter().map(|part| &**part)))
}

#[pyfunction]
fn find_neff(py: Python, key: &str) -> PyResult<Option<(Vec<u8>, Model)>> {
    let found = with_cache(py, |cache| cache.find_neff(key))?;
    Ok(found.map(|(neff, model)| (neff, Model(model))))
}

#[pyfunction]
fn store_neff(py: Python, key: &str, neff: &[u8]) -> PyResult<()> {
    with_cache(py, |cache| cache.store_neff(key, neff))
}

#[pyfunction]
fn find_bytes(py: Python, key: &str) -> PyResult<Option<Vec<u8>>> {
    with_cache(py, |cache| cache.find_bytes(key))
}

#[pyfunction]
fn store_bytes(py: Python, key: &str, content: &[u8]) -> PyResult<()> {
    with_cache(py, |cache| cache.store_bytes(key, content))
}

#[pyfunction]
fn file_stem(name: &str, digest: &str) -> String {
    framework::file_stem(name, digest)
}

#[pyfunction]
fn save(py: Python, name: &str, content: &[u8]) -> PyResult<()> {
    let settings = settings::current(py)?;
    detached(py, || framework::save(&settings, name, content))
}

#[pyfunction]
fn append_line(py: Python, variable: &str, path: PathBuf, line: &str) -> PyResult<()> {
    detached(py, || framework::append_line(variable, &path, line))
}

pub fn add_to(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(append_line, module)?)?;
    module.add_function(wrap_pyfunction!(build_graph, module)?)?;
    module.add_function(wrap_pyfunction!(cache_key, module)?)?;
    module.add_function(wrap_pyfunction!(find_neff, module)?)?;
    module.add_function(wrap_pyfunction!(store_neff, module)?)?;
    module.add_function(wrap_pyfunction!(find_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(store_bytes, module)?)?;
    module.add_function(wrap_pyfunction!(file_stem, module)?)?;
    module.add_function(wrap_pyfunction!(save, module)?)
}
