//! Element types, and the values of their bits. The facts are those of [`DType`].

use half::{bf16, f16};
use opentrn_num::fp8::Fp8;
use opentrn_num::{DType, FloatFormat, Specials};

crate::spelled! {
    /// The type of an array's elements. `Pred` takes one byte, 0 or 1, and a 4-bit type the low
    /// half of one.
    ElementType {
        Pred = "pred", S4 = "s4", S8 = "s8", S16 = "s16", S32 = "s32", S64 = "s64",
        U4 = "u4", U8 = "u8", U16 = "u16", U32 = "u32", U64 = "u64",
        F4E2M1Fn = "f4e2m1fn", F8E3M4 = "f8e3m4", F8E4M3 = "f8e4m3", F8E4M3Fn = "f8e4m3fn",
        F8E5M2 = "f8e5m2", F8E8M0Fnu = "f8e8m0fnu",
        F8E4M3Fnuz = "f8e4m3fnuz", F8E4M3B11Fnuz = "f8e4m3b11fnuz", F8E5M2Fnuz = "f8e5m2fnuz",
        Bf16 = "bf16", F16 = "f16", F32 = "f32", F64 = "f64", C64 = "c64", C128 = "c128",
    }
}

/// In a `fnuz` format, the one NaN takes the place of -0.
pub const FNUZ_NAN: u64 = 0x80;

impl ElementType {
    /// No chip has the `fnuz` formats, and so neither has the table. Each gives the format that has
    /// the same fields.
    #[inline]
    pub const fn dtype(self) -> DType {
        match self {
            Self::Pred => DType::Bool,
            Self::S4 => DType::I4,
            Self::S8 => DType::I8,
            Self::S16 => DType::I16,
            Self::S32 => DType::I32,
            Self::S64 => DType::I64,
            Self::U4 => DType::U4,
            Self::U8 => DType::U8,
            Self::U16 => DType::U16,
            Self::U32 => DType::U32,
            Self::U64 => DType::U64,
            Self::F4E2M1Fn => DType::F4E2M1Fn,
            Self::F8E3M4 => DType::F8E3M4,
            Self::F8E4M3 | Self::F8E4M3Fnuz | Self::F8E4M3B11Fnuz => DType::F8E4M3,
            Self::F8E4M3Fn => DType::F8E4M3Fn,
            Self::F8E5M2 | Self::F8E5M2Fnuz => DType::F8E5M2,
            Self::F8E8M0Fnu => DType::F8E8M0Fnu,
            Self::Bf16 => DType::Bf16,
            Self::F16 => DType::F16,
            Self::F32 => DType::F32,
            Self::F64 => DType::F64,
            Self::C64 => DType::C64,
            Self::C128 => DType::C128,
        }
    }

    #[inline]
    pub fn bytes(self) -> usize {
        self.dtype().size()
    }

    #[inline]
    pub fn bits(self) -> u32 {
        self.dtype().bits()
    }

    #[inline]
    pub fn is_signed(self) -> bool {
        self.dtype().is_signed_integer()
    }

    /// False for `Pred`.
    #[inline]
    pub fn is_integer(self) -> bool {
        self.dtype().is_integer()
    }

    /// False for the complex types.
    #[inline]
    pub fn is_float(self) -> bool {
        self.dtype().is_float()
    }

    pub fn is_complex(self) -> bool {
        self.part() != self
    }

    /// A float of at most 8 bits.
    pub fn is_small_float(self) -> bool {
        self.is_float() && self.bytes() == 1
    }

    /// Whether it is a float whose highest bit is a sign and whose zero has both signs.
    pub fn has_signed_zeros(self) -> bool {
        self.is_float() && self != Self::F8E8M0Fnu && self.fnuz_bias().is_none()
    }

    /// The type of a complex number's parts. Any other type is its own.
    pub fn part(self) -> Self {
        match self {
            Self::C64 => Self::F32,
            Self::C128 => Self::F64,
            _ => self,
        }
    }

    /// The complex type with parts of this type.
    pub fn complex(self) -> Option<Self> {
        [Self::C64, Self::C128]
            .into_iter()
            .find(|whole| whole.part() == self)
    }

    /// The exponent's bias, if this is a `fnuz` format.
    #[inline]
    pub fn fnuz_bias(self) -> Option<i32> {
        match self {
            Self::F8E4M3Fnuz => Some(8),
            Self::F8E4M3B11Fnuz => Some(11),
            Self::F8E5M2Fnuz => Some(16),
            _ => None,
        }
    }

    /// The format, if it is one of the chips' 8-bit floats.
    #[inline]
    pub fn fp8(self) -> Option<Fp8> {
        self.dtype().fp8().filter(|_| self.fnuz_bias().is_none())
    }

    /// A float's stored mantissa bits; 0 for other types.
    pub fn mantissa_bits(self) -> u32 {
        let format = self.dtype().float_format();
        format.map_or(0, |format| format.mantissa_bits)
    }

    /// The unsigned integer type of the same width. Panics for c128.
    pub fn unsigned(self) -> Self {
        [Self::U4, Self::U8, Self::U16, Self::U32, Self::U64][self.bits().ilog2() as usize - 2]
    }

    /// The signed integer type of the same width. Panics for c128.
    pub fn signed(self) -> Self {
        [Self::S4, Self::S8, Self::S16, Self::S32, Self::S64][self.bits().ilog2() as usize - 2]
    }

    /// All of an element's bits set, or the first 64 of them.
    #[inline]
    pub fn mask(self) -> u64 {
        u64::MAX >> 64u32.saturating_sub(self.bits())
    }

    /// The value of an integer or `pred` element's bits.
    pub fn integer(self, bits: u64) -> i128 {
        if self.is_signed() {
            let spare = 64 - self.bits();
            ((bits << spare) as i64 >> spare).into()
        } else {
            (bits & self.mask()).into()
        }
    }

    /// The least and greatest value of an integer or `pred` type, and of any other's bits.
    pub fn integer_range(self) -> (i128, i128) {
        let of_bits = (0, self.mask().into());
        self.dtype().integer_range().unwrap_or(of_bits)
    }

    /// The value of a real element's bits.
    #[inline]
    pub fn decode(self, bits: u64) -> f64 {
        match (self, self.fp8()) {
            (_, Some(format)) => format.decode(bits as u8).into(),
            (Self::Bf16, _) => bf16::from_bits(bits as u16).into(),
            (Self::F16, _) => f16::from_bits(bits as u16).into(),
            (Self::F32, _) => f32::from_bits(bits as u32).into(),
            (Self::F64, _) => f64::from_bits(bits),
            _ if self.is_float() => self.decode_rare(bits & self.mask()),
            _ => self.integer(bits) as f64,
        }
    }

    /// The bits of `value` in a real type. Floats round to nearest; integers truncate, saturate and
    /// take NaN as 0.
    #[inline]
    pub fn encode(self, value: f64) -> u64 {
        match (self, self.fp8()) {
            (_, Some(format)) => format.encode(round_to_odd(value)).into(),
            (Self::Bf16, _) => bf16::from_f32(round_to_odd(value)).to_bits().into(),
            (Self::F16, _) => f16::from_f32(round_to_odd(value)).to_bits().into(),
            (Self::F32, _) => (value as f32).to_bits().into(),
            (Self::F64, _) => value.to_bits(),
            (Self::Pred, _) => (value != 0.0).into(),
            _ if self.is_float() => self.encode_rare(value),
            _ => {
                let (least, greatest) = self.integer_range();
                (value as i128).clamp(least, greatest) as u64 & self.mask()
            }
        }
    }

    fn decode_rare(self, bits: u64) -> f64 {
        let format = self.dtype().float_format().expect("it is a float");
        let finite = FloatFormat {
            specials: Specials::None,
            ..format
        };
        match self.fnuz_bias() {
            None => format.decode(bits),
            Some(_) if bits == FNUZ_NAN => f64::NAN,
            Some(bias) => finite.decode(bits) * 2f64.powi(format.bias() - bias),
        }
    }

    /// As ml_dtypes does: f4e2m1fn saturates and takes NaN as -0, and the others give NaN for
    /// all that they cannot hold. A scale has no even mantissa to round to, so its ties go up.
    fn encode_rare(self, value: f64) -> u64 {
        let is_scale = self == Self::F8E8M0Fnu;
        let sign = 1 << (self.bits() - 1);
        let top = if is_scale { self.mask() - 1 } else { sign - 1 };
        // The code after the last stands for what rounds past it.
        let last_step = self.decode(top) - self.decode(top - 1);
        let beyond = self.decode(top) + last_step * if is_scale { 2.0 } else { 1.0 };
        let rounds_up = |code: &u64| {
            let next = if *code == top {
                beyond
            } else {
                self.decode(code + 1)
            };
            let middle = (self.decode(*code) + next) / 2.0;
            value.abs() > middle || (value.abs() == middle && (is_scale || code % 2 == 1))
        };
        let code = (0..=top).take_while(rounds_up).count() as u64;
        let signed = |code: u64, is_negative: bool| code | if is_negative { sign } else { 0 };
        match self {
            Self::F8E8M0Fnu if value as f32 > 0.0 => code,
            Self::F8E8M0Fnu => self.mask(),
            Self::F4E2M1Fn => signed(code.min(top), value.is_sign_negative() || value.is_nan()),
            _ if value.is_nan() || code > top => FNUZ_NAN,
            _ => signed(code, value < 0.0 && code > 0),
        }
    }
}

/// Narrows so that a second rounding, to fewer bits, gives what one rounding would have.
fn round_to_odd(value: f64) -> f32 {
    let near = value as f32;
    if f64::from(near) == value || !near.is_finite() || near.to_bits() & 1 == 1 {
        near
    } else if f64::from(near.abs()) > value.abs() {
        f32::from_bits(near.to_bits() - 1)
    } else {
        f32::from_bits(near.to_bits() + 1)
    }
}
