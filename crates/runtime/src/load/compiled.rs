//! A NEFF, and what the files around it say of its inputs.

use std::collections::HashMap;

use bytes::Bytes;
use opentrn_neff::{Neff, Saved, VariableKind};
use prost::Message;

use super::refusal;
use crate::Error;

/// A NEFF that was found, not made. For opentrn's own crates; no stability promise.
pub struct Precompiled {
    /// The NEFF's own bytes.
    pub file: Bytes,
    /// Whether they were a file of their own.
    is_bare: bool,
    /// By the input's name.
    pub(super) saved: HashMap<String, Saved>,
    /// The data that was stored for some of the inputs, by their names.
    pub(super) weights: HashMap<String, Bytes>,
}

/// torch-neuronx's description of a NEFF's tensors, as far as we read it.
#[derive(Message)]
pub(super) struct MetaNeff {
    #[prost(message, repeated, tag = "1")]
    pub inputs: Vec<MetaTensor>,
}

#[derive(Message)]
pub(super) struct MetaTensor {
    #[prost(string, tag = "1")]
    pub name: String,
    /// Empty unless it is a weight or a state.
    #[prost(string, tag = "6")]
    pub checkpoint_key: String,
}

impl MetaNeff {
    pub fn parse(file: &[u8]) -> Result<MetaNeff, Error> {
        MetaNeff::decode(file).map_err(|error| {
            refusal(format!(
                "the description of the NEFF is corrupted ({error})"
            ))
        })
    }
}

impl Precompiled {
    pub(super) fn bare(file: Bytes) -> Precompiled {
        Precompiled {
            is_bare: true,
            ..Precompiled::embedded(file)
        }
    }

    pub(super) fn embedded(file: Bytes) -> Precompiled {
        Precompiled {
            file,
            is_bare: false,
            saved: HashMap::new(),
            weights: HashMap::new(),
        }
    }

    pub(super) fn note_keys(&mut self, description: &MetaNeff) {
        for input in description
            .inputs
            .iter()
            .filter(|input| !input.checkpoint_key.is_empty())
        {
            self.saved.entry(input.name.clone()).or_default().key =
                Some(input.checkpoint_key.replace("->", "."));
        }
    }

    /// The program with all the inputs that it was compiled with.
    pub fn without_weights(&self) -> Result<Neff, Error> {
        let mut neff = Neff::parse(&self.file)?;
        for input in &mut neff.inputs {
            let Some(saved) = self.saved.get(&input.name) else {
                continue;
            };
            input.saved = saved.clone();
            let Some(shape) = &saved.shape else { continue };
            if input.dtype.bytes(shape) != Some(input.bytes()) {
                // The NEFF declares another type, such as pairs of halves, so only its own form can
                // be bound.
                input.saved = Saved::default();
            } else if *shape == input.shape && !saved.transposes.is_empty() {
                // The shape is all that tells the two orders apart.
                input.shape.insert(0, 1);
            }
        }
        Ok(neff)
    }

    /// The program with its stored weights as constants, so that it takes only the other inputs.
    pub fn with_weights(&self) -> Result<Neff, Error> {
        let mut neff = self.without_weights()?;
        if self.weights.is_empty() {
            return Ok(neff);
        }
        let mut updated = vec![false; neff.inputs.len()];
        neff.outputs
            .iter()
            .filter_map(|output| output.alias)
            .for_each(|input| updated[input] = true);
        let mut kinds = Vec::new();
        for (input, is_updated) in std::mem::take(&mut neff.inputs).into_iter().zip(updated) {
            match self.weights.get(&input.name).filter(|_| !is_updated) {
                Some(data) if data.len() == input.bytes() => {
                    kinds.push(VariableKind::File(data.clone()))
                }
                Some(data) => {
                    let name = input.saved.key.as_ref().unwrap_or(&input.name);
                    let sizes =
                        format!("{} bytes, but the NEFF takes {}", data.len(), input.bytes());
                    return Err(refusal(format!("the weight {name:?} has {sizes}")));
                }
                None => {
                    kinds.push(VariableKind::Input(neff.inputs.len()));
                    neff.inputs.push(input);
                }
            }
        }
        for variable in neff.cores.iter_mut().flat_map(|core| &mut core.variables) {
            if let VariableKind::Input(index) = variable.kind {
                variable.kind = kinds[index].clone();
            }
        }
        for output in &mut neff.outputs {
            if let Some(&VariableKind::Input(index)) = output.alias.map(|old| &kinds[old]) {
                output.alias = Some(index);
            }
        }
        Ok(neff)
    }

    /// A NEFF file that stands alone, and warnings of what it no longer knows.
    pub fn extracted(&self) -> Result<(Vec<u8>, Vec<String>), Error> {
        if self.is_bare {
            return Err(refusal("this is a NEFF already; `opentrn run` runs it"));
        }
        let neff = self.with_weights()?;
        let file = if self.weights.is_empty() {
            self.file.to_vec()
        } else {
            neff.to_bytes(&[])?
        };
        let mut warnings = vec![format!(
            "this was compiled already, for {}: its NEFF is taken out",
            neff.target.name()
        )];
        let transposed = neff
            .inputs
            .iter()
            .filter(|input| !input.saved.transposes.is_empty());
        let names: Vec<_> = transposed.map(|input| input.name.as_str()).collect();
        if let Some(first) = names.first() {
            let count = names.len();
            warnings.push(format!(
                "the NEFF alone takes {count} of its inputs transposed, such as {first:?}"
            ));
        }
        Ok((file, warnings))
    }
}
