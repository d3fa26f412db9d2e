//! Emits a fusion: walks its loops, and runs each stage on each of its tiles.
//!
//! A local is a fresh tile for each tile of rows, and a load is fetched once for each round of the
//! innermost loop that it moves along. A stage with a lag is put off by so many tiles of rows, and
//! with it whatever reads its results. Nothing else changes the order that the loops give.

mod elementwise;
mod matmuls;

use std::collections::VecDeque;
use std::ops::Range;

use opentrn_hlo::Result;
use rustc_hash::FxHashMap;

use super::Tiler;
use super::patch::{PARTITIONS, Patch, Span, Window, pieces};
use super::pattern::Tile;
use super::route::Way;
use super::value::Value;
use crate::nest::{Access, Nest, NestBufferId, PerAxis};
use crate::schedule::masks::{Cover, Masks};
use crate::schedule::{Fusion, Item, Role, Stage};

/// One round of one loop. No two have the same.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct RoundId(usize);

/// What the loops around a stage leave of each axis.
#[derive(Clone)]
struct Position {
    origin: PerAxis<usize>,
    counts: PerAxis<usize>,
    /// The axis and the round of each loop, outermost first.
    rounds: PerAxis<(usize, RoundId)>,
    /// Where the section starts, inside a loop over sections.
    section: Option<usize>,
}

/// A local's part for one tile of rows, and for one section unless it is carried over them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Part {
    local: NestBufferId,
    offset: i64,
    section: Option<usize>,
}

/// A large value, over the part of a section that is not skipped.
#[derive(Clone)]
struct Large {
    tile: Tile,
    first: usize,
    /// Its value in the place that stands in for the skipped ones.
    skipped: Option<Value>,
}

/// A sum down the rows, for up to 128 places of its width.
struct Column {
    tile: Tile,
    /// Terms that each place in a range is still to get.
    owed: Vec<(Range<usize>, Tile)>,
}

#[derive(Clone, Copy)]
enum Task<'e> {
    /// A stage, or a loop over chunks.
    Run(&'e Item),
    /// What a stage's matmul will need a little later.
    Prepare(&'e Stage),
}

struct Emitter<'e, 't> {
    tiler: &'e mut Tiler<'t>,
    fusion: &'e Fusion,
    masks: Masks<'e>,
    /// What has been put off until each of the tiles of rows from this one on.
    pending: VecDeque<Vec<(Task<'e>, Position)>>,
    /// How many tiles of rows have been begun, and how many rounds.
    tiles: usize,
    rounds: usize,
    /// For each local, the tile of rows until which its latest part has been put off.
    due: FxHashMap<NestBufferId, usize>,
    fetched: FxHashMap<(RoundId, Window), Tile>,
    /// The same as matmuls take them, also by how many times they are halved.
    operands: FxHashMap<(RoundId, Window, u32), Tile>,
    /// For a matmul along the rows, its large operand's blocks.
    turned: FxHashMap<Part, Vec<Tile>>,
    /// Operands, each summed over some skipped places.
    totals: FxHashMap<(RoundId, Window, u32), Tile>,
    large: FxHashMap<Part, Large>,
    rows: FxHashMap<Part, Tile>,
    columns: FxHashMap<Part, Vec<Column>>,
    /// For a shift in a section, the factor by which what is carried shrinks, if anything is.
    factors: FxHashMap<Part, Option<Tile>>,
    /// Each shift as its latest section had it.
    shifts: FxHashMap<Part, Tile>,
}

impl Tiler<'_> {
    pub(super) fn fusion(&mut self, fusion: &Fusion) -> Result<()> {
        let first = self.kernel.kernel().statements.len();
        let working = fusion.footprint();
        self.make_room(working);
        for stage in fusion
            .stages()
            .into_iter()
            .filter(|it| it.role == Role::Rows)
        {
            let mut results = Nest {
                axes: stage.nest.axes.clone(),
                stores: stage.nest.stores.clone(),
                ..Nest::default()
            };
            results
                .stores
                .retain(|store| !fusion.is_local(store.to.buffer));
            let rows = Span::new(fusion.rows, fusion.sizes[fusion.rows]);
            self.admit_beside(&results, Some(rows), working);
        }
        let program = self.program;
        let mut emitter = Emitter {
            tiler: self,
            fusion,
            masks: Masks::new(fusion, &program.buffers),
            pending: VecDeque::new(),
            tiles: 0,
            rounds: 0,
            due: FxHashMap::default(),
            fetched: FxHashMap::default(),
            operands: FxHashMap::default(),
            turned: FxHashMap::default(),
            totals: FxHashMap::default(),
            large: FxHashMap::default(),
            rows: FxHashMap::default(),
            columns: FxHashMap::default(),
            factors: FxHashMap::default(),
            shifts: FxHashMap::default(),
        };
        let whole = Position {
            origin: PerAxis::from_elem(0, fusion.sizes.len()),
            counts: fusion.sizes.clone(),
            rounds: PerAxis::new(),
            section: None,
        };
        emitter.walk(&fusion.body, &whole)?;
        while !emitter.pending.is_empty() {
            emitter.next_tile()?;
        }
        self.balance(first, 0);
        Ok(())
    }
}

fn stages(item: &Item) -> impl Iterator<Item = &Stage> {
    let items = match item {
        Item::Loop(chunks) => &chunks.body[..],
        Item::Stage(_) => std::slice::from_ref(item),
    };
    items.iter().filter_map(|item| match item {
        Item::Stage(stage) => Some(stage),
        Item::Loop(_) => None,
    })
}

impl<'e> Emitter<'e, '_> {
    fn walk(&mut self, body: &'e [Item], at: &Position) -> Result<()> {
        let fusion = self.fusion;
        let is_walked = |item: &Item| matches!(item, Item::Loop(it) if !it.is_of_chunks(fusion));
        for item in body {
            let (Item::Loop(tiles), true) = (item, is_walked(item)) else {
                self.put_off(item, at)?;
                continue;
            };
            for (first, count) in pieces(at.counts[tiles.axis], tiles.tile) {
                let mut inner = at.clone();
                inner.origin[tiles.axis] += first;
                inner.counts[tiles.axis] = count;
                self.rounds += 1;
                inner.rounds.push((tiles.axis, RoundId(self.rounds)));
                if tiles.axis == fusion.long {
                    inner.section = Some(inner.origin[tiles.axis]);
                }
                if !tiles.body.iter().any(is_walked) {
                    self.next_tile()?;
                }
                self.walk(&tiles.body, &inner)?;
            }
        }
        Ok(())
    }

    fn put_off(&mut self, item: &'e Item, at: &Position) -> Result<()> {
        let mut due = self.tiles;
        for stage in stages(item) {
            let read = stage
                .nest
                .loads()
                .map(|load| load.buffer)
                .chain(stage.shift);
            let is_own =
                |local: &NestBufferId| stages(item).any(|it| it.nest.stores[0].to.buffer == *local);
            let ready = read
                .filter(|it| !is_own(it))
                .filter_map(|it| self.due.get(&it));
            due = due.max(ready.fold(self.tiles, |latest, &it| latest.max(it)) + stage.lag);
        }
        let written = || stages(item).flat_map(|stage| &stage.nest.stores);
        due = (written().filter_map(|it| self.due.get(&it.to.buffer))).fold(due, |a, &b| a.max(b));
        self.due.extend(written().map(|it| (it.to.buffer, due)));
        for stage in stages(item).filter(|it| it.role.multiplies() && it.lag > 0) {
            self.add(Task::Prepare(stage), due - (stage.lag - 1).max(1), at)?;
        }
        self.add(Task::Run(item), due, at)
    }

    fn add(&mut self, task: Task<'e>, due: usize, at: &Position) -> Result<()> {
        let Some(later) = (due - self.tiles).checked_sub(1) else {
            return self.run(task, at);
        };
        (self.pending).resize_with(self.pending.len().max(later + 1), Vec::new);
        self.pending[later].push((task, at.clone()));
        Ok(())
    }

    fn next_tile(&mut self) -> Result<()> {
        self.tiles += 1;
        let mut due = self.pending.pop_front().unwrap_or_default();
        // The matmuls that are spread start the longest chain, so they go first.
        due.sort_by_key(|(task, _)| match *task {
            Task::Run(item) => !stages(item).any(|it| it.role == Role::Spread),
            Task::Prepare(stage) => stage.role != Role::Spread,
        });
        due.iter().try_for_each(|(task, at)| self.run(*task, at))
    }

    fn run(&mut self, task: Task, at: &Position) -> Result<()> {
        let item = match task {
            Task::Run(item) => item,
            Task::Prepare(stage) => {
                self.tiler.kernel.resume(stage.nest.nodes[0].origin);
                self.prepare(stage, at);
                return Ok(());
            }
        };
        let last = stages(item)
            .last()
            .and_then(|stage| stage.nest.nodes.last());
        let origin = last.map_or(Default::default(), |node| node.origin);
        self.tiler.kernel.resume(origin);
        self.tiler.check_size(0, origin)?;
        match item {
            Item::Loop(chunks) => self.wide(&Vec::from_iter(stages(item)), chunks.tile, at),
            Item::Stage(stage) => match stage.role {
                Role::Along => self.along(stage, at),
                Role::Down => self.down(stage, at),
                Role::Rows => self.for_rows(stage, at),
                Role::Columns => self.for_columns(stage, at),
                Role::Spread | Role::Wide => unreachable!("the verifier keeps them in chunks"),
            },
        }
        Ok(())
    }

    fn section(&self, at: &Position) -> Range<usize> {
        let long = self.fusion.long;
        at.origin[long]..at.origin[long] + at.counts[long]
    }

    /// At a tile of rows.
    fn row_count(&self, at: &Position) -> usize {
        at.counts[self.fusion.rows].min(PARTITIONS)
    }

    fn cover(&mut self, at: &Position) -> Cover {
        (self.masks).cover(&at.origin, self.row_count(at), at.counts[self.fusion.long])
    }

    /// The part of a local that belongs to this section.
    fn part(&self, local: &Access, at: &Position) -> Part {
        let axes = (0..at.origin.len()).filter(|&axis| axis != self.fusion.long);
        Part {
            local: local.buffer,
            offset: axes
                .map(|it| at.origin[it] as i64 * local.at.strides[it])
                .sum(),
            section: at.section,
        }
    }

    /// The part of a local that all sections have in common.
    fn carried(&self, local: &Access, at: &Position) -> Part {
        Part {
            section: None,
            ..self.part(local, at)
        }
    }

    /// A patch of a range of one axis in the partitions, and one of another in each.
    fn patch(&self, at: &Position, ranges: [(usize, &Range<usize>); 2]) -> Patch {
        let mut origin = at.origin.clone();
        let [rows, free] = ranges.map(|(axis, range)| {
            origin[axis] = origin[axis].max(range.start);
            Span::new(axis, range.len())
        });
        Patch {
            origin,
            rows: Some(rows),
            free: [free][..].into(),
        }
    }

    /// At a tile of rows.
    fn row_range(&self, at: &Position) -> Range<usize> {
        let first = at.origin[self.fusion.rows];
        first..first + self.row_count(at)
    }

    /// The round of the innermost loop along which an access moves.
    fn round_of(access: &Access, at: &Position) -> RoundId {
        let moving = (at.rounds.iter()).rfind(|(axis, _)| access.at.strides[*axis] != 0);
        moving.map_or(RoundId::default(), |&(_, round)| round)
    }

    fn fetch(&mut self, access: &Access, patch: &Patch, at: &Position) -> Tile {
        self.fetch_by(Way::Cheapest, access, patch, at)
    }

    fn fetch_by(&mut self, way: Way, access: &Access, patch: &Patch, at: &Position) -> Tile {
        let key = (Self::round_of(access, at), patch.window(access));
        let tile = self.fetched.entry(key);
        tile.or_insert_with_key(|(_, window)| self.tiler.fetch_by(window, way))
            .clone()
    }
}

/// Some of the places of a tile of one loop, whose first is place `first`.
fn slice(tile: &Tile, first: usize, range: &Range<usize>) -> Tile {
    let step = i64::from(tile.dims[0].step);
    let part = tile.with_dims(vec![super::patch::dim(range.len(), step)]);
    part.advanced((range.start - first) as i64 * step)
}

/// The pieces of a range that lie between multiples of `length` from its start.
fn cut(range: &Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let start = range.start;
    pieces(range.len(), length).map(move |(first, count)| start + first..start + first + count)
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|both| !both.is_empty())
}
