//! Windows, as buffers of the kernel whose place the run decides.

use opentrn_backend::ir::{Column, Dtype, Places, Space};

use super::Tiler;
use crate::nest::{Access, Opening, Place};

impl Tiler<'_> {
    pub(super) fn open(&mut self, opening: &Opening) {
        let window = opening.window.buffer;
        let hbm = match &opening.place {
            Place::Displaced { start, index, step } => {
                let start = self.under(start, opening.is_written);
                let index = self.word(index);
                self.memory.displace(window);
                self.kernel.displaced(start, index, *step)
            }
            Place::ByRound(starts) => {
                let starts = starts.iter();
                let starts = starts.map(|start| self.under(start, opening.is_written));
                let places = Places(starts.map(|start| (start.buffer, start.offset)).collect());
                let bytes = self.program.buffers[window].bytes as u64;
                (self.kernel).buffer(Space::Argument(places.into()), Dtype::U8, 1, bytes)
            }
        };
        self.memory.bind(window, hbm);
    }

    /// A byte in HBM, which is up to date and, if it is to be written, has no copy in SBUF.
    fn under(&mut self, start: &Access, is_written: bool) -> Column {
        let hbm = match is_written {
            true => self.evict(start.buffer),
            false => self.saved(start.buffer),
        };
        hbm.typed(Dtype::U8).column(start.at.offset as u64)
    }
}
