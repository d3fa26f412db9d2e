//! Making a chain of the first steps in the window, with a place for each of their values.

use std::ops::Range;

use opentrn_num::fold::ROWS_AT_ONCE;
use smallvec::SmallVec;

use super::super::Plan;
use super::super::footprint::{Footprint, Use};
use super::super::matrix::{Blocks, Matrix};
use super::super::work::{Computing, Touches, Work};
use super::step::{Step, moving};
use super::window::{Entry, Held, NEVER, Turn, Value};
use super::{Chain, DST, OPERANDS, Place};
use crate::memory::{Space, View};
use crate::operation::Computation;

/// A computation of fewer elements takes a few microseconds, and making a chain about two.
const LEAST_LANES: usize = 32 << 10;
/// As much work again waits behind a chain. With tiles of 1 KiB or more in each partition, that
/// goes once round SBUF, so it shows which results are dead.
const MAX_STEPS: usize = 256;
/// Small, so that a short program has several chains.
const SHUFFLED_STEPS: usize = 7;
/// What a step should have to do for each block, on average: four times the cost of starting it.
const STEP_LANES: usize = 2048;

impl Plan<'_, '_> {
    /// Takes work in the reference's order, and passes it on to [`Plan::place`] or into a chain.
    #[inline]
    pub(in super::super) fn add_to_window(&mut self, work: Work) {
        let is_shuffled = self.dispatcher.is_shuffled();
        let (opens, closes) = match &work {
            Work::Compute(Computing { compute, .. }) => match compute.computation {
                // Threads should not wait for work as long as this.
                Computation::Matmul(_) | Computation::MatmulMx(_) => (false, true),
                Computation::Transposition { .. } => (false, true),
                Computation::Move | Computation::Across(_) => (false, false),
                _ => (
                    is_shuffled || compute.partitions * compute.width() >= LEAST_LANES,
                    false,
                ),
            },
            _ => (false, false),
        };
        if closes {
            self.empty_window();
        }
        if self.window.is_empty() && !opens {
            return self.place(work);
        }
        self.window.push(work, self.site);
        if self.window.entries.len() >= 2 * self.max_steps() {
            self.pass_on_first();
        }
    }

    #[inline]
    pub(in super::super) fn empty_window(&mut self) {
        while !self.window.is_empty() {
            self.pass_on_first();
        }
    }

    fn max_steps(&self) -> usize {
        match self.dispatcher.is_shuffled() {
            true => SHUFFLED_STEPS,
            false => MAX_STEPS,
        }
    }

    fn pass_on_first(&mut self) {
        let (count, stores) = self.first_steps();
        let first = self.window.first;
        self.window.first.0 += count.max(1);
        if count == 0 {
            let Some(Entry::Other(work)) = self.window.entries.pop_front() else {
                unreachable!("one step is a chain");
            };
            return self.place(work);
        }
        let held = self.window.entries.drain(..count).map(|entry| match entry {
            Entry::Step(held) => held,
            Entry::Other(_) => unreachable!("they were counted"),
        });
        let held = Vec::from_iter(held);
        let mut linker = Linker::new(&held, first, stores);
        for (turn, held) in (first.0..).map(Turn).zip(&held) {
            linker.add(self, turn, held);
        }
        let Linker {
            chain,
            touches,
            loads,
            ..
        } = linker;
        if !chain.steps.is_empty() {
            self.prepare(&touches);
            self.dispatch(Work::Chain(chain), &touches);
        }
        for (region, blocks) in loads {
            let is_deferred = self.defer(region, Space::Sbuf.stride(), &blocks);
            debug_assert!(is_deferred, "any load from HBM can be");
        }
    }

    /// How many entries make a chain, and what those store. Two that share bytes of HBM, which one
    /// of them writes, must have them in the same rows.
    fn first_steps(&self) -> (usize, Vec<Footprint>) {
        let mut transfers: Vec<(Footprint, (Matrix, usize), bool)> = Vec::new();
        let mut fits = |entry: &&Entry| {
            let Entry::Step(Held { step, .. }) = entry else {
                return false;
            };
            let Some((operand, matrix)) = step.far else {
                return true;
            };
            let footprint = far_footprint(step, matrix);
            if !self.site.may_change(&footprint) {
                return true;
            }
            let stores = operand == DST;
            let rows = (matrix, step.width());
            let is_level = |other_rows| other_rows == rows && step.width() <= matrix.row_step;
            let conflicts = transfers.iter().any(|&(other, other_rows, other_stores)| {
                (stores || other_stores) && other.overlaps(&footprint) && !is_level(other_rows)
            });
            if !conflicts {
                transfers.push((footprint, rows, stores));
            }
            !conflicts
        };
        let entries = self.window.entries.iter().take(self.max_steps());
        let count = entries.take_while(&mut fits).count();
        let stores = transfers.into_iter().filter(|(.., stores)| *stores);
        (count, stores.map(|(footprint, ..)| footprint).collect())
    }
}

fn far_footprint(step: &Step, matrix: Matrix) -> Footprint {
    matrix.footprint(step.computing.compute.partitions, step.width())
}

/// A value that is not where its view says.
struct Moved {
    place: Place,
    region: usize,
    rows: usize,
    bytes: Range<usize>,
    last_used: Turn,
    /// What has to be copied there after its last use.
    remains: SmallVec<[Range<usize>; 2]>,
}

struct Linker {
    chain: Chain,
    touches: Touches,
    turns: Range<Turn>,
    stores: Vec<Footprint>,
    /// For each step so far, its value.
    moved: Vec<Option<Moved>>,
    /// The start and the pitch of each piece of scratch that is free again. The last is warmest.
    free: Vec<(usize, usize)>,
    /// On the chip, by the steps so far.
    written: Vec<Footprint>,
    /// The operands that earlier loads are read for in HBM, by core and partitions.
    sources: Vec<((usize, View, usize), Matrix)>,
    /// Those that nothing in the chain disturbs. They follow it, as deferred copies.
    loads: Vec<(usize, Blocks)>,
}

impl Linker {
    fn new(held: &[Held], first: Turn, stores: Vec<Footprint>) -> Linker {
        let computes = || held.iter().map(|held| &held.step.computing.compute);
        let lanes: usize = computes().map(|compute| compute.width()).sum();
        let unit = match computes().any(|compute| compute.folds()) {
            true => ROWS_AT_ONCE,
            false => 1,
        };
        let rows = computes()
            .map(|compute| compute.partitions)
            .max()
            .unwrap_or(1);
        let block_rows = (STEP_LANES * held.len() / lanes).clamp(1, rows);
        Linker {
            chain: Chain {
                steps: Vec::with_capacity(held.len()),
                rows,
                block_rows: block_rows.next_multiple_of(unit),
                scratch_bytes: 0,
            },
            touches: Touches::new(),
            turns: first..Turn(first.0 + held.len()),
            stores,
            moved: Vec::with_capacity(held.len()),
            free: Vec::new(),
            written: Vec::new(),
            sources: Vec::new(),
            loads: Vec::new(),
        }
    }

    fn add(&mut self, plan: &mut Plan, turn: Turn, held: &Held) {
        let Held {
            step,
            values,
            result,
        } = held;
        let moved = result.as_ref().and_then(|value| {
            let remains = plan.window.release(turn, value);
            self.move_value(step, value, remains)
        });
        let is_read_in_hbm = matches!(
            moved,
            Some(Moved {
                place: Place::Hbm(_),
                ..
            })
        );
        self.moved.push(moved);
        if !is_read_in_hbm {
            let mut places = [Place::Chip; OPERANDS];
            if let Some((operand, matrix)) = step.far {
                let usage = if operand == DST {
                    Use::Overwrite
                } else {
                    Use::Read
                };
                places[operand] = Place::Hbm(matrix);
                self.touches.push((far_footprint(step, matrix), usage));
            }
            for (n, view) in step.views() {
                places[n] = self.place_of(plan, step, n, view, values[n]);
            }
            self.touches.extend(step.computing.state_touch());
            self.chain.steps.push((step.computing, places));
        }
        for &value in values.iter().flatten() {
            let slot = self.slot_of(value);
            let ended = slot.and_then(|moved| moved.take_if(|moved| moved.last_used == turn));
            ended.into_iter().for_each(|moved| self.retire(moved));
        }
    }

    /// `None` for a value from before the chain.
    fn slot_of(&mut self, value: Turn) -> Option<&mut Option<Moved>> {
        self.moved.get_mut(value.0.checked_sub(self.turns.start.0)?)
    }

    fn is_stored_to(&self, bytes: &Footprint) -> bool {
        self.stores.iter().any(|store| store.overlaps(bytes))
    }

    /// `None` if the value has to be where its view says.
    fn move_value(
        &mut self,
        step: &Step,
        value: &Value,
        mut remains: SmallVec<[Range<usize>; 2]>,
    ) -> Option<Moved> {
        let end = self.turns.end;
        let source = step.far.map(|(_, matrix)| matrix).filter(|&matrix| {
            step.is_load() && !value.is_updated && !self.is_stored_to(&far_footprint(step, matrix))
        });
        let stays_inside = value.first_exposed == NEVER
            && value.last_used < end
            && (remains.iter())
                .all(|bytes| moving(value.region, value.rows, bytes.clone()).is_some());
        let remaining: usize = remains.iter().map(|bytes| bytes.len()).sum();
        let place = match source {
            Some(matrix) if value.first_exposed.min(value.first_overwritten) >= end => {
                let blocks = Blocks {
                    rows: value.rows,
                    width: value.bytes.len(),
                    places: SmallVec::from_slice(&[(value.bytes.start, matrix)]),
                };
                self.loads.push((value.region, blocks));
                remains.clear();
                Place::Hbm(matrix)
            }
            _ if !stays_inside => return None,
            Some(matrix) => Place::Hbm(matrix),
            None if 2 * remaining > value.bytes.len() => return None,
            None => self.scratch_for(value.bytes.len()),
        };
        Some(Moved {
            place,
            region: value.region,
            rows: value.rows,
            bytes: value.bytes.clone(),
            last_used: value.last_used,
            remains,
        })
    }

    fn scratch_for(&mut self, row_bytes: usize) -> Place {
        const CACHE_LINE: usize = 64;
        // Short rows follow each other, so that a block of them is one run.
        let pitch = match row_bytes {
            ..CACHE_LINE => row_bytes,
            _ => row_bytes.next_multiple_of(CACHE_LINE),
        };
        let chain = &mut self.chain;
        let start = match self.free.iter().rposition(|&(_, other)| other == pitch) {
            Some(position) => self.free.remove(position).0,
            None => {
                let start = chain.scratch_bytes;
                chain.scratch_bytes += (pitch * chain.block_rows).next_multiple_of(CACHE_LINE);
                start
            }
        };
        Place::Scratch { start, pitch }
    }

    fn place_of(
        &mut self,
        plan: &mut Plan,
        step: &Step,
        n: usize,
        view: &View,
        value: Option<Turn>,
    ) -> Place {
        let rows = step.computing.compute.partitions;
        let footprint = step.footprint(view);
        let moved = value.and_then(|value| {
            let moved = self.slot_of(value)?.as_ref()?;
            Some(moved.place.after(view.offset as usize - moved.bytes.start))
        });
        let place = match moved {
            Some(place) => place,
            None if n == DST || self.written.iter().any(|other| other.overlaps(&footprint)) => {
                Place::Chip
            }
            None => self.source_of(plan, (step.computing.core, *view, rows)),
        };
        match place {
            Place::Chip if n == DST => {
                self.written.push(footprint);
                self.touches.push(step.computing.result());
            }
            Place::Chip => self.touches.push((footprint, Use::Read)),
            Place::Hbm(matrix) => {
                let before = view.offset as usize - footprint.start;
                let hull = Matrix {
                    start: matrix.start - before,
                    ..matrix
                };
                let read = hull.footprint(rows, footprint.end - footprint.start);
                self.touches.push((read, Use::Read));
            }
            Place::Scratch { .. } => {}
        }
        place
    }

    /// For an operand that no step of the chain has written.
    fn source_of(&mut self, plan: &mut Plan, operand: (usize, View, usize)) -> Place {
        if let Some(&(_, matrix)) = self.sources.iter().rfind(|(known, _)| *known == operand) {
            return Place::Hbm(matrix);
        }
        let (core, view, rows) = operand;
        let width = view.len() * view.element.bytes();
        let source = plan.source_of(core, &view, rows).filter(|matrix| {
            matrix.has_contiguous_rows() && !self.is_stored_to(&matrix.footprint(rows, width))
        });
        self.sources.extend(source.map(|matrix| (operand, matrix)));
        source.map_or(Place::Chip, Place::Hbm)
    }

    /// After its last use.
    fn retire(&mut self, moved: Moved) {
        for bytes in moved.remains {
            let mut places = [Place::Chip; OPERANDS];
            places[0] = moved.place.after(bytes.start - moved.bytes.start);
            if let Place::Hbm(matrix) = places[0] {
                let read = matrix.footprint(moved.rows, bytes.len());
                self.touches.push((read, Use::Read));
            }
            let copy = moving(moved.region, moved.rows, bytes).expect("it was tried");
            self.touches.push(copy.result());
            self.chain.steps.push((copy, places));
        }
        if let Place::Scratch { start, pitch } = moved.place {
            self.free.push((start, pitch));
        }
    }
}
