//! A program, line by line. Everything is declared before it is used.

use std::sync::Arc;

use opentrn_isa::{Chip, Generation};
use opentrn_neff::{
    ActivationSet, Core, DmaBlock, Engine, GpsimdKernel, Member, Neff, Origin, Provenance, Tensor,
    UcodeLib, Variable, VariableKind, limits,
};

use crate::declarations::{self, Names, Scope};
use crate::source::{Files, lines};
use crate::syntax::{Arguments, Outcome, first_word, json, name, number, rename_variables, shown};
use crate::{Error, MAGIC, VERSION};

pub fn program(file: &str, bytes: &[u8], files: &mut Files) -> Result<Neff, Error> {
    let invalid = |message| Error {
        message,
        unsupported: false,
    };
    let text = files
        .text(bytes)
        .map_err(|cause| invalid(format!("{file}: {cause}")))?;
    let mut lines = lines(&text);
    let first = lines.next().map_or("", |(_, line)| line);
    let (magic, version) = first_word(first);
    let version = number::<u32>(version)
        .ok()
        .filter(|_| magic.eq_ignore_ascii_case(MAGIC));
    let version = version.ok_or_else(|| {
        let found = String::from_iter(first.chars().take(40));
        invalid(format!(
            "{file}: assembly starts with the line `{MAGIC} {VERSION}`, not with {found:?}"
        ))
    })?;
    if version != VERSION {
        let message = format!(
            "{file}: assembly version {version} is not supported; this opentrn reads {VERSION}"
        );
        return Err(Error {
            message,
            unsupported: true,
        });
    }
    let mut parser = Parser::default();
    let name = Arc::from(file);
    for (number, line) in lines {
        parser
            .line(line, (&name, number), files)
            .map_err(|cause| invalid(format!("{file}:{number}: {cause}")))?;
    }
    let neff = parser
        .finish()
        .map_err(|cause| invalid(format!("{file}: {cause}")))?;
    neff.validate().map_err(|error| Error {
        message: format!("{file}: {error}"),
        unsupported: matches!(error, opentrn_neff::Error::Unsupported(_)),
    })?;
    Ok(neff)
}

#[derive(Default)]
struct Tensors {
    list: Vec<Tensor>,
    names: Names,
}

impl Tensors {
    fn add(&mut self, tensor: Tensor) -> Outcome<()> {
        self.names.add(&tensor.name, self.list.len())?;
        self.list.push(tensor);
        Ok(())
    }
}

#[derive(Default)]
struct Parser {
    target: Option<Generation>,
    origin: Origin,
    inputs: Tensors,
    outputs: Tensors,
    cores: Vec<CoreParser>,
}

/// What a line that starts with no keyword is.
#[derive(Clone, Copy, Default)]
enum Section {
    #[default]
    Declarations,
    Block,
    Engine(Engine),
}

#[derive(Default)]
struct CoreParser {
    core: Core,
    streams: [Vec<u8>; 5],
    lines: [Vec<(Arc<str>, u32)>; 5],
    variables: Names,
    /// Whether the variables that need no declaration have been dealt with.
    started: bool,
    section: Section,
}

const CORE_KEYWORDS: [&str; 12] = [
    "variable",
    "queue",
    "block",
    "engine",
    "activation_set",
    "ucode_lib",
    "gpsimd_kernel",
    "dve_table",
    "fp8",
    "replica_groups",
    "src_target_pairs",
    "setting",
];

impl Parser {
    fn line(&mut self, line: &str, at: (&Arc<str>, usize), files: &mut Files) -> Outcome<()> {
        if line.contains(char::REPLACEMENT_CHARACTER) {
            return Err("this line is not UTF-8; save the file as UTF-8".into());
        }
        let (keyword, rest) = first_word(line);
        let keyword = keyword.to_ascii_lowercase();
        if matches!(
            keyword.as_str(),
            "target" | "name" | "compiler" | "features" | "input" | "output" | "core"
        ) {
            let mut arguments = Arguments::new(rest);
            self.declaration(&keyword, &mut arguments)?;
            return arguments.finish();
        }
        if self.cores.is_empty() {
            self.cores.push(CoreParser::default());
        }
        let last = self.cores.len() - 1;
        let core = &mut self.cores[last];
        if !core.started {
            let own_state_buffer = keyword == "variable"
                && first_word(first_word(rest).1)
                    .0
                    .eq_ignore_ascii_case("state-buffer");
            core.start(own_state_buffer, &self.inputs, &self.outputs)?;
        }
        match core.section {
            _ if CORE_KEYWORDS.contains(&keyword.as_str()) => {
                core.declaration(&keyword, rest, (&self.inputs, &self.outputs), files)
            }
            Section::Engine(engine) => core.instruction(engine, line, at),
            Section::Block => core.descriptor(&keyword, rest),
            Section::Declarations => Err(format!(
                "{} is not a declaration, and instructions follow an `engine` line",
                shown(&keyword)
            )),
        }
    }

    fn declaration(&mut self, keyword: &str, arguments: &mut Arguments) -> Outcome<()> {
        if keyword != "core" && !self.cores.is_empty() {
            return Err(format!(
                "`{keyword}` belongs at the top, before the first core's lines"
            ));
        }
        match keyword {
            "target" => {
                let chip = arguments.word("the chip")?;
                let target = Generation::from_name(chip);
                let target = target.ok_or_else(|| {
                    let known: Vec<_> = Chip::ALL.iter().flat_map(Chip::products).collect();
                    format!(
                        "there is no chip {}; there are {}",
                        shown(chip),
                        known.join(", ")
                    )
                })?;
                if self.target.replace(target).is_some() {
                    return Err("`target` is given twice".into());
                }
            }
            "name" => self.origin.name = name(arguments.word("the name")?)?,
            "compiler" => self.origin.compiler = name(arguments.word("the version")?)?,
            "features" => self.origin.features = number(arguments.word("a number")?)?,
            "input" => self.inputs.add(declarations::tensor(arguments)?)?,
            "output" => {
                let tensor = declarations::tensor(arguments)?;
                let alias = arguments.optional("alias", |text| {
                    self.inputs.names.find("input", &name(text)?)
                })?;
                self.outputs.add(tensor.aliasing(alias))?;
            }
            _ => {
                let next = self.cores.len();
                if number::<usize>(arguments.word("the core's number")?)? != next
                    || next == limits::MAX_CORES
                {
                    return Err(format!(
                        "cores are numbered in order from 0 and below {}; {next} is next",
                        limits::MAX_CORES
                    ));
                }
                self.cores.push(CoreParser::default());
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Outcome<Neff> {
        let target = self
            .target
            .ok_or("a line such as `target trn2` is missing")?;
        self.cores
            .resize_with(self.cores.len().max(1), CoreParser::default);
        self.origin.provenance = Provenance::Lines(
            self.cores
                .iter_mut()
                .map(|core| std::mem::take(&mut core.lines))
                .collect(),
        );
        let cores = self.cores.into_iter().map(|mut parser| {
            if !parser.started {
                parser.start(false, &self.inputs, &self.outputs)?;
            }
            let mut core = Core {
                streams: parser.streams.map(Into::into),
                ..parser.core
            };
            core.variables.sort_by_key(|variable| variable.id);
            Ok(core)
        });
        let cores = cores.collect::<Outcome<_>>()?;
        Ok(Neff {
            target,
            inputs: self.inputs.list,
            outputs: self.outputs.list,
            cores,
            origin: self.origin,
        })
    }
}

impl CoreParser {
    /// A core that opens with its own state buffer declares everything itself. Any other gets `SB`
    /// and the tensors.
    fn start(
        &mut self,
        own_state_buffer: bool,
        inputs: &Tensors,
        outputs: &Tensors,
    ) -> Outcome<()> {
        self.started = true;
        if own_state_buffer {
            return Ok(());
        }
        self.add(Variable::state_buffer())?;
        let inputs = inputs.list.iter().zip((0..).map(VariableKind::Input));
        for (tensor, kind) in inputs.chain(outputs.list.iter().zip((0..).map(VariableKind::Output)))
        {
            self.add(Variable::new(
                self.next_id(),
                &tensor.name,
                tensor.bytes() as u64,
                kind,
            ))?;
        }
        Ok(())
    }

    fn next_id(&self) -> u32 {
        self.core
            .variables
            .last()
            .map_or(0, |variable| variable.id.saturating_add(1))
    }

    fn add(&mut self, variable: Variable) -> Outcome<()> {
        self.variables.add(&variable.name, variable.id as usize)?;
        self.core.variables.push(variable);
        Ok(())
    }

    fn declaration(
        &mut self,
        keyword: &str,
        rest: &str,
        tensors: (&Tensors, &Tensors),
        files: &mut Files,
    ) -> Outcome<()> {
        self.section = Section::Declarations;
        let (first, value) = first_word(rest);
        match keyword {
            "fp8" => self.core.fp8 = Some(json(rest)?),
            "replica_groups" => self.core.replica_groups = json(rest)?,
            "src_target_pairs" => self.core.src_target_pairs = json(rest)?,
            "setting" => drop(self.core.settings.insert(name(first)?, json(value)?)),
            "gpsimd_kernel" => self.core.gpsimd_kernels.push(GpsimdKernel {
                elf: files.bytes(&name(first)?)?,
                ..json(value)?
            }),
            "ucode_lib" => self.core.ucode_libs.push(UcodeLib {
                elf: files.bytes(&name(first)?)?,
                ..json(value)?
            }),
            _ => {
                let mut arguments = Arguments::new(rest);
                self.declaration_with_fields(keyword, &mut arguments, tensors, files)?;
                arguments.finish()?;
            }
        }
        Ok(())
    }

    fn declaration_with_fields(
        &mut self,
        keyword: &str,
        arguments: &mut Arguments,
        (inputs, outputs): (&Tensors, &Tensors),
        files: &mut Files,
    ) -> Outcome<()> {
        match keyword {
            "variable" => {
                let inputs = (&inputs.names, &inputs.list[..]);
                let outputs = (&outputs.names, &outputs.list[..]);
                let scope = Scope {
                    inputs,
                    outputs,
                    variables: &self.variables,
                    next_id: self.next_id(),
                };
                let variable = declarations::variable(arguments, scope, files)?;
                self.add(variable)?;
            }
            "queue" => self.core.queues.push(declarations::queue(arguments)?),
            "block" => {
                self.core.dma.push(DmaBlock {
                    queue: name(arguments.word("the queue's name")?)?,
                    id: number(arguments.word("the block's id")?)?,
                    semaphore: arguments.required("semaphore", declarations::semaphore)?,
                    label: arguments.optional("label", name)?.unwrap_or_default(),
                    function_start: arguments.optional("function_start", name)?,
                    descriptors: Default::default(),
                });
                self.section = Section::Block;
            }
            "activation_set" => {
                let mut file = |key| files.bytes(&arguments.required(key, name)?);
                let profile = file("profile")?;
                let buckets = file("buckets")?;
                let control = file("control")?;
                let name = name(arguments.word("the set's name")?)?;
                self.core.activation_sets.push(ActivationSet {
                    name,
                    profile,
                    buckets,
                    control,
                });
            }
            "dve_table" => {
                let data = files.bytes(&arguments.required("file", name)?)?;
                self.core.dve_tables.push(Member::new(
                    name(arguments.word("the table's name")?)?,
                    data,
                ));
            }
            _ => {
                let engine = declarations::engine(arguments.word("the engine")?)?;
                self.section = Section::Engine(engine);
                if let Some(file) = arguments.optional("file", name)? {
                    self.include(engine, &file, files)?;
                }
            }
        }
        Ok(())
    }

    fn include(&mut self, engine: Engine, file: &str, files: &mut Files) -> Outcome<()> {
        let path = files.path(file)?;
        let bytes = files.bytes(file)?;
        let name = Arc::from(path.display().to_string());
        lines(&files.text(&bytes)?).try_for_each(|(number, line)| {
            self.instruction(engine, line, (&name, number))
                .map_err(|cause| format!("in {}:{number}: {cause}", path.display()))
        })
    }

    fn instruction(
        &mut self,
        engine: Engine,
        line: &str,
        (file, number): (&Arc<str>, usize),
    ) -> Outcome<()> {
        self.lines[engine as usize].push((file.clone(), number as u32));
        let line = rename_variables(line, |variable| {
            Ok(Some(self.variables.id(variable)?.to_string()))
        })?;
        let slot = opentrn_isa::assemble_line(&line).map_err(|error| error.to_string())?;
        self.streams[engine as usize].extend_from_slice(&slot);
        Ok(())
    }

    fn descriptor(&mut self, op: &str, rest: &str) -> Outcome<()> {
        let mut arguments = Arguments::new(rest);
        let descriptor = declarations::descriptor(op, &mut arguments, &self.variables)?;
        if let Some(block) = self.core.dma.last_mut() {
            block.descriptors.push(descriptor);
        }
        arguments.finish()
    }
}
