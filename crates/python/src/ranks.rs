//! The ranks of a job of threads.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentrn_runtime::settings::values;
use opentrn_runtime::{self as runtime, Algorithm};
use pyo3::prelude::*;

use crate::{detached, settings};

#[pyclass(frozen, module = "opentrn._native")]
pub struct Rank {
    pub member: runtime::Rank,
    /// Ends its executions, whose thread sees no signal.
    pub is_stopped: AtomicBool,
}

#[pymethods]
impl Rank {
    #[staticmethod]
    fn threads(
        py: Python,
        count: usize,
        algorithm: Option<&str>,
        ranks_per_node: Option<NonZeroU32>,
        timeout: Option<Duration>,
    ) -> PyResult<Vec<Rank>> {
        let named = |text: &str| values::named(text, Algorithm::ALL, Algorithm::name);
        let mut job = settings::current(py)?.job;
        job.algorithm = settings::argument("algorithm", algorithm, named)?.or(job.algorithm);
        job.ranks_per_node = ranks_per_node.or(job.ranks_per_node);
        job.timeout = timeout.unwrap_or(job.timeout);
        Ok(detached(py, || runtime::Rank::threads(count, &job))?
            .into_iter()
            .map(|member| Rank {
                member,
                is_stopped: AtomicBool::new(false),
            })
            .collect())
    }

    fn finish(&self, py: Python) -> PyResult<()> {
        detached(py, || self.member.conclude(|_| Ok(())))
    }

    fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }

    /// Stops the other ranks. Returns whether this one failed only because another had.
    fn fail(&self, cause: &str) -> bool {
        self.member.communicator().fail(cause);
        self.member.is_echo()
    }
}
