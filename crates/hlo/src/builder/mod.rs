//! Builds HLO. Front ends append to a [`Builder`], and the compiler's expansions use the same
//! formulas ([`ArrayValue`]) on a graph of their own.
//!
//! An instruction enters a builder only once the verifier's rule for it has passed, so a mistake
//! is refused where it is made and leaves the computation as it was.

mod attributes;
pub(crate) mod formulas;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use elsa::sync::FrozenVec;

pub use self::attributes::{AttributeValue, operation};
use crate::shape::Joined;
use crate::*;

/// One computation.
#[derive(Default)]
pub struct Builder {
    module: Arc<Mutex<Shared>>,
    instructions: FrozenVec<Box<Instruction>>,
    state: Mutex<State>,
}

/// What all the builders of one module share.
#[derive(Default)]
struct Shared {
    finished: Vec<Computation>,
    /// The first operation that was refused within a formula.
    refusal: Option<Error>,
}

struct State {
    parameters: Vec<InstructionId>,
    /// The instructions that follow take its name, its source and its frontend attributes.
    origin: Instruction,
}

impl Default for State {
    fn default() -> Self {
        Self {
            parameters: Vec::new(),
            origin: Instruction::new("v", Op::AfterAll, Shape::Token, Vec::new()),
        }
    }
}

/// The result of an instruction. The methods of [`ArrayValue`] panic if it is no array.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    builder: &'a Builder,
    id: InstructionId,
    shape: &'a Shape,
}

impl<'a> Value<'a> {
    pub fn id(self) -> InstructionId {
        self.id
    }

    pub fn shape(self) -> &'a Shape {
        self.shape
    }

    pub fn dims(self) -> &'a [usize] {
        &self.shape.as_array().expect("the value is an array").dims
    }

    /// The dimensions stay, with size 1.
    pub fn reduced(self, op: BinaryOp, initial: Self, dimensions: &[usize]) -> Self {
        let builder = self.builder;
        let mut dimensions = dimensions.to_vec();
        dimensions.sort_unstable();
        let mut dims = vec![1; self.rank()];
        for dim in other_dims(self.rank(), &[&dimensions]) {
            dims[dim] = self.dims()[dim];
        }
        let reduced = builder
            .reducer(Some(op), self.element())
            .and_then(|reducer| {
                builder.infer(
                    Op::Reduce {
                        dimensions,
                        reducer,
                    },
                    &Shape::Token,
                    &[self, initial],
                )
            });
        builder.or_refused(reduced.map(|x| x.reshape(&dims)), || self)
    }
}

/// No update here can be left half done, so a panic elsewhere spoils nothing.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Builder {
    /// A builder for another computation of the same module.
    pub fn nested(&self) -> Self {
        let nested = Self {
            module: self.module.clone(),
            ..Self::default()
        };
        nested.set_origin(&locked(&self.state).origin);
        nested
    }

    pub fn shares_module_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.module, &other.module)
    }

    /// Names the instructions that follow.
    pub fn set_name(&self, name: &str) {
        locked(&self.state).origin.name = name.into();
    }

    /// Says where the instructions that follow come from.
    pub fn set_metadata(&self, metadata: Option<Arc<Metadata>>) {
        locked(&self.state).origin.metadata = metadata;
    }

    /// Makes the instructions that follow stand for this one.
    pub fn set_origin(&self, instruction: &Instruction) {
        locked(&self.state).origin = Instruction {
            frontend_attributes: instruction.frontend_attributes.clone(),
            ..instruction.derive(Op::AfterAll, Shape::Token, Vec::new())
        };
    }

    /// For the instructions that follow, until the next [`Builder::set_origin`].
    pub fn add_frontend_attribute(&self, key: &str, value: &str) {
        let attributes = &mut locked(&self.state).origin.frontend_attributes;
        attributes.push((key.to_owned(), value.to_owned()));
        attributes.sort();
    }

    pub fn instruction_count(&self) -> usize {
        self.instructions.len()
    }

    pub fn parameter_count(&self) -> usize {
        locked(&self.state).parameters.len()
    }

    /// Panics unless this builder gave out the id.
    pub fn value(&self, id: InstructionId) -> Value<'_> {
        let instruction = self.instructions.get(id.index());
        Value {
            builder: self,
            id,
            shape: &instruction.expect("the builder gave out the id").shape,
        }
    }

    /// The next parameter.
    pub fn parameter(&self, shape: Shape) -> Value<'_> {
        let value = self.push(Op::Parameter(self.parameter_count()), shape, &[]);
        locked(&self.state).parameters.push(value.id);
        value
    }

    /// Appends an instruction that must have this shape.
    pub fn add(&self, op: Op, shape: &Shape, operands: &[Value]) -> Result<Value<'_>> {
        let inferred = self.shape_of(&op, shape, operands)?;
        if inferred != *shape {
            let error = Error::malformed(format!("the result should be {inferred}"));
            return Err(self.blame(error, &op, shape, operands));
        }
        Ok(self.push(op, inferred, operands))
    }

    /// Appends an instruction. `open` supplies what [`result_shape`] leaves open.
    pub fn infer(&self, op: Op, open: &Shape, operands: &[Value]) -> Result<Value<'_>> {
        let shape = self.shape_of(&op, open, operands)?;
        Ok(self.push(op, shape, operands))
    }

    pub fn tuple(&self, parts: &[Value]) -> Result<Value<'_>> {
        self.infer(Op::Tuple, &Shape::Token, parts)
    }

    /// The parts of a tuple, or else the value itself.
    pub fn parts<'a>(&'a self, whole: Value<'a>) -> Vec<Value<'a>> {
        let Shape::Tuple(shapes) = whole.shape else {
            return vec![whole];
        };
        let part = |(index, shape): (usize, &Shape)| {
            self.push(Op::GetTupleElement(index), shape.clone(), &[whole])
        };
        shapes.iter().enumerate().map(part).collect()
    }

    /// The result of a formula, unless one of its operations was refused.
    pub fn checked<'a>(&self, result: Value<'a>) -> Result<Value<'a>> {
        locked(&self.module).refusal.take().map_or(Ok(result), Err)
    }

    /// After a refusal a formula goes on with a stand-in, until [`Builder::checked`] ends it.
    pub(crate) fn or_refused<T>(&self, result: Result<T>, stand_in: impl FnOnce() -> T) -> T {
        result.unwrap_or_else(|error| {
            locked(&self.module).refusal.get_or_insert(error);
            stand_in()
        })
    }

    /// The computation that applies `op` to two scalars or, without one, returns the second.
    pub fn reducer(&self, op: Option<BinaryOp>, element: ElementType) -> Result<ComputationId> {
        let inner = self.nested();
        let shape = Shape::from(ArrayShape::scalar(element));
        let operands = [(); 2].map(|()| inner.parameter(shape.clone()));
        match op {
            Some(op) => inner.finish(op.name(), inner.add(Op::Binary(op), &shape, &operands)?),
            None => inner.finish("replace", operands[1]),
        }
    }

    /// The module's finished computations.
    pub fn take_computations(self) -> Vec<Computation> {
        std::mem::take(&mut locked(&self.module).finished)
    }

    /// Adds the computation to its module, for others to call.
    pub fn finish(&self, name: &str, root: Value) -> Result<ComputationId> {
        self.owns(&[root])?;
        let callees = &mut locked(&self.module).finished;
        callees.push(self.computation(name, root.id));
        Ok(ComputationId(callees.len() as u32 - 1))
    }

    /// The shape that a finished computation of the module gives.
    pub fn result_of(&self, id: ComputationId) -> Shape {
        locked(&self.module).finished[id.index()].result().clone()
    }

    /// The module whose entry is this computation so far, and returns a tuple of `results`.
    pub fn module(&self, name: &str, results: &[Value]) -> Result<Module> {
        self.owns(results)?;
        let mut entry = self.computation("main", InstructionId::default());
        entry.root = entry.push(Instruction::new(
            "results",
            Op::Tuple,
            Shape::Tuple(results.iter().map(|x| x.shape.clone()).collect()),
            results.iter().map(|x| x.id).collect(),
        ));
        let mut module = Module {
            name: name.to_owned(),
            computations: locked(&self.module).finished.clone(),
            ..Module::default()
        };
        module.entry = module.push(entry);
        Ok(module)
    }

    fn computation(&self, name: &str, root: InstructionId) -> Computation {
        Computation {
            name: name.to_owned(),
            instructions: self.instructions.iter().cloned().collect(),
            parameters: locked(&self.state).parameters.clone(),
            root,
        }
    }

    fn owns(&self, values: &[Value]) -> Result<()> {
        match values.iter().all(|x| std::ptr::eq(x.builder, self)) {
            true => Ok(()),
            false => Err(Error::malformed("a value belongs to another computation")),
        }
    }

    fn shape_of(&self, op: &Op, open: &Shape, operands: &[Value]) -> Result<Shape> {
        let shapes: Vec<_> = operands.iter().map(|x| x.shape).collect();
        self.owns(operands)
            .and_then(|()| result_shape(&locked(&self.module).finished, op, &shapes, open))
            .map_err(|error| self.blame(error, op, open, operands))
    }

    fn blame(&self, error: Error, op: &Op, shape: &Shape, operands: &[Value]) -> Error {
        let shapes = operands.iter().take(error::OPERANDS_SHOWN).map(|x| x.shape);
        let text = format!("{shape} {}({})", op.name(), Joined(shapes, ", "));
        error.at_text(text, 0, locked(&self.state).origin.metadata.as_deref())
    }

    fn push(&self, op: Op, shape: Shape, operands: &[Value]) -> Value<'_> {
        let calls_effect =
            |id: &ComputationId| locked(&self.module).finished[id.index()].has_effect();
        let has_effect = op.has_effect() || op.called().iter().any(calls_effect);
        let operands = operands.iter().map(|x| x.id).collect();
        let origin = &locked(&self.state).origin;
        let index = self.instructions.push_get_index(Box::new(Instruction {
            frontend_attributes: origin.frontend_attributes.clone(),
            has_effect,
            ..origin.derive(op, shape, operands)
        }));
        self.value(InstructionId(index as u32))
    }
}

impl<'a> Emit for &'a Builder {
    type Value = Value<'a>;

    fn emit(self, op: Op, shape: ArrayShape, operands: &[Value<'a>]) -> Value<'a> {
        let shape = Shape::Array(shape);
        self.or_refused(self.add(op, &shape, operands), || {
            let zero = || self.constant(Literal::scalar(ElementType::F32, 0.0));
            operands.first().copied().unwrap_or_else(zero)
        })
    }
}

crate::array_operators!(Value);

impl<'a> ArrayValue for Value<'a> {
    type Graph = &'a Builder;

    fn graph(self) -> &'a Builder {
        self.builder
    }

    fn array_shape(&self) -> &ArrayShape {
        self.shape.as_array().expect("the value is an array")
    }
}
