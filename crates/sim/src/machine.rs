//! The state of a run, and the effect of each operation on it.

use std::cell::OnceCell;
use std::ops::Range;

use opentrn_isa::Engine;
use opentrn_num::simd::Simd;
use opentrn_tensors::poison::HugePages;

use crate::Place;
use crate::decode::{Decoder, Table};
use crate::error::{Result, error};
use crate::evidence::Reliance;
use crate::execute::{Array, Job, Scratch};
use crate::memory::{Cursor, OnChip, Region, Space, Storage, View};
use crate::observer::{Observer, Queue};
use crate::operation::{Compute, Kernel, Operation, Registers};
use crate::program::{Options, Program, zeroed};
use crate::rounding::Roundings;
use crate::schedule::Call;
use crate::team::Team;
use crate::variables::{REGIONS_PER_CORE, Span};

pub(crate) struct Core {
    pub array: Array,
    /// The loaded set of activation functions.
    tables: usize,
    pub selectors: [u8; 32],
    /// For each PSUM bank, the partitions in which a matmul has begun a sum.
    pub begun: [u128; 8],
    /// The bytes of a partition that may have been written, for SBUF and for PSUM.
    pub used: [Used; 2],
    roundings: Roundings,
}

/// A bit for each KiB of a partition.
#[derive(Clone, Copy, Default)]
pub(crate) struct Used([u128; 2]);

impl Used {
    const GRANULE: usize = 1024;

    fn mark(&mut self, bytes: &Range<u32>) {
        let first = bytes.start / Self::GRANULE as u32;
        let end = bytes.end.div_ceil(Self::GRANULE as u32);
        for (word, base) in self.0.iter_mut().zip([0, 128]) {
            *word |= u128::MAX.unbounded_shl(first.saturating_sub(base))
                & !u128::MAX.unbounded_shl(end.saturating_sub(base));
        }
    }

    pub fn ranges(self) -> impl Iterator<Item = Range<usize>> {
        (0..256)
            .filter(move |n| self.0[n / 128] >> (n % 128) & 1 == 1)
            .map(|n| n * Self::GRANULE..(n + 1) * Self::GRANULE)
    }
}

pub(crate) struct Machine<'run, 'scope> {
    pub program: &'run Program,
    pub options: &'run Options<'run>,
    pub simd: Simd,
    /// The instructions that custom operators have executed.
    pub gpsimd_steps: u64,
    pub regions: Vec<Region<'run>>,
    /// For each region of HBM, what a write must provide first.
    pub pages: &'run [Option<HugePages<'run>>],
    /// For each region, room for a private copy in case a program writes to an input or a constant.
    pub copies: &'run [OnceCell<Storage>],
    pub cores: Vec<Core>,
    pub team: Team<'run, 'scope>,
    pub scratch: Scratch,
    pub registers_only: bool,
    pub observer: Option<&'run mut dyn Observer>,
    /// The instruction, and for DMA the queue, to which an observer puts down what happens.
    pub running: (Place, Option<Queue>),
}

impl Core {
    pub fn new() -> Core {
        Core {
            array: Array::new(),
            tables: 0,
            selectors: [0; 32],
            begun: [0; 8],
            used: Default::default(),
            roundings: Roundings::default(),
        }
    }

    fn note_write(&mut self, space: Space, bytes: Range<u32>) {
        if let Some(used) = self.used.get_mut(space as usize) {
            used.mark(&bytes);
        }
        if space == Space::Sbuf {
            self.array.invalidate(bytes);
        }
    }
}

impl<'run> Machine<'run, '_> {
    pub fn on_chip(&self, core: usize) -> OnChip<'run> {
        OnChip {
            regions: std::array::from_fn(|space| self.regions[core * REGIONS_PER_CORE + space]),
            simd: self.simd,
            noise: None,
            saturates_fp8: self.program.saturates_fp8,
        }
    }

    #[inline]
    pub fn tell(&mut self, event: impl FnOnce(&mut dyn Observer)) {
        if let Some(observer) = &mut self.observer {
            event(*observer);
        }
    }

    pub fn note_write(&mut self, core: usize, dst: &View) {
        let bytes = dst.extent();
        self.cores[core].note_write(dst.space, bytes.start as u32..bytes.end as u32);
    }

    pub fn prepare_write(&mut self, span: &Span) -> Result {
        if let Some((start, end)) = span.columns {
            self.cores[span.region / REGIONS_PER_CORE].note_write(Space::Sbuf, start..end);
        }
        if let Some(pages) = self.pages[span.region]
            .as_ref()
            .filter(|pages| !pages.are_provided(span.stream.hull()))
        {
            span.stream
                .for_each_run(|at| pages.provide(at..at + span.stream.run));
        }
        let region = self.regions[span.region];
        if !region.is_writable() {
            let storage = zeroed(region.len(), true)?;
            let copy = self.copies[span.region].get_or_init(|| storage).region();
            Cursor::over(region).copy_to(&mut Cursor::over(copy), region.len());
            self.regions[span.region] = copy;
        }
        Ok(())
    }

    /// A function of the loaded set.
    pub fn table(&self, core: usize, function: u8) -> Result<&'run Table> {
        let set = self.cores[core].tables;
        let found = self.program.cores[core]
            .tables
            .get(set)
            .and_then(|set| set.iter().find(|table| table.id == function));
        found.ok_or_else(|| {
            error!(
                Illegal,
                "activation table set {set} has no function {function}"
            )
        })
    }

    pub fn compute(&mut self, core: usize, compute: &Compute) -> Result {
        let selectors = self.cores[core].selectors;
        let table = match compute.kernel {
            Kernel::Activate { function, .. } => Some(self.table(core, function)?),
            _ => None,
        };
        self.note_write(core, &compute.dst);
        let stream = self
            .options
            .stochastic_rounding
            .filter(|_| compute.dst.element.is_narrow_float());
        let noise = stream.map(|stream| self.cores[core].roundings.next(stream, &compute.dst));
        let job = Job::Compute {
            compute: *compute,
            chip: OnChip {
                noise,
                ..self.on_chip(core)
            },
            table,
            selectors,
        };
        self.team.run(job, &mut self.scratch);
        Ok(())
    }

    /// Runs `user` on an operation, decoded again first if it has operands in registers.
    pub fn resolved<R>(
        program: &Program,
        (core, engine, call): (usize, Engine, Call),
        index: u32,
        registers: &mut Registers,
        user: impl FnOnce(&Operation, &mut Registers) -> Result<R>,
    ) -> Result<R> {
        let code = &program.cores[core];
        match &code.operations[index as usize] {
            Operation::Late(late) => {
                let relies = Reliance::default();
                let decoder = Decoder {
                    arguments: call.arguments,
                    ..code.decoder(engine, registers, &relies)
                };
                let operation = decoder.operation(&late.0.op, late.1.as_ref())?;
                user(&operation, registers)
            }
            Operation::Fault(fault) => Err(fault.clone()),
            operation => user(operation, registers),
        }
    }

    /// Carries out what needs no semaphore. `shared` is the operation's index, if several
    /// instructions have it.
    pub fn execute(
        &mut self,
        core: usize,
        operation: &Operation,
        shared: Option<u32>,
        registers: &mut Registers,
    ) -> Result {
        if self.registers_only
            && !matches!(
                operation,
                Operation::SetRegisters { .. } | Operation::Alu(_)
            )
        {
            return Ok(());
        }
        self.watched(
            |machine| machine.effects_of(operation),
            |machine| machine.apply(core, operation, shared, registers),
        )
    }

    fn apply(
        &mut self,
        core: usize,
        operation: &Operation,
        shared: Option<u32>,
        registers: &mut Registers,
    ) -> Result {
        match operation {
            Operation::Compute(compute) => self.compute(core, compute)?,
            Operation::LoadWeights(load) => self.load_weights(core, load, shared)?,
            Operation::Matmul(matmul) => self.matmul(core, matmul)?,
            Operation::LoadTables(set) => self.cores[core].tables = *set,
            Operation::LoadSelectors(selectors) => self.cores[core].selectors = *selectors,
            Operation::Dma(dma) => self.dma(core, &dma.work)?,
            Operation::RangeCheck {
                addresses,
                base,
                size,
                partitions,
            } => {
                self.range_check(core, addresses, [base, size], *partitions)?;
            }
            Operation::SetRegisters {
                targets,
                values,
                count,
            } => {
                let values = values.map(|input| input.value(registers) as u32);
                targets
                    .iter()
                    .zip(values)
                    .take(*count)
                    .for_each(|(target, value)| registers[usize::from(target.0)] = value);
            }
            Operation::Custom(call) => self.custom_call(core, call)?,
            Operation::Sequence(parts) => self.sequence(core, parts, registers)?,
            Operation::Alu(alu) => drop(alu.execute(registers)),
            Operation::Exchange {
                span,
                element,
                data,
                direction,
            } => self.exchange(span, *element, data, *direction, registers)?,
            Operation::Nothing
            | Operation::ClearSemaphores { .. }
            | Operation::Late(_)
            | Operation::Fault(_) => {}
        }
        Ok(())
    }
}
