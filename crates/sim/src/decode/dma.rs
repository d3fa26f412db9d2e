//! DMA: descriptors from the manifests, and transfers that instructions describe.

use foldhash::HashMap;
use opentrn_isa::layouts::{Dge, DgeExtension, IndirectDma, RangeCheck};
use opentrn_isa::{
    Address, BoundCheck, DgeCompute, DgeKind, DmaAddress, Dtype, Engine, Indirection, Memory, Name,
    Pattern, Register,
};
use opentrn_neff::{Access, Core, DType, Descriptor, DmaOp};
use opentrn_num::{Element, FloatOp};
use smallvec::{SmallVec, smallvec};

use super::Decoder;
use crate::ErrorKind;
use crate::error::{Result, ensure, error};
use crate::evidence::Rule;
use crate::memory::Loop;
use crate::operation::{
    Completion, Dma, DmaWork, Operation, Runs, Side, Transfer, TransferKind, Window,
};
use crate::semaphores::mask_of;
use crate::variables::{Span, Var};

/// The largest plane that a transposing descriptor may hold at once: twice the largest SBUF.
const MAX_PLANE_BYTES: usize = 64 << 20;
/// The most runs in one indirect transfer: one for each address that SBUF can hold.
const MAX_INDIRECT_RUNS: usize = 8 << 20;

/// A core's queues: those that it declares, then one for each engine's DGE transfers.
pub(crate) struct Queues {
    declared: usize,
    /// The semaphores of each, by its name and those of its instances.
    semaphores: HashMap<Vec<u8>, [u32; 8]>,
    indirect: Option<Completion>,
}

impl Queues {
    pub fn new(core: &Core) -> Queues {
        let indirect = core
            .queues
            .iter()
            .enumerate()
            .find_map(|(position, queue)| {
                let semaphore = *queue.semaphores.first().filter(|_| queue.indirect)?;
                // The runtime builds two rounds of descriptors: one fetches the addresses, the
                // other moves the data.
                Some(Completion {
                    queue: position,
                    semaphore,
                    amount: queue.num_queues.wrapping_mul(2),
                })
            });
        let semaphores = core.queues.iter().flat_map(|queue| {
            let mask = mask_of(queue.semaphores.iter().copied());
            queue
                .names()
                .map(move |name| (name.as_bytes().to_vec(), mask))
        });
        Queues {
            declared: core.queues.len(),
            semaphores: semaphores.collect(),
            indirect,
        }
    }

    pub fn count(&self) -> usize {
        self.declared + Engine::ALL.len()
    }
}

impl Transfer {
    /// A copy, converting if the types differ, or `dst = dst combine src`.
    pub fn between(
        src: (Span, Element),
        dst: (Span, Element),
        combine: Option<FloatOp>,
    ) -> Result<Transfer> {
        let [src, dst] = [src, dst].map(|(span, element)| Side {
            span,
            element,
            scale: 1.0,
        });
        match combine {
            Some(op) => Transfer::checked(TransferKind::Combine(op), smallvec![dst, src], dst),
            None if src.element == dst.element => {
                Transfer::checked(TransferKind::Copy, smallvec![src], dst)
            }
            None => Transfer::checked(TransferKind::Combine(FloatOp::Add), smallvec![src], dst),
        }
    }

    pub(super) fn checked(
        kind: TransferKind,
        sources: SmallVec<[Side; 2]>,
        dst: Side,
    ) -> Result<Transfer> {
        let unit = |side: &Side| {
            if matches!(kind, TransferKind::Combine(_)) {
                side.element.bytes()
            } else {
                1
            }
        };
        let written = dst.span.stream.bytes();
        let unit_written = unit(&dst);
        check_size(1, written)?;
        for source in &sources {
            let read = source.span.stream.bytes();
            let matches =
                read.is_multiple_of(unit(source)) && read / unit(source) * unit_written == written;
            ensure!(
                matches,
                Illegal,
                "a transfer reads {read} bytes and writes {written}, which do not match"
            );
        }
        Ok(Transfer { kind, sources, dst })
    }
}

impl Decoder<'_> {
    /// Swapping or rewinding a queue's rings changes only its semaphores, since each trigger names
    /// its own block.
    pub(super) fn choose_queue(
        &self,
        name: Name<32>,
        resets_semaphores: bool,
    ) -> Result<Operation> {
        let mask = self.queues.semaphores.get(name.as_bytes());
        let mask = *mask.ok_or_else(|| error!(Illegal, "there is no queue \"{name}\""))?;
        Ok(if resets_semaphores {
            Operation::ClearSemaphores {
                mask,
                events: false,
            }
        } else {
            Operation::Nothing
        })
    }

    fn in_table(&self, index: u32) -> Result<Var> {
        self.table_read.set(true);
        self.variables.in_table(self.arguments, index)
    }

    fn side(&self, access: &Access, scale: f32, converts: bool) -> Result<Side> {
        let counted = access.sizes.iter().zip(&access.steps).skip(1);
        let loops: SmallVec<[_; 8]> = counted
            .map(|(&count, &step)| Loop {
                count: count as usize,
                step: step as isize,
            })
            .collect();
        let var = self.variables.by_id(access.variable)?;
        let span =
            self.variables
                .span(var, access.offset as i64, access.sizes[0] as usize, &loops)?;
        let element = if converts {
            self.descriptor_element(access.dtype)?
        } else {
            Element::U8
        };
        Ok(Side {
            span,
            element,
            scale,
        })
    }

    fn descriptor_element(&self, dtype: DType) -> Result<Element> {
        let code = Dtype::of(dtype);
        self.element(code.ok_or_else(|| error!(Unsupported, "DMA arithmetic on {dtype}"))?)
    }

    pub(super) fn descriptor(&self, descriptor: &Descriptor) -> Result<Transfer> {
        let Descriptor {
            op,
            sources,
            destination,
        } = descriptor;
        self.relies
            .on_if(matches!(op, DmaOp::Min | DmaOp::Max), Rule::DmaMinMax);
        let kind = match *op {
            DmaOp::Copy => TransferKind::Copy,
            DmaOp::Cast if sources[0].access.dtype == destination.dtype => TransferKind::Copy,
            DmaOp::Cast | DmaOp::Add | DmaOp::Fma => TransferKind::Combine(FloatOp::Add),
            DmaOp::Min => TransferKind::Combine(FloatOp::Min),
            DmaOp::Max => TransferKind::Combine(FloatOp::Max),
            DmaOp::Transpose {
                shape: [.., rows, columns],
                element_size,
            } => {
                let [rows, columns, element_bytes] =
                    [rows, columns, element_size].map(|n| n as usize);
                let plane = rows * columns * element_bytes;
                let bytes = destination.bytes() as usize;
                ensure!(
                    plane <= MAX_PLANE_BYTES,
                    Unsupported,
                    "transposing more than {MAX_PLANE_BYTES} bytes at once"
                );
                ensure!(
                    bytes.is_multiple_of(plane),
                    Illegal,
                    "{bytes} bytes are not whole tiles of {plane}"
                );
                TransferKind::Transpose {
                    rows,
                    columns,
                    element_bytes,
                }
            }
        };
        let converts = matches!(kind, TransferKind::Combine(_));
        let dst = self.side(destination, 1.0, converts)?;
        if converts {
            self.rounds_to(dst.element);
        }
        let sources = sources
            .iter()
            .map(|source| self.side(&source.access, source.scale, converts));
        Transfer::checked(kind, sources.collect::<Result<_>>()?, dst)
    }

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
        Ok(Operation::RangeCheck {
            addresses: self.view(&op.src, op.src_type, op.partitions)?,
            base: self.scalar(op.base, op.base_type, op.partitions)?,
            size: self.scalar(op.size, op.size_type, op.partitions)?,
            partitions: op.partitions.into(),
        })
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
