//! What can be a step of a chain: work whose row `n` touches only partition `n`.

use std::ops::Range;

use opentrn_num::Element;

use super::super::footprint::{Footprint, row_and_offset};
use super::super::matrix::{Blocks, Matrix};
use super::super::work::{Computing, Site, Work};
use super::{DST, OPERANDS};
use crate::memory::{Space, View};
use crate::operation::{Computation, Compute, Operand, Transfer, TransferKind};
use crate::variables::REGIONS_PER_CORE;

/// A load or a store is a move with one side in HBM. Both of its views are the side on the chip.
pub(super) struct Step {
    pub computing: Computing,
    /// The operand that is in HBM, and where.
    pub far: Option<(usize, Matrix)>,
}

impl Step {
    pub fn of(work: &Work, site: &Site) -> Option<Step> {
        match work {
            Work::Compute(computing) => is_row_wise(computing).then_some(Step {
                computing: *computing,
                far: None,
            }),
            Work::Transfer(transfer) => Step::of_transfer(transfer, site),
            _ => None,
        }
    }

    fn of_transfer(transfer: &Transfer, site: &Site) -> Option<Step> {
        let from = &transfer.sources[0].span;
        let to = &transfer.dst.span;
        let (near, far, operand) = match (site.space(from.region), site.space(to.region)) {
            (None, Some(Space::Sbuf)) => (to, from, 0),
            (Some(Space::Sbuf), None) => (from, to, DST),
            _ => return None,
        };
        if !matches!(transfer.kind, TransferKind::Copy) || !to.stream.is_disjoint() {
            return None;
        }
        let stride = Space::Sbuf.stride();
        let far = (far.region, &far.stream);
        let blocks = Blocks::of(&near.stream, stride, far, TransferKind::Copy)?;
        let &[(position, matrix)] = &blocks.places[..] else {
            return None;
        };
        let (row, offset) = row_and_offset(position, stride);
        if row != 0 || !matrix.has_contiguous_rows() {
            return None;
        }
        let bytes = offset..offset + blocks.width;
        Some(Step {
            computing: moving(near.region, blocks.rows, bytes)?,
            far: Some((operand, matrix)),
        })
    }

    pub fn is_load(&self) -> bool {
        matches!(self.far, Some((0, _)))
    }

    /// The operands on the chip, the destination last.
    pub fn views(&self) -> impl Iterator<Item = (usize, &View)> {
        let compute = &self.computing.compute;
        let inputs = compute.inputs.iter().map(Operand::view);
        let all = (0..OPERANDS).zip(inputs.chain([Some(&compute.dst)]));
        all.filter(|(n, _)| self.far.is_none_or(|(far, _)| far != *n))
            .filter_map(|(n, view)| Some((n, view?)))
    }

    pub fn footprint(&self, view: &View) -> Footprint {
        Footprint::of_view(self.computing.core, view, self.computing.compute.partitions)
    }

    /// The bytes of a row of a load or a store.
    pub fn width(&self) -> usize {
        let dst = &self.computing.compute.dst;
        dst.len() * dst.element.bytes()
    }
}

fn is_row_wise(computing: &Computing) -> bool {
    let compute = &computing.compute;
    let mut views = compute.inputs.iter().filter_map(Operand::view);
    let is_suited = match compute.computation {
        Computation::Matmul(_)
        | Computation::MatmulMx(_)
        | Computation::Transposition { .. }
        | Computation::Across(_) => false,
        // A move from PSUM is often of a transpose that is being left out. And one that overlaps
        // itself gives other bytes if its source is kept elsewhere.
        Computation::Move => views.clone().all(|src| {
            src.space != Space::Psum && !computing.input(src).0.overlaps(&computing.result().0)
        }),
        _ => true,
    };
    let is_level = |view: &View| view.partition == 0 && view.space != Space::Weights;
    is_suited && is_level(&compute.dst) && views.all(is_level) && compute.has_separate_rows()
}

/// A move of these bytes of a memory's first rows to themselves. `None` if no view has so many.
pub(super) fn moving(region: usize, rows: usize, bytes: Range<usize>) -> Option<Computing> {
    let element = [Element::U32, Element::U16, Element::U8]
        .into_iter()
        .find(|element| bytes.len().is_multiple_of(element.bytes()))?;
    let len = u16::try_from(bytes.len() / element.bytes()).ok()?;
    let space = Space::ALL[region % REGIONS_PER_CORE];
    let view = View::row(space, element, bytes.start as u32, len);
    Some(Computing {
        core: region / REGIONS_PER_CORE,
        compute: Compute {
            computation: Computation::Move,
            partitions: rows,
            dst: view,
            inputs: [
                Operand::View(view),
                Operand::NONE,
                Operand::NONE,
                Operand::NONE,
            ],
            whole: false,
        },
        noise: None,
        table: None,
        selectors: [0; 32],
    })
}
