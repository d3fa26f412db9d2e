//! Makes a fusion of a graph, in a given blocking.
//!
//! The rows are taken 128 at a time. If a section is all of `long`, a tile of rows goes through all
//! its stages at once, and keeps its large values from one to the next:
//!
//! ```text
//! for outer axes { for tiles of rows { sweep; results for rows }; results for columns }
//! ```
//!
//! Otherwise the sums are carried from section to section, and each pass along `long` computes its
//! large values again:
//!
//! ```text
//! for outer axes { for rounds of rows { each pass: for sections { for tiles { sweep } }; results } }
//! ```
//!
//! A sweep has a wide stage for each sum that the next must wait for. Each value is computed by the
//! first stage that needs it.

use index_vec::index_vec;
use opentrn_backend::ir::Chip;

use super::graph::{AXES, AxisSet, Graph};
use super::rules::{Running, halved};
use super::{BANK_ELEMENTS, Fusion, Item, Role, Stage, TileLoop};
use crate::nest::{
    Access, Affine, Axis, AxisKind, Buffer, Home, Nest, NestBufferId, NodeId, NodeOp, PerAxis,
    PerBuffer, PerNode, Product, Store,
};

/// The axis of size 1 that stands in for one that is missing.
const NO_AXIS: usize = AXES - 1;

#[derive(Clone, Copy, Debug)]
pub struct Blocking {
    /// How much of `long` is on the chip at once.
    pub section: usize,
    /// How much of it one instruction takes, where PSUM does not decide that.
    pub chunk: usize,
    /// How many tiles of rows share a section while it is there, or a matmul down the rows.
    pub tiles: usize,
}

/// Where the axes of rows go.
pub struct RowAxes {
    outer: PerAxis<usize>,
    pub rows: usize,
    /// Those that need no other operands along `long`, such as the heads of a group.
    pub inner: PerAxis<usize>,
}

impl RowAxes {
    /// `None` if the axis in the partitions could not be one that the matmuls down the rows sum.
    pub fn of(graph: &Graph) -> Option<RowAxes> {
        let mut free = graph.row_axes();
        let mut sums_down = false;
        for id in graph.traits.indices() {
            match graph.role(id) {
                Role::Spread | Role::Along => {
                    free = free.without(graph.spans(graph.node(id).operands[1]));
                }
                Role::Down => {
                    free = free.without(graph.row_axes().without(graph.traits[id].summed));
                    sums_down = true;
                }
                _ => {}
            }
        }
        let rows = free.iter().max_by_key(|&axis| graph.size(axis));
        let mut down = (graph.traits.indices()).filter(|&id| graph.role(id) == Role::Down);
        if sums_down && !down.all(|id| graph.traits[id].summed == free) {
            return None;
        }
        Some(RowAxes {
            outer: graph.row_axes().without(free).iter().collect(),
            rows: rows.unwrap_or(NO_AXIS),
            inner: free.iter().filter(|&axis| Some(axis) != rows).collect(),
        })
    }
}

/// A new temporary with room for a value over these axes, of which `innermost` has stride 1.
pub fn temporary(
    graph: &Graph,
    value: NodeId,
    axes: AxisSet,
    innermost: usize,
    buffers: &mut PerBuffer<Buffer>,
) -> Access {
    let element = graph.node(value).element;
    let mut at = Affine::constant(0, AXES);
    let mut count = 1;
    let mut order: PerAxis<usize> = axes.iter().collect();
    order.sort_by_key(|&axis| axis != innermost);
    for axis in order {
        at.strides[axis] = count as i64;
        count *= graph.size(axis);
    }
    let buffer = buffers.push(Buffer {
        home: Home::Temporary,
        bytes: count * element.bytes(),
    });
    Access {
        buffer,
        element,
        at,
    }
}

struct Arranger<'a> {
    graph: &'a Graph,
    running: &'a [Running],
    axes: &'a RowAxes,
    blocking: Blocking,
    buffers: &'a mut PerBuffer<Buffer>,
    locals: Vec<NestBufferId>,
    /// Where each value is that an earlier stage has left for later ones.
    known: PerNode<Option<Access>>,
}

/// A graph that is cut into sections has no sums both along the rows and down them.
pub fn arrange(
    graph: &Graph,
    running: &[Running],
    axes: &RowAxes,
    blocking: Blocking,
    buffers: &mut PerBuffer<Buffer>,
) -> Fusion {
    let mut arranger = Arranger {
        graph,
        running,
        axes,
        blocking,
        buffers,
        locals: Vec::new(),
        known: index_vec![None; graph.traits.len()],
    };
    let is_cut = blocking.section < graph.size(graph.long);
    let mut body = match is_cut && !graph.traits.iter().any(|it| it.is_of_columns) {
        true => arranger.in_passes(),
        false if is_cut => vec![looped(graph.long, blocking.section, arranger.at_once())],
        false => arranger.at_once(),
    };
    for &axis in axes.outer.iter().rev() {
        body = vec![looped(axis, 1, body)];
    }
    let mut fusion = Fusion {
        sizes: (0..AXES).map(|axis| graph.size(axis)).collect(),
        rows: axes.rows,
        long: graph.long,
        locals: arranger.locals,
        body,
    };
    fusion.drop_unused_axes();
    fusion
}

fn looped(axis: usize, tile: usize, body: Vec<Item>) -> Item {
    Item::Loop(TileLoop { axis, tile, body })
}

impl<'a> Arranger<'a> {
    fn stores(&self, role: Role) -> Vec<Store> {
        let graph = self.graph;
        let role_of = |store: &Store| match graph.traits[store.value].is_of_columns {
            true => Role::Columns,
            false if AxisSet::of(&store.to.at).has(graph.long) => Role::Wide,
            false => Role::Rows,
        };
        let stores = graph.nest.stores.iter();
        stores.filter(|it| role_of(it) == role).cloned().collect()
    }

    /// The sums along the rows or down them that the stores need.
    fn sums(&self) -> Vec<NodeId> {
        let graph = self.graph;
        let needed = graph.needed(graph.nest.stores.iter().map(|it| it.value), |_| false);
        let is_sum = |&id: &NodeId| needed[id] && graph.traits[id].summed.meets(graph.field);
        needed.indices().filter(is_sum).collect()
    }

    fn in_tiles(&self, mut body: Vec<Item>) -> Vec<Item> {
        if body.is_empty() {
            return body;
        }
        for &axis in self.axes.inner.iter().rev() {
            body = vec![looped(axis, 1, body)];
        }
        vec![looped(self.axes.rows, Chip::PARTITIONS, body)]
    }

    fn at_once(&mut self) -> Vec<Item> {
        let sums = self.sums();
        let mut body = self.sweep(&sums, &self.stores(Role::Wide));
        body.extend(self.results(Role::Rows));
        let down = sums.iter().filter(|&&id| self.graph.role(id) == Role::Down);
        let down: Vec<Item> = down.map(|&id| self.product(id)).collect();
        if down.is_empty() {
            return self.in_tiles(body);
        }
        // The innermost loop is cut into batches, each followed by the matmuls down its rows.
        let mut loops = vec![(self.axes.rows, Chip::PARTITIONS)];
        loops.extend(self.axes.inner.iter().map(|&axis| (axis, 1)));
        let (axis, tile) = loops.remove(loops.len() - 1);
        body = [vec![looped(axis, tile, body)], down].concat();
        loops.push((axis, tile * self.blocking.tiles));
        for &(axis, tile) in loops.iter().rev() {
            body = vec![looped(axis, tile, body)];
        }
        body.extend(self.results(Role::Columns));
        body
    }

    fn in_passes(&mut self) -> Vec<Item> {
        let graph = self.graph;
        // How many passes must be over before each value is known. A shift is known as it runs.
        let mut passes: PerNode<usize> = PerNode::new();
        for (id, node) in graph.nest.nodes.iter_enumerated() {
            let after = node.operands.iter().map(|&it| passes[it]).max();
            let is_shift = self.running.iter().any(|it| it.shift == id);
            let after = after.unwrap_or(0) + usize::from(graph.sums_along(id));
            passes.push(after - usize::from(is_shift));
        }
        let mut body = Vec::new();
        for pass in 0..=passes.iter().copied().max().unwrap_or(0) {
            let mut sums = self.sums();
            sums.retain(|&id| passes[id] == pass + 1);
            let mut stores = self.stores(Role::Wide);
            stores.retain(|store| passes[store.value] == pass);
            if sums.is_empty() && stores.is_empty() {
                continue;
            }
            let roots = sums.iter().copied().chain(stores.iter().map(|it| it.value));
            let ready = self.ready_rows(&self.needed(roots));
            body.extend(self.in_tiles(ready));
            let earlier = self.known.clone();
            let sweep = self.sweep(&sums, &stores);
            body.push(looped(
                graph.long,
                self.blocking.section,
                self.in_tiles(sweep),
            ));
            let later = std::mem::replace(&mut self.known, earlier);
            (sums.iter()).for_each(|&id| self.known[id].clone_from(&later[id]));
        }
        let results = self.results(Role::Rows);
        body.extend(self.in_tiles(results));
        let rows = self.blocking.tiles * Chip::PARTITIONS;
        vec![looped(self.axes.rows, rows, body)]
    }

    fn needed(&self, roots: impl IntoIterator<Item = NodeId>) -> PerNode<bool> {
        self.graph.needed(roots, |id| self.known[id].is_some())
    }

    /// Whether a value is better computed by each stage that needs it than kept.
    fn is_redone(&self, id: NodeId) -> bool {
        let graph = self.graph;
        let node = graph.node(id);
        let widens = node.op == NodeOp::Convert
            && graph.is_long(id)
            && node.element.bytes() > graph.node(node.operands[0]).element.bytes();
        node.operands.is_empty() || graph.traits[id].is_fixed || widens
    }

    /// For each node, how many sums along the rows must yet be taken, one after another, for it.
    fn levels(&self) -> PerNode<usize> {
        let mut levels: PerNode<usize> = PerNode::new();
        for (id, node) in self.graph.nest.nodes.iter_enumerated() {
            let after = node.operands.iter().map(|&it| levels[it]).max();
            let after = after.unwrap_or(0) + usize::from(self.graph.sums_along(id));
            levels.push(if self.known[id].is_some() { 0 } else { after });
        }
        levels
    }

    /// A stage for the values for rows that the large ones among `needed` take, and that wait for
    /// nothing.
    fn ready_rows(&mut self, needed: &PerNode<bool>) -> Vec<Item> {
        let graph = self.graph;
        let levels = self.levels();
        let mut ready: Vec<NodeId> = Vec::new();
        for id in needed.indices().filter(|&id| needed[id]) {
            if graph.role(id) == Role::Wide && self.known[id].is_none() {
                ready.extend(graph.node(id).operands.iter().filter(|&&it| {
                    let is_new = self.known[it].is_none() && !self.is_redone(it);
                    is_new && !graph.is_long(it) && levels[it] == 0
                }));
            }
        }
        ready.sort_unstable();
        ready.dedup();
        let stage = (!ready.is_empty()).then(|| self.stage(Role::Rows, &ready, &[]));
        stage.into_iter().map(Item::Stage).collect()
    }

    /// The stages that take one tile of rows over one section, but for the matmuls down the rows.
    fn sweep(&mut self, sums: &[NodeId], stores: &[Store]) -> Vec<Item> {
        let graph = self.graph;
        let levels = self.levels();
        let terms = |id: NodeId| graph.node(id).operands[0];
        // For each large value, the first and the last stage that takes it, and whether a matmul does.
        let mut uses: PerNode<Option<[usize; 2]>> = index_vec![None; levels.len()];
        let note =
            |uses: &mut PerNode<Option<[usize; 2]>>, id: NodeId, [first, last]: [usize; 2]| {
                let known = uses[id].unwrap_or([first, last]);
                uses[id] = Some([known[0].min(first), known[1].max(last)]);
            };
        for &id in sums {
            let level = levels[terms(id)];
            let is_product = graph.role(id) != Role::Wide;
            note(
                &mut uses,
                terms(id),
                [level, level + usize::from(is_product)],
            );
        }
        for store in stores {
            note(&mut uses, store.value, [levels[store.value]; 2]);
        }
        let mut kept = vec![Vec::new(); levels.iter().max().map_or(1, |most| most + 1)];
        for id in levels.indices().rev() {
            let Some([first, last]) = uses[id].filter(|_| graph.is_long(id)) else {
                continue;
            };
            let is_multiplied = |&sum: &NodeId| graph.role(sum) != Role::Wide && terms(sum) == id;
            let is_kept = last > first && (!self.is_redone(id) || sums.iter().any(is_multiplied));
            kept[first].extend(is_kept.then_some(id));
            for &operand in &graph.node(id).operands {
                note(
                    &mut uses,
                    operand,
                    [first, if is_kept { first } else { last }],
                );
            }
        }
        let mut body = Vec::new();
        for (level, mut results) in kept.into_iter().enumerate() {
            let own = sums.iter().filter(|&&id| levels[terms(id)] == level);
            let (reductions, products): (Vec<NodeId>, Vec<NodeId>) =
                own.partition(|&&id| graph.role(id) == Role::Wide);
            let mut stores = stores.to_vec();
            stores.retain(|store| levels[store.value] == level);
            // A stage has one shift, so the sums that have another wait for a stage of their own.
            let mut by_shift: Vec<Vec<NodeId>> = vec![Vec::new()];
            for id in reductions {
                let shift = self.shift_of(id);
                let is_alike =
                    |it: &&mut Vec<NodeId>| it.iter().all(|&it| self.shift_of(it) == shift);
                match by_shift.iter_mut().find(is_alike) {
                    Some(alike) => alike.push(id),
                    None => by_shift.push(vec![id]),
                }
            }
            for reductions in by_shift {
                results.extend(reductions);
                let stores = std::mem::take(&mut stores);
                body.extend(self.wide(&std::mem::take(&mut results), &stores));
            }
            for id in products.into_iter().filter(|&id| graph.sums_along(id)) {
                body.push(self.product(id));
            }
        }
        body
    }

    /// By how many tiles of rows a stage leads the next. Attention is a tenth quicker with two than
    /// with one, since its scores pass three engines. Its gradient has no room for that.
    fn lead(&self) -> usize {
        let has = |role| (self.graph.traits.indices()).any(|id| self.graph.role(id) == role);
        1 + usize::from(has(Role::Spread) && has(Role::Along) && !has(Role::Down))
    }

    fn shift_of(&self, sum: NodeId) -> Option<NodeId> {
        let mut all = self.running.iter();
        all.find_map(|it| (it.sum == sum).then_some(it.shift))
    }

    /// A wide stage in a loop over chunks, with all that it needs first.
    fn wide(&mut self, results: &[NodeId], stores: &[Store]) -> Vec<Item> {
        let graph = self.graph;
        if results.is_empty() && stores.is_empty() {
            return Vec::new();
        }
        let roots = || (results.iter().copied()).chain(stores.iter().map(|store| store.value));
        let mut body = self.ready_rows(&self.needed(roots()));
        let needed = self.needed(roots());
        let spreads: Vec<NodeId> = (needed.indices())
            .filter(|&id| needed[id] && self.known[id].is_none() && graph.role(id) == Role::Spread)
            .collect();
        let mut chunk: Vec<Item> = spreads.iter().map(|&id| self.product(id)).collect();
        chunk.push(Item::Stage(self.stage(Role::Wide, results, stores)));
        // What was in PSUM is gone with its chunk.
        for id in spreads.iter().filter(|id| !results.contains(id)) {
            self.known[*id] = None;
        }
        // These matmuls have half of PSUM, for the chunk that is written and the one that is read.
        let banks = (Chip::PSUM_BYTES / Chip::PSUM_BANK_BYTES) as usize / 4;
        let tile = match spreads.len() {
            0 => self.blocking.chunk,
            count => (banks / count).max(1) * BANK_ELEMENTS,
        };
        body.push(looped(graph.long, tile.min(self.blocking.chunk), chunk));
        body
    }

    /// The stages that store the results for rows or for columns, one for each width.
    fn results(&mut self, role: Role) -> Vec<Item> {
        let field = self.graph.field;
        let width = |store: &Store| AxisSet::of(&store.to.at).without(field).iter().next();
        let mut stores = self.stores(role);
        stores.sort_by_key(width);
        let alike = stores.chunk_by(|a, b| width(a) == width(b));
        let stages = alike.map(|stores| Item::Stage(self.stage(role, &[], stores)));
        stages.collect()
    }

    fn local(&mut self, id: NodeId) -> Access {
        let graph = self.graph;
        let axes = match graph.role(id) {
            Role::Down => graph.field.without(graph.traits[id].summed),
            _ => graph.row_axes(),
        };
        let access = temporary(
            graph,
            id,
            axes.with(graph.spans(id)),
            graph.long,
            self.buffers,
        );
        self.locals.push(access.buffer);
        access
    }

    /// Leaves `results` in locals.
    fn stage(&mut self, role: Role, results: &[NodeId], stores: &[Store]) -> Stage {
        let graph = self.graph;
        let roots = (results.iter().copied()).chain(stores.iter().map(|store| store.value));
        let needed = self.needed(roots);
        let mut nest = Nest::default();
        let mut new_ids: PerNode<NodeId> = needed.indices().collect();
        let mut summed = AxisSet::default();
        for id in needed.indices().filter(|&id| needed[id]) {
            let mut node = graph.node(id).clone();
            if let Some(local) = &self.known[id] {
                node.op = NodeOp::Load(local.clone());
                node.operands.clear();
            } else {
                summed = summed.with(graph.traits[id].summed);
            }
            (node.operands.iter_mut()).for_each(|operand| *operand = new_ids[*operand]);
            new_ids[id] = nest.nodes.push(node);
        }
        let follows_a_sum = (needed.indices())
            .any(|id| needed[id] && self.known[id].is_some() && graph.role(id) != Role::Spread);
        for Store { value, to } in stores {
            nest.stores.push(Store {
                value: new_ids[*value],
                to: to.clone(),
            });
        }
        for &id in results {
            let to = self.local(id);
            self.known[id] = Some(to.clone());
            let value = new_ids[id];
            nest.stores.push(Store { value, to });
        }
        let lag = usize::from(role == Role::Wide && follows_a_sum) * self.lead();
        self.finish(role, nest, summed, lag, results)
    }

    fn product(&mut self, id: NodeId) -> Item {
        let graph = self.graph;
        let node = graph.node(id);
        let role = graph.role(id);
        let (shared, halvings) = halved(graph, node.operands[1]);
        let [stationary, moving] = [0, 1].map(|n| {
            let operand = [node.operands[0], shared][n];
            match (&self.known[operand], &graph.node(operand).op) {
                (Some(local), _) if n == 0 && role != Role::Spread => local.clone(),
                (_, NodeOp::Load(access)) => access.clone(),
                _ => unreachable!("a matmul's operand is loaded, or has been left in a local"),
            }
        });
        let product = NodeOp::Product(Box::new(Product {
            stationary,
            moving,
            slides: Vec::new(),
        }));
        let mut nest = Nest::default();
        let value = nest.push(product, node.element, &[], node.origin);
        let to = self.local(id);
        self.known[id] = Some(to.clone());
        nest.stores.push(Store { value, to });
        // A matmul's operand is got ready before it: fetched, or transposed.
        let lag = 1 + usize::from(role == Role::Along) * self.lead();
        let stage = self.finish(role, nest, graph.traits[id].summed, lag, &[id]);
        Item::Stage(Stage { halvings, ..stage })
    }

    /// Gives a nest the axes that it uses.
    fn finish(
        &self,
        role: Role,
        mut nest: Nest,
        summed: AxisSet,
        lag: usize,
        results: &[NodeId],
    ) -> Stage {
        let mut used = summed;
        nest.for_each_affine_mut(|at| used = used.with(AxisSet::of(at)));
        let axis = |axis: usize| {
            let size = if used.has(axis) {
                self.graph.size(axis)
            } else {
                1
            };
            match summed.has(axis) {
                true => Axis::new(size, AxisKind::Reduced),
                false => Axis::new(size, AxisKind::Plain),
            }
        };
        nest.axes = (0..AXES).map(axis).collect();
        let shift = results.iter().find_map(|&id| self.shift_of(id));
        Stage {
            role,
            nest,
            lag,
            by_dma: 0,
            halvings: 0,
            shift: shift.and_then(|id| Some(self.known[id].as_ref()?.buffer)),
        }
    }
}

impl Fusion {
    /// Keeps one axis of size 1, as the last.
    fn drop_unused_axes(&mut self) {
        let is_kept = |&axis: &usize| self.sizes[axis] > 1 || axis == NO_AXIS;
        let kept: PerAxis<usize> = (0..AXES).filter(is_kept).collect();
        let sources: PerAxis<Option<usize>> = kept.iter().copied().map(Some).collect();
        let renumbered = |axis: usize| kept.partition_point(|&other| other < axis);
        self.sizes = kept.iter().map(|&axis| self.sizes[axis]).collect();
        self.rows = renumbered(self.rows);
        self.long = renumbered(self.long);
        let mut pending: Vec<&mut Item> = self.body.iter_mut().collect();
        while let Some(item) = pending.pop() {
            match item {
                Item::Loop(inner) => {
                    inner.axis = renumbered(inner.axis);
                    pending.extend(&mut inner.body);
                }
                Item::Stage(Stage { nest, .. }) => {
                    nest.rearrange(kept.iter().map(|&axis| nest.axes[axis]).collect(), &sources);
                }
            }
        }
    }
}
