//! Cuts each private buffer down to the part that its core reaches.
//!
//! That part is a band of each period, such as the left half of each row. The bands are laid end to
//! end, so the core's steps fill the buffer as the whole steps did, and it is as likely to stay in
//! SBUF. A constant loses the bytes that the core never reads.

use std::ops::Range;

use index_vec::index_vec;
use opentrn_hlo::{ArrayShape, ElementType, Literal};
use smallvec::SmallVec;

use super::footprint::{Footprint, touches};
use super::sharing::CoreProgram;
use crate::nest::{Access, Home, NodeOp, PerBuffer, ProgramStep};

/// Bounds the work for one buffer. An array has fewer dimensions.
const MOST_PERIODS: usize = 8;

/// The same part of each period of a buffer, in bytes.
#[derive(Clone)]
pub struct Bands {
    pub period: i64,
    pub band: Range<i64>,
}

pub fn run(core: &mut CoreProgram) {
    let buffers = &mut core.program.buffers;
    let mut footprints: PerBuffer<Vec<Footprint>> = index_vec![Vec::new(); buffers.len()];
    let mut widths: PerBuffer<usize> = index_vec![1; buffers.len()];
    for step in core.steps.iter().flatten() {
        step.for_each_access(|access, _| {
            widths[access.buffer] = widths[access.buffer].max(access.element.bytes());
        });
        for touch in touches(step) {
            footprints[touch.buffer].push(touch.footprint);
        }
    }
    let mut kept: PerBuffer<Option<Bands>> = index_vec![None; buffers.len()];
    for (id, buffer) in buffers.iter_mut_enumerated() {
        if !matches!(buffer.home, Home::Temporary | Home::Constant(_)) {
            continue;
        }
        kept[id] = Bands::least(&footprints[id], buffer.bytes as i64, widths[id] as i64);
        if let Some(bands) = &kept[id] {
            buffer.bytes = bands.bytes(buffer.bytes as i64) as usize;
            if let Home::Constant(literal) = &mut buffer.home {
                *literal = bands.gathered(literal.bytes(), buffer.bytes);
            }
        }
    }
    for step in core.steps.iter_mut().flatten() {
        step.for_each_access_mut(|access| {
            kept[access.buffer]
                .iter()
                .for_each(|bands| bands.fit(access));
        });
        let ProgramStep::Nest(nest) = step else {
            continue;
        };
        for node in &mut nest.nodes {
            if let NodeOp::Product(product) = &mut node.op
                && let Some(bands) = &kept[product.moving.buffer]
            {
                let width = product.moving.element.bytes() as i64;
                for slide in &mut product.slides {
                    slide.stride = bands.stride(slide.stride, width);
                }
            }
        }
    }
}

impl Bands {
    /// The bands of the fewest bytes that hold all the footprints, if they are fewer than the
    /// buffer's. They start and end at multiples of `width`.
    fn least(footprints: &[Footprint], bytes: i64, width: i64) -> Option<Bands> {
        let mut periods: SmallVec<[i64; MOST_PERIODS]> = SmallVec::from_slice(&[bytes]);
        for step in footprints.iter().flat_map(Footprint::steps) {
            if periods.len() < MOST_PERIODS && !periods.contains(&step) {
                periods.push(step);
            }
        }
        periods.retain(|period| *period > 0 && *period % width == 0);
        let bands = periods.into_iter().filter_map(|period| {
            let mut each = footprints.iter().map(|footprint| footprint.band(period));
            let first = each.next()??;
            let hull = each.try_fold(first, |hull, band| {
                band.map(|band| hull.start.min(band.start)..hull.end.max(band.end))
            })?;
            let band = hull.start / width * width..(hull.end + width - 1) / width * width;
            Some(Bands { period, band })
        });
        bands
            .min_by_key(|bands| bands.bytes(bytes))
            .filter(|bands| bands.bytes(bytes) < bytes)
    }

    pub fn hold(&self, footprint: &Footprint) -> bool {
        let band = footprint.band(self.period);
        band.is_some_and(|band| self.band.start <= band.start && band.end <= self.band.end)
    }

    fn length(&self) -> i64 {
        self.band.end - self.band.start
    }

    /// What is left of a buffer of so many.
    fn bytes(&self, whole: i64) -> i64 {
        (whole + self.period - 1) / self.period * self.length()
    }

    /// In elements of so many bytes.
    fn stride(&self, stride: i64, width: i64) -> i64 {
        match stride * width % self.period {
            0 => stride * width / self.period * self.length() / width,
            _ => stride,
        }
    }

    /// Moves an access that stays in the bands to where they lie end to end.
    pub fn fit(&self, access: &mut Access) {
        let width = access.element.bytes() as i64;
        let start = access.at.offset * width;
        let within = start % self.period - self.band.start;
        access.at.offset = (start / self.period * self.length() + within) / width;
        for stride in &mut access.at.strides {
            *stride = self.stride(*stride, width);
        }
    }

    /// The bands of a constant, in so many bytes.
    fn gathered(&self, whole: &[u8], bytes: usize) -> Literal {
        let mut literal = Literal::zeros(ArrayShape::new(ElementType::U8, [bytes]));
        let bands = literal
            .as_mut_slice::<u8>()
            .chunks_mut(self.length() as usize);
        for (band, period) in bands.zip(whole.chunks(self.period as usize)) {
            let rest = period.get(self.band.start as usize..).unwrap_or_default();
            let count = band.len().min(rest.len());
            band[..count].copy_from_slice(&rest[..count]);
        }
        literal
    }
}
