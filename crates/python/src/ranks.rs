//! The ranks of a job of threads, or of processes that PyTorch connects.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use opentrn_runtime::settings::values;
use opentrn_runtime::{self as runtime, Algorithm};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::{detached, settings, signals};

type Deliver = Box<dyn Fn(u32, Option<Vec<u8>>) + Send + Sync>;

#[pyclass(frozen, module = "opentrn._native")]
pub struct Rank {
    pub member: runtime::Rank,
    /// Ends its executions, whose thread sees no signal.
    pub is_stopped: AtomicBool,
    /// Only where Python moves its messages.
    deliver: Option<Deliver>,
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
                deliver: None,
            })
            .collect())
    }

    /// `post(peer, message)` must not wait. What it raises, as it does after Ctrl-C, fails the job.
    #[staticmethod]
    fn gloo(
        py: Python,
        index: u32,
        count: u32,
        timeout: Option<Duration>,
        post: Py<PyAny>,
    ) -> PyResult<Rank> {
        let mut job = settings::current(py)?.job;
        job.timeout = timeout.unwrap_or(job.timeout);
        let post = move |peer: u32, message: Vec<u8>| {
            let call = |py: Python| post.call1(py, (peer, PyByteArray::new(py, &message)));
            Python::try_attach(call)
                .is_some_and(|posted| posted.map_err(signals::raise_soon).is_ok())
        };
        let (member, deliver) = runtime::Rank::gloo(index, count, &job, Box::new(post));
        Ok(Rank {
            member,
            is_stopped: AtomicBool::new(false),
            deliver: Some(Box::new(deliver)),
        })
    }

    /// No message means that the peer has gone away.
    fn deliver(&self, peer: u32, message: Option<Bound<PyByteArray>>) {
        if let Some(deliver) = &self.deliver {
            deliver(peer, message.map(|message| message.to_vec()));
        }
    }

    fn agree(&self, py: Python, group: Vec<u32>, what: &str, origin: &str) -> PyResult<()> {
        let communicator = self.member.communicator();
        detached(py, || Ok(communicator.agree(&group, what, origin)?))
    }

    fn finish(&self, py: Python) -> PyResult<()> {
        detached(py, || self.member.conclude(|_| Ok(())))
    }

    fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }

    /// Stops the other ranks. Returns whether this one failed only because another had.
    fn fail(&self, py: Python, cause: &str) -> bool {
        py.detach(|| {
            self.member.communicator().fail(cause);
            self.member.is_echo()
        })
    }
}
