//! NKI's element types. Their facts are those of [`DType`], and their codes those of [`Dtype`].

use std::sync::LazyLock;

use opentrn_isa::Dtype;
pub use opentrn_num::DType;
use opentrn_num::Lane;
use opentrn_num::simd::Simd;

use crate::{Number, Result};

/// The types that a tensor can have.
pub const ALL: [DType; 20] = {
    use DType::*;
    [
        F32, Bf16, F16, I32, U32, U8, I8, I16, U16, Bool, F32r, F8E4M3, F8E4M3Fn, F8E5M2,
        F8E8M0Fnu, F8E4M3FnX4, F8E5M2X4, F4E2M1FnX4, I64, U64,
    ]
};

/// NumPy's name, but for the one type that NKI spells in its own way.
pub fn name(dtype: DType) -> &'static str {
    match dtype {
        DType::F32r => "tfloat32",
        _ => dtype.name(),
    }
}

pub fn size(dtype: DType) -> i64 {
    dtype.size() as i64
}

/// Whether the engines only move its bits, and cannot convert it to and from fp32.
pub fn is_packed(dtype: DType) -> bool {
    use DType::*;
    matches!(dtype, F8E8M0Fnu | F8E4M3FnX4 | F8E5M2X4 | F4E2M1FnX4)
}

/// To the engines, a truth value is a u8.
pub fn is_integer(dtype: DType) -> bool {
    dtype.is_integer() || dtype == DType::Bool
}

pub fn is_float(dtype: DType) -> bool {
    !is_integer(dtype) && !is_packed(dtype)
}

pub fn is_word(dtype: DType) -> bool {
    matches!(dtype, DType::I32 | DType::U32)
}

/// The code under which instructions handle it. They move scales and packed values as unsigned
/// integers.
pub fn code(dtype: DType) -> Dtype {
    // Each operand asks, and `Dtype::of` searches.
    static CODES: LazyLock<Vec<Dtype>> = LazyLock::new(|| {
        let code = |&dtype: &DType| Dtype::of(dtype).or(Dtype::of(of_port(dtype).stored_as()));
        DType::KNOWN
            .iter()
            .map(code)
            .map(Option::unwrap_or_default)
            .collect()
    });
    CODES[dtype as usize]
}

/// The type that a NEFF gives an input or an output.
pub(crate) fn of_port(dtype: DType) -> DType {
    match dtype {
        DType::F8E8M0Fnu => DType::U8,
        _ => dtype,
    }
}

/// The bits of a number in a type. Integers wrap round.
pub(crate) fn bits_of(number: Number, dtype: DType) -> Result<u32> {
    let type_name = name(dtype);
    if is_integer(dtype) {
        let Some(bits) = number.low_bits else {
            refuse!("{type_name} cannot hold {number}");
        };
        return Ok(match dtype {
            DType::Bool => u32::from(number.value != 0.0),
            _ => bits & (u32::MAX >> (32 - 8 * dtype.size())),
        });
    }
    let value = number.value as f32;
    if dtype == DType::F8E8M0Fnu {
        return Ok(nearest_power_of_two(value).into());
    }
    let element = dtype.element().filter(|_| !is_packed(dtype));
    match element {
        None if value == 0.0 => Ok(0),
        None => refuse!("{type_name} can be filled only with 0, not {number}"),
        Some(_) if dtype.size() == 4 => Ok(value.to_bits()),
        Some(element) => {
            let mut bytes = [0; 4];
            f32::narrow(
                Simd::PORTABLE,
                element,
                &[value],
                &mut bytes[..dtype.size()],
            );
            Ok(u32::from_le_bytes(bytes))
        }
    }
}

/// The byte of a float8_e8m0fnu, which has neither a sign nor a zero: those become its NaN.
fn nearest_power_of_two(value: f32) -> u8 {
    if value > 0.0 && value.is_finite() {
        let half_a_step = 1 << (f32::MANTISSA_DIGITS - 2);
        ((value.to_bits() + half_a_step) >> (f32::MANTISSA_DIGITS - 1)) as u8
    } else {
        u8::MAX
    }
}
