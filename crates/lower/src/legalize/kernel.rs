//! Calls of a kernel that is written in the kernel IR, as NKI's front end makes them.

use std::fmt::Display;

use opentrn_backend::ir::{Kernel, Module, Op as KernelOp, Space, Statement, Tensor};
use opentrn_hlo::{ArrayShape, CustomCall, Error, Op, Result, Shape};

use super::graph::Graph;
use super::stored;
use super::value::V;

/// Its `backend_config` is the kernel's text. The operands are the kernel's inputs, and the results
/// its outputs.
pub const TARGET: &str = "opentrn.kernel";

/// The first core's kernel, and the second's if it has one.
pub fn parse(text: &[u8]) -> Result<(Kernel, Option<Kernel>)> {
    let malformed = |why: &dyn Display| {
        Error::malformed(format!(
            "the backend_config of {TARGET} is not a kernel: {why}"
        ))
    };
    let module: Module = (String::from_utf8_lossy(text).parse()).map_err(|why| malformed(&why))?;
    opentrn_backend::verify_module(&module).map_err(|why| malformed(&why))?;
    let mut cores = module.cores.into_iter();
    let mut kernel = cores.next().expect("verified");
    let mut partner = cores.next();
    match &mut partner {
        Some(partner) => take_ports(partner, &kernel).ok_or_else(|| {
            malformed(&"its second core has an input or output that the first lacks")
        })?,
        None => {
            let is_barrier = |it: &Statement| matches!(it.op, KernelOp::CoreBarrier { .. });
            if kernel.statements.iter().any(is_barrier) {
                return Err(malformed(&"it has a core_barrier, and only one core"));
            }
            for buffer in &mut kernel.buffers {
                if matches!(buffer.space, Space::Shared(_)) {
                    buffer.space = Space::Private;
                }
            }
        }
    }
    Ok((kernel, partner))
}

/// Numbers the inputs and outputs of a kernel as those of the same names are in `model`.
fn take_ports(kernel: &mut Kernel, model: &Kernel) -> Option<()> {
    let find = |all: &[Tensor], port: &Tensor| all.iter().position(|it| it.name == port.name);
    for buffer in &mut kernel.buffers {
        match &mut buffer.space {
            Space::Input(id) => *id = find(&model.inputs, &kernel.inputs[id.index()])?.into(),
            Space::Output(id) => *id = find(&model.outputs, &kernel.outputs[id.index()])?.into(),
            _ => {}
        }
    }
    kernel.inputs.clone_from(&model.inputs);
    kernel.outputs.clone_from(&model.outputs);
    Some(())
}

pub fn call<'a>(
    graph: &'a Graph<'a>,
    call: &CustomCall,
    x: &[V<'a>],
    shapes: &[ArrayShape],
) -> Result<Vec<V<'a>>> {
    let (kernel, _) = parse(&call.backend_config)?;
    let operands: Vec<_> = x.iter().map(|x| x.as_stored()).collect();
    let results: Vec<_> = shapes.iter().map(stored).collect();
    let sizes = operands
        .iter()
        .map(|x| x.shape())
        .chain(&results)
        .map(ArrayShape::bytes);
    let declared = kernel
        .inputs
        .iter()
        .chain(&kernel.outputs)
        .map(|tensor| tensor.bytes());
    if operands.len() != kernel.inputs.len() || !sizes.eq(declared) {
        return Err(Error::malformed(format!(
            "these are not the inputs and outputs of the kernel {:?}",
            kernel.name
        )));
    }
    let shape = Shape::Tuple(results.iter().cloned().map(Shape::from).collect());
    let tuple = graph.push(Op::CustomCall(call.clone().into()), shape, &operands);
    let result = |(n, part)| {
        graph
            .push(Op::GetTupleElement(n), part, &[tuple])
            .restored(shapes[n].element)
    };
    Ok(results.into_iter().enumerate().map(result).collect())
}
