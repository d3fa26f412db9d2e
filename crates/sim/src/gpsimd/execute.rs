//! Carries out a call, and tells the observer what it touched.

use std::io::Write;

use opentrn_neff::HbmWindow;
use opentrn_num::Element;
use opentrn_xtensa::{
    self as xtensa, Cause, Extent, Mapping, Sbuf, Stop, Storage, Tensor, Trace, Window,
};
use smallvec::smallvec;

use super::{Argument, Call, CoreAccess, CoreRace, Function, OperatorRun, Rows};
use crate::emulator::Emulator;
use crate::error::{Result, error};
use crate::memory::{ByteStream, Space};
use crate::observer::{Access, Flow, Memory};
use crate::variables::{REGIONS_PER_CORE, Span};
use crate::{Error, ErrorKind};

impl<'run> Emulator<'run, '_> {
    pub(crate) fn custom_call(&mut self, core: usize, call: &Call) -> Result {
        let Function { name, library, .. } = &call.function;
        let outputs = call.outputs.iter().map(|output| &output.span);
        let writable = call.windows.iter().filter(|(window, _)| window.writable);
        (outputs.chain(writable.map(|(_, span)| span)))
            .try_for_each(|span| self.prepare_write(span))?;
        let region = core * REGIONS_PER_CORE + Space::Sbuf as usize;
        let window = self.window(region, 0, self.machine.regions[region].len());
        let tensors = |arguments: &[Argument]| {
            arguments
                .iter()
                .map(|each| self.tensor(each))
                .collect::<Vec<_>>()
        };
        let mapping = |(window, span): &(HbmWindow, Span)| Mapping {
            window: self.window(span.region, span.stream.start, span.stream.run),
            address: window.address,
            writable: window.writable,
        };
        let request = xtensa::Call {
            operator: name,
            payloads: &call.payloads,
            windows: &call.windows.iter().map(mapping).collect::<Vec<_>>(),
            outputs: &tensors(&call.outputs),
            inputs: &tensors(&call.inputs),
            scratch: call.scratch.as_ref().map(|scratch| self.tensor(scratch)),
            sbuf: Sbuf {
                window,
                pitch: Space::Sbuf.stride(),
                partition_bytes: self.program.cores[core].chip.sbuf_bytes,
            },
            max_steps: self.host.options.max_steps,
            seed: self.host.options.schedule_seed,
            give_up: self.host.options.give_up,
            traced: self.host.observer.is_some(),
        };
        let outcome = library
            .call(&request)
            .map_err(|why| error!(Unsupported, "the operator {name:?}: {why}"))?;
        // Like the chip's, an operator's output must not stop the run if nobody reads it.
        let _ = std::io::stderr().write_all(outcome.printed.as_bytes());
        self.host.gpsimd_steps += outcome.steps.iter().sum::<u64>();
        if let Some(columns) = outcome.sbuf_written {
            let stream = ByteStream::contiguous(0, 0);
            self.prepare_write(&Span {
                region,
                stream,
                columns: Some((columns.start, columns.end)),
            })?;
        }
        if let Some(trace) = &outcome.trace {
            self.report_accesses(trace)?;
            let race = |race: &xtensa::Race| CoreRace {
                access: self.access(&race.extent, &[]),
                sides: race.touches.map(|each| CoreAccess {
                    core: each.core,
                    writes: each.write,
                    code: library.describe(each.core.into(), each.pc),
                }),
            };
            let cores = self.machine.cores.len();
            let arguments = call.outputs.iter().chain(&call.inputs);
            let run = OperatorRun {
                name,
                arguments: arguments
                    .map(|each| Access::of_span(&each.span, each.element, cores))
                    .collect(),
                steps: outcome.steps,
                races: trace.races.iter().map(race).collect(),
            };
            let place = self.host.running.place;
            self.tell(|observer| observer.operator_ran(place, &run));
        }
        outcome
            .stop
            .map_or(Ok(()), |stop| Err(stopped(name, &stop)))
    }

    fn window(&self, region: usize, start: usize, bytes: usize) -> Window<'run> {
        Window {
            bytes: self.machine.regions[region].lend(start, bytes),
            memory: region,
            start,
        }
    }

    fn tensor(&self, argument: &Argument) -> Tensor<Window<'run>> {
        let Argument {
            span,
            element,
            dtype,
            shape,
            rows,
        } = *argument;
        let storage = match rows {
            Some(Rows {
                partition,
                offset,
                count,
                elements,
            }) => Storage::Sbuf {
                partition,
                offset,
                partitions: count,
                row_elements: elements,
            },
            None => Storage::Hbm(self.window(span.region, span.stream.start, span.stream.run)),
        };
        Tensor {
            storage,
            dtype,
            element_bytes: element.bytes() as u32,
            elements: argument.elements() as u32,
            shape,
        }
    }

    fn access(&self, extent: &Extent, loops: &[(usize, isize)]) -> Access {
        Access::new(
            Memory::of_region(extent.memory, self.machine.cores.len()),
            Element::U8,
            extent.start,
            extent.bytes,
            loops,
        )
    }

    /// What an operator touches is known only once it has run. Any byte that it reads may steer it.
    fn report_accesses(&mut self, trace: &Trace) -> Result {
        let reads = self
            .strided(&trace.reads)
            .into_iter()
            .map(|read| self.effect(smallvec![(read, Flow::Address)], None));
        let writes = self
            .strided(&trace.writes)
            .into_iter()
            .map(|write| self.effect(smallvec![], Some(write)));
        let effects = reads.chain(writes).collect();
        self.watched(|_| effects, |_| Ok(()))
    }

    /// Joins extents of one size that lie evenly apart.
    fn strided(&self, mut extents: &[Extent]) -> Vec<Access> {
        let mut accesses = Vec::new();
        while let Some(first) = extents.first() {
            let step = extents
                .get(1)
                .map_or(0, |second| second.start.wrapping_sub(first.start));
            // A step from one partition to another must be a whole number of them.
            let pitch = Memory::of_region(first.memory, self.machine.cores.len())
                .pitch()
                .unwrap_or(usize::MAX);
            let fits = |&(n, each): &(usize, &Extent)| {
                *each
                    == Extent {
                        start: first.start.wrapping_add(step.wrapping_mul(n)),
                        ..*first
                    }
                    && (step.is_multiple_of(pitch) || each.start / pitch == first.start / pitch)
            };
            let count = extents.iter().enumerate().take_while(fits).count();
            accesses.push(self.access(first, &[(count, step as isize)]));
            extents = &extents[count..];
        }
        accesses
    }
}

fn stopped(name: &str, stop: &Stop) -> Error {
    let kind = match stop.cause {
        Cause::StepLimit | Cause::GivenUp => ErrorKind::StepLimit,
        cause if cause.is_unsupported() => ErrorKind::Unsupported,
        cause if cause.is_out_of_bounds() => ErrorKind::OutOfBounds,
        _ => {
            return Error::plain(
                ErrorKind::Illegal,
                format!("in the operator {name:?}, {stop}"),
            );
        }
    };
    Error::new(kind, format_args!("in the operator {name:?}, {stop}"))
}
