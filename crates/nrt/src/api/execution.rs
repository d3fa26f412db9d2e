//! Executing on the caller's thread.

use crate::execute::Request;
use crate::export::export;
use crate::handles::Handle;
use crate::model::Model;
use crate::queue::Unit;
use crate::session;
use crate::status::{Status, ensure};
use crate::tensor::TensorSet;

export!(
    fn nrt_execute(
        model: Handle<Model>,
        inputs: Handle<TensorSet>,
        outputs: Handle<TensorSet>,
    ) -> Status {
        Request::new(model, inputs, outputs)?.run()
    }

    fn nrt_execute_repeat(
        model: Handle<Model>,
        inputs: Handle<TensorSet>,
        outputs: Handle<TensorSet>,
        times: i32,
    ) -> Status {
        let request = Request::new(model, inputs, outputs)?;
        ensure!(
            times > 0,
            Invalid,
            "the count must be at least 1, not {times}"
        );
        (0..times).try_for_each(|_| request.run())
    }

    /// The mode in which the callback was called is gone from the SDK.
    fn nrt_register_async_exec_callback(_callback: usize, _context: usize) -> Status {
        Ok(())
    }

    fn nrt_async_drain_queued_execs(core: i32) -> Status {
        let session = session::current()?;
        session
            .queues
            .get(session.core(core)?, Unit::Compute, 0)
            .map(|queue| queue.drain())
    }
);
