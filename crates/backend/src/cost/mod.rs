//! What the compiler takes things to cost. It steers choices and never affects results.
//!
//! Every price comes from the instruction table and the chip's [`Costs`], as those of `profile` do.
//! There are three sizes of question:
//!
//! - [`Prices`], for work that is only planned: the tiler ranks its choices by them;
//! - `cost`, for one statement: engines are chosen and blocks are scheduled by it;
//! - `estimate`, for a scheduled kernel, which tests hold to within 10% of `profile`.

mod cores;
mod estimate;
mod parts;
mod planned;

use opentrn_isa::Memory;
use opentrn_isa::cost::{Compute, Costs, Launch, Side, TransferWork, VectorKind, VectorWork};

pub(crate) use self::estimate::estimate;
use self::parts::{Part, for_each_part};
pub use self::planned::{Busy, Stretch};
use crate::ir::*;

/// Transfers overlap, so a planned one is charged only this share of its latency: as if four were
/// under way at once. It is a guess, which only ranks.
const EXPOSED_LATENCY: f64 = 0.25;

/// In nanoseconds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    /// How long the engine is taken.
    pub engine: u32,
    /// From then until the result is in memory. For a transfer, all its latency but the chip's
    /// `dma_finish_ns`.
    pub latency: u32,
    /// How long the DMA engines are taken; 0 for an operation that is no transfer.
    pub transfer: u32,
    /// Whether a transfer is on the queue for inputs and outputs.
    pub touches_ports: bool,
    /// For a matmul that leaves bands of the array's columns to others, a bit for each of its own.
    pub bands: u8,
}

pub(crate) fn cost(kernel: &Kernel, op: &Op, engine: Engine) -> Cost {
    let costs = kernel.chip.costs();
    let mut price = Price::default();
    for_each_part(kernel, op, engine, |part| price.add(&part, engine, costs));
    if let Op::Collective {
        kind,
        ranks,
        dst,
        src,
        ..
    } = op
    {
        // It goes on beside the core's own transfers, and does not slow them.
        let elements = [dst, src].map(|side| side.elements() * u64::from(side.partitions));
        let bytes = elements[0].max(elements[1]) * bytes_of(src.dtype);
        price.latency = Prices(kernel.chip).collective(*kind, ranks, bytes) as f64;
        price.transfer = 0.0;
    }
    Cost {
        engine: price.engine as u32,
        latency: price.latency as u32,
        transfer: price.transfer as u32,
        touches_ports: price.touches_ports,
        bands: price.bands,
    }
}

/// A [`Cost`] while its parts are added up.
#[derive(Default)]
struct Price {
    engine: f64,
    latency: f64,
    transfer: f64,
    /// Of the weights for the next matmul.
    loading: f64,
    touches_ports: bool,
    bands: u8,
}

impl Price {
    fn add(&mut self, part: &Part, engine: Engine, costs: &Costs) {
        match part {
            Part::Control(control) => self.engine += costs.control(*control),
            Part::Compute(work @ Compute::Weights(_)) => {
                self.loading = costs.compute(engine, work).busy;
            }
            Part::Compute(work) => {
                let time = costs.compute(engine, work);
                // Weights load while the matmul before them runs, so the longer of the two counts.
                self.engine += time.busy.max(std::mem::take(&mut self.loading));
                self.latency = time.latency;
                if let Compute::Matmul(matmul) = work {
                    let bands =
                        (0..4).fold(0, |bands, row| bands | matmul.tiles >> (4 * row) & 0xf);
                    self.bands = if bands == 0xf { 0 } else { bands as u8 };
                }
            }
            Part::Transfer(transfer) => {
                let launch = costs.launch(transfer.launch);
                let moving = costs.moving(transfer.descriptors);
                self.engine += launch.busy;
                self.touches_ports = transfer.touches_ports;
                self.latency = launch.latency + moving.latency_ns - costs.dma_finish_ns
                    + f64::from(transfer.hops) * costs.collective_hop_ns;
                self.transfer = moving
                    .alone_ns
                    .max(costs.transfer_updates(Chip::DMA_ENGINES));
            }
        }
    }
}

pub type Nanoseconds = u64;

/// What a statement that is yet to be made would add to a kernel in which much else overlaps it.
#[derive(Clone, Copy)]
pub struct Prices(pub &'static Chip);

impl Prices {
    fn of(self, part: Part, engine: Engine) -> Nanoseconds {
        let costs = self.0.costs();
        let mut price = Price::default();
        price.add(&part, engine, costs);
        let exposed = match part {
            Part::Transfer(_) => EXPOSED_LATENCY * (price.latency + costs.dma_finish_ns),
            Part::Control(_) | Part::Compute(_) => 0.0,
        };
        (price.engine + exposed + price.transfer) as Nanoseconds
    }

    /// How long a statement that has been made would take of an engine.
    pub fn statement(self, kernel: &Kernel, op: &Op, engine: Engine) -> Nanoseconds {
        cost(kernel, op, engine).engine.into()
    }

    /// One transfer of `runs` runs in each partition.
    pub fn dma(self, partitions: usize, runs: usize, run_bytes: usize) -> Nanoseconds {
        let across = (partitions as u64, Memory::Sbuf.stride().into());
        let side = Side::new(false, run_bytes as u64, [(runs as u64, 0), across]);
        let transfer = parts::Transfer {
            launch: Launch::Trigger,
            descriptors: &[TransferWork::new(&[side], &side, false)],
            hops: 0,
            touches_ports: false,
        };
        self.of(Part::Transfer(transfer), Engine::Sp)
    }

    /// One instruction of the Vector Engine, by the elements in each partition.
    pub fn vector(self, elements: usize) -> Nanoseconds {
        let elements = elements.try_into().unwrap_or(u32::MAX);
        let work = VectorWork::new(VectorKind::Serial, elements);
        self.of(Part::Compute(Compute::Vector(work)), Engine::Dve)
    }
}
