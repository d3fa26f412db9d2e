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
    let top = dtype.stored_as().float_format()?.top_bits();
    match dtype.size() {
        1 => above::<1>(bytes, top),
        2 => above::<2>(bytes, top),
        4 => above::<4>(bytes, top),
        _ => above::<8>(bytes, top),
    }
}
