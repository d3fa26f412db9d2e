//! Carrying out transfers.

use super::{Scratch, load};
use crate::ErrorKind;
use crate::emulator::Emulator;
use crate::error::{Result, ensure};
use crate::memory::{Cursor, Region};
use crate::operation::{DmaWork, Operand, RangeCheck, Runs, Transfer, Window};
use crate::plan::{Recorder, Use, Work};
use crate::variables::{Span, Variables};

impl Window {
    /// Run `n`, without the loops.
    pub(super) fn nth(&self, n: usize, variables: &Variables) -> Result<Span> {
        let [inner, outer] = self.loops;
        let offset = (n % inner.count) as i64 * inner.step as i64
            + (n / inner.count) as i64 * outer.step as i64;
        variables.span(self.var, self.offset.saturating_add(offset), self.run, &[])
    }
}

impl<'run> Emulator<'run, '_> {
    fn cursor(&self, span: &Span) -> Cursor<'run> {
        Cursor::new(self.machine.regions[span.region], span.stream)
    }

    /// Reads a short span as one little-endian number.
    pub fn number(&mut self, span: &Span) -> u64 {
        let _ = self.watched(|emulator| emulator.effects_of_address(span), |_| Ok(()));
        self.settle(span, Use::Read);
        let mut bytes = [0; 8];
        self.cursor(span).copy_to(
            &mut Cursor::over(Region::exclusive(&mut bytes)),
            span.stream.bytes(),
        );
        u64::from_le_bytes(bytes)
    }

    pub fn dma(&mut self, core: usize, work: &DmaWork) -> Result {
        match work {
            _ if self.host.options.registers_only => Ok(()),
            DmaWork::Skipped => Ok(()),
            DmaWork::Direct(transfer) => self.transfer(transfer),
            DmaWork::GatherTranspose {
                indices,
                src,
                dst,
                skip,
            } => self.gather_transpose(core, [indices, src, dst], *skip),
            DmaWork::Indirect { .. } if self.plan_indirect(core, work)? => Ok(()),
            DmaWork::Indirect {
                count,
                src,
                dst,
                combine,
            } => (0..*count).try_for_each(|n| {
                match (
                    self.locate_run(core, &src.0, n)?,
                    self.locate_run(core, &dst.0, n)?,
                ) {
                    (Some(from), Some(to)) => {
                        self.transfer(&Transfer::between((from, src.1), (to, dst.1), *combine)?)
                    }
                    _ => Ok(()),
                }
            }),
        }
    }

    /// `None` for a run that is out of bounds and to be left out.
    fn locate_run(&mut self, core: usize, runs: &Runs, n: usize) -> Result<Option<Span>> {
        let variables = &self.program.cores[core].variables;
        match runs {
            Runs::Strided(window) => window.nth(n, variables).map(Some),
            Runs::Indexed {
                window,
                indices,
                skip,
            } => {
                let index = self.number(&indices.nth(n, variables)?) as i64;
                let offset = window
                    .offset
                    .saturating_add(index * window.loops[0].step as i64);
                match variables.span(window.var, offset, window.run, &[]) {
                    Err(error) if *skip && error.kind == ErrorKind::OutOfBounds => Ok(None),
                    span => span
                        .map(Some)
                        .map_err(|error| error.noting(format_args!("index {n} is {index}"))),
                }
            }
            Runs::Addressed { addresses, run } => {
                let (var, offset) =
                    variables.at_address(self.number(&addresses.nth(n, variables)?))?;
                variables.span(var, offset, *run, &[]).map(Some)
            }
        }
    }

    pub fn transfer(&mut self, transfer: &Transfer) -> Result {
        if self.host.options.registers_only {
            return Ok(());
        }
        self.watched(
            |emulator| emulator.effects_of_transfer(transfer),
            |emulator| emulator.carry_out(transfer),
        )
    }

    fn carry_out(&mut self, transfer: &Transfer) -> Result {
        if transfer.dst.span.stream.bytes() == 0 {
            return Ok(());
        }
        if let Some(plan) = &mut self.plan {
            let origin = plan.recorder().and_then(Recorder::take_origin);
            return self.plan_transfer(Work::Transfer(transfer.clone()), origin);
        }
        self.prepare_write(&transfer.dst.span)?;
        let narrowing = self.on_chip(0).narrowing();
        let region = |number: usize| self.machine.regions[number];
        match transfer.job(region) {
            Some(job) => self.host.team.run(job, &mut self.host.scratch),
            None => transfer.run(region, narrowing, &mut self.host.scratch),
        }
        Ok(())
    }

    pub(super) fn range_check(&mut self, core: usize, check: &RangeCheck) -> Result {
        let RangeCheck {
            addresses,
            base,
            size,
            partitions,
        } = *check;
        let chip = self.on_chip(core);
        let variables = &self.program.cores[core].variables;
        let width = addresses.len();
        ensure!(
            !addresses.element.is_float(),
            Illegal,
            "addresses are integers"
        );
        let Scratch { lanes, staging, .. } = &mut self.host.scratch;
        let mut operands = [Operand::View(addresses), base, size].into_iter();
        let [addresses, bases, sizes] = lanes.each_mut().map(|buffer| {
            let values = buffer.take::<i64>(partitions * width);
            load(
                &operands.next().expect("one for each buffer"),
                chip,
                0..partitions,
                width,
                values,
                staging,
            );
            &*values
        });
        for (n, ((address, &base), &size)) in addresses.iter().zip(bases).zip(sizes).enumerate() {
            let offset = address.wrapping_sub(base);
            let name = || {
                variables
                    .at_address(base as u64)
                    .map_or("?", |(var, _)| variables.name(var))
            };
            let inside = (0..size).contains(&offset);
            ensure!(
                inside,
                OutOfBounds,
                "partition {} computed byte {offset} of variable {:?}, outside the {size} \
                 that the program allows",
                n / width,
                name()
            );
        }
        Ok(())
    }
}
