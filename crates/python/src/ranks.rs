//! The ranks of a job of threads.

use std::num::NonZeroU32;
use std::time::Duration;

use opentrn_runtime::{self as runtime, Algorithm, JobOptions};
use pyo3::prelude::*;

use crate::{InputError, detached};

#[pyclass(frozen, module = "opentrn._native")]
pub struct Rank(pub runtime::Rank);

#[pymethods]
impl Rank {
    #[staticmethod]
    fn threads(
        py: Python,
        count: usize,
        algorithm: Option<&str>,
        ranks_per_node: Option<NonZeroU32>,
        timeout: Duration,
    ) -> PyResult<Vec<Rank>> {
        let unknown = |name| {
            let known = Vec::from_iter(Algorithm::ALL.iter().map(|it| it.name())).join(", ");
            InputError::new_err(format!("{name:?} is not an algorithm; choose from {known}"))
        };
        let mut job = JobOptions::default();
        job.algorithm = algorithm.map(|name| Algorithm::from_name(name).ok_or_else(|| unknown(name))).transpose()?;
        (job.ranks_per_node, job.timeout) = (ranks_per_node, timeout);
        Ok(detached(py, || runtime::Rank::threads(count, &job))?.into_iter().map(Rank).collect())
    }

    fn finish(&self, py: Python) -> PyResult<()> {
        detached(py, || self.0.conclude(|_| Ok(())))
    }

    /// Stops the other ranks. Returns whether this one failed only because another had.
    fn fail(&self, cause: &str) -> bool {
        self.0.communicator().fail(cause);
        self.0.is_echo()
    }
}
