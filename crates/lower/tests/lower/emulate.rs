//! The whole compiler, and then the emulator.

use opentrn_backend::ir::Chip;
use opentrn_hlo::{Literal, Module};
use opentrn_runtime::{Model, Options};

pub type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

pub fn compile(module: &Module, chip: &'static Chip) -> Outcome<Model> {
    compile_with(module, chip, &Default::default())
}

pub fn compile_with(
    module: &Module,
    chip: &'static Chip,
    options: &opentrn_lower::Options,
) -> Outcome<Model> {
    let lowered = opentrn_lower::lower(module, chip, options, &mut |_, _| {})?;
    Ok(Model::from_neff(
        opentrn_backend::compile(&lowered.module)?.neff,
    )?)
}

/// The module has no f64 among its inputs and outputs.
pub fn execute(
    module: &Module,
    model: &Model,
    inputs: &[Literal],
    schedule: Option<u64>,
) -> Outcome<Vec<Literal>> {
    let mut options = Options::default();
    (options.schedule_seed, options.threads) = (schedule, 1.try_into().ok());
    let inputs: Vec<&[u8]> = inputs
        .iter()
        .map(Literal::bytes)
        .filter(|bytes| !bytes.is_empty())
        .collect();
    let mut outputs: Vec<Vec<u8>> = module
        .outputs()
        .iter()
        .map(|port| vec![0xab; port.shape.bytes()])
        .collect();
    let mut declared: Vec<_> = outputs
        .iter_mut()
        .map(Vec::as_mut_slice)
        .filter(|bytes| !bytes.is_empty())
        .collect();
    model.execute(&inputs, &mut declared, &options)?;
    let literal = |(bytes, port): (&Vec<u8>, opentrn_hlo::Port)| {
        let bits = |element: &[u8]| {
            element
                .iter()
                .rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
        };
        Literal::from_bits(
            port.shape.clone(),
            bytes.chunks(port.shape.element.bytes()).map(bits),
        )
    };
    Ok(outputs.iter().zip(module.outputs()).map(literal).collect())
}
