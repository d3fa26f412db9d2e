//! The one table of element types: each one's name, width and kind, from which its limits follow.
//!
//! Every other list of types is a set of codes with a mapping onto this one, and has no facts of
//! its own: [`Element`] for the kernels, and those of the instruction set, HLO and the file
//! formats.

use std::fmt;

use crate::fp8::Fp8;
use crate::{Element, FloatFormat, Specials};

/// What the bits of an element mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TypeKind {
    /// 0 or 1.
    Bool,
    Signed,
    Unsigned,
    Float(FloatFormat),
    /// A real and an imaginary part of this type.
    Complex(DType),
    /// Four values of this type.
    Packed(DType),
}

impl TypeKind {
    pub const fn name(self) -> &'static str {
        match self {
            TypeKind::Bool => "bool",
            TypeKind::Signed => "signed",
            TypeKind::Unsigned => "unsigned",
            TypeKind::Float(_) => "float",
            TypeKind::Complex(_) => "complex",
            TypeKind::Packed(_) => "packed",
        }
    }
}

const fn float(exponent_bits: u32, mantissa_bits: u32, specials: Specials) -> TypeKind {
    TypeKind::Float(FloatFormat {
        exponent_bits,
        mantissa_bits,
        specials,
    })
}

/// Declares rows of `Variant: bits, kind, name | other names;`.
macro_rules! dtypes {
    ($($(#[$doc:meta])* $dtype:ident: $bits:literal, $kind:expr, $($name:literal)|+;)*) => {
        /// The type of a tensor's elements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType { $($(#[$doc])* $dtype),* }

        impl DType {
            /// Those of [`DType::all`], then the ones that only graphs and kernels know.
            #[doc(hidden)]
            pub const KNOWN: &[DType] = &[$(DType::$dtype),*];

            /// The bits that hold a value. Those of a 4-bit type are the low ones of a byte.
            #[inline]
            pub const fn bits(self) -> u32 {
                match self { $(DType::$dtype => $bits),* }
            }

            /// Bytes in one element.
            #[inline]
            pub const fn size(self) -> usize {
                match self { $(DType::$dtype => const { usize::div_ceil($bits, 8) }),* }
            }

            #[doc(hidden)]
            #[inline]
            pub const fn kind(self) -> TypeKind {
                use TypeKind::{Bool, Complex, Packed, Signed, Unsigned};
                match self { $(DType::$dtype => const { $kind }),* }
            }

            /// The name that we write, then others that mean the same.
            const fn names(self) -> &'static [&'static str] {
                match self { $(DType::$dtype => &[$($name),+]),* }
            }
        }
    };
}

dtypes! {
    Bool: 8, Bool, "bool";
    U8: 8, Unsigned, "uint8";
    I8: 8, Signed, "int8";
    U16: 16, Unsigned, "uint16";
    I16: 16, Signed, "int16";
    U32: 32, Unsigned, "uint32";
    I32: 32, Signed, "int32";
    U64: 64, Unsigned, "uint64";
    I64: 64, Signed, "int64";
    F16: 16, float(5, 10, Specials::Ieee), "float16";
    Bf16: 16, float(8, 7, Specials::Ieee), "bfloat16";
    F32: 32, float(8, 23, Specials::Ieee), "float32";
    /// Stored as `F32`; the tensor engine reads fewer of its mantissa bits.
    F32r: 32, float(8, 11, Specials::Ieee), "float32r";
    F64: 64, float(11, 52, Specials::Ieee), "float64";
    F8E3M4: 8, float(3, 4, Specials::Ieee), "float8_e3m4" | "float8e3";
    /// Has infinities, and its largest value is 240.
    F8E4M3: 8, float(4, 3, Specials::Ieee), "float8_e4m3" | "float8e4";
    /// Has no infinities, and its largest value is 448.
    F8E4M3Fn: 8, float(4, 3, Specials::NanOnly), "float8_e4m3fn";
    F8E5M2: 8, float(5, 2, Specials::Ieee), "float8_e5m2" | "float8e5";
    /// Four values packed in one element.
    F8E4M3FnX4: 32, Packed(DType::F8E4M3Fn), "float8_e4m3fn_x4";
    /// Four values packed in one element.
    F8E5M2X4: 32, Packed(DType::F8E5M2), "float8_e5m2_x4";
    /// Four values packed in one element.
    F4E2M1FnX4: 16, Packed(DType::F4E2M1Fn), "float4_e2m1fn_x4";

    // No NEFF declares a tensor of the types from here on.
    #[doc(hidden)] I4: 4, Signed, "int4";
    #[doc(hidden)] U4: 4, Unsigned, "uint4";
    #[doc(hidden)] F4E2M1Fn: 4, float(2, 1, Specials::None), "float4_e2m1fn";
    #[doc(hidden)] F8E8M0Fnu: 8, float(8, 0, Specials::NanOnly), "float8_e8m0fnu";
    #[doc(hidden)] C64: 64, Complex(DType::F32), "complex64";
    #[doc(hidden)] C128: 128, Complex(DType::F64), "complex128";
}

impl DType {
    /// The types that a program's tensors can have.
    pub fn all() -> impl Iterator<Item = DType> {
        DType::KNOWN[..DType::I4 as usize].iter().copied()
    }

    /// The name that NumPy, ml_dtypes and NEFF manifests use.
    pub const fn name(self) -> &'static str {
        self.names()[0]
    }

    /// Finds one of [`DType::all`].
    pub fn from_name(name: &str) -> Option<DType> {
        DType::all().find(|dtype| dtype.names().contains(&name))
    }

    /// True of the packed types too.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self.kind(), TypeKind::Float(_) | TypeKind::Packed(_))
    }

    /// False for `Bool`.
    #[inline]
    pub const fn is_integer(self) -> bool {
        matches!(self.kind(), TypeKind::Signed | TypeKind::Unsigned)
    }

    #[inline]
    pub const fn is_signed_integer(self) -> bool {
        matches!(self.kind(), TypeKind::Signed)
    }

    /// Bytes in a tensor of this type, or `None` on overflow.
    pub fn bytes(self, shape: &[usize]) -> Option<usize> {
        shape
            .iter()
            .try_fold(self.size(), |bytes, &n| bytes.checked_mul(n))
    }
}

/// For opentrn's own crates.
#[doc(hidden)]
impl DType {
    #[inline]
    pub const fn float_format(self) -> Option<FloatFormat> {
        match self.kind() {
            TypeKind::Float(format) => Some(format),
            _ => None,
        }
    }

    /// The least and the greatest value of an integer type or of `Bool`.
    #[inline]
    pub const fn integer_range(self) -> Option<(i128, i128)> {
        match self.kind() {
            TypeKind::Bool => Some((0, 1)),
            TypeKind::Signed => Some((-1 << (self.bits() - 1), (1 << (self.bits() - 1)) - 1)),
            TypeKind::Unsigned => Some((0, (1 << self.bits()) - 1)),
            _ => None,
        }
    }

    /// The type that holds its bits in NumPy, which with ml_dtypes is itself for most.
    pub const fn stored_as(self) -> DType {
        match self.kind() {
            TypeKind::Packed(_) if self.size() == 2 => DType::U16,
            TypeKind::Packed(_) => DType::U32,
            _ if matches!(self, DType::F32r) => DType::F32,
            _ => self,
        }
    }

    #[inline]
    pub const fn fp8(self) -> Option<Fp8> {
        match self {
            DType::F8E3M4 => Some(Fp8::E3M4),
            DType::F8E4M3 => Some(Fp8::E4M3),
            DType::F8E4M3Fn => Some(Fp8::E4M3Fn),
            DType::F8E5M2 => Some(Fp8::E5M2),
            _ => None,
        }
    }

    /// What the kernels read such a tensor as. `None` for the types that no engine computes in.
    pub fn element(self) -> Option<Element> {
        let plain = if self == DType::Bool { DType::U8 } else { self };
        Element::ALL.into_iter().find(|each| each.dtype() == plain)
    }

    /// As [`DType::element`], with every bit of an `F32r` counted.
    pub fn stored_element(self) -> Option<Element> {
        match self {
            DType::F32r => Some(Element::F32),
            _ => self.element(),
        }
    }

    /// The value of an element's bits, exact but for integers past 2^53. `None` if it has several.
    pub fn decode(self, bits: u64) -> Option<f64> {
        let unused = u64::BITS.checked_sub(self.bits())?;
        match self.kind() {
            TypeKind::Bool | TypeKind::Unsigned => Some((bits << unused >> unused) as f64),
            TypeKind::Signed => Some(((bits << unused) as i64 >> unused) as f64),
            TypeKind::Float(_) => Some(self.stored_as().float_format()?.decode(bits)),
            TypeKind::Complex(_) | TypeKind::Packed(_) => None,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}
