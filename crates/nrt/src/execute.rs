//! One execution: matching tensors to the model, running it, and accounting for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use opentrn_driver::{Counter, now_ns};
use opentrn_runtime::framework::append_line;
use opentrn_runtime::{Execution, TensorSpec};
use serde_json::{Value, json};

use crate::handles::Handle;
use crate::log::log;
use crate::model::Model;
use crate::status::{Result, Status, ensure};
use crate::storage::{self, Span};
use crate::tensor::{Tensor, TensorSet};
use crate::trace::{self, Kind};
use crate::{lock, profile};

/// It keeps the model and the tensors alive, whatever the caller frees.
pub struct Request {
    pub model: Arc<Model>,
    inputs: Vec<Span>,
    outputs: Vec<Span>,
    written: Vec<Arc<Tensor>>,
}

impl Request {
    pub fn new(
        model: Handle<Model>,
        inputs: Handle<TensorSet>,
        outputs: Handle<TensorSet>,
    ) -> Result<Request> {
        let model = model.get()?;
        let mut request = Request {
            model,
            inputs: Vec::new(),
            outputs: Vec::new(),
            written: Vec::new(),
        };
        request
            .bind(inputs, outputs)
            .inspect_err(|failure| request.count(failure.status))?;
        Ok(request)
    }

    fn bind(&mut self, inputs: Handle<TensorSet>, outputs: Handle<TensorSet>) -> Result {
        let optional = |set: Handle<TensorSet>| (!set.is_null()).then(|| set.get()).transpose();
        let inputs = optional(inputs)?;
        let outputs = optional(outputs)?;
        let find = |set: &Option<Arc<TensorSet>>, spec: &TensorSpec| {
            let handle = set
                .as_ref()
                .and_then(|set| lock(&set.0).get(&spec.name).copied());
            let naming = |failure: crate::status::Failure| {
                failure.status.because(format_args!(
                    "{:?} in the tensor set: {}",
                    spec.name, failure.message
                ))
            };
            handle.map(Handle::get).transpose().map_err(naming)
        };
        let program = &self.model.program;
        for spec in program.inputs() {
            self.inputs
                .push(fit("input", spec, find(&inputs, spec)?.as_deref())?);
        }
        for spec in program.outputs() {
            let tensor = match (find(&outputs, spec)?, spec.alias) {
                (None, Some(input)) => find(&inputs, &program.inputs()[input])?,
                (tensor, _) => tensor,
            };
            self.outputs.push(fit("output", spec, tensor.as_deref())?);
            self.written.extend(tensor);
        }
        Ok(())
    }

    pub fn run(&self) -> Result {
        let Model {
            session,
            core,
            id,
            name,
            ..
        } = &*self.model;
        let _traced = trace::span(
            Kind::Execute,
            *core,
            &[("model_id", (*id).into())],
            Some(name),
        );
        let _turn = lock(&session.cores[*core].turn);
        let counter = |counter| session.claim.counter(*core, counter);
        let start = Instant::now();
        counter(Counter::BusySince).store(now_ns(), Relaxed);
        let result = self.emulate(start);
        counter(Counter::BusySince).store(0, Relaxed);
        counter(Counter::BusyNs).fetch_add(start.elapsed().as_nanos() as u64, Relaxed);

        let result = result.and_then(|execution| {
            counter(Counter::Instructions).fetch_add(execution.instructions(), Relaxed);
            self.written.iter().for_each(|tensor| tensor.complete());
            self.report(&execution);
            if session.settings.fail_on_nan {
                self.refuse_nan()
            } else {
                Ok(())
            }
        });
        self.count(Status::of(&result));
        result
    }

    fn emulate(&self, start: Instant) -> Result<Execution> {
        let Model {
            session,
            core,
            id,
            name,
            program,
            ..
        } = &*self.model;
        let timeout = session.settings.timeout;
        let is_late = || timeout.is_some_and(|timeout| start.elapsed() > timeout);
        let mut options = session.settings.options();
        options.check = session.settings.check == Some(true);
        // An execution that leaves a NaN still completes, and has a status of its own.
        options.fail_on_nan = false;
        // A budget of time may begin after `nrt_init` has read the settings.
        options.notes_time = true;
        options.rank = self.model.rank.as_ref();
        options.give_up = timeout.map(|_| &is_late as _);
        // The profile's own run must not move the core's stream of stochastic rounding on.
        let rounding = std::mem::take(&mut options.rounding);
        let modelled = profile::of_execution(&self.model, &self.inputs, &options);
        options.rounding = rounding;
        options.core = *core;
        let _traced = match &modelled {
            Some(report) => self.trace_modelled(report.total_ns().round() as u64),
            None => trace::span(
                Kind::Running,
                *core,
                &[("model_id", (*id).into())],
                Some(name),
            ),
        };
        let outcome = storage::execute(program, &self.inputs, &self.outputs, &options);
        modelled.inspect(|report| profile::record(&self.model, report, outcome.is_err()));
        outcome.map_err(|error| {
            let hint = if is_late() {
                " (NEURON_RT_EXEC_TIMEOUT has passed, by this host's clock)"
            } else {
                ""
            };
            let failure = crate::status::Failure::from(error);
            failure
                .status
                .because(format_args!("model {name:?}: {}{hint}", failure.message))
        })
    }

    /// The core's clock follows the host's, unless the modelled runs outlast the emulated ones.
    fn trace_modelled(&self, ns: u64) -> trace::Span {
        let Model {
            session,
            core,
            id,
            name,
            ..
        } = &*self.model;
        let clock = &session.cores[*core].modelled_clock_ns;
        let start = now_ns().max(clock.load(Relaxed));
        clock.store(start.saturating_add(ns), Relaxed);
        let data = |time| {
            [
                ("model_id", (*id).into()),
                ("nc_timestamp_ns", time),
                ("nc_time_is_modelled", 1),
            ]
        };
        trace::span(Kind::Running, *core, &data(start), Some(name))
            .stopping_with(&data(start.saturating_add(ns)))
    }

    fn refuse_nan(&self) -> Result {
        for (spec, span) in self.model.program.outputs().iter().zip(&self.outputs) {
            if let Err(error) = span.read(|bytes| opentrn_runtime::refuse_nan(spec, bytes)) {
                trace::instant(
                    Kind::Numerical,
                    self.model.core,
                    &[("model_id", self.model.id.into())],
                );
                return Err(Status::Numerical.because(error));
            }
        }
        Ok(())
    }

    fn report(&self, execution: &Execution) {
        let Model {
            session,
            program,
            id,
            core,
            ..
        } = &*self.model;
        log!(
            Debug,
            "model {id} ran {} instructions in {:?}",
            execution.instructions(),
            execution.elapsed()
        );
        execution
            .fallbacks()
            .iter()
            .for_each(|fallback| log!(Info, "{}", fallback.why));
        if let Some(findings) = execution
            .findings()
            .filter(|findings| findings.warnings() > 0)
        {
            log!(Warning, "model {id}:\n{findings}");
        }
        let Some(path) = &session.settings.report else {
            return;
        };
        let mut report: Value =
            serde_json::from_str(&program.report(execution).to_json()).unwrap_or_default();
        report["tool"]["abi"] = json!("libnrt 2.0");
        report["libnrt"] = json!({"pid": std::process::id(), "model_id": id, "core": core});
        if let Err(error) = append_line("OPENTRN_REPORT", path, &report.to_string()) {
            log!(Warning, "{error}");
        }
    }

    fn count(&self, status: Status) {
        let counter = match status {
            Status::Success => Counter::Completed,
            Status::BadInput => Counter::BadInput,
            Status::Numerical => Counter::Numerical,
            Status::Timeout => Counter::TimedOut,
            Status::OutOfBounds => Counter::OutOfBounds,
            _ => Counter::OtherFailure,
        };
        self.model
            .session
            .claim
            .counter(self.model.core, counter)
            .fetch_add(1, Relaxed);
    }
}

/// An empty tensor may be left out.
fn fit(role: &str, spec: &TensorSpec, tensor: Option<&Tensor>) -> Result<Span> {
    let TensorSpec {
        name, dtype, shape, ..
    } = spec;
    let bytes = spec.bytes();
    ensure!(
        tensor.is_some() || bytes == 0,
        BadInput,
        "{role} {name:?} ({dtype}{shape:?}) is not in the {role} set"
    );
    let span = tensor.and_then(Tensor::storage).unwrap_or(Span::EMPTY);
    ensure!(
        span.len() == bytes,
        BadInput,
        "{role} {name:?} is {dtype}{shape:?}: {bytes} bytes, not {}",
        span.len()
    );
    Ok(span)
}
