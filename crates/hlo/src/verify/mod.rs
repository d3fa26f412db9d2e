//! The verifier. In a module that passes:
//!
//! - operands come before their users, and computations before their callers;
//! - each computation's parameters are numbered from 0 without gaps;
//! - each instruction's attributes are in range, and its shape is the one that they and its
//!   operands give;
//! - each alias joins parts of the same shape, and no two inputs or two outputs share a name;
//! - nothing exceeds [`crate::limits`].

mod indexing;
mod rules;
mod windows;

use rustc_hash::FxHashSet;

pub use self::rules::result_shape;
use crate::*;

/// Returns a "malformed" error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err($crate::Error::malformed(format!($($message)*)));
        }
    };
}
use require;

pub(crate) fn calls_too_deep() -> Error {
    Error::unsupported(format!(
        "calls nested more than {} deep",
        limits::CALL_DEPTH
    ))
}

pub fn verify(module: &Module) -> Result<()> {
    require!(
        module.entry.index() < module.computations.len(),
        "there is no entry computation"
    );
    // For each computation: how deeply it calls, and its length with every call written out.
    let mut extents: Vec<(usize, usize)> = Vec::new();
    for (position, computation) in module.computations.iter().enumerate() {
        let mut depth = 0;
        let mut length = computation.instructions.len();
        let mut operands = Vec::new();
        require!(
            computation.root.index() < length,
            "`{}` has no root",
            computation.name
        );
        for (id, instruction) in computation.iter() {
            let mut check = || {
                require!(
                    instruction.operands.iter().all(|&operand| operand < id),
                    "an operand comes after its user"
                );
                for callee in instruction.op.called() {
                    let Some(extent) = extents.get(callee.index()) else {
                        return Err(Error::malformed("a computation comes after its caller"));
                    };
                    (depth, length) = (depth.max(extent.0 + 1), length.saturating_add(extent.1));
                }
                if let Op::Parameter(number) = instruction.op {
                    let count = computation.parameters.len();
                    require!(
                        computation.parameters.get(number) == Some(&id),
                        "{count} parameter(s) must be numbered from 0, once each"
                    );
                }
                operands.clear();
                operands.extend(
                    instruction
                        .operands
                        .iter()
                        .map(|&operand| &computation[operand].shape),
                );
                let shape = result_shape(
                    &module.computations[..position],
                    &instruction.op,
                    &operands,
                    &instruction.shape,
                )?;
                require!(shape == instruction.shape, "the result should be {shape}");
                Ok(())
            };
            check().map_err(|error| error.at(computation, instruction))?;
        }
        if depth > limits::CALL_DEPTH {
            return Err(calls_too_deep());
        }
        if length > limits::INSTRUCTIONS {
            return Err(Error::unsupported(format!(
                "more than {} instructions once calls are written out",
                limits::INSTRUCTIONS
            )));
        }
        extents.push((depth, length));
    }
    boundary(module)
}

fn boundary(module: &Module) -> Result<()> {
    let entry = module.entry();
    let find = |part: &ParameterPart| {
        let found = entry
            .parameters
            .get(part.number)
            .and_then(|&id| entry[id].shape.at(&part.path));
        found.ok_or_else(|| {
            Error::malformed(format!(
                "an alias or donor names parameter {} {:?}, which does not exist",
                part.number, part.path
            ))
        })
    };
    for Alias {
        output, parameter, ..
    } in &module.aliases
    {
        let input = find(parameter)?;
        let same = entry.result().at(output) == Some(input);
        require!(
            same,
            "output {output:?} is an alias of parameter {}, so it must exist and be {input}",
            parameter.number
        );
    }
    module
        .buffer_donors
        .iter()
        .try_for_each(|donor| find(donor).map(drop))?;
    for (side, ports) in [("inputs", module.inputs()), ("outputs", module.outputs())] {
        let mut names = FxHashSet::default();
        let mut aliased = FxHashSet::default();
        for port in &ports {
            require!(
                names.insert(&port.name),
                "two {side} are named {:?}",
                port.name
            );
            require!(
                port.aliased_input.is_none_or(|input| aliased.insert(input)),
                "two outputs are aliases of one input"
            );
        }
    }
    Ok(())
}
