//! Huge pages for what a run writes.
//!
//! A page fault during an instruction stalls every thread, and on a virtual machine a huge page can
//! take milliseconds. So a dense program's pages are provided ahead of it. No page is written while
//! it is being replaced: those on the chip are all in place before the first instruction, and each
//! write to HBM first provides its own.

#![allow(unsafe_code, reason = "it replaces pages under mapped memory")]

use std::thread::{Builder, Scope};

use opentrn_tensors::poison::{HUGE_PAGE, HugePages};

use crate::Program;
use crate::memory::{Region, Space};
use crate::variables::{Backing, REGIONS_PER_CORE};

/// The vendor's compiler gives the engines of an unused core no more than this.
const IDLE_INSTRUCTIONS: usize = 4;
/// A larger output gets its pages as it is written. The number is a guess.
const MAX_POPULATED_OUTPUT: usize = 256 << 20;

pub(crate) struct Pages<'run> {
    /// By region.
    pub in_hbm: Vec<Option<HugePages<'run>>>,
    /// What is provided ahead: SBUF and PSUM, each with its length.
    on_chip: Vec<(HugePages<'run>, usize)>,
    /// What is provided ahead: the regions of outputs, each with its length.
    outputs: Vec<(usize, usize)>,
}

impl<'run> Pages<'run> {
    /// `ahead` says that the program is sure to write all over its memories.
    pub fn of(program: &Program, regions: &[Region<'run>], ahead: bool) -> Pages<'run> {
        let works = |region: usize| {
            let streams = &program.cores[region / REGIONS_PER_CORE].steps;
            streams.iter().any(|steps| steps.len() > IDLE_INSTRUCTIONS)
        };
        // SAFETY: `provide_ahead` returns only when the chip's pages are in place, and
        // `Emulator::prepare_write` comes before each write to HBM.
        let pages_of = |region: &Region<'run>| unsafe { region.huge_pages() };
        let mut pages = Pages {
            in_hbm: Vec::with_capacity(regions.len()),
            on_chip: Vec::new(),
            outputs: Vec::new(),
        };
        for (number, (backing, region)) in program.backings.iter().zip(regions).enumerate() {
            let in_hbm = match backing {
                Backing::Output(_) | Backing::Scratch(_) => pages_of(region),
                _ => None,
            };
            match backing {
                Backing::OnChip(Space::Sbuf | Space::Psum) if ahead && works(number) => {
                    pages
                        .on_chip
                        .extend(pages_of(region).map(|pages| (pages, region.len())));
                }
                Backing::Output(_)
                    if ahead && in_hbm.is_some() && region.len() <= MAX_POPULATED_OUTPUT =>
                {
                    pages.outputs.push((number, region.len()));
                }
                _ => {}
            }
            pages.in_hbm.push(in_hbm);
        }
        pages
    }

    /// A helper starts from the other end, and goes on to the outputs while the program runs.
    pub fn provide_ahead<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        with_helper: bool,
    ) {
        if with_helper && self.on_chip.len() + self.outputs.len() > 0 {
            // Without the thread, the outputs' pages come as they are written.
            let _ = Builder::new().spawn_scoped(scope, || self.provide_backwards());
        }
        for (pages, len) in &self.on_chip {
            pages.provide(0..*len);
        }
    }

    fn provide_backwards(&self) {
        let on_chip = self.on_chip.iter().rev().map(|(pages, len)| (pages, *len));
        let output = |&(region, len): &(usize, usize)| Some((self.in_hbm[region].as_ref()?, len));
        for (pages, len) in on_chip.chain(self.outputs.iter().filter_map(output)) {
            for at in (0..len).step_by(HUGE_PAGE).rev() {
                pages.provide(at..at + 1);
            }
        }
    }
}
