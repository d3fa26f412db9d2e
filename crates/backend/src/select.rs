//! Gives each statement its engine, and expands those that need buffers of their own.

use std::collections::HashMap;

use opentrn_isa::Generation;

use crate::cost::cost;
use crate::ir::*;
use crate::offload::{Products, on_activation_engine};
use crate::program::Program;
use crate::verify::engine_needed;

/// How far back, in nanoseconds of work, an imbalance between the vector and activation engines is
/// remembered.
const BALANCE_WINDOW: i64 = 4000;

pub(crate) fn select(kernel: Kernel) -> Program {
    let count = kernel.statements.len();
    let mut selector = Selector {
        products: Products::of(&kernel),
        program: Program {
            kernel,
            order: Vec::with_capacity(count),
        },
        biases: HashMap::new(),
        pointers: HashMap::new(),
        vector_lead: 0,
    };
    (0..count).for_each(|index| selector.statement(index));
    selector.program
}

/// Loads start on the sync engine and stores on the pool engine, so that neither holds up the
/// other.
pub(crate) fn dma_engine(source: &Space) -> Engine {
    if source.on_chip() {
        Engine::Pool
    } else {
        Engine::Sp
    }
}

struct Selector {
    program: Program,
    products: Products,
    /// The columns that hold constants, since the last control statement.
    biases: HashMap<Word, View>,
    pointers: HashMap<BufferId, View>,
    /// How much more work the vector engine has had lately than the activation engine.
    vector_lead: i64,
}

impl Selector {
    fn statement(&mut self, index: usize) {
        self.balance(index);
        let engine = self.engine(&self.program.kernel.statements[index]);
        let trn1 = self.program.kernel.chip.generation == Generation::Trn1;
        let kernel = &self.program.kernel;
        let work = || i64::from(cost(kernel, &kernel.statements[index].op, engine).engine);
        self.vector_lead = match engine {
            Engine::Dve => (self.vector_lead + work()).min(BALANCE_WINDOW),
            Engine::Act => (self.vector_lead - work()).max(-BALANCE_WINDOW),
            _ => self.vector_lead,
        };
        let statement = &mut self.program.kernel.statements[index];
        let origin = statement.origin;
        statement.engine = Some(engine).filter(|_| !statement.op.is_control());
        match statement.op {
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
                return self.indirect(dst, table, indices, step, origin, load);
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
                return self.indirect(src, table, indices, step, origin, store);
            }
            Op::Copy { dst, src } if engine == Engine::Act && trn1 => {
                statement.op = Op::Activate {
                    function: Function::Copy,
                    dst,
                    src,
                    scale: 1.0.into(),
                    bias: 0.0.into(),
                };
            }
            Op::Activate { .. } | Op::ActivateSum { .. } | Op::ActivateAccumulate { .. } => {
                self.activation(index)
            }
            _ if statement.op.is_control() => self.biases.clear(),
            _ => {}
        }
        self.program.order.push(index as u32);
    }

    /// Hands a statement to the activation engine if that would be through with it sooner than the
    /// vector engine.
    fn balance(&mut self, index: usize) {
        let kernel = &self.program.kernel;
        let statement = &self.program.kernel.statements[index];
        if statement.engine.is_some() || self.vector_lead <= 0 {
            return;
        }
        let Some(op) = on_activation_engine(kernel, &self.products, &statement.op) else {
            return;
        };
        let [usual, other] = [(&statement.op, Engine::Dve), (&op, Engine::Act)]
            .map(|(op, on)| cost(kernel, op, on).engine);
        if i64::from(other) < self.vector_lead + i64::from(usual) {
            let statement = &mut self.program.kernel.statements[index];
            (statement.op, statement.engine) = (op, Some(Engine::Act));
        }
    }

    fn engine(&self, statement: &Statement) -> Engine {
        let kernel = &self.program.kernel;
        match (&statement.op, statement.engine) {
            (Op::Dma { src, .. } | Op::DynamicDma { src, .. }, None) => {
                dma_engine(kernel.space(src))
            }
            (op, _) => engine_needed(op).unwrap_or(statement.runs_on()),
        }
    }

    /// `copy` takes its bias as an immediate, and every other function from a column.
    fn activation(&mut self, index: usize) {
        let Statement { mut op, origin, .. } = self.program.kernel.statements[index].clone();
        let (Op::Activate {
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
        }) = &mut op
        else {
            return;
        };
        match (*function, *bias) {
            (Function::Copy | Function::Identity, Scalar::Immediate(_)) => {
                *function = Function::Copy
            }
            (Function::Copy, Scalar::Column(_)) => *function = Function::Identity,
            (_, Scalar::Immediate(bits)) => {
                let program = &mut self.program;
                let column = self.biases.entry(bits).or_insert_with(|| {
                    let dst =
                        program.add_buffer(Space::Sbuf, Dtype::F32, Chip::PARTITIONS as u32, 4);
                    program.push(Engine::Dve, Op::Memset { dst, bits }, origin);
                    dst
                });
                *bias = column
                    .rows(src.first_partition.into(), src.partitions.into())
                    .column(0)
                    .into();
            }
            _ => {}
        }
        self.program.kernel.statements[index].op = op;
    }

    /// Turns indices into device addresses, then moves one column of runs at a time, as the
    /// vendor's programs do.
    fn indirect(
        &mut self,
        data: View,
        table: View,
        indices: View,
        step: u32,
        origin: OriginId,
        op: impl Fn(View, View) -> Op,
    ) {
        let program = &mut self.program;
        let rows = u32::from(indices.partitions);
        let count = indices.elements();
        let tile = |program: &mut Program, dtype, elements: u64| {
            program.add_buffer(Space::Sbuf, dtype, rows, elements * bytes_of(dtype))
        };
        let pointer = *(self.pointers.entry(table.buffer))
            .or_insert_with(|| program.add_buffer(Space::Pointer(table.buffer), Dtype::U64, 1, 8));
        let mut base = tile(program, Dtype::U64, 1);
        program.push(
            Engine::Sp,
            Op::Dma {
                dst: base.into(),
                src: pointer.region(0, [Dim::new(rows, 0)]),
            },
            origin,
        );
        let mut add_to_base = |program: &mut Program, src: View, scale: i32| {
            let dst = tile(program, Dtype::U64, src.elements());
            program.push(
                Engine::Pool,
                Op::IntegerAffine {
                    dst,
                    src,
                    scale,
                    bias: base.column(0).into(),
                },
                origin,
            );
            base = dst;
            dst
        };
        for (part, scale) in [(table.offset >> 30, 1 << 30), (table.offset % (1 << 30), 1)] {
            if part != 0 {
                let offset = tile(program, Dtype::I32, 1);
                program.push(
                    Engine::Dve,
                    Op::Memset {
                        dst: offset,
                        bits: Word(part as u32),
                    },
                    origin,
                );
                add_to_base(program, offset, scale);
            }
        }
        let addresses = add_to_base(
            program,
            indices,
            (u64::from(step) * bytes_of(table.dtype)) as i32,
        );
        let run = data.elements() / count;
        for column in 0..count {
            program.push(
                Engine::Pool,
                op(data.run(column * run, run as u32), addresses.run(column, 1)),
                origin,
            );
        }
    }
}
