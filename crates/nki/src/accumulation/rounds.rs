//! Sums in PSUM that pass from one round of a loop on the chip to the next.
//!
//! A body is traced once, so each matmul is issued for the cells as the first round finds them. One
//! that adds to a sum from before the loop is right in later rounds only if the body leaves that sum
//! open. So each loop notes which cells it carries and which it spoils, and none may be both.

use std::collections::BTreeMap;

use opentrn_backend::ir::BufferId;

use super::{Cells, Marks};
use crate::Result;

/// What a statement does to some cells of one bank.
#[derive(Clone, Copy)]
pub(super) enum Effect {
    Begin,
    /// With `takes_values`, it is right on what another instruction wrote too.
    Add {
        takes_values: bool,
    },
    Zero,
    Overwrite,
    /// They hold a sum again, which the Vector Engine has added up.
    Restore,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mark {
    /// The scope has begun or zeroed them, so their bits owe nothing to what came before it.
    Renewed,
    /// A matmul adds to what the round found there.
    Carried,
    /// The same, and that must not be another instruction's value.
    CarriedSum,
    /// A group has cleared their bits.
    Closed,
    Overwritten,
}

/// What the statements of one loop or branch have done to each bank of each tile.
#[derive(Clone, Default)]
pub(crate) struct Round(BTreeMap<(BufferId, u8), Marks<Mark>>);

impl Round {
    /// Notes the effect in each open scope, from the innermost.
    pub(super) fn note<'a>(
        scopes: impl Iterator<Item = &'a mut Round>,
        bank: (BufferId, u8),
        cells: &Cells,
        effect: Effect,
    ) {
        // For an addition: the cells that no scope so far has renewed.
        let mut inherited = Marks::default();
        inherited.add(Mark::Carried, cells);
        for (depth, round) in scopes.enumerate() {
            let marks = round.0.entry(bank).or_default();
            let renewed = match effect {
                Effect::Begin => {
                    marks.add(Mark::Closed, &cells.whole_rows());
                    Some(cells.whole_rows())
                }
                Effect::Zero => Some(cells.clone()),
                Effect::Add { takes_values } => {
                    for renewed in marks.of(Mark::Renewed) {
                        inherited.remove(Mark::Carried, renewed);
                    }
                    let mark = match takes_values {
                        true => Mark::Carried,
                        false => Mark::CarriedSum,
                    };
                    (inherited.of(Mark::Carried)).for_each(|cells| marks.add(mark, cells));
                    None
                }
                Effect::Overwrite => {
                    marks.add(Mark::Overwritten, cells);
                    continue;
                }
                Effect::Restore => None,
            };
            marks.remove(Mark::Closed, cells);
            marks.remove(Mark::Overwritten, cells);
            if let (0, Some(renewed)) = (depth, renewed) {
                marks.add(Mark::Renewed, &renewed);
            }
        }
    }

    /// Takes over what a scope inside this one has renewed.
    pub fn absorb(&mut self, inner: &Round) {
        for (bank, marks) in &inner.0 {
            let own = self.0.entry(*bank).or_default();
            (marks.of(Mark::Renewed)).for_each(|cells| own.add(Mark::Renewed, cells));
        }
    }

    /// For a loop whose body is complete.
    pub fn check_repeatable(&self) -> Result<()> {
        for marks in self.0.values() {
            let meets = |carried, spoilt| marks.of(carried).any(|cells| marks.holds(spoilt, cells));
            ensure!(
                !meets(Mark::Carried, Mark::Closed) && !meets(Mark::CarriedSum, Mark::Closed),
                "a matmul in this loop adds to a sum from the previous iteration, which is lost \
                 when another matmul or a transpose begins in the same bank of PSUM; give that one \
                 a tile of its own"
            );
            ensure!(
                !meets(Mark::CarriedSum, Mark::Overwritten),
                "a matmul in this loop adds to a sum from the previous iteration, which another \
                 instruction overwrites; keep that sum in SBUF, or pass accumulate=False"
            );
        }
        Ok(())
    }
}
