//! Which of a kernel's tiles SBUF and PSUM hold at this moment.
//!
//! Tiles take turns at an address, and a spill moves one. So a tile is where an instruction last
//! wrote it, until a write to another tile touches its bytes.

use std::path::Path;

use opentrn_sanitize::{PlacedTile, Subject, TensorName};
use opentrn_sim::Place;
use opentrn_sim::observer::{Access, Memory};

use crate::{Outcome, number};

#[derive(Default)]
pub(crate) struct Residents<'a> {
    /// The one that was written last comes last.
    tiles: Vec<PlacedTile<'a>>,
    /// The instruction at which the user stopped.
    pub focus: Option<Place>,
}

/// By its name, or by `FILE:LINE` or `:LINE` of its making.
pub(crate) fn is_called(tensor: &TensorName, text: &str) -> bool {
    tensor.name.as_deref() == Some(text)
        || text.rsplit_once(':').is_some_and(|(file, line)| {
            line.parse() == Ok(tensor.line) && Path::new(&tensor.file).ends_with(file)
        })
}

fn is_on(core: usize, tile: &PlacedTile) -> bool {
    matches!(tile.memory, Memory::Sbuf(own) | Memory::Psum(own) if own == core)
}

/// Such as ``sbuf(0,0x4000)  `a`, float32[128, 512], made at add.py:9``.
pub(crate) fn describe(tile: &PlacedTile) -> String {
    let memory = match tile.memory {
        Memory::Psum(_) => "psum",
        _ => "sbuf",
    };
    let first = tile.partitions.start;
    format!("{memory}({first},{:#x})  {}", tile.bytes.start, tile.tensor)
}

impl<'a> Residents<'a> {
    pub fn note_write(&mut self, subject: &'a Subject<'a>, place: Place, write: &Access) {
        let Some(pitch) = write.memory.pitch() else {
            return;
        };
        let partition = write.start() / pitch;
        let byte = write.start() % pitch;
        let operands = || subject.sources.names(place.core).tiles_at(place);
        let is_written = |tile: &PlacedTile| {
            tile.overlaps(write.memory, &(partition..partition + 1), &(byte..byte + 1))
        };
        if let Some(tile) = operands().find(is_written) {
            // A spill copies a tile to another memory, and what stays behind goes stale.
            let source = operands()
                .find(|own| std::ptr::eq(own.tensor, tile.tensor) && own.memory != tile.memory);
            self.tiles.retain(|old| {
                !old.overlaps(tile.memory, &tile.partitions, &tile.bytes)
                    && Some(old) != source.as_ref()
            });
            self.tiles.push(tile);
        }
    }

    pub fn list(&self, subject: &Subject, core: usize) -> Vec<String> {
        if subject.sources.names(core).tiles().next().is_none() {
            return vec!["the program names no tiles; a NEFF of an NKI kernel does".into()];
        }
        let own = self.tiles.iter().filter(|tile| is_on(core, tile));
        let lines = Vec::from_iter(own.map(describe));
        match lines.is_empty() {
            true => vec!["no tile has been written yet".into()],
            false => lines,
        }
    }

    /// The tile that `NAME` or `NAME@ADDRESS` means, if any tile of the program has that name. Of
    /// several, it is an operand of the instruction in focus, or else the one written last.
    pub fn find(
        &self,
        subject: &'a Subject<'a>,
        core: usize,
        text: &str,
    ) -> Option<Outcome<PlacedTile<'a>>> {
        let (name, address) = (text.rsplit_once('@'))
            .and_then(|(name, address)| Some((name, Some(number::<usize>(address).ok()?))))
            .unwrap_or((text, None));
        let names = subject.sources.names(core);
        names.tiles().find(|tensor| is_called(tensor, name))?;
        let suits = |tile: &PlacedTile| {
            is_on(core, tile)
                && is_called(tile.tensor, name)
                && address.is_none_or(|address| address == tile.bytes.start)
        };
        let focus = self.focus.filter(|place| place.core == core);
        let operands = focus.into_iter().flat_map(|place| names.tiles_at(place));
        let operands = Vec::from_iter(operands.filter(suits));
        let held = || self.tiles.iter().rev().filter(|tile| suits(tile));
        let found = held().find(|tile| operands.contains(tile));
        let found = found.or_else(|| held().next()).or(operands.first());
        Some(found.cloned().ok_or(format!(
            "{text:?} is not on the chip now: it is yet to be written, or another tile has taken \
             its place; `tiles` lists those that are"
        )))
    }
}
