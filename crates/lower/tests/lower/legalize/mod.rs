//! Legalisation must leave core HLO that gives the evaluator's results for the original.

mod elementwise;
mod files;

use opentrn_backend::ir::Chip;
use opentrn_hlo::*;
use opentrn_lower::Options;
use opentrn_lower::legalize::legalize;

use crate::Random;
use crate::emulate::{compile, execute};

fn legal(source: &Module, options: &Options) -> Module {
    let module = legalize(source, &Chip::ALL[0], options)
        .unwrap_or_else(|error| panic!("{error}"))
        .module;
    verify(&module).unwrap_or_else(|error| panic!("{error}\n{source}"));
    module
}

/// Evaluates a legalised module, and checks the promises about values that the core's operations
/// rely on.
fn run(source: &Module, module: &Module, inputs: &[Literal]) -> Vec<Literal> {
    let cast = |x: &Literal, to: ArrayShape| match [x.shape().element, to.element]
        .contains(&ElementType::F64)
    {
        true => eval::convert(x, to.element),
        false => x.reinterpreted(to),
    };
    let inputs: Vec<_> = inputs
        .iter()
        .zip(module.inputs())
        .map(|(x, port)| cast(x, port.shape))
        .collect();
    let mut values = std::collections::HashMap::new();
    let mut observer = |computation: ComputationId, id: InstructionId, arrays: &[Literal]| {
        let instruction = &module[computation][id];
        values.insert((computation, id), arrays.to_vec());
        let operand = |n: usize| {
            let x: &Literal = &values[&(computation, instruction.operands[n])][0];
            (0..x.shape().count()).map(|at| x.f64_at(at))
        };
        let starts_fit = |length: usize| {
            operand(1).all(|start| start >= 0.0 && start as usize + length <= operand(0).len())
        };
        let kept = match &instruction.op {
            Op::Convert if instruction.array().element.is_integer() => operand(0)
                .enumerate()
                .all(|(at, x)| x == arrays[0].f64_at(at) && x == f64::from(x as f32)),
            Op::Unary(UnaryOp::Sin) => operand(0).all(|x| x.abs() <= std::f64::consts::PI),
            Op::Gather(gather) => starts_fit(gather.slice_sizes[0]),
            Op::Scatter(_) => starts_fit(operand(2).len() / operand(1).len()),
            _ => true,
        };
        assert!(
            kept,
            "a promise is broken by {}\n{source}",
            module[computation].describe(instruction)
        );
    };
    let outputs = eval::Evaluator::new(&module.computations)
        .run(module.entry, &inputs, &mut observer)
        .unwrap();
    outputs
        .iter()
        .zip(source.outputs())
        .map(|(y, port)| cast(y, port.shape))
        .collect()
}

/// Asserts that integers are equal, and floats within `relative * (|expected| + floor)`, or one
/// step of a narrow type. With no tolerance, zeros must also have the same sign.
fn assert_same(source: &Module, module: &Module, inputs: &[Literal], relative: f64, floor: f64) {
    compare(
        source,
        inputs,
        &run(source, module, inputs),
        relative,
        floor,
    );
}

/// The same for the compiled program, allowing for its tables and its reciprocals.
fn assert_same_on_the_emulator(source: &Module, inputs: &[Literal], relative: f64, floor: f64) {
    if source
        .inputs()
        .iter()
        .chain(&source.outputs())
        .any(|port| port.shape.element == ElementType::F64)
    {
        return;
    }
    let relative = match source.entry()[source.entry().root].op {
        Op::Unary(_) if relative > 0.0 => 1e-4,
        _ => relative,
    };
    let chip = &Chip::ALL[source.to_string().len() % Chip::ALL.len()];
    let outputs = execute(source, &compile(source, chip).unwrap(), inputs, None).unwrap();
    compare(source, inputs, &outputs, relative, floor);
}

fn compare(source: &Module, inputs: &[Literal], outputs: &[Literal], relative: f64, floor: f64) {
    let expected = eval::evaluate(source, inputs).unwrap();
    for (output, (got, wanted)) in outputs.iter().zip(&expected).enumerate() {
        let element = wanted.shape().element;
        let step = if relative > 0.0 {
            0.5f64.powi(element.mantissa_bits() as i32)
        } else {
            0.0
        };
        for at in (0..wanted.shape().count()).filter(|&at| got.bits_at(at) != wanted.bits_at(at)) {
            let x = got.f64_at(at);
            let y = wanted.f64_at(at);
            let least = if relative > 0.0 {
                1.5 * element.decode(1)
            } else {
                0.0
            };
            let close =
                y.is_finite() && (x - y).abs() < least.max(relative.max(step) * (y.abs() + floor));
            let same_place = inputs
                .iter()
                .filter(|input| input.shape().dims == wanted.shape().dims);
            let operands: Vec<_> = same_place
                .map(|input| (input.f64_at(at), input.bits_at(at)))
                .collect();
            let is_right = element.is_float() && (close || (x.is_nan() && y.is_nan()));
            assert!(
                is_right,
                "output {output} at {at} is {x:e}, not {y:e}, for {operands:x?}\n{source}"
            );
        }
    }
}
