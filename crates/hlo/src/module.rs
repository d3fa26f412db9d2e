//! Modules, computations and instructions.
//!
//! Operands come before their users, and computations before their callers, so one pass in order
//! sees every definition first.

use std::fmt;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use crate::{ArrayShape, BinaryOp, Layout, Op, Shape};

/// A position in [`Computation::instructions`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct InstructionId(pub u32);

/// A position in [`Module::computations`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ComputationId(pub u32);

impl InstructionId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl ComputationId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Where an instruction came from in the user's program. Empty or 0 where unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Metadata {
    /// The framework's operation, such as `aten__add`.
    pub op_type: String,
    /// The framework's name for this use of it, such as `jit(f)/add`.
    pub op_name: String,
    pub source_file: String,
    pub source_line: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Instruction {
    /// Instructions that a pass derives from one another share a name; the printer tells them
    /// apart.
    pub name: Arc<str>,
    pub op: Op,
    pub shape: Shape,
    pub operands: Vec<InstructionId>,
    pub metadata: Option<Arc<Metadata>>,
    /// Sorted by key.
    pub frontend_attributes: Vec<(String, String)>,
    /// The line in the HLO text, or 0.
    pub text_line: u32,
    /// Whether it or anything that it calls [has an effect](Op::has_effect), so that it runs even
    /// if it is not used.
    pub has_effect: bool,
}

impl Instruction {
    pub fn new(
        name: impl Into<Arc<str>>,
        op: Op,
        shape: impl Into<Shape>,
        operands: Vec<InstructionId>,
    ) -> Self {
        let name = name.into();
        let shape = shape.into();
        let has_effect = op.has_effect();
        Self {
            name,
            op,
            shape,
            operands,
            metadata: None,
            frontend_attributes: Vec::new(),
            text_line: 0,
            has_effect,
        }
    }

    /// Another instruction with this one's name and source. A loop or a branch also takes over its
    /// effect.
    pub fn derive(&self, op: Op, shape: impl Into<Shape>, operands: Vec<InstructionId>) -> Self {
        let new = Self::new(self.name.clone(), op, shape, operands);
        let is_control = matches!(new.op, Op::While { .. } | Op::Conditional { .. });
        let has_effect = new.has_effect || (is_control && self.has_effect);
        Self {
            metadata: self.metadata.clone(),
            text_line: self.text_line,
            has_effect,
            ..new
        }
    }

    /// The result's shape, where the verifier has shown it to be an array. Panics otherwise.
    pub fn array(&self) -> &ArrayShape {
        self.shape
            .as_array()
            .expect("the instruction gives an array")
    }

    pub fn frontend_attribute(&self, key: &str) -> Option<&str> {
        self.frontend_attributes
            .iter()
            .find(|(name, _)| name == key)
            .map(|(_, value)| value.as_str())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Computation {
    pub name: String,
    pub instructions: Vec<Instruction>,
    /// By parameter number.
    pub parameters: Vec<InstructionId>,
    pub root: InstructionId,
}

impl Computation {
    /// Appends an instruction. The caller sets `parameters` and `root`.
    pub fn push(&mut self, instruction: Instruction) -> InstructionId {
        self.instructions.push(instruction);
        InstructionId(self.instructions.len() as u32 - 1)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (InstructionId, &Instruction)> {
        self.instructions
            .iter()
            .enumerate()
            .map(|(n, instruction)| (InstructionId(n as u32), instruction))
    }

    pub fn result(&self) -> &Shape {
        &self[self.root].shape
    }

    /// The operation, if this only applies one to its two parameters: in order, or in any order if
    /// it commutes.
    pub fn as_binary(&self) -> Option<BinaryOp> {
        let (
            Instruction {
                op: Op::Binary(op),
                operands,
                ..
            },
            &[a, b],
        ) = (&self[self.root], &self.parameters[..])
        else {
            return None;
        };
        (operands == &[a, b] || (op.commutes() && operands == &[b, a])).then_some(*op)
    }

    pub fn has_effect(&self) -> bool {
        self.instructions
            .iter()
            .any(|instruction| instruction.has_effect)
    }

    /// For each instruction, whether the root or an effect depends on it.
    pub fn live(&self) -> Vec<bool> {
        let mut live: Vec<_> = self
            .instructions
            .iter()
            .map(|instruction| instruction.has_effect)
            .collect();
        live[self.root.index()] = true;
        for (id, instruction) in self.iter().rev() {
            if live[id.index()] {
                instruction
                    .operands
                    .iter()
                    .for_each(|operand| live[operand.index()] = true);
            }
        }
        live
    }
}

/// A part of one of the entry's parameters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParameterPart {
    pub number: usize,
    /// Tuple indices; empty for the whole.
    pub path: Vec<usize>,
}

/// An output that shares its buffer with an input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Alias {
    /// Tuple indices into the result.
    pub output: Vec<usize>,
    pub parameter: ParameterPart,
    pub must_alias: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Module {
    pub name: String,
    pub computations: Vec<Computation>,
    pub entry: ComputationId,
    /// One for each array in the entry's parameters, in order; empty if all are row-major.
    pub input_layouts: Vec<Layout>,
    /// One for each array in the entry's result, in order; empty if all are row-major.
    pub output_layouts: Vec<Layout>,
    pub aliases: Vec<Alias>,
    /// How many replicas and partitions there are, where that is known. A proto does not say.
    pub grid: Option<[usize; 2]>,
    /// Inputs whose buffers the caller gives up.
    pub buffer_donors: Vec<ParameterPart>,
    /// Sorted by key.
    pub frontend_attributes: Vec<(String, String)>,
}

/// One array that goes into or comes out of a module.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    /// Its name in a NEFF.
    pub name: String,
    pub shape: ArrayShape,
    pub layout: Layout,
    /// For an output, the position among the inputs of the one that it shares a buffer with.
    pub aliased_input: Option<usize>,
}

impl Module {
    pub fn entry(&self) -> &Computation {
        &self[self.entry]
    }

    pub fn push(&mut self, computation: Computation) -> ComputationId {
        self.computations.push(computation);
        ComputationId(self.computations.len() as u32 - 1)
    }

    /// The arrays in the entry's parameters, named by `neff_input_names` or else `input0`, ... by
    /// position.
    pub fn inputs(&self) -> Vec<Port> {
        let entry = self.entry();
        let mut ports = Vec::new();
        for &parameter in &entry.parameters {
            add_ports(&mut ports, &entry[parameter], "input", &self.input_layouts);
        }
        ports
    }

    /// The arrays in the entry's result, named by `neff_output_names` or else `output0`, ... by
    /// position.
    pub fn outputs(&self) -> Vec<Port> {
        let entry = self.entry();
        let mut ports = Vec::new();
        add_ports(
            &mut ports,
            &entry[entry.root],
            "output",
            &self.output_layouts,
        );
        let mut first_input = vec![0];
        for (number, &parameter) in entry.parameters.iter().enumerate() {
            first_input.push(first_input[number] + entry[parameter].shape.leaf_count());
        }
        let mut ranges = crate::LeafRanges::default();
        for Alias {
            output, parameter, ..
        } in &self.aliases
        {
            let source = entry
                .parameters
                .get(parameter.number)
                .and_then(|&id| ranges.of(&entry[id].shape, &parameter.path));
            if let (Some(outputs), Some(inputs)) = (ranges.of(entry.result(), output), source) {
                for (output, input) in outputs.zip(inputs) {
                    ports[output].aliased_input = Some(first_input[parameter.number] + input);
                }
            }
        }
        ports
    }
}

fn add_ports(ports: &mut Vec<Port>, instruction: &Instruction, side: &str, layouts: &[Layout]) {
    let given = instruction.frontend_attribute(&format!("neff_{side}_names"));
    let mut names = given
        .into_iter()
        .flat_map(|names| names.split(','))
        .map(str::trim);
    for shape in instruction.shape.leaves() {
        let name = names.next().filter(|name| !name.is_empty());
        ports.push(Port {
            name: name.map_or_else(|| format!("{side}{}", ports.len()), str::to_owned),
            shape: shape.clone(),
            layout: layouts
                .get(ports.len())
                .cloned()
                .unwrap_or_else(|| Layout::row_major(shape.rank())),
            aliased_input: None,
        });
    }
}

impl Index<InstructionId> for Computation {
    type Output = Instruction;

    fn index(&self, id: InstructionId) -> &Instruction {
        &self.instructions[id.index()]
    }
}

impl IndexMut<InstructionId> for Computation {
    fn index_mut(&mut self, id: InstructionId) -> &mut Instruction {
        &mut self.instructions[id.index()]
    }
}

impl Index<ComputationId> for Module {
    type Output = Computation;

    fn index(&self, id: ComputationId) -> &Computation {
        &self.computations[id.index()]
    }
}

impl fmt::Display for Metadata {
    /// As in `model.py:12 (jit(f)/add)`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = if self.op_name.is_empty() {
            &self.op_type
        } else {
            &self.op_name
        };
        match (self.source_file.as_str(), name.as_str()) {
            ("", name) => f.write_str(name),
            (file, "") => write!(f, "{file}:{}", self.source_line),
            (file, name) => write!(f, "{file}:{} ({name})", self.source_line),
        }
    }
}
