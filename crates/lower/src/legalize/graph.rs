//! The computation that is being built, and the only way for an operation to enter it.
//!
//! An operation is looked up among those made before, then simplified, then expanded, and only then
//! appended. So equal operations on equal operands are one node, every node that the result uses
//! is core, and operands come before their users.

use std::cell::{Cell, OnceCell, RefCell};

use elsa::FrozenVec;
use opentrn_backend::ir::Chip;
use opentrn_hlo::*;
use rustc_hash::FxHashMap;

use super::demand::Demands;
use super::facts::Facts;
use super::loops::Measure;
use super::sort::Sorted;
use super::value::V;
use super::{expand, microscaled, simplify};
use crate::{AutoCast, Options};

/// What the graphs of one module share.
pub struct Context<'a> {
    pub source: &'a Module,
    pub options: Options,
    pub demands: Demands,
    pub chip: &'a Chip,
    /// Whether dots may use the MX matmul.
    pub has_microscaling: bool,
    /// The source instruction that new instructions derive from, and that an error blames.
    pub origin: Cell<(ComputationId, InstructionId)>,
    pub computations: RefCell<Vec<Computation>>,
    /// The loops that proved too long to unroll, by their bodies.
    pub long_loops: RefCell<FxHashMap<ComputationId, Measure>>,
    reducers: RefCell<FxHashMap<(Option<BinaryOp>, ElementType), ComputationId>>,
    /// The first refusal. Building goes on with zeros, so that expansions read as plain formulas.
    error: RefCell<Option<Error>>,
}

impl<'a> Context<'a> {
    pub fn new(source: &'a Module, chip: &'a Chip, options: Options) -> Self {
        let origin = Cell::new((source.entry, source.entry().root));
        let (computations, long_loops, reducers, error) = Default::default();
        Self {
            source,
            options,
            demands: Demands::of(source),
            chip,
            has_microscaling: microscaled::is_possible(source, chip),
            origin,
            computations,
            long_loops,
            reducers,
            error,
        }
    }

    pub fn instruction(&self) -> &'a Instruction {
        let (computation, instruction) = self.origin.get();
        &self.source[computation][instruction]
    }

    /// The cast that applies to the instruction at hand.
    pub fn auto_cast(&self) -> AutoCast {
        match self.options.auto_cast {
            cast if cast == AutoCast::None || !self.instruction().keeps_precision() => cast,
            _ => AutoCast::None,
        }
    }

    pub fn fail(&self, error: Error) {
        self.error
            .borrow_mut()
            .get_or_insert_with(|| error.at(&self.source[self.origin.get().0], self.instruction()));
    }

    pub fn has_failed(&self) -> bool {
        self.error.borrow().is_some()
    }

    /// The computation that applies `op` to two scalars or, without one, returns the second.
    pub fn reducer(&self, op: Option<BinaryOp>, element: ElementType) -> ComputationId {
        *self
            .reducers
            .borrow_mut()
            .entry((op, element))
            .or_insert_with(|| {
                let graph = Graph::new(self);
                let operands = [0, 1].map(|number| {
                    graph.push(Op::Parameter(number), ArrayShape::scalar(element), &[])
                });
                let root = op
                    .map_or(operands[1], |op| {
                        graph.push(Op::Binary(op), ArrayShape::scalar(element), &operands)
                    })
                    .id();
                graph.finish(
                    &format!("{}_{element}", op.map_or("replace", BinaryOp::name)),
                    root,
                )
            })
    }

    /// The module of the computations that `entry` reaches.
    pub fn finish(self, entry: ComputationId) -> Result<Module> {
        self.error.into_inner().map_or(Ok(()), Err)?;
        let computations = self.computations.into_inner();
        let mut reached = vec![false; computations.len()];
        reached[entry.index()] = true;
        for (position, computation) in computations.iter().enumerate().rev() {
            if reached[position] {
                computation
                    .instructions
                    .iter()
                    .flat_map(|i| i.op.called())
                    .for_each(|callee| reached[callee.index()] = true);
            }
        }
        let mut module = Module {
            name: self.source.name.clone(),
            ..Module::default()
        };
        let mut moved = Vec::new();
        for (mut computation, reached) in computations.into_iter().zip(reached) {
            if reached {
                let callees = computation
                    .instructions
                    .iter_mut()
                    .flat_map(|i| i.op.called_mut());
                callees.for_each(|callee: &mut ComputationId| *callee = moved[callee.index()]);
                module.entry = module.push(computation);
            }
            moved.push(module.entry);
        }
        Ok(module)
    }
}

/// A core instruction, or an array of a type that the core lacks. The latter is a `Tuple` with an
/// array's shape, whose operands are its parts; no core instruction uses it, so it never reaches
/// the result.
pub struct Node {
    pub id: InstructionId,
    pub instruction: Instruction,
    pub facts: Cell<Facts>,
    /// See [`V::float_source`].
    pub float_source: Cell<Option<InstructionId>>,
    /// Whether this is a square root, which is never subnormal.
    pub is_root: Cell<bool>,
    /// Of a concatenation: where each operand starts. Kept, because it may be cut into as many
    /// slices as it has parts.
    pub part_starts: OnceCell<Box<[usize]>>,
}

type Operation = (Op, ArrayShape, Vec<InstructionId>);

pub struct Graph<'a> {
    pub context: &'a Context<'a>,
    nodes: FrozenVec<Box<Node>>,
    /// The value of each operation so far, expanded or not.
    known: RefCell<FxHashMap<Operation, InstructionId>>,
    /// The results of sorts.
    pub sorted: RefCell<FxHashMap<InstructionId, Sorted>>,
}

impl<'a> Emit for &'a Graph<'a> {
    type Value = V<'a>;

    /// The value of any operation on arrays.
    fn emit(self, op: Op, shape: ArrayShape, operands: &[V<'a>]) -> V<'a> {
        self.find_or_make(op, shape, operands, |op, shape| {
            expand::expand(self, op, shape, operands)
        })
    }
}

impl<'a> Graph<'a> {
    pub fn new(context: &'a Context<'a>) -> Self {
        Self {
            context,
            nodes: FrozenVec::new(),
            known: RefCell::default(),
            sorted: RefCell::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn value(&'a self, id: InstructionId) -> V<'a> {
        V {
            graph: self,
            node: &self.nodes[id.index()],
        }
    }

    /// Appends an instruction as it is.
    pub fn push(&'a self, op: Op, shape: impl Into<Shape>, operands: &[V<'a>]) -> V<'a> {
        let id = InstructionId(self.len() as u32);
        let instruction =
            self.context
                .instruction()
                .derive(op, shape, operands.iter().map(|x| x.id()).collect());
        let facts = Facts::any(
            instruction
                .shape
                .as_array()
                .map_or(ElementType::Pred, |array| array.element),
        );
        let node = Node {
            id,
            instruction,
            facts: Cell::new(facts),
            float_source: Cell::new(None),
            is_root: Cell::new(false),
            part_starts: OnceCell::new(),
        };
        V {
            graph: self,
            node: self.nodes.push_get(Box::new(node)),
        }
    }

    /// The value of an operation that the caller knows to be core for these operands.
    pub fn emit_core(&'a self, op: Op, shape: ArrayShape, operands: &[V<'a>]) -> V<'a> {
        self.find_or_make(op, shape, operands, |_, _| None)
    }

    /// The results of a core operation that has several.
    pub fn emit_several(&'a self, op: Op, shapes: &[ArrayShape], operands: &[V<'a>]) -> Vec<V<'a>> {
        let ids = operands.iter().map(|x| x.id()).collect();
        let mut known = self.known.borrow_mut();
        let key = (op.clone(), shapes[0].clone(), ids);
        let first = *known.entry(key).or_insert_with(|| {
            let shape = Shape::Tuple(shapes.iter().cloned().map(Shape::from).collect());
            let tuple = self.push(op, shape, operands);
            let first = InstructionId(self.len() as u32);
            for (n, shape) in shapes.iter().enumerate() {
                self.push(Op::GetTupleElement(n), shape.clone(), &[tuple]);
            }
            first
        });
        let ids = (first.0..).take(shapes.len());
        ids.map(|id| self.value(InstructionId(id))).collect()
    }

    fn find_or_make(
        &'a self,
        op: Op,
        shape: ArrayShape,
        operands: &[V<'a>],
        expand: impl FnOnce(&Op, &ArrayShape) -> Option<V<'a>>,
    ) -> V<'a> {
        let key = (op, shape, operands.iter().map(|x| x.id()).collect());
        if let Some(&id) = self.known.borrow().get(&key) {
            return self.value(id);
        }
        let (op, shape, _) = &key;
        let facts = Facts::of(op, shape, operands);
        let value = (simplify::simplify(self, op, shape, operands, facts)
            .or_else(|| expand(op, shape)))
        .unwrap_or_else(|| self.push(op.clone(), shape.clone(), operands));
        debug_assert_eq!(value.shape(), shape, "{op:?}");
        value.learn(facts);
        self.known.borrow_mut().insert(key, value.id());
        value
    }

    /// An array of a type that the core lacks.
    pub fn assemble(&'a self, element: ElementType, parts: &[V<'a>]) -> V<'a> {
        let whole = self.push(Op::Tuple, parts[0].shape().with_element(element), parts);
        match parts {
            [low, high] if high.splat() == Some(0) => {
                whole.bounded(low.facts().least, low.facts().greatest)
            }
            _ => whole,
        }
    }

    pub fn tuple(&'a self, parts: &[V<'a>]) -> V<'a> {
        self.push(
            Op::Tuple,
            Shape::Tuple(
                parts
                    .iter()
                    .map(|part| part.shape().clone().into())
                    .collect(),
            ),
            parts,
        )
    }

    /// Records "not supported", and gives zeros to go on with.
    pub fn refuse(&'a self, what: impl Into<String>, shape: &ArrayShape) -> V<'a> {
        self.context.fail(Error::unsupported(what));
        self.splat(shape, 0)
    }

    /// Adds the parameters, and what `root` needs, to the module as a computation.
    pub fn finish(self, name: &str, root: InstructionId) -> ComputationId {
        let instructions = self
            .nodes
            .into_vec()
            .into_iter()
            .map(|node| node.instruction)
            .collect();
        let all = Computation {
            instructions,
            root,
            ..Computation::default()
        };
        let live = all.live();
        let mut moved = Vec::new();
        let mut kept = Computation {
            name: name.to_owned(),
            ..Computation::default()
        };
        for (mut instruction, live) in all.instructions.into_iter().zip(live) {
            let id = InstructionId(kept.instructions.len() as u32);
            let is_parameter = matches!(instruction.op, Op::Parameter(_));
            if live || is_parameter {
                instruction
                    .operands
                    .iter_mut()
                    .for_each(|operand| *operand = moved[operand.index()]);
                kept.parameters.extend(is_parameter.then_some(id));
                kept.push(instruction);
            }
            moved.push(id);
        }
        kept.root = moved[root.index()];
        let mut computations = self.context.computations.borrow_mut();
        computations.push(kept);
        ComputationId(computations.len() as u32 - 1)
    }
}
