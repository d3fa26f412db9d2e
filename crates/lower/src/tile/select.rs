//! Instruction selection: a nest's nodes, on one patch.
//!
//! A node's value is kept as a chain of pending operations for as long as one instruction could
//! still do them all, and becomes a tile when something needs it as one. A sum in PSUM that has
//! several users is made a tile at once. A store that stays put along an axis is done by the first
//! patch along it alone.

use index_vec::index_vec;
use opentrn_backend::ir::{AluOp, BufferId, Dim, Dtype, Function, Scalar, Space, StatementId};
use opentrn_hlo::{BinaryOp, ElementType, UnaryOp};
use smallvec::smallvec;

use super::Tiler;
use super::forms::{Form, Forms, is_computed};
use super::operations::{comparison, float_op, integer_op, mirrored, table};
use super::patch::{Patch, dim, dtype};
use super::pattern::{Tile, moves, packed};
use super::transfer::Kept;
use super::value::{Link, Links, Value};
use crate::nest::{Affine, Conditions, Nest, Node, NodeId, NodeOp, PerNode, Store};

/// Room in each partition for loads that many patches share, such as a bias. The number is a guess.
const SHARED_LOAD_BYTES: usize = 16 << 10;
/// Some instructions save a pass, but are known only from documents and from no vendor's program.
/// They are used from so many elements in each partition, where a pass takes longer than its start.
pub const LEAST_FOR_DOCUMENTED: usize = 128;

pub struct Selector<'n> {
    pub nest: &'n Nest,
    forms: Forms,
    /// Whether the nest reads a buffer that it writes.
    updates: bool,
    shared: Kept,
    patch: Patch,
    values: PerNode<Value>,
    /// For each node, a bit for each free span along which it changes.
    varies: PerNode<u64>,
    /// For each node, where its value is wanted, and the one statement that has made it.
    aims: PerNode<Option<Tile>>,
    makers: PerNode<Option<StatementId>>,
    /// This patch's tiles that have one user, whose result may take their place.
    spare: Vec<BufferId>,
    /// For each store, whether it is still to be done on this patch.
    due: Vec<bool>,
}

impl<'n> Selector<'n> {
    pub fn new(nest: &'n Nest) -> Selector<'n> {
        let count = nest.nodes.len();
        Selector {
            nest,
            forms: Forms::new(nest),
            updates: nest.loads().any(|load| {
                nest.stores
                    .iter()
                    .any(|store| store.to.buffer == load.buffer)
            }),
            shared: Kept::new(SHARED_LOAD_BYTES),
            patch: Patch {
                origin: smallvec![],
                rows: None,
                free: smallvec![],
            },
            values: index_vec![Value::Constant(0); count],
            varies: index_vec![0; count],
            aims: index_vec![None; count],
            makers: index_vec![None; count],
            spare: Vec::new(),
            due: Vec::new(),
        }
    }

    /// Starts on a patch, where the stores that pass `wanted` are to be done.
    pub fn begin(&mut self, patch: Patch, wanted: impl Fn(&Store) -> bool) {
        // A store that stays put along an axis is done by the first patch along it.
        let first = |store: &Store| {
            store
                .to
                .at
                .strides
                .iter()
                .zip(&patch.origin)
                .all(|(&stride, &at)| stride != 0 || at == 0)
        };
        self.due = self
            .nest
            .stores
            .iter()
            .map(|store| wanted(store) && first(store))
            .collect();
        self.patch = patch;
        self.makers.raw.fill(None);
        self.spare.clear();
    }

    pub fn is_used(&self, id: NodeId) -> bool {
        self.forms.users[id] > 0
    }

    /// Says where a node's value is wanted on this patch, before it is evaluated.
    pub fn aim(&mut self, id: NodeId, place: Tile) {
        self.aims[id] = Some(place);
    }

    /// Sees to it that a node's value is there.
    pub fn deliver(&mut self, tiler: &mut Tiler, id: NodeId, place: &Tile) {
        let tile = self.tile(tiler, id);
        if (tile.buffer, tile.offset, &tile.dims) != (place.buffer, place.offset, &place.dims) {
            tiler.copy(place, &tile);
        }
    }

    /// The value as a constant, or else in SBUF.
    pub fn settled(&mut self, tiler: &mut Tiler, id: NodeId) -> Value {
        match self.values[id] {
            Value::Constant(bits) => Value::Constant(bits),
            _ => Value::Ready(self.tile(tiler, id)),
        }
    }

    /// The terms of a sum, as the conversion that carries it has them if there is one.
    pub fn terms(&mut self, tiler: &mut Tiler, id: NodeId) -> Tile {
        self.operand(tiler, self.forms.conversions[id].unwrap_or(id))
    }

    /// Gives a load a value that is the same all over the patch.
    pub fn assume(&mut self, id: NodeId, value: Value) {
        self.varies[id] = 0;
        self.values[id] = value;
    }

    /// Reduces the patch's terms of a reduction, and combines that with its `total` so far.
    pub fn reduce(
        &mut self,
        tiler: &mut Tiler,
        id: NodeId,
        op: AluOp,
        total: Option<Tile>,
    ) -> Tile {
        let node = &self.nest.nodes[id];
        let x = node.operands[0];
        let spans = self.patch.free.iter();
        let reduced: Vec<bool> = spans
            .map(|it| self.nest.axes[it.axis].is_reduced())
            .collect();
        // An instruction's accumulator takes all that it writes, before that is rounded.
        let is_one_sum = self.patch.elements() > 1
            && self.nest.nodes[x].element == ElementType::F32
            && (self.patch.free.iter().enumerate())
                .all(|(n, span)| span.count == 1 || reduced[n] && self.varies[x] >> n & 1 == 1);
        if is_one_sum && !matches!(self.chain(x), Some((_, []))) {
            let carrier = self.forms.conversions[x].unwrap_or(x);
            let made = self.tile(tiler, carrier);
            let statement = self.makers[carrier].take();
            if let Some(part) = statement.and_then(|it| tiler.reduce_on_the_way(op, it, &made)) {
                return tiler.combine(op, total, part);
            }
        }
        let terms = self.operand(tiler, x);
        tiler.kernel.resume(node.origin);
        tiler.accumulate(op, total, &terms, &reduced)
    }

    /// Gives a sum its value.
    pub fn define(&mut self, tiler: &mut Tiler, id: NodeId, tile: Tile, in_psum: bool) {
        self.varies[id] = moving_spans(&tile.dims);
        self.values[id] = if in_psum {
            Value::Chain(tile, Links::new())
        } else {
            Value::Ready(tile)
        };
        if in_psum && self.forms.users[id] > 1 {
            self.tile(tiler, id);
        }
    }

    pub fn evaluate(&mut self, tiler: &mut Tiler, id: NodeId) {
        let node = &self.nest.nodes[id];
        // A conversion that carries a sum is evaluated with its operand.
        let is_done = |&x: &NodeId| self.forms.conversions[x] == Some(id);
        if self.is_used(id) && !node.operands.first().is_some_and(is_done) {
            self.evaluate_now(tiler, id);
            if let Some(conversion) = self.forms.conversions[id] {
                self.evaluate_now(tiler, conversion);
            }
        }
    }

    fn evaluate_now(&mut self, tiler: &mut Tiler, id: NodeId) {
        let node = &self.nest.nodes[id];
        tiler.kernel.resume(node.origin);
        let operands = self.forms.operands(self.nest, id);
        self.varies[id] = operands
            .iter()
            .fold(0, |spans, &operand| spans | self.varies[operand]);
        self.values[id] = self.select(tiler, id, node);
        let is_alias = matches!(&self.values[id], Value::Chain(_, links) if links.is_empty())
            && node.op == NodeOp::Convert
            && node.element == ElementType::F32;
        if self.forms.users[id] > 1 && !is_alias && !matches!(self.values[id], Value::Constant(_)) {
            self.tile(tiler, id);
        }
        if self.forms.users[id] > 1 || self.forms.conversions[id].is_some() {
            let read = self.values[id].sources();
            self.spare
                .retain(|&it| read.iter().all(|tile| tile.buffer != it));
        }
    }

    /// Does the stores that are due.
    pub fn finish(&mut self, tiler: &mut Tiler) {
        let due: Vec<usize> = (0..self.due.len()).filter(|&n| self.due[n]).collect();
        let mut tiles: Vec<Tile> = due
            .iter()
            .map(|&n| self.tile(tiler, self.nest.stores[n].value))
            .collect();
        if self.updates && due.len() > 1 {
            // A value may be a resident buffer that another store is about to change.
            let first_own = tiler.first_own_tile;
            for tile in tiles
                .iter_mut()
                .filter(|tile| tile.buffer.index() < first_own)
            {
                *tile = tiler.packed_copy(tile, tile.dtype);
            }
        }
        for (n, tile) in due.into_iter().zip(tiles).filter(|&(n, _)| self.due[n]) {
            let Store { value, to } = &self.nest.stores[n];
            tiler.kernel.resume(self.nest.nodes[*value].origin);
            tiler.store(&self.patch.window(to), &tile);
        }
    }

    /// The value in SBUF, in its own type.
    pub fn tile(&mut self, tiler: &mut Tiler, id: NodeId) -> Tile {
        let node = &self.nest.nodes[id];
        let partitions = self.patch.partitions();
        if let Value::Ready(tile) = &self.values[id] {
            return tile.clone();
        }
        let outer = tiler.kernel.resume(node.origin);
        let tile = match (
            self.aims[id].take().or_else(|| self.destination(tiler, id)),
            &self.values[id],
        ) {
            (None, &Value::Constant(bits)) => {
                tiler.splat(dtype(node.element), bits, partitions, &self.shape(0))
            }
            (place, _) => {
                let tile = place.unwrap_or_else(|| self.temporary(tiler, id));
                let before = tiler.kernel.kernel().statements.len();
                tiler.compute(&tile, &self.values[id]);
                self.makers[id] = tiler.kernel.last().filter(|last| last.index() == before);
                let mut tile = tile;
                tile.dims
                    .iter_mut()
                    .zip(self.shape(self.varies[id]))
                    .for_each(|(dim, own)| dim.step *= own.step);
                self.values[id] = Value::Ready(tile.clone());
                tile
            }
        };
        tiler.kernel.resume(outer);
        tile
    }

    /// A place for a value that has no other: an operand's, if nothing else needs that.
    fn temporary(&mut self, tiler: &mut Tiler, id: NodeId) -> Tile {
        let dtype = dtype(self.nest.nodes[id].element);
        let shape = self.shape(self.varies[id]);
        let (dims, _) = packed(&shape);
        let sources = self.values[id].sources();
        let is_spare = |tile: &&&Tile| {
            self.spare.contains(&tile.buffer) && (tile.dtype, &tile.dims) == (dtype, &dims)
        };
        let tile = match sources.iter().find(is_spare) {
            Some(&tile) => tile.clone(),
            None => tiler.tile(dtype, self.patch.partitions(), &shape),
        };
        self.spare.retain(|&it| it != tile.buffer);
        self.spare
            .extend((self.forms.users[id] == 1).then_some(tile.buffer));
        tile
    }

    /// The resident place of a store of this value, which then counts as done.
    fn destination(&mut self, tiler: &mut Tiler, id: NodeId) -> Option<Tile> {
        let n = (0..self.due.len())
            .find(|&n| self.due[n] && self.nest.stores[n].value == id && !self.updates)?;
        let window = self.patch.window(&self.nest.stores[n].to);
        let place = tiler
            .memory
            .in_place(&window)
            .filter(|place| self.varies[id] & !moving_spans(&place.dims) == 0)?;
        tiler.memory.wrote(window);
        self.due[n] = false;
        Some(place)
    }

    /// The patch's free loops, with step 1 for those in `spans` and 0 for the others.
    fn shape(&self, spans: u64) -> Vec<Dim> {
        self.patch
            .free
            .iter()
            .enumerate()
            .map(|(n, span)| dim(span.count, (spans >> n & 1) as i64))
            .collect()
    }

    /// The value for an instruction that converts its operand to fp32, and can read PSUM.
    pub fn operand(&mut self, tiler: &mut Tiler, id: NodeId) -> Tile {
        match self.chain(id) {
            Some((src, [])) => src.clone(),
            _ => self.tile(tiler, id),
        }
    }

    /// The steps still to be done for a value that no rounding separates from its user.
    fn chain(&self, id: NodeId) -> Option<(&Tile, &[Link])> {
        match &self.values[id] {
            Value::Chain(src, links) if self.nest.nodes[id].element == ElementType::F32 => {
                Some((src, links))
            }
            _ => None,
        }
    }

    fn select(&mut self, tiler: &mut Tiler, id: NodeId, node: &Node) -> Value {
        let element = node.element;
        let word = matches!(node.element, ElementType::S32 | ElementType::U32);
        match self.forms.of[id].clone() {
            Some(Form::Function(function, x)) => return self.function(tiler, function, x),
            Some(Form::Masked(conditions, x, fill)) => {
                return self.masked(tiler, id, &conditions, x, fill);
            }
            None => {}
        }
        match (&node.op, &node.operands[..]) {
            (NodeOp::Load(access), _) => {
                let window = self.patch.window(access);
                self.varies[id] = moving_spans(&window.free);
                let repeats = access.at.strides.contains(&0);
                Value::Ready(if repeats {
                    tiler.fetch_kept(window, &mut self.shared)
                } else {
                    tiler.fetch(&window)
                })
            }
            (NodeOp::Constant(bits), _) => Value::Constant(*bits),
            (NodeOp::Iota(at), _) => {
                let (values, step) = self.ramp(id, at);
                Value::Iota(values, step)
            }
            (NodeOp::Convert, &[x]) => self.convert(tiler, x, element),
            (NodeOp::Bitcast, &[x]) => Value::Ready(self.tile(tiler, x).typed(dtype(element))),
            (NodeOp::Select, &[predicate, on_true, on_false]) => {
                let predicate = self.tile(tiler, predicate);
                let is_maximum =
                    |it: &Node| it.op == NodeOp::Reduce(BinaryOp::Maximum) && it.operands[0] == id;
                if let Some(fill) = self.constant(on_false)
                    && element == ElementType::F32
                    && self.patch.elements() >= LEAST_FOR_DOCUMENTED
                    && [on_true, on_false]
                        .iter()
                        .all(|&it| is_computed(self.nest, it))
                    && self.nest.nodes.iter().any(is_maximum)
                {
                    return Value::Filled(predicate, self.operand(tiler, on_true), fill);
                }
                let on_true = self.tile(tiler, on_true);
                Value::Select(predicate, on_true, Box::new(self.values[on_false].clone()))
            }
            (NodeOp::Unary(UnaryOp::Negate), &[x]) => {
                self.link(tiler, x, AluOp::Multiply, (-1.0).into(), false)
            }
            (NodeOp::Unary(UnaryOp::Abs), &[x]) => {
                self.bits(tiler, x, AluOp::And, element.mask() as u32 >> 1)
            }
            (NodeOp::Unary(UnaryOp::Not), &[x]) if word => {
                self.bits(tiler, x, AluOp::Xor, u32::MAX)
            }
            (NodeOp::Unary(UnaryOp::Not), &[x]) => {
                self.link(tiler, x, AluOp::Eq, 0.0.into(), false)
            }
            (NodeOp::Unary(op), &[x]) => self.function(tiler, table(*op), x),
            (NodeOp::Compare(direction), &[a, b]) => {
                self.arithmetic(tiler, comparison(*direction), a, b)
            }
            (NodeOp::Binary(BinaryOp::Power), &[x, _]) => {
                self.function(tiler, Function::Reciprocal, x)
            }
            (NodeOp::Binary(BinaryOp::Divide), &[a, b]) => self.divide(tiler, a, b),
            (NodeOp::Binary(op), &[a, b]) if word => {
                match (integer_op(*op), &self.values[a], &self.values[b]) {
                    (op, ..) if op.is_integer() => {
                        Value::Pair(op, self.tile(tiler, a), self.tile(tiler, b))
                    }
                    (op, _, &Value::Constant(bits)) => self.bits(tiler, a, op, bits),
                    (op, &Value::Constant(bits), _) => self.bits(tiler, b, op, bits),
                    (op, ..) => Value::Pair(op, self.tile(tiler, a), self.tile(tiler, b)),
                }
            }
            (NodeOp::Binary(op), &[a, b]) => self.arithmetic(tiler, float_op(*op), a, b),
            _ => unreachable!("sums are defined by the caller, and the verifier counts operands"),
        }
    }

    /// A tile whose own addresses are an affine value's on the patch, and its step from one
    /// partition to the next. The node varies where it does.
    fn ramp(&mut self, id: NodeId, at: &Affine) -> (Tile, i32) {
        let dims: Vec<Dim> = self.patch.free.iter().map(|span| span.dim(at)).collect();
        self.varies[id] |= moving_spans(&dims);
        let values = Tile {
            dtype: Dtype::U8,
            offset: self.patch.offset(at) as u64,
            dims,
            ..Tile::default()
        };
        (values, self.patch.rows.map_or(0, |rows| rows.dim(at).step))
    }

    fn masked(
        &mut self,
        tiler: &mut Tiler,
        id: NodeId,
        conditions: &Conditions,
        x: NodeId,
        fill: f32,
    ) -> Value {
        let tests = conditions.iter().map(|(value, test)| {
            let (values, step) = self.ramp(id, value);
            (values, step, *test)
        });
        let tests = tests.collect();
        Value::Masked(self.tile(tiler, x), tests, fill)
    }

    fn convert(&mut self, tiler: &mut Tiler, x: NodeId, element: ElementType) -> Value {
        let source = &self.nest.nodes[x];
        let value = &self.values[x];
        let unrounded =
            source.element == ElementType::F32 || matches!(source.op, NodeOp::Compare(_));
        match value {
            &Value::Constant(bits) => {
                Value::Constant(element.encode(source.element.decode(bits.into())) as u32)
            }
            _ if unrounded && value.rounds_on_write() => value.clone(),
            _ => {
                let tile = self.tile(tiler, x);
                tiler.numbers(tile, source.element)
            }
        }
    }

    fn function(&mut self, tiler: &mut Tiler, function: Function, x: NodeId) -> Value {
        let absorbed = self
            .chain(x)
            .and_then(|(src, links)| tiler.absorb(function, src, links));
        absorbed.unwrap_or_else(|| {
            Value::Function(function, self.tile(tiler, x), 1.0.into(), (-0.0).into())
        })
    }

    fn link(
        &mut self,
        tiler: &mut Tiler,
        x: NodeId,
        op: AluOp,
        scalar: Scalar,
        reversed: bool,
    ) -> Value {
        let link = Link {
            op,
            scalar,
            reversed,
        };
        match self.chain(x) {
            Some((src, &[first])) => Value::Chain(src.clone(), smallvec![first, link]),
            _ => Value::Chain(self.operand(tiler, x), smallvec![link]),
        }
    }

    fn bits(&mut self, tiler: &mut Tiler, x: NodeId, op: AluOp, bits: u32) -> Value {
        let link = Link {
            op,
            scalar: Scalar::bits(bits),
            reversed: false,
        };
        match &self.values[x] {
            Value::Bits(src, links) if links.len() == 1 => {
                Value::Bits(src.clone(), smallvec![links[0], link])
            }
            _ => Value::Bits(self.tile(tiler, x), smallvec![link]),
        }
    }

    pub fn constant(&self, id: NodeId) -> Option<f32> {
        let Value::Constant(bits) = self.values[id] else {
            return None;
        };
        Some(self.nest.nodes[id].element.decode(bits.into()) as f32)
    }

    /// The value as one fp32 for each partition, if it is a constant, or is that beside a larger
    /// `other`.
    fn scalar(&mut self, tiler: &mut Tiler, id: NodeId, other: NodeId) -> Option<Scalar> {
        if self.constant(id).is_some() || self.varies[id] != 0 || self.varies[other] == 0 {
            return self.constant(id).map(Scalar::from);
        }
        let tile = self.tile(tiler, id);
        let tile = if tile.dtype == Dtype::F32 {
            tile
        } else {
            tiler.packed_copy(&tile, Dtype::F32)
        };
        Some(tile.column(0).into())
    }

    fn arithmetic(&mut self, tiler: &mut Tiler, op: AluOp, a: NodeId, b: NodeId) -> Value {
        if let Some(scalar) = self.scalar(tiler, b, a) {
            self.link(tiler, a, op, scalar, false)
        } else if let Some(scalar) = self.scalar(tiler, a, b) {
            self.link(tiler, b, mirrored(op), scalar, op == AluOp::Subtract)
        } else {
            self.pair(tiler, op, a, b)
        }
    }

    /// An operation on two tiles, which takes over one step that either still needs.
    fn pair(&mut self, tiler: &mut Tiler, op: AluOp, a: NodeId, b: NodeId) -> Value {
        let is_in_psum = |id: NodeId| {
            (self.chain(id))
                .is_some_and(|(src, _)| *tiler.kernel.kernel().space(src) == Space::Psum)
        };
        // PSUM delivers one operand.
        if is_in_psum(a) && is_in_psum(b) {
            self.tile(tiler, b);
        }
        let is_large = self.patch.elements() >= LEAST_FOR_DOCUMENTED && !self.forms.divides;
        for (stepped, other, reversed) in [(a, b, false), (b, a, true)] {
            if let Some((src, &[link])) = self.chain(stepped).filter(|_| is_large)
                && self.varies[other] & !self.varies[stepped] == 0
            {
                let src = src.clone();
                return Value::Triple(src, link, op, self.operand(tiler, other), reversed);
            }
        }
        Value::Pair(op, self.operand(tiler, a), self.operand(tiler, b))
    }

    /// The engines have a reciprocal, and no division.
    fn divide(&mut self, tiler: &mut Tiler, a: NodeId, b: NodeId) -> Value {
        if let Some(divisor) = self.constant(b) {
            return self.link(tiler, a, AluOp::Multiply, divisor.recip().into(), false);
        }
        let divisor = self.operand(tiler, b);
        let inverse = tiler.reciprocal(&divisor);
        match self.constant(a) {
            Some(1.0) if self.nest.nodes[a].element == ElementType::F32 => Value::Ready(inverse),
            _ if self.varies[b] == 0 => {
                self.link(tiler, a, AluOp::Multiply, inverse.column(0).into(), false)
            }
            _ => Value::Pair(AluOp::Multiply, self.operand(tiler, a), inverse),
        }
    }
}

fn moving_spans(dims: &[Dim]) -> u64 {
    dims.iter()
        .enumerate()
        .fold(0, |spans, (n, dim)| spans | u64::from(moves(dim)) << n)
}
