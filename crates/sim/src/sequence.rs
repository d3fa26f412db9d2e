//! Instructions of several parts; `decode::staging` makes them.

use opentrn_isa::Chip;
use opentrn_num::Element;

use crate::emulator::Emulator;
use crate::error::{Result, ensure};
use crate::memory::{ByteStream, Space, View};
use crate::operation::{ArrayTile, Operation, Registers, Transfer};
use crate::variables::{REGIONS_PER_CORE, Span};

/// So many partitions share a list, which runs down them first and then across.
pub(crate) const LIST_ROWS: usize = 16;
/// The same on the tensor engine, by NKI's reference for `indirect`.
pub(crate) const TENSOR_LIST_ROWS: usize = 32;

#[allow(clippy::large_enum_variant, reason = "most parts are operations")]
pub(crate) enum Part {
    Operation(Operation),
    /// Copies bytes, and may take them to other partitions.
    Rearrange {
        from: Sweep,
        to: Sweep,
    },
    /// The same, to the other core's SBUF.
    Send {
        from: Sweep,
        to: Sweep,
    },
    /// Notes that the array gets microscaled weights there.
    HoldWeights(ArrayTile),
    /// Stops the run unless it has them.
    RequireWeights(ArrayTile),
    Gather(List),
    Scatter(List),
}

/// On-chip bytes in any order. `view` covers what they take of each partition.
#[derive(Clone, Copy)]
pub(crate) struct Sweep {
    pub view: View,
    pub stream: ByteStream,
}

/// An indirect operand: element n of `staged` stands for the one that lies index n elements past
/// `origin`.
#[derive(Clone, Copy)]
pub(crate) struct List {
    pub indices: View,
    pub origin: View,
    pub staged: View,
    pub partitions: usize,
    /// How many of them share a list.
    pub group: usize,
}

impl Sweep {
    /// Element `column`, counted from the first of `view`, in some of its rows.
    fn column(view: &View, column: usize, rows: std::ops::Range<usize>) -> Sweep {
        let offset = view.offset + (column * view.element.bytes()) as u32;
        let view = View {
            partition: view.partition,
            ..View::row(view.space, view.element, offset, 1)
        };
        Sweep {
            view,
            stream: view.stream(rows),
        }
    }

    fn span(&self, core: usize) -> Span {
        Span {
            region: core * REGIONS_PER_CORE + self.view.space as usize,
            stream: self.stream,
            columns: None,
        }
    }
}

impl Emulator<'_, '_> {
    pub fn sequence(&mut self, core: usize, parts: &[Part], registers: &mut Registers) -> Result {
        parts.iter().try_for_each(|part| match part {
            Part::Operation(operation) => self.execute(core, operation, None, registers),
            Part::Rearrange { from, to } => self.rearrange((core, from), (core, to)),
            Part::Send { from, to } => {
                ensure!(
                    self.machine.cores.len() == 2,
                    Illegal,
                    "this instruction needs a program of two cores"
                );
                self.rearrange((core, from), (1 - core, to))
            }
            Part::HoldWeights(tile) => {
                self.machine.cores[core].array.hold_microscaled(tile);
                Ok(())
            }
            Part::RequireWeights(tile) => self.machine.cores[core].array.require_microscaled(tile),
            Part::Gather(list) => self.follow(core, list, false),
            Part::Scatter(list) => self.follow(core, list, true),
        })
    }

    /// Each side names its core.
    fn rearrange(
        &mut self,
        (source, from): (usize, &Sweep),
        (target, to): (usize, &Sweep),
    ) -> Result {
        self.note_write(target, &to.view)?;
        self.transfer(&Transfer::between(
            (from.span(source), Element::U8),
            (to.span(target), Element::U8),
            None,
        )?)
    }

    fn follow(&mut self, core: usize, list: &List, scatters: bool) -> Result {
        let size = if list.origin.space == Space::Psum {
            Chip::PSUM_BYTES
        } else {
            self.program.chip().sbuf_bytes
        };
        for first in (0..list.partitions).step_by(list.group) {
            let rows = first..list.partitions.min(first + list.group);
            for n in 0..list.staged.len() {
                let row = first + n % list.group;
                let index = self
                    .number(&Sweep::column(&list.indices, n / list.group, row..row + 1).span(core));
                let far = Sweep::column(&list.origin, index as usize, rows.clone());
                let inside = far.view.extent().end <= size.into();
                ensure!(
                    inside,
                    OutOfBounds,
                    "index {n} of partitions {rows:?} is {index}, past the end of their memory"
                );
                let near = Sweep::column(&list.staged, n, rows.clone());
                let (from, to) = if scatters {
                    (&near, &far)
                } else {
                    (&far, &near)
                };
                self.rearrange((core, from), (core, to))?;
            }
        }
        Ok(())
    }
}
