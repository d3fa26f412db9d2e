//! From instructions to operations. Anything unknown is refused here, before the program runs.
//!
//! An operation's operands are located, typed and within their memories, so executing it checks
//! nothing again. A field that we give no meaning must be at its default. An instruction that reads
//! a register is decoded once with zeros, to learn which it reads, and again each time that it
//! runs.

mod accumulating;
mod activations;
mod alu;
mod arithmetic;
mod batch_norm;
mod collective;
mod control;
mod descriptors;
mod dma;
mod functions;
mod microscaling;
mod moves;
mod operands;
mod other_core;
mod random;
mod reductions;
mod scalars;
mod sorting;
mod staging;
mod stream;
mod tables;
mod tensor;
mod transposing_dma;

use std::cell::Cell;

use opentrn_isa::layouts::DgeExtension;
use opentrn_isa::{Chip, Engine, Op};

pub(crate) use self::collective::{CollectiveTask, Collectives, Peers, Request, Second};
pub(crate) use self::descriptors::Queues;
pub(crate) use self::stream::{Barriers, CoreCode};
pub(crate) use self::tables::Table;
use crate::error::{Result, ensure, error};
use crate::evidence::Reliance;
use crate::operation::{Operation, Registers};
use crate::variables::Variables;

/// Decodes one instruction.
pub(crate) struct Decoder<'a> {
    pub chip: &'static Chip,
    pub engine: Engine,
    pub variables: &'a Variables,
    pub queues: &'a Queues,
    pub relies: &'a Reliance,
    /// Their present values while the program runs, and zeros before.
    pub registers: &'a Registers,
    /// A bit for each one that has been read.
    pub registers_read: Cell<u64>,
    /// The table that the running function's call brought, and whether any table has been read.
    pub arguments: Option<u32>,
    pub table_read: Cell<bool>,
    /// Whether the core has a `read_indices`, for which each `match_replace8` must keep its
    /// positions.
    pub reads_indices: bool,
    pub staging: staging::Staging,
}

impl Decoder<'_> {
    pub fn operation(&self, op: &Op, extension: Option<&DgeExtension>) -> Result<Operation> {
        self.last_part(op, extension)
            .map(|last| self.sequence(last))
    }

    /// The whole of most instructions; see [`staging`] for the others.
    fn last_part(&self, op: &Op, extension: Option<&DgeExtension>) -> Result<Operation> {
        let opcode = op.opcode();
        ensure!(
            opcode.engines.contains(&self.engine),
            Illegal,
            "the {} engine has no `{}`",
            self.engine,
            opcode.name
        );
        ensure!(
            self.chip.generation >= opcode.since,
            Illegal,
            "{} has no `{}`",
            self.chip.name,
            opcode.name
        );
        let compute = match op {
            Op::LoadWeights(load) => return self.load_weights(load),
            Op::Matmul(matmul) => return self.matmul(matmul),
            Op::LoadTables(load) => return Ok(Operation::LoadTables(load.set.into())),
            Op::LoadSelectors(load) => return self.load_selectors(load),
            Op::Dma(dma) => return self.dge(dma, extension),
            Op::IndirectDma(dma) => return self.indirect_dma(dma),
            Op::RangeCheck(check) => return self.range_check(check),
            Op::Move(operands) => return self.set_registers(operands),
            Op::Alu(alu) => return self.register_alu(alu),
            Op::Branch(branch) => return self.branch_test(branch),
            Op::Load(access) => return self.exchange(access, false),
            Op::Store(access) => return self.exchange(access, true),
            Op::LoadMemory(access) => return self.exchange_at(access, false),
            Op::StoreMemory(access) => return self.exchange_at(access, true),
            Op::CopyToCore(copy) => return self.copy_to_core(copy),
            Op::Runtime(action) => return control::runtime_action(action),
            // These tell the host or the instruction cache, and change no result.
            Op::EngineNop(_)
            | Op::FlushInstructions(_)
            | Op::DeviceBranchHint(_)
            | Op::Notify(_) => {
                return Ok(Operation::Nothing);
            }
            Op::TensorDone(done) => {
                unused!(done, debug_read);
                return Ok(Operation::Nothing);
            }
            Op::ClearSemaphores(clear) => return Ok(control::clear_semaphores(clear)),
            Op::SwapQueues(swap) => {
                return self.choose_queue(swap.queue, swap.reset_semaphores != 0);
            }
            Op::Rearm(rearm) => return self.choose_queue(rearm.queue, false),
            Op::Nop(operands) | Op::Drain(operands) => return control::pause(operands),
            // These only order and synchronise, which the stream's steps do.
            Op::Semaphores(_)
            | Op::SetOrdering(_)
            | Op::Label(_)
            | Op::BranchHint(_)
            | Op::Trigger(_) => {
                return Ok(Operation::Nothing);
            }
            Op::EngineBarrier(_) | Op::CoreBarrier(_) | Op::DmaExtension(_) => {
                return Ok(Operation::Nothing);
            }

            Op::Activate(activate) => self.activate(activate),
            Op::ReadAccumulator(read) | Op::ReadVectorAccumulator(read) => {
                self.read_accumulator(read)
            }
            Op::TensorTensor(operands) => self.tensor_tensor(operands, false),
            Op::AddBf16(operands) | Op::SubtractBf16(operands) | Op::MultiplyBf16(operands) => {
                self.tensor_tensor(operands, false)
            }
            Op::TensorTensorBits(operands) => self.tensor_tensor(operands, true),
            Op::TensorScalar(operands) => self.tensor_scalar(operands, false),
            Op::TensorScalarBits(operands) => self.tensor_scalar(operands, true),
            Op::ScalarTensorTensor(operands) => self.scalar_tensor_tensor(operands, false),
            Op::ScalarTensorTensorBits(operands) => self.scalar_tensor_tensor(operands, true),
            Op::AddressArithmetic(operands) => self.address_arithmetic(operands),
            Op::Reduce(reduce) | Op::ReduceAddBf16(reduce) | Op::ReduceMaxBf16(reduce) => {
                self.reduce(reduce, false)
            }
            Op::ReduceBits(reduce) => self.reduce(reduce, true),
            Op::Pool(pool) => self.pool(pool),
            Op::LaneReduce(reduce) => self.lane_reduce(reduce, false),
            Op::LaneReduceBits(reduce) => self.lane_reduce(reduce, true),
            Op::Copy(operands) => self.copy(operands),
            Op::Cast(operands) => self.cast(operands),
            Op::Reciprocal(operands) => self.reciprocal(operands),
            Op::Shuffle(operands) => self.shuffle(operands),
            Op::Transpose(operands) => self.transpose(operands),
            Op::Memset(fill) => self.memset(fill),
            Op::CopyPredicated(operands) => self.copy_predicated(operands),
            Op::FillPredicated(fill) => self.fill_predicated(fill),
            Op::Iota(iota) => self.iota(iota),
            Op::AffineSelect(select) => self.affine_select(select),
            Op::LoadGatherTable(load) => self.load_gather_table(load),
            Op::Gather(gather) => self.gather(gather),
            Op::Max8(operands) => self.max8(operands),
            Op::LoadMatchValues(load) => self.load_match_values(load),
            Op::FindIndex8(operands) => self.find_index8(operands),
            Op::MatchReplace8(operands) => self.match_replace8(operands),
            Op::BatchNormSums(sums) => self.gradient_sums(sums),
            Op::BatchNormLoad(load) => self.batch_norm_load(load),
            Op::BatchNormBackward(operands) => self.batch_norm_backward(operands),
            Op::BatchNormStats2(operands) => self.batch_norm_statistics(operands, false),
            Op::BatchNormAggregate(operands) => self.batch_norm_statistics(operands, true),
            Op::TensorScalarReduce(operands) => self.tensor_scalar_accumulate(operands, false),
            Op::TensorScalarCumulative(operands) => self.tensor_scalar_accumulate(operands, true),
            Op::Scan(operands) => self.scan(operands),
            Op::SelectReduce(operands) => self.select_reduce(operands),
            Op::RangeSelect(operands) => self.range_select(operands),
            Op::CastPredicated(operands) => self.cast_predicated(operands),
            Op::IndirectCopy(operands) => self.indirect_copy(operands),
            Op::Nonzero(operands) => self.nonzero(operands),
            Op::Rng(fill) => self.rng(fill),
            Op::Dropout(operands) => self.dropout(operands),
            Op::RandomSetState(operands) => self.set_random_state(operands),
            Op::RandomGetState(operands) => self.get_random_state(operands),
            Op::SetSeed(operands) => self.set_seed(operands),
            Op::RandomRange(operands) => self.random_range(operands),
            Op::Activate2(operands) => self.activate2(operands),
            Op::Exponential(operands) => self.exponential(operands),
            Op::TensorScalarPointer(operands) => self.tensor_scalar_pointer(operands, false),
            Op::TensorScalarPointerBits(operands) => self.tensor_scalar_pointer(operands, true),
            Op::LoadScalars(load) => self.load_scalars(load, false),
            Op::LoadScalarsBits(load) => self.load_scalars(load, true),
            Op::TensorScalars(operands) => self.tensor_scalars(operands, false),
            Op::TensorScalarsBits(operands) => self.tensor_scalars(operands, true),
            Op::TensorScalarPairs(operands) => self.tensor_scalar_pairs(operands),
            Op::ScalarSelect(operands) => self.scalar_select(operands),
            Op::Cumulative(operands) => self.cumulative(operands, false),
            Op::CumulativeBits(operands) => self.cumulative(operands, true),
            Op::TransposeReduce(reduce) => self.after_transpose(self.reduce(reduce, false)?),
            Op::TransposeReduceBits(reduce) => self.after_transpose(self.reduce(reduce, true)?),
            Op::TransposeTensorScalar(operands) => {
                self.after_transpose(self.tensor_scalar(operands, false)?)
            }
            Op::TransposeBatchNormStats2(operands) => {
                self.after_transpose(self.batch_norm_statistics(operands, false)?)
            }
            Op::BatchNormSums2(sums) => self.gradient_sums2(sums),
            Op::ReadIndices(read) => self.read_indices(read),
            Op::Sort(operands) => self.sort(operands),
            Op::TopK(operands) => self.top_k(operands),
            Op::SequenceBounds(operands) => self.sequence_bounds(operands),
            Op::LoadWeightsMx(load) => self.load_weights_mx(load),
            Op::MatmulMx(matmul) => return self.matmul_mx(matmul),
            Op::QuantizeMx(operands) => self.quantize_mx(operands),
            Op::Dequantize(operands) => self.dequantize(operands),
            _ => {
                let unknown = || {
                    error!(
                        Unsupported,
                        "executing `{}` (opcode {:#04x})", opcode.name, opcode.code
                    )
                };
                let (dma, extension) = op.as_dge(self.chip).ok_or_else(unknown)?;
                return self.dge(&dma, Some(&extension));
            }
        };
        compute.map(Operation::Compute)
    }
}

/// Refuses a field that is set where the opcode is not known to give it a meaning.
macro_rules! unused {
    ($operands:expr, $($field:ident),*) => {$(
        $crate::error::ensure!(
            $crate::decode::is_default(&$operands.$field),
            Unsupported,
            "the `{}` field of this instruction", stringify!($field)
        );
    )*};
}
pub(crate) use unused;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
