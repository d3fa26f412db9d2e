//! Transfers that instructions describe.

use opentrn_isa::layouts::{Dge, DgeExtension, IndirectDma, RangeCheck};
use opentrn_isa::{
    Address, BoundCheck, DgeCompute, DgeKind, DmaAddress, Indirection, Memory, Pattern, Register,
};
use opentrn_num::{Element, FloatOp};

use super::Decoder;
use crate::ErrorKind;
use crate::error::{Result, ensure, error};
use crate::evidence::Rule;
use crate::memory::Loop;
use crate::operation::{self, Completion, Dma, DmaWork, Operation, Runs, Transfer, Window};
use crate::variables::{Span, Var};

/// The most runs in one indirect transfer: one for each address that SBUF can hold.
const MAX_INDIRECT_RUNS: usize = 8 << 20;

impl Decoder<'_> {
    pub(super) fn window(
        &self,
        address: DmaAddress,
        run: u16,
        pattern: Pattern<2, i32>,
    ) -> Result<Window> {
        let variables = self.variables;
        let (var, offset) = match address {
            DmaAddress::Variable { id, offset } => (variables.by_id(id)?, offset.into()),
            DmaAddress::VariableAt { id, offset } => {
                (variables.by_id(id)?, self.register(offset)?.into())
            }
            DmaAddress::Table { index, offset } => (self.in_table(index)?, offset.into()),
            DmaAddress::TableAt { index, offset } => {
                (self.in_table(index)?, self.register(offset)?.into())
            }
            DmaAddress::Registers { low, high } => {
                self.relies.on(Rule::RegisterOperand);
                variables.at_address(
                    u64::from(self.register(high)?) << 32 | u64::from(self.register(low)?),
                )?
            }
            DmaAddress::Raw(bits) => self.wide_offset(bits)?,
        };
        let loops = pattern.loops().map(|(count, step)| Loop {
            count: count.into(),
            step: step as isize,
        });
        Ok(Window {
            var,
            offset,
            run: if run == 0 { 1 << 16 } else { run.into() },
            loops,
        })
    }

    /// The forms of a variable or a table's entry whose offset, which may pass 4 GiB, is in two
    /// registers.
    fn wide_offset(&self, bits: u64) -> Result<(Var, i64)> {
        let marker = bits >> 56;
        let id = (bits >> 32) as u32 & 0xff_ffff;
        let low = bits as u32;
        let known = matches!(marker, 0x1c | 0x2c) && low < u8::MAX.into();
        ensure!(known, Unsupported, "the DMA address form {bits:#018x}");
        self.relies.on(Rule::WideOffset);
        let half = |number: u32| self.register(Register(number as u8)).map(i64::from);
        let offset = half(low + 1)? << 32 | half(low)?;
        Ok((
            if marker == 0x1c {
                self.variables.by_id(id)?
            } else {
                self.in_table(id)?
            },
            offset,
        ))
    }

    fn in_sbuf(&self, address: Address, run: usize, loops: [Loop; 2]) -> Result<Window> {
        let (memory, partition, offset) = self.locate(address)?;
        ensure!(memory == Memory::Sbuf, Illegal, "DMA cannot reach PSUM");
        Ok(Window {
            var: self.variables.sbuf(),
            offset: Address::new(memory, partition, offset).0.into(),
            run,
            loops,
        })
    }

    pub(super) fn dge(&self, op: &Dge, extension: Option<&DgeExtension>) -> Result<Operation> {
        ensure!(
            op.config == 0,
            Unsupported,
            "DGE configuration bits {:#x}",
            op.config
        );
        let complete = op.kind == DgeKind::Direct || extension.is_some();
        ensure!(
            complete,
            Illegal,
            "a transfer of kind `{}` needs a `dma_extension` after it",
            op.kind
        );
        let more = extension.copied().unwrap_or_default();
        let combine = match more.compute {
            DgeCompute::None => None,
            DgeCompute::Add => Some(FloatOp::Add),
            DgeCompute::Multiply => Some(FloatOp::Multiply),
            DgeCompute::Max => Some(FloatOp::Max),
            DgeCompute::Min => Some(FloatOp::Min),
        };
        self.relies.on_if(combine.is_some(), Rule::DgeCompute);
        let (src_element, dst_element) = if op.src_type == op.dst_type && combine.is_none() {
            (Element::U8, Element::U8)
        } else {
            self.rounds_to(self.element(op.dst_type)?);
            (self.element(op.src_type)?, self.element(op.dst_type)?)
        };
        let src = self.window(op.src, op.src_run, op.src_loops)?;
        let dst = self.window(op.dst, op.dst_run, op.dst_loops)?;
        let work = match op.kind {
            DgeKind::Direct => {
                match (
                    self.bounded(&src, &src.loops, op.src_bound)?,
                    self.bounded(&dst, &dst.loops, op.dst_bound)?,
                ) {
                    (Some(src), Some(dst)) => DmaWork::Direct(Transfer::between(
                        (src, src_element),
                        (dst, dst_element),
                        combine,
                    )?),
                    _ => DmaWork::Skipped,
                }
            }
            DgeKind::Indirect => {
                self.relies.on(Rule::DgeIndirect);
                let gathers = (more.mode != Indirection::Scatter)
                    .then_some((more.src_indices, more.gather_dim));
                let scatters = (more.mode != Indirection::Gather)
                    .then_some((more.dst_indices, more.scatter_dim));
                let count = same_runs(&src, &dst)?;
                let src = (self.runs(src, gathers, op.src_bound, &more)?, src_element);
                DmaWork::Indirect {
                    count,
                    src,
                    dst: (self.runs(dst, scatters, op.dst_bound, &more)?, dst_element),
                    combine,
                }
            }
            DgeKind::Transpose => self.transposed_tiles(op, &more, src, dst)?,
            DgeKind::GatherTranspose => self.gather_transpose(op, &more, src, dst)?,
        };
        let queue = self.queues.declared + self.engine as usize;
        Ok(Operation::Dma(Dma {
            work,
            completion: Completion {
                queue,
                semaphore: op.semaphore,
                amount: op.increment.into(),
            },
        }))
    }

    /// `None` where the transfer is out of bounds and asked to be left out.
    pub(super) fn bounded(
        &self,
        window: &Window,
        loops: &[Loop],
        bound: BoundCheck,
    ) -> Result<Option<Span>> {
        self.relies.on_if(bound.skips(), Rule::DgeSkip);
        match self
            .variables
            .span(window.var, window.offset, window.run, loops)
        {
            Err(error) if error.kind == ErrorKind::OutOfBounds && bound.skips() => Ok(None),
            span => span.map(Some),
        }
    }

    fn runs(
        &self,
        window: Window,
        indices: Option<(Address, u8)>,
        bound: BoundCheck,
        more: &DgeExtension,
    ) -> Result<Runs> {
        let Some((address, dimension)) = indices else {
            return Ok(Runs::Strided(window));
        };
        ensure!(
            dimension == 0 && window.loops[1].count == 1,
            Unsupported,
            "indices for a transfer of two loops"
        );
        let indices = self.index_window(address, more.index_partitions, window.loops[0].count)?;
        Ok(Runs::Indexed {
            window,
            indices,
            skip: bound.skips(),
        })
    }

    /// `count` indices of 32 bits, down the partitions first.
    pub(super) fn index_window(
        &self,
        address: Address,
        partitions: u8,
        count: usize,
    ) -> Result<Window> {
        ensure!(partitions > 0, Illegal, "no partition holds indices");
        let down = Loop {
            count: partitions.into(),
            step: Memory::Sbuf.stride() as isize,
        };
        self.in_sbuf(
            address,
            4,
            [
                down,
                Loop {
                    count: count.div_ceil(down.count),
                    step: 4,
                },
            ],
        )
    }

    pub(super) fn indirect_dma(&self, op: &IndirectDma) -> Result<Operation> {
        let completion = self
            .queues
            .indirect
            .ok_or_else(|| error!(Illegal, "no queue is marked for indirect DMA"))?;
        let loops = |pattern: Pattern<2, i32, u32>| {
            pattern.loops().map(|(count, step)| Loop {
                count: count as usize,
                step: step as isize,
            })
        };
        // The inner loop over addresses counts elements; the outer one steps from partition to
        // partition in bytes.
        let mut address_loops = loops(op.address_loops);
        address_loops[0].step *= 8;
        self.relies
            .on_if(address_loops[0].count > 1, Rule::IndirectColumns);
        let addresses = self.in_sbuf(op.addresses, 8, address_loops)?;
        let var = self.variables.by_id(op.var.into())?;
        let direct = Window {
            var,
            offset: op.offset.into(),
            run: op.run as usize,
            loops: loops(op.loops),
        };
        let count = same_runs(&addresses, &direct)?;
        let far = (
            Runs::Addressed {
                addresses,
                run: direct.run,
            },
            Element::U8,
        );
        let near = (Runs::Strided(direct), Element::U8);
        let (src, dst) = match op.mode {
            Indirection::Gather => (far, near),
            Indirection::Scatter => (near, far),
            Indirection::Both => {
                return Err(error!(
                    Unsupported,
                    "indirect DMA with addresses on both sides"
                ));
            }
        };
        Ok(Operation::Dma(Dma {
            work: DmaWork::Indirect {
                count,
                src,
                dst,
                combine: None,
            },
            completion,
        }))
    }

    pub(super) fn range_check(&self, op: &RangeCheck) -> Result<Operation> {
        Ok(Operation::RangeCheck(operation::RangeCheck {
            addresses: self.view(&op.src, op.src_type, op.partitions)?,
            base: self.scalar(op.base, op.base_type, op.partitions)?,
            size: self.scalar(op.size, op.size_type, op.partitions)?,
            partitions: op.partitions.into(),
        }))
    }
}

/// Steps of 0 let one instruction move more than any memory holds, and no limit on instructions
/// would stop it.
pub(super) fn check_size(runs: usize, run: usize) -> Result {
    let bytes = runs as u128 * run as u128;
    let limit = opentrn_neff::limits::MAX_BYTES;
    ensure!(
        bytes <= limit.into(),
        Illegal,
        "a transfer of {bytes} bytes is past the limit of {} GiB",
        limit >> 30
    );
    Ok(())
}

fn same_runs(first: &Window, second: &Window) -> Result<usize> {
    let run = first.run.max(second.run);
    let [first, second] =
        [first, second].map(|window| window.loops[0].count * window.loops[1].count);
    ensure!(
        first == second,
        Unsupported,
        "an indirect transfer between {first} and {second} runs"
    );
    ensure!(
        first <= MAX_INDIRECT_RUNS,
        Illegal,
        "an indirect transfer has {first} runs, more than {MAX_INDIRECT_RUNS}"
    );
    check_size(first, run).map(|()| first)
}
