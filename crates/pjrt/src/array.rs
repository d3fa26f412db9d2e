//! Arrays in a device's memory.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use opentrn_hlo::ArrayShape;
use opentrn_runtime::{BEYOND_F32, DType, Error, Fault, overflows_f32};
use opentrn_tensors::Buffer as Memory;

use crate::machine::Device;
use crate::unsupported;

/// An array's bytes, in C order. They are written only once a donation has made them one owner's.
pub type Data = Arc<Memory>;

/// `PJRT_Buffer_Type` from 1: HLO's name, and the type that holds an element. One of less than a
/// byte takes a whole byte, as it does on the host.
const ELEMENTS: [(&str, DType); 31] = {
    use DType::*;
    [
        ("pred", Bool),
        ("s8", I8),
        ("s16", I16),
        ("s32", I32),
        ("s64", I64),
        ("u8", U8),
        ("u16", U16),
        ("u32", U32),
        ("u64", U64),
        ("f16", F16),
        ("f32", F32),
        ("f64", F64),
        ("bf16", Bf16),
        ("c64", C64),
        ("c128", C128),
        ("f8e5m2", F8E5M2),
        ("f8e4m3fn", F8E4M3Fn),
        ("f8e4m3b11fnuz", U8),
        ("f8e5m2fnuz", U8),
        ("f8e4m3fnuz", U8),
        ("s4", I4),
        ("u4", U4),
        ("token", U8),
        ("s2", U8),
        ("u2", U8),
        ("f8e4m3", F8E4M3),
        ("f8e3m4", F8E3M4),
        ("f8e8m0fnu", F8E8M0Fnu),
        ("f4e2m1fn", F4E2M1Fn),
        ("s1", U8),
        ("u1", U8),
    ]
};

/// A position in [`ELEMENTS`], from 1.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub struct Element(i32);

impl Element {
    pub fn from_code(code: i32) -> Result<Element, Error> {
        match (1..=ELEMENTS.len() as i32).contains(&code) {
            true => Ok(Element(code)),
            false => Err(unsupported(&format!("PJRT's element type {code}"))),
        }
    }

    fn named(name: &str) -> Element {
        let position = ELEMENTS.iter().position(|row| row.0 == name);
        Element(position.expect("PJRT has all of HLO's types") as i32 + 1)
    }

    fn row(self) -> (&'static str, DType) {
        ELEMENTS[self.0 as usize - 1]
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub element: Element,
    pub dims: Vec<i64>,
}

impl Shape {
    pub fn of(array: &ArrayShape) -> Shape {
        Shape {
            element: Element::named(array.element.name()),
            dims: array.dims.iter().map(|&size| size as i64).collect(),
        }
    }

    pub fn token() -> Shape {
        Shape {
            element: Element::named("token"),
            dims: Vec::new(),
        }
    }

    pub fn bytes(&self) -> usize {
        let width = match self.element.row() {
            ("token", _) => 0,
            (_, dtype) => dtype.size(),
        };
        (self.dims.iter()).fold(width, |bytes, &size| bytes.saturating_mul(size as usize))
    }

    /// The chip has no f64, so a NEFF holds each one as an f32.
    fn is_narrowed(&self) -> bool {
        matches!(self.element.row().1, DType::F64 | DType::C128)
    }

    /// As a NEFF takes it. `owner` names it in an error.
    pub fn narrow(&self, data: Data, owner: &str) -> Result<Data, Error> {
        if !self.is_narrowed() {
            return Ok(data);
        }
        let mut values = data.as_chunks().0.iter().copied().map(f64::from_le_bytes);
        if let Some(value) = values.find(|&x| overflows_f32(x)) {
            let message = format!("an f64 argument of {owner} holds {value:e}, {BEYOND_F32}");
            return Err(Error::new(Fault::Input, message));
        }
        converted(&data, |x| (f64::from_le_bytes(x) as f32).to_le_bytes())
    }

    /// From how a NEFF gives it.
    pub fn widen(&self, data: Data) -> Result<Data, Error> {
        match self.is_narrowed() {
            true => converted(&data, |x| f64::from(f32::from_le_bytes(x)).to_le_bytes()),
            false => Ok(data),
        }
    }
}

/// The caller writes all of it.
pub fn allocate(bytes: usize) -> Result<Memory, Error> {
    Memory::stale(bytes).map_err(|cause| {
        Error::new(
            Fault::Input,
            format!("cannot allocate {bytes} bytes: {cause}"),
        )
    })
}

/// Makes each element of `TO` bytes from one of `FROM`.
fn converted<const FROM: usize, const TO: usize>(
    data: &[u8],
    convert: impl Fn([u8; FROM]) -> [u8; TO],
) -> Result<Data, Error> {
    let mut memory = allocate(data.len() / FROM * TO)?;
    for (to, from) in memory.as_chunks_mut().0.iter_mut().zip(data.as_chunks().0) {
        *to = convert(*from);
    }
    Ok(Arc::new(memory))
}

/// Copies share their data.
pub struct Array {
    pub shape: Shape,
    pub device: &'static Device,
    data: Mutex<Option<Data>>,
    /// One for each reference from outside, as through DLPack.
    lent: Mutex<Vec<Data>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Array {
    pub fn new(shape: Shape, device: &'static Device, data: Data) -> Array {
        device.hold(data.len());
        Array {
            shape,
            device,
            data: Mutex::new(Some(data)),
            lent: Mutex::default(),
        }
    }

    pub fn data(&self) -> Result<Data, Error> {
        locked(&self.data)
            .clone()
            .ok_or_else(|| Error::new(Fault::Input, "this array has been deleted or donated"))
    }

    pub fn delete(&self) {
        if let Some(data) = locked(&self.data).take() {
            self.device.release(data.len());
        }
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

impl Drop for Array {
    fn drop(&mut self) {
        self.delete();
    }
}
