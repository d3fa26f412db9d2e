//! `nrta_*`: arguments are checked at once, and the work is done in a queue.

use std::fs::File;
use std::os::fd::{FromRawFd, IntoRawFd};

use super::tensors::{copying, reading, run_traced, writing};
use crate::execute::Request;
use crate::export::export;
use crate::handles::Handle;
use crate::model::Model;
use crate::pointers::Out;
use crate::queue::{Fault, Job, Tracker, Unit};
use crate::session;
use crate::status::{Result, Status, ensure};
use crate::storage::HostMemory;
use crate::tensor::{Tensor, TensorSet};
use crate::trace::Kind;

/// The last three arguments of every function that schedules. The tracker and the place for the id may be null.
pub type Ticket = (i32, Handle<Tracker>, Out<u64>);

pub fn schedule(
    name: &'static str,
    (core, unit): (usize, Unit),
    (queue, tracker, request): Ticket,
    work: impl FnOnce() -> Result + Send + 'static,
) -> Result {
    let tracker = (!tracker.is_null()).then(|| tracker.get()).transpose()?;
    if let Some(other) = tracker.as_ref().map(|tracker| tracker.core) {
        ensure!(other == core, Invalid, "the request is for core {core}, and the error tracker for core {other}");
    }
    let queue = session::current()?.queues.get(core, unit, queue)?;
    request.offer(queue.submit(Job { name, tracker, work: Box::new(work) })?);
    Ok(())
}

/// Ours to signal, and the caller's to poll and close.
#[allow(unsafe_code, reason = "a call into the C library")]
fn event_pair() -> std::io::Result<(File, File)> {
    // SAFETY: it takes only numbers.
    let descriptor = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) };
    if descriptor < 0 {
        return Err(std::io::Error::last_os_error());
    }
    // SAFETY: it was just opened, and has no other owner.
    let theirs = unsafe { File::from_raw_fd(descriptor) };
    Ok((theirs.try_clone()?, theirs))
}

export! {
    fn nrta_tensor_write(
        tensor: Handle<Tensor>,
        buffer: HostMemory,
        offset: usize,
        size: usize,
        queue: i32,
        tracker: Handle<Tracker>,
        request: Out<u64>,
    ) -> Status {
        let tensor = tensor.get()?;
        let transfer = writing(&tensor, buffer, offset, size)?;
        schedule("nrta_tensor_write", (transfer.core(), Unit::Write), (queue, tracker, request), move || {
            run_traced(Kind::Write, &tensor, &transfer);
            Ok(())
        })
    }

    fn nrta_tensor_read(
        buffer: HostMemory,
        tensor: Handle<Tensor>,
        offset: usize,
        size: usize,
        queue: i32,
        tracker: Handle<Tracker>,
        request: Out<u64>,
    ) -> Status {
        let tensor = tensor.get()?;
        let transfer = reading(&tensor, buffer, offset, size)?;
        schedule("nrta_tensor_read", (transfer.core(), Unit::Read), (queue, tracker, request), move || {
            run_traced(Kind::Read, &tensor, &transfer);
            Ok(())
        })
    }

    fn nrta_tensor_copy(
        from: Handle<Tensor>,
        from_at: usize,
        to: Handle<Tensor>,
        to_at: usize,
        size: usize,
        queue: i32,
        tracker: Handle<Tracker>,
        request: Out<u64>,
    ) -> Status {
        let transfer = copying((from, from_at), (to, to_at), size)?;
        schedule("nrta_tensor_copy", (transfer.core(), Unit::Copy), (queue, tracker, request), move || {
            transfer.run();
            Ok(())
        })
    }

    fn nrta_execute_schedule(
        model: Handle<Model>,
        inputs: Handle<TensorSet>,
        outputs: Handle<TensorSet>,
        queue: i32,
        tracker: Handle<Tracker>,
        request: Out<u64>,
    ) -> Status {
        let execution = Request::new(model, inputs, outputs)?;
        let unit = (execution.model.core, Unit::Compute);
        schedule("nrta_execute_schedule", unit, (queue, tracker, request), move || execution.run())
    }

    fn nrta_is_completed(request: u64, completed: Out<bool>) -> Status {
        let (queue, number) = session::current()?.queues.find(request)?;
        completed.set(queue.is_complete(number))
    }

    fn nrta_get_sequence(core: u32, unit: u32, queue: i32, request: Out<u64>) -> Status {
        let session = session::current()?;
        ensure!((unit as usize) < Unit::ALL.len(), Invalid, "{unit} is no kind of execution unit");
        request.set(session.queues.get(session.core(core)?, Unit::ALL[unit as usize], queue)?.last_completed())
    }

    fn nrta_get_completion_handle(request: u64, descriptor: Out<i32>) -> Status {
        let (queue, number) = session::current()?.queues.find(request)?;
        descriptor.check()?;
        let (ours, theirs) = event_pair().map_err(|cause| Status::Resource.because(cause))?;
        queue.watch(number, ours);
        descriptor.set(theirs.into_raw_fd())
    }

    fn nrta_error_tracker_create(core: u32, tracker: Out<Handle<Tracker>>) -> Status {
        Handle::create(Tracker::new(session::current()?.core(core)?), tracker)
    }

    fn nrta_error_tracker_destroy(tracker: Handle<Tracker>) {
        if tracker.is_null() { Ok(()) } else { tracker.remove().map(drop) }
    }

    fn nrta_error_tracker_get_list(tracker: Handle<Tracker>, list: Out<*const Fault>, count: Out<usize>) -> Status {
        let (faults, length) = tracker.get()?.show();
        list.set(faults).and_then(|()| count.set(length))
    }
}
