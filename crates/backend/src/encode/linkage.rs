//! What the cores of a module have in common, as the NEFF names it.

use std::collections::HashMap;

use opentrn_neff::VariableKind;

use crate::ir::*;

/// The inputs or the outputs of a module: the first core's, and then those that only the second
/// has.
#[derive(Default)]
pub(crate) struct Ports {
    pub tensors: Vec<Tensor>,
    positions: HashMap<String, usize>,
}

impl Ports {
    pub fn position(&self, tensor: &Tensor) -> usize {
        self.positions[&tensor.name]
    }

    fn add(&mut self, tensor: Tensor, core: usize) {
        // A name that one core repeats stays, for the NEFF's own check to refuse.
        if core == 0 || !self.positions.contains_key(&tensor.name) {
            self.positions
                .insert(tensor.name.clone(), self.tensors.len());
            self.tensors.push(tensor);
        }
    }
}

#[derive(Default)]
pub(crate) struct Linkage {
    pub inputs: Ports,
    pub outputs: Ports,
    /// For each shared buffer, the core that holds it: the first that declares it.
    holders: HashMap<SharedId, usize>,
}

impl Linkage {
    pub fn of(module: &Module) -> Linkage {
        let mut linkage = Linkage::default();
        for (core, kernel) in module.cores.iter().enumerate() {
            for input in &kernel.inputs {
                linkage.inputs.add(input.clone(), core);
            }
            for buffer in &kernel.buffers {
                if let Space::Shared(id) = buffer.space {
                    linkage.holders.entry(id).or_insert(core);
                }
            }
            for output in &kernel.outputs {
                let alias = output.alias.map(|input| &kernel.inputs[input]);
                let alias = alias.map(|input| linkage.inputs.position(input));
                linkage.outputs.add(output.clone().aliasing(alias), core);
            }
        }
        linkage
    }

    /// The variable through which a core reaches a shared buffer, whose holder gives it `name`.
    pub fn shared(&self, id: SharedId, core: usize, name: String) -> (String, VariableKind) {
        let holder = self.holders[&id];
        if holder == core {
            return (name, VariableKind::TmpBuf);
        }
        let remote = VariableKind::Remote {
            core: holder,
            offset: None,
        };
        (format!("{name}{{{holder}}}"), remote)
    }
}
