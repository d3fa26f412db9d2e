//! Reading a DLPack capsule. NumPy's own reader refuses bfloat16 and the 8-bit floats.
#![allow(unsafe_code, reason = "a C structure from another library")]

use std::ffi::c_void;

use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::InputError;

const CPU: i32 = 1;
/// NumPy's limit.
const MAX_RANK: usize = 64;

/// `DLTensor`, which starts `DLManagedTensor`.
#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// What a capsule describes. The capsule is left unconsumed, so it frees the tensor when this goes.
#[pyclass(frozen, get_all, module = "opentrn._native")]
pub struct Imported {
    capsule: Py<PyCapsule>,
    address: usize,
    code: u8,
    bits: u8,
    shape: Vec<i64>,
    /// In elements; `None` for C order.
    strides: Option<Vec<i64>>,
}

#[pymethods]
impl Imported {
    #[new]
    fn new(capsule: Bound<PyCapsule>) -> PyResult<Imported> {
        // SAFETY: a capsule of this name holds a `DLManagedTensor`, for as long as the capsule
        // lives.
        let tensor = unsafe {
            capsule
                .pointer_checked(Some(c"dltensor"))?
                .cast::<Tensor>()
                .as_ref()
        };
        let rank = tensor.rank as usize;
        if tensor.device_type != CPU || tensor.lanes != 1 || rank > MAX_RANK {
            return Err(InputError::new_err(
                "only tensors of plain elements in the CPU's memory can be read",
            ));
        }
        // SAFETY: both lists have `rank` entries.
        let list = |start: *const i64| (0..rank).map(|n| unsafe { start.add(n).read() }).collect();
        Ok(Imported {
            address: tensor.data.expose_provenance() + tensor.byte_offset as usize,
            code: tensor.code,
            bits: tensor.bits,
            shape: list(tensor.shape),
            strides: (!tensor.strides.is_null()).then(|| list(tensor.strides)),
            capsule: capsule.unbind(),
        })
    }
}
