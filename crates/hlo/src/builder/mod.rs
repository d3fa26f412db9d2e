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
    /// The finished computations of the module, which all its builders share.
    callees: Arc<Mutex<Vec<Computation>>>,
    instructions: FrozenVec<Box<Instruction>>,
    state: Mutex<State>,
}

struct State {
    parameters: Vec<InstructionId>,
    /// For the instructions that follow.
    name: Arc<str>,
    metadata: Option<Arc<Metadata>>,
    /// The first operation that was refused within a formula.
    refusal: Option<Error>,
}

impl Default for State {
    fn default() -> Self {
        Self {
            parameters: Vec::new(),
            name: "v".into(),
            metadata: None,
            refusal: None,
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
}

/// No update here can be left half done, so a panic elsewhere spoils nothing.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Builder {
    /// A builder for another computation of the same module.
    pub fn nested(&self) -> Self {
        let nested = Self {
            callees: self.callees.clone(),
            ..Self::default()
        };
        nested.set_metadata(locked(&self.state).metadata.clone());
        nested
    }

    pub fn shares_module_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.callees, &other.callees)
    }

    /// Names the instructions that follow.
    pub fn set_name(&self, name: &str) {
        locked(&self.state).name = name.into();
    }

    /// Says where the instructions that follow come from.
    pub fn set_metadata(&self, metadata: Option<Arc<Metadata>>) {
        locked(&self.state).metadata = metadata;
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
        locked(&self.state).refusal.take().map_or(Ok(result), Err)
    }

    /// Adds the computation to its module, for others to call.
    pub fn finish(&self, name: &str, root: Value) -> Result<ComputationId> {
        self.owns(&[root])?;
        let mut callees = locked(&self.callees);
        callees.push(self.computation(name, root.id));
        Ok(ComputationId(callees.len() as u32 - 1))
    }

    /// The shape that a finished computation of the module gives.
    pub fn result_of(&self, id: ComputationId) -> Shape {
        locked(&self.callees)[id.index()].result().clone()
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
            computations: locked(&self.callees).clone(),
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
            .and_then(|()| result_shape(&locked(&self.callees), op, &shapes, open))
            .map_err(|error| self.blame(error, op, open, operands))
    }

    fn blame(&self, error: Error, op: &Op, shape: &Shape, operands: &[Value]) -> Error {
        let shapes = operands.iter().take(error::OPERANDS_SHOWN).map(|x| x.shape);
        let text = format!("{shape} {}({})", op.name(), Joined(shapes, ", "));
        error.at_text(text, 0, locked(&self.state).metadata.as_deref())
    }

    fn push(&self, op: Op, shape: Shape, operands: &[Value]) -> Value<'_> {
        let calls_effect = |id: &ComputationId| locked(&self.callees)[id.index()].has_effect();
        let has_effect = op.has_effect() || op.called().iter().any(calls_effect);
        let operands = operands.iter().map(|x| x.id).collect();
        let state = locked(&self.state);
        let index = self.instructions.push_get_index(Box::new(Instruction {
            metadata: state.metadata.clone(),
            has_effect,
            ..Instruction::new(state.name.clone(), op, shape, operands)
        }));
        self.value(InstructionId(index as u32))
    }
}

impl<'a> Emit for &'a Builder {
    type Value = Value<'a>;

    /// After a refusal the formula goes on with an operand, until [`Builder::checked`] ends it.
    fn emit(self, op: Op, shape: ArrayShape, operands: &[Value<'a>]) -> Value<'a> {
        let shape = Shape::Array(shape);
        self.add(op, &shape, operands).unwrap_or_else(|error| {
            locked(&self.state).refusal.get_or_insert(error);
            let zero = || self.constant(Literal::scalar(ElementType::F32, 0.0));
            operands.first().copied().unwrap_or_else(zero)
        })
    }
}

impl<'a> ArrayValue for Value<'a> {
    type Graph = &'a Builder;

    fn graph(self) -> &'a Builder {
        self.builder
    }

    fn array_shape(&self) -> &ArrayShape {
        self.shape.as_array().expect("the value is an array")
    }
}
