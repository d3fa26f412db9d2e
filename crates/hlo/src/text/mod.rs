//! HLO text, in XLA's short and long forms. It is parsed into the same messages that a proto
//! decodes to.

mod attributes;
mod print;
mod scanner;
mod value;

use rustc_hash::FxHashMap;

use self::scanner::{BRACES, PARENTHESES, Scanner};
use crate::read::TextNote;
use crate::read::attributes::{FIRST_CALLEES, SECOND_CALLEES, required};
use crate::read::messages::*;
use crate::{Error, Result};

pub fn mlir_error() -> Error {
    Error::unsupported(
        "this is MLIR (StableHLO), not HLO; in JAX, save `lowered.as_text(dialect=\"hlo\")` \
         instead",
    )
}

/// As in `{{0,1},{1,2}}`.
pub fn number_lists(text: &str) -> Result<Vec<Vec<usize>>> {
    Scanner::new(text).list(BRACES, |s| s.list(BRACES, Scanner::number))
}

pub fn parse(text: &str) -> Result<(ModuleProto, Vec<TextNote>)> {
    let mut s = Scanner::new(text);
    if [
        "module @",
        "module {",
        "module attributes",
        "func.func",
        "#loc",
    ]
    .iter()
    .any(|start| s.sees(start))
    {
        return Err(mlir_error());
    }
    let mut parser = Parser::default();
    if s.eat_word("HloModule") {
        parser.header(&mut s)?;
    }
    parser.module.stack_frames = Some(stack_frames(&mut s)?);
    let mut entry = None;
    while parser.module.computations.is_empty() || !s.rest().is_empty() {
        if s.eat_word("ENTRY") && entry.replace(parser.module.computations.len()).is_some() {
            return s.fail("this is a second ENTRY");
        }
        parser.computation(&mut s)?;
    }
    parser.module.entry_id = entry.unwrap_or(parser.module.computations.len() - 1) as u64;
    Ok((parser.module, parser.notes))
}

#[derive(Default)]
struct Parser<'a> {
    module: ModuleProto,
    notes: Vec<TextNote>,
    computations: FxHashMap<&'a str, u64>,
}

impl<'a> Parser<'a> {
    fn header(&mut self, s: &mut Scanner<'a>) -> Result<()> {
        let module = &mut self.module;
        module.name = s.name()?.to_owned();
        while s.eat(",") {
            let key = s.name()?;
            s.expect("=")?;
            match key {
                "entry_computation_layout" => {
                    s.expect("{")?;
                    let parameters = s.list(PARENTHESES, value::shape)?;
                    s.expect("->")?;
                    module.program_shape = Some(ProgramShape {
                        parameters,
                        result: value::shape(s)?,
                    });
                    s.expect("}")?;
                }
                "input_output_alias" => {
                    let alias = |s: &mut Scanner| {
                        let output = s.numbers()?;
                        s.expect(":")?;
                        Ok(AliasProto {
                            output,
                            ..parameter_part(s)?
                        })
                    };
                    module.aliases = Some(Aliases {
                        entries: s.list(BRACES, alias)?,
                    });
                }
                "replica_count" => module.replicas = Some(s.number()?),
                "num_partitions" => module.partitions = Some(s.number()?),
                "buffer_donor" => {
                    let donor = |s: &mut Scanner| {
                        parameter_part(s).map(|part| Donor {
                            parameter: part.parameter,
                            path: part.path,
                        })
                    };
                    module.donors = Some(Donors {
                        entries: s.list(BRACES, donor)?,
                    });
                }
                "frontend_attributes" => {
                    module.frontend_attributes = Some(attributes::frontend_attributes(s)?)
                }
                _ => _ = s.skip_value()?,
            }
        }
        Ok(())
    }

    fn computation(&mut self, s: &mut Scanner<'a>) -> Result<()> {
        let start = s.clone();
        let id = self.module.computations.len() as u64;
        let name = s.name().or_else(|_| s.expected("a computation"))?;
        if s.sees("(") {
            s.list(PARENTHESES, |s| {
                s.name()
                    .and_then(|_| s.expect(":"))
                    .and_then(|()| value::shape(s))
            })?;
            s.expect("->")?;
            value::shape(s)?;
        }
        s.expect("{")?;
        let mut instructions = Vec::new();
        let mut known = FxHashMap::default();
        let mut root = None;
        while instructions.is_empty() || !s.eat("}") {
            let start = s.clone();
            if s.eat_word("ROOT") && root.replace(self.notes.len()).is_some() {
                return start.fail(format!("`{name}` has a second ROOT"));
            }
            let line = s.line();
            let name = s.name().or_else(|_| s.expected("an instruction"))?;
            let instruction = self.instruction(s, name, line, |name| {
                known.get(name).map(|&at| &instructions[at])
            })?;
            if known.insert(name, instructions.len()).is_some() {
                return start.fail(format!("`{name}` is defined twice"));
            }
            instructions.push(instruction);
        }
        while s.eat(",") {
            s.skip_value()?;
        }
        if self.computations.insert(name, id).is_some() {
            return start.fail(format!("`{name}` is defined twice"));
        }
        let root_id = root.unwrap_or(self.notes.len() - 1) as u64;
        self.module.computations.push(ComputationProto {
            name: name.to_owned(),
            instructions,
            id,
            root_id,
        });
        Ok(())
    }

    fn instruction<'b>(
        &mut self,
        s: &mut Scanner<'a>,
        name: &str,
        line: u32,
        earlier: impl Fn(&str) -> Option<&'b InstructionProto>,
    ) -> Result<InstructionProto> {
        let start = s.clone();
        s.expect("=")?;
        let mut p = InstructionProto {
            name: name.to_owned(),
            id: self.notes.len() as u64,
            largest: true,
            ..Default::default()
        };
        p.shape = value::shape(s)?;
        p.opcode = s.name().or_else(|_| s.expected("an operation"))?.to_owned();
        match p.opcode.as_str() {
            "parameter" | "constant" => {
                s.expect("(")?;
                if p.opcode == "parameter" {
                    p.parameter_number = s.number()?;
                } else {
                    p.literal = Some(Box::new(value::literal(s, &p.shape)?));
                }
                s.expect(")")?;
            }
            _ => p.operand_ids = s.list(PARENTHESES, |s| operand(s, &earlier))?,
        }

        let mut note = TextNote {
            line,
            unknown_attribute: None,
        };
        let required = required(&p.opcode);
        let mut seen = 0u32;
        while s.eat(",") {
            let key = s.name()?;
            s.expect("=")?;
            seen |= required
                .iter()
                .position(|name| *name == key)
                .map_or(0, |position| 1 << position);
            match key {
                _ if FIRST_CALLEES.contains(&key) => p.called_ids.insert(0, self.callee(s)?),
                _ if SECOND_CALLEES.contains(&key) => p.called_ids.push(self.callee(s)?),
                "branch_computations" | "called_computations" => {
                    p.called_ids = s.list(BRACES, |s| self.callee(s))?
                }
                _ if attributes::read(s, key, &mut p)? => {}
                _ => note.unknown_attribute = Some(key.to_owned()),
            }
        }
        if let Some(missing) = required.get(seen.trailing_ones() as usize) {
            return start.fail(format!("{} needs the attribute `{missing}`", p.opcode));
        }
        self.notes.push(note);
        Ok(p)
    }

    fn callee(&self, s: &mut Scanner) -> Result<u64> {
        let start = s.clone();
        let name = s.name()?;
        self.computations.get(name).map_or_else(
            || start.fail(format!("no computation above is named `{name}`")),
            |&id| Ok(id),
        )
    }
}

/// A name, which the long form puts a shape before.
fn operand<'b>(
    s: &mut Scanner,
    earlier: impl Fn(&str) -> Option<&'b InstructionProto>,
) -> Result<u64> {
    let start = s.clone();
    let mut ahead = s.clone();
    ahead.word();
    let shape = if s.sees("(") || ahead.sees("[") {
        Some(value::shape(s)?)
    } else {
        None
    };
    let name = s.name()?;
    match (earlier(name), shape) {
        (None, _) => start.fail(format!("no instruction above is named `{name}`")),
        (Some(p), Some(shape)) if !shape.matches(&p.shape) => {
            start.fail(format!("`{name}` is {}, not {shape}", p.shape))
        }
        (Some(p), _) => Ok(p.id),
    }
}

/// `0`, `(0, {1})` or `(0, {1}, must-alias)`.
fn parameter_part(s: &mut Scanner) -> Result<AliasProto> {
    let enclosed = s.eat("(");
    let mut part = AliasProto {
        parameter: s.number()?,
        ..Default::default()
    };
    if enclosed {
        s.expect(",")?;
        part.path = s.numbers()?;
        if s.eat(",") && s.word() == "must-alias" {
            part.kind = MUST_ALIAS;
        }
        s.expect(")")?;
    }
    Ok(part)
}

/// The numbered tables between the header and the first computation.
fn stack_frames(s: &mut Scanner) -> Result<StackFrameIndex> {
    let mut index = StackFrameIndex::default();
    for table in ["FileNames", "FunctionNames", "FileLocations", "StackFrames"] {
        let present = s.eat_word(table);
        while present && !s.run(|byte| byte.is_ascii_digit()).is_empty() {
            let mut id = 0;
            let mut line = 0;
            let mut parent: u32 = 0;
            if s.sees("{") {
                s.fields(|s, key| {
                    match (key, s.number::<i64>()?.try_into().unwrap_or(0)) {
                        ("file_name_id" | "file_location_id", number) => id = number,
                        ("line", number) => line = number,
                        ("parent_frame_id", number) => parent = number,
                        _ => {}
                    }
                    Ok(())
                })?;
            }
            match table {
                "FileNames" => index.file_names.push(s.string()?),
                "FunctionNames" => _ = s.string()?,
                "FileLocations" => index.locations.push(FileLocation {
                    file_name_id: id,
                    line,
                }),
                _ => index.frames.push(StackFrame {
                    location_id: id,
                    // XLA prints one more than the proto holds.
                    parent_id: parent.saturating_sub(1),
                }),
            }
        }
    }
    Ok(index)
}
