//! DMA queues, and the descriptors that a NEFF's manifests list for them.

use foldhash::HashMap;
use opentrn_isa::{Dtype, Engine, Name};
use opentrn_neff::{Access, Core, DType, Descriptor, DmaOp};
use opentrn_num::{Element, FloatOp};
use smallvec::{SmallVec, smallvec};

use super::Decoder;
use super::dma::check_size;
use crate::error::{Result, ensure, error};
use crate::evidence::Rule;
use crate::memory::Loop;
use crate::operation::{Completion, Operation, Side, Transfer, TransferKind};
use crate::semaphores::mask_of;
use crate::variables::{Span, Var};

/// The largest plane that a transposing descriptor may hold at once: twice the largest SBUF.
const MAX_PLANE_BYTES: usize = 64 << 20;

/// A core's queues: those that it declares, then one for each engine's DGE transfers.
pub(crate) struct Queues {
    pub(super) declared: usize,
    /// The semaphores of each, by its name and those of its instances.
    semaphores: HashMap<Vec<u8>, [u32; 8]>,
    pub(super) indirect: Option<Completion>,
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
        sources: SmallVec<[Side; 1]>,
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

    pub(super) fn in_table(&self, index: u32) -> Result<Var> {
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
}
