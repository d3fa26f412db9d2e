//! Spills from SBUF: a tile goes whole to HBM, and comes back whole before a statement uses it.

use super::scan::{NoRoom, Scan};
use crate::ir::*;
use crate::liveness::Mention;
use crate::program::Position;
use crate::select::dma_engine;

impl Scan<'_, '_> {
    pub(super) fn sbuf_statement(&mut self, own: &[Mention]) -> Result<(), NoRoom> {
        let bring_in_all = |scan: &mut Self| {
            let mut own = own.iter();
            own.try_for_each(|mention| scan.bring_in(mention.buffer, mention.keeps, scan.now))
        };
        if bring_in_all(self).is_err() {
            // The statement's own tiles may be what cuts up the free space.
            self.clear_all();
            bring_in_all(self)?;
        }
        self.emit(own);
        Ok(())
    }

    /// Makes the tile resident where it can stay up to `until`; with `keeps`, with its data.
    pub(super) fn bring_in(
        &mut self,
        tile: BufferId,
        keeps: bool,
        until: Position,
    ) -> Result<(), NoRoom> {
        if self.tiles[tile].resident.is_none() {
            let resident = self.admit(tile, self.program.kernel.buffer(tile).bytes, until)?;
            if let Some(home) = self.tiles[tile].home.filter(|_| keeps) {
                self.transfer(resident, home);
            }
        }
        Ok(())
    }

    pub(super) fn store(&mut self, tile: BufferId, resident: BufferId) {
        let home = self.home(tile);
        self.layout.spilled_bytes += self.program.kernel.buffer(home).bytes;
        self.transfer(home, resident);
    }

    fn transfer(&mut self, to: BufferId, from: BufferId) {
        let kernel = &self.program.kernel;
        let [dst, src] = [to, from].map(|buffer| Region {
            buffer,
            dtype: Dtype::U8,
            partitions: kernel.buffer(buffer).partitions,
            dims: vec![Dim::new(kernel.buffer(buffer).bytes as u32, 1)],
            ..Region::default()
        });
        self.push(dma_engine(kernel.space(&src)), Op::Dma { dst, src });
    }
}
