//! `nrta_*`, version 3.0: arguments are checked at once, and the work is done in a queue.

use std::sync::Arc;

use super::tensors::{casting, copying, reading, run_traced, writing};
use crate::cast::Operand;
use crate::execute::Request;
use crate::export::export;
use crate::handles::Handle;
use crate::linux::Event;
use crate::model::Model;
use crate::pointers::{In, Out, StatusPlace};
use crate::queue::{Job, Queue, Unit};
use crate::session;
use crate::status::{Result, Status};
use crate::storage::HostMemory;
use crate::tensor::{Tensor, TensorSet, Transfer};
use crate::trace::Kind;

pub fn queue_of(core: i64, unit: Unit, index: i32) -> Result<Arc<Queue>> {
    let session = session::current()?;
    session.queues.get(session.core(core)?, unit, index)
}

/// A `core` of -1 stands for that of the tensors.
fn tensor_queue(transfer: &Transfer, core: i32, index: i32) -> Result<Arc<Queue>> {
    queue_of(
        if core == -1 {
            transfer.core() as i64
        } else {
            core.into()
        },
        Unit::TensorOp,
        index,
    )
}

/// `outcome` and `request` may be null, and are left alone unless the work is accepted.
pub fn schedule(
    name: &'static str,
    queue: Arc<Queue>,
    outcome: StatusPlace,
    request: Out<u64>,
    work: impl FnOnce() -> Result + Send + 'static,
) -> Result {
    request.offer(queue.submit(Job {
        name,
        outcome,
        work: Box::new(work),
    })?);
    Ok(())
}

export!(
    fn nrta_tensor_write(
        tensor: Handle<Tensor>,
        buffer: HostMemory,
        offset: usize,
        size: usize,
        core: i32,
        queue: i32,
        outcome: StatusPlace,
        request: Out<u64>,
    ) -> Status {
        let tensor = tensor.get()?;
        let transfer = writing(&tensor, buffer, offset, size)?;
        schedule(
            "nrta_tensor_write",
            tensor_queue(&transfer, core, queue)?,
            outcome,
            request,
            move || {
                run_traced(Kind::Write, &tensor, &transfer);
                Ok(())
            },
        )
    }

    fn nrta_tensor_read(
        buffer: HostMemory,
        tensor: Handle<Tensor>,
        offset: usize,
        size: usize,
        core: i32,
        queue: i32,
        outcome: StatusPlace,
        request: Out<u64>,
    ) -> Status {
        let tensor = tensor.get()?;
        let transfer = reading(&tensor, buffer, offset, size)?;
        schedule(
            "nrta_tensor_read",
            tensor_queue(&transfer, core, queue)?,
            outcome,
            request,
            move || {
                run_traced(Kind::Read, &tensor, &transfer);
                Ok(())
            },
        )
    }

    fn nrta_tensor_copy(
        from: Handle<Tensor>,
        from_at: usize,
        to: Handle<Tensor>,
        to_at: usize,
        size: usize,
        core: i32,
        queue: i32,
        outcome: StatusPlace,
        request: Out<u64>,
    ) -> Status {
        let transfer = copying((from, from_at), (to, to_at), size)?;
        schedule(
            "nrta_tensor_copy",
            tensor_queue(&transfer, core, queue)?,
            outcome,
            request,
            move || {
                transfer.run();
                Ok(())
            },
        )
    }

    fn nrta_tensor_cast(
        from: In<Operand>,
        to: In<Operand>,
        count: usize,
        core: i32,
        queue: i32,
        outcome: StatusPlace,
        request: Out<u64>,
    ) -> Status {
        let cast = casting(from, to, count)?;
        schedule(
            "nrta_tensor_cast",
            tensor_queue(&cast.bytes, core, queue)?,
            outcome,
            request,
            move || {
                cast.run();
                Ok(())
            },
        )
    }

    fn nrta_execute_schedule(
        model: Handle<Model>,
        inputs: Handle<TensorSet>,
        outputs: Handle<TensorSet>,
        queue: i32,
        outcome: StatusPlace,
        request: Out<u64>,
    ) -> Status {
        let execution = Request::new(model, inputs, outputs)?;
        let queue = queue_of(execution.model.core as i64, Unit::Compute, queue)?;
        schedule(
            "nrta_execute_schedule",
            queue,
            outcome,
            request,
            move || execution.run(),
        )
    }

    fn nrta_is_completed(request: u64, completed: Out<bool>) -> Status {
        let (queue, number) = session::current()?.queues.find(request)?;
        completed.set(queue.is_complete(number))
    }

    fn nrta_get_sequence(core: u32, unit: u32, queue: i32, request: Out<u64>) -> Status {
        request.set(queue_of(core.into(), Unit::numbered(unit)?, queue)?.last_completed())
    }

    fn nrta_event_register_seq_id_completion(request: u64, descriptor: i32) -> Status {
        let (queue, number) = session::current()?.queues.find(request)?;
        Event::of(descriptor).map(|event| queue.watch(number, event))
    }

    fn nrta_event_register_xu_completion(
        core: i32,
        unit: u32,
        queue: i32,
        descriptor: i32,
    ) -> Status {
        let queue = queue_of(core.into(), Unit::numbered(unit)?, queue)?;
        Event::of(descriptor).map(|event| queue.listen(event))
    }
);
