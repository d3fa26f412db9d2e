//! Times the back end, from the verifier to the NEFF's bytes, on kernels of two kinds. The time and
//! the memory for each statement should not grow with the kernel.
//!
//! usage: cargo run --release -p opentrn-backend --example compile_speed -- KIND STATEMENTS
//!
//! KIND is `matmuls` or `stream`. The figures come from /proc, so it needs Linux.

use std::error::Error;

use opentrn_backend::ir::*;

const SIZE: u32 = 1024;

fn matrix(name: &str) -> Tensor {
    Tensor::new(name, DType::Bf16, [SIZE as usize; 2])
}

fn block(matrix: View, row: u32, column: u32, width: u32) -> View {
    let loops = [Dim::new(128, SIZE as i32), Dim::new(width, 1)];
    matrix.strided((row * SIZE + column).into(), loops)
}

fn matmul(b: &mut Builder, dst: View, weights: View, moving: View, begin: bool) {
    b.push(Op::Matmul {
        dst,
        weights,
        moving,
        begin,
        double_row: false,
        scales: Vec::new(),
    });
}

/// `y = sigmoid(w x)` in HBM, mostly matmuls.
fn matmuls(b: &mut Builder, w: View, x: View, y: View) {
    let [weights, moving] = [w, x].map(|matrix| {
        let load = |row| {
            let tile = b.sbuf(Dtype::Bf16, 128, SIZE);
            b.dma(tile, block(matrix, row, 0, SIZE));
            tile
        };
        Vec::from_iter((0..SIZE).step_by(128).map(load))
    });
    for row in (0..SIZE).step_by(128) {
        for column in [0, 512] {
            let sum = b.psum(Dtype::F32, 128, 512);
            for (k, (weights, moving)) in weights.iter().zip(&moving).enumerate() {
                let moving = moving.run(column.into(), 512);
                matmul(b, sum, weights.run(row.into(), 128), moving, k == 0);
            }
            let result = b.sbuf(Dtype::Bf16, 128, 512);
            b.activate(Function::Sigmoid, result, sum);
            b.dma(block(y, row, column, 512), result);
        }
    }
}

/// The kernel of `benchmarks/nki_compile.py`: two statements in five are transfers, and three make
/// a labelled tile.
fn stream(b: &mut Builder, x: View, y: View) {
    let label = b.label(Label {
        dtype: "bfloat16".into(),
        shape: vec![128, 128],
        ..Label::default()
    });
    for row in (0..SIZE).step_by(128) {
        for column in (0..SIZE).step_by(128) {
            let tile = b.sbuf(Dtype::Bf16, 128, 128);
            let product = b.psum(Dtype::F32, 128, 128);
            let result = b.sbuf(Dtype::Bf16, 128, 128);
            for view in [tile, product, result] {
                b.describe(view.buffer, label);
            }
            b.dma(tile, block(x, row, column, 128));
            matmul(b, product, tile, tile, true);
            b.activate(Function::Exp, result, product);
            b.tensor_tensor(AluOp::Add, result, result, tile);
            b.dma(block(y, row, column, 128), result);
        }
    }
}

/// The processor's nanoseconds so far, and the most bytes that have been resident.
fn usage() -> Result<[f64; 2], Box<dyn Error>> {
    let number_after = |file: &str, key: &str| -> Result<f64, Box<dyn Error>> {
        let text = std::fs::read_to_string(file)?;
        let rest = text.split_once(key).ok_or("/proc has changed")?.1;
        Ok(rest.split_whitespace().next().unwrap_or("").parse()?)
    };
    Ok([
        number_after("/proc/self/schedstat", "")?,
        number_after("/proc/self/status", "VmHWM:")? * 1024.0,
    ])
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, kind, wanted] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: compile_speed matmuls|stream STATEMENTS".into());
    };
    let mut b = Builder::new(kind, Chip::named("trn2").ok_or("no trn2")?);
    let w = b.input(matrix("w"), Dtype::Bf16);
    let x = b.input(matrix("x"), Dtype::Bf16);
    let y = b.output(matrix("y"), Dtype::Bf16);
    while b.kernel().statements.len() < wanted.parse::<usize>()? {
        match kind.as_str() {
            "matmuls" => matmuls(&mut b, w, x, y),
            _ => stream(&mut b, x, y),
        }
    }
    let module = Module::from(b.finish());
    let statements = module.cores[0].statements.len() as f64;

    let start = usage()?;
    let compiled = opentrn_backend::compile(&module)?;
    let middle = usage()?;
    let streams = compiled.neff.cores[0].streams.iter();
    let slots: usize = streams.map(|stream| stream.len() / 64).sum();
    let file = compiled.into_bytes()?;
    let end = usage()?;
    println!(
        "{statements} statements, {slots} instructions, {} bytes. For each statement: {:.0} ns to \
         compile, {:.0} ns to pack, and {:.0} bytes beside the {:.0} of the module",
        file.len(),
        (middle[0] - start[0]) / statements,
        (end[0] - middle[0]) / statements,
        (end[1] - start[1]) / statements,
        start[1] / statements,
    );
    Ok(())
}
