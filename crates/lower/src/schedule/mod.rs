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

mod text;
mod verify;

use crate::nest::{Access, Nest, NestBufferId, PerAxis};

pub(crate) use text::parse;
pub(crate) use verify::check;

#[derive(Clone, Debug, PartialEq)]
pub struct Fusion {
    /// Every stage has these axes, or in place of one that it does not use, an axis of size 1.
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
    pub nest: Nest,
    /// By how many tiles of rows it follows the stages whose results it reads. That is the software
    /// pipeline: the engines then have work of several rounds to choose from.
    pub lag: usize,
    /// A local with a value `m` for each row, which may still grow from round to round. The terms
    /// of this stage's sums have the factor `exp(-m)`, so what is carried shrinks as `m` grows.
    pub shift: Option<NestBufferId>,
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
        let mut pending: Vec<&mut Item> = self.body.iter_mut().collect();
        while let Some(item) = pending.pop() {
            match item {
                Item::Loop(inner) => pending.extend(&mut inner.body),
                Item::Stage(stage) => (stage.nest.accesses_mut())
                    .filter(|access| !self.locals.contains(&access.buffer))
                    .for_each(&mut *visit),
            }
        }
    }
}
