//! Finding a NaN in an output.

use opentrn_runtime::DType;

/// The position of the first one.
pub fn find(dtype: DType, bytes: &[u8]) -> Option<usize> {
    /// Without its sign, a NaN's bits are greater than those of every number.
    fn above<const N: usize>(bytes: &[u8], largest: u64) -> Option<usize> {
        bytes.as_chunks::<N>().0.iter().position(|element| {
            let mut word = [0; 8];
            word[..N].copy_from_slice(element);
            u64::from_le_bytes(word) & !(1 << (8 * N - 1)) > largest
        })
    }
    match dtype {
        DType::F64 => above::<8>(bytes, f64::INFINITY.to_bits()),
        DType::F32 | DType::F32r => above::<4>(bytes, f32::INFINITY.to_bits().into()),
        DType::Bf16 => above::<2>(bytes, 0x7f80),
        DType::F16 => above::<2>(bytes, 0x7c00),
        DType::F8E5M2 => above::<1>(bytes, 0x7c),
        DType::F8E4M3 => above::<1>(bytes, 0x78),
        DType::F8E4M3Fn => above::<1>(bytes, 0x7e),
        DType::F8E3M4 => above::<1>(bytes, 0x70),
        _ => None,
    }
}
