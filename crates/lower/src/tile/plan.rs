//! Chooses what the partitions hold in a nest without a product, and how large its tiles are.
//!
//! A tile is as large as lets the values that are live at once fit `WORKING_BYTES`. The patches of
//! a tiling cover each point of the nest once, and the reduced axes are the innermost loops of
//! each.

use index_vec::index_vec;
use opentrn_backend::cost::Nanoseconds;
use opentrn_backend::ir::Chip;
use opentrn_hlo::BinaryOp;

use super::Tiler;
use super::across::summed_axis;
use super::patch::{PARTITIONS, Patch, Span, chunks, largest_chunk, pieces};
use crate::nest::{
    Access, Axis, AxisKind, Nest, NodeId, NodeOp, PerAxis, PerBuffer, PerNode, Program,
    ProgramStep, Store,
};
use crate::passes::MOST_REVISITED;
use crate::passes::reshape::beside_squares;
use crate::schedule::BANK_ELEMENTS;

/// Bytes of each partition for the values that are live at once. The back end keeps a few patches
/// in flight. The number is a guess.
const WORKING_BYTES: usize = 32 << 10;
/// In each partition. A guess.
pub const MOST_TILE_ELEMENTS: usize = 2048;
const LEAST_TILE_ELEMENTS: usize = 256;
/// Only a sum can cross partitions in one instruction. Other reductions take a transpose for each
/// result. The number is a guess.
const MOST_TRANSPOSED_RESULTS: usize = 8;

pub struct MapTiling<'n> {
    nest: &'n Nest,
    /// All the whole rows. Each takes `scale` indices of the axis; those left over make a last,
    /// short row.
    pub rows: Option<Span>,
    /// The axes of the free spans, the reduced ones last.
    free: PerAxis<usize>,
    most_elements: usize,
    /// Whether each tile must hold the reduced axes whole.
    whole: bool,
    /// Whether it goes back over a reduced axis that is [in the partitions](super::across).
    pub is_across: bool,
}

impl MapTiling<'_> {
    /// The free sizes and largest chunk of rows that take `length` indices of the row axis.
    fn cut(&self, length: usize) -> (PerAxis<usize>, PerAxis<usize>) {
        let size = |&axis: &usize| {
            if self.rows.is_some_and(|rows| rows.axis == axis) {
                length
            } else {
                self.nest.axes[axis].size
            }
        };
        let sizes: PerAxis<usize> = self.free.iter().map(size).collect();
        let most = self.most_elements.max(if self.whole {
            self.nest.extent(Axis::is_reduced)
        } else {
            1
        });
        let chunk = largest_chunk(&sizes, |chunk| chunk.iter().product::<usize>() <= most);
        (sizes, chunk)
    }

    /// (first index, partitions, indices in each) along the row axis.
    fn blocks(&self) -> impl Iterator<Item = (usize, usize, usize)> {
        let Span { count, scale, .. } = self.rows.unwrap_or(Span::new(0, 1));
        let rest = self
            .rows
            .map_or(0, |rows| self.nest.axes[rows.axis].size - count * scale);
        let whole =
            pieces(count, PARTITIONS).map(move |(first, count)| (first * scale, count, scale));
        whole.chain((rest > 0).then_some((count * scale, 1, rest)))
    }

    fn patch(
        &self,
        first: usize,
        partitions: usize,
        chunk: impl Iterator<Item = (usize, usize)>,
    ) -> Patch {
        let rows = self.rows.map(|rows| Span {
            count: partitions,
            ..rows
        });
        let mut patch = Patch {
            origin: PerAxis::from_elem(0, self.nest.axes.len()),
            rows,
            free: PerAxis::new(),
        };
        rows.into_iter()
            .for_each(|rows| patch.origin[rows.axis] = first);
        for (&axis, (start, count)) in self.free.iter().zip(chunk) {
            patch.origin[axis] += start;
            patch.free.push(Span::new(axis, count));
        }
        patch
    }

    /// How many of the free axes are not reduced.
    fn kept(&self) -> usize {
        (self.free).partition_point(|&axis| !self.nest.axes[axis].is_reduced())
    }

    /// All patches, in groups that add to the same results.
    pub fn groups(&self) -> Vec<Vec<Patch>> {
        let axes = &self.nest.axes;
        let kept = self.kept();
        let rows_reduced = self.rows.is_some_and(|rows| axes[rows.axis].is_reduced());
        let mut groups: Vec<Vec<Patch>> = Vec::new();
        let mut first_chunk = None;
        for (first, partitions, length) in self.blocks() {
            let (sizes, mut most) = self.cut(length);
            let base = if rows_reduced { 0 } else { groups.len() };
            if rows_reduced {
                let shared: &PerAxis<usize> = first_chunk.get_or_insert(most.clone());
                most[..kept].copy_from_slice(&shared[..kept]);
            }
            let inner = chunks(&sizes[kept..], &most[kept..]);
            for (number, outer) in chunks(&sizes[..kept], &most[..kept]).iter().enumerate() {
                groups.resize_with(groups.len().max(base + number + 1), Vec::new);
                let patches = inner
                    .iter()
                    .map(|inner| self.patch(first, partitions, outer.iter().chain(inner).copied()));
                groups[base + number].extend(patches);
            }
        }
        groups
    }
}

/// How many a nest does for each of its points, and how many only once for each result of its sums.
#[derive(Clone, Copy)]
struct Operations {
    on_points: Nanoseconds,
    on_results: Nanoseconds,
}

impl Operations {
    fn of(nest: &Nest) -> Operations {
        let phases = (nest.axes.iter().any(Axis::is_reduced)).then(|| nest.phases());
        let sweeps = |&id: &NodeId| phases.as_ref().is_none_or(|phases| phases[id].sweeps);
        let all = || nest.nodes.iter().filter(|node| !node.operands.is_empty());
        let on_points = all().filter(|it| it.operands.iter().any(sweeps)).count();
        Operations {
            on_points: on_points.max(1) as Nanoseconds,
            on_results: (all().count() - on_points) as Nanoseconds,
        }
    }
}

impl Tiler<'_> {
    pub(super) fn plan<'n>(&self, nest: &'n Nest) -> MapTiling<'n> {
        let whole = nest.revisits_reduced_axes();
        let most_elements =
            (WORKING_BYTES / 4 / most_live(nest)).clamp(LEAST_TILE_ELEMENTS, MOST_TILE_ELEMENTS);
        let plan = |rows: Option<Span>| {
            let mut free: PerAxis<usize> = (0..nest.axes.len()).collect();
            free.retain(|axis| rows.is_none_or(|rows| rows.axis != *axis || rows.scale > 1));
            free.sort_by_key(|&axis| nest.axes[axis].is_reduced());
            MapTiling {
                nest,
                rows,
                free,
                most_elements,
                whole,
                is_across: false,
            }
        };
        let only_sums = nest
            .nodes
            .iter()
            .all(|node| !matches!(node.op, NodeOp::Reduce(op) if op != BinaryOp::Add));
        let crosses = !whole
            && (only_sums || nest.extent(|axis| !axis.is_reduced()) <= MOST_TRANSPOSED_RESULTS);
        let axes = (0..nest.axes.len()).filter(|&axis| crosses || !nest.axes[axis].is_reduced());
        let candidates = axes.flat_map(|axis| {
            let size = nest.axes[axis].size;
            self.scales(nest, axis).into_iter().map(move |scale| {
                Some(Span {
                    axis,
                    count: size / scale,
                    scale,
                })
            })
        });
        let plans = [None].into_iter().chain(candidates).map(plan);
        // The sums of a patch fit a bank, and the patches of a group are no more than one whole
        // tile.
        let summed = summed_axis(nest).filter(|&axis| whole && nest.axes[axis].size >= PARTITIONS);
        let across = summed.into_iter().flat_map(|axis| {
            let size = nest.axes[axis].size;
            let results = nest.extent(|axis| !axis.is_reduced());
            let mut scales = self.scales(nest, axis);
            scales.retain(|scale| *scale == 1 || *scale * results <= BANK_ELEMENTS);
            scales.into_iter().map(move |scale| MapTiling {
                most_elements: match scale {
                    1 => BANK_ELEMENTS.min(MOST_REVISITED / size.div_ceil(PARTITIONS)),
                    _ => BANK_ELEMENTS,
                },
                whole: false,
                is_across: true,
                ..plan(Some(Span {
                    axis,
                    count: size / scale,
                    scale,
                }))
            })
        });
        let operations = Operations::of(nest);
        let best = (plans.chain(across)).min_by_key(|plan| self.cost(plan, operations));
        best.unwrap_or_else(|| plan(None))
    }

    /// How many indices of an axis a row might take: what fills the partitions, or what a buffer's
    /// layout suggests.
    fn scales(&self, nest: &Nest, axis: usize) -> PerAxis<usize> {
        let size = nest.axes[axis].size;
        let exact = (PARTITIONS / 4..=PARTITIONS)
            .rev()
            .find(|rows| size.is_multiple_of(*rows));
        let mut scales = PerAxis::from_slice(&[1, size / exact.unwrap_or(size)]);
        if exact != Some(PARTITIONS) {
            scales.extend([size / PARTITIONS, size.div_ceil(PARTITIONS)]);
        }
        for access in nest.accesses().filter(|access| access.at.strides[axis] > 0) {
            let row_bytes = self
                .memory
                .layout(access.buffer)
                .map(|layout| layout.inner)
                .or(self.wanted_rows[access.buffer]);
            let step = access.at.strides[axis] * access.element.bytes() as i64;
            scales.extend(
                row_bytes
                    .filter(|bytes| bytes % step == 0)
                    .map(|bytes| (bytes / step) as usize),
            );
        }
        scales.retain(|scale| (1..size).contains(scale));
        scales.sort_unstable();
        scales.dedup();
        scales
    }

    fn cost(&self, plan: &MapTiling, operations: Operations) -> Nanoseconds {
        let nest = plan.nest;
        let sums_partitions = plan.rows.filter(|rows| nest.axes[rows.axis].is_reduced());
        let blocks = plan.rows.map_or(1, |rows| rows.count.div_ceil(PARTITIONS));
        let samples = plan
            .blocks()
            .take(1)
            .map(|block| (block, blocks))
            .chain(plan.blocks().nth(blocks).map(|block| (block, 1)));
        let mut total = 0;
        for ((first, partitions, length), repeats) in samples {
            let (sizes, most) = plan.cut(length);
            let patch = plan.patch(first, partitions, most.iter().map(|&count| (0, count)));
            let mut each = operations.on_points * self.prices.vector(patch.elements());
            for load in nest.loads() {
                let mut window = patch.window(load);
                if window.rows.step < 0 {
                    window.offset += i64::from(window.rows.step) * (partitions as i64 - 1);
                    window.rows.step *= -1;
                    each += partitions.div_ceil(32) as Nanoseconds
                        * (self.prices.dma(1, 1, 0) + self.prices.vector(patch.elements()));
                }
                each += self.route(&window, false).1;
            }
            each += nest
                .stores
                .iter()
                .map(|store| self.store_cost(plan, &patch, &store.to))
                .sum::<Nanoseconds>();
            let patches = |places: usize| -> Nanoseconds {
                let cuts = sizes.iter().zip(&most).take(places);
                (cuts.map(|(size, most)| size.div_ceil(*most) as Nanoseconds)).product()
            };
            total += each * patches(sizes.len()) * repeats as Nanoseconds;
            let kept = plan.kept();
            let groups = match sums_partitions {
                Some(_) => Nanoseconds::from(first == 0),
                None => repeats as Nanoseconds,
            };
            let each = self.prices.vector(most[..kept].iter().product());
            total += operations.on_results * each * groups * patches(kept);
        }
        if let Some(rows) = sums_partitions.filter(|_| !plan.is_across) {
            total += self.prices.vector(0)
                + self
                    .prices
                    .vector(rows.count.min(PARTITIONS) * nest.extent(|axis| !axis.is_reduced()));
        }
        total
    }

    fn store_cost(&self, plan: &MapTiling, patch: &Patch, to: &Access) -> Nanoseconds {
        let mut window = patch.window(to);
        window.rows.count = if window.rows.step == 0 {
            1
        } else {
            window.rows.count
        };
        let Some(layout) = self.would_admit(plan.nest, to, true, plan.rows) else {
            return self.route(&window, true).1;
        };
        // A layout that its readers do not expect sends the buffer through HBM later.
        let expected = match self.wanted_rows[to.buffer] {
            Some(bytes) => bytes == layout.inner,
            None => layout.outer == 1 || layout.inner > window.width(),
        };
        if expected {
            0
        } else {
            2 * self.hbm_route(&window, true).1 + self.prices.load_latency() as Nanoseconds
        }
    }
}

/// The bytes of each partition that a nest's own tiles take, with two patches under way.
pub fn working_bytes(nest: &Nest, rows: Option<Span>) -> usize {
    let partitions = rows.map_or(1, |rows| rows.count.min(PARTITIONS));
    let each = nest.extent(|_| true) / partitions;
    let live = 4 * most_live(nest);
    let mut elements = (WORKING_BYTES / live).clamp(LEAST_TILE_ELEMENTS, MOST_TILE_ELEMENTS);
    if nest.revisits_reduced_axes() {
        elements = elements.max(nest.extent(Axis::is_reduced));
    }
    live * each.min(2 * elements)
}

/// The most values that are live at once.
fn most_live(nest: &Nest) -> usize {
    let mut live: PerNode<bool> = index_vec![false; nest.nodes.len()];
    nest.stores
        .iter()
        .for_each(|store| live[store.value] = true);
    let mut count = nest.stores.len();
    let mut most = 1;
    for node in nest
        .nodes
        .iter()
        .rev()
        .filter(|node| !matches!(node.op, NodeOp::Constant(_)))
    {
        let tiles = node
            .operands
            .iter()
            .filter(|&&operand| !matches!(nest.nodes[operand].op, NodeOp::Constant(_)));
        count += tiles
            .filter(|&&operand| !std::mem::replace(&mut live[operand], true))
            .count();
        most = most.max(count);
        count = count.saturating_sub(1);
    }
    most
}

/// For each buffer, the bytes in a row that would suit the first product, reduction or indexing
/// that reads it.
pub fn wanted_rows(program: &Program) -> PerBuffer<Option<i64>> {
    let mut wanted: PerBuffer<_> = index_vec![None; program.buffers.len()];
    for step in program.steps.iter().rev() {
        if let ProgramStep::Gather(indexed) | ProgramStep::Scatter(indexed) = step {
            let each = super::indexed::runs_in_a_partition(indexed, indexed.count) as i64;
            for access in [&indexed.starts, &indexed.runs]
                .into_iter()
                .filter(|access| access.at.strides[0] > 0)
            {
                wanted[access.buffer] =
                    Some(each * access.at.strides[0] * access.element.bytes() as i64);
            }
        }
        if let ProgramStep::Rows(step) = step {
            for (input, bytes) in super::rows::wanted_rows(step) {
                wanted[input] = Some(bytes);
            }
        }
        let ProgramStep::Nest(nest) = step else {
            continue;
        };
        let operands: Vec<&Access> = match nest.product() {
            Some((_, product)) => vec![&product.stationary, &product.moving],
            None => nest.loads().filter(|load| nest.sweeps(&load.at)).collect(),
        };
        for access in operands {
            let strides = &access.at.strides;
            let longest = |test: &dyn Fn(&Axis) -> bool| {
                let axes =
                    nest.axes.iter().zip(strides).filter(|(axis, stride)| {
                        test(axis) && axis.slide.is_none() && **stride > 1
                    });
                axes.max_by_key(|(axis, _)| axis.size)
                    .map(|(_, stride)| stride * access.element.bytes() as i64)
            };
            // A product wants its depth in the partitions, or else something that it can transpose
            // with it.
            let rows = match nest.product() {
                Some(_) => longest(&Axis::is_reduced)
                    .or_else(|| longest(&|axis| axis.kind != AxisKind::Plain)),
                None => longest(&|axis| !axis.is_reduced() && axis.size <= 8 * PARTITIONS),
            };
            wanted[access.buffer] = rows.or(wanted[access.buffer]);
        }
    }
    wanted
}

/// A product's depth, in one of its operands.
#[derive(Clone, Copy)]
pub struct Depth {
    /// In bytes, from one index to the next.
    pub step: i64,
    /// How many indices each partition should have.
    pub lanes: usize,
}

/// Element-wise work on a slice of the inner axes, as in a rotary embedding, can reach it in place
/// only if the partitions hold the long axis outside them.
fn beside_slices(program: &Program, nest: &Nest, load: &Access) -> Option<Depth> {
    let width = load.element.bytes();
    let is_slice = nest.reach(&load.at) * width < program.buffers[load.buffer].bytes;
    let (outer, inner) = nest.axes.split_first()?;
    let is_long = outer.size >= PARTITIONS && inner.iter().all(|axis| axis.size < PARTITIONS);
    (is_slice && is_long && !inner.is_empty() && nest.product().is_none()).then(|| Depth {
        step: load.at.strides[0] * width as i64,
        lanes: 1,
    })
}

/// For each buffer, the depth of the first product that takes it or, element for element, something
/// made of it.
pub fn wanted_depths(program: &Program, chip: &Chip) -> PerBuffer<Option<Depth>> {
    let mut wanted: PerBuffer<Option<Depth>> = index_vec![None; program.buffers.len()];
    let step_bytes =
        |access: &Access, axis: usize| access.at.strides[axis] * access.element.bytes() as i64;
    for step in program.steps.iter().rev() {
        let ProgramStep::Nest(nest) = step else {
            continue;
        };
        let axes = || (0..nest.axes.len()).filter(|&axis| nest.axes[axis].slide.is_none());
        let passed_on = nest.stores.iter().find_map(|Store { to, .. }| {
            let Depth { step, lanes } = wanted[to.buffer]?;
            Some((axes().find(|&axis| step == step_bytes(to, axis))?, lanes))
        });
        let results = nest.extent(|axis| !axis.is_reduced());
        let is_alike = |load: &&Access| !nest.sweeps(&load.at) && nest.reach(&load.at) == results;
        for load in nest.loads().filter(is_alike) {
            let depth = passed_on.map(|(axis, lanes)| Depth {
                step: step_bytes(load, axis),
                lanes,
            });
            wanted[load.buffer] = (beside_slices(program, nest, load))
                .or(depth)
                .or(wanted[load.buffer]);
        }
        let reduced = axes().filter(|&axis| nest.axes[axis].is_reduced());
        let depth = reduced.max_by_key(|&axis| nest.axes[axis].size);
        if let Some(((_, product), depth)) = nest.product().zip(depth) {
            let in_squares = beside_squares(program, nest, chip).filter(|it| it.1 == depth);
            for operand in [&product.stationary, &product.moving] {
                wanted[operand.buffer] = Some(Depth {
                    step: step_bytes(operand, depth),
                    lanes: in_squares.map_or(1, |(.., lanes)| lanes),
                });
            }
        }
    }
    wanted
}
