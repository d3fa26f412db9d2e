//! Work that is held back, and who uses each result of it.
//!
//! A *value* is the dense result of a step. A later step *uses* it if an operand lies wholly within
//! what is left of it. Any other contact *exposes* it, and it must then be where its view says.

use std::collections::VecDeque;
use std::ops::Range;

use smallvec::SmallVec;

use super::super::footprint::{Footprint, Use, row_set};
use super::super::work::{Site, Work};
use super::step::Step;
use super::{DST, OPERANDS};
use crate::memory::Space;
use crate::variables::REGIONS_PER_CORE;

/// A position in the reference's order, among the work that has been in the window. It also names
/// the value that its step writes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Turn(pub usize);

pub(super) const NEVER: Turn = Turn(usize::MAX);

pub(super) struct Value {
    pub region: usize,
    pub rows: usize,
    pub bytes: Range<usize>,
    pub last_used: Turn,
    pub first_exposed: Turn,
    pub first_overwritten: Turn,
    pub is_updated: bool,
}

pub(super) struct Held {
    pub step: Step,
    /// For each operand, the value that it uses or begins.
    pub values: [Option<Turn>; OPERANDS],
    pub result: Option<Value>,
}

#[allow(clippy::large_enum_variant, reason = "they differ little")]
pub(super) enum Entry {
    Step(Held),
    Other(Work),
}

/// Bytes of a value that nothing has overwritten.
#[derive(Clone)]
struct Piece {
    bytes: Range<usize>,
    value: Turn,
}

pub(in super::super) struct Window {
    pub(super) entries: VecDeque<Entry>,
    /// That of the first entry.
    pub(super) first: Turn,
    /// By region on the chip, from left to right. No two share a byte.
    pieces: Vec<Vec<Piece>>,
}

impl Window {
    pub fn new(cores: usize) -> Window {
        Window {
            entries: VecDeque::new(),
            first: Turn(0),
            pieces: vec![Vec::new(); cores * REGIONS_PER_CORE],
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Nothing on the chip will be read again.
    pub fn end(&mut self) {
        self.pieces.iter_mut().for_each(Vec::clear);
    }

    pub(super) fn push(&mut self, work: Work, site: &Site) {
        let now = Turn(self.first.0 + self.entries.len());
        let entry = match Step::of(&work, site) {
            Some(step) => Entry::Step(self.hold(step, now)),
            None => {
                for (footprint, usage) in work.touches(site) {
                    match usage {
                        _ if site.space(footprint.region).is_none() => {}
                        Use::Overwrite => self.overwrite(&footprint, now),
                        Use::Read | Use::Update => self.expose(&footprint, now),
                    }
                }
                Entry::Other(work)
            }
        };
        self.entries.push_back(entry);
    }

    fn hold(&mut self, step: Step, now: Turn) -> Held {
        let rows = step.computing.compute.partitions;
        let mut values = [None; OPERANDS];
        let mut result = None;
        // The engines' state is also reached without a view.
        for (n, view) in step.views().filter(|(_, view)| view.space != Space::State) {
            let footprint = step.footprint(view);
            if n != DST || step.computing.result().1 == Use::Update {
                values[n] = self.use_value(&footprint, rows, n == DST, now);
                continue;
            }
            self.overwrite(&footprint, now);
            if view.is_dense() {
                let bytes = footprint.start..footprint.end;
                let at = self.around(footprint.region, &bytes).start;
                let piece = Piece {
                    bytes: bytes.clone(),
                    value: now,
                };
                self.pieces[footprint.region].insert(at, piece);
                values[n] = Some(now);
                result = Some(Value {
                    region: footprint.region,
                    rows,
                    bytes,
                    last_used: now,
                    first_exposed: NEVER,
                    first_overwritten: NEVER,
                    is_updated: false,
                });
            }
        }
        Held {
            step,
            values,
            result,
        }
    }

    fn value(&mut self, turn: Turn) -> &mut Value {
        match &mut self.entries[turn.0 - self.first.0] {
            Entry::Step(Held {
                result: Some(value),
                ..
            }) => value,
            _ => unreachable!("a piece is of a value in the window"),
        }
    }

    /// The positions of the pieces that have any of these bytes.
    fn around(&self, region: usize, bytes: &Range<usize>) -> Range<usize> {
        let pieces = &self.pieces[region];
        let start = pieces.partition_point(|piece| piece.bytes.end <= bytes.start);
        start..pieces.partition_point(|piece| piece.bytes.start < bytes.end)
    }

    fn use_value(
        &mut self,
        operand: &Footprint,
        rows: usize,
        updates: bool,
        now: Turn,
    ) -> Option<Turn> {
        let around = self.around(operand.region, &(operand.start..operand.end));
        if let [piece] = &self.pieces[operand.region][around]
            && piece.bytes.start <= operand.start
            && operand.end <= piece.bytes.end
            && let turn = piece.value
            && let value = self.value(turn)
            && rows <= value.rows
        {
            value.last_used = now;
            value.is_updated |= updates;
            return Some(turn);
        }
        self.expose(operand, now);
        None
    }

    fn expose(&mut self, operand: &Footprint, now: Turn) {
        for at in self.around(operand.region, &(operand.start..operand.end)) {
            let value = self.value(self.pieces[operand.region][at].value);
            value.first_exposed = value.first_exposed.min(now);
        }
    }

    fn overwrite(&mut self, operand: &Footprint, now: Turn) {
        let region = operand.region;
        let (ranges, is_exact) = operand.pieces();
        for bytes in ranges {
            let around = self.around(region, &bytes);
            let mut left = SmallVec::<[Piece; 2]>::new();
            for at in around.clone() {
                let piece = self.pieces[region][at].clone();
                let value = self.value(piece.value);
                value.first_overwritten = value.first_overwritten.min(now);
                if !is_exact || row_set(0, value.rows) & !operand.rows != 0 {
                    value.first_exposed = value.first_exposed.min(now);
                }
                let sides = [piece.bytes.start..bytes.start, bytes.end..piece.bytes.end];
                left.extend(
                    sides
                        .into_iter()
                        .filter(|side| !side.is_empty())
                        .map(|bytes| Piece {
                            bytes,
                            value: piece.value,
                        }),
                );
            }
            self.pieces[region].splice(around, left);
        }
    }

    /// Forgets a value that leaves the window. Returns its bytes that may still be read.
    pub(super) fn release(&mut self, turn: Turn, value: &Value) -> SmallVec<[Range<usize>; 2]> {
        let around = self.around(value.region, &value.bytes);
        let own = self.pieces[value.region].extract_if(around, |piece| piece.value == turn);
        own.map(|piece| piece.bytes).collect()
    }
}
