//! The bit of each 4-byte cell of PSUM that says whether it holds a sum.
//!
//! The bits depend on no data, and nearly always all partitions have the same. So a bank keeps each
//! different set of bits once, with the partitions that have it.

use std::ops::Range;

use opentrn_isa::Chip;
use smallvec::SmallVec;

use crate::memory::{Region, Space, View};
use crate::operation::state;

const CELL_BYTES: usize = 4;
const BANK_BYTES: usize = Chip::PSUM_BANK_BYTES as usize;
const BANKS: usize = Chip::PSUM_BYTES as usize / BANK_BYTES;
const WORDS: usize = BANK_BYTES / CELL_BYTES / 64;

/// A bit for each cell of a bank.
type Cells = [u64; WORDS];
/// A bit for each partition.
type Partitions = u128;

#[derive(Default)]
pub(crate) struct Written([Bank; BANKS]);

struct Bank {
    /// Each partition is in just one, and no two have the same cells.
    classes: SmallVec<[(Partitions, Cells); 2]>,
    /// Those in which a matmul has begun a sum.
    begun: Partitions,
}

/// Which cells of a destination hold a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Held {
    None,
    All,
    Some,
}

impl Default for Bank {
    fn default() -> Bank {
        Bank {
            classes: SmallVec::from_slice(&[(Partitions::MAX, [0; WORDS])]),
            begun: 0,
        }
    }
}

impl Bank {
    fn change(&mut self, partitions: Partitions, changed: impl Fn(Cells) -> Cells) {
        for (members, cells) in std::mem::take(&mut self.classes) {
            self.add(members & !partitions, cells);
            self.add(members & partitions, changed(cells));
        }
    }

    fn add(&mut self, members: Partitions, cells: Cells) {
        match self.classes.iter_mut().find(|class| class.1 == cells) {
            Some(class) => class.0 |= members,
            None if members != 0 => self.classes.push((members, cells)),
            None => {}
        }
    }

    fn cells_of(&self, partition: usize) -> &Cells {
        let mut classes = self.classes.iter();
        let class = classes.find(|(members, _)| members >> partition & 1 == 1);
        &class.expect("each partition is in a class").1
    }
}

fn partitions_of(dst: &View, rows: usize) -> Partitions {
    Partitions::MAX >> (Chip::PARTITIONS - rows) << dst.partition
}

/// Calls `visit` with the bytes of each run in a partition.
fn for_each_run(dst: &View, mut visit: impl FnMut(Range<usize>)) {
    let first_row = View {
        partition: 0,
        ..*dst
    };
    let stream = first_row.stream(0..1);
    stream.for_each_run(|at| visit(at..at + stream.run));
}

fn banks_of(dst: &View) -> Range<usize> {
    let extent = dst.extent();
    extent.start as usize / BANK_BYTES..(extent.end as usize).div_ceil(BANK_BYTES)
}

/// The banks that a destination reaches, and its cells in each.
fn cells_of(dst: &View) -> impl Iterator<Item = (usize, Cells)> {
    let mut banks = [[0; WORDS]; BANKS];
    for_each_run(dst, |bytes| {
        let first = bytes.start / CELL_BYTES;
        let end = bytes.end.div_ceil(CELL_BYTES);
        for word in first / 64..end.div_ceil(64) {
            let from = first.saturating_sub(64 * word);
            let to = (end - 64 * word).min(64);
            banks.as_flattened_mut()[word] |= u64::MAX >> (64 - (to - from)) << from;
        }
    });
    banks_of(dst).map(move |bank| (bank, banks[bank]))
}

impl Written {
    /// Clears the bits of the `banks` aligned banks in which a destination starts.
    pub(super) fn open(&mut self, dst: &View, rows: usize, banks: usize) {
        let first = dst.offset as usize / BANK_BYTES;
        let first = first - first.checked_rem(banks).unwrap_or(0);
        let partitions = partitions_of(dst, rows);
        for bank in self.0.iter_mut().skip(first).take(banks) {
            bank.begun |= partitions;
            bank.change(partitions, |_| [0; WORDS]);
        }
    }

    pub(super) fn mark(&mut self, dst: &View, rows: usize) {
        for (bank, own) in cells_of(dst) {
            let joined = |cells: Cells| std::array::from_fn(|word| cells[word] | own[word]);
            self.0[bank].change(partitions_of(dst, rows), joined);
        }
    }

    pub fn held(&self, dst: &View, rows: usize) -> Held {
        let partitions = partitions_of(dst, rows);
        let mut held = 0;
        let mut missing = 0;
        for (bank, own) in cells_of(dst) {
            let classes = self.0[bank].classes.iter();
            for (_, cells) in classes.filter(|(members, _)| members & partitions != 0) {
                for (cells, own) in cells.iter().zip(own) {
                    held |= own & cells;
                    missing |= own & !cells;
                }
            }
        }
        match (held, missing) {
            (0, _) => Held::None,
            (_, 0) => Held::All,
            _ => Held::Some,
        }
    }

    /// The elements of a destination whose cells hold no sum, as views with their numbers of rows.
    pub(super) fn gaps(&self, dst: &View, rows: usize) -> Vec<(View, usize)> {
        let classes = self.0.iter().flat_map(|bank| &bank.classes);
        let edges = classes.fold(0, |edges, (members, _)| edges | members ^ members << 1);
        let size = dst.element.bytes();
        let mut gaps = Vec::new();
        let mut first = usize::from(dst.partition);
        let end = first + rows;
        while first < end {
            let alike = (edges >> first >> 1).trailing_zeros() as usize + 1;
            let rows = alike.min(end - first);
            let cells = self.0.each_ref().map(|bank| *bank.cells_of(first));
            let is_held = |cell: usize| cells.as_flattened()[cell / 64] >> (cell % 64) & 1 == 1;
            let mut runs: Vec<Range<usize>> = Vec::new();
            for_each_run(dst, |bytes| {
                for at in bytes.step_by(size).filter(|at| !is_held(at / CELL_BYTES)) {
                    match runs.last_mut() {
                        Some(run) if run.end == at => run.end += size,
                        _ => runs.push(at..at + size),
                    }
                }
            });
            let origin = View {
                partition: first as u8,
                ..*dst
            };
            gaps.extend(views_of(&runs, origin).into_iter().map(|view| (view, rows)));
            first += rows;
        }
        gaps
    }

    /// The rows of a destination in whose first bank a matmul has begun a sum, from bit 0 on.
    pub fn begun(&self, dst: &View) -> u128 {
        self.0[dst.offset as usize / BANK_BYTES].begun >> dst.partition
    }

    /// Spells out the bits of a destination's partitions and banks at [`state::WRITTEN`], for an
    /// observer.
    pub fn show(&self, dst: &View, rows: usize, state: Region) {
        for bank in banks_of(dst) {
            let offset = state::WRITTEN as usize + bank * size_of::<Cells>();
            for partition in (usize::from(dst.partition)..).take(rows) {
                let cells = self.0[bank].cells_of(partition);
                let at = partition * Space::State.stride() + offset;
                state.write(at, size_of::<Cells>(), |bytes| {
                    bytes.copy_from_slice(bytemuck::cast_slice(cells))
                });
            }
        }
    }
}

/// One view for each series of equal runs that lie evenly apart, in the partition of `origin`.
fn views_of(runs: &[Range<usize>], origin: View) -> Vec<View> {
    let size = origin.element.bytes() as isize;
    let mut views: Vec<View> = Vec::new();
    for run in runs {
        let len = (run.len() as isize / size) as u16;
        if let Some(view) = views.last_mut().filter(|view| view.loops[0].0 == len) {
            let distance = (run.start as isize - view.offset as isize) / size;
            let (count, step) = view.loops[1];
            let step = if count == 1 { distance as i16 } else { step };
            if distance == count as isize * step as isize {
                view.loops[1] = (count + 1, step);
                view.len += u32::from(len);
                continue;
            }
        }
        views.push(View {
            partition: origin.partition,
            ..View::row(origin.space, origin.element, run.start as u32, len)
        });
    }
    views
}

#[cfg(test)]
mod tests {
    use opentrn_num::Element;

    use super::*;

    /// The partition and first byte of each element.
    fn elements(view: &View, rows: usize) -> Vec<(usize, usize)> {
        let mut found = Vec::new();
        for partition in (usize::from(view.partition)..).take(rows) {
            for_each_run(view, |bytes| {
                found.extend(
                    bytes
                        .step_by(view.element.bytes())
                        .map(|at| (partition, at)),
                )
            });
        }
        found.sort_unstable();
        found
    }

    #[test]
    fn classes_of_partitions_act_as_one_bit_for_each_cell() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut written = Written::default();
        let mut bits = vec![[false; BANKS * BANK_BYTES / CELL_BYTES]; Chip::PARTITIONS];
        let mut seen = Vec::new();
        for _ in 0..400 {
            let element = [Element::F32, Element::Bf16][random.usize(..2)];
            let partition = 32 * random.u8(..4);
            let rows = random.usize(1..=Chip::PARTITIONS - usize::from(partition));
            let inner = (random.u16(1..40), [1, 1, 2, -1][random.usize(..4)]);
            let outer = (random.u16(1..4), [100, -100, 300][random.usize(..3)]);
            let offset = 4 * random.u32(400..1100) + element.bytes() as u32;
            let dst = View {
                partition,
                len: u32::from(inner.0 * outer.0),
                loops: [inner, outer, (1, 0), (1, 0)],
                ..View::row(Space::Psum, element, offset, 1)
            };
            let banks = [0, 0, 0, 0, 0, 0, 1, 2][random.usize(..8)];
            written.open(&dst, rows, banks);
            for row in bits.iter_mut().skip(partition.into()).take(rows) {
                let mut groups = row.chunks_mut(banks.max(1) * BANK_BYTES / CELL_BYTES);
                if let Some(group) = (offset as usize / BANK_BYTES).checked_div(banks) {
                    groups.nth(group).unwrap().fill(false);
                }
            }
            // The second time, all are held.
            for _ in 0..2 {
                let all = elements(&dst, rows);
                let is_missing = |&(row, at): &(usize, usize)| !bits[row][at / CELL_BYTES];
                let missing = Vec::from_iter(all.iter().copied().filter(is_missing));
                let gaps = written.gaps(&dst, rows).into_iter();
                let mut gaps = Vec::from_iter(gaps.flat_map(|(gap, rows)| elements(&gap, rows)));
                gaps.sort_unstable();
                assert_eq!(gaps, missing);
                let expected = match missing.len() {
                    0 => Held::All,
                    count if count == all.len() => Held::None,
                    _ => Held::Some,
                };
                assert_eq!(written.held(&dst, rows), expected);
                seen.push(expected);
                written.mark(&dst, rows);
                (all.iter()).for_each(|&(row, at)| bits[row][at / CELL_BYTES] = true);
            }
        }
        assert!(seen.contains(&Held::None) && seen.contains(&Held::Some));
    }
}
