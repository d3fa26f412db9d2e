//! Work of the vector engine that the activation engine can do in its place.
//!
//! An activation goes through fp32 and gives +0 for either zero, so it may only stand in where that
//! cannot show.

use opentrn_isa::Generation;

use crate::ir::*;
use crate::program::KernelProgram;
use crate::verify::is_integer;

/// For each buffer, how matmuls of floats use it. Their sums do not keep the sign of a zero.
#[derive(Default)]
pub(crate) struct Products {
    written: Vec<bool>,
    read_otherwise: Vec<bool>,
}

impl Products {
    pub fn of(program: &KernelProgram) -> Products {
        let kernel = &program.kernel;
        // Only trn1 has no exact copy on the Scalar Engine.
        if kernel.chip.generation > Generation::Trn1 {
            return Products::default();
        }
        let mut written = vec![false; kernel.buffers.len()];
        let mut read_otherwise = vec![false; kernel.buffers.len()];
        for (_, statement) in program.iter() {
            let multiplies = matches!(statement.op, Op::Matmul { .. });
            statement.op.for_each_operand(|role, view| match role {
                // A matmul of integers may be moving a float's bytes.
                Role::Read => {
                    read_otherwise[view.buffer.index()] |= !multiplies || is_integer(view.dtype)
                }
                _ => written[view.buffer.index()] |= multiplies && !is_integer(view.dtype),
            });
        }
        Products {
            written,
            read_otherwise,
        }
    }
}

/// The same work as an operation of the activation engine, if there is one.
pub(crate) fn on_activation_engine(kernel: &Kernel, products: &Products, op: &Op) -> Option<Op> {
    let (dst, src, scale, bias) = match *op {
        Op::Copy { dst, src } => {
            if kernel.chip.generation > Generation::Trn1 {
                return [dst, src]
                    .iter()
                    .all(|view| is_ordinary(view.dtype))
                    .then(|| op.clone());
            }
            let floats = !is_integer(src.dtype) && !is_integer(dst.dtype);
            let casts = src.dtype != dst.dtype;
            // A pinned tile may be read under another name.
            let only_multiplied =
                !products.read_otherwise[dst.buffer.index()] && kernel.pin(dst.buffer).is_none();
            let signless = if floats {
                products.written[src.buffer.index()] || only_multiplied
            } else {
                casts
            };
            signless.then_some((dst, src, 1.0, 0.0))?
        }
        // A sum with a constant other than zero is never -0.
        Op::TensorScalar {
            dst,
            src,
            op0,
            scalar0: Scalar::Immediate(bits),
            op1: AluOp::Bypass,
            reverse,
            ..
        } => {
            let constant = Some(f32::from_bits(bits.0)).filter(|constant| constant.is_normal())?;
            match (op0, reverse) {
                (AluOp::Add, _) => (dst, src, 1.0, constant),
                (AluOp::Subtract, Reverse::None) => (dst, src, 1.0, -constant),
                (AluOp::Subtract, Reverse::First) => (dst, src, -1.0, constant),
                _ => return None,
            }
        }
        _ => return None,
    };
    let fits = [dst, src]
        .iter()
        .all(|view| is_ordinary(view.dtype) && view.dims.merged().len() <= 3);
    fits.then(|| Op::Activate {
        function: Function::Copy,
        dst,
        src,
        scale: f32::into(scale),
        bias: f32::into(bias),
    })
}

fn is_ordinary(dtype: Dtype) -> bool {
    matches!(dtype, Dtype::F32 | Dtype::F16 | Dtype::Bf16)
        || (is_integer(dtype) && bytes_of(dtype) <= 4)
}
