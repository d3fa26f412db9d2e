//! Joins the programs of the physical cores into one NEFF.

use opentrn_neff::{Tensor, VariableKind};

use crate::{Compiled, Error};

fn position(tensors: &[Tensor], own: &Tensor) -> Result<usize, Error> {
    let same = |tensor: &Tensor| {
        (&tensor.name, tensor.dtype, &tensor.shape) == (&own.name, own.dtype, &own.shape)
    };
    tensors
        .iter()
        .position(same)
        .ok_or_else(|| Error::Invalid(format!("the cores disagree about {:?}", own.name)))
}

/// The NEFF file of a logical core. Inputs, outputs and shared buffers are matched by name with the
/// first core's.
pub fn link(cores: Vec<Compiled>) -> Result<Vec<u8>, Error> {
    let debug_info: Vec<_> = cores
        .iter()
        .enumerate()
        .flat_map(|(n, core)| core.debug_info.to_members(n))
        .collect();
    let mut programs = cores.into_iter().map(|core| core.neff);
    let mut neff = programs
        .next()
        .ok_or_else(|| Error::Invalid("a program needs a core".into()))?;
    for mut other in programs {
        for variable in other.cores.iter_mut().flat_map(|core| &mut core.variables) {
            match &mut variable.kind {
                VariableKind::Input(index) => {
                    *index = position(&neff.inputs, &other.inputs[*index])?
                }
                VariableKind::Output(index) => {
                    *index = position(&neff.outputs, &other.outputs[*index])?
                }
                VariableKind::TmpBuf
                    if neff.cores[0]
                        .variables
                        .iter()
                        .any(|first| first.name == variable.name) =>
                {
                    variable.name += "{0}";
                    variable.kind = VariableKind::Remote {
                        core: 0,
                        offset: None,
                    };
                }
                _ => {}
            }
        }
        neff.cores.append(&mut other.cores);
    }
    neff.to_bytes(&debug_info)
        .map_err(|error| Error::Invalid(error.to_string()))
}
