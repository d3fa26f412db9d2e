//! Gives each statement its engine, and expands those that need buffers of their own.
//!
//! An operation goes to its usual engine, but for work that the Scalar Engine
//! [can take over](crate::offload) while the Vector Engine is behind. Afterwards there is no
//! `gather` or `scatter`, each activation has its bias in the form that its instruction takes, and
//! the barriers are numbered.

use std::collections::HashMap;

use index_vec::{IndexVec, index_vec};
use opentrn_isa::Generation;

use crate::cost::{Cost, cost};
use crate::ir::*;
use crate::offload::{Products, on_activation_engine};
use crate::program::KernelProgram;
use crate::verify::engine_needed;

/// How far back, in nanoseconds of work, an imbalance between the Vector and Scalar Engines is
/// remembered: about the eight copies that empty PSUM, since older work cannot overlap new.
const BALANCE_WINDOW: i64 = 4000;

/// The costs of the statements that it had to price.
pub(crate) type KnownCosts = IndexVec<StatementId, Option<Cost>>;

pub(crate) fn select(program: &mut KernelProgram) -> KnownCosts {
    let products = Products::of(program);
    let order = Vec::with_capacity(program.order.len());
    let order = std::mem::replace(&mut program.order, order);
    let mut selector = Selector {
        program,
        products,
        costs: index_vec![None; order.len()],
        biases: HashMap::new(),
        pointers: HashMap::new(),
        vector_lead: 0,
        loops: 0,
        barriers: 0,
    };
    order.into_iter().for_each(|id| selector.statement(id));
    selector.costs
}

/// Loads start on the Sync Engine and stores on GpSimd, so that neither holds up the other.
pub(crate) fn dma_engine(source: &Space) -> Engine {
    if source.on_chip() {
        Engine::Pool
    } else {
        Engine::Sp
    }
}

struct Selector<'a, 'k> {
    program: &'a mut KernelProgram<'k>,
    products: Products,
    costs: KnownCosts,
    /// The columns that hold constants, since the last control statement.
    biases: HashMap<Word, View>,
    pointers: HashMap<BufferId, View>,
    /// How much more work the Vector Engine has had lately than the Scalar Engine.
    vector_lead: i64,
    /// How many of each there have been.
    loops: u32,
    barriers: u32,
}

fn activation_parts(op: &mut Op) -> Option<(&mut Function, &mut Scalar)> {
    match op {
        Op::Activate { function, bias, .. }
        | Op::ActivateSum { function, bias, .. }
        | Op::ActivateAccumulate { function, bias, .. } => Some((function, bias)),
        _ => None,
    }
}

impl Selector<'_, '_> {
    fn statement(&mut self, id: StatementId) {
        let op = &self.program.statement(id).op;
        if op.is_control() {
            self.loops += u32::from(matches!(op, Op::Loop {}));
            self.biases.clear();
            return self.program.order.push(id);
        }
        let engine = self.engine(id);
        self.program.set_engine(id, engine);
        let is_trn1 = self.program.kernel.chip.generation == Generation::Trn1;
        match self.program.statement(id).op {
            Op::Gather {
                dst,
                table,
                indices,
                step,
            } => {
                let load = |dst, addresses| Op::IndirectLoad {
                    dst,
                    table,
                    addresses,
                };
                self.indirect(id, [dst, table, indices], step, load);
            }
            Op::Scatter {
                table,
                src,
                indices,
                step,
            } => {
                let store = |src, addresses| Op::IndirectStore {
                    table,
                    src,
                    addresses,
                };
                self.indirect(id, [src, table, indices], step, store);
            }
            Op::Copy { dst, src } if engine == Engine::Act && is_trn1 => {
                *self.program.op_mut(id) = Op::Activate {
                    function: Function::Copy,
                    dst,
                    src,
                    scale: 1.0.into(),
                    bias: 0.0.into(),
                };
            }
            Op::Activate {
                function,
                src,
                bias,
                ..
            }
            | Op::ActivateSum {
                function,
                src,
                bias,
                ..
            }
            | Op::ActivateAccumulate {
                function,
                src,
                bias,
                ..
            } => self.activation(id, function, src, bias),
            Op::CoreBarrier { .. } => {
                if let Op::CoreBarrier { id: number, .. } = self.program.op_mut(id) {
                    *number = self.barriers;
                }
                self.barriers += 1;
            }
            _ => {}
        }
        self.program.order.push(id);
    }

    /// Hands a statement to the Scalar Engine if that would be through with it sooner than the
    /// Vector Engine.
    fn engine(&mut self, id: StatementId) -> Engine {
        let kernel = &self.program.kernel;
        let statement = self.program.statement(id);
        let usual = match (&statement.op, statement.engine) {
            (Op::Dma { src, .. } | Op::DynamicDma { src, .. }, None) => {
                dma_engine(kernel.space(src))
            }
            (op, _) => engine_needed(op).unwrap_or(statement.runs_on()),
        };
        if !matches!(usual, Engine::Dve | Engine::Act) {
            return usual;
        }
        let usual_cost = *self.costs[id].insert(cost(kernel, &statement.op, usual));
        let usual_work = i64::from(usual_cost.engine);
        if statement.engine.is_none()
            && self.vector_lead > 0
            && let Some(op) = on_activation_engine(kernel, &self.products, &statement.op)
            && let other_cost = cost(kernel, &op, Engine::Act)
            && let other_work = i64::from(other_cost.engine)
            && other_work < self.vector_lead + usual_work
        {
            self.costs[id] = Some(other_cost);
            if op != statement.op {
                *self.program.op_mut(id) = op;
            }
            self.vector_lead = (self.vector_lead - other_work).max(-BALANCE_WINDOW);
            return Engine::Act;
        }
        self.vector_lead = match usual {
            Engine::Dve => (self.vector_lead + usual_work).min(BALANCE_WINDOW),
            _ => (self.vector_lead - usual_work).max(-BALANCE_WINDOW),
        };
        usual
    }

    fn tile(&mut self, dtype: Dtype, partitions: u32, elements: u64) -> View {
        let buffer = Buffer {
            loops_before: self.loops,
            ..Buffer::new(Space::Sbuf, partitions, elements * bytes_of(dtype))
        };
        self.program.kernel.add_buffer(buffer, dtype)
    }

    /// `copy` takes its bias as an immediate, and every other function from a column.
    fn activation(&mut self, id: StatementId, function: Function, src: View, bias: Scalar) {
        let wanted = match (function, bias) {
            (Function::Copy | Function::Identity, Scalar::Immediate(_)) => (Function::Copy, bias),
            (Function::Copy, Scalar::Column(_)) => (Function::Identity, bias),
            (_, Scalar::Column(_)) => (function, bias),
            (_, Scalar::Immediate(bits)) => {
                let column = self.column_of(bits, self.program.statement(id).origin);
                let column = column.rows(src.first_partition.into(), src.partitions.into());
                (function, column.column(0).into())
            }
        };
        if wanted != (function, bias)
            && let Some((function, bias)) = activation_parts(self.program.op_mut(id))
        {
            (*function, *bias) = wanted;
        }
    }

    fn column_of(&mut self, bits: Word, origin: OriginId) -> View {
        if let Some(&known) = self.biases.get(&bits) {
            return known;
        }
        let dst = self.tile(Dtype::F32, Chip::PARTITIONS as u32, 1);
        (self.program).push(Engine::Dve, Op::Memset { dst, bits }, origin);
        self.biases.insert(bits, dst);
        dst
    }

    /// `src * scale + base`, in 64 bits.
    fn add_to(&mut self, base: View, src: View, scale: i32, origin: OriginId) -> View {
        let dst = self.tile(Dtype::U64, base.partitions.into(), src.elements());
        let op = Op::IntegerAffine {
            dst,
            src,
            scale,
            bias: base.column(0).into(),
        };
        self.program.push(Engine::Pool, op, origin);
        dst
    }

    /// Turns indices into device addresses, then moves one column of runs at a time, as the
    /// vendor's programs do. The statement itself becomes the last of these transfers.
    fn indirect(
        &mut self,
        id: StatementId,
        [data, table, indices]: [View; 3],
        step: u32,
        transfer: impl Fn(View, View) -> Op,
    ) {
        let origin = self.program.statement(id).origin;
        let rows = u32::from(indices.partitions);
        let kernel = &mut self.program.kernel;
        let pointer = *self.pointers.entry(table.buffer).or_insert_with(|| {
            kernel.add_buffer(Buffer::new(Space::Pointer(table.buffer), 1, 8), Dtype::U64)
        });
        let mut base = self.tile(Dtype::U64, rows, 1);
        let load = Op::Dma {
            dst: base.into(),
            src: pointer.region(0, [Dim::new(rows, 0)]),
        };
        self.program.push(Engine::Sp, load, origin);
        // The table's offset may not fit an i32, so it is added in two parts.
        for (part, scale) in [(table.offset >> 30, 1 << 30), (table.offset % (1 << 30), 1)] {
            if part != 0 {
                let dst = self.tile(Dtype::I32, rows, 1);
                let bits = Word(part as u32);
                (self.program).push(Engine::Dve, Op::Memset { dst, bits }, origin);
                base = self.add_to(base, dst, scale, origin);
            }
        }
        let scale = (u64::from(step) * bytes_of(table.dtype)) as i32;
        let addresses = self.add_to(base, indices, scale, origin);
        let count = indices.elements();
        let run = data.elements() / count;
        let column = |n: u64| transfer(data.run(n * run, run as u32), addresses.run(n, 1));
        (0..count - 1).for_each(|n| self.program.push(Engine::Pool, column(n), origin));
        *self.program.op_mut(id) = column(count - 1);
    }
}
