//! The element types that the engines compute on.

use crate::DType;
use crate::fp8::Fp8;

/// The part of [`DType`] that has kernels, so that a kernel's `match` can be exhaustive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    Fp8(Fp8),
    Bf16,
    F16,
    F32,
    /// Stored as fp32, and rounded to 11 mantissa bits when written.
    F32R,
}

impl Element {
    pub const ALL: [Element; 16] = [
        Element::I8,
        Element::U8,
        Element::I16,
        Element::U16,
        Element::I32,
        Element::U32,
        Element::I64,
        Element::U64,
        Element::Fp8(Fp8::E3M4),
        Element::Fp8(Fp8::E4M3),
        Element::Fp8(Fp8::E4M3Fn),
        Element::Fp8(Fp8::E5M2),
        Element::Bf16,
        Element::F16,
        Element::F32,
        Element::F32R,
    ];

    #[inline]
    pub const fn dtype(self) -> DType {
        match self {
            Element::I8 => DType::I8,
            Element::U8 => DType::U8,
            Element::I16 => DType::I16,
            Element::U16 => DType::U16,
            Element::I32 => DType::I32,
            Element::U32 => DType::U32,
            Element::I64 => DType::I64,
            Element::U64 => DType::U64,
            Element::Fp8(form) => form.dtype(),
            Element::Bf16 => DType::Bf16,
            Element::F16 => DType::F16,
            Element::F32 => DType::F32,
            Element::F32R => DType::F32r,
        }
    }

    #[inline]
    pub const fn bytes(self) -> usize {
        self.dtype().size()
    }

    #[inline]
    pub const fn is_float(self) -> bool {
        self.dtype().is_float()
    }

    /// Whether it is a float with fewer bits than the engines compute in.
    #[inline]
    pub const fn is_narrow_float(self) -> bool {
        self.is_float() && !matches!(self, Element::F32)
    }

    #[inline]
    pub const fn is_signed_integer(self) -> bool {
        self.dtype().is_signed_integer()
    }

    /// The unsigned type of the same width, for moving bits unchanged.
    #[inline]
    pub const fn raw(self) -> Element {
        match self.bytes() {
            1 => Element::U8,
            2 => Element::U16,
            4 => Element::U32,
            _ => Element::U64,
        }
    }
}
