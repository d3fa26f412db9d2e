//! An indirect transfer as one piece of work, with all its indices read first.
//!
//! The reference reads an index, moves a run, and goes on to the next. That is the same unless a
//! run fails, overwrites an index, or lies in another memory than the first. Such a transfer is
//! left to the reference's own steps.

use smallvec::SmallVec;

use super::Origin;
use super::work::{self, Site, Work};
use crate::emulator::Emulator;
use crate::error::Result;
use crate::execute::{Answer, Question};
use crate::memory::ByteStream;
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

    /// `bytes` are those of its list.
    fn starts(&self, bytes: &[u8], count: usize, variables: &Variables) -> Option<Starts> {
        let number = |bytes: &[u8]| match bytes.first_chunk() {
            Some(&word) => u64::from_le_bytes(word),
            None => bytemuck::pod_read_unaligned::<u32>(bytes).into(),
        };
        let numbers_in = |list: &Window| bytes.chunks(list.run).map(number).collect();
        let numbers: Vec<u64> = self.list().map_or_else(Vec::new, numbers_in);
        let mut starts = Starts::with_capacity(count);
        match self {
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
}

impl DmaWork {
    /// The indices or the addresses of each side that has them. `None` unless there are runs to
    /// move, and those lists are in bounds.
    pub(super) fn lists(&self, variables: &Variables) -> Option<SmallVec<[Span; 2]>> {
        let DmaWork::Indirect {
            count: 1..,
            src: (src, _),
            dst: (dst, _),
            ..
        } = self
        else {
            return None;
        };
        let lists = [src, dst].into_iter().filter_map(Runs::list);
        (src.run() > 0 && dst.run() > 0)
            .then(|| lists.map(|list| list.whole(variables)).collect())?
    }
}

impl work::Runs {
    /// `lists` has the bytes of each of [`DmaWork::lists`].
    pub(super) fn of(
        dma: &DmaWork,
        lists: &[Answer],
        variables: &Variables,
        site: &Site,
    ) -> Option<work::Runs> {
        let &DmaWork::Indirect {
            count,
            src: (ref src, src_element),
            dst: (ref dst, dst_element),
            combine,
        } = dma
        else {
            return None;
        };
        let read = src.starts(lists.first()?, count, variables)?;
        let written = dst.starts(lists.last()?, count, variables)?;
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
        let overwrites = |list: &Span| {
            sides[1].is_some_and(|to| site.footprint(&to).overlaps(&site.footprint(list)))
        };
        if dma.lists(variables)?.iter().any(overwrites) {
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
    pub fn plan_indirect(&mut self, core: usize, dma: &DmaWork) -> Result<bool> {
        let variables = &self.program.cores[core].variables;
        // An observer must be told of each run.
        let plan = self.plan.as_ref().filter(|_| self.host.observer.is_none());
        let Some((site, spans)) = plan.map(|plan| plan.site).zip(dma.lists(variables)) else {
            return Ok(false);
        };
        let look = |span| self.look(&Question::Bytes(span));
        let lists: SmallVec<[_; 2]> = spans.into_iter().map(look).collect::<Result<_>>()?;
        let Some(runs) = work::Runs::of(dma, &lists, variables, site) else {
            // The reference's steps read an index next, which ends any recording.
            return Ok(false);
        };
        let origin = self.planned().recorder().map(|_| Origin::Indices {
            core,
            dma: Box::new(dma.clone()),
        });
        self.plan_transfer(Work::Runs(Box::new(runs)), origin)?;
        Ok(true)
    }
}
