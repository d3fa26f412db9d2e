//! Custom operators for the GPSIMD cores.
//!
//! The source's `backend_config` is `NAME@PATH`, or `NAME=` and the library in hexadecimal. The
//! core's is the text of an [`Operator`], which keeps the types that the core lacks; its result is
//! always a tuple.

use opentrn_backend::ir::{Dtype, Operator, from_hex};
use opentrn_hlo::ElementType::*;
use opentrn_hlo::*;

use super::graph::Graph;
use super::stored;
use super::value::V;

pub const TARGET: &str = "OpentrnOperator";
/// What torch-neuronx writes. Its `backend_config` has the operator's `name` and the library's
/// `path`.
pub const VENDOR_TARGET: &str = "AwsNeuronCustomOp";
/// Far more than a core's memory with its symbols.
const MOST_LIBRARY_BYTES: u64 = 64 << 20;

/// The vendor's call as ours.
pub fn translated(call: &CustomCall) -> Result<CustomCall> {
    let config = String::from_utf8_lossy(&call.backend_config);
    let (Some(name), Some(path)) = (setting(&config, "name"), setting(&config, "path")) else {
        return Err(Error::malformed(format!(
            "the backend_config of {VENDOR_TARGET} needs `name=` and `path=`"
        )));
    };
    if path.contains(',') {
        return Err(Error::unsupported(
            "a custom operator with a library for each core",
        ));
    }
    Ok(CustomCall {
        target: TARGET.into(),
        backend_config: format!("{name}@{path}").into(),
        ..call.clone()
    })
}

/// Whether compiling it reads a library's file, so that the module does not decide the result.
pub fn reads_files(module: &Module) -> bool {
    let mut instructions = (module.computations.iter()).flat_map(|each| &each.instructions);
    instructions.any(|instruction| match &instruction.op {
        Op::CustomCall(call) if call.target == TARGET => call.backend_config.contains(&b'@'),
        Op::CustomCall(call) => call.target == VENDOR_TARGET,
        _ => false,
    })
}

fn library(config: &str) -> std::result::Result<(&str, Vec<u8>), String> {
    let form = || {
        format!(
            "the backend_config of {TARGET} must be NAME@PATH, or NAME= and the library in \
             hexadecimal"
        )
    };
    let (name, rest) = config.split_at(config.find(['@', '=']).ok_or_else(form)?);
    let Some(path) = rest.strip_prefix('@') else {
        return Ok((name, from_hex(&rest[1..]).ok_or_else(form)?));
    };
    let read = std::fs::metadata(path).and_then(|about| {
        match about.is_file() && about.len() <= MOST_LIBRARY_BYTES {
            true => std::fs::read(path),
            false => Err(std::io::Error::other(format!(
                "it is not a file of at most {} MiB",
                MOST_LIBRARY_BYTES >> 20
            ))),
        }
    });
    Ok((
        name,
        read.map_err(|cause| format!("the library {path:?} cannot be read: {cause}"))?,
    ))
}

fn dtype(element: ElementType) -> Result<Dtype> {
    Ok(match element {
        S64 => Dtype::I64,
        U64 => Dtype::U64,
        // The chips' own 8-bit floats are not all HLO's.
        _ if element.is_small_float() || element.bits() == 4 => Dtype::U8,
        _ if element.bytes() <= 4 => crate::tile::dtype(element),
        _ => {
            return Err(Error::unsupported(format!(
                "an operator's tensor of {element}"
            )));
        }
    })
}

pub fn call<'a>(
    graph: &'a Graph<'a>,
    call: &CustomCall,
    x: &[V<'a>],
    shapes: &[ArrayShape],
) -> Result<Vec<V<'a>>> {
    let config = String::from_utf8_lossy(&call.backend_config);
    let (name, library) = library(config.trim().trim_matches('"')).map_err(Error::malformed)?;
    let size = |&size: &usize| u32::try_from(size).unwrap_or(u32::MAX);
    let tensor =
        |shape: &ArrayShape| Ok((dtype(shape.element)?, shape.dims.iter().map(size).collect()));
    let tensors = shapes
        .iter()
        .chain(x.iter().map(|x| x.shape()))
        .map(tensor)
        .collect::<Result<_>>()?;
    let operator = Operator::new(name, library.into(), tensors).map_err(Error::malformed)?;

    let held = |shape: &ArrayShape| {
        if shape.element == Pred {
            shape.with_element(U8)
        } else {
            stored(shape)
        }
    };
    let operands: Vec<_> = x.iter().map(|x| x.as_stored()).collect();
    let core = CustomCall {
        backend_config: operator.to_string().into_bytes(),
        called: Vec::new(),
        ..call.clone()
    };
    let results = Shape::Tuple(shapes.iter().map(|shape| held(shape).into()).collect());
    let results = graph.push(Op::CustomCall(Box::new(core)), results, &operands);
    let result = |(index, shape): (usize, &ArrayShape)| {
        let bits = graph.push(Op::GetTupleElement(index), held(shape), &[results]);
        if shape.element == Pred {
            bits.compare(Direction::Ne, 0)
        } else {
            bits.restored(shape.element)
        }
    };
    Ok(shapes.iter().enumerate().map(result).collect())
}
