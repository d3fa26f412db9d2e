//! Times the back end on a stack of tiled matrix products, at two sizes: time should grow as the
//! kernel does.

use std::time::Instant;

use opentrn_backend::ir::*;

const SIZE: u32 = 1024;

/// `x = sigmoid(w x)`, `layers` times, with `x` in HBM.
fn kernel(layers: u32) -> Kernel {
    let mut b = Builder::new("layers", &Chip::ALL[0]);
    let matrix = |name: &str| Tensor::new(name, DType::Bf16, [SIZE as usize; 2]);
    let block = |matrix: View, row: u32, column: u32, width: u32| {
        matrix.strided(
            (row * SIZE + column).into(),
            [Dim::new(128, SIZE as i32), Dim::new(width, 1)],
        )
    };
    let mut x = b.input(matrix("x"), Dtype::Bf16);
    let w = b.input(matrix("w"), Dtype::Bf16);
    for layer in 1..=layers {
        let y = if layer == layers {
            b.output(matrix("y"), Dtype::Bf16)
        } else {
            b.scratch(Dtype::Bf16, x.elements())
        };
        let mut load = |matrix: View| -> Vec<View> {
            let rows = (0..SIZE)
                .step_by(128)
                .map(|row| (b.sbuf(Dtype::Bf16, 128, SIZE), row))
                .collect::<Vec<_>>();
            rows.iter()
                .for_each(|&(tile, row)| b.dma(tile, block(matrix, row, 0, SIZE)));
            rows.into_iter().map(|(tile, _)| tile).collect()
        };
        let weights = load(w);
        let moving = load(x);
        for (row, column) in (0..SIZE)
            .step_by(128)
            .flat_map(|row| [(row, 0), (row, 512)])
        {
            let dst = b.psum(Dtype::F32, 128, 512);
            let result = b.sbuf(Dtype::Bf16, 128, 512);
            for (k, (weights, moving)) in weights.iter().zip(&moving).enumerate() {
                let weights = weights.run(row.into(), 128);
                let moving = moving.run(column.into(), 512);
                b.push(Op::Matmul {
                    dst,
                    weights,
                    moving,
                    begin: k == 0,
                    double_row: false,
                });
            }
            b.activate(Function::Sigmoid, result, dst);
            b.dma(block(y, row, column, 512), result);
        }
        x = y;
    }
    b.finish()
}

fn main() -> Result<(), opentrn_backend::Error> {
    for layers in [1, 100, 1000] {
        let kernel = kernel(layers);
        let statements = kernel.statements.len();
        let start = Instant::now();
        let compiled = opentrn_backend::compile(&kernel.into())?;
        let compiling = start.elapsed();
        let bytes = compiled.to_bytes()?.len();
        let packing = start.elapsed() - compiling;
        let instructions = compiled.neff.cores[0]
            .streams
            .iter()
            .map(|stream| stream.len() / 64)
            .sum::<usize>();
        println!(
            "{statements} statements, {instructions} instructions, {bytes} bytes: \
             {compiling:.1?} to compile, {packing:.1?} to pack"
        );
    }
    Ok(())
}
