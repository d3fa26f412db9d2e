//! The memory behind tensors. As on a chip, ordering the uses of the same bytes is the caller's
//! job.
#![allow(unsafe_code, reason = "memory that C also reaches")]

use std::sync::Arc;

use opentrn_driver::Charge;
use opentrn_runtime::{Execution, Model, Options};
use opentrn_tensors::Buffer;
use opentrn_tensors::poison::{FirstWriter, HugePages};

use crate::status::{Result, Status, ensure};

/// The caller's memory. Only a caller can make one, and it promises that it is as long as the size
/// given with it.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct HostMemory(*mut u8);

/// What keeps a span's bytes alive.
struct Owner {
    _buffer: Buffer,
    _charge: Option<Charge>,
}

/// Bytes that are valid for as long as this lives. Cloning shares them.
#[derive(Clone)]
pub struct Span {
    start: *mut u8,
    length: usize,
    /// `None` for the caller's memory.
    _owner: Option<Arc<Owner>>,
    /// The core whose HBM holds it; `None` on the host.
    pub core: Option<usize>,
}

// SAFETY: the bytes belong to no thread, and are reached only through raw pointers.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Span {
    pub const EMPTY: Span = Span {
        start: std::ptr::dangling_mut(),
        length: 0,
        _owner: None,
        core: None,
    };

    pub fn poisoned(length: usize, device: Option<(usize, Charge)>) -> Result<Span> {
        let no_room = |cause| {
            Status::Resource.because(format_args!(
                "the host has no room for {length} bytes: {cause}"
            ))
        };
        let mut buffer = Buffer::poisoned(length, FirstWriter::Anyone).map_err(no_room)?;
        let (core, charge) = device.unzip();
        let start = buffer.as_mut_ptr();
        Ok(Span {
            start,
            length,
            _owner: Some(Arc::new(Owner {
                _buffer: buffer,
                _charge: charge,
            })),
            core,
        })
    }

    pub fn of_host(memory: HostMemory, length: usize) -> Result<Span> {
        if length == 0 {
            return Ok(Span::EMPTY);
        }
        ensure!(!memory.0.is_null(), Invalid, "the buffer is null");
        ensure!(
            length <= isize::MAX as usize,
            Invalid,
            "no buffer has {length} bytes"
        );
        Ok(Span {
            start: memory.0,
            length,
            _owner: None,
            core: None,
        })
    }

    pub fn len(&self) -> usize {
        self.length
    }

    pub fn address(&self) -> *const u8 {
        self.start
    }

    /// `None` if it does not lie within.
    pub fn part(&self, offset: usize, length: usize) -> Option<Span> {
        let fits = offset
            .checked_add(length)
            .is_some_and(|end| end <= self.length);
        fits.then(|| Span {
            start: self.start.wrapping_add(offset),
            length,
            ..self.clone()
        })
    }

    /// The two may overlap.
    pub fn copy_from(&self, source: &Span) {
        assert_eq!(self.length, source.length);
        self.write(HugePages::provide_all);
        // SAFETY: both are valid for that length.
        unsafe { self.start.copy_from(source.start, self.length) }
    }

    pub fn fill(&self, byte: u8) {
        self.write(HugePages::provide_all);
        // SAFETY: it is valid for its length.
        unsafe { self.start.write_bytes(byte, self.length) }
    }

    pub fn read<R>(&self, reader: impl FnOnce(&[u8]) -> R) -> R {
        // SAFETY: it is valid for its length, and the caller does not write it meanwhile.
        reader(unsafe { &*self.raw() })
    }

    pub fn write<R>(&self, writer: impl FnOnce(&mut [u8]) -> R) -> R {
        // SAFETY: it is valid for its length, and the caller does not touch it meanwhile.
        writer(unsafe { &mut *self.raw() })
    }

    fn raw(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.start, self.length)
    }
}

pub fn read_all<R>(spans: &[Span], reader: impl FnOnce(&[&[u8]]) -> R) -> R {
    // SAFETY: each is valid for its length, and the caller does not write it meanwhile.
    reader(
        &spans
            .iter()
            .map(|span| unsafe { &*span.raw() })
            .collect::<Vec<_>>(),
    )
}

pub fn execute(
    model: &Model,
    inputs: &[Span],
    outputs: &[Span],
    options: &Options,
) -> std::result::Result<Execution, opentrn_runtime::Error> {
    let inputs: Vec<_> = inputs.iter().map(|span| span.raw().cast_const()).collect();
    let outputs: Vec<_> = outputs.iter().map(Span::raw).collect();
    // SAFETY: the spans outlive the call, and the caller leaves an execution's tensors alone.
    unsafe { model.execute_foreign(&inputs, &outputs, options) }
}
