//! The rules between the cores of a module. Of one that passes, these hold:
//!
//! 1. It has one or two kernels, for the same chip, and each passes [`verify`].
//! 2. Inputs of one name have one type and shape. So have outputs, which alias the same input too.
//!    An input is aliased in both cores or in neither, since barriers order only one that is.
//! 3. Shared buffers of one number have one size.
//! 4. The cores have as many barriers, and the n-th of each exchanges the same buffer, or none.

use std::collections::HashMap;

use opentrn_isa::Generation;

use super::verify;
use crate::ir::*;
use crate::{Diagnostic, Error};

pub fn verify_module(module: &Module) -> Result<(), Error> {
    module.cores.iter().try_for_each(verify)?;
    match &module.cores[..] {
        [_] => Ok(()),
        [first, second] => {
            if first.chip != second.chip || first.chip.generation == Generation::Trn1 {
                return Err(Error::invalid(
                    "two cores need the same chip, and trn2 or later",
                ));
            }
            common_buffers(first, second)?;
            barriers([first, second])
        }
        _ => Err(Error::invalid("a module has one or two cores")),
    }
}

#[derive(PartialEq, Eq, Hash)]
enum Identity<'a> {
    Input(&'a str),
    Output(&'a str),
    Shared(SharedId),
}

/// What makes a buffer the same as one of the other core, and all that the two must agree on.
fn declaration<'a>(kernel: &'a Kernel, buffer: &Buffer) -> Option<(Identity<'a>, String)> {
    let port = |tensor: &Tensor| {
        let alias = tensor.alias.map(|input| &kernel.inputs[input].name);
        let alias = alias.map_or(String::new(), |name| format!(" in place of {name:?}"));
        format!("{}{:?}{alias}", tensor.dtype.name(), tensor.shape)
    };
    match buffer.space {
        Space::Input(id) => {
            let tensor = &kernel.inputs[id.index()];
            let is_aliased = (kernel.outputs.iter()).any(|output| output.alias == Some(id.index()));
            let written = if is_aliased { " updated in place" } else { "" };
            Some((Identity::Input(&tensor.name), port(tensor) + written))
        }
        Space::Output(id) => {
            let tensor = &kernel.outputs[id.index()];
            Some((Identity::Output(&tensor.name), port(tensor)))
        }
        Space::Shared(id) => Some((Identity::Shared(id), format!("{} bytes", buffer.bytes))),
        _ => None,
    }
}

fn common_buffers(first: &Kernel, second: &Kernel) -> Result<(), Error> {
    let declarations = first.buffers.iter();
    let known: HashMap<_, _> = declarations
        .filter_map(|buffer| declaration(first, buffer))
        .collect();
    for id in second.buffer_ids() {
        let Some((identity, theirs)) = declaration(second, second.buffer(id)) else {
            continue;
        };
        if let Some(ours) = known.get(&identity).filter(|&ours| *ours != theirs) {
            let what = match identity {
                Identity::Input(name) => format!("input {name:?}"),
                Identity::Output(name) => format!("output {name:?}"),
                Identity::Shared(id) => format!("shared buffer {}", id.raw()),
            };
            let message =
                format!("the cores disagree about {what}: core 0 has {ours}, and core 1 {theirs}");
            let origin = second.origin(second.label(id).origin);
            return Err(Error::Invalid(Diagnostic::new(message, origin)));
        }
    }
    Ok(())
}

struct Barrier<'a> {
    origin: &'a Origin,
    /// The buffer that an exchange goes through.
    mailbox: Option<(SharedId, &'a Label)>,
}

impl Barrier<'_> {
    fn description(&self) -> String {
        match self.mailbox {
            None => "a core_barrier".into(),
            Some((id, label)) => match label.shape.last() {
                Some(count) => format!("a {} with {count} elements of {}", label.name, label.dtype),
                None => format!("an exchange through shared buffer {}", id.raw()),
            },
        }
    }
}

fn barriers_of(kernel: &Kernel) -> Vec<Barrier<'_>> {
    let barrier = |statement: &Statement| {
        let Op::CoreBarrier { data, .. } = &statement.op else {
            return None;
        };
        let mailbox = match &data[..] {
            [region] => match kernel.space(region) {
                Space::Shared(id) => Some((*id, kernel.label(region.buffer))),
                _ => None,
            },
            _ => None,
        };
        let origin = kernel.origin(statement.origin);
        Some(Barrier { origin, mailbox })
    };
    kernel.statements.iter().filter_map(barrier).collect()
}

fn barriers(cores: [&Kernel; 2]) -> Result<(), Error> {
    let barriers = cores.map(barriers_of);
    for (core, other) in [(0, 1), (1, 0)] {
        if let Some(unmatched) = barriers[core].get(barriers[other].len()) {
            let message = format!("core {core} would wait for ever, for core {other}");
            return Err(Error::Invalid(Diagnostic::new(message, unmatched.origin)));
        }
    }
    for (ours, theirs) in barriers[0].iter().zip(&barriers[1]) {
        if ours.mailbox.map(|(id, _)| id) != theirs.mailbox.map(|(id, _)| id) {
            let place = match theirs.origin {
                Origin { file, .. } if file.is_empty() => String::new(),
                Origin { file, line, .. } => format!(" ({file}:{line})"),
            };
            let message = format!(
                "core 0 is at {} when core 1 is at {}{place}; the cores must make the same \
                 exchanges in order",
                ours.description(),
                theirs.description()
            );
            return Err(Error::Invalid(Diagnostic::new(message, ours.origin)));
        }
    }
    Ok(())
}
