//! Whether a NEFF fits the logical cores that the runtime is set to have.
//!
//! The vendor's runtime refuses a NEFF for larger ones, and runs one for a single physical core on
//! either size.

use opentrn_neff::Neff;

use crate::{Error, Fault};

/// Follows the compiler's name in a NEFF that was compiled with `--lnc 2`, even if its graph is too
/// small for the second core.
pub(crate) const TWO_CORES_MARK: &str = "lnc=2";

/// The `--lnc` that a NEFF was compiled with. For opentrn's own crates.
pub fn lnc_of(neff: &Neff) -> usize {
    let is_marked = (neff.origin.compiler.split(' ')).any(|word| word == TWO_CORES_MARK);
    if is_marked { 2 } else { neff.cores.len() }
}

/// `size` is the number of physical cores in a logical one. For opentrn's own crates.
pub fn check_logical_core_size(neff: &Neff, size: usize) -> Result<(), Error> {
    let needed = lnc_of(neff);
    if needed <= size {
        return Ok(());
    }
    let message = format!(
        "the NEFF was compiled with --lnc={needed}, and NEURON_LOGICAL_NC_CONFIG is {size}; \
         compile it with --lnc={size}, or set that variable to {needed}"
    );
    Err(Error::new(Fault::Input, message))
}
