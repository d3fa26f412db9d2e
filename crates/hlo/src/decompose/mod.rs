//! Rewrites complex numbers, Fourier transforms and matrix factorisations as real arithmetic and
//! loops. The evaluator and the compiler both start from the result, so neither knows of them.
//!
//! Each computation is built again, with a complex array as its two parts. Afterwards:
//! - no shape is complex, and there is no `fft` and no custom call of a factorisation;
//! - a complex array of the entry's parameters or result, or of a custom call or a collective, is
//!   real with a last dimension of 2, and so has the same bytes;
//! - each instruction has the name and the source line of the one that it came from.

mod elementwise;
mod factorisations;
mod fft;
mod jacobi;
mod matrix;
mod number;
mod operations;

use std::borrow::Cow;

use rustc_hash::FxHashMap;

pub use self::factorisations::Factorisation;
use self::number::Number;
use crate::builder::{Builder, Value};
use crate::*;

/// The module must be verified. `widest` is the widest float that will be computed in, which
/// decides when an iteration has converged.
pub fn decomposed(module: &Module, widest: ElementType) -> Result<Cow<'_, Module>> {
    let mut instructions = module.computations.iter().flat_map(|c| &c.instructions);
    if !instructions.any(|each| each.shape.has_complex() || Factorisation::of(&each.op).is_some()) {
        return Ok(Cow::Borrowed(module));
    }
    let mut pass = Pass {
        source: module,
        widest,
        module: Builder::default(),
        built: FxHashMap::default(),
    };
    let entry = pass.computation(module.entry, Convention::Interleaved)?;
    Ok(Cow::Owned(Module {
        name: module.name.clone(),
        computations: pass.module.take_computations(),
        entry,
        input_layouts: layouts(&module.input_layouts, &module.inputs()),
        output_layouts: layouts(&module.output_layouts, &module.outputs()),
        aliases: module.aliases.clone(),
        grid: module.grid,
        buffer_donors: module.buffer_donors.clone(),
        frontend_attributes: module.frontend_attributes.clone(),
    }))
}

fn layouts(given: &[Layout], ports: &[Port]) -> Vec<Layout> {
    let layout = |(layout, port): (&Layout, &Port)| {
        let parts = port.shape.element.is_complex().then_some(port.shape.rank());
        Layout {
            minor_to_major: [parts.as_slice(), &layout.minor_to_major].concat(),
        }
    };
    given.iter().zip(ports).map(layout).collect()
}

/// How complex arrays go into a computation and come out of it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Convention {
    /// With a last dimension of 2.
    Interleaved,
    /// As a tuple of the two parts.
    Tuples,
    /// As two parameters, and as two elements of a flat result, as a reducer needs.
    Flat,
    /// As `Flat`, with the parameters in a comparator's order: both real parts, then both others.
    Compared,
    /// As `Flat`, giving only the real part, or only the imaginary one.
    Part { imaginary: bool },
}

struct Pass<'m> {
    source: &'m Module,
    widest: ElementType,
    /// It holds the finished computations, and no instructions.
    module: Builder,
    built: FxHashMap<(ComputationId, Convention), ComputationId>,
}

impl Pass<'_> {
    fn computation(&mut self, id: ComputationId, convention: Convention) -> Result<ComputationId> {
        if let Some(&built) = self.built.get(&(id, convention)) {
            return Ok(built);
        }
        let module = self.source;
        let source = &module[id];
        let builder = self.module.nested();
        let arguments = parameters(&builder, source, convention)?;
        let live = source.live();
        let mut values: Vec<Option<Number>> = Vec::new();
        for (position, instruction) in source.iter() {
            let known = |id: &InstructionId| values[id.index()].expect("an operand is live");
            let value = match instruction.op {
                Op::Parameter(number) => Some(arguments[number]),
                _ if !live[position.index()] => None,
                _ => {
                    let operands: Vec<_> = instruction.operands.iter().map(known).collect();
                    builder.set_origin(instruction);
                    let value = self.instruction(&builder, source, instruction, &operands);
                    let value = value.and_then(|value| builder.checked(value.re).map(|_| value));
                    Some(value.map_err(|error| error.at(source, instruction))?)
                }
            };
            values.push(value);
        }
        builder.set_origin(&source[source.root]);
        let result = values[source.root.index()].expect("the root is live");
        let root = match convention {
            // The copy carries the names of the outputs, whatever became of the root.
            Convention::Interleaved => {
                let whole = interleaved(result, source.result())?;
                builder.add(Op::Copy, whole.shape(), &[whole])?
            }
            Convention::Part { imaginary: true } => result.imag(),
            Convention::Part { imaginary: false } => result.re,
            Convention::Flat if source.result().has_complex() => {
                let parts = builder.parts(packed(result)?);
                builder.tuple(&Vec::from_iter(
                    parts.into_iter().flat_map(|x| builder.parts(x)),
                ))?
            }
            _ => packed(result)?,
        };
        let built = builder.finish(&source.name, builder.checked(root)?)?;
        self.built.insert((id, convention), built);
        Ok(built)
    }
}

fn parameters<'a>(
    builder: &'a Builder,
    source: &Computation,
    convention: Convention,
) -> Result<Vec<Number<'a>>> {
    let mut arguments = Vec::new();
    let together = 1 + usize::from(convention == Convention::Compared);
    for group in source.parameters.chunks(together) {
        let first = &source[group[0]];
        let shape = &first.shape;
        builder.set_origin(first);
        match convention {
            Convention::Interleaved => {
                arguments.push(separated(builder.parameter(as_interleaved(shape)), shape)?)
            }
            Convention::Tuples => {
                arguments.push(unpacked(builder.parameter(as_tuples(shape)), shape))
            }
            _ => {
                let part = |_| builder.parameter(as_part(first.array()).into());
                let mut numbers = Vec::from_iter(group.iter().map(part).map(Number::from));
                for (number, id) in numbers.iter_mut().zip(group) {
                    number.im = shape.has_complex().then(|| part(id));
                }
                arguments.extend(numbers);
            }
        }
    }
    Ok(arguments)
}

fn as_part(shape: &ArrayShape) -> ArrayShape {
    shape.with_element(shape.element.part())
}

fn mapped(shape: &Shape, complex: &impl Fn(&ArrayShape) -> Shape) -> Shape {
    match shape {
        Shape::Array(array) if array.element.is_complex() => complex(array),
        Shape::Tuple(parts) => Shape::Tuple(parts.iter().map(|x| mapped(x, complex)).collect()),
        _ => shape.clone(),
    }
}

fn as_tuples(shape: &Shape) -> Shape {
    mapped(shape, &|array| Shape::Tuple(vec![as_part(array).into(); 2]))
}

fn as_interleaved(shape: &Shape) -> Shape {
    mapped(shape, &|array| array.interleaved().into())
}

/// As one value, of the shape that [`as_tuples`] gives.
fn packed(x: Number) -> Result<Value> {
    match x.im {
        Some(im) => x.re.graph().tuple(&[x.re, im]),
        None => Ok(x.re),
    }
}

/// Undoes [`packed`]. `shape` is the one in the source.
fn unpacked<'a>(x: Value<'a>, shape: &Shape) -> Number<'a> {
    match shape {
        Shape::Array(array) if array.element.is_complex() => {
            let parts = x.graph().parts(x);
            Number::new(parts[0], parts[1])
        }
        _ => x.into(),
    }
}

/// As one value, of the shape that [`as_interleaved`] gives for `shape`.
fn interleaved<'a>(x: Number<'a>, shape: &Shape) -> Result<Value<'a>> {
    let builder = x.re.graph();
    match (shape, x.im) {
        (_, Some(im)) => Ok(builder.stack(&[x.re, im])),
        (Shape::Tuple(shapes), _) if shape.has_complex() => {
            let parts = builder.parts(x.re).into_iter().zip(shapes);
            let parts = parts.map(|(part, shape)| interleaved(unpacked(part, shape), shape));
            builder.tuple(&parts.collect::<Result<Vec<_>>>()?)
        }
        _ => Ok(x.re),
    }
}

/// Undoes [`interleaved`].
fn separated<'a>(x: Value<'a>, shape: &Shape) -> Result<Number<'a>> {
    let builder = x.graph();
    Ok(match shape {
        _ if !shape.has_complex() => x.into(),
        Shape::Tuple(shapes) => {
            let parts = builder.parts(x).into_iter().zip(shapes);
            let parts = parts.map(|(part, shape)| packed(separated(part, shape)?));
            builder.tuple(&parts.collect::<Result<Vec<_>>>()?)?.into()
        }
        _ => Number::new(x.index(x.rank() - 1, 0), x.index(x.rank() - 1, 1)),
    })
}
