//! Making tensors, and moving their bytes.

use std::time::{Duration, Instant};

use opentrn_driver::Counter;

use crate::cast::{Cast, Operand};
use crate::export::export;
use crate::handles::Handle;
use crate::pointers::{In, Out, Text};
use crate::session;
use crate::status::{Result, Status, ensure};
use crate::storage::{HostMemory, Span};
use crate::tensor::{Tensor, Transfer};
use crate::trace::{self, Kind};

const ON_DEVICE: u32 = 0;
/// On the host, and virtual, which differ only on hardware.
const ELSEWHERE: [u32; 2] = [1, 2];
/// How often a wait looks whether its tensor is still there. The number is a guess.
const WAIT_SLICE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
#[repr(C)]
struct Operation {
    offset: usize,
    size: usize,
    buffer: HostMemory,
}

#[repr(C)]
struct Batch {
    tensor: Handle<Tensor>,
    operations: In<Operation>,
    count: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Allocation {
    address: u64,
    size: usize,
    stack: i32,
}

pub fn reading(
    tensor: &Tensor,
    buffer: HostMemory,
    offset: usize,
    size: usize,
) -> Result<Transfer> {
    Transfer::between(tensor.part(offset, size)?, Span::of_host(buffer, size)?)
}

pub fn writing(
    tensor: &Tensor,
    buffer: HostMemory,
    offset: usize,
    size: usize,
) -> Result<Transfer> {
    reading(tensor, buffer, offset, size)
        .map(|Transfer { to, from }| Transfer { to: from, from: to })
}

/// Each end is a tensor and an offset.
pub fn copying(
    from: (Handle<Tensor>, usize),
    to: (Handle<Tensor>, usize),
    size: usize,
) -> Result<Transfer> {
    Transfer::between(
        from.0.get()?.part(from.1, size)?,
        to.0.get()?.part(to.1, size)?,
    )
}

pub fn casting(from: In<Operand>, to: In<Operand>, count: usize) -> Result<Cast> {
    Cast::new(
        &*session::current()?,
        from.slice(1)?[0],
        to.slice(1)?[0],
        count,
    )
}

pub fn run_traced(kind: Kind, tensor: &Tensor, transfer: &Transfer) {
    let _traced = trace::span(
        kind,
        transfer.core(),
        &[("tensor_id", tensor.id), ("size", transfer.to.len() as u64)],
        None,
    );
    transfer.run();
}

/// Nothing moves unless every operation is valid.
fn run_batches(
    kind: Kind,
    batches: &[Batch],
    plan: fn(&Tensor, HostMemory, usize, usize) -> Result<Transfer>,
) -> Result {
    session::check()?;
    let mut transfers = Vec::new();
    for batch in batches {
        let tensor = batch.tensor.get()?;
        for &Operation {
            offset,
            size,
            buffer,
        } in batch.operations.slice(batch.count as usize)?
        {
            transfers.push(plan(&tensor, buffer, offset, size)?);
        }
    }
    let core = transfers.first().map_or(0, Transfer::core);
    let _traced = trace::span(kind, core, &[("num_batches", batches.len() as u64)], None);
    transfers.iter().for_each(Transfer::run);
    Ok(())
}

fn note(kind: Kind, tensor: &Tensor) {
    let span = tensor.storage().unwrap_or(Span::EMPTY);
    trace::span(
        kind,
        span.core.unwrap_or(0),
        &[("tensor_id", tensor.id), ("size", span.len() as u64)],
        None,
    );
}

export!(
    fn nrt_tensor_allocate(
        placement: u32,
        core: i32,
        size: usize,
        name: Text,
        out: Out<Handle<Tensor>>,
    ) -> Status {
        let session = session::current()?;
        out.check()?;
        let device = if placement == ON_DEVICE {
            let core = session.core(core)?;
            Some((
                core,
                session
                    .claim
                    .charge(core, Counter::TensorBytes, size as u64)?,
            ))
        } else {
            ensure!(
                ELSEWHERE.contains(&placement),
                Invalid,
                "{placement} is no placement"
            );
            None
        };
        let tensor = Tensor::new(
            name.optional().as_deref(),
            Some(Span::poisoned(size, device)?),
        );
        note(Kind::Allocate, &tensor);
        Handle::create(tensor, out)
    }

    fn nrt_tensor_allocate_empty(name: Text, out: Out<Handle<Tensor>>) -> Status {
        session::check()?;
        Handle::create(Tensor::new(name.optional().as_deref(), None), out)
    }

    fn nrt_tensor_allocate_slice(
        source: Handle<Tensor>,
        offset: usize,
        size: usize,
        name: Text,
        out: Out<Handle<Tensor>>,
    ) -> Status {
        Handle::create(
            Tensor::new(
                name.optional().as_deref(),
                Some(source.get()?.part(offset, size)?),
            ),
            out,
        )
    }

    fn nrt_tensor_attach_buffer(tensor: Handle<Tensor>, buffer: HostMemory, size: usize) -> Status {
        tensor.get()?.attach(Span::of_host(buffer, size)?);
        Ok(())
    }

    fn nrt_tensor_free(tensor: Out<Handle<Tensor>>) {
        Handle::remove_at(tensor)?.inspect(|tensor| note(Kind::Free, tensor));
        Ok(())
    }

    fn nrt_tensor_read(
        tensor: Handle<Tensor>,
        buffer: HostMemory,
        offset: usize,
        size: usize,
    ) -> Status {
        let tensor = tensor.get()?;
        reading(&tensor, buffer, offset, size)
            .map(|transfer| run_traced(Kind::Read, &tensor, &transfer))
    }

    fn nrt_tensor_write(
        tensor: Handle<Tensor>,
        buffer: HostMemory,
        offset: usize,
        size: usize,
    ) -> Status {
        let tensor = tensor.get()?;
        writing(&tensor, buffer, offset, size)
            .map(|transfer| run_traced(Kind::Write, &tensor, &transfer))
    }

    fn nrt_tensor_read_batch(batches: In<Batch>, count: usize, _untracked: bool) -> Status {
        run_batches(Kind::ReadBatch, batches.slice(count)?, reading)
    }

    fn nrt_tensor_write_batch(batches: In<Batch>, count: usize, _untracked: bool) -> Status {
        run_batches(Kind::WriteBatch, batches.slice(count)?, writing)
    }

    fn nrt_tensor_copy(
        from: Handle<Tensor>,
        from_at: usize,
        to: Handle<Tensor>,
        to_at: usize,
        size: usize,
    ) -> Status {
        copying((from, from_at), (to, to_at), size).map(|transfer| transfer.run())
    }

    fn nrt_tensor_cast(from: In<Operand>, to: In<Operand>, count: usize) -> Status {
        casting(from, to, count).map(|cast| cast.run())
    }

    fn nrt_tensor_memset(tensor: Handle<Tensor>, offset: usize, value: i32, size: usize) -> Status {
        tensor
            .get()?
            .part(offset, size)
            .map(|span| span.fill(value as u8))
    }

    fn nrt_memcpy_to_device(to: HostMemory, from: HostMemory, size: usize) -> Status {
        Transfer::between(Span::of_host(from, size)?, Span::of_host(to, size)?)
            .map(|transfer| transfer.run())
    }

    fn nrt_tensor_get_size(tensor: Handle<Tensor>) -> usize {
        Ok(tensor.get()?.storage().map_or(0, |span| span.len()))
    }

    fn nrt_tensor_get_va(tensor: Handle<Tensor>) -> *const u8 {
        Ok(tensor.get()?.whole()?.address())
    }

    fn nrt_tensor_get_device_allocation_info(
        tensor: Handle<Tensor>,
        info: Out<Allocation>,
    ) -> Status {
        let span = tensor.get()?.whole()?;
        let claim = &session::current()?.claim;
        let core = span
            .core
            .ok_or_else(|| Status::Invalid.because("the tensor is not on a device"))?;
        let stack = (claim.stack(core) % claim.machine.instance.chip.stacks) as i32;
        info.set(Allocation {
            address: span.address().addr() as u64,
            size: span.len(),
            stack,
        })
    }

    fn nrt_tensor_check_output_completion(
        tensor: Handle<Tensor>,
        microseconds: i64,
        count: u64,
    ) -> Status {
        let start = Instant::now();
        let patience = microseconds
            .try_into()
            .map_or(Duration::MAX, Duration::from_micros);
        while !tensor.get()?.await_completions(
            count,
            patience.saturating_sub(start.elapsed()).min(WAIT_SLICE),
        ) {
            if start.elapsed() >= patience {
                return Err(Status::Timeout.routinely(format_args!(
                    "the tensor has not been written {count} times"
                )));
            }
        }
        Ok(())
    }

    fn nrt_tensor_reset_output_completion(tensor: Handle<Tensor>) -> Status {
        tensor.get().map(|tensor| tensor.reset_completions())
    }
);
