//! Spills from PSUM: a tile moves to SBUF for the rest of its life.
//!
//! The other engines use it there. The Tensor Engine cannot, and before trn3 it cannot add to what
//! another engine has copied back either. So later products go to a part: a bank in which they
//! begin a group of their own. When the part leaves PSUM, it is added to the home, or copied there
//! if its first product [would have overwritten](super::sums) those cells. The sum is the same, but
//! for the order in which it is rounded.
//!
//! A spilled tile has at most one part, and has none when any other statement uses it.

use opentrn_isa::Memory;

use super::scan::{NoRoom, Scan, rename};
use super::sums::Sums;
use crate::ir::*;
use crate::liveness::Mention;
use crate::verify::is_legal;

pub(super) struct PartialSum {
    /// The cells of the tile that it stands for.
    cells: View,
    adds: bool,
}

/// The same cells in a buffer that is just their bank.
fn in_bank(cells: View, bank: BufferId) -> View {
    View {
        buffer: bank,
        offset: cells.offset % u64::from(Chip::PSUM_BANK_BYTES),
        ..cells
    }
}

impl Scan<'_, '_> {
    fn sums(&self) -> &Sums {
        let analyse = || Sums::of(self.program, &self.order, self.liveness);
        self.sums.get_or_init(analyse)
    }

    /// Whether this is a tile of PSUM that some product may still write.
    pub(super) fn is_summing(&self, tile: BufferId) -> bool {
        self.memory.kind == Memory::Psum && self.sums().is_written_from(tile, self.now)
    }

    pub(super) fn can_spill(&self, tile: BufferId) -> bool {
        !self.is_summing(tile) || self.sums().is_regular(tile)
    }

    pub(super) fn psum_statement(&mut self, own: &[Mention]) -> Result<(), NoRoom> {
        let mut is_any_spilled = false;
        for &Mention { buffer, .. } in own {
            let is_placed =
                self.tiles[buffer].home.is_none() && self.bring_in(buffer, false, self.now).is_ok();
            if !is_placed {
                if !self.can_spill(buffer) {
                    return Err(NoRoom);
                }
                self.home(buffer);
                is_any_spilled = true;
            }
        }
        if !is_any_spilled {
            self.emit(own);
            return Ok(());
        }
        match self.program.statement(self.current()).op {
            Op::Matmul { dst, begin, .. } => self.product_into_part(dst, begin),
            Op::Transpose { dst, .. } => self.product_into_part(dst, true),
            _ => self.use_homes(own),
        }
    }

    fn product_into_part(&mut self, cells: View, begins: bool) -> Result<(), NoRoom> {
        let tile = cells.buffer;
        let id = self.current();
        let has_same_cells = self.parts.get(&tile).is_some_and(|own| own.cells == cells);
        let continued = (self.tiles[tile].resident).filter(|_| has_same_cells && !begins);
        let bank = match continued {
            Some(bank) => bank,
            None => {
                self.evict(tile);
                let bank = self.admit(tile, Chip::PSUM_BANK_BYTES.into(), self.now)?;
                let adds = self.sums().adds(id);
                self.parts.insert(tile, PartialSum { cells, adds });
                bank
            }
        };
        match self.program.op_mut(id) {
            Op::Matmul { dst, begin, .. } => {
                *dst = in_bank(cells, bank);
                *begin = continued.is_none();
            }
            Op::Transpose { dst, .. } => *dst = in_bank(cells, bank),
            _ => unreachable!("only products go to parts"),
        }
        self.tiles[tile].is_dirty = true;
        self.program.order.push(id);
        Ok(())
    }

    fn use_homes(&mut self, own: &[Mention]) -> Result<(), NoRoom> {
        let spilled: Vec<_> = (own.iter())
            .filter_map(|mention| Some((mention, self.tiles[mention.buffer].home?)))
            .collect();
        for (mention, _) in &spilled {
            self.evict(mention.buffer);
        }
        let mut in_sbuf = self.program.resolved(self.current());
        rename(&mut in_sbuf.op, &self.tiles);
        // Some rules, such as that sources start at the same partition, spare only those in PSUM.
        if !is_legal(&self.program.kernel, &in_sbuf) {
            for &(mention, home) in &spilled {
                let bytes = self.program.kernel.buffer(home).bytes;
                let resident = self.admit(mention.buffer, bytes, self.now)?;
                self.copy_whole(resident, home);
            }
        }
        self.emit(own);
        for (mention, _) in spilled {
            self.evict(mention.buffer);
        }
        Ok(())
    }

    /// Brings the tile's home up to date.
    pub(super) fn drain(&mut self, tile: BufferId, resident: BufferId) {
        let home = self.home(tile);
        let Some(PartialSum { cells, adds }) = self.parts.remove(&tile) else {
            if self.tiles[tile].is_dirty {
                self.copy_whole(home, resident);
            }
            return;
        };
        let src = in_bank(cells, resident);
        let dst = View {
            buffer: home,
            ..cells
        };
        let merge = match adds {
            true => Op::TensorTensor {
                op: AluOp::Add,
                dst,
                a: src,
                b: dst,
            },
            false => Op::Copy { dst, src },
        };
        self.push(Engine::Dve, merge);
    }

    fn copy_whole(&mut self, to: BufferId, from: BufferId) {
        let [dst, src] = [to, from].map(|buffer| self.program.kernel.all_of(buffer));
        self.push(Engine::Dve, Op::Copy { dst, src });
    }
}
