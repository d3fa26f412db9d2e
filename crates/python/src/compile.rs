//! Compiling, with the GIL released.

use std::io::Write;
use std::num::NonZeroU16;
use std::path::PathBuf;

use opentrn_runtime::{CompileOptions, Content, Loaded, Source, framework};
use opentrn_tensors::atomic;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::detached;
use crate::model::Model;
use crate::settings::Flags;
use crate::signals::abandonable;

/// A warning's portability rule or none, its text or what goes below the rule's, and its source
/// file and line.
pub type Note = (Option<String>, String, String, u32);

pub fn as_tuples(notes: Vec<framework::Note>) -> Vec<Note> {
    let as_tuple = |note: framework::Note| (note.rule, note.text, note.file, note.line);
    notes.into_iter().map(as_tuple).collect()
}

/// Returns the NEFF and the warnings.
#[pyfunction]
#[pyo3(signature = (hlo, flags, grid=None))]
pub fn compile(
    py: Python,
    hlo: PyBackedBytes,
    flags: &Flags,
    grid: Option<[NonZeroU16; 2]>,
) -> PyResult<(Vec<u8>, Vec<Note>)> {
    let settings = flags.0;
    abandonable(py, move || {
        let mut options = settings.options();
        options.grid = grid;
        compile_noting(&hlo, &options)
    })
}

fn compile_noting(
    hlo: &[u8],
    options: &CompileOptions,
) -> Result<(Vec<u8>, Vec<Note>), opentrn_runtime::Error> {
    let compiled = opentrn_runtime::compile(hlo, options)?;
    let notes = as_tuples(framework::Note::all_of(&compiled));
    Ok((compiled.neff, notes))
}

#[derive(FromPyObject)]
pub enum GivenProgram {
    File(PyBackedBytes),
    Path(PathBuf),
}

/// Returns the model, the files that were read and, if the program is a graph, the compiler's
/// warnings.
#[pyfunction]
pub fn load(py: Python, program: GivenProgram) -> PyResult<(Model, Vec<PathBuf>, Vec<Note>)> {
    abandonable(py, move || {
        let mut notes = Vec::new();
        let compile = |hlo: &[u8]| {
            let (neff, given) = compile_noting(hlo, &CompileOptions::from_environment()?)?;
            notes = given;
            Ok(neff)
        };
        let (model, sources) = match &program {
            GivenProgram::File(file) => (
                opentrn_runtime::Model::from_neff(opentrn_runtime::parse_with(file, compile)?)?,
                Vec::new(),
            ),
            GivenProgram::Path(path) => {
                let Loaded { neff, sources } = Loaded::open_with(path, compile)?;
                (
                    opentrn_runtime::Model::from_neff(neff).map_err(|error| error.in_file(path))?,
                    sources,
                )
            }
        };
        Ok((Model(model), sources, notes))
    })
}

#[pyfunction]
pub fn mlir_in(graph: &[u8]) -> Option<Vec<u8>> {
    opentrn_runtime::framework::stablehlo::in_file(graph).map(Vec::from)
}

#[pyfunction]
pub fn read_file(py: Python, path: PathBuf) -> PyResult<Vec<u8>> {
    detached(py, || Ok(opentrn_tensors::map(&path)?.to_vec()))
}

/// A graph as `compile` takes it, or else the NEFF that the file holds and the warnings of taking
/// it out.
type Unpacked = (Vec<u8>, Option<Vec<String>>);

fn unpacked(content: Content) -> Result<Unpacked, opentrn_runtime::Error> {
    match content {
        Content::Graph(graph) | Content::Assembly(graph) => Ok((graph.into(), None)),
        Content::Neff(neff) => neff
            .extracted()
            .map(|(file, warnings)| (file, Some(warnings))),
    }
}

#[pyfunction]
pub fn unpack_graph(py: Python, file: Vec<u8>) -> PyResult<Unpacked> {
    detached(py, || unpacked(Content::of(file.into())?.presuming_graph()))
}

/// Also gives the file that was read.
#[pyfunction]
pub fn open_graph(py: Python, path: PathBuf) -> PyResult<(PathBuf, Unpacked)> {
    detached(py, || {
        let Source { path, content, .. } = Source::open_graph(&path)?;
        let graph = unpacked(content).map_err(|error| error.in_file(&path))?;
        Ok((path, graph))
    })
}

/// Writes a whole file or none, and never in place of `source`.
#[pyfunction]
pub fn write_file(
    py: Python,
    path: PathBuf,
    content: &[u8],
    source: Option<PathBuf>,
) -> PyResult<()> {
    detached(py, || {
        atomic::check_file(&path, source.as_deref().as_slice())?;
        Ok(atomic::write_file(&path, |file| file.write_all(content))?)
    })
}

/// The settings of a framework's graph that comes with these arguments for `neuronx-cc`.
#[pyfunction]
pub fn parse_flags(arguments: Vec<std::ffi::OsString>) -> PyResult<crate::settings::Flags> {
    use opentrn_runtime::settings::{CompilerSettings, Flags};

    let flags = Flags::from_arguments(&arguments);
    if let Some(word) = flags.files.first() {
        let message = format!("{word:?} is no flag of the compiler's, and no value of one");
        return Err(crate::InputError::new_err(message));
    }
    let settings = CompilerSettings::for_framework(None, None, &flags).map_err(crate::raise)?;
    Ok(crate::settings::Flags(settings))
}
