//! What a fusion takes of the chip, and what its nests would take one by one.
//!
//! Both are counted in the same coarse way, in the back end's prices. They decide whether to fuse,
//! and how the transposes are shared out.

use opentrn_backend::cost::{Busy, Prices, Stretch};
use opentrn_backend::ir::Chip;
use opentrn_hlo::{BinaryOp, UnaryOp};
use opentrn_isa::cost::{Side, VectorKind};
use opentrn_isa::{Generation, Memory};

use super::masks::Masks;
use super::{BANK_ELEMENTS, Fusion, Item, Role, Stage};
use crate::nest::{
    Access, AxisKind, Buffer, Home, Nest, NodeId, NodeOp, PerAxis, PerBuffer, PerNode,
};

const PARTITIONS: usize = Chip::PARTITIONS;
/// What nests on their own take of all but the Tensor Engine, in tenths of what is counted here,
/// where tiles are full and no layouts disagree. Attention at Llama 3 8B's size, compiled without
/// fusions, takes 1.4 to 1.6 times as much.
const UNEVEN_TENTHS: usize = 15;
/// A temporary of more than one part in so many of SBUF is taken to go through HBM. Several are live
/// at once, and one that is written in another layout than it is read in cannot stay. A guess.
const RESIDENT_SHARE: usize = 16;

/// A stage where it runs.
struct Site<'a> {
    stage: &'a Stage,
    /// How much of each axis it takes at once, and how much of `long` a section is.
    counts: PerAxis<usize>,
    section: usize,
    /// How much of `long` it takes on average.
    columns: usize,
    /// The axis and the number of rounds of each loop around it, outermost first.
    loops: Vec<(usize, usize)>,
    /// How many tiles of rows are under way when a section changes.
    carried: usize,
    /// Tells the loops over sections apart.
    pass: usize,
}

impl Fusion {
    fn sites(&self) -> Vec<Site<'_>> {
        fn visit<'a>(fusion: &Fusion, body: &'a [Item], outer: &Site, sites: &mut Vec<Site<'a>>) {
            for item in body {
                let mut counts = outer.counts.clone();
                let mut loops = outer.loops.clone();
                let inner = match item {
                    Item::Loop(inner) => inner,
                    Item::Stage(stage) => {
                        sites.push(Site {
                            stage,
                            counts,
                            loops,
                            ..*outer
                        });
                        continue;
                    }
                };
                loops.push((inner.axis, counts[inner.axis].div_ceil(inner.tile)));
                counts[inner.axis] = counts[inner.axis].min(inner.tile);
                let rounds: usize = loops
                    .iter()
                    .filter(|it| it.0 == fusion.long)
                    .map(|it| it.1)
                    .product();
                let mut site = Site {
                    counts,
                    loops,
                    columns: fusion.sizes[fusion.long].div_ceil(rounds),
                    ..*outer
                };
                if inner.axis == fusion.long && !inner.is_of_chunks(fusion) {
                    site.section = site.counts[inner.axis];
                    site.carried = 1;
                    site.pass = sites.len();
                } else if inner.axis != fusion.long && site.carried > 0 {
                    site.carried *= outer.counts[inner.axis].div_ceil(inner.tile);
                }
                visit(fusion, &inner.body, &site, sites);
            }
        }
        let whole = Site {
            stage: &Stage::default(),
            counts: self.sizes.clone(),
            section: self.sizes[self.long],
            columns: self.sizes[self.long],
            loops: Vec::new(),
            carried: 0,
            pass: 0,
        };
        let mut sites = Vec::new();
        visit(self, &self.body, &whole, &mut sites);
        sites
    }

    /// The bytes of each partition of SBUF that it needs to keep its engines busy: each large value
    /// for as many tiles of rows as are under way.
    pub fn footprint(&self) -> usize {
        let wide = self.stages().into_iter().filter(|it| it.role == Role::Wide);
        let lead = wide.map(|stage| stage.lag).fold(1, usize::max);
        let mut bytes = 0;
        let mut loaded: Vec<&Access> = Vec::new();
        for site in self.sites() {
            let Stage { role, nest, .. } = site.stage;
            let width = self.sizes[self.width(site.stage)];
            let section = site.section;
            // The next section's operands arrive while this one's are in use.
            let copies = if site.carried > 0 { 2 } else { 1 };
            let element = nest.product().map_or(4, |(_, it)| it.element().bytes());
            let blocks = section.div_ceil(PARTITIONS);
            let deep = width.div_ceil(PARTITIONS);
            bytes += match role {
                Role::Spread => deep * element * (copies * section + 2 * PARTITIONS),
                Role::Along => {
                    let turned = blocks * site.counts[self.rows].min(PARTITIONS) * element;
                    (2 * lead - 1) * turned
                        + copies * blocks * width * element
                        + (site.carried + 2) * width * 4
                }
                Role::Down => {
                    let reduced = (0..nest.axes.len()).filter(|&it| nest.axes[it].is_reduced());
                    let rows: usize = reduced.map(|axis| site.counts[axis]).product();
                    let tiles = rows.div_ceil(self.sizes[self.rows].min(PARTITIONS));
                    deep * section * 4 + (tiles - 1) * (section + width) * element
                }
                Role::Rows => (site.carried + 2) * 64 + 4 * width * 4,
                Role::Columns => 4 * BANK_ELEMENTS * 4,
                Role::Wide => {
                    let outside = nest.loads().filter(|load| !self.is_local(load.buffer));
                    let new: Vec<_> = outside.filter(|load| !loaded.contains(load)).collect();
                    loaded.extend(&new);
                    let kept = nest.stores.iter().map(|store| &store.to).chain(new);
                    let long = kept.filter(|access| access.at.strides[self.long] != 0);
                    let each: usize = long.map(|access| (lead + 1) * access.element.bytes()).sum();
                    let passing = instructions(nest, &self.varying(nest)).len().clamp(1, 3);
                    each * section + passing * 4 * site.counts[self.long]
                }
            };
        }
        bytes
    }

    /// For each node, whether it is a large value that the indices do not decide.
    fn varying(&self, nest: &Nest) -> PerNode<bool> {
        spreading(nest, |load| load.at.strides[self.long] != 0)
    }
}

/// For each node, whether it comes of a matmul, or of a load that passes `test`, by no reduction.
fn spreading(nest: &Nest, test: impl Fn(&Access) -> bool) -> PerNode<bool> {
    let mut large: PerNode<bool> = PerNode::with_capacity(nest.nodes.len());
    for node in &nest.nodes {
        large.push(match &node.op {
            NodeOp::Load(load) => test(load),
            NodeOp::Product(_) => true,
            NodeOp::Reduce(_) => false,
            _ => node.operands.iter().any(|&it| large[it]),
        });
    }
    large
}

/// The work on the values that are `large`.
fn instructions(nest: &Nest, large: &PerNode<bool>) -> Vec<VectorKind> {
    let is_function = |id: NodeId| matches!(nest.nodes[id].op, NodeOp::Unary(_));
    let is_selected = |id: NodeId| {
        let node = &nest.nodes[id];
        node.op == NodeOp::Select && large[node.operands[0]]
    };
    let kinds = nest.nodes.iter().filter_map(|node| {
        let operands = node.operands.iter().filter(|&&it| large[it]).count();
        Some(match node.op {
            _ if operands == 0 => return None,
            NodeOp::Convert | NodeOp::Bitcast => return None,
            // A mask of indices reaches few blocks.
            NodeOp::Select if operands == 1 && !large[node.operands[0]] => return None,
            NodeOp::Reduce(BinaryOp::Add) if is_function(node.operands[0]) => return None,
            NodeOp::Reduce(BinaryOp::Maximum) if is_selected(node.operands[0]) => return None,
            NodeOp::Reduce(_) => VectorKind::Serial,
            NodeOp::Unary(UnaryOp::Negate | UnaryOp::Abs | UnaryOp::Not) => VectorKind::Map,
            NodeOp::Unary(_) => VectorKind::Function,
            NodeOp::Binary(BinaryOp::Divide) if large[node.operands[1]] => VectorKind::Divide,
            _ if operands == 1 => VectorKind::Map,
            _ => VectorKind::Zip,
        })
    });
    kinds.collect()
}

fn leaving_psum(prices: Prices, elements: usize) -> Busy {
    let tile = Stretch::packed(elements, 4);
    prices.copy(tile, true, tile)
}

fn streaming(prices: Prices, bytes: usize) -> Busy {
    Busy {
        dma: prices.streaming(bytes.div_ceil(PARTITIONS)),
        ..Busy::default()
    }
}

/// A result of so many `[rows, depth, columns]`.
fn multiplying(prices: Prices, [rows, depth, columns]: [usize; 3], element: usize) -> Busy {
    let banks = columns.div_ceil(BANK_ELEMENTS);
    let weights = Stretch::packed(rows.min(PARTITIONS), element);
    let moving = Stretch::packed(columns.div_ceil(banks), element);
    prices.multiplying(weights, moving, 1)
        * (rows.div_ceil(PARTITIONS) * depth.div_ceil(PARTITIONS) * banks)
}

/// Shares the fusion's transposes between the Tensor Engine and DMA, and returns its time.
pub fn settle(fusion: &mut Fusion, buffers: &PerBuffer<Buffer>, chip: &'static Chip) -> f64 {
    let [rest, on_engines, by_dma] = fused(fusion, buffers, chip);
    let time = |shares: usize| {
        // On the engines, a transpose also holds up what waits behind it for PSUM. In profiles of
        // attention, that makes it half as dear again.
        let busy = (rest * Stage::SHARES + by_dma * shares) * 2
            + on_engines * (Stage::SHARES - shares) * 3;
        (busy.overlapped() / (2 * Stage::SHARES) as f64, shares)
    };
    let most = if by_dma.dma > 0.0 { Stage::SHARES } else { 0 };
    let best = (0..=most).map(time).min_by(|a, b| a.0.total_cmp(&b.0));
    let (time, shares) = best.expect("one way is to use no DMA");
    for stage in fusion
        .stages_mut()
        .into_iter()
        .filter(|it| can_turn_by_dma(it, chip))
    {
        stage.by_dma = shares;
    }
    time
}

/// As in NKI's documents: 16-bit elements, from trn2 on.
fn can_turn_by_dma(stage: &Stage, chip: &Chip) -> bool {
    let is_narrow = stage
        .nest
        .product()
        .is_some_and(|(_, it)| it.element().bytes() == 2);
    stage.role == Role::Along && is_narrow && chip.generation > Generation::Trn1
}

/// All work but the transposes that can go either way, and those on the engines and by DMA.
fn fused(fusion: &Fusion, buffers: &PerBuffer<Buffer>, chip: &'static Chip) -> [Busy; 3] {
    let mut either = [Busy::default(); 2];
    let prices = Prices(chip);
    let live = Masks::new(fusion, buffers).live_share();
    let mut busy = Busy::default();
    let mut loaded: Vec<(&Access, usize)> = Vec::new();
    let mut follows_spread = false;
    for site in fusion.sites() {
        let Stage { role, nest, .. } = site.stage;
        let rounds: usize = site.loops.iter().map(|&(_, rounds)| rounds).product();
        let live_rounds = (rounds as f64 * live).ceil() as usize;
        let rows = site.counts[fusion.rows].min(PARTITIONS);
        let columns = site.columns;
        let width = fusion.sizes[fusion.width(site.stage)];
        let element = nest.product().map_or(4, |(_, it)| it.element().bytes());
        let computing = |large: &PerNode<bool>, elements: usize| -> Busy {
            let kinds = instructions(nest, large).into_iter();
            kinds.map(|kind| prices.computing(kind, elements)).sum()
        };
        let own = match role {
            Role::Spread => {
                let product = multiplying(prices, [rows, width, columns], element);
                (product + prices.computing(VectorKind::Serial, columns)) * live_rounds
            }
            Role::Wide => {
                let mut kinds = instructions(nest, &fusion.varying(nest));
                // A first step with a scalar, and its reduction, are done on the way out of PSUM.
                for kind in [VectorKind::Map, VectorKind::Serial] {
                    if follows_spread && kinds.first() == Some(&kind) {
                        kinds.remove(0);
                    }
                }
                let kinds = kinds
                    .into_iter()
                    .map(|kind| prices.computing(kind, columns));
                kinds.sum::<Busy>() * live_rounds
            }
            Role::Along => {
                let block = Stretch::packed(PARTITIONS, element);
                let turning = prices.transposing(block, rows, columns.div_ceil(PARTITIONS));
                let product = multiplying(prices, [rows, columns, width], element);
                if can_turn_by_dma(site.stage, chip) && rows == PARTITIONS {
                    let across = (rows as u64, Memory::Sbuf.stride().into());
                    let blocks = (columns.div_ceil(PARTITIONS) as u64, 0);
                    let side = Side::new(false, (PARTITIONS * element) as u64, [blocks, across]);
                    either[0] += turning * live_rounds;
                    either[1] += prices.moving(side, side, true, 1) * live_rounds;
                } else {
                    busy += turning * live_rounds;
                }
                product * live_rounds + leaving_psum(prices, width) * rounds
            }
            Role::Down => {
                let reduced = (0..nest.axes.len()).filter(|&it| nest.axes[it].is_reduced());
                let depth: usize = reduced.map(|axis| site.counts[axis]).product();
                let shape = [width, depth.div_ceil(rows) * PARTITIONS, columns];
                let adding =
                    prices.computing(VectorKind::Zip, columns) * width.div_ceil(PARTITIONS);
                (multiplying(prices, shape, element) + adding) * live_rounds
            }
            Role::Rows => computing(&spreading(nest, |_| true), width) * rounds,
            Role::Columns => {
                computing(&spreading(nest, |_| true), columns)
                    * (rounds * width.div_ceil(PARTITIONS))
            }
        };
        busy += own;
        follows_spread = *role == Role::Spread;
        for access in nest.accesses().filter(|it| !fusion.is_local(it.buffer)) {
            if loaded.contains(&(access, site.pass)) {
                continue;
            }
            loaded.push((access, site.pass));
            // It is moved again in each round of a loop outside the innermost that it moves along.
            let stays = |&&(axis, _): &&(usize, usize)| access.at.strides[axis] == 0;
            let tiles = site.loops.len() - usize::from(matches!(role, Role::Spread | Role::Wide));
            let outer = site.loops[..tiles].iter().rev().skip_while(stays);
            let times: usize = outer.filter(stays).map(|&(_, rounds)| rounds).product();
            let elements = nest.reach(&access.at);
            busy += streaming(prices, elements * access.element.bytes()) * times;
            let strides = &access.at.strides;
            if *role == Role::Wide && strides[fusion.rows] == 1 && strides[fusion.long] > 1 {
                let block = Stretch::packed(rows, access.element.bytes());
                let blocks = elements.div_ceil(rows * PARTITIONS);
                busy += prices.transposing(block, PARTITIONS, blocks) * times;
            }
        }
    }
    [busy, either[0], either[1]]
}

pub fn alone(nest: &Nest, buffers: &PerBuffer<Buffer>, chip: &'static Chip) -> f64 {
    let prices = Prices(chip);
    let mut busy = Busy::default();
    let mut points = nest.extent(|_| true);
    let mut partitions = PARTITIONS;
    if let Some((_, product)) = nest.product() {
        let [batch, rows, depth, columns] = [
            AxisKind::Plain,
            AxisKind::Row,
            AxisKind::Reduced,
            AxisKind::Column,
        ]
        .map(|kind| nest.extent(|axis| axis.kind == kind));
        let shape = [rows.min(columns), depth, rows.max(columns)];
        busy += multiplying(prices, shape, product.moving.element.bytes()) * batch;
        points /= depth;
    } else if nest.revisits_reduced_axes() {
        partitions = nest.extent(|axis| !axis.is_reduced()).min(PARTITIONS);
    }
    let columns = points.div_ceil(partitions);
    let tiles = columns.div_ceil(4 * BANK_ELEMENTS);
    let large = spreading(nest, |load| nest.reach(&load.at) == points);
    for kind in instructions(nest, &large) {
        busy += prices.computing(kind, columns / tiles) * tiles;
    }
    if nest.product().is_some() {
        busy += leaving_psum(prices, columns / tiles) * tiles;
    }
    let room = crate::matmul::sbuf_room(chip) * PARTITIONS / RESIDENT_SHARE;
    for access in nest.accesses() {
        let Buffer { home, bytes } = &buffers[access.buffer];
        if *home != Home::Temporary || *bytes > room {
            busy += streaming(prices, nest.reach(&access.at) * access.element.bytes());
        }
    }
    let tensor = busy.tensor;
    let mut busy = busy * UNEVEN_TENTHS;
    busy.tensor = tensor * 10.0;
    busy.overlapped() / 10.0
}
