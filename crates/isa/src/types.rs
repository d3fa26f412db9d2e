//! The type codes of instructions, as a mapping onto `num`'s table.

use opentrn_num::{DType, Element};

use crate::{Chip, Dtype, Fp8};

impl Dtype {
    /// What the code means on the first chips.
    #[inline]
    const fn plain(self) -> Option<Element> {
        Some(match self {
            Dtype::I8 => Element::I8,
            Dtype::U8 => Element::U8,
            Dtype::I16 => Element::I16,
            Dtype::U16 => Element::U16,
            Dtype::I32 => Element::I32,
            Dtype::U32 => Element::U32,
            Dtype::I64 => Element::I64,
            Dtype::U64 => Element::U64,
            Dtype::Bf16 => Element::Bf16,
            Dtype::F16 => Element::F16,
            Dtype::F32 => Element::F32,
            Dtype::F32R => Element::F32R,
            Dtype::Fp8E3 => Element::Fp8(Fp8::E3M4),
            Dtype::Fp8E4 => Element::Fp8(Fp8::E4M3),
            Dtype::Fp8E5 => Element::Fp8(Fp8::E5M2),
            _ => return None,
        })
    }

    /// `None` for the invalid code and the packed types.
    #[inline]
    pub fn element(self, chip: &Chip) -> Option<Element> {
        match self {
            Dtype::Fp8E4 => Some(Element::Fp8(chip.e4m3)),
            _ => self.plain(),
        }
    }

    /// `None` for the invalid code and the packed types.
    pub fn dtype(self, chip: &Chip) -> Option<DType> {
        self.element(chip).map(Element::dtype)
    }

    /// The code under which an engine computes on such a tensor. Both E4M3 types have the same one.
    pub fn of(dtype: DType) -> Option<Dtype> {
        if dtype == DType::F8E4M3Fn {
            return Some(Dtype::Fp8E4);
        }
        let element = Some(dtype.element()?);
        Dtype::ALL
            .iter()
            .copied()
            .find(|code| code.plain() == element)
    }

    /// Bytes in one element. The invalid code and the packed types are addressed by the byte.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self.plain() {
            Some(element) => element.bytes(),
            None => 1,
        }
    }
}
