//! A module from its message: ids become positions, and what the entry cannot reach is dropped.

use std::mem::take;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::composite::{Unfinished, Writer};
use super::messages::*;
use super::value::sizes;
use crate::shape::Joined;
use crate::*;

/// What the text says of an instruction beyond its message. The instruction's id is the note's
/// position.
pub struct TextNote {
    pub line: u32,
    pub unknown_attribute: Option<String>,
}

enum State {
    Waiting(ComputationProto),
    Open,
    Built(ComputationId),
}

struct Reader<'a> {
    module: Module,
    computations: FxHashMap<u64, State>,
    frames: StackFrameIndex,
    payloads: Vec<Vec<u8>>,
    notes: &'a [TextNote],
    routes: FxHashMap<u64, Route>,
    effectful: FxHashSet<ComputationId>,
}

/// A computation that is being built.
#[derive(Default)]
struct OpenComputation {
    computation: Computation,
    /// By the low half of the id: XLA puts the computation's id in the high half, though not in
    /// every reference.
    known: FxHashMap<u32, (InstructionId, usize)>,
    unfinished: Unfinished,
}

impl OpenComputation {
    /// The instruction with this id, and the position of its message.
    fn find(&self, id: u64) -> Option<(InstructionId, usize)> {
        self.known.get(&(id as u32)).copied()
    }
}

pub fn build(mut proto: ModuleProto, notes: &[TextNote]) -> Result<Module> {
    let named = proto
        .computations
        .iter()
        .find(|c| !c.name.is_empty() && c.name == proto.entry_name);
    let entry = (proto
        .computations
        .iter()
        .find(|c| c.id == proto.entry_id)
        .or(named))
    .ok_or_else(|| {
        Error::malformed("there is no entry computation; is this an HloModuleProto or HLO text?")
    })?;
    let entry_id = entry.id;
    let signature = proto
        .program_shape
        .take()
        .unwrap_or_else(|| signature(entry));

    let mut reader = Reader {
        module: Module {
            name: proto.name,
            grid: grid(proto.replicas, proto.partitions)?,
            ..Module::default()
        },
        computations: FxHashMap::default(),
        frames: proto.stack_frames.unwrap_or_default(),
        payloads: proto.payloads,
        notes,
        routes: FxHashMap::default(),
        effectful: FxHashSet::default(),
    };
    for computation in proto.computations {
        let id = computation.id;
        if reader
            .computations
            .insert(id, State::Waiting(computation))
            .is_some()
        {
            return Err(Error::malformed(format!(
                "two computations have the id {id}"
            )));
        }
    }
    let entry = reader.computation(entry_id, 0)?;
    let part = |number: u64, path| ParameterPart {
        number: number as usize,
        path: sizes(path),
    };
    let aliases = proto
        .aliases
        .unwrap_or_default()
        .entries
        .into_iter()
        .map(|alias| Alias {
            output: sizes(alias.output),
            parameter: part(alias.parameter, alias.path),
            must_alias: alias.kind == MUST_ALIAS,
        });
    let donors = proto
        .donors
        .unwrap_or_default()
        .entries
        .into_iter()
        .map(|donor| part(donor.parameter, donor.path));
    let main = &reader.module[entry];
    Ok(Module {
        entry,
        input_layouts: layouts(
            &signature.parameters,
            main.parameters.iter().map(|&id| &main[id].shape),
        )?,
        output_layouts: layouts(&[signature.result], [main.result()].into_iter())?,
        aliases: aliases.collect(),
        buffer_donors: donors.collect(),
        frontend_attributes: attributes(proto.frontend_attributes),
        ..reader.module
    })
}

/// The entry's own parameter and result shapes, for a module that declares none.
fn signature(entry: &ComputationProto) -> ProgramShape {
    let mut parameters: Vec<_> = entry
        .instructions
        .iter()
        .filter(|p| p.opcode == "parameter")
        .collect();
    parameters.sort_by_key(|p| p.parameter_number);
    let root = entry
        .instructions
        .iter()
        .find(|p| p.id as u32 == entry.root_id as u32);
    ProgramShape {
        parameters: parameters.iter().map(|p| p.shape.clone()).collect(),
        result: root.map(|p| p.shape.clone()).unwrap_or_default(),
    }
}

fn layouts<'a>(
    declared: &[ShapeProto],
    actual: impl Iterator<Item = &'a Shape> + Clone,
) -> Result<Vec<Layout>> {
    let shapes = declared
        .iter()
        .map(ShapeProto::to_shape)
        .collect::<Result<Vec<_>>>()?;
    // Some producers declare a lone result for a tuple of one, so only the arrays are compared.
    if !shapes
        .iter()
        .flat_map(Shape::leaves)
        .eq(actual.clone().flat_map(Shape::leaves))
    {
        let declared = Joined(&shapes, ", ");
        let actual = Joined(actual, ", ");
        return Err(Error::malformed(format!(
            "the module declares {declared} where its entry has {actual}"
        )));
    }
    let mut layouts = Vec::new();
    declared
        .iter()
        .try_for_each(|shape| shape.leaf_layouts(&mut layouts))?;
    Ok(if layouts.iter().all(Layout::is_row_major) {
        Vec::new()
    } else {
        layouts
    })
}

fn attributes(proto: Option<Attributes>) -> Vec<(String, String)> {
    let mut pairs: Vec<_> = proto
        .into_iter()
        .flat_map(|a| a.entries)
        .map(|entry| (entry.key, entry.value))
        .collect();
    pairs.sort();
    pairs
}

impl Reader<'_> {
    fn computation(&mut self, id: u64, depth: usize) -> Result<ComputationId> {
        let state = self
            .computations
            .get_mut(&id)
            .ok_or_else(|| Error::malformed(format!("no computation has the id {id}")))?;
        let mut proto = match state {
            State::Built(built) => return Ok(*built),
            State::Open => return Err(Error::malformed("a computation calls itself")),
            State::Waiting(_) if depth > limits::CALL_DEPTH => return Err(verify::calls_too_deep()),
            State::Waiting(proto) => take(proto),
        };
        *state = State::Open;

        let mut scope = OpenComputation::default();
        scope.known.reserve(proto.instructions.len());
        scope
            .computation
            .instructions
            .reserve(proto.instructions.len());
        for position in 0..proto.instructions.len() {
            let (earlier, rest) = proto.instructions.split_at_mut(position);
            let p = &mut rest[0];
            let metadata = p
                .metadata
                .take()
                .and_then(|metadata| self.metadata(metadata));
            let line = self.notes.get(p.id as usize).map_or(0, |note| note.line);
            let first = scope.computation.instructions.len();
            let added = self
                .instruction(p, earlier, &mut scope, depth)
                .map_err(|error| {
                    let operands = p.operand_ids.iter().take(error::OPERANDS_SHOWN).map(|&id| {
                        match scope.find(id) {
                            Some((_, at)) => format!("{} {}", earlier[at].shape, earlier[at].name),
                            None => "?".to_owned(),
                        }
                    });
                    let operation = format!(
                        "{} = {} {}({})",
                        p.name,
                        p.shape,
                        p.opcode,
                        Joined(operands, ", ")
                    );
                    error.at_text(operation, line, metadata.as_deref())
                })?;
            for instruction in &mut scope.computation.instructions[first..] {
                instruction.metadata.clone_from(&metadata);
                instruction.text_line = line;
            }
            scope.computation[added].frontend_attributes = attributes(p.frontend_attributes.take());
            if scope.known.insert(p.id as u32, (added, position)).is_some() {
                return Err(Error::malformed(format!(
                    "two instructions of `{}` have the id {}",
                    proto.name, p.id
                )));
            }
        }
        let root = scope
            .find(proto.root_id)
            .ok_or_else(|| Error::malformed(format!("`{}` has no root", proto.name)))?;
        for Instruction { op, has_effect, .. } in &mut scope.computation.instructions {
            *has_effect = op.has_effect()
                || op
                    .called()
                    .into_iter()
                    .any(|callee| self.effectful.contains(&callee));
        }
        let mut parameters: Vec<_> = (scope.computation.iter())
            .filter_map(|(id, instruction)| {
                if let Op::Parameter(number) = instruction.op {
                    Some((number, id))
                } else {
                    None
                }
            })
            .collect();
        parameters.sort();
        let parameters = parameters.into_iter().map(|(_, id)| id).collect();
        let built = self.module.push(Computation {
            name: proto.name,
            parameters,
            root: root.0,
            ..scope.computation
        });
        self.effectful
            .extend(self.module[built].has_effect().then_some(built));
        self.computations.insert(id, State::Built(built));
        Ok(built)
    }

    fn instruction(
        &mut self,
        p: &mut InstructionProto,
        earlier: &[InstructionProto],
        scope: &mut OpenComputation,
        depth: usize,
    ) -> Result<InstructionId> {
        let name = Arc::from(p.name.as_str());
        let shape = p.shape.to_shape()?;
        let find = |&id| {
            scope
                .find(id)
                .ok_or_else(|| Error::malformed(format!("no earlier instruction has the id {id}")))
        };
        let operands = p
            .operand_ids
            .iter()
            .map(|id| Ok(find(id)?.0))
            .collect::<Result<_>>()?;
        let added = match p.opcode.as_str() {
            "constant" => {
                let literal = p
                    .literal
                    .as_ref()
                    .ok_or_else(|| Error::malformed("the constant has no value"))?;
                let id = constant(&mut scope.computation, &name, literal)?;
                scope.computation[id].shape = shape;
                return Ok(id);
            }
            "bitcast" if p.operand_ids.len() == 1 => {
                let from = earlier[find(&p.operand_ids[0])?.1].shape.to_layout()?;
                let op = Op::Bitcast {
                    from,
                    to: p.shape.to_layout()?,
                };
                scope
                    .computation
                    .push(Instruction::new(name, op, shape, operands))
            }
            "bitcast" => return Err(Error::malformed("it takes 1 operand")),
            _ => {
                if let Some(payload) = p.config_payload.take() {
                    let shared = payload.id.and_then(|id| self.payloads.get(id as usize));
                    p.backend_config = shared.cloned().unwrap_or(payload.value);
                }
                let called = p
                    .called_ids
                    .iter()
                    .map(|&id| self.computation(id, depth + 1))
                    .collect::<Result<_>>()?;
                let OpenComputation {
                    computation,
                    unfinished,
                    ..
                } = scope;
                Writer {
                    computation,
                    unfinished,
                    routes: &mut self.routes,
                    name,
                }
                .write(p, shape, operands, called)?
            }
        };
        if let Some(attribute) = self
            .notes
            .get(p.id as usize)
            .and_then(|note| note.unknown_attribute.as_ref())
        {
            return Err(Error::malformed(format!(
                "`{attribute}` is not an attribute of {}",
                p.opcode
            )));
        }
        Ok(added)
    }

    fn metadata(&self, proto: MetadataProto) -> Option<Arc<Metadata>> {
        let MetadataProto {
            op_type,
            op_name,
            mut source_file,
            mut source_line,
            stack_frame_id,
        } = proto;
        if source_file.is_empty()
            && let Some((file, line)) = self.frames.users_line(stack_frame_id)
        {
            source_file = file.to_owned();
            source_line = line;
        }
        let metadata = Metadata {
            op_type,
            op_name,
            source_file,
            source_line,
        };
        (metadata != Metadata::default()).then(|| Arc::new(metadata))
    }
}

fn constant(
    computation: &mut Computation,
    name: &Arc<str>,
    proto: &LiteralProto,
) -> Result<InstructionId> {
    let instruction = if proto.shape.element_type == TUPLE {
        let parts = proto
            .tuple_literals
            .iter()
            .map(|part| constant(computation, name, part))
            .collect::<Result<_>>()?;
        Instruction::new(name.clone(), Op::Tuple, proto.shape.to_shape()?, parts)
    } else {
        let literal = proto.to_literal()?;
        let shape = literal.shape().clone();
        Instruction::new(name.clone(), Op::Constant(literal), shape, Vec::new())
    };
    Ok(computation.push(instruction))
}

fn grid(replicas: Option<u64>, partitions: Option<u64>) -> Result<Option<[usize; 2]>> {
    let grid = [replicas, partitions].map(|count| count.unwrap_or(1) as usize);
    if !(1..=crate::limits::REPLICAS).contains(&grid[0].saturating_mul(grid[1])) {
        return Err(Error::unsupported(format!(
            "fewer than 1 or more than {} ranks",
            crate::limits::REPLICAS
        )));
    }
    Ok(replicas.or(partitions).map(|_| grid))
}
