//! The operations. Each is one row here, one rule in `verify` and one arm in `encode`.
//!
//! Engines compute in fp32 and round once to the destination's type, unless a row says otherwise.
//! All operands of an engine's operation have the same number of partitions and of elements, unless
//! a row says otherwise; their shapes may differ. The engines that can run an operation follow its
//! name, the usual one first.

mod value;

use std::fmt;

pub use value::FieldValue;
use value::FromValue;

use super::operand::Operand;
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

macro_rules! operations {
    ($($(#[$doc:meta])* $variant:ident $text:literal [$($engine:ident),*] {
        $($field:ident: $type:ty $(=> $role:ident)?),* $(,)?
    })*) => {
        #[derive(Clone, Debug, PartialEq, Hash)]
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
                        $($($field.views().for_each(|view| visit(Role::$role, view));)?)*
                    })*
                }
            }

            /// The operation of this name, with every field at its default.
            pub fn named(name: &str) -> Option<Op> {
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

            /// Sets a field by its name, for a front end that knows the rows only as it runs.
            pub fn assign(&mut self, field: &str, value: FieldValue) -> Result<(), String> {
                match self {
                    $(Op::$variant { $($field),* } => {
                        $(if field == stringify!($field) {
                            return FromValue::from_value(value).map(|value| *$field = value);
                        })*
                    })*
                }
                Err(format!("`{}` has no field `{field}`", self.name()))
            }

            pub fn for_each_buffer_mut(&mut self, mut visit: impl FnMut(Role, &mut BufferId)) {
                match self {
                    $(Op::$variant { $($field),* } => {
                        $($($field.buffers_mut().for_each(|buffer| visit(Role::$role, buffer));)?)*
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

// The largest row sets the size of every statement, of which a kernel may have millions. A row that
// would pass this boxes an operand that is rarely there.
const _: () = assert!(size_of::<Op>() <= 184);

impl Op {
    pub const fn is_control(&self) -> bool {
        self.engines().is_empty()
    }

    /// Whether it uses state of its engine that no operand names. Such statements keep their order
    /// on each engine.
    pub const fn is_stateful(&self) -> bool {
        use Op::*;
        match self {
            RangeSelect {
                accumulate, total, ..
            }
            | SelectReduce {
                accumulate, total, ..
            } => !matches!(accumulate, Accumulate::Idle) || total.is_some(),
            Activate2 {
                accumulate, total, ..
            }
            | Exponential {
                accumulate, total, ..
            } => !matches!(accumulate, Accumulate::Idle) || total.is_some(),
            ActivateAccumulate { .. } | TensorScalarReduce { .. } | CoreBarrier { .. } => true,
            Collective { .. } | VariableCollective { .. } | Send { .. } | Receive { .. } => true,
            Random { .. }
            | RandomRange { .. }
            | Dropout { .. }
            | SetSeed { .. }
            | GetRandomState { .. }
            | SetRandomState { .. } => true,
            _ => false,
        }
    }

    pub const fn involves_ranks(&self) -> bool {
        use Op::*;
        matches!(
            self,
            Collective { .. }
                | VariableCollective { .. }
                | Send { .. }
                | Receive { .. }
                | Rank { .. }
        )
    }

    /// The buffer in which only the run decides what is touched.
    pub const fn displaced(&self) -> Option<BufferId> {
        match self {
            Op::DynamicDma {
                dst, src, on_dst, ..
            }
            | Op::IndexedDma {
                dst, src, on_dst, ..
            } => Some(if *on_dst { dst.buffer } else { src.buffer }),
            Op::DynamicCopy {
                dst, src, on_dst, ..
            } => Some(if *on_dst { dst.buffer } else { src.buffer }),
            Op::ListedCopy {
                dst, src, on_dst, ..
            } => Some(if *on_dst { dst.buffer } else { src.buffer }),
            _ => None,
        }
    }
}

operations! {
    /// Copies a stream between HBM and SBUF, or within either. Differing types make it a cast. The
    /// two sides need only the same total of elements, and may start at any partition. It is fast
    /// when the runs are long.
    Dma "dma" [Sp, Act, Pool] { dst: Region => Write, src: Region => Read }
    /// `dst[p, j, ..] = table[indices[p, j] * step ..]`, a contiguous run for each index. `dst` is
    /// contiguous in SBUF, `table` is the place in HBM of index 0, and `step` counts elements.
    /// Indices must be in range.
    Gather "gather" [Pool] { dst: View => Write, table: View => Read, indices: View => Read, step: u32 }
    /// The reverse of `gather`. Where indices repeat, any one of the runs is kept.
    Scatter "scatter" [Pool] { table: View => Update, src: View => Read, indices: View => Read, step: u32 }
    /// What `gather` becomes: each partition's run comes from its 64-bit address, which points into
    /// `table`.
    IndirectLoad "indirect_load" [Pool] { dst: View => Write, table: View => Read, addresses: View => Read }
    /// What `scatter` becomes.
    IndirectStore "indirect_store" [Pool] { table: View => Update, src: View => Read, addresses: View => Read }

    /// `dst[c, n] += sum over k of weights[k, c] * moving[k, n]`, where `k` and `dst`'s `c` are
    /// partitions. `dst` is fp32 (u32 for u8 operands) within one PSUM bank. `begin` makes the
    /// whole bank count as zeros for this and later matmuls, and leaves its data in place for
    /// readers. With `double_row`, from trn2 on, each fp8 source is two [planes](View::planes), and
    /// `k` runs over both. With `scales`, on trn3, the sources are microscaled as `quantize_mx`
    /// leaves them, or hold four fp4 values in each u16, and `k` runs over each four too.
    Matmul "matmul" [Pe] {
        dst: View => Update, weights: View => Read, moving: View => Read, begin: bool, double_row: bool,
        scales: Vec<Region> => Read,
    }
    /// `dst[c, k] = src[k, c]`, bit for bit, into one PSUM bank, from trn2 on. `identity` is a `k`
    /// by `k` identity.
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

    /// `dst = a op b`. Integer operations (`AddInt`, ...) run on `Pool`. Bitwise ones move bits
    /// unconverted.
    TensorTensor "tensor_tensor" [Dve, Pool] { op: AluOp, dst: View => Write, a: View => Read, b: View => Read }
    /// `dst = (src op0 scalar0) op1 scalar1`, where `Bypass` leaves a step out. Both steps are
    /// bitwise or neither.
    TensorScalar "tensor_scalar" [Dve, Pool] {
        dst: View => Write, src: View => Read, op0: AluOp, scalar0: Scalar => Read, op1: AluOp,
        scalar1: Scalar => Read, reverse: Reverse,
    }
    /// `dst = src * scale + bias`, exactly, on integers of up to 64 bits. An immediate bias is an
    /// i32.
    IntegerAffine "integer_affine" [Pool] { dst: View => Write, src: View => Read, scale: i32, bias: Scalar => Read }
    /// Moves bits if the types are the same, and otherwise converts through fp32.
    Copy "copy" [Dve, Act, Pool] { dst: View => Write, src: View => Read }
    Reciprocal "reciprocal" [Dve] { dst: View => Write, src: View => Read }
    /// Fills with the low bits of `bits`.
    Memset "memset" [Dve, Pool] { dst: View => Write, bits: Word }
    /// Reduces the innermost `dims` loops of `src`; `dst` has an element for each round of the
    /// others.
    Reduce "reduce" [Dve] { op: AluOp, dst: View => Write, src: View => Read, dims: u32, negate: bool }
    /// Reduces across partitions, into one.
    LaneReduce "lane_reduce" [Pool] { op: LaneReduceOp, dst: View => Write, src: View => Read }
    /// Copies where the integer `predicate` is not zero.
    CopyPredicated "copy_predicated" [Dve] { dst: View => Update, predicate: View => Read, src: View => Read }
    /// Writes `value` where the integer `predicate` is not zero, or with `reverse` where it is.
    FillPredicated "fill_predicated" [Dve] {
        dst: View => Update, predicate: View => Read, value: Scalar => Read, reverse: bool,
    }
    /// Each element is `base + partition * partition_step` plus its position in `ramp`, whose steps
    /// fit 16 bits.
    Iota "iota" [Pool] { dst: View => Write, base: i32, partition_step: i32, ramp: Dims }
    /// Keeps `src` where the value that `iota` would give passes `test`, and elsewhere writes the
    /// fp32 `fill`.
    AffineSelect "affine_select" [Pool] {
        dst: View => Write, src: View => Read, base: i32, partition_step: i32, ramp: Dims, test: AffineTest,
        fill: Word,
    }
    /// In each group of 32 partitions, partition `p` of `dst` gets partition `selectors[p]` of
    /// `src`, or at 255 stays.
    Shuffle "shuffle" [Dve] { dst: View => Update, src: View => Read, selectors: [u8; 32] }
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

    /// `dst = (a op0 scalar) op1 b`
    ScalarTensorTensor "scalar_tensor_tensor" [Dve] {
        dst: View => Write, a: View => Read, op0: AluOp, scalar: Scalar => Read, op1: AluOp, b: View => Read,
        reverse: Reverse,
    }
    /// `dst[n] = (a[n] op0 dst[n - 1]) op1 b[n]`, where `scalar` stands before the first.
    Scan "scan" [Dve] {
        dst: View => Write, a: View => Read, op0: AluOp, scalar: Scalar => Read, op1: AluOp, b: View => Read,
        reverse: Reverse,
    }
    /// As `activate`, with a command for the engine's accumulator, which is then copied to `total`.
    ActivateAccumulate "activate_accumulate" [Act] {
        function: Function, dst: View => Write, src: View => Read, scale: Scalar => Read, bias: Scalar => Read,
        accumulate: Accumulate, total: Option<View> => Write,
    }
    /// `dst = src op0 scalar`, folded by `op1` into the accumulator. With `running`, `dst` gets
    /// each step of the fold.
    TensorScalarReduce "tensor_scalar_reduce" [Dve] {
        dst: View => Write, src: View => Read, op0: AluOp, scalar: Scalar => Read, op1: AluOp, reverse: Reverse,
        accumulate: Accumulate, initial: Scalar => Read, running: bool, total: Option<View> => Write, negate: bool,
    }
    /// `src` where `predicate` is not zero (with `reverse`, is zero), or else `other`. Accumulates
    /// the maximum.
    SelectReduce "select_reduce" [Dve] {
        dst: View => Write, predicate: View => Read, src: View => Read, other: Scalar => Read, reverse: bool,
        accumulate: Accumulate, total: Option<Box<View>> => Write,
    }
    /// `src` where `base` plus the position passes both tests, or else `fill`. Accumulates the
    /// maximum.
    RangeSelect "range_select" [Dve] {
        dst: View => Write, src: View => Read, base: Word, test0: AluOp, bound0: Scalar => Read, test1: AluOp,
        bound1: Scalar => Read, fill: Word, accumulate: Accumulate, total: Option<Box<View>> => Write,
    }
    /// `lookup` in the part of a longer table that starts at `first`, a multiple of 512. Other
    /// indices leave `dst`.
    LookupPart "lookup_part" [Pool] { dst: View => Update, table: View => Read, indices: View => Read, first: u32 }
    /// Count, mean and sum of squared deviations: of the even elements, then of the odd ones.
    Moments "moments" [Dve] { dst: View => Write, src: View => Read }
    /// Mean and variance, from the triples that `moments` gives.
    MergeMoments "merge_moments" [Dve] { dst: View => Write, src: View => Read }
    /// Each group of 16 partitions gathers runs of `src`, at indices that are numbered down its
    /// partitions first.
    LocalGather "local_gather" [Pool] { dst: View => Write, src: View => Read, indices: View => Read, run: u32 }
    /// In every 16th partition: `base` plus each position that is not zero, then `padding`, then
    /// their number.
    Nonzero "nonzero" [Pool] { dst: View => Update, src: View => Read, base: i32, padding: i32 }

    /// `dst = function((src op0 scalar0) op1 scalar1)`, where the steps are a scale and a bias. The
    /// results are folded into the engine's accumulator.
    Activate2 "activate2" [Act] {
        function: Function, dst: View => Write, src: View => Read, op0: AluOp, scalar0: Scalar => Read, op1: AluOp,
        scalar1: Scalar => Read, reverse: Reverse, accumulate: Accumulate, fold: AluOp,
        total: Option<Box<View>> => Write,
    }
    /// `dst = exp(src - largest)`. Accumulates the sum.
    Exponential "exponential" [Dve] {
        dst: View => Write, src: View => Read, largest: Scalar => Read, accumulate: Accumulate,
        initial: Scalar => Read, total: Option<Box<View>> => Write,
    }
    /// Divides each four values in eight partitions by a power of two, and rounds them to fp8. The
    /// u8 `scales` span the partitions from the first quadrant's four to the last's.
    QuantizeMx "quantize_mx" [Dve] { dst: View => Write, scales: View => Update, src: View => Read }
    /// The `k` largest of `n` values and their positions. All are listed down each 16 partitions.
    TopK "top_k" [Pool] { values: View => Write, indices: View => Write, src: View => Read, n: u32, k: u32 }
    /// Pairs of a value and its position, as u32, from the largest on.
    Sort "sort" [Pool] { dst: View => Write, src: View => Read }
    /// Where each element's run of equal values starts, and then where each ends.
    SequenceBounds "sequence_bounds" [Pool] { dst: View => Write, src: View => Read }
    /// A `copy` whose source, or with `on_dst` destination, is the elements at `indices`, which are
    /// listed down each 16 partitions. That side's view is all that they may reach.
    ListedCopy "listed_copy" [Dve] { dst: View => Update, src: View => Read, indices: View => Read, on_dst: bool }
    /// `dst = a op b` on one integer, exactly, in the type of `a`. With no `a` it is 0, and with no
    /// `b` it has the bits `high` and `low`.
    RegisterAlu "register_alu" [Sp] {
        op: AluOp, dst: View => Write, a: Option<View> => Read, b: Option<View> => Read, low: Word, high: Word,
    }

    /// Fills with values that are uniform from `low` to `high`.
    RandomRange "random_range" [Dve] { dst: View => Write, low: Scalar => Read, high: Scalar => Read }
    /// Fills with bits from the engine's generator.
    Random "random" [Dve, Pool] { dst: View => Write }
    /// Zeroes each element with probability `rate`.
    Dropout "dropout" [Dve] { dst: View => Write, src: View => Read, rate: Scalar => Read }
    /// Seeds the generator of every partition from one word.
    SetSeed "set_seed" [Dve] { seed: View => Read }
    GetRandomState "get_random_state" [Pool, Dve] { dst: View => Write }
    SetRandomState "set_random_state" [Pool, Dve] { src: View => Read }

    /// A transfer that adds its sources, in order and in fp32.
    DmaSum "dma_sum" [Sp, Act, Pool] { dst: Region => Write, sources: Vec<Region> => Read }
    /// Transposes planes. On the chip a plane is the partitions by the last loop; in HBM, the last
    /// two loops.
    DmaTranspose "dma_transpose" [Sp, Act, Pool] { dst: Region => Write, src: Region => Read }
    /// A transfer whose source, or with `on_dst` destination, lies `index * step` bytes further on.
    /// An index from `limit` on stops the run, or with `skip` the transfer. Each side is a run (its
    /// last loop) in at most two loops. With [`NO_LIMIT`], the displaced buffer may pass 4 GiB.
    DynamicDma "dynamic_dma" [Sp, Act, Pool] {
        dst: Region => Update, src: Region => Read, index: View => Read, step: u32, limit: u32, on_dst: bool,
        skip: bool,
    }
    /// As `dynamic_dma`, with an index for each run, numbered down the partitions first. The side
    /// in HBM is one run, and its buffer bounds the indices. With `add`, the runs are added to
    /// `dst`.
    IndexedDma "indexed_dma" [Pool] {
        dst: Region => Update, src: Region => Read, indices: View => Read, step: u32, on_dst: bool, skip: bool,
        add: bool,
    }
    /// A `copy` with one side displaced as in `dynamic_dma`.
    DynamicCopy "dynamic_copy" [Dve] {
        dst: View => Update, src: View => Read, index: View => Read, step: u32, limit: u32, on_dst: bool,
    }
    /// Calls a custom operator. Each view is one run, in HBM or in each of its partitions of SBUF;
    /// `code` gives its type and shape. The view of an empty tensor is any element.
    Operator "operator" [Pool] { code: Box<Operator>, outputs: Vec<Region> => Update, inputs: Vec<Region> => Read }
    /// Meets the other core at its barrier `id`. Accesses to `data` stay on their side of it.
    CoreBarrier "core_barrier" [Pool] { id: u32, data: Vec<Region> => Update }

    /// A collective in the groups that `ranks` lists (none: all ranks), or for a permute along its
    /// pairs. Chunks lie along the innermost loop, or with `along=1` the next. A reducing permute
    /// sends `src op term`. The next `barriers_passed` barriers do not wait for it.
    Collective "collective" [Pool] {
        kind: CollectiveKind, op: AluOp, ranks: Vec<Vec<u32>>, dst: View => Write, src: View => Read,
        term: Option<View> => Read, along: u32, barriers_passed: u32,
    }
    /// An all-to-all, or with `gathers` an all-gather, whose lengths and offsets are the rows of
    /// `counts`.
    VariableCollective "variable_collective" [Pool] {
        gathers: bool, ranks: Vec<Vec<u32>>, dst: View => Update, src: View => Read, counts: View => Update,
        counts_known: bool, has_offsets: bool,
    }
    /// Sends one run in HBM to the rank `peer`, whose next `receive` from this rank gets it.
    Send "send" [Pool] { peer: u32, src: View => Read }
    Receive "receive" [Pool] { peer: u32, dst: View => Write }
    /// Writes the number of this rank, or of the one that lies `hops` before it in its group of
    /// `ring`.
    Rank "rank" [Pool] { dst: View => Write, ring: Vec<Vec<u32>>, hops: u32 }

    /// Repeats the statements up to its `end`, among which is one `while` or `rounds` at the loop's
    /// own level.
    Loop "loop" [] {}
    /// Leaves the loop if `condition`, one 32-bit integer in SBUF, is zero.
    While "while" [] { condition: View => Read }
    /// Stands straight after `loop`, which then has so many rounds, and at least one.
    Rounds "rounds" [] { count: u32 }
    /// Runs the statements up to its `else` or `end` unless `condition`, one 32-bit integer in
    /// SBUF, is zero.
    If "if" [] { condition: View => Read }
    Else "else" [] {}
    End "end" [] {}
}
