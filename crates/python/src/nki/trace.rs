//! The active trace, and the line of the kernel that each call comes from.

use opentrn_backend::ir::{Chip, OriginId, StatementId};
use opentrn_nki::{LoopId, Tensor};
use pyo3::intern;
use pyo3::prelude::*;
use rustc_hash::FxHashMap;

use super::convert::{self, Any, bug, tensor};
use super::tensor::NkiTensor;
use super::{Outcome, add_functions, names, refusal};

/// A code object's address, which stays its own while [`Origins::codes`] holds the object.
type CodeId = usize;

/// Finds the kernel's line from Python's stack. A place is known by its code and the offset of its
/// instruction, so that file names and line numbers are read only once for each.
#[derive(Default)]
struct Origins {
    /// With whether it is the package's own.
    codes: FxHashMap<CodeId, (Py<PyAny>, bool)>,
    /// By the kernel's code and offset, and the address of the called code or of a method's name.
    known: FxHashMap<(CodeId, i64, usize), OriginId>,
}

impl Origins {
    fn is_own(&mut self, code: Any) -> PyResult<bool> {
        let id = code.as_ptr() as CodeId;
        if let Some(&(_, is_own)) = self.codes.get(&id) {
            return Ok(is_own);
        }
        let file: String = code.getattr("co_filename")?.extract()?;
        let is_own = file.starts_with(&names::get(code.py())?.package);
        self.codes.insert(id, (code.clone().unbind(), is_own));
        Ok(is_own)
    }

    /// Takes the trace to the innermost frame outside the package. `method` names what that frame
    /// called, if it was native code.
    fn visit(
        &mut self,
        py: Python,
        trace: &mut opentrn_nki::Trace,
        method: &'static str,
    ) -> PyResult<()> {
        let mut frame = names::get(py)?.get_frame.bind(py).call0()?;
        let mut called = None;
        let code = loop {
            let code = frame.getattr(intern!(py, "f_code"))?;
            if !self.is_own(&code)? {
                break code;
            }
            let outer = frame.getattr(intern!(py, "f_back"))?;
            if outer.is_none() {
                break code;
            }
            frame = outer;
            called = Some(code);
        };
        let offset = frame.getattr(intern!(py, "f_lasti"))?.extract()?;
        let callee = called
            .as_ref()
            .map_or(method.as_ptr() as usize, |code| code.as_ptr() as usize);
        let key = (code.as_ptr() as CodeId, offset, callee);
        if let Some(&origin) = self.known.get(&key) {
            trace.resume(origin);
            return Ok(());
        }
        let function: String = match called {
            Some(code) => code.getattr("co_name")?.extract()?,
            None => method.into(),
        };
        let file: String = code.getattr("co_filename")?.extract()?;
        let line: Option<u32> = frame.getattr("f_lineno")?.extract()?;
        let origin = trace.new_origin(function.trim_matches('_'), &file, line.unwrap_or(0));
        self.known.insert(key, origin);
        Ok(())
    }
}

/// The record of one core's run through a kernel.
#[pyclass(subclass, module = "opentrn.nki._core")]
pub struct Trace {
    /// Linking takes it.
    record: Option<opentrn_nki::Trace>,
    origins: Origins,
}

impl Trace {
    fn record(&mut self) -> Outcome<&mut opentrn_nki::Trace> {
        self.record
            .as_mut()
            .ok_or_else(|| bug("the trace has been linked".into()))
    }

    /// With `keeps`, a copy.
    pub fn finish(&mut self, keeps: bool) -> Outcome<opentrn_nki::Trace> {
        let record = if keeps {
            self.record.clone()
        } else {
            self.record.take()
        };
        record.ok_or_else(|| bug("the trace has been linked".into()))
    }
}

fn active(py: Python<'_>) -> PyResult<Option<PyRefMut<'_, Trace>>> {
    let trace = names::get(py)?.get_active.bind(py).call0()?;
    match trace.cast::<Trace>() {
        Ok(trace) => Ok(Some(trace.try_borrow_mut()?)),
        Err(_) => Ok(None),
    }
}

fn outside_a_kernel() -> super::Failure {
    refusal("it can be used only inside a kernel; decorate the function with @nki.jit")
}

/// Does `work` on the active trace, if there is one, at the kernel's present line. `method` is the
/// native method that the kernel may have called itself.
pub fn if_tracing<T>(
    py: Python,
    method: &'static str,
    work: impl FnOnce(&mut opentrn_nki::Trace) -> opentrn_nki::Result<T>,
) -> Outcome<Option<T>> {
    let Some(mut active) = active(py)? else {
        return Ok(None);
    };
    let Trace {
        record: Some(trace),
        origins,
    } = &mut *active
    else {
        return Ok(None);
    };
    origins.visit(py, trace, method)?;
    let outcome = work(trace).inspect_err(|_| trace.abandon_call());
    Ok(Some(outcome?))
}

/// Does `work` on the active trace, at the kernel's present line.
pub fn tracing<T>(
    py: Python,
    work: impl FnOnce(&mut opentrn_nki::Trace) -> opentrn_nki::Result<T>,
) -> Outcome<T> {
    if_tracing(py, "kernel", work)?.ok_or_else(outside_a_kernel)
}

/// As [`tracing`], for work that makes no statement, tensor or warning, and so needs no line.
pub fn consulting<T>(
    py: Python,
    work: impl FnOnce(&mut opentrn_nki::Trace) -> opentrn_nki::Result<T>,
) -> Outcome<T> {
    let mut active = active(py)?.ok_or_else(outside_a_kernel)?;
    Ok(work(active.record()?)?)
}

/// As [`tracing`], for an instruction.
pub fn issuing(
    py: Python,
    work: impl FnOnce(&mut opentrn_nki::Trace) -> opentrn_nki::Result<()>,
) -> Outcome<NkiInstruction> {
    tracing(py, |trace| {
        work(trace).map(|()| NkiInstruction::last_of(trace))
    })
}

/// As [`tracing`], for a function that gives a tensor.
pub fn making(
    py: Python,
    work: impl FnOnce(&mut opentrn_nki::Trace) -> opentrn_nki::Result<Tensor>,
) -> Outcome<NkiTensor> {
    tracing(py, work).map(NkiTensor::from)
}

#[pymethods]
impl Trace {
    /// `file` and `line` are those of the kernel's definition.
    #[new]
    fn new(name: &str, chip: &str, file: &str, line: u32) -> Outcome<Trace> {
        let chip = Chip::named(chip).ok_or_else(|| bug(format!("`{chip}` is not a chip")))?;
        Ok(Trace {
            record: Some(opentrn_nki::Trace::new(name, chip, file, line)),
            origins: Origins::default(),
        })
    }

    fn argument(&mut self, shape: Vec<i64>, dtype: Any, name: Any) -> Outcome<NkiTensor> {
        let dtype = convert::dtype(dtype)?;
        let text: String = name.extract()?;
        let tensor = self.record()?.argument(&shape, dtype, &text)?;
        Ok(NkiTensor::named(tensor, name))
    }

    #[getter]
    fn position(&mut self) -> Outcome<u32> {
        Ok(self.record()?.position())
    }

    #[getter]
    fn loop_start(&mut self) -> Outcome<Option<u32>> {
        Ok(self.record()?.loop_start())
    }

    fn history(&mut self, tensor: &NkiTensor) -> Outcome<Option<(u32, Option<u32>)>> {
        Ok(self.record()?.history(&tensor.tensor))
    }

    fn has_own_shape(&mut self, tensor: &NkiTensor) -> Outcome<bool> {
        Ok(self.record()?.has_own_shape(&tensor.tensor))
    }

    fn is_written(&mut self, tensor: &NkiTensor) -> Outcome<bool> {
        Ok(self.record()?.is_written(&tensor.tensor)?)
    }

    fn is_argument(&mut self, tensor: &NkiTensor) -> Outcome<bool> {
        Ok(self.record()?.is_argument(&tensor.tensor)?)
    }

    fn remembered(&mut self, purpose: &str, dtype: Any) -> Outcome<Option<NkiTensor>> {
        let dtype = convert::dtype(dtype)?;
        Ok(self
            .record()?
            .remembered(purpose, dtype)
            .cloned()
            .map(NkiTensor::from))
    }

    fn remember(&mut self, purpose: &str, tile: &NkiTensor) -> Outcome<()> {
        self.record()?.remember(purpose, &tile.tensor);
        Ok(())
    }

    fn set_in_order(&mut self, is_on: bool) -> Outcome<bool> {
        Ok(self.record()?.set_in_order(is_on))
    }

    fn set_in_prologue(&mut self, is_on: bool) -> Outcome<()> {
        self.record()?.set_in_prologue(is_on);
        Ok(())
    }
}

/// What an instruction returns.
#[pyclass(frozen, module = "opentrn.nki.isa")]
pub struct NkiInstruction {
    /// Its last statement, and the innermost loop around it.
    place: (Option<StatementId>, Option<LoopId>),
    #[pyo3(get)]
    handle: Option<Py<PyAny>>,
}

impl NkiInstruction {
    pub fn last_of(trace: &opentrn_nki::Trace) -> NkiInstruction {
        NkiInstruction {
            place: (trace.last_statement(), trace.innermost_loop()),
            handle: None,
        }
    }
}

#[pymethods]
impl NkiInstruction {
    #[new]
    #[pyo3(signature = (handle = None))]
    fn new(py: Python, handle: Option<Py<PyAny>>) -> Outcome<NkiInstruction> {
        let place = consulting(py, |trace| Ok((None, trace.innermost_loop())))?;
        Ok(NkiInstruction { place, handle })
    }
}

#[pyfunction]
fn issued(py: Python) -> Outcome<NkiInstruction> {
    consulting(py, |trace| Ok(NkiInstruction::last_of(trace)))
}

#[pyfunction]
fn depend(py: Python, consumer: &NkiInstruction, producer: &NkiInstruction) -> Outcome<()> {
    consulting(py, |trace| trace.depend(consumer.place, producer.place))
}

/// Notes a broken rule, of which there will be one warning for each line of the kernel.
#[pyfunction]
fn advise(py: Python, message: &str) -> Outcome<()> {
    let note = |trace: &mut opentrn_nki::Trace| {
        trace.advise(message);
        Ok(())
    };
    if_tracing(py, "kernel", note).map(drop)
}

/// Notes that the kernel's present line breaks a rule of `docs/portability.md`.
#[pyfunction]
fn not_portable(py: Python, rule: &str) -> Outcome<()> {
    let note = |trace: &mut opentrn_nki::Trace| {
        trace.not_portable(rule);
        Ok(())
    };
    if_tracing(py, "kernel", note).map(drop)
}

#[pyfunction]
fn open_loop(py: Python, condition: &NkiTensor) -> Outcome<()> {
    tracing(py, |trace| trace.open_loop(&condition.tensor))
}

#[pyfunction]
fn open_branch(py: Python, condition: &NkiTensor) -> Outcome<()> {
    tracing(py, |trace| trace.open_branch(&condition.tensor))
}

#[pyfunction]
fn other_branch(py: Python) -> Outcome<()> {
    tracing(py, |trace| trace.other_branch())
}

#[pyfunction]
fn close_scope(py: Python) -> Outcome<()> {
    tracing(py, |trace| trace.close_scope())
}

#[pyfunction]
fn barrier(py: Python, mailboxes: Any) -> Outcome<NkiInstruction> {
    let mailboxes = convert::optional(mailboxes, |given| tensor("mailboxes", given))?;
    issuing(py, |trace| trace.barrier(mailboxes))
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Trace>()?;
    module.add_class::<NkiInstruction>()?;
    add_functions!(module: issued, depend, advise, not_portable, barrier);
    add_functions!(module: open_loop, open_branch, other_branch, close_scope);
    Ok(())
}
