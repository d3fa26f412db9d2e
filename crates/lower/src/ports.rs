//! Inputs and outputs, as a NEFF declares them.

use opentrn_backend::ir::{Builder, DType, Dtype, Tensor};
use opentrn_hlo::{ElementType, Error, Port, Result};
use rustc_hash::FxHashSet;

use crate::tile::Bindings;

/// Empty arrays are left out, as the vendor's compiler leaves them.
pub fn declare(kernel: &mut Builder, inputs: &[Port], outputs: &[Port]) -> Result<Bindings> {
    let mut bindings = Bindings {
        inputs: Vec::new(),
        outputs: Vec::new(),
    };
    let mut positions = Vec::new();
    for port in inputs {
        positions.push(kernel.kernel().inputs.len());
        bindings
            .inputs
            .push((port.shape.count() > 0).then(|| kernel.input(tensor(port), Dtype::U8)));
    }
    for port in outputs {
        let tensor = tensor(port).aliasing(port.aliased_input.map(|input| positions[input]));
        bindings
            .outputs
            .push((port.shape.count() > 0).then(|| kernel.output(tensor, Dtype::U8)));
    }
    for (ports, side) in [(inputs, "input"), (outputs, "output")] {
        let mut names = FxHashSet::default();
        if let Some(Port { name, .. }) = ports.iter().find(|port| !names.insert(&port.name)) {
            return Err(Error::malformed(format!(
                "two {side}s are named {name:?}: check neff_{side}_names"
            )));
        }
    }
    let given: FxHashSet<_> = inputs.iter().map(|port| &port.name).collect();
    if let Some(Port { name, .. }) = outputs.iter().find(|port| given.contains(&port.name)) {
        let fix = "check neff_input_names and neff_output_names";
        return Err(Error::malformed(format!(
            "an input and an output are both named {name:?}: {fix}"
        )));
    }
    Ok(bindings)
}

fn tensor(port: &Port) -> Tensor {
    use ElementType::*;
    let dtype = match port.shape.element {
        Pred | U8 | S4 | U4 | F4E2M1Fn | F8E8M0Fnu => DType::U8,
        S8 | F8E3M4 | F8E4M3 | F8E4M3Fn | F8E5M2 => DType::I8,
        F8E4M3Fnuz | F8E4M3B11Fnuz | F8E5M2Fnuz => DType::I8,
        S16 => DType::I16,
        U16 => DType::U16,
        S32 | S64 => DType::I32,
        U32 | U64 => DType::U32,
        Bf16 => DType::Bf16,
        F16 => DType::F16,
        F32 | F64 | C64 | C128 => DType::F32,
    };
    let mut shape = if port.shape.dims.is_empty() {
        vec![1]
    } else {
        port.shape.dims.clone()
    };
    if let (S64 | U64 | C64 | C128, Some(last)) = (port.shape.element, shape.last_mut()) {
        *last *= 2;
    }
    Tensor::new(&port.name, dtype, shape)
}
