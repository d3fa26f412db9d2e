//! A NEFF wrapped in HLO, as `neuronx-cc --enable-internal-neff-wrapper` and the vendor's PJRT
//! plugin write it.
//!
//! The graph is one custom call whose configuration is the NEFF. It may transpose weights on their
//! way in.

use opentrn_hlo::{Computation, Instruction, InstructionId, Module, Op};
use opentrn_neff::{Header, Saved};
use opentrn_tensors::strided::Transpose;

use super::{Precompiled, refusal};
use crate::{Error, Fault};

const TARGET: &str = "AwsNeuronNeff";

/// `None` for an ordinary graph.
pub fn read(hlo: &[u8]) -> Result<Option<Precompiled>, Error> {
    // Spares an ordinary graph a second parse.
    if memchr::memmem::find(hlo, TARGET.as_bytes()).is_none() || super::is_mlir(hlo) {
        return Ok(None);
    }
    let module = opentrn_hlo::read(hlo)?;
    let entry = module.entry();
    let found = entry
        .iter()
        .find_map(|(id, instruction)| match &instruction.op {
            Op::CustomCall(call) if call.target == TARGET => Some((id, call)),
            _ => None,
        });
    let Some((id, call)) = found else {
        return Ok(None);
    };
    if !Header::is_plausible(&call.backend_config) {
        return Err(refusal(format!(
            "its call of {TARGET} holds no NEFF; name the compiler's own binary file"
        )));
    }
    let computes = || {
        Error::new(
            Fault::Unsupported,
            "a graph that computes around a wrapped NEFF is not supported",
        )
    };
    if !returns_only(entry, id) {
        return Err(computes());
    }
    let mut neff = Precompiled::embedded(call.backend_config.clone().into());
    for (position, (&operand, port)) in entry[id].operands.iter().zip(module.inputs()).enumerate() {
        let mut transposes = Vec::new();
        if parameter_behind(&module, entry, operand, &mut transposes) != Some(position) {
            return Err(computes());
        }
        transposes.reverse();
        neff.saved.insert(
            port.name,
            Saved {
                key: None,
                shape: Some(port.shape.dims),
                transposes,
            },
        );
    }
    if entry[id].operands.len() > neff.saved.len() {
        return Err(computes());
    }
    Ok(Some(neff))
}

/// Whether the result is that of `call`, whole or taken apart and put together again.
fn returns_only(entry: &Computation, call: InstructionId) -> bool {
    let is_part =
        |n: usize, part: &Instruction| part.op == Op::GetTupleElement(n) && part.operands == [call];
    let root = &entry[entry.root];
    let is_rebuilt = root.op == Op::Tuple
        && root
            .operands
            .iter()
            .enumerate()
            .all(|(n, &part)| is_part(n, &entry[part]));
    entry.root == call || is_rebuilt || is_part(0, root)
}

/// The parameter of which `value` is only a rearrangement. Adds the transposes on the way, the last
/// one first.
fn parameter_behind(
    module: &Module,
    computation: &Computation,
    mut value: InstructionId,
    transposes: &mut Vec<Transpose>,
) -> Option<usize> {
    loop {
        let Instruction { op, operands, .. } = &computation[value];
        value = match op {
            Op::Parameter(number) => return Some(*number),
            Op::Reshape | Op::Copy => operands[0],
            Op::Transpose { permutation } => {
                let shape = computation[operands[0]].array().dims.clone();
                transposes.push(Transpose {
                    shape,
                    permutation: permutation.clone(),
                });
                operands[0]
            }
            Op::Call(callee) => {
                operands
                    [parameter_behind(module, &module[*callee], module[*callee].root, transposes)?]
            }
            _ => return None,
        };
    }
}
