//! The bytes of a buffer that a step reaches, and proofs that two such sets are apart.
//!
//! Two sets are apart if their spans are, or if for some period each stays in a band of its own:
//! the left and the right half of each row of a matrix are the plain case. Where no proof is
//! found, they count as overlapping, which costs time and never a value.

use std::ops::Range;

use smallvec::SmallVec;

use crate::nest::{Access, NestBufferId, NodeOp, ProgramStep};

/// A load may read through a gap of so many bytes, where a new run would cost more.
const MOST_GAP_BYTES: i64 = 512;
/// Bounds the work of a test against a [`Trail`].
const MOST_TRAIL_ENTRIES: usize = 16;

/// Runs of `run` bytes from `start`, repeated by loops.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Footprint {
    start: i64,
    run: i64,
    /// (count, step), the shortest step first.
    loops: SmallVec<[(i64, i64); 4]>,
}

pub struct BufferTouch {
    pub buffer: NestBufferId,
    pub writes: bool,
    pub footprint: Footprint,
}

/// One for each access of a step, in the order of `for_each_access`.
pub fn touches(step: &ProgramStep) -> SmallVec<[BufferTouch; 4]> {
    let mut touches = SmallVec::new();
    step.for_each_access(|access, writes| {
        touches.push(BufferTouch {
            buffer: access.buffer,
            writes,
            footprint: footprint(step, access),
        });
    });
    touches
}

/// `access` is one of the step's own.
fn footprint(step: &ProgramStep, access: &Access) -> Footprint {
    let is = |other: &Access| std::ptr::eq(access, other);
    let strides = access.at.strides.iter().copied();
    match step {
        ProgramStep::Nest(nest) => {
            let slides = nest.nodes.iter().find_map(|node| match &node.op {
                NodeOp::Product(product) if is(&product.moving) => Some(&product.slides),
                _ => None,
            });
            let slides = slides.into_iter().flatten();
            let sizes = nest.axes.iter().map(|axis| axis.size);
            Footprint::of(
                access,
                sizes
                    .zip(strides)
                    .chain(slides.map(|it| (it.size, it.stride))),
            )
        }
        ProgramStep::Gather(indexed) | ProgramStep::Scatter(indexed) if !is(&indexed.table) => {
            Footprint::of(
                access,
                [indexed.count, indexed.length].into_iter().zip(strides),
            )
        }
        ProgramStep::Rows(step) => {
            let (_, length) = step
                .operands()
                .find(|(own, _)| is(own))
                .expect("it is its own");
            Footprint::of(access, [step.rows, *length].into_iter().zip(strides))
        }
        ProgramStep::Microscaled(step) => {
            let (_, sizes) = step
                .boxes()
                .find(|(own, _)| is(own))
                .expect("it is its own");
            Footprint::of(access, sizes.into_iter().zip(strides))
        }
        ProgramStep::Exchange(exchange) => {
            let (_, count) = if is(&exchange.src.0) {
                &exchange.src
            } else {
                &exchange.dst
            };
            Footprint::of(access, [(*count, 1)].into_iter())
        }
        _ => Footprint::everything(),
    }
}

impl Footprint {
    fn span_of(bytes: Range<i64>) -> Footprint {
        Footprint {
            start: bytes.start,
            run: bytes.end - bytes.start,
            loops: SmallVec::new(),
        }
    }

    fn everything() -> Footprint {
        Footprint::span_of(0..i64::MAX / 4)
    }

    /// The loops are (count, stride in elements).
    fn of(access: &Access, loops: impl Iterator<Item = (usize, i64)>) -> Footprint {
        let width = access.element.bytes() as i64;
        let start = access.at.offset * width;
        let mut footprint = Footprint::span_of(start..start + width);
        for (count, stride) in loops.filter(|&(count, stride)| count > 1 && stride != 0) {
            footprint.start += stride.min(0) * (count as i64 - 1) * width;
            footprint.loops.push((count as i64, stride.abs() * width));
        }
        footprint.loops.sort_unstable_by_key(|&(_, step)| step);
        footprint.without_gaps(0)
    }

    fn without_gaps(mut self, most: i64) -> Footprint {
        while let Some(&(count, step)) = self
            .loops
            .first()
            .filter(|(_, step)| step - self.run <= most)
        {
            self.run += (count - 1) * step;
            self.loops.remove(0);
        }
        self
    }

    /// All that a load of it may read.
    pub fn loaded(&self) -> Footprint {
        self.clone().without_gaps(MOST_GAP_BYTES)
    }

    /// How many runs it has, and the bytes in each, in a buffer of so many bytes.
    pub fn runs(&self, buffer_bytes: usize) -> (usize, usize) {
        let counts = self.loops.iter().map(|&(count, _)| count as usize);
        (
            counts.fold(1, usize::saturating_mul),
            buffer_bytes.min(self.run as usize),
        )
    }

    pub fn steps(&self) -> impl Iterator<Item = i64> {
        self.loops.iter().map(|&(_, step)| step)
    }

    pub fn span(&self) -> Range<i64> {
        let reach = self.loops.iter().map(|(count, step)| (count - 1) * step);
        self.start..self.start + self.run + reach.sum::<i64>()
    }

    /// The part of each period that it stays in, if there is one.
    pub fn band(&self, period: i64) -> Option<Range<i64>> {
        let within = self.loops.iter().filter(|(_, step)| step % period != 0);
        let low = self.start % period;
        let high = low + self.run + within.map(|(count, step)| (count - 1) * step).sum::<i64>();
        (high <= period).then_some(low..high)
    }

    pub fn overlaps(&self, other: &Footprint) -> bool {
        let apart = |a: Range<i64>, b: Range<i64>| a.end <= b.start || b.end <= a.start;
        let separates = |period| {
            let bands = self.band(period).zip(other.band(period));
            bands.is_some_and(|(ours, theirs)| apart(ours, theirs))
        };
        !apart(self.span(), other.span()) && !self.steps().chain(other.steps()).any(separates)
    }
}

/// What some steps have reached of one buffer, each with its position. The oldest entries are
/// joined, so that there are few.
#[derive(Clone, Default)]
pub struct Trail(Vec<(Footprint, usize)>);

impl Trail {
    /// `position` is no less than any before.
    pub fn add(&mut self, footprint: Footprint, position: usize) {
        self.0.retain(|(known, _)| *known != footprint);
        if self.0.len() == MOST_TRAIL_ENTRIES {
            let oldest = self.0.remove(0).0.span();
            let next = self.0[0].0.span();
            self.0[0].0 =
                Footprint::span_of(oldest.start.min(next.start)..oldest.end.max(next.end));
        }
        self.0.push((footprint, position));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The position of the last entry that overlaps it.
    pub fn last_overlap(&self, footprint: &Footprint) -> Option<usize> {
        let found = self.0.iter().rfind(|(known, _)| known.overlaps(footprint));
        found.map(|&(_, position)| position)
    }

    pub fn overlaps(&self, other: &Trail) -> bool {
        self.0
            .iter()
            .any(|(footprint, _)| other.last_overlap(footprint).is_some())
    }
}
