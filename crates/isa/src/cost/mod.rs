//! What work costs on each chip, in nanoseconds. The timing model and the compiler both decide by
//! these rules.

mod table;

pub use table::Costs;

use crate::{Chip, Engine};

/// From this distance in bytes, neighbouring elements no longer come in one SBUF access.
const FAR_BYTES: u32 = 16;
/// HBM writes whole bursts of this many bytes.
const BURST_BYTES: u64 = 32;
/// Writes that must be merged into one stretch of this many bytes of HBM go one after another.
const MERGE_STRETCH_BYTES: u64 = 256;
const WEIGHT_BUSES: u32 = 4;
const RECIPROCAL_CYCLES: f64 = 8.0;
const GPSIMD_CORES: f64 = 8.0;

/// One row of the table.
pub struct Parameter {
    pub name: &'static str,
    /// If the fit to hardware traces sets it: the round figure from which the fit starts.
    pub fitted_from: Option<f64>,
    pub field: fn(&mut Costs) -> &mut f64,
}

impl Chip {
    pub const DMA_ENGINES: u32 = 16;

    pub fn costs(&self) -> &'static Costs {
        static COSTS: [Costs; Chip::ALL.len()] =
            [Costs::column(0), Costs::column(1), Costs::column(2)];
        &COSTS[self.generation as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Time {
    /// Until the engine can start its next instruction.
    pub busy: f64,
    /// From then until the result is in memory.
    pub latency: f64,
}

/// How an engine walks one operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Walk {
    pub element_bytes: u8,
    /// The innermost step, in elements, without its sign.
    pub step: u16,
    pub psum: bool,
}

impl Walk {
    fn is_far(self) -> bool {
        u32::from(self.step) * u32::from(self.element_bytes) >= FAR_BYTES
    }

    fn is_packed(self) -> bool {
        self.element_bytes == 2 && self.step == 1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum VectorKind {
    /// A copy, a cast or an operation with scalars.
    Map,
    /// Two inputs, element by element.
    Zip,
    Fill,
    Activate,
    Reciprocal,
    /// A reduction over this many partitions.
    AcrossPartitions(u8),
    /// A reduction, or anything else that takes an element a cycle.
    Stream,
}

/// An instruction of the activation, vector or GPSIMD engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VectorWork {
    pub kind: VectorKind,
    /// In each partition of its longest operand.
    pub elements: u32,
    pub sources: [Option<Walk>; 2],
    pub destination: Option<Walk>,
    /// How many scalars it fetches for each partition.
    pub pointers: u8,
}

/// A transfer, as the DMA engines see it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TransferWork {
    /// On the side that has more.
    pub bytes: u64,
    /// Contiguous pieces, on the side that has more.
    pub runs: u64,
    /// How many engines can share it: no more than it has partitions in SBUF.
    pub engines: u32,
    pub reads_hbm: bool,
    /// See [`TransferWork::merges`].
    pub merges: u64,
}

impl TransferWork {
    /// How many runs of this length and distance wait for one another when they are written to HBM,
    /// because each must be merged into a burst that the one before wrote. 0 if they do not.
    pub fn merges(run_bytes: u64, step_bytes: u64) -> u64 {
        if run_bytes < BURST_BYTES && step_bytes < BURST_BYTES {
            MERGE_STRETCH_BYTES / step_bytes.max(1)
        } else {
            0
        }
    }

    /// The DMA engines that it uses.
    pub fn width(&self) -> u64 {
        self.runs
            .min(self.engines.into())
            .clamp(1, Chip::DMA_ENGINES.into())
    }
}

impl Costs {
    /// `buses`: whether the columns come as four bands at once.
    pub fn load_weights(&self, columns: u32, walk: Walk, buses: bool) -> f64 {
        let cycles = if buses {
            columns.div_ceil(WEIGHT_BUSES)
        } else {
            columns
        };
        f64::from(cycles) / self.weights_ghz
            * if walk.is_far() {
                self.weights_stride_factor
            } else {
                1.0
            }
    }

    /// How long the array works on `columns` of the moving operand, at its full clock if `slowness`
    /// is 1. An fp32 product is two instructions, and each takes two cycles a column.
    pub fn matmul_stream(&self, columns: u32, walk: Walk, slowness: f64) -> f64 {
        let cycles = if walk.element_bytes == 4 { 2.0 } else { 1.0 };
        let fetch = if walk.is_far() {
            self.weights_stride_factor / self.weights_ghz
        } else {
            0.0
        };
        f64::from(columns) * (cycles * slowness / (self.pe_ghz * self.pe_duty)).max(fetch)
    }

    /// A matmul whose stream takes `stream_ns`.
    pub fn matmul(&self, stream_ns: f64) -> Time {
        let busy = (stream_ns + self.matmul_gap_ns).max(self.matmul_least_cycles / self.pe_ghz);
        Time {
            busy,
            latency: (self.matmul_latency_ns + stream_ns - busy).max(0.0),
        }
    }

    pub fn vector(&self, engine: Engine, work: &VectorWork) -> Time {
        let (ghz, overhead, latency, stride_factor) = match engine {
            Engine::Act => (
                self.act_ghz,
                self.act_overhead_ns,
                self.act_latency_ns,
                self.act_stride_factor,
            ),
            Engine::Dve => (
                self.dve_ghz,
                self.dve_overhead_ns,
                self.dve_latency_ns,
                self.dve_stride_factor,
            ),
            _ => (
                self.pool_ghz,
                self.pool_overhead_ns,
                self.pool_latency_ns,
                self.act_stride_factor,
            ),
        };
        let walks = || work.sources.iter().chain([&work.destination]).flatten();
        let in_sbuf = walks().all(|walk| !walk.psum);
        let packed = walks().all(|walk| walk.is_packed());
        let packing = if packed { 2.0 } else { 1.0 };
        let mut cycles = match (work.kind, engine) {
            (VectorKind::Reciprocal, _) => RECIPROCAL_CYCLES,
            (VectorKind::AcrossPartitions(partitions), _) => {
                (f64::from(partitions) / GPSIMD_CORES).max(1.0)
            }
            (VectorKind::Zip, Engine::Dve)
                if work.sources.iter().flatten().any(|walk| walk.psum) =>
            {
                1.0
            }
            (VectorKind::Zip, Engine::Dve) => self.dve_two_input_cycles / packing,
            (VectorKind::Zip, _) => 2.0,
            (VectorKind::Map | VectorKind::Fill, Engine::Dve) if self.dve_one_input_lanes > 1.0 => {
                1.0 / packing
                    / if in_sbuf {
                        self.dve_one_input_lanes
                    } else {
                        1.0
                    }
            }
            _ => 1.0,
        };
        if work
            .destination
            .is_some_and(|walk| walk.is_far() && walk.element_bytes < 4)
        {
            cycles *= self.narrow_write_cycles;
        } else if walks().any(|walk| walk.is_far()) {
            cycles *= stride_factor;
        }
        let pointers = f64::from(work.pointers) * self.pointer_ns;
        let setup = match work.kind {
            // With nothing to read, there is no access to start.
            VectorKind::Fill if engine == Engine::Dve => {
                return Time {
                    busy: self.issue_ns + f64::from(work.elements) * cycles / ghz,
                    latency: overhead,
                };
            }
            VectorKind::Activate => overhead + self.act_function_ns,
            _ => overhead + pointers,
        };
        Time {
            busy: setup + f64::from(work.elements) * cycles / ghz,
            latency,
        }
    }

    /// The most that the DMA engines of so many cores move to or from HBM.
    pub fn peak_dma_bytes_per_ns(&self, cores: f64) -> f64 {
        let engine = self.dma_bytes_per_ns * self.dma_load_factor.max(self.dma_store_factor);
        (cores * f64::from(Chip::DMA_ENGINES) * engine).min(self.hbm_bytes_per_ns)
    }

    /// How long a transfer takes of the busiest DMA engine, if it has the engines to itself.
    pub fn transfer(&self, work: &TransferWork) -> f64 {
        let runs = work.runs.max(1);
        let rate = self.dma_bytes_per_ns
            * if work.reads_hbm {
                self.dma_load_factor
            } else {
                self.dma_store_factor
            };
        let least = if work.merges > 0 {
            self.dma_merge_ns
        } else {
            self.dma_run_ns
        };
        runs.div_ceil(work.width()) as f64 * (work.bytes as f64 / runs as f64 / rate).max(least)
    }

    /// The least distance between two transfers of one core that all the engines signal.
    pub fn least_transfer(&self) -> f64 {
        f64::from(Chip::DMA_ENGINES) * self.dma_update_ns
    }

    /// From the engines being done with a transfer to its semaphore. It waits for the slowest
    /// engine, so the more it has, the longer this is.
    pub fn transfer_latency(&self, work: &TransferWork) -> f64 {
        let others = (work.width() - 1) as f64 / f64::from(Chip::DMA_ENGINES - 1);
        let stagger = self.dma_stagger_ns
            + if work.reads_hbm {
                self.hbm_read_ns
            } else {
                0.0
            };
        self.dma_finish_ns
            + others * stagger
            + work.merges.min(work.runs.saturating_sub(1)) as f64 * self.dma_merge_ns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FP32: Walk = Walk {
        element_bytes: 4,
        step: 1,
        psum: false,
    };

    fn close(modelled: f64, known: f64) {
        assert!(
            (modelled / known - 1.0).abs() < 0.12,
            "{modelled} against {known}"
        );
    }

    /// The figures are durations in public traces.
    #[test]
    fn single_instructions_take_what_they_took_on_chips() {
        let total = |chip: &str, engine, kind, elements, sources| {
            let work = VectorWork {
                kind,
                elements,
                sources,
                destination: Some(FP32),
                pointers: 0,
            };
            let time = Chip::named(chip).unwrap().costs().vector(engine, &work);
            time.busy + time.latency
        };
        let psum = Some(Walk { psum: true, ..FP32 });
        close(
            total("trn2", Engine::Act, VectorKind::Map, 512, [psum, None]),
            585.0,
        );
        close(
            total(
                "trn2",
                Engine::Dve,
                VectorKind::Stream,
                512,
                [Some(FP32), None],
            ),
            685.0,
        );
        close(
            total("trn2", Engine::Dve, VectorKind::Zip, 1000, [Some(FP32); 2]),
            1200.0,
        );
        close(
            total("trn1", Engine::Dve, VectorKind::Zip, 2000, [Some(FP32); 2]),
            3820.0,
        );
    }

    #[test]
    fn short_runs_and_few_partitions_lose_bandwidth() {
        let costs = Chip::named("trn2").unwrap().costs();
        let whole = TransferWork {
            bytes: 1 << 20,
            runs: 128,
            engines: 128,
            reads_hbm: true,
            merges: 0,
        };
        close(whole.bytes as f64 / costs.transfer(&whole), 16.0 * 23.0);
        assert!(
            costs.transfer(&TransferWork {
                runs: 1 << 16,
                ..whole
            }) > 4.0 * costs.transfer(&whole)
        );
        close(
            costs.transfer(&TransferWork {
                engines: 1,
                ..whole
            }),
            16.0 * costs.transfer(&whole),
        );
    }
}
