//! What planned work takes of each unit, for choices that trade one unit against another.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul};

use opentrn_isa::cost::{
    Compute, Launch, MatmulWork, Side, TransferWork, VectorKind, VectorWork, Walk, WeightsWork,
};
use opentrn_isa::{Engine, PerfMode};

use super::{EXPOSED_LATENCY, Prices};
use crate::encode::loads_in_bands;
use crate::ir::Chip;

/// What the units that are not the busiest add to its time, since they hold up its inputs now and
/// then, and neighbouring work could have used them. A guess, which only ranks.
const SIDE_SHARE: f64 = 0.03;
/// In nanoseconds. It is 2% of a matmul of 512 columns, and settles near ties for the form that is
/// compiled and emulated sooner.
const STATEMENT_CHARGE: f64 = 4.0;

/// In nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Busy {
    pub tensor: f64,
    /// The part of that in which columns pass through the array.
    pub array: f64,
    pub vector: f64,
    pub scalar: f64,
    /// Copies, which either of those two can do, at the Vector Engine's rate.
    pub copying: f64,
    pub dma: f64,
    /// Starting transfers, and the part of their latency that other transfers do not hide.
    pub waiting: f64,
    /// A count.
    pub statements: f64,
}

impl Busy {
    /// Of the busier of the Vector and Scalar Engines, once they have shared out the copies. The
    /// Scalar Engine copies at about two thirds of the other's rate.
    pub fn elementwise(&self) -> f64 {
        let shared = (self.vector + self.copying + self.scalar / 1.5) * 0.6;
        shared.max(self.vector).max(self.scalar)
    }

    /// If only the engines overlap each other.
    pub fn in_turn(&self) -> f64 {
        self.waiting + self.dma + self.tensor.max(self.vector + self.scalar + self.copying)
    }

    /// If it is a long pipeline. Units that are about as busy as each other never overlap
    /// perfectly, so this is their 8-norm: 9% over the maximum for two that are equal.
    pub fn overlapped(&self) -> f64 {
        let units = [self.tensor, self.elementwise(), self.dma];
        let norm = units.iter().map(|unit| unit.powi(8)).sum::<f64>();
        norm.sqrt().sqrt().sqrt()
            + SIDE_SHARE * units.iter().sum::<f64>()
            + STATEMENT_CHARGE * self.statements
    }

    pub fn halved(self) -> Busy {
        self.zip(self, |own, _| own / 2.0)
    }

    fn zip(self, other: Busy, join: impl Fn(f64, f64) -> f64) -> Busy {
        Busy {
            tensor: join(self.tensor, other.tensor),
            array: join(self.array, other.array),
            vector: join(self.vector, other.vector),
            scalar: join(self.scalar, other.scalar),
            copying: join(self.copying, other.copying),
            dma: join(self.dma, other.dma),
            waiting: join(self.waiting, other.waiting),
            statements: join(self.statements, other.statements),
        }
    }

    fn statement() -> Busy {
        Busy {
            statements: 1.0,
            ..Busy::default()
        }
    }
}

impl Add for Busy {
    type Output = Busy;

    fn add(self, other: Busy) -> Busy {
        self.zip(other, |own, other| own + other)
    }
}

impl AddAssign for Busy {
    fn add_assign(&mut self, other: Busy) {
        *self = *self + other;
    }
}

impl Mul<usize> for Busy {
    type Output = Busy;

    fn mul(self, times: usize) -> Busy {
        self.zip(self, |own, _| own * times as f64)
    }
}

impl Sum for Busy {
    fn sum<I: Iterator<Item = Busy>>(all: I) -> Busy {
        all.fold(Busy::default(), Busy::add)
    }
}

/// What an engine reads or writes in each partition.
#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    pub elements: usize,
    pub element_bytes: usize,
    /// The innermost, in elements.
    pub step: i32,
}

impl Stretch {
    pub fn packed(elements: usize, element_bytes: usize) -> Stretch {
        Stretch {
            elements,
            element_bytes,
            step: 1,
        }
    }

    fn walk(self, psum: bool) -> Walk {
        Walk {
            element_bytes: self.element_bytes as u8,
            step: self.step.unsigned_abs().try_into().unwrap_or(u16::MAX),
            psum,
        }
    }
}

impl Prices {
    /// One transfer, while so many `cores` take turns at HBM.
    pub fn moving(self, from: Side, to: Side, transposes: bool, cores: usize) -> Busy {
        let costs = self.0.costs();
        let launch = costs.launch(Launch::Trigger);
        let moving = costs.moving(&[TransferWork::new(&[from], &to, transposes)]);
        let least = costs.transfer_updates(Chip::DMA_ENGINES);
        Busy {
            dma: moving.alone_ns.max(moving.hbm_ns * cores as f64).max(least),
            waiting: launch.busy + EXPOSED_LATENCY * (launch.latency + moving.latency_ns),
            ..Busy::statement()
        }
    }

    /// What a transfer takes of its sequencer if only the run knows its address.
    pub fn describing(self) -> f64 {
        let costs = self.0.costs();
        costs.launch(Launch::described(self.0, Engine::Sp, 0)).busy + costs.control_ns
    }

    /// From the start of a load to its result, without the time of its data.
    pub fn load_latency(self) -> f64 {
        let costs = self.0.costs();
        costs.trigger_start_ns + costs.dma_stagger_ns + costs.hbm_read_ns + costs.dma_finish_ns
    }

    /// Moving so many bytes of each partition between SBUF and HBM, in long runs.
    pub fn streaming(self, partition_bytes: usize) -> f64 {
        (partition_bytes * Chip::PARTITIONS) as f64 / self.0.costs().peak_dma_bytes_per_ns(1.0)
    }

    /// A load of weights and the columns that pass them: how long each takes, at the full clock.
    fn array_pass(self, weights: Stretch, moving: Stretch) -> [f64; 2] {
        let load = Compute::Weights(WeightsWork {
            columns: weights.elements as u8,
            walk: weights.walk(false),
            in_bands: loads_in_bands(weights.elements, weights.element_bytes),
        });
        let product = Compute::Matmul(MatmulWork {
            columns: moving.elements as u32,
            walk: moving.walk(false),
            tiles: u16::MAX,
            perf: PerfMode::None,
            transposes: false,
            flops: 0.0,
        });
        [load, product].map(|work| self.0.costs().compute(Engine::Pe, &work).busy)
    }

    fn columns_ns(self, moving: Stretch) -> f64 {
        (moving.elements * moving.element_bytes.div_ceil(2)) as f64 / self.0.costs().pe_ghz
    }

    /// Work in which the array idles so often that it never earns its full clock, at half of it.
    pub fn throttled(self, mut busy: Busy) -> Busy {
        let costs = self.0.costs();
        let slow = busy.tensor + busy.array;
        if costs.throttle_window_ns > 0.0 && 2.0 * busy.array < costs.throttle_release_share * slow
        {
            busy.tensor = slow;
        }
        busy
    }

    /// One matmul of a long run, in which so many are `abreast` on different bands of the array.
    pub fn multiplying(self, weights: Stretch, moving: Stretch, abreast: usize) -> Busy {
        let [load, product] = self.array_pass(weights, moving);
        let least = load.max(self.0.costs().least_matmul());
        let tensor = match (weights.element_bytes, abreast) {
            (4, 1) => 2.0 * least.max(product),
            // The second pass waits for the first, and holds up the other bands meanwhile.
            (4, _) => least + least.max(product),
            _ => least.max(product / abreast as f64),
        };
        let passes = weights.element_bytes.div_ceil(2);
        Busy {
            tensor,
            array: (self.columns_ns(moving) * passes as f64).min(tensor),
            ..Busy::statement()
        }
    }

    /// So many `blocks` of `partitions` partitions through the Tensor Engine, and out of PSUM
    /// again. With no transpose mode, each byte of an element goes alone.
    pub fn transposing(self, block: Stretch, partitions: usize, blocks: usize) -> Busy {
        let width = block.element_bytes;
        let (planes, fed_bytes, cell_bytes) = match self.0.transpose_mode {
            true => (1, width.max(2), width.max(2)),
            false => (width, 1, 4),
        };
        let plane = Stretch {
            element_bytes: fed_bytes,
            step: block.step.saturating_mul(planes as i32),
            ..block
        };
        let identity = Stretch::packed(partitions, fed_bytes);
        let [load, product] = self.array_pass(plane, identity);
        let pass = Busy {
            tensor: load.max(product),
            array: self.columns_ns(identity),
            ..Busy::statement()
        };
        let cells = partitions * planes;
        let in_bank = (Chip::PSUM_BANK_BYTES as usize / (cells * cell_bytes)).clamp(1, blocks);
        let [from, to] =
            [cell_bytes, width / planes].map(|it| Stretch::packed(in_bank * cells, it));
        let mut busy =
            pass * (planes * blocks) + self.copy(from, true, to) * blocks.div_ceil(in_bank);
        if fed_bytes > width {
            let [from, to] = [1, 2].map(|bytes| Stretch::packed(blocks * block.elements, bytes));
            busy += self.copy(from, false, to);
        }
        busy
    }

    /// The Vector Engine's transpose of squares, from one tile to another of the same shape.
    pub fn turning_squares(self, tile: Stretch) -> Busy {
        let work = VectorWork {
            sources: [Some(tile.walk(false)), None],
            destination: Some(tile.walk(false)),
            ..VectorWork::new(VectorKind::Serial, tile.elements as u32)
        };
        Busy {
            vector: (self.0.costs().compute(Engine::Dve, &Compute::Vector(work))).busy,
            ..Busy::statement()
        }
    }

    /// A copy or a cast into SBUF.
    pub fn copy(self, from: Stretch, from_psum: bool, to: Stretch) -> Busy {
        let work = VectorWork {
            sources: [Some(from.walk(from_psum)), None],
            destination: Some(to.walk(false)),
            ..VectorWork::new(VectorKind::Map, from.elements as u32)
        };
        Busy {
            copying: (self.0.costs().compute(Engine::Dve, &Compute::Vector(work))).busy,
            ..Busy::statement()
        }
    }

    /// One instruction of the Vector Engine or, for a function, of the Scalar Engine.
    pub fn computing(self, kind: VectorKind, elements: usize) -> Busy {
        let work = VectorWork::new(kind, elements.try_into().unwrap_or(u32::MAX));
        let on = |engine| self.0.costs().compute(engine, &Compute::Vector(work)).busy;
        let mut busy = Busy::statement();
        match kind {
            VectorKind::Function => busy.scalar = on(Engine::Act),
            _ => busy.vector = on(Engine::Dve),
        }
        busy
    }
}
