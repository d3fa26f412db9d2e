//! Loading and executing, with the GIL released.
#![allow(unsafe_code, reason = "Python's buffers are used in place")]

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::ptr::slice_from_raw_parts_mut;
use std::sync::atomic::Ordering;

use opentrn_runtime::profile::{Data, add_trace};
use opentrn_runtime::{self as runtime, Options, TensorSpec};
use pyo3::buffer::PyBuffer;
use pyo3::prelude::*;

use crate::profile::Profile;
use crate::signals;
use crate::{InputError, detached, settings};

/// Name, element type, shape, and the position of the input that it aliases.
type Spec = (String, &'static str, Vec<usize>, Option<usize>);

#[pyclass(frozen, module = "opentrn._native")]
pub struct Model(pub runtime::Model);

#[pyclass(frozen, module = "opentrn._native")]
pub struct Execution(runtime::Execution);

/// Memory that NumPy reaches by its address.
#[pyclass(frozen, module = "opentrn._native")]
pub struct Output {
    #[pyo3(get)]
    address: usize,
    _buffer: opentrn_tensors::Buffer,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    threads: Option<NonZeroUsize>,
    strict: bool,
    check: Option<bool>,
    schedule_seed: Option<u64>,
    rounding_seed: Option<u64>,
    max_steps: Option<u64>,
    rank: Option<Py<crate::ranks::Rank>>,
    is_preview: bool,
    new_outputs: Vec<bool>,
}

impl Settings {
    /// An argument wins over the environment.
    fn options(&self, py: Python) -> PyResult<Options<'_>> {
        let mut options = settings::current(py)?.options();
        options.threads = self.threads.or(options.threads);
        options.strict |= self.strict;
        options.check = self.check == Some(true);
        options.unchecked |= self.check == Some(false);
        options.schedule_seed = self.schedule_seed;
        options.rounding = self
            .rounding_seed
            .map_or(options.rounding, runtime::Rounding::Stochastic);
        options.max_steps = self.max_steps;
        options.new_outputs = &self.new_outputs;
        options.rank = self.rank.as_ref().map(|rank| &rank.get().member);
        if self.is_preview {
            options.is_preview = true;
            options.strict = false;
        }
        Ok(options)
    }

    fn is_stopped(&self) -> bool {
        self.rank
            .as_ref()
            .is_some_and(|rank| rank.get().is_stopped.load(Ordering::Relaxed))
    }
}

/// The bytes of inputs, where they lie.
fn borrowed(buffers: &[PyBuffer<u8>]) -> PyResult<Vec<&[u8]>> {
    if !buffers.iter().all(|buffer| buffer.is_c_contiguous()) {
        return Err(InputError::new_err("buffers must be contiguous"));
    }
    let bytes = buffers.iter().map(|buffer| match buffer.len_bytes() {
        0 => &[][..],
        // SAFETY: Python keeps exported buffers in place. Other threads must leave them alone, as
        // `run` documents.
        len => unsafe { std::slice::from_raw_parts(buffer.buf_ptr().cast(), len) },
    });
    Ok(bytes.collect())
}

fn specs(tensors: &[TensorSpec]) -> Vec<Spec> {
    tensors
        .iter()
        .map(|spec| {
            (
                spec.name.clone(),
                spec.dtype.name(),
                spec.shape.clone(),
                spec.alias,
            )
        })
        .collect()
}

#[pymethods]
impl Model {
    #[staticmethod]
    fn from_bytes(py: Python, file: &[u8]) -> PyResult<Model> {
        detached(py, || runtime::Model::from_bytes(file)).map(Model)
    }

    fn inputs(&self) -> Vec<Spec> {
        specs(self.0.inputs())
    }

    fn outputs(&self) -> Vec<Spec> {
        specs(self.0.outputs())
    }

    fn chip(&self) -> &'static str {
        self.0.chip()
    }

    fn cores(&self) -> usize {
        self.0.cores()
    }

    fn new_output(&self, position: usize) -> PyResult<Output> {
        let mut buffer =
            runtime::Model::new_output(&self.0.outputs()[position]).map_err(crate::raise)?;
        Ok(Output {
            address: buffer.as_mut_ptr().expose_provenance(),
            _buffer: buffer,
        })
    }

    fn execute(
        &self,
        py: Python,
        inputs: Vec<PyBuffer<u8>>,
        outputs: Vec<PyBuffer<u8>>,
        settings: Settings,
    ) -> PyResult<Execution> {
        if !inputs
            .iter()
            .chain(&outputs)
            .all(|buffer| buffer.is_c_contiguous())
            || outputs.iter().any(|buffer| buffer.readonly())
        {
            return Err(InputError::new_err(
                "buffers must be contiguous, and outputs writable",
            ));
        }
        let signals = signals::watch();
        let is_interrupted = || signals.poll() || settings.is_stopped();
        let mut options = settings.options(py)?;
        options.give_up = Some(&is_interrupted);
        let raw = |buffer: &PyBuffer<u8>| {
            slice_from_raw_parts_mut(buffer.buf_ptr().cast::<u8>(), buffer.len_bytes())
        };
        let execution = detached(py, || {
            let read: Vec<_> = inputs
                .iter()
                .map(|buffer| raw(buffer).cast_const())
                .collect();
            let written: Vec<_> = outputs.iter().map(raw).collect();
            // SAFETY: Python keeps exported buffers in place. Other threads must leave them alone,
            // as `run` documents.
            unsafe { self.0.execute_foreign(&read, &written, &options) }
        });
        signals.raised_or(execution.map(Execution))
    }

    /// Returns the findings as text and as JSON. Without inputs, it uses random ones.
    fn check(
        &self,
        py: Python,
        inputs: Option<Vec<PyBuffer<u8>>>,
        settings: Settings,
    ) -> PyResult<(String, String)> {
        let inputs = inputs.as_deref().map(borrowed).transpose()?;
        let signals = signals::watch();
        let is_interrupted = || signals.poll() || settings.is_stopped();
        let mut options = settings.options(py)?;
        options.give_up = Some(&is_interrupted);
        let findings = detached(py, || match &inputs {
            Some(inputs) => self.0.check_buffers(inputs, &options),
            None => self
                .0
                .check(&runtime::Tensors::random(self.0.inputs(), 0)?, &options),
        });
        signals.raised_or(findings.map(|findings| (findings.to_string(), findings.to_json())))
    }

    /// Without inputs, any that are needed are random.
    fn profile(
        &self,
        py: Python,
        inputs: Option<Vec<PyBuffer<u8>>>,
        trace: Option<PathBuf>,
    ) -> PyResult<Profile> {
        let inputs = inputs.as_deref().map(borrowed).transpose()?;
        let signals = signals::watch();
        let is_interrupted = || signals.poll();
        let mut options = settings::current(py)?.options();
        options.give_up = Some(&is_interrupted);
        let report = detached(py, || {
            let mut report = self.0.profile(
                inputs
                    .as_deref()
                    .map_or(Data::MadeUp { seed: 0 }, Data::Given),
                &options,
            )?;
            trace
                .iter()
                .try_for_each(|path| add_trace(&mut report, path))
                .map(|()| report)
        });
        signals.raised_or(report.map(Profile))
    }

    fn treat_as_kernel(&self) {
        self.0.treat_as_kernel();
    }

    fn time_as(&self, py: Python, plain: &[u8]) -> PyResult<()> {
        detached(py, || self.0.time_as(plain))
    }

    /// The hazards of a run on zeros, as text and as JSON.
    fn screen(&self, py: Python) -> PyResult<(String, String)> {
        let signals = signals::watch();
        let is_interrupted = || signals.poll();
        let mut options = Options::default();
        options.threads = settings::current(py)?.threads;
        options.check_by_setting = Some(false);
        options.give_up = Some(&is_interrupted);
        let findings = detached(py, || self.0.screen(&options));
        signals.raised_or(findings.map(|findings| (findings.to_string(), findings.to_json())))
    }

    /// As text and as JSON.
    fn warnings(&self, execution: &Execution) -> Option<(String, String)> {
        let findings = execution
            .0
            .findings()
            .filter(|findings| findings.warnings() > 0)?;
        Some((findings.to_string(), findings.to_json()))
    }

    fn report(&self, execution: &Execution) -> String {
        self.0.report(&execution.0).to_json()
    }
}
