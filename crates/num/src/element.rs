//! The element types that memory holds.

use crate::fp8::Fp8;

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
    pub const fn bytes(self) -> usize {
        match self {
            Element::I8 | Element::U8 | Element::Fp8(_) => 1,
            Element::I16 | Element::U16 | Element::Bf16 | Element::F16 => 2,
            Element::I32 | Element::U32 | Element::F32 | Element::F32R => 4,
            Element::I64 | Element::U64 => 8,
        }
    }

    pub const fn is_float(self) -> bool {
        matches!(
            self,
            Element::Fp8(_) | Element::Bf16 | Element::F16 | Element::F32 | Element::F32R
        )
    }

    /// Whether it is a float with fewer bits than the engines compute in.
    pub const fn is_narrow_float(self) -> bool {
        self.is_float() && !matches!(self, Element::F32)
    }

    pub const fn is_signed_integer(self) -> bool {
        matches!(
            self,
            Element::I8 | Element::I16 | Element::I32 | Element::I64
        )
    }

    /// The unsigned type of the same width, for moving bits unchanged.
    pub const fn raw(self) -> Element {
        match self.bytes() {
            1 => Element::U8,
            2 => Element::U16,
            4 => Element::U32,
            _ => Element::U64,
        }
    }
}
