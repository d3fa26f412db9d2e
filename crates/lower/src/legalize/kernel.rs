//! Calls of a kernel that is written in the kernel IR, as NKI's front end makes them.

use opentrn_backend::ir::{Kernel, Op as KernelOp};
use opentrn_hlo::{ArrayShape, CustomCall, Error, Op, Result, Shape};

use super::graph::Graph;
use super::stored;
use super::value::V;

/// Its `backend_config` is the kernel's text. The operands are the kernel's inputs, and the results
/// its outputs.
pub const TARGET: &str = "opentrn.kernel";

pub fn parse(text: &[u8]) -> Result<Kernel> {
    let malformed = |why| {
        Error::malformed(format!(
            "the backend_config of {TARGET} is not a kernel: {why}"
        ))
    };
    let kernel: Kernel = String::from_utf8_lossy(text).parse().map_err(malformed)?;
    opentrn_backend::verify(&kernel).map_err(malformed)?;
    if kernel
        .statements
        .iter()
        .any(|statement| matches!(statement.op, KernelOp::CoreBarrier { .. }))
    {
        return Err(Error::unsupported("a kernel for two cores inside a graph"));
    }
    Ok(kernel)
}

pub fn call<'a>(
    graph: &'a Graph<'a>,
    call: &CustomCall,
    x: &[V<'a>],
    shapes: &[ArrayShape],
) -> Result<Vec<V<'a>>> {
    let kernel = parse(&call.backend_config)?;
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
