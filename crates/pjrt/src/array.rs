//! Arrays in a device's memory.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use opentrn_runtime::{Error, Fault};
use opentrn_tensors::Buffer as Memory;

/// `PJRT_Buffer_Type_F64`.
const F64: i32 = 12;

#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    /// A `PJRT_Buffer_Type`.
    pub element: i32,
    pub dims: Vec<i64>,
}

impl Shape {
    /// An element of less than a byte takes a whole one, as it does on the host.
    pub(crate) fn width(&self) -> usize {
        match self.element {
            3 | 7 | 10 | 13 => 2,
            4 | 8 | 11 => 4,
            5 | 9 | F64 | 14 => 8,
            15 => 16,
            _ => 1,
        }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.dims.iter().fold(self.width(), |bytes, &size| {
            bytes.saturating_mul(size as usize)
        })
    }

    /// The chip has no f64, so a NEFF holds such an array as f32.
    pub(crate) fn is_narrowed(&self) -> bool {
        self.element == F64
    }
}

pub fn allocate(bytes: usize) -> Result<Memory, Error> {
    Memory::zeroed(bytes).map_err(|cause| {
        Error::new(
            Fault::Input,
            format!("cannot allocate {bytes} bytes: {cause}"),
        )
    })
}

/// Makes each element of `TO` bytes from one of `FROM`.
pub fn converted<const FROM: usize, const TO: usize>(
    data: &[u8],
    convert: impl Fn([u8; FROM]) -> [u8; TO],
) -> Result<Memory, Error> {
    let mut memory = allocate(data.len() / FROM * TO)?;
    memory
        .as_chunks_mut()
        .0
        .iter_mut()
        .zip(data.as_chunks().0)
        .for_each(|(to, from)| *to = convert(*from));
    Ok(memory)
}

/// In C order. Copies share their data, which is written only once a donation has made it one
/// array's alone.
pub struct Array {
    pub shape: Shape,
    pub device: usize,
    data: Mutex<Option<Arc<Memory>>>,
    /// One for each reference from outside, as through DLPack.
    lent: Mutex<Vec<Arc<Memory>>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Array {
    pub fn new(shape: Shape, device: usize, data: Arc<Memory>) -> Array {
        Array {
            shape,
            device,
            data: Mutex::new(Some(data)),
            lent: Mutex::default(),
        }
    }

    pub fn data(&self) -> Result<Arc<Memory>, Error> {
        locked(&self.data)
            .clone()
            .ok_or_else(|| Error::new(Fault::Input, "this array has been deleted or donated"))
    }

    pub fn delete(&self) {
        locked(&self.data).take();
    }

    pub fn lend(&self) -> Result<(), Error> {
        self.data().map(|data| locked(&self.lent).push(data))
    }

    pub fn take_back(&self) -> Result<(), Error> {
        let lent = locked(&self.lent).pop();
        lent.map(drop)
            .ok_or_else(|| Error::new(Fault::Input, "this array has no reference from outside"))
    }
}
