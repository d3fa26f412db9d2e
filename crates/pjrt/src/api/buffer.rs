//! Buffers, and transfers to and from the host.

use std::ffi::c_void;
use std::sync::Arc;

use opentrn_runtime::{Error, Fault};

use super::status::READY;
use super::{Header, List, functions, owned};
use crate::array::{Array, Element, Shape, allocate};
use crate::machine::{Device, Machine};
use crate::unsupported;

/// `PJRT_Buffer_MemoryLayout`, read as its tiled form.
#[repr(C)]
struct Layout {
    header: Header,
    tiled: Header,
    minor_to_major: List<i64>,
    tile_sizes: [usize; 2],
    tiles: usize,
    kind: i32,
}

fn check_c_order(layout: Option<&Layout>) -> Result<(), Error> {
    let in_order = |layout: &Layout| {
        // SAFETY: a layout of kind 0 is in the tiled form.
        unsafe { layout.minor_to_major.get() }
            .iter()
            .rev()
            .is_sorted()
    };
    match layout.is_none_or(|layout| layout.kind == 0 && layout.tiles == 0 && in_order(layout)) {
        true => Ok(()),
        false => Err(unsupported("a layout other than C order")),
    }
}

/// Packs an array that is not empty.
///
/// # Safety
/// Every element that `dims` and `strides` reach from `from` is readable.
unsafe fn pack(to: &mut [u8], from: *const u8, dims: &[i64], strides: &[i64]) {
    let mut run = to.len();
    let is_packed = dims.iter().zip(strides).all(|(&size, &stride)| {
        run /= size as usize;
        size == 1 || stride as usize == run
    });
    if is_packed {
        // SAFETY: the caller's promise.
        return unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
    }
    for (index, part) in to.chunks_exact_mut(to.len() / dims[0] as usize).enumerate() {
        // SAFETY: this is a part of what the caller promised.
        unsafe {
            pack(
                part,
                from.offset(index as isize * strides[0] as isize),
                &dims[1..],
                &strides[1..],
            )
        };
    }
}

functions! {
    Client_BufferFromHostBuffer(a: {
        client: usize, data: *const u8, element: i32, dims: List<i64>, strides: List<i64>,
        semantics: i32, device: Option<&'static Device>, memory: Option<&'static Device>,
        layout: Option<&'static Layout>, done: *mut c_void, buffer: *mut Array,
    }) {
        check_c_order(a.layout)?;
        // SAFETY: the caller's list.
        let dims = unsafe { a.dims.get() };
        let shape = Shape { element: Element::from_code(a.element)?, dims: dims.to_vec() };
        let mut data = allocate(shape.bytes())?;
        if !data.is_empty() {
            // SAFETY: the caller's array. With no strides it is in C order.
            unsafe { pack(&mut data, a.data, dims, a.strides.get()) };
        }
        let device = a.memory.or(a.device).unwrap_or(Machine::get().local_devices()[0]);
        a.buffer = owned(Array::new(shape, device, Arc::new(data)));
        a.done = READY;
    }
    Buffer_ToHostBuffer(a: {
        buffer: &'static Array, layout: Option<&'static Layout>, to: *mut u8, room: usize,
        done: *mut c_void,
    }) {
        check_c_order(a.layout)?;
        let data = a.buffer.data()?;
        if a.to.is_null() {
            a.room = data.len();
        } else if a.room < data.len() {
            let message = format!("{} bytes do not fit in {}", data.len(), a.room);
            return Err(Error::new(Fault::Input, message));
        } else {
            // SAFETY: the caller has room.
            unsafe { data.as_ptr().copy_to_nonoverlapping(a.to, data.len()) };
        }
        a.done = READY;
    }
    Buffer_CopyToDevice | Buffer_CopyToMemory(a: {
        buffer: &'static Array, device: &'static Device, copy: *mut Array,
    }) {
        a.copy = owned(Array::new(a.buffer.shape.clone(), a.device, a.buffer.data()?));
    }
    Buffer_Destroy(a: { buffer: Option<Box<Array>> }) { drop(a.buffer.take()); }
    Buffer_ElementType(a: { buffer: &'static Array, element: Element }) {
        a.element = a.buffer.shape.element;
    }
    Buffer_Dimensions | Buffer_UnpaddedDimensions(a: { buffer: &'static Array, dims: List<i64> }) {
        a.dims = List::of(&a.buffer.shape.dims);
    }
    Buffer_DynamicDimensionIndices(a: { buffer: usize, indices: List<usize> }) {
        a.indices = List::of(&[]);
    }
    Buffer_OnDeviceSizeInBytes(a: { buffer: &'static Array, bytes: usize }) {
        a.bytes = a.buffer.shape.bytes();
    }
    Buffer_Device | Buffer_Memory(a: { buffer: &'static Array, device: *const Device }) {
        a.device = a.buffer.device;
    }
    Buffer_Delete(a: { buffer: &'static Array }) { a.buffer.delete(); }
    Buffer_IsDeleted(a: { buffer: &'static Array, is_deleted: bool }) {
        a.is_deleted = a.buffer.data().is_err();
    }
    Buffer_IsOnCpu(a: { buffer: usize, is_on_cpu: bool }) { a.is_on_cpu = false; }
    Buffer_ReadyEvent(a: { buffer: usize, event: *mut c_void }) { a.event = READY; }
    Buffer_UnsafePointer | Buffer_OpaqueDeviceMemoryDataPointer(a: {
        buffer: &'static Array, start: *const u8,
    }) {
        a.start = a.buffer.data()?.as_ptr();
    }
    Buffer_IncreaseExternalReferenceCount(a: { buffer: &'static Array }) { a.buffer.lend()?; }
    Buffer_DecreaseExternalReferenceCount(a: { buffer: &'static Array }) { a.buffer.take_back()?; }
}
