//! The fitted tables, through the emulator, against f64.

use opentrn_backend::ir::*;
use opentrn_runtime::Model;

use crate::{SplitMix, compile, run};

pub fn exact(function: Function, x: f64) -> f64 {
    match function {
        Function::Identity | Function::Copy => x,
        Function::Relu if x < 0.0 => 0.0,
        Function::Relu => x,
        Function::Abs => x.abs(),
        Function::Sign if x == 0.0 => 0.0,
        Function::Sign => x.signum(),
        Function::Square => x * x,
        Function::Exp => x.exp(),
        Function::Ln => x.ln(),
        Function::Sqrt => x.sqrt(),
        Function::Rsqrt => 1.0 / x.sqrt(),
        Function::Tanh => x.tanh(),
        Function::Sigmoid => 0.5 * (x / 2.0).exp() / (x / 2.0).cosh(),
        Function::Silu => x * exact(Function::Sigmoid, x),
        Function::Erf => libm::erf(x),
        Function::Gelu => x * libm::erfc(-x / 2f64.sqrt()) / 2.0,
        Function::Sin => x.sin(),
        Function::Arctan => x.atan(),
        _ => unreachable!("tests/kernels/test_nki_isa.py has the functions that only NKI uses"),
    }
}

/// Far out, the formulas above give infinity over infinity.
fn limit(function: Function, x: f64) -> f64 {
    match function {
        Function::Sigmoid | Function::Silu | Function::Gelu if x < -500.0 => 0.0,
        Function::Sigmoid if x > 500.0 => 1.0,
        Function::Silu if x > 500.0 => x,
        _ => exact(function, x),
    }
}

fn evaluate(function: Function, inputs: &[f32]) -> Vec<f32> {
    let mut b = Builder::new(function.name(), &Chip::ALL[0]);
    let tensor = |name| Tensor::new(name, DType::F32, [inputs.len()]);
    let input = b.input(tensor("x"), Dtype::F32);
    let output = b.output(tensor("y"), Dtype::F32);
    let rows = if inputs.len().is_multiple_of(128) {
        128
    } else {
        1
    };
    let tile = b.sbuf(Dtype::F32, rows, inputs.len() as u32 / rows);
    b.dma(tile, input);
    b.activate(function, tile, tile);
    b.dma(output, tile);
    let model = Model::from_neff(compile(&b.finish()).neff).unwrap();
    let outputs = run(
        &model,
        &[inputs.iter().flat_map(|x| x.to_le_bytes()).collect()],
        None,
    );
    outputs[0]
        .as_chunks()
        .0
        .iter()
        .map(|bytes| f32::from_le_bytes(*bytes))
        .collect()
}

/// The largest relative error at 262,144 points with magnitudes in the range: half evenly spread,
/// half by bits.
fn worst_error(function: Function, low: f32, high: f32) -> f64 {
    let mut rng = SplitMix(1);
    let mut point = |n: u32| {
        let by_bits = f32::from_bits(low.to_bits() + rng.below(high.to_bits() - low.to_bits()));
        let even = low + (high - low) * (rng.below(1 << 24) as f32 / 16_777_216.0);
        [by_bits, even, -by_bits, -even][n as usize % 4]
    };
    let inputs: Vec<f32> = (0..1 << 18).map(&mut point).collect();
    let error = |(&x, y): (&f32, f32)| match limit(function, x.into()) {
        wanted if y == wanted as f32 || (y.is_nan() && wanted.is_nan()) => 0.0,
        wanted => (f64::from(y) - wanted).abs() / wanted.abs().max(f32::MIN_POSITIVE.into()),
    };
    inputs
        .iter()
        .zip(evaluate(function, &inputs))
        .map(error)
        .max_by(|a, b| a.abs().total_cmp(&b.abs()))
        .unwrap()
}

/// `docs/backend.md` has this table. `--nocapture` prints the errors.
#[test]
fn errors_are_within_the_documented_bounds() {
    use Function::*;
    let tiny = f32::from_bits(1);
    let huge = f32::MAX;
    let octaves = |n: i32| (2f32.powi(-n), 2f32.powi(n));
    let all = (tiny, huge);
    let normal = (f32::MIN_POSITIVE, huge);
    let exact = [Identity, Relu, Abs, Sign, Square].map(|function| (function, all, 0.0));
    let fitted = [
        (Exp, (tiny, 32.0), 3e-7),
        (Exp, (32.0, 128.0), 2e-6),
        (Exp, all, 2e-6),
        (Tanh, (tiny, 16.0), 2.5e-7),
        (Tanh, all, 2.5e-7),
        (Erf, (tiny, 8.0), 2.5e-7),
        (Erf, all, 2.5e-7),
        (Arctan, (tiny, std::f32::consts::FRAC_PI_2), 2.3e-7),
        (Sin, (tiny, std::f32::consts::PI), 4e-7),
        (Sigmoid, (tiny, 16.0), 3e-7),
        (Sigmoid, (16.0, 128.0), 2e-6),
        (Sigmoid, all, 2e-6),
        (Silu, (tiny, 16.0), 3e-7),
        (Silu, (16.0, 128.0), 2e-6),
        (Silu, all, 2e-6),
        (Gelu, (tiny, 4.0), 3e-7),
        (Gelu, (4.0, 16.0), 2.5e-6),
        (Gelu, all, 2.5e-6),
        (Ln, octaves(1), 3e-7),
        (Ln, octaves(40), 5e-7),
        (Ln, normal, 9e-5),
        (Sqrt, octaves(50), 2e-7),
        (Sqrt, octaves(84), 5e-5),
        (Sqrt, normal, 1.5e-3),
        (Rsqrt, octaves(8), 2e-7),
        (Rsqrt, octaves(35), 1e-6),
        (Rsqrt, octaves(64), 1e-3),
        (Rsqrt, (2f32.powi(-87), 2f32.powi(97)), 0.03),
    ];
    let mut failed = false;
    for (function, (low, high), bound) in exact.into_iter().chain(fitted) {
        let error = worst_error(function, low, high);
        println!(
            "{} from {low:e} to {high:e}: {error:.2e} (bound {bound:e})",
            function.name()
        );
        failed |= error.is_nan() || error > bound;
    }
    assert!(!failed);
}

#[test]
fn special_values_and_round_inputs_are_exact() {
    let inputs = [
        0.0,
        f32::INFINITY,
        f32::NEG_INFINITY,
        f32::NAN,
        0.5,
        1.0,
        2.0,
        3.0,
    ];
    for &function in &Function::ALL[..=Function::Arctan as usize] {
        for (x, y) in inputs.into_iter().zip(evaluate(function, &inputs)) {
            let wanted = limit(function, x.into()) as f32;
            // tests/emulator/test_chip_arithmetic.py has what lies outside the valid ranges.
            if (function == Function::Arctan && x.abs() >= 2.0)
                || (function == Function::Rsqrt && x == 0.0)
            {
                continue;
            }
            let root_nearby = function == Function::Sin && x == 3.0;
            assert!(
                y == wanted || (y.is_nan() && wanted.is_nan()) || root_nearby,
                "{function:?}({x}) = {y}, not {wanted}"
            );
        }
    }
}
