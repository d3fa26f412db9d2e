//! The tile-level IR, and the pass that makes it.
//!
//! A scheduled program is a [`Program`](crate::nest::Program) in which some runs of nests have
//! become a [`Fusion`]: a tree of loops over tiles of axes that the nests share. Its leaves are
//! stages, each a nest that is run on the tiles of the loops around it.
//!
//! A fusion means what its stages would mean as whole nests, one after another. The loops only say
//! in which order the points are visited, so that a local buffer, which has its full size on paper,
//! never needs more room than its tiles of one round. A sum along a loop's axis is carried from
//! round to round.
//!
//! | Module | Job |
//! |---|---|
//! | `pass` | looks for nests to start from, and puts fusions in their place |
//! | `private` | copies operands that a fusion may need after the other core has reused their memory |
//! | `family`, `import`, `graph` | find the nests that share large values, and make one graph of them |
//! | `rules` | move a row's scale behind a matmul, and take a softmax online |
//! | `search`, `arrange`, `price` | propose blockings, make their loops and stages, and price them |
//! | `masks`, `bounds` | say which blocks a mask leaves whole, and which can be skipped |

mod arrange;
mod bounds;
mod family;
mod graph;
mod import;
pub(crate) mod masks;
mod pass;
mod price;
mod private;
mod rules;
mod search;
mod steps;
mod text;
mod verify;

use opentrn_backend::ir::Chip;

use crate::nest::{Access, Nest, NestBufferId, PerAxis};

pub use pass::run;
pub(crate) use text::parse;
pub(crate) use verify::check;

/// The sums in one bank of PSUM. A section, and a chunk of one, is a multiple of this.
pub(crate) const BANK_ELEMENTS: usize = Chip::PSUM_BANK_BYTES as usize / 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Fusion {
    /// Every stage has these axes, or in place of one that it does not use, an axis of size 1. The
    /// last has size 1, and stands in for rows or a width where there are none.
    pub sizes: PerAxis<usize>,
    /// The axis in the partitions.
    pub rows: usize,
    /// The axis along which the large values lie in each partition.
    pub long: usize,
    /// Temporaries that only the stages reach. They never leave the chip.
    pub locals: Vec<NestBufferId>,
    pub body: Vec<Item>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Stage(Stage),
    Loop(TileLoop),
}

/// Cuts what the loops around it leave of an axis into tiles, and runs its body on each.
#[derive(Clone, Debug, PartialEq)]
pub struct TileLoop {
    pub axis: usize,
    pub tile: usize,
    pub body: Vec<Item>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stage {
    pub role: Role,
    pub nest: Nest,
    /// By how many tiles of rows it follows the stages whose results it reads. That is the software
    /// pipeline: the engines then have work of several rounds to choose from.
    pub lag: usize,
    /// Of [`Stage::SHARES`] blocks that a matmul along the rows must transpose, how many go by DMA.
    pub by_dma: usize,
    /// A matmul along the rows takes its moving operand halved so many times.
    pub halvings: u32,
    /// A local with a value for each row, which may still fall from round to round. The terms of
    /// this stage's sums have the factor `exp(shift)`, so what is carried shrinks as it falls.
    pub shift: Option<NestBufferId>,
}

/// What a stage's tiles are. Attention's scores are spread, its softmax is wide, its matmul with
/// the values goes along, and those for the gradients of keys and values go down.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// A matmul whose result lies over rows and `long`, in PSUM, for the wide stage after it.
    Spread,
    /// Element-wise work over rows and `long`, and reductions along `long`.
    #[default]
    Wide,
    /// A matmul that sums a local along `long`.
    Along,
    /// A matmul that sums a local down the rows.
    Down,
    /// Element-wise work over rows and a width.
    Rows,
    /// Element-wise work over a width, which is in the partitions, and `long`.
    Columns,
}

impl Stage {
    pub const SHARES: usize = 8;
}

impl Role {
    pub fn multiplies(self) -> bool {
        matches!(self, Role::Spread | Role::Along | Role::Down)
    }
}

impl TileLoop {
    /// Whether it takes a wide stage, and the matmuls spread for it, over the chunks of a section.
    pub fn is_of_chunks(&self, fusion: &Fusion) -> bool {
        self.axis == fusion.long
            && matches!(self.body.last(), Some(Item::Stage(it)) if it.role == Role::Wide)
    }
}

impl Fusion {
    /// In the order in which they first run.
    pub fn stages(&self) -> Vec<&Stage> {
        fn collect<'a>(body: &'a [Item], stages: &mut Vec<&'a Stage>) {
            for item in body {
                match item {
                    Item::Stage(stage) => stages.push(stage),
                    Item::Loop(inner) => collect(&inner.body, stages),
                }
            }
        }
        let mut stages = Vec::new();
        collect(&self.body, &mut stages);
        stages
    }

    /// The axis of a stage that is neither `long` nor one of the rows: a matmul's depth, or the
    /// width of a result.
    pub fn width(&self, stage: &Stage) -> usize {
        fn is_looped(body: &[Item], axis: usize) -> bool {
            body.iter().any(|item| {
                matches!(item, Item::Loop(it) if it.axis == axis || is_looped(&it.body, axis))
            })
        }
        let is_width = |&axis: &usize| {
            stage.nest.axes[axis].size > 1 && axis != self.long && !is_looped(&self.body, axis)
        };
        let last = self.sizes.len() - 1;
        (0..last).find(is_width).unwrap_or(last)
    }

    pub fn stages_mut(&mut self) -> Vec<&mut Stage> {
        let mut stages = Vec::new();
        let mut pending: Vec<&mut Item> = self.body.iter_mut().rev().collect();
        while let Some(item) = pending.pop() {
            match item {
                Item::Stage(stage) => stages.push(stage),
                Item::Loop(inner) => pending.extend(inner.body.iter_mut().rev()),
            }
        }
        stages
    }

    pub fn is_local(&self, buffer: NestBufferId) -> bool {
        self.locals.contains(&buffer)
    }

    /// Calls `visit` with each access to a buffer that is not local, and whether it writes.
    pub fn for_each_access(&self, visit: &mut dyn FnMut(&Access, bool)) {
        for Stage { nest, .. } in self.stages() {
            let loads = nest.loads().map(|load| (load, false));
            let stores = nest.stores.iter().map(|store| (&store.to, true));
            for (access, writes) in loads.chain(stores) {
                if !self.is_local(access.buffer) {
                    visit(access, writes);
                }
            }
        }
    }

    pub fn for_each_access_mut(&mut self, visit: &mut dyn FnMut(&mut Access)) {
        let locals = self.locals.clone();
        for Stage { nest, .. } in self.stages_mut() {
            let outside = nest
                .accesses_mut()
                .filter(|it| !locals.contains(&it.buffer));
            outside.for_each(&mut *visit);
        }
    }
}
