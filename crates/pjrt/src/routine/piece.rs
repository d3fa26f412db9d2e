//! Some of a computation's instructions, as a module of their own.

use std::collections::HashMap;
use std::slice::Iter;

use opentrn_hlo::{
    Computation, ComputationId, Instruction, InstructionId, Module, Op, ParameterPart, Shape,
};

use super::Slot;
use super::split::Flow;

pub(super) struct Piece<'a> {
    source: &'a Module,
    flow: &'a Flow<'a>,
    module: Module,
    entry: Computation,
    /// From the source's computations to their copies.
    callees: HashMap<ComputationId, ComputationId>,
    arrays: HashMap<Slot, InstructionId>,
    /// By parameter number.
    parameters: Vec<Slot>,
}

impl<'a> Piece<'a> {
    pub fn new(source: &'a Module, flow: &'a Flow<'a>) -> Piece<'a> {
        Piece {
            source,
            flow,
            module: Module::default(),
            entry: Computation::default(),
            callees: HashMap::new(),
            arrays: HashMap::new(),
            parameters: Vec::new(),
        }
    }

    pub fn copy(&mut self, id: InstructionId) {
        let flow = self.flow;
        let original = &flow.computation[id];
        let mut copy = original.clone();
        for operand in &mut copy.operands {
            let shape = &flow.computation[*operand].shape;
            *operand = self.pack(shape, &mut flow.slots(*operand).iter());
        }
        self.copy_callees(&mut copy);
        let copy = self.entry.push(copy);
        self.unpack(copy, &original.shape, &mut flow.slots(id).iter());
    }

    /// Gives the module, and the inputs of its NEFF.
    pub fn finish(
        mut self,
        name: &str,
        outputs: &[Slot],
        is_donated: impl Fn(Slot) -> bool,
    ) -> (Module, Vec<Slot>) {
        let flow = self.flow;
        let shapes = outputs.iter().map(|&slot| flow.shape(slot).clone().into());
        self.entry.root = self.pack(&Shape::Tuple(shapes.collect()), &mut outputs.iter());
        self.entry.name = "main".into();
        self.module.name = name.into();
        self.module.entry = self.module.push(self.entry);
        for (number, &slot) in self.parameters.iter().enumerate() {
            if is_donated(slot) {
                let path = Vec::new();
                (self.module.buffer_donors).push(ParameterPart { number, path });
            }
        }
        (self.parameters).retain(|&slot| flow.shape(slot).count() > 0);
        (self.module, self.parameters)
    }

    fn copy_callees(&mut self, instruction: &mut Instruction) {
        for callee in instruction.op.called_mut() {
            if !self.callees.contains_key(callee) {
                let mut copy = self.source[*callee].clone();
                for instruction in &mut copy.instructions {
                    self.copy_callees(instruction);
                }
                self.callees.insert(*callee, self.module.push(copy));
            }
            *callee = self.callees[callee];
        }
    }

    fn push(&mut self, op: Op, shape: &Shape, operands: Vec<InstructionId>) -> InstructionId {
        let instruction = Instruction::new(op.name(), op, shape.clone(), operands);
        self.entry.push(instruction)
    }

    /// A value of this shape, made of the next slots.
    fn pack(&mut self, shape: &Shape, slots: &mut Iter<Slot>) -> InstructionId {
        match shape {
            Shape::Array(_) => self.array(*slots.next().expect("a slot for each array")),
            Shape::Token => self.push(Op::AfterAll, shape, Vec::new()),
            Shape::Tuple(parts) => {
                let parts = parts.iter().map(|part| self.pack(part, slots)).collect();
                self.push(Op::Tuple, shape, parts)
            }
        }
    }

    fn unpack(&mut self, value: InstructionId, shape: &Shape, slots: &mut Iter<Slot>) {
        match shape {
            Shape::Array(_) => self.arrays.extend(slots.next().map(|&slot| (slot, value))),
            Shape::Token => {}
            Shape::Tuple(parts) => {
                for (index, part) in parts.iter().enumerate() {
                    let element = self.push(Op::GetTupleElement(index), part, vec![value]);
                    self.unpack(element, part, slots);
                }
            }
        }
    }

    fn array(&mut self, slot: Slot) -> InstructionId {
        if let Some(&known) = self.arrays.get(&slot) {
            return known;
        }
        if self.is_constant(self.flow.maker(slot)) {
            self.copy(self.flow.maker(slot));
            return self.arrays[&slot];
        }
        let shape = self.flow.shape(slot).clone().into();
        let parameter = self.push(Op::Parameter(self.parameters.len()), &shape, Vec::new());
        self.entry.parameters.push(parameter);
        self.parameters.push(slot);
        self.arrays.insert(slot, parameter);
        parameter
    }

    /// Each piece gets its own copy of these, so that the compiler still sees their values.
    fn is_constant(&self, id: InstructionId) -> bool {
        let computation = self.flow.computation;
        match computation[id].op {
            Op::Constant(_) | Op::Iota { .. } | Op::ReplicaId | Op::PartitionId => true,
            Op::Broadcast { .. } => {
                matches!(computation[computation[id].operands[0]].op, Op::Constant(_))
            }
            _ => false,
        }
    }
}
