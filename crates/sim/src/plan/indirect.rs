//! An indirect transfer as one piece of work, with all its indices read first.
//!
//! The reference reads an index, moves a run, and goes on to the next. That is the same unless a
//! run fails, overwrites an index, or lies in another memory than the first. Such a transfer is
//! left to the reference's own steps.

use super::Plan;
use super::footprint::Use;
use super::work::{self, Work};
use crate::emulator::Emulator;
use crate::memory::{ByteStream, Cursor, Region};
use crate::operation::{DmaWork, Runs, Transfer, Window};
use crate::variables::{Span, Variables};

/// For each run of one side, its region and its start. `None` if it is skipped.
type Starts = Vec<Option<(usize, usize)>>;

impl Window {
    fn whole(&self, variables: &Variables) -> Option<Span> {
        (variables.span(self.var, self.offset, self.run, &self.loops)).ok()
    }
}

impl Runs {
    fn run(&self) -> usize {
        match self {
            Runs::Strided(window) | Runs::Indexed { window, .. } => window.run,
            Runs::Addressed { run, .. } => *run,
        }
    }

    /// The indices or the addresses.
    fn list(&self) -> Option<&Window> {
        match self {
            Runs::Strided(_) => None,
            Runs::Indexed { indices, .. } => Some(indices),
            Runs::Addressed { addresses, .. } => Some(addresses),
        }
    }
}

impl Plan<'_, '_> {
    fn numbers(&mut self, list: &Window, variables: &Variables) -> Option<Vec<u64>> {
        let span = list.whole(variables)?;
        self.settle_span(&span, Use::Read);
        let mut bytes = vec![0; span.stream.bytes()];
        let mut sink = Cursor::over(Region::exclusive(&mut bytes));
        Cursor::new(self.site.region(span.region), span.stream)
            .copy_to(&mut sink, span.stream.bytes());
        let number = |bytes: &[u8]| match bytes.first_chunk() {
            Some(&word) => u64::from_le_bytes(word),
            None => bytemuck::pod_read_unaligned::<u32>(bytes).into(),
        };
        Some(bytes.chunks(list.run).map(number).collect())
    }

    fn starts(&mut self, runs: &Runs, count: usize, variables: &Variables) -> Option<Starts> {
        let mut starts = Starts::with_capacity(count);
        let numbers = match runs.list() {
            Some(list) => self.numbers(list, variables)?,
            None => Vec::new(),
        };
        match runs {
            Runs::Strided(window) => {
                let Span { region, stream, .. } = window.whole(variables)?;
                stream.for_each_run(|at| {
                    let merged = (at..at + stream.run).step_by(window.run);
                    starts.extend(merged.map(|start| Some((region, start))));
                });
            }
            Runs::Indexed { window, skip, .. } => {
                for &index in numbers.get(..count)? {
                    let distance = index as i64 * window.loops[0].step as i64;
                    let offset = window.offset.saturating_add(distance);
                    let start = variables.run_in_hbm(window.var, offset, window.run)?;
                    starts.push((start.is_some() || *skip).then_some(start)?);
                }
            }
            Runs::Addressed { run, .. } => {
                for &address in &numbers {
                    let (var, offset) = variables.at_address(address).ok()?;
                    starts.push(Some(variables.run_in_hbm(var, offset, *run)??));
                }
            }
        }
        Some(starts)
    }

    fn runs(&mut self, dma: &DmaWork, variables: &Variables) -> Option<work::Runs> {
        let &DmaWork::Indirect {
            count,
            src: (ref src, src_element),
            dst: (ref dst, dst_element),
            combine,
        } = dma
        else {
            return None;
        };
        if count == 0 || src.run() == 0 || dst.run() == 0 {
            return None;
        }
        let read = self.starts(src, count, variables)?;
        let written = self.starts(dst, count, variables)?;
        let mut pairs = (read.iter().zip(&written))
            .filter_map(|(from, to)| from.zip(*to))
            .peekable();
        let &((from_region, _), (to_region, _)) = pairs.peek()?;
        let starts: Vec<_> = pairs
            .map(|(from, to)| {
                (from.0 == from_region && to.0 == to_region).then_some([from.1, to.1])
            })
            .collect::<Option<_>>()?;
        let sides = [src, dst].map(|runs| match runs {
            Runs::Strided(window) => window.whole(variables),
            _ => None,
        });
        let lists = [src, dst].into_iter().filter_map(Runs::list);
        let footprint = |span: &Span| self.site.footprint(span);
        let overwrites =
            |list: Span| sides[1].is_some_and(|to| footprint(&to).overlaps(&footprint(&list)));
        if lists
            .filter_map(|list| list.whole(variables))
            .any(overwrites)
        {
            return None;
        }
        let first = |region, start, runs: &Runs| Span {
            region,
            stream: ByteStream::contiguous(start, runs.run()),
            columns: None,
        };
        let from = (first(from_region, starts[0][0], src), src_element);
        let to = (first(to_region, starts[0][1], dst), dst_element);
        Some(work::Runs {
            transfer: Transfer::between(from, to, combine).ok()?,
            skips_some: starts.len() < count,
            starts,
            sides,
        })
    }
}

impl Emulator<'_, '_> {
    /// Returns whether the plan has taken the whole transfer.
    pub fn plan_indirect(&mut self, core: usize, dma: &DmaWork) -> crate::error::Result<bool> {
        let variables = &self.program.cores[core].variables;
        // An observer must be told of each run.
        let plan = self.plan.as_mut().filter(|_| self.host.observer.is_none());
        let Some(runs) = plan.and_then(|plan| plan.runs(dma, variables)) else {
            return Ok(false);
        };
        if let Some(all) = &runs.sides[1] {
            self.prepare_write(all)?;
        } else {
            let mut span = runs.transfer.dst.span;
            for &[_, start] in &runs.starts {
                span.stream.start = start;
                self.prepare_write(&span)?;
            }
        }
        if let Some(plan) = &mut self.plan {
            plan.add(Work::Runs(runs));
        }
        Ok(true)
    }
}
