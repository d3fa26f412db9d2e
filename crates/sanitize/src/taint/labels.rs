//! The labels of one memory, and moving them to and from lists in an access's order.

use opentrn_sim::observer::{Access, Memory};

use super::{CLEAN, Label};
use crate::shadow::{
    Block, Cell, Extent, GRANULE, Grid, Hull, Pages, for_each_block, for_each_granule,
};

/// A label for each `unit` bytes of an access.
pub struct Labels {
    pub unit: usize,
    pub values: Vec<Label>,
}

pub enum Shadow {
    /// Bytes that no rectangle holds are clean.
    Grid { pitch: usize, grid: Grid<Label> },
    /// The pages hold each label's difference from the first one. `is_clean` spares inputs the
    /// walk.
    Flat {
        first: Label,
        pages: Pages,
        is_clean: bool,
    },
}

/// The most bytes that can share a label in a copy. `grain` has a bit for each position at which
/// labels change.
pub fn common_unit(grain: usize, accesses: [&Access; 2]) -> usize {
    let positions = accesses.iter().fold(grain, |bits, access| {
        access
            .loops()
            .fold(bits | access.start() | access.run(), |bits, (_, step)| {
                bits | step.unsigned_abs()
            })
    });
    1 << positions.trailing_zeros()
}

/// Splits off an outermost loop that goes down the partitions one by one: their number, and the
/// first one's access.
fn split_rows(access: &Access, pitch: usize) -> (usize, Access) {
    let mut loops: Vec<_> = access.loops().collect();
    let rows = loops
        .pop_if(|(_, step)| *step == pitch as isize)
        .map_or(1, |(count, _)| count);
    (
        rows,
        Access::new(
            access.memory,
            access.element,
            access.start(),
            access.run(),
            &loops,
        ),
    )
}

/// Calls `visit` with the start and end of each stretch of set bits.
#[inline]
fn for_each_stretch(mut bits: u128, mut visit: impl FnMut(usize, usize)) {
    while bits != 0 {
        let start = bits.trailing_zeros();
        let end = start + (bits >> start).trailing_ones();
        visit(start as usize, end as usize);
        bits &= u128::MAX.unbounded_shl(end);
    }
}

/// Raises the labels of some bytes of an access.
#[inline]
fn raise(labels: &mut [Label], shift: u32, start: usize, end: usize, label: Label) {
    labels
        .iter_mut()
        .take(((end - 1) >> shift) + 1)
        .skip(start >> shift)
        .for_each(|own| *own = label.max(*own));
}

impl Shadow {
    pub fn new(memory: Memory, first: Label) -> Shadow {
        match memory.pitch() {
            Some(pitch) => Shadow::Grid {
                pitch,
                grid: vec![Cell(vec![(Block::ALL, first)]); pitch.div_ceil(GRANULE)],
            },
            None => Shadow::Flat {
                first,
                pages: Pages::default(),
                is_clean: first == CLEAN,
            },
        }
    }

    /// `None` if all is clean. Otherwise a number that is no more aligned than any position at
    /// which labels change.
    #[inline]
    pub fn grain(&self, extent: &Extent) -> Option<usize> {
        let mut grain = 0;
        match self {
            Shadow::Grid { pitch, grid } => {
                let mut edges = None;
                for_each_block(extent, *pitch, |granule, block| {
                    for (old, _) in grid[granule].0.iter().filter(|(old, _)| old.meets(block)) {
                        *edges.get_or_insert(0) |= old.bytes ^ old.bytes << 1;
                    }
                });
                for_each_stretch(edges?, |start, end| {
                    grain |= (start..end).fold(GRANULE, |bits, at| bits | at)
                });
            }
            Shadow::Flat { is_clean: true, .. } => {}
            Shadow::Flat { first, pages, .. } => extent.for_each_run(|at| {
                pages.scan(at, extent.run, |stored, at, len| {
                    grain |= if stored == *first { 0 } else { at | len }
                });
            }),
        }
        (grain != 0).then_some(grain)
    }

    /// Calls `visit` with each piece of the extent that is not clean.
    pub fn for_each_piece(&self, extent: &Extent, mut visit: impl FnMut(Label, Hull)) {
        match self {
            Shadow::Grid { pitch, grid } => for_each_block(extent, *pitch, |granule, block| {
                let met = grid[granule].0.iter().filter(|(old, _)| old.meets(block));
                met.for_each(|&(old, label)| visit(label, block.shared(old, granule)));
            }),
            Shadow::Flat { first, pages, .. } => extent.for_each_run(|at| {
                pages.scan(at, extent.run, |stored, at, len| {
                    if stored != *first {
                        visit(stored ^ first, Hull::flat(at, len));
                    }
                });
            }),
        }
    }

    pub fn hull_of(&self, extent: &Extent, wanted: Label) -> Hull {
        let mut hull = Hull::EMPTY;
        self.for_each_piece(extent, |label, piece| {
            hull.widen(if label == wanted { piece } else { Hull::EMPTY })
        });
        hull
    }

    #[inline]
    pub fn clear(&mut self, extent: &Extent) {
        match self {
            Shadow::Grid { pitch, grid } => {
                for_each_block(extent, *pitch, |granule, block| {
                    grid[granule].cut(block, |_, _| true)
                });
            }
            Shadow::Flat { is_clean: true, .. } => {}
            Shadow::Flat { first, pages, .. } => {
                extent.for_each_run(|at| pages.map(at, extent.run, |_, _, _| *first))
            }
        }
    }

    /// `unit` is a power of two.
    pub fn load(&self, access: &Access, unit: usize) -> Labels {
        let mut values = vec![CLEAN; access.bytes().div_ceil(unit)];
        let shift = unit.trailing_zeros();
        match self {
            Shadow::Flat { first, pages, .. } => {
                let mut done = 0;
                access.for_each_run(|run| {
                    pages.scan(run, access.run(), |stored, at, len| {
                        raise(
                            &mut values,
                            shift,
                            done + at - run,
                            done + at - run + len,
                            stored ^ first,
                        );
                    });
                    done += access.run();
                });
            }
            Shadow::Grid { pitch, grid } => {
                let (rows, top) = split_rows(access, *pitch);
                // A partition is like the one above it unless some rectangle starts or ends there.
                let mut edges = if Extent::of(&top).end() - Extent::of(&top).start >= *pitch {
                    u128::MAX
                } else {
                    0
                };
                for_each_block(&Extent::of(access), *pitch, |granule, _| {
                    edges = grid[granule]
                        .0
                        .iter()
                        .fold(edges, |edges, (old, _)| edges | old.rows ^ old.rows << 1);
                });
                let width = values.len() / rows;
                let one_row = top.loops().all(|(_, step)| step.unsigned_abs() < pitch / 2);
                for row in 0..rows {
                    if row > 0 && one_row && edges >> (top.start() / pitch + row) & 1 == 0 {
                        values.copy_within((row - 1) * width..row * width, row * width);
                    } else {
                        load_row(
                            grid,
                            *pitch,
                            &top,
                            row,
                            shift,
                            &mut values[row * width..][..width],
                        );
                    }
                }
            }
        }
        Labels { unit, values }
    }

    /// The bytes must be clean.
    pub fn store(&mut self, access: &Access, Labels { unit, values }: &Labels) {
        match self {
            Shadow::Flat {
                first,
                pages,
                is_clean,
            } => {
                *is_clean = false;
                for_each_streak(access, *unit, values, |at, len, label| {
                    pages.map(at, len, |_, _, _| label ^ *first)
                });
            }
            Shadow::Grid { pitch, grid } => {
                let (rows, top) = split_rows(access, *pitch);
                let lines = Vec::from_iter(values.chunks((values.len() / rows).max(1)));
                let mut row = 0;
                for alike in lines.chunk_by(|a, b| a == b) {
                    let band = u128::MAX >> (128 - alike.len()) << row;
                    for_each_streak(&top, *unit, alike[0], |at, len, label| {
                        let rows = band << (at / *pitch);
                        for_each_granule(at % *pitch, len, |granule, bytes| {
                            grid[granule].add(Block { rows, bytes }, label)
                        });
                    });
                    row += alike.len();
                }
            }
        }
    }
}

/// Fills `labels` with those of `top`, moved down by `down` partitions.
fn load_row(
    grid: &Grid<Label>,
    pitch: usize,
    top: &Access,
    down: usize,
    shift: u32,
    labels: &mut [Label],
) {
    let mut done = 0;
    top.for_each_run(|at| {
        let rows = 1 << (at / pitch + down);
        let column = at % pitch;
        for_each_granule(column, top.run(), |granule, bytes| {
            for &(old, label) in grid[granule]
                .0
                .iter()
                .filter(|(old, _)| old.rows & rows != 0)
            {
                let position = |byte: usize| done + granule * GRANULE + byte - column;
                for_each_stretch(old.bytes & bytes, |start, end| {
                    raise(labels, shift, position(start), position(end), label)
                });
            }
        });
        done += top.run();
    });
}

/// Calls `visit` with the position, length and label of each stretch of an access that is not
/// clean.
fn for_each_streak(
    access: &Access,
    unit: usize,
    labels: &[Label],
    mut visit: impl FnMut(usize, usize, Label),
) {
    let mut done = 0;
    access.for_each_run(|run| {
        // A run of a DMA may end inside an element.
        let mut at = done;
        let end = done + access.run();
        let own = labels
            .get(at / unit..end.div_ceil(unit))
            .unwrap_or_default();
        for streak in own.chunk_by(|a, b| a == b) {
            let next = end.min((at / unit + streak.len()) * unit);
            if streak[0] != CLEAN {
                visit(run + at - done, next - at, streak[0]);
            }
            at = next;
        }
        done = end;
    });
}
