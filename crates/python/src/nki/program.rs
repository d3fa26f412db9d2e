//! The cores' traces as one module, and that module as a NEFF or as text for a graph.

use std::collections::BTreeSet;
use std::sync::Arc;

use opentrn_backend::ir::{Chip, Module, Origin};
use opentrn_backend::{CHECK_EACH_RUN, Error, Options, compile_with, poisoned_for_graph, verify};
use opentrn_isa::rules;
use opentrn_nki::types;
use opentrn_nki::{Notice, Print};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::tensor::NkiTensor;
use super::trace::Trace;
use super::{Outcome, add_functions};
use crate::signals::abandonable;
use crate::{InputError, detached, raise};

/// A file, a line, and what there is to say about it.
type Located = (String, u32, String);

fn located(notice: Notice) -> Located {
    (notice.file, notice.line, notice.message)
}

fn error_at(py: Python, located: Located) -> PyErr {
    let module = py.import("opentrn.nki._errors");
    let error = module.and_then(|module| module.call_method1("error_at", located));
    error.map_or_else(|error| error, PyErr::from_value)
}

/// The tracer refuses what the verifier would, so of the verifier's failures only those between the
/// cores are the user's.
fn blame(py: Python, module: &Module, error: Error) -> PyErr {
    let Origin {
        kind, file, line, ..
    } = error.origin().clone();
    let message = match &error {
        Error::Invalid(_)
            if module.cores.len() == 1 || module.cores.iter().any(|core| verify(core).is_err()) =>
        {
            return raise(opentrn_runtime::Error::internal(error));
        }
        _ if file.is_empty() => return InputError::new_err(error.to_string()),
        Error::Overflow(overflow) => overflow.message(),
        Error::Invalid(why) | Error::TooLarge(why) => format!("{kind}: {}", why.message),
    };
    error_at(py, (file, line, message))
}

#[pyclass(frozen, module = "opentrn.nki._core")]
pub struct Linked {
    module: Arc<Module>,
    #[pyo3(get)]
    digest: String,
    #[pyo3(get)]
    results: Vec<String>,
    #[pyo3(get)]
    updates: Vec<(String, String)>,
    #[pyo3(get)]
    prints: Vec<Vec<[String; 2]>>,
    #[pyo3(get)]
    advice: Vec<Located>,
    #[pyo3(get)]
    unportable: Vec<Located>,
    #[pyo3(get)]
    is_steered: bool,
}

impl From<opentrn_nki::Linked> for Linked {
    fn from(linked: opentrn_nki::Linked) -> Linked {
        Linked {
            module: Arc::new(linked.module),
            digest: linked.digest,
            results: linked.results,
            updates: linked.updates,
            prints: linked.prints,
            advice: linked.advice.into_iter().map(located).collect(),
            unportable: linked.unportable.into_iter().map(located).collect(),
            is_steered: linked.is_steered,
        }
    }
}

#[pymethods]
impl Linked {
    /// Those that its statements come from.
    #[getter]
    fn files(&self) -> BTreeSet<&str> {
        let origins = self.module.cores.iter().flat_map(|core| &core.origins);
        origins.map(|origin| origin.file.as_str()).collect()
    }

    #[getter]
    fn cores(&self) -> usize {
        self.module.cores.len()
    }

    #[getter]
    fn statements(&self) -> usize {
        self.module
            .cores
            .iter()
            .map(|core| core.statements.len())
            .sum()
    }

    /// Gives the NEFF, an account of each memory that was spilled from, and whether `poison` made a
    /// difference.
    fn compile<'py>(
        &self,
        py: Python<'py>,
        poison: bool,
    ) -> PyResult<(Bound<'py, PyBytes>, Vec<Located>, bool)> {
        let module = self.module.clone();
        let build = move || {
            let options = Options {
                poison,
                ..Options::default()
            };
            let compiled = compile_with(&module, options)?;
            let overflows = compiled.overflows.clone();
            let is_poisoned = compiled.is_poisoned;
            Ok((compiled.into_bytes()?, overflows, is_poisoned))
        };
        let built = abandonable(py, move || Ok(build()))?;
        let (neff, overflows, is_poisoned) =
            built.map_err(|error| blame(py, &self.module, error))?;
        let spills = overflows.iter().map(|overflow| {
            let Origin { file, line, .. } = &overflow.origin;
            (file.clone(), *line, overflow.message())
        });
        Ok((PyBytes::new(py, &neff), spills.collect(), is_poisoned))
    }

    /// The text for a graph, in which its outputs and other new tensors start as poison.
    /// With `checked`, the graph runs under the sanitizer.
    fn poisoned_text(&self, py: Python, checked: bool) -> PyResult<String> {
        let write = || -> Result<String, Error> {
            let mut module = poisoned_for_graph(&self.module)?;
            module.cores[0].origins.extend(checked.then(|| Origin {
                kind: CHECK_EACH_RUN.into(),
                ..Origin::default()
            }));
            Ok(module.to_string())
        };
        detached(py, || Ok(write()))?.map_err(|error| blame(py, &self.module, error))
    }

    /// The kernel IR's text form.
    fn __str__(&self, py: Python) -> PyResult<String> {
        detached(py, || Ok(self.module.to_string()))
    }
}

type Tensors<'py> = Vec<Bound<'py, NkiTensor>>;
type GivenCore<'py> = (
    Bound<'py, Trace>,
    Tensors<'py>,
    Vec<[Bound<'py, NkiTensor>; 2]>,
);

/// Takes each core's trace, the tensors that it returned, and the log and count of each print.
#[pyfunction]
fn link(py: Python, cores: Vec<GivenCore>) -> Outcome<Linked> {
    let own = |tensor: &Bound<NkiTensor>| tensor.get().tensor.clone();
    let mut finished = Vec::new();
    for (trace, returned, prints) in cores {
        let trace = trace.try_borrow_mut().map_err(PyErr::from)?.finish(false)?;
        let prints = prints.iter().map(|[log, count]| Print {
            log: own(log),
            count: own(count),
        });
        finished.push((trace, returned.iter().map(own).collect(), prints.collect()));
    }
    let linked = detached(py, || Ok(opentrn_nki::link(finished)))?;
    let linked = linked.map_err(|notice| error_at(py, located(notice)))?;
    Ok(linked.into())
}

/// Gives findings the text of code that is in no file, such as a notebook's cell.
#[pyfunction]
fn keep_source(file: &str, text: &str) {
    opentrn_runtime::keep_source(file, text);
}

/// For each of NKI's types: its name there, its name in `element_types`, and its kind to the engines.
#[pyfunction]
fn types_of_tensors() -> Vec<(&'static str, &'static str, &'static str)> {
    let kind = |dtype| match dtype {
        _ if types::is_packed(dtype) => "packed",
        _ if types::is_integer(dtype) => "int",
        _ => "float",
    };
    types::ALL
        .map(|dtype| (types::name(dtype), dtype.name(), kind(dtype)))
        .into()
}

/// For each chip: its names, its generation as NKI counts them, and the bytes in a partition of SBUF,
/// in all and for a kernel's own layout.
#[pyfunction]
fn targets() -> Vec<(Vec<&'static str>, u8, u32, u32)> {
    let row = |chip: &Chip| {
        let addressable = opentrn_nki::addressable_bytes(chip);
        (
            chip.products().collect(),
            chip.core_version,
            chip.sbuf_bytes,
            addressable,
        )
    };
    Chip::ALL.iter().map(row).collect()
}

#[pyfunction]
fn generator_words(engine: &str) -> Option<u32> {
    super::convert::engine_named(engine).map(rules::generator_words)
}

#[pyfunction]
fn start_alignment(partitions: u32) -> u32 {
    rules::start_alignment(partitions)
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Linked>()?;
    add_functions!(module: link, keep_source);
    add_functions!(module: types_of_tensors, targets, generator_words, start_alignment);
    module.add("PARTITIONS", Chip::PARTITIONS)?;
    module.add("PSUM_BANK_BYTES", Chip::PSUM_BANK_BYTES)?;
    module.add("PSUM_BANKS", Chip::PSUM_BYTES / Chip::PSUM_BANK_BYTES)?;
    module.add("PSUM_CELL_BYTES", rules::PSUM_CELL_BYTES)?;
    module.add("QUADRANT", rules::QUADRANT)?;
    module.add("GPSIMD_PARTITIONS", rules::GPSIMD_PARTITIONS)?;
    module.add("GATHER_TABLE_ENTRIES", rules::GATHER_TABLE_ENTRIES)?;
    module.add("MOST_COUNT", rules::MOST_COUNT)?;
    module.add("MOST_SEARCHED", rules::SEARCHED_ELEMENTS.end())?;
    module.add("MOST_SUMMED_SOURCES", rules::MOST_SUMMED_SOURCES)
}
