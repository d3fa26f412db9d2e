//! Instruction selection: a nest's nodes, on one patch.
//!
//! A node's value is kept as a chain of pending operations for as long as one instruction could
//! still do them all, and becomes a tile when something needs it as one. A sum in PSUM that has
//! several users is made a tile at once. A store that stays put along an axis is done by the first
//! patch along it alone.

use index_vec::index_vec;
use opentrn_backend::ir::{AluOp, Dim, Dtype, Function, Scalar};
use opentrn_hlo::{BinaryOp, Direction, ElementType, UnaryOp};
use smallvec::smallvec;

use super::Tiler;
use super::patch::{Patch, dim, dtype};
use super::pattern::{Tile, moves};
use super::transfer::Kept;
use super::value::{Link, Links, Value};
use crate::nest::{Nest, Node, NodeId, NodeOp, PerNode, Store};

/// Room in each partition for loads that many patches share, such as a bias. The number is a guess.
const SHARED_LOAD_BYTES: usize = 16 << 10;
/// Fewer elements do not repay loading the activation tables. The number is a guess.
const LEAST_SQUARED: usize = 4096;

pub struct Selector<'n> {
    pub nest: &'n Nest,
    /// For each node, its users among the nodes and stores.
    users: PerNode<u32>,
    /// For a product that is one activation function: which, and of what.
    functions: PerNode<Option<(Function, NodeId)>>,
    /// Whether the nest reads a buffer that it writes.
    updates: bool,
    shared: Kept,
    patch: Patch,
    values: PerNode<Value>,
    /// For each node, a bit for each free span along which it changes.
    varies: PerNode<u64>,
    /// For each store, whether it is still to be done on this patch.
    due: Vec<bool>,
}

impl<'n> Selector<'n> {
    pub fn new(nest: &'n Nest) -> Selector<'n> {
        let count = nest.nodes.len();
        let nodes = &nest.nodes;
        let mut users: PerNode<u32> = index_vec![0; count];
        let mut functions = index_vec![None; count];
        let stored = nest.stores.iter().map(|store| &store.value);
        nodes
            .iter()
            .flat_map(|node| &node.operands)
            .chain(stored)
            .for_each(|&used| users[used] += 1);
        for (id, node) in nodes
            .iter_enumerated()
            .filter(|(_, node)| node.op == NodeOp::Binary(BinaryOp::Multiply))
        {
            let x = node.operands[0];
            if x == node.operands[1]
                && node.element.is_float()
                && nest.extent(|_| true) >= LEAST_SQUARED
            {
                functions[id] = Some((Function::Square, x));
                users[x] -= 1;
            }
            for [x, gate] in [[0, 1], [1, 0]].map(|order| order.map(|n| node.operands[n])) {
                if nodes[gate].op == NodeOp::Unary(UnaryOp::Logistic)
                    && nodes[gate].operands[0] == x
                    && users[gate] == 1
                {
                    functions[id] = Some((Function::Silu, x));
                    users[gate] = 0;
                    users[x] -= 1;
                }
            }
        }
        Selector {
            nest,
            users,
            functions,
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
    }

    pub fn patch(&self) -> &Patch {
        &self.patch
    }

    /// Gives a sum its value.
    pub fn define(&mut self, tiler: &mut Tiler, id: NodeId, tile: Tile, in_psum: bool) {
        self.varies[id] = moving_spans(&tile.dims);
        self.values[id] = if in_psum {
            Value::Chain(tile, Links::new())
        } else {
            Value::Ready(tile)
        };
        if in_psum && self.users[id] > 1 {
            self.tile(tiler, id);
        }
    }

    pub fn evaluate(&mut self, tiler: &mut Tiler, id: NodeId) {
        if self.users[id] == 0 {
            return;
        }
        let node = &self.nest.nodes[id];
        tiler.kernel.resume(node.origin);
        let operands = self.functions[id]
            .as_ref()
            .map_or(&node.operands[..], |(_, x)| std::slice::from_ref(x));
        self.varies[id] = operands
            .iter()
            .fold(0, |spans, &operand| spans | self.varies[operand]);
        self.values[id] = self.select(tiler, id, node);
        let is_alias = matches!(&self.values[id], Value::Chain(_, links) if links.is_empty())
            && node.op == NodeOp::Convert
            && node.element == ElementType::F32;
        if self.users[id] > 1 && !is_alias && !matches!(self.values[id], Value::Constant(_)) {
            self.tile(tiler, id);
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
    fn tile(&mut self, tiler: &mut Tiler, id: NodeId) -> Tile {
        let node = &self.nest.nodes[id];
        let partitions = self.patch.partitions();
        if let Value::Ready(tile) = &self.values[id] {
            return tile.clone();
        }
        let outer = tiler.kernel.resume(node.origin);
        let tile = match (self.destination(tiler, id), &self.values[id]) {
            (None, &Value::Constant(bits)) => {
                tiler.splat(dtype(node.element), bits, partitions, &self.shape(0))
            }
            (place, value) => {
                let tile = place.unwrap_or_else(|| {
                    tiler.tile(
                        dtype(node.element),
                        partitions,
                        &self.shape(self.varies[id]),
                    )
                });
                tiler.compute(&tile, value);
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
        if let Some((function, x)) = self.functions[id] {
            return self.function(tiler, function, x);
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
                let dims: Vec<Dim> = self.patch.free.iter().map(|span| span.dim(at)).collect();
                self.varies[id] = moving_spans(&dims);
                let values = Tile {
                    dtype: Dtype::U8,
                    offset: self.patch.offset(at) as u64,
                    dims,
                    ..Tile::default()
                };
                Value::Iota(values, self.patch.rows.map_or(0, |rows| rows.dim(at).step))
            }
            (NodeOp::Convert, &[x]) => self.convert(tiler, x, element),
            (NodeOp::Bitcast, &[x]) => Value::Ready(self.tile(tiler, x).typed(dtype(element))),
            (NodeOp::Select, &[predicate, on_true, on_false]) => {
                let predicate = self.tile(tiler, predicate);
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
            _ => Value::Chain(self.tile(tiler, x), Links::new()),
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

    fn constant(&self, id: NodeId) -> Option<f32> {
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
            Value::Pair(op, self.operand(tiler, a), self.operand(tiler, b))
        }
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

fn table(op: UnaryOp) -> Function {
    match op {
        UnaryOp::Exp => Function::Exp,
        UnaryOp::Log => Function::Ln,
        UnaryOp::Tanh => Function::Tanh,
        UnaryOp::Logistic => Function::Sigmoid,
        UnaryOp::Sqrt => Function::Sqrt,
        UnaryOp::Erf => Function::Erf,
        UnaryOp::Sin => Function::Sin,
        _ => unreachable!("{op} is not core HLO"),
    }
}

/// For floats, narrow integers and `pred`, all of which fp32 holds exactly.
pub fn float_op(op: BinaryOp) -> AluOp {
    match op {
        BinaryOp::Add => AluOp::Add,
        BinaryOp::Subtract => AluOp::Subtract,
        BinaryOp::Multiply | BinaryOp::And => AluOp::Multiply,
        BinaryOp::Maximum | BinaryOp::Or => AluOp::Max,
        BinaryOp::Minimum => AluOp::Min,
        BinaryOp::Xor => AluOp::Ne,
        _ => unreachable!("{op} is not core HLO"),
    }
}

fn integer_op(op: BinaryOp) -> AluOp {
    match op {
        BinaryOp::Add => AluOp::AddInt,
        BinaryOp::Subtract => AluOp::SubtractInt,
        BinaryOp::Multiply => AluOp::MultiplyInt,
        BinaryOp::And => AluOp::And,
        BinaryOp::Or => AluOp::Or,
        BinaryOp::Xor => AluOp::Xor,
        BinaryOp::ShiftLeft => AluOp::ShiftLeft,
        BinaryOp::ShiftRightLogical => AluOp::ShiftRight,
        BinaryOp::ShiftRightArithmetic => AluOp::ArithShiftRight,
        _ => unreachable!("{op} of integers is not core HLO"),
    }
}

fn comparison(direction: Direction) -> AluOp {
    match direction {
        Direction::Eq => AluOp::Eq,
        Direction::Ne => AluOp::Ne,
        Direction::Lt => AluOp::Lt,
        Direction::Le => AluOp::Le,
        Direction::Gt => AluOp::Gt,
        Direction::Ge => AluOp::Ge,
    }
}

/// The comparison that gives the same answer with its operands exchanged.
fn mirrored(op: AluOp) -> AluOp {
    match op {
        AluOp::Lt => AluOp::Gt,
        AluOp::Le => AluOp::Ge,
        AluOp::Gt => AluOp::Lt,
        AluOp::Ge => AluOp::Le,
        _ => op,
    }
}
