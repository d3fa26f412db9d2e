//! What each cell of a PSUM tile holds, from which follows how a matmul into it is issued.
//!
//! The chip keeps a bit for each cell. A matmul adds to a cell whose bit is set and overwrites the
//! others, and one that begins a group first clears the bits of its whole bank. A kernel thinks in
//! cells, not in banks, so the trace follows the bits. Where a sum has lost its bit to a later group,
//! the product is made afresh and the old sum added to it.

mod rounds;

use std::collections::{BTreeMap, BTreeSet};

use opentrn_backend::ir::BufferId;
use opentrn_isa::{Chip, Generation};
use smallvec::{SmallVec, smallvec};

use self::rounds::Effect;
pub(crate) use self::rounds::Round;
use crate::layout::{merged, reach};
use crate::storage::Storage;
use crate::{Axis, Result, Tensor, Trace};

const BANK_BYTES: i64 = Chip::PSUM_BANK_BYTES as i64;

/// Bytes of one bank, as ranges that are in order and do not touch.
#[derive(Clone, Debug, Default, PartialEq)]
struct Spans(SmallVec<[[u16; 2]; 4]>);

impl Spans {
    fn whole_bank() -> Spans {
        Spans(smallvec![[0, BANK_BYTES as u16]])
    }

    /// The range must not start before any of ours.
    fn push(&mut self, [start, end]: [u16; 2]) {
        match self.0.last_mut() {
            Some(last) if start <= last[1] => last[1] = last[1].max(end),
            _ => self.0.push([start, end]),
        }
    }

    /// The bytes for which `keep` holds, given whether each set has them.
    fn combined(&self, other: &Spans, keep: fn(bool, bool) -> bool) -> Spans {
        let edges = [self, other].map(|spans| spans.0.as_flattened());
        // A byte is in a set if an odd number of that set's edges have been passed.
        let mut passed = [0; 2];
        let mut result = Spans::default();
        let mut from = 0;
        while let Some(&to) = (0..2).filter_map(|n| edges[n].get(passed[n])).min() {
            if from < to && keep(passed[0] % 2 == 1, passed[1] % 2 == 1) {
                result.push([from, to]);
            }
            for n in 0..2 {
                passed[n] += usize::from(edges[n].get(passed[n]) == Some(&to));
            }
            from = to;
        }
        result
    }
}

/// The same bytes in each of a set of partitions.
#[derive(Clone, Debug)]
struct Cells {
    /// A bit for each partition.
    rows: u128,
    bytes: Spans,
}

impl Cells {
    /// All of the bank in these partitions.
    fn whole_rows(&self) -> Cells {
        Cells {
            rows: self.rows,
            bytes: Spans::whole_bank(),
        }
    }

    fn common(&self, other: &Cells) -> Option<Cells> {
        let rows = Some(self.rows & other.rows).filter(|&rows| rows != 0)?;
        let bytes = self
            .bytes
            .combined(&other.bytes, |ours, theirs| ours && theirs);
        (!bytes.0.is_empty()).then_some(Cells { rows, bytes })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Content {
    /// A sum that a matmul will add to.
    OpenSum,
    /// A sum whose bits were cleared by a later group.
    ClosedSum,
    /// What another instruction wrote.
    Value,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Bank {
    /// Its position in the tile.
    number: u8,
    /// How many loops were open when a memset last cleared a part of it.
    zeroed_at_depth: Option<u8>,
    /// The partitions in which a group has begun.
    begun_rows: u128,
    contents: Marks<Content>,
}

/// For each mark, a set of cells: at most one entry for each mark and set of partitions.
#[derive(Clone, Debug)]
struct Marks<Mark>(SmallVec<[(Mark, Cells); 2]>);

impl<Mark> Default for Marks<Mark> {
    fn default() -> Self {
        Marks(SmallVec::new())
    }
}

impl<Mark: Copy + PartialEq> Marks<Mark> {
    fn of(&self, mark: Mark) -> impl Iterator<Item = &Cells> {
        let entries = self.0.iter().filter(move |entry| entry.0 == mark);
        entries.map(|entry| &entry.1)
    }

    fn holds(&self, mark: Mark, cells: &Cells) -> bool {
        self.of(mark).any(|own| own.common(cells).is_some())
    }

    fn add(&mut self, mark: Mark, cells: &Cells) {
        let mut entries = self.0.iter_mut();
        match entries.find(|entry| entry.0 == mark && entry.1.rows == cells.rows) {
            Some((_, own)) if own.bytes == cells.bytes => {}
            Some((_, own)) => own.bytes = own.bytes.combined(&cells.bytes, |old, new| old || new),
            None => self.0.push((mark, cells.clone())),
        }
    }

    /// Gives those of the cells that had this mark.
    fn remove(&mut self, mark: Mark, cells: &Cells) -> SmallVec<[Cells; 1]> {
        let mut removed = SmallVec::new();
        let mut other_rows = SmallVec::<[Cells; 1]>::new();
        for (_, own) in self.0.iter_mut().filter(|entry| entry.0 == mark) {
            let Some(common) = own.common(cells) else {
                continue;
            };
            own.bytes = own.bytes.combined(&cells.bytes, |old, gone| old && !gone);
            if own.rows != common.rows {
                other_rows.push(Cells {
                    rows: own.rows & !common.rows,
                    bytes: common.bytes.clone(),
                });
            }
            removed.push(common);
        }
        self.0.retain(|(_, own)| !own.bytes.0.is_empty());
        other_rows.iter().for_each(|kept| self.add(mark, kept));
        removed
    }
}

impl Bank {
    fn begin_group(&mut self, cells: &Cells) {
        for sums in self.contents.remove(Content::OpenSum, &cells.whole_rows()) {
            self.contents.add(Content::ClosedSum, &sums);
        }
        self.contents.remove(Content::ClosedSum, cells);
        self.contents.remove(Content::Value, cells);
        self.begun_rows |= cells.rows;
    }

    /// What holds after a branch, whichever of the two ways it went. A sum stays open only if it is
    /// open on both, and any other is restored before a matmul adds to it.
    fn joined(&self, other: &Bank) -> Bank {
        let of = |bank: &'_ Bank, content| Vec::from_iter(bank.contents.of(content).cloned());
        let mut bank = Bank {
            number: self.number,
            zeroed_at_depth: self.zeroed_at_depth.or(other.zeroed_at_depth),
            begun_rows: self.begun_rows & other.begun_rows,
            contents: Marks::default(),
        };
        let either = |content| [of(self, content), of(other, content)].concat();
        for cells in either(Content::Value) {
            bank.contents.add(Content::Value, &cells);
        }
        for cells in [either(Content::OpenSum), either(Content::ClosedSum)].concat() {
            bank.contents.remove(Content::Value, &cells);
            bank.contents.add(Content::ClosedSum, &cells);
        }
        for ours in of(self, Content::OpenSum) {
            for theirs in of(other, Content::OpenSum) {
                if let Some(cells) = ours.common(&theirs) {
                    bank.contents.remove(Content::ClosedSum, &cells);
                    bank.contents.add(Content::OpenSum, &cells);
                }
            }
        }
        // A value can lie over an open sum, and then hides it.
        for cells in either(Content::Value) {
            for hidden in bank.contents.remove(Content::OpenSum, &cells) {
                bank.contents.add(Content::ClosedSum, &hidden);
            }
        }
        bank
    }
}

/// The two ways through a branch on the chip, or through a loop and past it, for the tiles of PSUM
/// that either writes.
#[derive(Clone, Default)]
pub(crate) struct Paths {
    before: BTreeMap<BufferId, Vec<Bank>>,
    /// After the first way, once the trace has gone on to the second.
    after_first: BTreeMap<BufferId, Vec<Bank>>,
}

impl Paths {
    /// Keeps what the first way has left, and starts the second from where that started.
    pub fn turn_back(&mut self, storages: &mut [Storage]) {
        for (&buffer, before) in &self.before {
            let after = std::mem::replace(&mut storages[buffer.index()].banks, before.clone());
            self.after_first.insert(buffer, after);
        }
    }

    /// After a loop that may have no round, a sum that was closed before it may still be.
    pub fn join_skipped(mut self, storages: &mut [Storage]) {
        let has_closed = |bank: &Bank| bank.contents.of(Content::ClosedSum).next().is_some();
        self.before.retain(|_, banks| banks.iter().any(has_closed));
        self.join(storages);
    }

    pub fn join(mut self, storages: &mut [Storage]) {
        for (buffer, before) in self.before {
            let other = self.after_first.remove(&buffer).unwrap_or(before);
            let banks = &mut storages[buffer.index()].banks;
            let bank = |banks: &[Bank], number| {
                let found = banks.iter().find(|bank| bank.number == number);
                found.cloned().unwrap_or(Bank {
                    number,
                    ..Bank::default()
                })
            };
            let numbers = BTreeSet::from_iter(banks.iter().chain(&other).map(|bank| bank.number));
            let joined = |number| bank(banks, number).joined(&bank(&other, number));
            *banks = numbers.into_iter().map(joined).collect();
        }
    }
}

/// How a matmul is issued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Issue {
    Begin,
    Add,
    /// Begin a group, and then add what the cells held.
    Restore,
}

/// The first byte that a view of PSUM touches, and one past the last.
pub(crate) fn span(tile: &Tensor) -> (i64, i64) {
    let (low, high) = reach(tile.free_axes().iter().copied());
    let byte =
        |element: i64| (element.saturating_mul(tile.type_size())).saturating_add(tile.first_byte());
    (byte(low), byte(high).saturating_add(tile.type_size()))
}

/// Each bank of a view, with its cells there.
fn footprint(tile: &Tensor) -> Result<SmallVec<[(u8, Cells); 1]>> {
    let (low, high) = span(tile);
    let last_row = tile.partition.saturating_add(tile.rows());
    ensure!(
        low >= 0 && high <= Chip::PSUM_BYTES.into() && tile.partition >= 0 && last_row <= 128,
        "the access pattern reaches outside PSUM"
    );
    let size = tile.type_size();
    let mut loops = merged(tile.free_axes().iter().copied());
    loops.retain(|axis| axis.step != 0);
    let mut run = size;
    if let Some(&Axis { count, step: 1 }) = loops.last() {
        run *= count;
        loops.pop();
    }
    let mut starts: SmallVec<[i64; 4]> = smallvec![tile.first_byte()];
    for axis in loops {
        let from = |&start: &i64| (0..axis.count).map(move |n| start + n * axis.step * size);
        starts = starts.iter().flat_map(from).collect();
        starts.sort_unstable();
        starts.dedup();
    }
    let rows = (u128::MAX >> (128 - tile.rows())) << tile.partition;
    let mut banks = SmallVec::new();
    for bank in low / BANK_BYTES..=(high - 1) / BANK_BYTES {
        let within = |byte: i64| (byte - bank * BANK_BYTES).clamp(0, BANK_BYTES) as u16;
        let mut bytes = Spans::default();
        let ranges = starts.iter().map(|&start| [start, start + run].map(within));
        for range in ranges.filter(|[start, end]| start < end) {
            bytes.push(range);
        }
        if !bytes.0.is_empty() {
            banks.push((bank as u8, Cells { rows, bytes }));
        }
    }
    Ok(banks)
}

impl Trace {
    fn in_each_bank(
        &mut self,
        tile: &Tensor,
        mut visit: impl FnMut(&mut Bank, &Cells) -> Option<Effect>,
    ) -> Result<()> {
        self.storage(tile)?;
        let banks = &mut self.storages[tile.home.buffer.index()].banks;
        for paths in self.scopes.open_paths() {
            let before = paths.before.entry(tile.home.buffer);
            before.or_insert_with(|| banks.clone());
        }
        for (number, cells) in footprint(tile)? {
            let known = banks.iter().position(|bank| bank.number == number);
            let position = known.unwrap_or_else(|| {
                banks.reserve_exact(1);
                banks.push(Bank {
                    number,
                    ..Bank::default()
                });
                banks.len() - 1
            });
            let effect = visit(&mut banks[position], &cells);
            if let Some(effect) = effect.filter(|_| self.scopes.repeating() > 0) {
                let bank = (tile.home.buffer, number);
                Round::note(self.scopes.open_rounds(), bank, &cells, effect);
            }
        }
        Ok(())
    }

    /// Notes a write by anything but a matmul, if the tile is in PSUM.
    pub(crate) fn note_overwritten(&mut self, tile: &Tensor) -> Result<()> {
        if !tile.in_psum() {
            return Ok(());
        }
        self.in_each_bank(tile, |bank, cells| {
            bank.contents.remove(Content::ClosedSum, cells);
            bank.contents.add(Content::Value, cells);
            Some(Effect::Overwrite)
        })
    }

    /// Adding to zeros and overwriting them are the same, so these cells are right whatever their
    /// bits are.
    pub(crate) fn note_zeroed(&mut self, tile: &Tensor) -> Result<()> {
        let depth = self.scopes.repeating() as u8;
        self.in_each_bank(tile, |bank, cells| {
            bank.contents.remove(Content::Value, cells);
            bank.contents.remove(Content::OpenSum, cells);
            bank.zeroed_at_depth = Some(depth);
            Some(Effect::Zero)
        })
    }

    /// A transpose clears its bank's bits, as a matmul that begins a group does.
    pub(crate) fn note_transposed(&mut self, tile: &Tensor) -> Result<()> {
        self.in_each_bank(tile, |bank, cells| {
            bank.begin_group(cells);
            Some(Effect::Begin)
        })?;
        self.note_overwritten(tile)
    }

    /// After the addition of an [`Issue::Restore`].
    pub(crate) fn note_restored(&mut self, tile: &Tensor) -> Result<()> {
        self.in_each_bank(tile, |bank, cells| {
            bank.contents.remove(Content::Value, cells);
            bank.contents.add(Content::ClosedSum, cells);
            Some(Effect::Restore)
        })
    }

    /// Decides how a product into one bank is issued, and notes it. With no `accumulate`, it adds
    /// to what earlier matmuls wrote, and overwrites the rest.
    pub(crate) fn plan_product(&mut self, dst: &Tensor, accumulate: Option<bool>) -> Result<Issue> {
        let chip = self.chip().name;
        let adds_to_values = self.is_at_least(Generation::Trn3);
        let depth = self.scopes.repeating() as u8;
        let must_add = accumulate == Some(true);
        let mut adds_to_zeros = false;
        let mut plan = |bank: &mut Bank, cells: &Cells| {
            let on_values = bank.contents.holds(Content::Value, cells);
            let is_unbegun = cells.rows & !bank.begun_rows != 0;
            ensure!(
                !(must_add && on_values) || adds_to_values,
                "on {chip} a matmul cannot accumulate on values that another instruction wrote"
            );
            adds_to_zeros = must_add && is_unbegun && bank.zeroed_at_depth.is_some();
            let issue = if accumulate == Some(false) || (on_values && !must_add) {
                Issue::Begin
            } else if on_values
                || bank.contents.holds(Content::ClosedSum, cells)
                || (is_unbegun && bank.contents.holds(Content::OpenSum, cells))
            {
                Issue::Restore
            } else if !is_unbegun || bank.zeroed_at_depth.is_some_and(|zeroed| zeroed < depth) {
                // In a loop, beginning a group on the zeros would lose the sum of the round before.
                Issue::Add
            } else {
                ensure!(
                    !must_add || bank.zeroed_at_depth.is_some(),
                    "`accumulate=True` adds to PSUM that nothing has written; pass \
                     accumulate=False to the first matmul"
                );
                Issue::Begin
            };
            if issue != Issue::Add {
                bank.begin_group(cells);
            }
            if issue != Issue::Restore {
                bank.contents.add(Content::OpenSum, cells);
            }
            Ok(issue)
        };
        let mut issue = Ok(Issue::Begin);
        let takes_values = must_add && adds_to_values;
        self.in_each_bank(dst, |bank, cells| {
            issue = plan(bank, cells);
            issue.as_ref().ok().map(|issue| match issue {
                Issue::Add => Effect::Add { takes_values },
                Issue::Begin | Issue::Restore => Effect::Begin,
            })
        })?;
        if adds_to_zeros && !adds_to_values {
            self.advise(format_args!(
                "on {chip} adding to PSUM that memset cleared is undefined; begin with \
                 accumulate=False"
            ));
        }
        issue
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spans(mask: u8) -> Spans {
        let mut spans = Spans::default();
        for byte in (0..8).filter(|byte| mask >> byte & 1 == 1) {
            spans.push([byte, byte + 1]);
        }
        spans
    }

    #[test]
    fn spans_combine_as_masks_do() {
        for a in 0..=u8::MAX {
            for b in 0..=u8::MAX {
                let combined = |keep| spans(a).combined(&spans(b), keep);
                assert_eq!(combined(|a, b| a && b), spans(a & b));
                assert_eq!(combined(|a, b| a || b), spans(a | b));
                assert_eq!(combined(|a, b| a && !b), spans(a & !b));
            }
        }
    }
}
