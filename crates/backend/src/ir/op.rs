//! The operations. Each is one row here, one rule in `verify` and one arm in `encode`.
//!
//! Engines compute in fp32 and round once to the destination's type, unless a row says otherwise. All operands of
//! an engine's operation have the same number of partitions and of elements, unless a row says otherwise; their
//! shapes may differ. The engines that can run an operation follow its name, the usual one first.

use std::fmt;

use super::text::{Field, print_field};
use super::*;

/// What an operation does with an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Read,
    /// Writes every element.
    Write,
    /// Reads the elements, or writes only some of them.
    Update,
}

/// A field of an operation, which may name a buffer.
trait Operand {
    fn view(&self) -> Option<ViewRef<'_>>;
    fn buffer_mut(&mut self) -> Option<&mut BufferId>;
}

impl<D: std::ops::Deref<Target = [Dim]>> Operand for View<D> {
    fn view(&self) -> Option<ViewRef<'_>> {
        Some(self.borrowed())
    }

    fn buffer_mut(&mut self) -> Option<&mut BufferId> {
        Some(&mut self.buffer)
    }
}

impl Operand for Scalar {
    fn view(&self) -> Option<ViewRef<'_>> {
        if let Scalar::Column(column) = self { Some(column.with_dims(&[][..])) } else { None }
    }

    fn buffer_mut(&mut self) -> Option<&mut BufferId> {
        if let Scalar::Column(column) = self { Some(&mut column.buffer) } else { None }
    }
}

macro_rules! operations {
    ($($(#[$doc:meta])* $variant:ident $text:literal [$($engine:ident),*] {
        $($field:ident: $type:ty $(=> $role:ident)?),* $(,)?
    })*) => {
        #[derive(Clone, Debug, PartialEq)]
        pub enum Op {
            $($(#[$doc])* $variant { $($field: $type),* }),*
        }

        #[allow(unused_variables, reason = "not every field is an operand")]
        impl Op {
            pub const fn name(&self) -> &'static str {
                match self {
                    $(Op::$variant { .. } => $text),*
                }
            }

            /// Empty for control flow, in which every engine takes part.
            pub const fn engines(&self) -> &'static [Engine] {
                match self {
                    $(Op::$variant { .. } => &[$(Engine::$engine),*]),*
                }
            }

            pub fn for_each_operand<'a>(&'a self, mut visit: impl FnMut(Role, ViewRef<'a>)) {
                match self {
                    $(Op::$variant { $($field),* } => {
                        $($(if let Some(view) = $field.view() {
                            visit(Role::$role, view);
                        })?)*
                    })*
                }
            }

            /// The operation of this name, with every field at its default.
            pub(super) fn named(name: &str) -> Option<Op> {
                match name {
                    $($text => Some(Op::$variant { $($field: Default::default()),* }),)*
                    _ => None,
                }
            }

            /// `None` where there is no such field.
            pub(super) fn set(&mut self, field: &str, text: &str) -> Option<Result<(), String>> {
                match self {
                    $(Op::$variant { $($field),* } => {
                        $(if field == stringify!($field) {
                            return Some(Field::parse(text).map(|value| *$field = value));
                        })*
                    })*
                }
                None
            }

            pub fn for_each_buffer_mut(&mut self, mut visit: impl FnMut(Role, &mut BufferId)) {
                match self {
                    $(Op::$variant { $($field),* } => {
                        $($(if let Some(buffer) = $field.buffer_mut() {
                            visit(Role::$role, buffer);
                        })?)*
                    })*
                }
            }
        }

        impl fmt::Display for Op {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(self.name())?;
                match self {
                    $(Op::$variant { $($field),* } => {
                        $(print_field(f, stringify!($field), $field)?;)*
                    })*
                }
                Ok(())
            }
        }
    };
}

impl Op {
    pub const fn is_control(&self) -> bool {
        self.engines().is_empty()
    }
}

operations! {
    /// Copies a stream between HBM and SBUF, or within either. Differing types make it a cast. The two sides need
    /// only the same total of elements, and may start at any partition. It is fast when the runs are long.
    Dma "dma" [Sp, Act, Pool] { dst: Region => Write, src: Region => Read }
    /// `dst[p, j, ..] = table[indices[p, j] * step ..]`, a contiguous run for each index. `dst` is contiguous in
    /// SBUF, `table` is the place in HBM of index 0, and `step` counts elements. Indices must be in range.
    Gather "gather" [Pool] { dst: View => Write, table: View => Read, indices: View => Read, step: u32 }
    /// The reverse of `gather`. Where indices repeat, any one of the runs is kept.
    Scatter "scatter" [Pool] { table: View => Update, src: View => Read, indices: View => Read, step: u32 }
    /// What `gather` becomes: each partition's run comes from its 64-bit address, which points into `table`.
    IndirectLoad "indirect_load" [Pool] { dst: View => Write, table: View => Read, addresses: View => Read }
    /// What `scatter` becomes.
    IndirectStore "indirect_store" [Pool] { table: View => Update, src: View => Read, addresses: View => Read }

    /// `dst[c, n] += sum over k of weights[k, c] * moving[k, n]`, where `k` and `dst`'s `c` are partitions. `dst`
    /// is fp32 (u32 for u8 operands) within one PSUM bank. `begin` makes the whole bank count as zeros for this
    /// and later matmuls, and leaves its data in place for readers.
    Matmul "matmul" [Pe] { dst: View => Update, weights: View => Read, moving: View => Read, begin: bool }
    /// `dst[c, k] = src[k, c]`, bit for bit, into one PSUM bank, from trn2 on. `identity` is a `k` by `k` identity.
    Transpose "transpose" [Pe] { dst: View => Write, src: View => Read, identity: View => Read }

    /// `dst = function(src * scale + bias)`
    Activate "activate" [Act] {
        function: Function, dst: View => Write, src: View => Read, scale: Scalar => Read, bias: Scalar => Read,
    }
    /// As `activate`, and `sum` gets the sum of each partition's results.
    ActivateSum "activate_sum" [Act] {
        function: Function, dst: View => Write, sum: View => Write, src: View => Read, scale: Scalar => Read,
        bias: Scalar => Read,
    }

    /// `dst = a op b`. Integer operations (`AddInt`, ...) run on `Pool`. Bitwise ones move bits unconverted.
    TensorTensor "tensor_tensor" [Dve, Pool] { op: AluOp, dst: View => Write, a: View => Read, b: View => Read }
    /// `dst = (src op0 scalar0) op1 scalar1`, where `Bypass` leaves a step out. Both steps are bitwise or neither.
    TensorScalar "tensor_scalar" [Dve, Pool] {
        dst: View => Write, src: View => Read, op0: AluOp, scalar0: Scalar => Read, op1: AluOp,
        scalar1: Scalar => Read, reverse: Reverse,
    }
    /// `dst = src * scale + bias`, exactly, on integers of up to 64 bits. An immediate bias is an i32.
    IntegerAffine "integer_affine" [Pool] { dst: View => Write, src: View => Read, scale: i32, bias: Scalar => Read }
    /// Moves bits if the types are the same, and otherwise converts through fp32.
    Copy "copy" [Dve, Act, Pool] { dst: View => Write, src: View => Read }
    Reciprocal "reciprocal" [Dve] { dst: View => Write, src: View => Read }
    /// Fills with the low bits of `bits`.
    Memset "memset" [Dve, Pool] { dst: View => Write, bits: Word }
    /// Reduces the innermost `dims` loops of `src`; `dst` has an element for each round of the others.
    Reduce "reduce" [Dve] { op: AluOp, dst: View => Write, src: View => Read, dims: u32, negate: bool }
    /// Reduces across partitions, into one.
    LaneReduce "lane_reduce" [Pool] { op: LaneReduceOp, dst: View => Write, src: View => Read }
    /// Copies where the integer `predicate` is not zero.
    CopyPredicated "copy_predicated" [Dve] { dst: View => Update, predicate: View => Read, src: View => Read }
    /// Writes `value` where the integer `predicate` is zero, or with `reverse` where it is not.
    FillPredicated "fill_predicated" [Dve] {
        dst: View => Update, predicate: View => Read, value: Scalar => Read, reverse: bool,
    }
    /// Each element is `base + partition * partition_step` plus its position in `ramp`, whose steps fit 16 bits.
    Iota "iota" [Pool] { dst: View => Write, base: i32, partition_step: i32, ramp: Dims }
    /// Keeps `src` where the value that `iota` would give passes `test`, and elsewhere writes the fp32 `fill`.
    AffineSelect "affine_select" [Pool] {
        dst: View => Write, src: View => Read, base: i32, partition_step: i32, ramp: Dims, test: AffineTest,
        fill: Word,
    }
    /// In each group of 32 partitions, partition `p` of `dst` gets partition `selectors[p]` of `src`.
    Shuffle "shuffle" [Dve] { dst: View => Write, src: View => Read, selectors: [u8; 32] }
    /// Transposes each block of 32 partitions by 32 elements.
    BlockTranspose "block_transpose" [Dve] { dst: View => Write, src: View => Read }
    /// `dst[p, j] = table[p, indices[p, j]]`, from a table of up to 512 elements.
    Lookup "lookup" [Pool] { dst: View => Write, table: View => Read, indices: View => Read }
    /// The eight largest of each partition, in descending order.
    Max8 "max8" [Dve] { dst: View => Write, src: View => Read }
    /// The position in `src` of each of eight `values`. Equal values get different positions.
    FindIndex8 "find_index8" [Dve] { dst: View => Write, src: View => Read, values: View => Read }
    /// Copies `src`, with one occurrence of each of eight `values` replaced by the fp32 `fill`.
    MatchReplace8 "match_replace8" [Dve] { dst: View => Write, src: View => Read, values: View => Read, fill: Word }

    /// Repeats the statements up to its `end`, among which is one `while` at the loop's own level.
    Loop "loop" [] {}
    /// Leaves the loop if `condition`, one 32-bit integer in SBUF, is zero.
    While "while" [] { condition: View => Read }
    /// Runs the statements up to its `else` or `end` unless `condition`, one 32-bit integer in SBUF, is zero.
    If "if" [] { condition: View => Read }
    Else "else" [] {}
    End "end" [] {}
}
