//! Checks an allocation by running it on symbols, after regalloc2's checker.
//!
//! # The idea
//!
//! Before allocation each operand names a value: a tile or a scratch buffer. Afterwards it names a
//! place. The allocation is right if, on every path, each statement finds in each place that it
//! reads the newest data of the value that it used to name. No lifetime is needed to say so, and
//! the checker uses none of the allocator's.
//!
//! # The state
//!
//! - The values that are defined: written on some path to here.
//! - Claims, each that a place has a value's newest data on every path where the value is defined.
//!   One may instead be for a part: products that have yet to be merged into their value.
//! - The values that are owed a part.
//! - The granules that pinned tiles have written, and those of them that other tiles have spoilt.
//!
//! # The rules
//!
//! - A statement that reads a defined value, or writes only some of it, needs a claim for it on the
//!   operand's place. Nothing but a product may use a value that is owed a part.
//! - A write ends every claim on a place that it overlaps, and every other claim for its value.
//! - A move of the allocator's copies the claims of its source. From a part, it is a write of the
//!   value, and ends the debt.
//! - A pinned tile may not read a spoilt granule.
//! - Places lie inside their memories, and those of one statement's values are apart.
//! - A round of a loop starts with the values undefined that are its own, as [`crate::ir`] says.
//! - Where paths meet, a claim stays if each path has it or leaves its value undefined. Blocks are
//!   run again until no state changes.

#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::{Layout, OnChip};
use crate::Error;
use crate::bits::Bits;
use crate::ir::*;
use crate::program::KernelProgram;
use crate::unwritten::{for_each_run, overwrites};

/// PSUM, SBUF and then scratch.
#[derive(Clone, Copy, PartialEq)]
struct Area(usize);

#[derive(Clone, PartialEq)]
struct Extent {
    area: Area,
    /// Granules on the chip, and bytes in HBM.
    range: Range<usize>,
}

impl Extent {
    fn overlaps(&self, other: &Extent) -> bool {
        self.area == other.area
            && self.range.start < other.range.end
            && other.range.start < self.range.end
    }
}

#[derive(Clone, PartialEq)]
struct Claim {
    place: Extent,
    value: BufferId,
    is_part: bool,
}

#[derive(Clone, PartialEq)]
struct State {
    defined: BTreeSet<BufferId>,
    claims: Vec<Claim>,
    owed: BTreeSet<BufferId>,
    pinned: [Bits; 2],
    spoilt: [Bits; 2],
}

impl State {
    fn has(&self, place: &Extent, value: BufferId, is_part: bool) -> bool {
        let mut claims = self.claims.iter();
        claims.any(|own| own.value == value && own.is_part == is_part && own.place == *place)
    }

    fn forget(&mut self, value: BufferId) {
        self.defined.remove(&value);
        self.owed.remove(&value);
        self.claims.retain(|claim| claim.value != value);
    }

    /// For a write by a buffer that is not pinned.
    fn overwrite(&mut self, place: &Extent) {
        self.claims.retain(|claim| !claim.place.overlaps(place));
        if let Some(spoilt) = self.spoilt.get_mut(place.area.0) {
            spoilt.insert_from(&self.pinned[place.area.0], place.range.clone());
        }
    }

    fn claim(&mut self, place: &Extent, value: BufferId, is_part: bool) {
        self.claims.push(Claim {
            place: place.clone(),
            value,
            is_part,
        });
    }

    fn write(&mut self, place: &Extent, value: BufferId) {
        self.overwrite(place);
        self.forget(value);
        self.defined.insert(value);
        self.claim(place, value, false);
    }

    fn meet(&mut self, other: &State) {
        let is_vacuous =
            |state: &State, claim: &Claim| !claim.is_part && !state.defined.contains(&claim.value);
        let added = other.claims.iter().filter(|claim| is_vacuous(self, claim));
        let added: Vec<Claim> = added.cloned().collect();
        (self.claims).retain(|claim| is_vacuous(other, claim) || other.claims.contains(claim));
        self.claims.extend(added);
        self.defined.extend(&other.defined);
        self.owed.extend(&other.owed);
        for area in 0..2 {
            self.pinned[area].insert_all(&other.pinned[area]);
            self.spoilt[area].insert_all(&other.spoilt[area]);
        }
    }
}

struct Operand<'a> {
    role: Role,
    view: ViewRef<'a>,
    place: Extent,
    /// What it named before allocation.
    value: BufferId,
}

type Checked = Result<(), String>;

struct Checker<'a> {
    before: &'a KernelProgram<'a>,
    after: &'a KernelProgram<'a>,
    layout: &'a Layout,
    order: &'a [StatementId],
    memories: [OnChip; 2],
    /// For each control statement's place in the order, where else it can go on.
    jumps: HashMap<usize, usize>,
    /// For some places in the order, the values that are undefined after them.
    forgotten: HashMap<usize, Vec<BufferId>>,
}

/// `after` is `before` with its buffers renamed and with moves, to be run in this `order`. With
/// `after` for `before`, this checks the addresses alone, under any order that keeps dependences.
pub(crate) fn check(
    before: &KernelProgram,
    after: &KernelProgram,
    layout: &Layout,
    order: &[StatementId],
) -> Result<(), Error> {
    let mut checker = Checker {
        before,
        after,
        layout,
        order,
        memories: OnChip::both(after.kernel.chip),
        jumps: HashMap::new(),
        forgotten: HashMap::new(),
    };
    checker.survey();
    checker.run()
}

impl<'a> Checker<'a> {
    /// Finds the jumps, and where values become undefined.
    fn survey(&mut self) {
        // For each open construct, its start and the last statement that may jump ahead.
        let mut open: Vec<[usize; 2]> = Vec::new();
        let mut loops: Vec<Range<usize>> = Vec::new();
        let mut mentions: HashMap<BufferId, [usize; 2]> = HashMap::new();
        for (at, &id) in self.order.iter().enumerate() {
            if !self.before.has(id) {
                continue;
            }
            let op = &self.before.statement(id).op;
            op.for_each_operand(|_, view| mentions.entry(view.buffer).or_insert([at; 2])[1] = at);
            match (op, open.last_mut()) {
                (Op::Loop {} | Op::If { .. }, _) => open.push([at; 2]),
                (Op::While { .. } | Op::Rounds { .. }, Some([_, jumper])) => *jumper = at,
                (Op::Else {}, Some([_, jumper])) => {
                    self.jumps.insert(std::mem::replace(jumper, at), at + 1);
                }
                (Op::End {}, Some(&mut [start, jumper])) => {
                    open.pop();
                    self.jumps.insert(jumper, at + 1);
                    if self.op_at(start) == &(Op::Loop {}) {
                        self.jumps.insert(at, start);
                        loops.push(start..at);
                    }
                }
                _ => {}
            }
        }
        loops.sort_unstable_by_key(|range| range.start);
        for (value, [first, last]) in mentions {
            let declared_in = self.before.kernel.buffer(value).loops_before as usize;
            let mut is_needed_again = false;
            for (number, range) in loops.iter().enumerate() {
                if number < declared_in && range.contains(&first) && range.contains(&last) {
                    self.forgotten.entry(range.start).or_default().push(value);
                } else {
                    is_needed_again |= range.contains(&last);
                }
            }
            // This changes no verdict, and keeps the state small.
            if !is_needed_again {
                self.forgotten.entry(last).or_default().push(value);
            }
        }
    }

    fn op_at(&self, at: usize) -> &'a Op {
        &self.after.statement(self.order[at]).op
    }

    fn run(&self) -> Result<(), Error> {
        let no_granules = self.memories.map(|memory| Bits::new(memory.granules));
        let start = State {
            defined: BTreeSet::new(),
            claims: Vec::new(),
            owed: BTreeSet::new(),
            pinned: no_granules.clone(),
            spoilt: no_granules,
        };
        let mut entries = HashMap::from([(0, start)]);
        let mut pending = BTreeSet::from([0]);
        while let Some(first) = pending.pop_first() {
            let mut state = entries[&first].clone();
            let mut successors = Vec::new();
            for at in first..self.order.len() {
                let id = self.order[at];
                self.statement(id, &mut state).map_err(|why| {
                    let why = format!("the allocation is wrong: {why}");
                    Error::in_statement(&self.after.kernel, self.after.statement(id), why)
                })?;
                for &value in self.forgotten.get(&at).into_iter().flatten() {
                    state.forget(value);
                }
                let jump = self.jumps.get(&at).copied();
                successors = match self.op_at(at) {
                    Op::Else {} | Op::End {} => vec![jump.unwrap_or(at + 1)],
                    op if op.is_control() => jump.into_iter().chain([at + 1]).collect(),
                    _ => continue,
                };
                break;
            }
            for successor in successors {
                let mut met = entries.get(&successor).unwrap_or(&state).clone();
                met.meet(&state);
                if entries.get(&successor) != Some(&met) {
                    entries.insert(successor, met);
                    pending.insert(successor);
                }
            }
        }
        Ok(())
    }

    /// Those in memory that is allocated.
    fn operands(&self, id: StatementId) -> Result<Vec<Operand<'a>>, String> {
        let mut values = Vec::new();
        if self.before.has(id) {
            let op = &self.before.statement(id).op;
            op.for_each_operand(|_, view| values.push(view.buffer));
        }
        let mut values = values.into_iter();
        let mut views = Vec::new();
        let op = &self.after.statement(id).op;
        op.for_each_operand(|role, view| views.push((role, view)));
        let mut operands = Vec::new();
        for (role, view) in views {
            let value = values.next().unwrap_or(view.buffer);
            let buffer = self.after.kernel.buffer(view.buffer);
            let area = match buffer.space {
                Space::Psum => Area(0),
                Space::Sbuf => Area(1),
                Space::Scratch => Area(2),
                _ => continue,
            };
            let address = self.layout.address(view.buffer);
            let (range, room) = match self.memories.get(area.0) {
                Some(memory) => (memory.granules_of(address, buffer.bytes), memory.granules),
                None => (
                    address as usize..(address + buffer.bytes) as usize,
                    self.layout.scratch_bytes as usize,
                ),
            };
            if range.end > room || buffer.address.is_some_and(|pin| address != u64::from(pin)) {
                return Err(format!("%{} cannot lie at {address}", view.buffer.raw()));
            }
            let place = Extent { area, range };
            operands.push(Operand {
                role,
                view,
                place,
                value,
            });
        }
        Ok(operands)
    }

    fn is_pinned(&self, operand: &Operand) -> bool {
        self.after.kernel.pin(operand.view.buffer).is_some()
    }

    /// Whether the operand reads its buffer, or leaves any of it as it was.
    fn needs_data(&self, operand: &Operand) -> bool {
        let buffer = self.after.kernel.buffer(operand.view.buffer);
        let mut longest_run = 0;
        if operand.role == Role::Write && operand.view.partitions == buffer.partitions {
            for_each_run(operand.view, |run| longest_run = run.len() as u64);
        }
        longest_run != buffer.bytes
    }

    fn statement(&self, id: StatementId, state: &mut State) -> Checked {
        let operands = self.operands(id)?;
        for (n, a) in operands.iter().enumerate() {
            let collides = |b: &&Operand| {
                let may_overlap =
                    a.view.buffer == b.view.buffer || self.is_pinned(a) && self.is_pinned(b);
                !may_overlap && a.place.overlaps(&b.place)
            };
            if let Some(b) = operands[..n].iter().find(collides) {
                let [a, b] = [a, b].map(|operand| operand.view.buffer.raw());
                return Err(format!("%{a} overlaps %{b}"));
            }
        }
        if !self.before.has(id) {
            return self.movement(&operands, state);
        }
        let op = &self.after.statement(id).op;
        let is_product = matches!(op, Op::Matmul { .. } | Op::Transpose { .. });
        let is_part = |operand: &Operand| {
            is_product && operand.role != Role::Read && operand.view.buffer != operand.value
        };
        for operand in &operands {
            let value = operand.value;
            if self.is_pinned(operand) {
                if operand.role == Role::Read || operand.role == Role::Update && !overwrites(op) {
                    self.read_pinned(operand, state)?;
                }
            } else if is_part(operand) && matches!(op, Op::Matmul { begin: false, .. }) {
                if !state.has(&operand.place, value, true) {
                    return Err(format!("it continues no part of %{}", value.raw()));
                }
            } else if state.owed.contains(&value) {
                return Err(format!("a part of %{} has not been merged", value.raw()));
            } else if !is_part(operand) {
                self.read(operand, value, state)?;
            }
        }
        for operand in operands.iter().filter(|own| own.role != Role::Read) {
            if self.is_pinned(operand) {
                self.write_pinned(operand, state);
            } else if is_part(operand) {
                state.overwrite(&operand.place);
                state.claim(&operand.place, operand.value, true);
                state.owed.insert(operand.value);
            } else {
                state.write(&operand.place, operand.value);
            }
        }
        Ok(())
    }

    fn read(&self, operand: &Operand, value: BufferId, state: &State) -> Checked {
        let is_missing = state.defined.contains(&value) && !state.has(&operand.place, value, false);
        if is_missing && self.needs_data(operand) {
            let buffer = operand.view.buffer;
            return Err(format!(
                "%{} lacks the data of %{}",
                buffer.raw(),
                value.raw()
            ));
        }
        Ok(())
    }

    /// The allocator's moves name their destination first, and then their source.
    fn movement(&self, operands: &[Operand], state: &mut State) -> Checked {
        let [to, from, ..] = operands else {
            return Err("a move needs a source and a destination".into());
        };
        let at_source = |claim: &&Claim| claim.place == from.place;
        let moved: Vec<Claim> = state.claims.iter().filter(at_source).cloned().collect();
        if let Some(part) = moved.iter().find(|claim| claim.is_part) {
            for operand in operands.iter().filter(|own| own.place == to.place) {
                self.read(operand, part.value, state)?;
            }
            state.write(&to.place, part.value);
            return Ok(());
        }
        state.overwrite(&to.place);
        if !self.needs_data(to) {
            (moved.iter()).for_each(|claim| state.claim(&to.place, claim.value, false));
        }
        Ok(())
    }

    fn for_each_granules(&self, operand: &Operand, mut visit: impl FnMut(Range<usize>)) {
        let memory = self.memories[operand.place.area.0];
        let address = self.layout.address(operand.view.buffer);
        for_each_run(operand.view, |run| {
            visit(memory.granules_of(address + run.start as u64, run.len() as u64))
        });
    }

    fn read_pinned(&self, operand: &Operand, state: &State) -> Checked {
        let mut is_spoilt = false;
        self.for_each_granules(operand, |granules| {
            is_spoilt |= state.spoilt[operand.place.area.0].has_any(granules)
        });
        match is_spoilt {
            true => Err(format!(
                "another tile has overwritten %{}",
                operand.value.raw()
            )),
            false => Ok(()),
        }
    }

    fn write_pinned(&self, operand: &Operand, state: &mut State) {
        let area = operand.place.area;
        self.for_each_granules(operand, |range| {
            state.pinned[area.0].insert(range.clone());
            state.spoilt[area.0].remove(range.clone());
            let place = Extent { area, range };
            state.claims.retain(|claim| !claim.place.overlaps(&place));
        });
    }
}
