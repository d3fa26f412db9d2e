//! Transfers as the DMA engines see them, and what they cost.
//!
//! A transfer is runs of contiguous bytes, which its engines share evenly. It is
//! [launched](Costs::launch), [moves](Costs::moving), and after a latency raises its semaphore.

use super::{Costs, Time};
use crate::{Chip, Engine, Generation, Memory};

/// The most that one descriptor moves: the range of its field for the length.
pub const LONGEST_RUN_BYTES: u64 = 64 << 10;
/// HBM writes whole bursts of this many bytes. In traces, shorter neighbouring writes are slow.
const BURST_BYTES: u64 = 32;
/// In traces, writes that are merged into one stretch of this many bytes go one after another.
const MERGE_STRETCH_BYTES: u64 = 256;

/// By the SDK's guide to DMA bandwidth, runs reach the full rate from this length.
const FULL_RATE_RUN_BYTES: f64 = 4096.0;
/// So many neighbouring partitions share one port of SBUF, which is as fast as one DMA engine. The
/// SDK's overview of DMA says so, and in Jerry2423/kda-for-trainium 64 partitions get half the rate.
const PORT_PARTITIONS: u64 = 8;

/// How a transfer's descriptors come to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Launch {
    /// The NEFF holds them.
    Trigger,
    /// A first transfer copies their addresses from SBUF.
    Indirect,
    Hardware,
    /// The GpSimd Engine makes them, from so many indices.
    Software {
        indices: u32,
    },
}

impl Launch {
    /// Of a transfer that an instruction of `engine` describes.
    pub fn described(chip: &Chip, engine: Engine, indices: u64) -> Launch {
        if engine == Engine::Pool || chip.generation == Generation::Trn1 {
            let indices = indices.try_into().unwrap_or(u32::MAX);
            Launch::Software { indices }
        } else {
            Launch::Hardware
        }
    }
}

/// One side of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Side {
    pub in_hbm: bool,
    pub run_bytes: u64,
    pub runs: u64,
    /// From one run to the next, without its sign.
    pub step_bytes: u64,
    /// How many it has in SBUF.
    pub partitions: u64,
    /// From the first of them to the last.
    pub span: u64,
}

impl Side {
    /// `loops` are the counts and the steps in bytes around a run, innermost first.
    pub fn new(in_hbm: bool, run_bytes: u64, loops: impl IntoIterator<Item = (u64, i64)>) -> Side {
        let mut side = Side {
            in_hbm,
            run_bytes,
            runs: 1,
            step_bytes: u64::MAX,
            partitions: 1,
            span: 1,
        };
        for (count, step) in loops {
            if side.runs == 1 && count > 1 {
                side.step_bytes = step.unsigned_abs();
            }
            side.runs = side.runs.saturating_mul(count);
            if Side::crosses_partitions(step) {
                let apart = step.unsigned_abs() / u64::from(Memory::Sbuf.stride());
                let reach = count.saturating_sub(1).saturating_mul(apart);
                side.partitions = side.partitions.saturating_mul(count);
                side.span = side.span.saturating_add(reach);
            }
        }
        side
    }

    /// Whether a step in SBUF leads to another partition.
    pub fn crosses_partitions(step_bytes: i64) -> bool {
        step_bytes.unsigned_abs() >= Memory::Sbuf.stride().into()
    }

    pub fn bytes(&self) -> u64 {
        self.runs.saturating_mul(self.run_bytes)
    }

    /// How many runs wait for one another when they are written, because each must be merged into a
    /// burst that the one before wrote.
    fn merges(&self) -> u64 {
        if self.in_hbm && self.run_bytes < BURST_BYTES && self.step_bytes < BURST_BYTES {
            MERGE_STRETCH_BYTES / self.step_bytes.max(1)
        } else {
            0
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransferWork {
    /// On the side that has more.
    pub bytes: u64,
    /// Contiguous pieces, on the side that has more.
    pub runs: u64,
    /// The DMA engines that it uses: no more than it has runs, or partitions in SBUF.
    pub engines: u32,
    /// The ports of SBUF that it passes through, on the side that has fewer.
    pub ports: u32,
    /// How many of its writes wait for one another in HBM.
    pub merges: u32,
    pub hbm_read_bytes: u64,
    pub hbm_written_bytes: u64,
    pub transposes: bool,
}

impl TransferWork {
    pub fn new(sources: &[Side], destination: &Side, transposes: bool) -> TransferWork {
        let sum = |each: fn(&Side) -> u64| sources.iter().map(each).fold(0, u64::saturating_add);
        let hbm_bytes = |side: &Side| if side.in_hbm { side.bytes() } else { 0 };
        let bytes = sum(Side::bytes).max(destination.bytes());
        let runs = sum(|side| side.runs).max(destination.runs);
        let runs = runs.max(bytes.div_ceil(LONGEST_RUN_BYTES));
        let in_sbuf = || sources.iter().chain([destination]).filter(|it| !it.in_hbm);
        let engines = in_sbuf().map(|it| it.partitions).fold(runs, u64::min);
        let ports = in_sbuf().map(|it| it.span.div_ceil(PORT_PARTITIONS).min(it.partitions));
        let ports = ports.fold(Chip::DMA_ENGINES.into(), u64::min);
        TransferWork {
            bytes,
            runs,
            engines: engines.clamp(1, Chip::DMA_ENGINES.into()) as u32,
            ports: ports.max(1) as u32,
            merges: destination.merges() as u32,
            hbm_read_bytes: sum(hbm_bytes),
            hbm_written_bytes: hbm_bytes(destination),
            transposes,
        }
    }

    /// The two parts of an `indirect_dma` that gathers into `near`, or scatters from it: its
    /// addresses are copied into descriptors, and then its runs move.
    pub fn indirect(near: Side, gathers: bool) -> [TransferWork; 2] {
        let scattered = |run_bytes| Side::new(true, run_bytes, [(near.runs, i64::MAX)]);
        let addresses = scattered(size_of::<u64>() as u64);
        let far = scattered(near.run_bytes);
        let [from, to] = if gathers { [far, near] } else { [near, far] };
        [
            TransferWork::new(&[addresses], &addresses, false),
            TransferWork::new(&[from], &to, false),
        ]
    }

    pub fn reads_hbm(&self) -> bool {
        self.hbm_read_bytes > 0
    }
}

/// What the descriptors of one transfer take together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moving {
    /// From the first byte to the last, if nothing competes.
    pub alone_ns: f64,
    /// Of all the core's DMA engines, as if they shared it evenly.
    pub engines_ns: f64,
    pub hbm_ns: f64,
    /// From the last byte to the semaphore.
    pub latency_ns: f64,
}

impl Costs {
    /// The sequencer's time, and from then to the first byte.
    pub fn launch(&self, launch: Launch) -> Time {
        match launch {
            Launch::Trigger => Time {
                busy: self.trigger_ns,
                latency: self.trigger_start_ns,
            },
            Launch::Indirect => Time {
                busy: 2.0 * self.trigger_ns,
                latency: 2.0 * self.trigger_start_ns + self.dma_finish_ns,
            },
            Launch::Hardware => Time {
                busy: self.hardware_dge_ns,
                latency: self.hardware_dge_start_ns,
            },
            Launch::Software { indices } => Time {
                busy: self.software_dge_ns + f64::from(indices) * self.software_dge_index_ns,
                latency: self.software_dge_start_ns,
            },
        }
    }

    /// The most that the DMA engines of so many cores move to or from HBM.
    pub fn peak_dma_bytes_per_ns(&self, cores: f64) -> f64 {
        let engines = cores * f64::from(Chip::DMA_ENGINES);
        (engines * self.peak_engine_bytes_per_ns()).min(self.hbm_bytes_per_ns)
    }

    fn peak_engine_bytes_per_ns(&self) -> f64 {
        self.dma_bytes_per_ns * self.dma_load_factor.max(self.dma_store_factor)
    }

    pub fn moving(&self, descriptors: &[TransferWork]) -> Moving {
        let mut moving = Moving {
            alone_ns: 0.0,
            engines_ns: 0.0,
            hbm_ns: 0.0,
            latency_ns: self.dma_finish_ns,
        };
        for work in descriptors {
            let time = self.transfer(work);
            moving.alone_ns += time;
            moving.engines_ns += time * f64::from(work.engines) / f64::from(Chip::DMA_ENGINES);
            moving.hbm_ns += self.hbm(work);
            moving.latency_ns = moving.latency_ns.max(self.transfer_latency(work));
        }
        moving
    }

    /// How long a transfer takes of the busiest DMA engine, if it has the engines to itself.
    fn transfer(&self, work: &TransferWork) -> f64 {
        let factor = match (work.reads_hbm(), work.transposes) {
            (true, false) => self.dma_load_factor,
            (true, true) => self.dma_load_factor * self.dma_transpose_load_share,
            (false, false) => self.dma_store_factor,
            (false, true) => self.dma_store_factor * self.dma_transpose_on_chip_share,
        };
        let least = match work.merges {
            0 => self.dma_run_ns,
            _ => self.dma_merge_ns,
        };
        let runs = work.runs.max(1);
        let run_bytes = work.bytes as f64 / runs as f64;
        let shortness = (1.0 - run_bytes / FULL_RATE_RUN_BYTES).max(0.0);
        let each = run_bytes / (self.dma_bytes_per_ns * factor) + shortness * self.dma_short_run_ns;
        let by_engines = runs.div_ceil(work.engines.into()) as f64 * each.max(least);
        let by_ports = work.bytes as f64 / f64::from(work.ports) / self.peak_engine_bytes_per_ns();
        by_engines.max(by_ports)
    }

    /// How long a transfer takes of HBM, if it has that to itself.
    fn hbm(&self, work: &TransferWork) -> f64 {
        let is_copy = work.reads_hbm() && work.hbm_written_bytes > 0;
        let share = if is_copy { self.hbm_copy_share } else { 1.0 };
        let bytes = work.hbm_read_bytes as f64 + work.hbm_written_bytes as f64;
        bytes / (self.hbm_bytes_per_ns * share)
    }

    /// How long a core takes to add so much to a semaphore for its DMA engines, which each add one.
    pub fn transfer_updates(&self, amount: u32) -> f64 {
        f64::from(amount.min(Chip::DMA_ENGINES)) * self.dma_update_ns
    }

    /// From the engines being done with a transfer to its semaphore. It waits for the slowest
    /// engine, so the more it has, the longer this is.
    fn transfer_latency(&self, work: &TransferWork) -> f64 {
        let others = f64::from(work.engines - 1) / f64::from(Chip::DMA_ENGINES - 1);
        let reading = if work.reads_hbm() {
            self.hbm_read_ns
        } else {
            0.0
        };
        let merges = u64::from(work.merges).min(work.runs.saturating_sub(1));
        self.dma_finish_ns
            + others * (self.dma_stagger_ns + reading)
            + merges as f64 * self.dma_merge_ns
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(partitions: u64, runs: u64, run_bytes: u64) -> f64 {
        let loops = [(runs, 4096), (partitions, Memory::Sbuf.stride().into())];
        let [from, to] = [true, false].map(|in_hbm| Side::new(in_hbm, run_bytes, loops));
        let work = TransferWork::new(&[from], &to, false);
        work.bytes as f64 / Chip::of(Generation::Trn2).costs().transfer(&work)
    }

    /// The rates are those of the SDK's guide to DMA bandwidth.
    #[test]
    fn short_runs_and_few_partitions_lose_bandwidth() {
        assert!((load(128, 1, 8192) / (16.0 * 23.0) - 1.0).abs() < 0.12);
        assert!((load(1, 1, 8192) / 23.0 - 1.0).abs() < 0.12);
        assert!((load(64, 1, 8192) / (8.0 * 23.0) - 1.0).abs() < 0.15);
        assert!(load(128, 1, 1024) < 0.95 * load(128, 1, 8192));
        assert!(load(128, 32, 16) < load(128, 1, 8192) / 4.0);
    }
}
