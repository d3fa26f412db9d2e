//! The other forms of `tensor_scalar`: with pointers, with several loaded scalars, and as a
//! selection.

use opentrn_isa::layouts::{LoadState, ScalarSelect, TensorScalar, TensorScalars};
use opentrn_isa::{Address, AluOp, Dtype, Generation, ReduceDims, Reverse, Scalar};
use opentrn_num::Element;

use super::{Decoder, unused};
use crate::error::{Result, ensure, error};
use crate::memory::{Space, View};
use crate::operation::{Computation, Compute, Operand, state};

/// How many scalars the vector engine holds for `tensor_scalars`.
const LOADED: u16 = 8;

fn loaded_scalars(bitwise: bool, len: u16) -> View {
    View::row(
        Space::State,
        if bitwise { Element::U32 } else { Element::F32 },
        state::SCALARS,
        len,
    )
}

impl Decoder<'_> {
    /// Both scalars are addresses, though their fields are marked as values.
    pub(super) fn tensor_scalar_pointer(
        &self,
        op: &TensorScalar,
        bitwise: bool,
    ) -> Result<Compute> {
        let pointer = |scalar: Scalar| match scalar {
            Scalar::Immediate(word) => Ok(Scalar::Pointer(Address(word.0))),
            _ => Err(error!(
                Illegal,
                "this instruction takes the addresses of its scalars as plain numbers"
            )),
        };
        self.tensor_scalar(
            &TensorScalar {
                scalar0: pointer(op.scalar0)?,
                scalar1: pointer(op.scalar1)?,
                ..*op
            },
            bitwise,
        )
    }

    pub(super) fn load_scalars(&self, op: &LoadState, bitwise: bool) -> Result<Compute> {
        unused!(op, mean, count);
        let src = self.view(&op.src, op.dtype, op.partitions)?;
        ensure!(
            src.len <= LOADED.into(),
            Illegal,
            "the engine holds {LOADED} scalars, not {}",
            src.len
        );
        let (computation, src) = if bitwise {
            (Computation::ConcatenateIntegers, src.raw())
        } else {
            (Computation::ConcatenateFloats, src)
        };
        Ok(self.compute(
            computation,
            op.partitions,
            loaded_scalars(bitwise, src.len as u16),
            &[Operand::View(src)],
        ))
    }

    /// Each round of the outermost loop takes the next `taken` scalars. The second of a pair
    /// multiplies.
    fn with_loaded_scalars(
        &self,
        op: &TensorScalars,
        bitwise: bool,
        taken: u16,
    ) -> Result<Compute> {
        let [dst, src] = self.one_tile(
            (&op.dst, op.dst_type),
            (&op.src, op.src_type),
            op.partitions,
        )?;
        let [(x, _), (y, _), (z, _), (rounds, _)] = src.loops;
        ensure!(op.dims == ReduceDims::Xyz, Illegal, "`dims` must be xyz");
        ensure!(
            rounds <= LOADED / taken,
            Illegal,
            "the outermost loop has {rounds} iterations, too many for the scalars"
        );
        ensure!(
            !op.op.is_integer(),
            Illegal,
            "this instruction has no `{}`",
            op.op
        );
        let scalars = |position: u32| {
            let loops = [(x, 0), (y, 0), (z, 0), (rounds, taken as i16)];
            let offset = state::SCALARS + 4 * position;
            Operand::View(View {
                offset,
                len: src.len,
                loops,
                ..loaded_scalars(bitwise, 1)
            })
        };
        let (second_op, second) = if taken == 2 {
            (AluOp::Multiply, scalars(1))
        } else {
            (AluOp::Bypass, Operand::NONE)
        };
        let computation = self.chain(
            [op.op, second_op],
            op.reverse,
            bitwise,
            &dst,
            &[Operand::View(src)],
        )?;
        Ok(self.compute(
            computation,
            op.partitions,
            dst,
            &[Operand::View(src), scalars(0), second],
        ))
    }

    pub(super) fn tensor_scalars(&self, op: &TensorScalars, bitwise: bool) -> Result<Compute> {
        ensure!(
            matches!(op.reverse, Reverse::None | Reverse::Both),
            Illegal,
            "`reverse` must be none or both"
        );
        self.with_loaded_scalars(op, bitwise, 1)
    }

    pub(super) fn tensor_scalar_pairs(&self, op: &TensorScalars) -> Result<Compute> {
        ensure!(
            self.chip.generation == Generation::Trn1,
            Illegal,
            "{} has no `tensor_scalar_pairs`",
            self.chip.name
        );
        self.with_loaded_scalars(op, false, 2)
    }

    /// A partition's predicate chooses between its whole source and a scalar.
    pub(super) fn scalar_select(&self, op: &ScalarSelect) -> Result<Compute> {
        let [dst, src] = self.one_tile((&op.dst, op.dtype), (&op.src, op.dtype), op.partitions)?;
        let predicate_element = self.element(op.predicate_type)?;
        let fits =
            !predicate_element.is_float() && predicate_element.bytes() == src.element.bytes();
        ensure!(
            fits && op.dtype != Dtype::F32R,
            Illegal,
            "the predicate is an integer as wide as the data"
        );
        let other = match self.scalar(op.other, op.dtype, op.partitions)? {
            Operand::View(view) => Operand::View(view.raw()),
            constant => constant,
        };
        let chosen = match self.scalar(op.predicate, op.predicate_type, op.partitions)? {
            Operand::Constant(bits) if (bits != 0) == op.reverse => other,
            Operand::Constant(_) => Operand::View(src.raw()),
            Operand::View(predicate) => {
                let chosen = self.packed(src.raw(), op.partitions)?;
                let repeated = View {
                    len: src.len,
                    loops: [(src.len as u16, 0), (1, 0), (1, 0), (1, 0)],
                    ..predicate
                };
                let inputs = [Operand::View(repeated), other];
                self.first_compute(self.compute(
                    Computation::Select { when: op.reverse },
                    op.partitions,
                    chosen,
                    &inputs,
                ));
                Operand::View(chosen)
            }
        };
        Ok(self.compute(
            Computation::Integers([None; 2]),
            op.partitions,
            dst.raw(),
            &[chosen],
        ))
    }
}
