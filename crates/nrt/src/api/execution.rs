//! Executing on the caller's thread.

use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::execute::Request;
use crate::export::{export, report};
use crate::handles::Handle;
use crate::model::Model;
use crate::queue::Unit;
use crate::status::{Result, Status, ensure};
use crate::tensor::TensorSet;
use crate::{lock, session};

/// Takes the caller's own pointer, the model's id, the core, the job's id and the status.
type Callback = extern "C" fn(usize, u32, u32, u64, Status);

static CALLBACK: Mutex<Option<(Callback, usize)>> = Mutex::new(None);

/// In the vendor's implicit asynchronous mode, the outcome goes to the callback in place of the caller.
fn execute(request: &Request, times: i32) -> Result {
    static NEXT_JOB: AtomicU64 = AtomicU64::new(1);
    let result = (0..times).try_for_each(|_| request.run());
    let Model { session, id, core, .. } = &*request.model;
    let registered = session.settings.implicit_async.then(|| *lock(&CALLBACK)).flatten();
    let Some((callback, context)) = registered else { return result };
    let result = result.inspect_err(|failure| report("nrt_execute", failure));
    callback(context, *id, *core as u32, NEXT_JOB.fetch_add(1, Relaxed), Status::of(&result));
    Ok(())
}

export! {
    fn nrt_execute(model: Handle<Model>, inputs: Handle<TensorSet>, outputs: Handle<TensorSet>) -> Status {
        execute(&Request::new(model, inputs, outputs)?, 1)
    }

    fn nrt_execute_repeat(
        model: Handle<Model>,
        inputs: Handle<TensorSet>,
        outputs: Handle<TensorSet>,
        times: i32,
    ) -> Status {
        let request = Request::new(model, inputs, outputs)?;
        ensure!(times > 0, Invalid, "the count must be at least 1, not {times}");
        execute(&request, times)
    }

    fn nrt_register_async_exec_callback(callback: Option<Callback>, context: usize) -> Status {
        *lock(&CALLBACK) = callback.map(|callback| (callback, context));
        Ok(())
    }

    fn nrt_async_drain_queued_execs(core: i32) -> Status {
        let session = session::current()?;
        session.queues.get(session.core(core)?, Unit::Compute, 0).map(|queue| queue.drain())
    }
}
