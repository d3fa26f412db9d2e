//! Finding a NaN in an output.

use crate::{DType, Error, Fault, TensorSpec};

/// For opentrn's own crates.
pub fn refuse_nan(output: &TensorSpec, bytes: &[u8]) -> Result<(), Error> {
    let Some(at) = find(output.dtype, bytes) else {
        return Ok(());
    };
    let asked = "NEURON_FAIL_ON_NAN or NEURON_RT_NUMERICAL_ERRORS_VERBOSITY makes that an error";
    Err(Error::new(
        Fault::Program,
        format!("element {at} of output {:?} is NaN; {asked}", output.name),
    ))
}

/// The position of the first one.
fn find(dtype: DType, bytes: &[u8]) -> Option<usize> {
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
