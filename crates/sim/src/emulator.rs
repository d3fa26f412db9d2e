//! The effect of each operation: a program, the chip that it changes, and the host that does it.

use std::ops::Range;

use opentrn_isa::Engine;
use opentrn_tensors::poison::HUGE_PAGE;

use crate::decode::Decoder;
use crate::error::{Result, error};
use crate::evidence::Reliance;
use crate::execute::Question;
use crate::host::{Host, zeroed};
use crate::machine::Machine;
use crate::memory::{Cursor, OnChip, Space, View};
use crate::observer::Observer;
use crate::operation::{Computation, Compute, Operation, Registers};
use crate::plan::{Computing, Plan, Recorder, Use, Work};
use crate::program::{Program, TableId};
use crate::schedule::Call;
use crate::variables::{REGIONS_PER_CORE, Span};

pub(crate) struct Emulator<'run, 'scope> {
    pub program: &'run Program,
    pub machine: Machine<'run>,
    pub host: Host<'run, 'scope>,
    /// Takes the work on memory, unless this is the reference.
    pub plan: Option<Plan<'run, 'scope>>,
}

impl<'run> Emulator<'run, '_> {
    pub fn on_chip(&self, core: usize) -> OnChip<'run> {
        OnChip {
            regions: std::array::from_fn(|space| {
                self.machine.regions[core * REGIONS_PER_CORE + space]
            }),
            simd: self.host.simd,
            noise: None,
            saturates_fp8: self.program.saturates_fp8,
        }
    }

    #[inline]
    pub fn tell(&mut self, event: impl FnOnce(&mut dyn Observer)) {
        if let Some(observer) = &mut self.host.observer {
            event(*observer);
        }
    }

    /// Tells the recorder, if the run has one.
    #[inline]
    pub fn record(&mut self, event: impl FnOnce(&mut Recorder)) {
        if let Some(recorder) = self.plan.as_mut().and_then(Plan::recorder) {
            event(recorder);
        }
    }

    /// Comes before each write that is an engine's.
    pub fn note_write(&mut self, core: usize, dst: &View) -> Result {
        let bytes = dst.extent();
        self.note_columns(core, dst.space, bytes.start as u32..bytes.end as u32)
    }

    fn note_columns(&mut self, core: usize, space: Space, bytes: Range<u32>) -> Result {
        if space == Space::Sbuf {
            self.save_weights(core, &bytes)?;
        }
        self.host.cores[core].note_write(space, bytes);
        Ok(())
    }

    /// Comes before each write that is not an engine's.
    pub fn prepare_write(&mut self, span: &Span) -> Result {
        if let Some((start, end)) = span.columns {
            self.note_columns(span.region / REGIONS_PER_CORE, Space::Sbuf, start..end)?;
        }
        self.provide(span);
        let region = self.machine.regions[span.region];
        if span.columns.is_none() && region.len() >= HUGE_PAGE {
            self.record(|recorder| recorder.write(span));
        }
        if !region.is_writable() {
            let storage = zeroed(region.len(), true)?;
            let copy = self.host.copies[span.region]
                .get_or_init(|| storage)
                .region();
            Cursor::over(region).copy_to(&mut Cursor::over(copy), region.len());
            self.machine.regions[span.region] = copy;
            if let Some(plan) = &mut self.plan {
                plan.set_regions(&self.machine.regions);
            }
        }
        Ok(())
    }

    /// Readies the pages of HBM that a write is about to reach.
    #[inline]
    pub fn provide(&self, span: &Span) {
        if let Some(pages) = self.host.pages[span.region]
            .as_ref()
            .filter(|pages| !pages.are_provided(span.stream.hull()))
        {
            span.stream
                .for_each_run(|at| pages.provide(at..at + span.stream.run));
        }
    }

    /// Comes before each use of memory that is neither [`Work`] nor a [`Question`].
    #[inline]
    pub fn settle(&mut self, span: &Span, usage: Use) {
        if let Some(plan) = &mut self.plan {
            plan.settle_span(span, usage);
        }
    }

    /// Does what may touch any byte, as the reference does it.
    fn unplanned(&mut self, work: impl FnOnce(&mut Self) -> Result) -> Result {
        let Some(mut plan) = self.plan.take() else {
            return work(self);
        };
        plan.settle_all();
        let outcome = work(self);
        plan.set_regions(&self.machine.regions);
        self.plan = Some(plan);
        outcome
    }

    /// A function of the loaded set.
    pub fn table(&self, core: usize, function: u8) -> Result<TableId> {
        let set = self.machine.cores[core].tables;
        let tables = self.program.cores[core].tables.get(set);
        let found = tables.and_then(|set| set.iter().position(|table| table.id == function));
        let id = |position: usize| TableId {
            core: core as u8,
            position: position as u16,
            set: set as u32,
        };
        found.map(id).ok_or_else(|| {
            error!(
                Illegal,
                "activation table set {set} has no function {function}"
            )
        })
    }

    pub fn compute(&mut self, core: usize, compute: &Compute) -> Result {
        let selectors = self.machine.cores[core].selectors;
        let table = match compute.computation {
            Computation::Activate { function, .. } => Some(self.table(core, function)?),
            _ => None,
        };
        self.note_write(core, &compute.dst)?;
        let stream = self
            .host
            .options
            .stochastic_rounding
            .filter(|_| compute.dst.element.is_narrow_float());
        let noise = stream.map(|stream| {
            self.machine.cores[core]
                .roundings
                .next(stream, &compute.dst)
        });
        let computing = Computing {
            core,
            compute: *compute,
            noise,
            table,
            selectors,
        };
        match &mut self.plan {
            Some(plan) => plan.add(Work::Compute(computing)),
            None => {
                let job = computing.job(self.on_chip(core), self.program);
                self.host.team.run(job, &mut self.host.scratch);
            }
        }
        Ok(())
    }

    /// Runs `user` on an operation, decoded again first if it has operands in registers. `user`
    /// also gets a bit for each of those.
    pub fn resolved<R>(
        program: &Program,
        (core, engine, call): (usize, Engine, Call),
        index: u32,
        registers: &mut Registers,
        user: impl FnOnce(&Operation, u64, &mut Registers) -> Result<R>,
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
                let read = decoder.registers_read.get();
                user(&operation, read, registers)
            }
            Operation::Fault(fault) => Err(fault.clone()),
            operation => user(operation, 0, registers),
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
        if self.host.options.registers_only
            && !matches!(
                operation,
                Operation::SetRegisters { .. } | Operation::Alu(_)
            )
        {
            return Ok(());
        }
        self.watched(
            |emulator| emulator.effects_of(operation),
            |emulator| emulator.apply(core, operation, shared, registers),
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
            Operation::MatmulMx(compute, opening) => self.sum(core, *compute, *opening)?,
            Operation::LoadTables(set) => self.machine.cores[core].tables = *set,
            Operation::LoadSelectors(selectors) => self.machine.cores[core].selectors = *selectors,
            Operation::Dma(dma) => self.dma(core, &dma.work)?,
            &Operation::RangeCheck(check) => _ = self.look(&Question::InRange { core, check })?,
            Operation::SetRegisters {
                targets,
                values,
                count,
            } => self.set_registers(&targets[..*count], values, registers),
            Operation::Custom(call) => {
                // Only its run shows which bytes of SBUF it writes.
                self.save_weights(core, &(0..u32::MAX))?;
                self.unplanned(|emulator| emulator.custom_call(core, call))?;
            }
            Operation::Sequence(parts) => self.sequence(core, parts, registers)?,
            Operation::Alu(alu) => self.alu(alu, registers),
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
