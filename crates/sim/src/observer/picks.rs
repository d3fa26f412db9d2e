//! Flows that move single elements, some of them by the values of indices and predicates.

use opentrn_isa::AffineTest;
use opentrn_num::{Element, FloatOp, Lane};

use super::{Access, Effect, Flow, Memories, Memory};
use crate::memory::{Space, View};
use crate::operation::{Ramp, state};

/// The vector engine moves values within groups of this many partitions.
const GROUP: usize = 32;
/// The partitions that share their indices in a local gather.
const SHARING: usize = 16;
const KEEP: u8 = 0xff;

#[derive(Clone, Copy, Debug)]
pub struct Pick {
    pub(super) rule: Rule,
    /// The shape of the result, before any fold into an accumulator.
    pub(super) rows: usize,
    pub(super) width: usize,
}

impl Pick {
    pub fn elements(&self) -> usize {
        self.rows * self.width
    }

    /// Whether the program's text alone says which elements are taken.
    pub fn is_fixed(&self) -> bool {
        use Rule::*;
        matches!(
            self.rule,
            Affine(..)
                | From(_)
                | Stretched
                | Shuffled(_)
                | Blocks(_)
                | Masked(_)
                | Planes { .. }
                | Summed { .. }
        )
    }
}

/// A rule that needs values finds them among the effect's reads, by position.
#[derive(Clone, Copy, Debug)]
pub(super) enum Rule {
    /// Where the truth of read 0 is this.
    Where(bool),
    Affine(Ramp, AffineTest),
    /// The bounds that are not constants follow read 0.
    InRange {
        tests: [FloatOp; 2],
        base: f32,
        constants: [Option<f32>; 2],
    },
    /// The whole read, from this position of each row on.
    From(usize),
    /// Read 0 holds indices and read 1 the table. A miss takes the element at its own position.
    Table {
        hit: bool,
    },
    /// By the indices in read 1.
    Shared {
        run: usize,
    },
    /// Those indices themselves.
    SharedIndex {
        run: usize,
    },
    /// Each element of the read makes several neighbours.
    Stretched,
    Shuffled([u8; GROUP]),
    /// Transposed blocks, but for the masked partitions.
    Blocks([u8; GROUP]),
    /// The masked partitions.
    Masked([u8; GROUP]),
    /// Transposed planes of bytes.
    Planes {
        rows: usize,
        columns: usize,
        element_bytes: usize,
    },
    /// The weights, transposed by the permutation in read 0.
    Permuted,
    /// The PSUM cells that hold a sum already, and all those of the rows whose written bits an
    /// earlier program left.
    Summed {
        begun: u128,
    },
}

impl Effect {
    /// How many entries it loads, if it loads the table of a gather.
    pub fn table_entries(&self) -> Option<usize> {
        let write = self
            .write
            .filter(|write| matches!(write.memory, Memory::Latches(_)))?;
        // The first index and the mask come before them.
        (write.start() % Space::State.stride() == state::GATHER_TABLE as usize)
            .then(|| write.elements() / write.rows - 2)
    }

    /// `None` unless it gathers within partitions. Otherwise, whether an index lies past the data.
    /// `entries` are those of the table that was loaded last.
    pub fn gathers_past_the_end(&self, entries: usize, memories: &Memories) -> Option<bool> {
        let integers = |n: usize| memories.values::<i64>(&self.reads[n].0).unwrap_or_default();
        self.reads.iter().find_map(|(read, flow)| match flow {
            Flow::Picked(
                pick @ Pick {
                    rule: Rule::Shared { .. },
                    ..
                },
            ) => {
                let mut taken = 0;
                self.picks(read, pick, memories, |_, _| taken += 1);
                Some(taken < pick.elements())
            }
            Flow::Picked(Pick {
                rule: Rule::Table { hit: true },
                ..
            }) => {
                // A full table that keeps what it misses may be one part of a longer one.
                let may_go_on =
                    self.reads.len() > 2 && entries == usize::from(state::GATHER_ENTRIES);
                let end = integers(1)[0] + entries as i64;
                Some(!may_go_on && integers(0).iter().any(|&index| index >= end))
            }
            _ => None,
        })
    }

    /// Calls `take` with each written element's position and that of the element of `read` that it
    /// takes. This reads memory, so it belongs before the effect.
    pub fn picks(
        &self,
        read: &Access,
        pick: &Pick,
        memories: &Memories,
        mut take: impl FnMut(usize, usize),
    ) {
        let Pick { rule, rows, width } = *pick;
        let len = read.elements() / read.rows;
        let own = |row: usize, column: usize| row * width + column;
        let mut each = |source: &dyn Fn(usize, usize) -> Option<usize>| {
            for (row, column) in
                (0..rows).flat_map(|row| (0..width).map(move |column| (row, column)))
            {
                source(row, column).inspect(|&from| take(own(row, column), from));
            }
        };
        let floats = |n: usize| memories.values::<f32>(&self.reads[n].0).unwrap_or_default();
        let integers = |n: usize| memories.values::<i64>(&self.reads[n].0).unwrap_or_default();
        let shared = |row: usize, slot: usize, columns: usize| {
            (row / SHARING * SHARING + slot % SHARING) * columns + slot / SHARING
        };
        match rule {
            Rule::Where(when) => {
                let truths = floats(0);
                each(&|row, column| {
                    ((truths[own(row, column)] != 0.0) == when).then(|| row * len + column % len)
                });
            }
            Rule::Affine(ramp, test) => {
                each(&|row, column| passes(&ramp, test, row, column).then(|| own(row, column)))
            }
            Rule::InRange {
                tests,
                base,
                constants,
            } => {
                let mut views = (1..).map(floats);
                let verdicts = [0, 1].map(|n| {
                    let bounds = constants[n]
                        .map(|bound| vec![bound; rows])
                        .or_else(|| views.next());
                    let bounds: Vec<_> = bounds
                        .into_iter()
                        .flatten()
                        .flat_map(|bound| vec![bound; width])
                        .collect();
                    let mut positions: Vec<_> = (0..rows * width)
                        .map(|at| base + (at % width) as f32)
                        .collect();
                    f32::combine(memories.simd, tests[n], &mut positions, &bounds);
                    positions
                });
                each(&|row, column| {
                    Some(own(row, column)).filter(|&at| verdicts.iter().all(|all| all[at] != 0.0))
                });
            }
            Rule::From(first) => {
                each(&|row, column| {
                    (first..first + len)
                        .contains(&column)
                        .then(|| row * len + column - first)
                });
            }
            Rule::Table { hit } => {
                let indices = integers(0);
                let tables = integers(1);
                each(&|row, column| {
                    let index = indices[own(row, column)];
                    let table = row * (tables.len() / rows);
                    let first = tables[table];
                    let mask = tables[table + 1];
                    let from = if hit {
                        table + 2 + (index & mask) as usize
                    } else {
                        own(row, column)
                    };
                    ((index & !mask == first) == hit).then_some(from)
                });
            }
            Rule::Shared { run } => {
                let indices = integers(1);
                each(&|row, column| {
                    let index = *indices.get(shared(row, column / run, indices.len() / rows))?
                        as usize
                        + column % run;
                    (index < len).then(|| row * len + index)
                });
            }
            Rule::Stretched => each(&|row, column| Some(row * len + column * len / width)),
            Rule::SharedIndex { run } => each(&|row, column| Some(shared(row, column / run, len))),
            Rule::Shuffled(selectors) => each(&|row, column| {
                let selector = selectors[row % GROUP];
                (selector != KEEP)
                    .then(|| own(row / GROUP * GROUP + usize::from(selector) % GROUP, column))
            }),
            Rule::Blocks(mask) => each(&|row, column| {
                let from_row = row / GROUP * GROUP + column % GROUP;
                let from_column = column / GROUP * GROUP + row % GROUP;
                (mask[row % GROUP] != KEEP).then(|| from_row * len + from_column)
            }),
            Rule::Masked(mask) => {
                each(&|row, column| (mask[row % GROUP] == KEEP).then(|| own(row, column)))
            }
            Rule::Planes {
                rows,
                columns,
                element_bytes,
            } => each(&|_, byte| {
                let plane = byte / element_bytes / (rows * columns);
                let element = byte / element_bytes % (rows * columns);
                Some(
                    ((plane * rows + element % rows) * columns + element / rows) * element_bytes
                        + byte % element_bytes,
                )
            }),
            Rule::Permuted => {
                let selection = floats(0);
                let picked = |column: usize| {
                    selection
                        .iter()
                        .skip(column)
                        .step_by(width)
                        .position(|&x| x != 0.0)
                };
                let picked: Vec<_> = (0..width).map(picked).collect();
                each(&|row, column| picked[column].map(|from| from * len + row));
            }
            Rule::Summed { begun } => {
                let (cells, bits) = written_bits(read, memories);
                each(&|row, column| {
                    let byte = bits[row * (bits.len() / rows) + cells[column] / 8];
                    (byte >> (cells[column] % 8) & 1 == 1 || begun >> row & 1 == 0)
                        .then(|| own(row, column))
                });
            }
        }
    }
}

fn passes(
    Ramp {
        base,
        partition_step,
        pattern,
    }: &Ramp,
    test: AffineTest,
    row: usize,
    mut column: usize,
) -> bool {
    let mut value = base.wrapping_add(partition_step.wrapping_mul(row as i32));
    for (count, step) in pattern.loops() {
        value =
            value.wrapping_add(i32::from(step).wrapping_mul((column % usize::from(count)) as i32));
        column /= usize::from(count);
    }
    match test {
        AffineTest::Gt => value > 0,
        AffineTest::Ge => value >= 0,
        AffineTest::Eq => value == 0,
        AffineTest::Ne => value != 0,
    }
}

/// The cell of each element in a row of `sums`, and for each row the bits that say which cells are
/// written.
fn written_bits(sums: &Access, memories: &Memories) -> (Vec<usize>, Vec<u8>) {
    let pitch = Space::Psum.stride();
    let Memory::Psum(core) = sums.memory else {
        unreachable!("sums are in PSUM")
    };
    let mut cells = Vec::with_capacity(sums.elements());
    sums.for_each_run(|at| {
        cells.extend(
            (at % pitch..at % pitch + sums.run())
                .step_by(sums.element.bytes())
                .map(|byte| byte / 4),
        );
    });
    let bits = View::row(
        Space::State,
        Element::U8,
        state::WRITTEN,
        (state::GATHER_TABLE - state::WRITTEN) as u16,
    );
    let bits = Access::of_view(
        core,
        &View {
            partition: (sums.start() / pitch) as u8,
            ..bits
        },
        sums.rows,
    );
    (cells, memories.bytes(&bits).unwrap_or_default())
}
