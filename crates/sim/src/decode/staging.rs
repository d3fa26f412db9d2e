//! Instructions that are carried out as several simpler parts, which pass their results through
//! [`Space::Staging`].
//!
//! A decoder describes the earlier parts as it goes, and returns the last. Each part is a
//! computation or a copy that the observers know already, so the sanitizer follows data through
//! such an instruction with no rule of its own.

use std::cell::{Cell, RefCell};

use opentrn_isa::{Dtype, Engine, Generation, Listed, Pattern, Tile};
use opentrn_num::{Element, FloatOp};

use super::Decoder;
use crate::error::{Result, ensure};
use crate::evidence::Rule;
use crate::memory::{ByteStream, Loop, Space, View};
use crate::operation::{Computation, Compute, Operand, Operation, Stage};
use crate::sequence::{LIST_ROWS, List, Part, Sweep, TENSOR_LIST_ROWS};

/// The parts of the instruction that is being decoded.
pub(crate) struct Staging {
    parts: RefCell<Vec<Part>>,
    /// The bytes of each row that are taken.
    used: Cell<usize>,
}

/// Results start on cache lines, and each engine has every fifth line for that. Stochastic rounding
/// counts the writes to a place, and a place that two engines shared would make that count depend
/// on the schedule.
const LINE_BYTES: usize = 64;

impl Staging {
    pub fn new(engine: Engine) -> Staging {
        let first = super::microscaling::WEIGHT_BYTES + engine as usize * LINE_BYTES;
        Staging {
            parts: RefCell::default(),
            used: first.into(),
        }
    }
}

/// One loop of a [`Sweep`]: a count and a step.
#[derive(Clone, Copy)]
pub(super) enum Axis {
    /// The step counts partitions.
    Down(usize, isize),
    /// The step counts elements.
    Across(usize, isize),
}

/// Walks from the first element of `view`, innermost axis first. The caller has checked the bounds.
pub(super) fn sweep(view: View, axes: &[Axis]) -> Sweep {
    let loops = axes.iter().map(|&axis| match axis {
        Axis::Down(count, step) => Loop {
            count,
            step: step * view.space.stride() as isize,
        },
        Axis::Across(count, step) => Loop {
            count,
            step: step * view.element.bytes() as isize,
        },
    });
    let stream = ByteStream::new(view.stream(0..1).start, view.element.bytes(), loops);
    Sweep {
        view,
        stream: stream.expect("no sweep has more than six axes"),
    }
}

/// Elements of a staged row, from the `first`, by counts and steps, innermost first.
pub(super) fn walk(row: View, first: usize, loops: &[(u16, i16)]) -> View {
    View {
        offset: row.offset + (first * row.element.bytes()) as u32,
        len: loops.iter().map(|&(count, _)| u32::from(count)).product(),
        loops: std::array::from_fn(|n| loops.get(n).copied().unwrap_or((1, 0))),
        ..row
    }
}

/// The computation `(input 0 ops[0] input 1) ops[1] input 2`, with as many of the two operations as
/// are given.
pub(super) fn floats(ops: &[FloatOp]) -> Computation {
    Computation::Floats([0, 1].map(|n| {
        ops.get(n).map(|&op| Stage {
            op,
            reversed: false,
        })
    }))
}

impl Decoder<'_> {
    /// Room for an intermediate result, in every partition.
    pub(super) fn staged(&self, element: Element, len: usize) -> Result<View> {
        let offset = self.staging.used.get();
        let end = offset + (len * element.bytes()).next_multiple_of(Engine::ALL.len() * LINE_BYTES);
        let fits = len <= u16::MAX.into() && end <= Space::STAGING_BYTES;
        ensure!(
            fits,
            Unsupported,
            "so many elements in a partition for this instruction; split it in two"
        );
        self.staging.used.set(end);
        Ok(View::row(
            Space::Staging,
            element,
            offset as u32,
            len as u16,
        ))
    }

    pub(super) fn first(&self, part: Part) {
        self.staging.parts.borrow_mut().push(part);
    }

    pub(super) fn first_compute(&self, compute: Compute) {
        self.first(Part::Operation(Operation::Compute(compute)));
    }

    /// Computes `len` elements for a later part.
    pub(super) fn stage(
        &self,
        computation: Computation,
        partitions: u8,
        (element, len): (Element, usize),
        inputs: &[Operand],
    ) -> Result<View> {
        let result = self.staged(element, len)?;
        self.first_compute(self.compute(computation, partitions, result, inputs));
        Ok(result)
    }

    /// A copy of `src` whose elements lie side by side.
    pub(super) fn packed(&self, src: View, partitions: u8) -> Result<View> {
        self.stage(
            Computation::Move,
            partitions,
            (src.element, src.len()),
            &[Operand::View(src)],
        )
    }

    /// Stands for an operand whose elements are named by a list of offsets. [`Self::sequence`]
    /// writes it back.
    pub(super) fn listed(&self, listed: Listed, dtype: Dtype, partitions: u8) -> Result<View> {
        ensure!(
            self.chip.generation >= Generation::Trn3,
            Illegal,
            "an indirect operand needs trn3"
        );
        let group = if self.engine == Engine::Pe {
            TENSOR_LIST_ROWS
        } else {
            LIST_ROWS
        };
        self.relies.on(Rule::ListedOperand);
        let row = |address, len| Tile {
            address,
            pattern: Pattern {
                steps: [1],
                counts: [len],
            },
        };
        let index_rows = partitions.min(128).next_multiple_of(group as u8);
        let indices = self.view(
            &row(listed.indices, listed.count.div_ceil(group as u16)),
            Dtype::U16,
            index_rows,
        )?;
        let origin = self.view(&row(listed.origin, 1), dtype, partitions)?;
        let is_sum = self.engine == Engine::Pe && origin.space == Space::Psum;
        ensure!(!is_sum, Unsupported, "an indirect destination of a matmul");
        let staged = self.staged(origin.element, listed.count.into())?;
        self.first(Part::Gather(List {
            indices,
            origin,
            staged,
            partitions: partitions.into(),
            group,
        }));
        Ok(staged)
    }

    /// The whole instruction, given its last part.
    pub(super) fn sequence(&self, last: Operation) -> Operation {
        let mut parts = self.staging.parts.take();
        if parts.is_empty() {
            return last;
        }
        parts.push(Part::Operation(last));
        let writes = |staged: View, part: &Part| match part {
            Part::Operation(Operation::Compute(Compute { dst, .. })) => {
                dst.space == staged.space && dst.offset == staged.offset
            }
            _ => false,
        };
        let scatters = parts.iter().filter_map(|part| match part {
            Part::Gather(list) if parts.iter().any(|part| writes(list.staged, part)) => {
                Some(Part::Scatter(*list))
            }
            _ => None,
        });
        parts.extend(scatters.collect::<Vec<_>>());
        Operation::Sequence(parts)
    }
}
