//! Between a NEFF's tensors and a graph's arrays, which share names and, but for f64 and the
//! weights that a wrapper transposes, bytes.

use std::borrow::Cow;

use opentrn_hlo::eval::convert;
use opentrn_hlo::{ArrayShape, ElementType, Literal, Module, Port};
use opentrn_neff::Neff;
use opentrn_runtime::{Error, Fault, Model, TensorSpec, Tensors};
use rustc_hash::FxHashMap;

fn is_narrowed(port: &Port, bytes: usize) -> bool {
    port.shape.element == ElementType::F64 && 2 * bytes == port.shape.bytes()
}

/// The port's own shape and type, where a NEFF may declare fp8 as bytes or a 64-bit integer as two
/// halves.
pub fn shape_in_neff(port: &Port, bytes: usize) -> ArrayShape {
    if is_narrowed(port, bytes) {
        port.shape.with_element(ElementType::F32)
    } else {
        port.shape.clone()
    }
}

fn by_name(ports: &[Port]) -> FxHashMap<&str, &Port> {
    ports
        .iter()
        .map(|port| (port.name.as_str(), port))
        .collect()
}

/// A compiler may leave out inputs that are not used, and outputs that are empty.
pub fn check(neff: &Neff, module: &Module) -> Result<(), Error> {
    let misfit = |why: String| {
        Err(Error::new(
            Fault::Input,
            format!("{why}; was it compiled from this graph?"),
        ))
    };
    let outputs = module.outputs();
    for (side, tensors, ports) in [
        ("input", &neff.inputs, &module.inputs()),
        ("output", &neff.outputs, &outputs),
    ] {
        let ports = by_name(ports);
        for tensor @ TensorSpec {
            name, dtype, shape, ..
        } in tensors
        {
            let Some(port) = ports.get(name.as_str()) else {
                return misfit(format!("the graph has no {side} {name:?}"));
            };
            if tensor.bytes() != port.shape.bytes() && !is_narrowed(port, tensor.bytes()) {
                return misfit(format!(
                    "{side} {name:?} is {dtype}{shape:?}, but {} in the graph",
                    port.shape
                ));
            }
        }
    }
    let mut missing = by_name(&outputs);
    neff.outputs
        .iter()
        .for_each(|tensor| _ = missing.remove(tensor.name.as_str()));
    match outputs
        .iter()
        .find(|port| port.shape.count() > 0 && missing.contains_key(port.name.as_str()))
    {
        Some(port) => misfit(format!("it lacks the graph's output {:?}", port.name)),
        None => Ok(()),
    }
}

/// Zeros for a port that has no tensor.
pub fn literals(ports: &[Port], tensors: &Tensors) -> Vec<Literal> {
    let named: FxHashMap<_, _> = tensors
        .iter()
        .map(|each| (each.0.name.as_str(), each))
        .collect();
    let literal = |port: &Port| {
        let Some(&(spec, data)) = named.get(port.name.as_str()) else {
            return Literal::zeros(port.shape.clone());
        };
        let transposes = spec.saved.transposes.iter().rev();
        let data = transposes.fold(Cow::from(data), |data, transpose| {
            transpose.inverse().apply(&data).into()
        });
        let stored = Literal::from_slice(shape_in_neff(port, data.len()), &data);
        if is_narrowed(port, data.len()) {
            convert(&stored, ElementType::F64)
        } else {
            stored
        }
    };
    ports.iter().map(literal).collect()
}

/// `arguments` holds an array for each of the module's inputs.
pub fn tensors(model: &Model, module: &Module, arguments: &[Literal]) -> Tensors {
    let ports = module.inputs();
    let named: FxHashMap<_, _> = ports
        .iter()
        .zip(arguments)
        .map(|each| (each.0.name.as_str(), each))
        .collect();
    let data = model
        .inputs()
        .iter()
        .map(|spec| match named[spec.name.as_str()] {
            (port, array) if is_narrowed(port, spec.bytes()) => {
                convert(array, ElementType::F32).bytes().to_vec().into()
            }
            (_, array) => array.bytes().to_vec().into(),
        });
    Tensors::from_parts(model.inputs(), data.collect())
}
