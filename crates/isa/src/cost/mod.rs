//! What work costs on each chip, in nanoseconds.
//!
//! An instruction's row gives its [`Work`], which holds no time. [`Costs`] holds a chip's times and
//! knows no opcode. The timing model and the compiler put the two together by the same methods, so
//! they cannot disagree about one instruction: only about what waits for what.

pub(crate) mod classes;
mod table;
mod throttle;
mod transfer;
mod work;

pub use table::Costs;
pub use throttle::Throttle;
pub use transfer::{LONGEST_RUN_BYTES, Launch, Moving, Side, TransferWork};
pub use work::{Compute, Control, MatmulWork, VectorKind, VectorWork, Walk, WeightsWork, Work};

use crate::{Chip, Engine};

/// By the Trainium architecture guide, weights load up to four times as fast as columns move.
const WEIGHT_BUSES: u32 = 4;
/// For each element, by the NKI reference's estimates for `reciprocal` and `tensor_tensor_scan`.
const DIVIDE_CYCLES: f64 = 8.0;
const RECURRENCE_CYCLES: f64 = 2.0;
const GPSIMD_CORES: u8 = 8;
/// The order in which traces show the runtime to release the engines.
const WAKING: [Engine; 5] = [
    Engine::Sp,
    Engine::Dve,
    Engine::Pool,
    Engine::Act,
    Engine::Pe,
];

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

/// The rows of the table for the Scalar, Vector or GpSimd Engine.
struct Rates {
    ghz: f64,
    overhead_ns: f64,
    latency_ns: f64,
    stride_factor: f64,
}

impl Costs {
    /// When an engine starts its stream.
    pub fn waking(&self, engine: Engine) -> f64 {
        WAKING.iter().take_while(|&&other| other != engine).count() as f64 * self.wake_ns
    }

    /// The sequencer's time, once any others have reached a barrier.
    pub fn control(&self, control: Control) -> f64 {
        match control {
            Control::Nothing | Control::Plain | Control::Drain => self.control_ns,
            Control::Jump | Control::Call => self.control_ns,
            Control::Load | Control::Store => self.register_access_ns,
            Control::EngineBarrier => self.barrier_ns,
            // Each core tells the other by a transfer.
            Control::CoreBarrier(_) => self.dma_finish_ns,
            // The runtime makes two barriers of it, with the reset between them.
            Control::Return => self.signal_ns + 2.0 * self.barrier_ns,
        }
    }

    /// With the Tensor Engine at its full clock; see [`Throttle`].
    pub fn compute(&self, engine: Engine, work: &Compute) -> Time {
        match work {
            Compute::Tables => Time {
                busy: self.act_tables_ns,
                latency: 0.0,
            },
            Compute::Weights(work) => self.weights(work),
            Compute::Matmul(work) => self.matmul(self.moving_columns(work, 1.0)),
            Compute::Vector(work) => self.vector(engine, work),
        }
    }

    fn weights(&self, work: &WeightsWork) -> Time {
        let buses = if work.in_bands { WEIGHT_BUSES } else { 1 };
        let mut busy = f64::from(u32::from(work.columns).div_ceil(buses)) / self.weights_ghz;
        if work.walk.is_far() {
            busy *= self.weights_stride_factor;
        }
        Time {
            busy,
            latency: self.weights_latency_ns,
        }
    }

    /// How long the array works on the moving operand, at its full clock if `slowness` is 1.
    fn moving_columns(&self, work: &MatmulWork, slowness: f64) -> f64 {
        let cycles = if work.walk.element_bytes == 4 { 2 } else { 1 };
        let mut each = f64::from(cycles) * slowness / (self.pe_ghz * self.pe_duty);
        if work.walk.is_far() {
            each = each.max(self.weights_stride_factor / self.weights_ghz);
        }
        f64::from(work.columns) * each
    }

    /// The least distance between two matmuls.
    pub fn least_matmul(&self) -> f64 {
        self.matmul_least_cycles / self.pe_ghz
    }

    fn matmul(&self, columns_ns: f64) -> Time {
        let busy = (columns_ns + self.matmul_gap_ns).max(self.least_matmul());
        Time {
            busy,
            latency: (self.matmul_latency_ns + columns_ns - busy).max(0.0),
        }
    }

    fn rates(&self, engine: Engine) -> Rates {
        match engine {
            Engine::Act => Rates {
                ghz: self.act_ghz,
                overhead_ns: self.act_overhead_ns,
                latency_ns: self.act_latency_ns,
                stride_factor: self.act_stride_factor,
            },
            Engine::Dve => Rates {
                ghz: self.dve_ghz,
                overhead_ns: self.dve_overhead_ns,
                latency_ns: self.dve_latency_ns,
                stride_factor: self.dve_stride_factor,
            },
            Engine::Pool | Engine::Pe | Engine::Sp => Rates {
                ghz: self.pool_ghz,
                overhead_ns: self.pool_overhead_ns,
                latency_ns: self.pool_latency_ns,
                stride_factor: self.act_stride_factor,
            },
        }
    }

    /// For each element, if they lie near each other. The performance modes are those of the
    /// architecture guides.
    fn cycles(&self, engine: Engine, work: &VectorWork) -> f64 {
        use VectorKind::*;
        let is_packed = work.walks().all(Walk::is_packed);
        let packing = if is_packed { 2.0 } else { 1.0 };
        let reads_psum = work.sources.iter().flatten().any(|walk| walk.psum);
        match (work.kind, engine) {
            (Divide, _) => DIVIDE_CYCLES,
            (Recurrence, _) => RECURRENCE_CYCLES,
            (FourWide, _) => 0.25,
            (AcrossPartitions(count), _) => (f64::from(count) / f64::from(GPSIMD_CORES)).max(1.0),
            // SBUF and PSUM each deliver one input.
            (Zip | PackedZip, Engine::Dve) if reads_psum => 1.0,
            (Zip, Engine::Dve) => self.dve_two_input_cycles,
            (PackedZip, Engine::Dve) => self.dve_two_input_cycles / packing,
            (Zip | PackedZip, _) => 2.0,
            (Map | Fill, Engine::Dve) if self.dve_one_input_lanes > 1.0 => {
                let in_sbuf = work.walks().all(|walk| !walk.psum);
                let lanes = if in_sbuf {
                    self.dve_one_input_lanes
                } else {
                    1.0
                };
                1.0 / packing / lanes
            }
            (Map, Engine::Act) if is_packed => 1.0 / self.act_packed_lanes,
            (Map | Fill | Function | Serial, _) => 1.0,
        }
    }

    fn vector(&self, engine: Engine, work: &VectorWork) -> Time {
        let rates = self.rates(engine);
        let mut cycles = self.cycles(engine, work);
        let is_narrow_and_far = |walk: Walk| walk.is_far() && walk.element_bytes < 4;
        if work.destination.is_some_and(is_narrow_and_far) {
            cycles *= self.narrow_write_cycles;
        } else if work.walks().any(Walk::is_far) {
            cycles *= rates.stride_factor;
        }
        let elements_ns = f64::from(work.elements) * cycles / rates.ghz;
        let setup_ns = match work.kind {
            // With nothing to read, there is no access to start.
            VectorKind::Fill if engine == Engine::Dve => {
                return Time {
                    busy: self.issue_ns + elements_ns,
                    latency: rates.overhead_ns,
                };
            }
            VectorKind::Function => self.act_function_ns,
            _ => f64::from(work.pointers) * self.pointer_ns,
        };
        Time {
            busy: rates.overhead_ns + setup_ns + elements_ns,
            latency: rates.latency_ns,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{FieldRole, Instruction, OPCODES, assemble_line};

    fn instruction(line: &str) -> Instruction {
        Instruction::decode(&assemble_line(line).unwrap(), 0).unwrap()
    }

    fn duration(chip: &str, engine: Engine, line: &str) -> f64 {
        let chip = Chip::named(chip).unwrap();
        let Work::Compute(work) = instruction(line).op.work(chip) else {
            panic!("{line} computes nothing");
        };
        let time = chip.costs().compute(engine, &work);
        time.busy + time.latency
    }

    /// The figures are durations in public traces.
    #[test]
    fn single_instructions_take_what_they_took_on_chips() {
        let copy = "copy dst=sbuf(0,0)[512] dst_type=f32 src=psum(0,0)[512] src_type=f32";
        let reduce = "reduce dst=sbuf(0,0)[1] dst_type=f32 src=sbuf(0,4)[512] src_type=f32";
        let add = |n| {
            format!(
                "tensor_tensor dst=sbuf(0,0)[{n}] dst_type=f32 src0=sbuf(0,0)[{n}] src0_type=f32 \
                 src1=sbuf(0,0x4000)[{n}] src1_type=f32"
            )
        };
        for (modelled, traced) in [
            (duration("trn2", Engine::Act, copy), 585.0),
            (duration("trn2", Engine::Dve, reduce), 685.0),
            (duration("trn2", Engine::Dve, &add(1000)), 1200.0),
            (duration("trn1", Engine::Dve, &add(2000)), 3820.0),
        ] {
            let error = modelled / traced - 1.0;
            assert!(error.abs() < 0.12, "{modelled} against {traced}");
        }
    }

    #[test]
    fn no_instruction_passes_over_a_tile_for_nothing() {
        let mut tiles = 0;
        for opcode in OPCODES {
            for field in opcode.fields {
                let line = format!("{} {field}=sbuf(0,0)[4000]", opcode.name);
                // The other sides of these are counted by `columns`, or not used.
                let is_paced = opcode.engines != [Engine::Pe]
                    && (opcode.name, *field) != ("range_check", "dst");
                // A name may be any text.
                let is_tile = !["queue", "name", "set"].contains(field);
                if is_paced && is_tile && assemble_line(&line).is_ok() {
                    let ns = duration("trn3", opcode.engines[0], &line);
                    assert!(ns > 4000.0 / 4.0 / 1.2, "{line} takes {ns} ns");
                    tiles += 1;
                }
            }
        }
        assert!(tiles > 100, "only {tiles} tiles were tried");
    }

    #[test]
    fn operands_have_their_roles() {
        let line = "tensor_scalar dst=psum(0,0)[8,2:16] dst_type=f32 src=sbuf(0,64)[16] \
                    src_type=bf16 scalar0=sbuf(0,4) scalar1=2.0";
        let mut found = Vec::new();
        instruction(line).op.for_each_operand(&mut |operand| {
            found.push((operand.role, operand.element_bytes, operand.elements()));
        });
        let expected = [
            (FieldRole::Write, 4, 16),
            (FieldRole::Read, 2, 16),
            (FieldRole::Scalar, 4, 1),
        ];
        assert_eq!(found, expected);
    }
}
