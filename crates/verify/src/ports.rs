//! Between a NEFF's tensors and a graph's arrays, which share names and, but for f64, bytes.

use opentrn_hlo::eval::convert;
use opentrn_hlo::{ElementType, Literal, Module, Port};
use opentrn_neff::Neff;
use opentrn_runtime::{DType, Error, Fault, Model, TensorSpec, Tensors};
use rustc_hash::FxHashMap;

fn is_narrowed(port: &Port, bytes: usize) -> bool {
    port.shape.element == ElementType::F64 && 2 * bytes == port.shape.bytes()
}

fn by_name(ports: &[Port]) -> FxHashMap<&str, &Port> {
    ports.iter().map(|port| (port.name.as_str(), port)).collect()
}

/// A compiler may leave out inputs that are not used, and outputs that are empty.
pub fn check(neff: &Neff, module: &Module) -> Result<(), Error> {
    let misfit = |why: String| Err(Error::new(Fault::Input, format!("{why}; was it compiled from this graph?")));
    let outputs = module.outputs();
    for (side, tensors, ports) in [("input", &neff.inputs, &module.inputs()), ("output", &neff.outputs, &outputs)] {
        let ports = by_name(ports);
        for tensor @ TensorSpec { name, dtype, shape, .. } in tensors {
            let Some(port) = ports.get(name.as_str()) else {
                return misfit(format!("the graph has no {side} {name:?}"));
            };
            if tensor.bytes() != port.shape.bytes() && !is_narrowed(port, tensor.bytes()) {
                return misfit(format!("{side} {name:?} is {dtype}{shape:?}, but {} in the graph", port.shape));
            }
        }
    }
    let mut missing = by_name(&outputs);
    neff.outputs.iter().for_each(|tensor| _ = missing.remove(tensor.name.as_str()));
    match outputs.iter().find(|port| port.shape.count() > 0 && missing.contains_key(port.name.as_str())) {
        Some(port) => misfit(format!("it lacks the graph's output {:?}", port.name)),
        None => Ok(()),
    }
}

/// Zeros for a port that has no tensor.
pub fn literals(ports: &[Port], tensors: &Tensors) -> Vec<Literal> {
    let data: FxHashMap<_, _> = tensors.iter().map(|(spec, data)| (spec.name.as_str(), data)).collect();
    let literal = |port: &Port| match data.get(port.name.as_str()) {
        Some(data) if is_narrowed(port, data.len()) => {
            convert(&Literal::from_slice(port.shape.with_element(ElementType::F32), data), ElementType::F64)
        }
        Some(data) => Literal::from_slice(port.shape.clone(), data),
        None => Literal::zeros(port.shape.clone()),
    };
    ports.iter().map(literal).collect()
}

/// `arguments` holds an array for each of the module's inputs.
pub fn tensors(model: &Model, module: &Module, arguments: &[Literal]) -> Tensors {
    let ports = module.inputs();
    let named: FxHashMap<_, _> = ports.iter().zip(arguments).map(|each| (each.0.name.as_str(), each)).collect();
    let data = model.inputs().iter().map(|spec| match named[spec.name.as_str()] {
        (port, array) if is_narrowed(port, spec.bytes()) => convert(array, ElementType::F32).bytes().to_vec().into(),
        (_, array) => array.bytes().to_vec().into(),
    });
    Tensors::from_parts(model.inputs(), data.collect())
}

/// A NEFF declares fp8 as bytes and a 64-bit integer as two halves, for which 0 or 1 would not be the values meant.
pub fn random_inputs(model: &Model, module: &Module, seed: u64) -> Result<Tensors, Error> {
    let ports = module.inputs();
    let ports = by_name(&ports);
    let meant = |spec: &TensorSpec| {
        let shape = &ports[spec.name.as_str()].shape;
        let dtype = match shape.element {
            ElementType::S64 | ElementType::U64 => DType::I64,
            ElementType::F8E3M4 => DType::F8E3M4,
            ElementType::F8E4M3 => DType::F8E4M3,
            ElementType::F8E4M3Fn => DType::F8E4M3Fn,
            ElementType::F8E5M2 => DType::F8E5M2,
            _ => return spec.clone(),
        };
        TensorSpec::new(&spec.name, dtype, [shape.count()])
    };
    let made = Tensors::random(&model.inputs().iter().map(meant).collect::<Vec<_>>(), seed)?;
    Ok(Tensors::from_parts(model.inputs(), made.iter().map(|(_, data)| data.to_vec().into()).collect()))
}
