//! A program as text that assembles to the same program.

use opentrn_isa::{Chip, Memory, bracketed};
use opentrn_neff::{
    Access, Bytes, Core, DType, Descriptor, DmaBlock, DmaOp, Engine, Member, Neff, Queue, Tensor,
    Variable, VariableKind,
};
use serde_json::json;

use crate::syntax::{number, quote, rename_variables};
use crate::{MAGIC, MAIN_FILE, VERSION};

/// Constants up to this many bytes are written out in the text. The number is a guess.
const INLINE_CONSTANT: usize = 32;

/// The files of a folder: the declarations, a file for each engine's instructions, and the data.
pub fn disassemble(neff: &Neff) -> Vec<Member> {
    let mut printer = Printer {
        separate_engines: true,
        ..Printer::default()
    };
    printer.program(neff);
    printer.files.push(Member::new(MAIN_FILE, printer.text));
    printer.files
}

/// One text with the instructions in it. It names data files as [`disassemble`] does.
pub fn listing(neff: &Neff) -> String {
    let mut printer = Printer::default();
    printer.program(neff);
    printer.text
}

#[derive(Default)]
struct Printer {
    text: String,
    files: Vec<Member>,
    separate_engines: bool,
    core: usize,
}

impl Printer {
    fn line(&mut self, line: impl AsRef<str>) {
        self.text.extend([line.as_ref(), "\n"]);
    }

    /// Files are named by position, so no text from the NEFF reaches the file system.
    fn file(&mut self, name: &str, data: impl Into<Bytes>) -> String {
        let name = format!("core{}.{name}", self.core);
        self.files.push(Member::new(&name, data));
        name
    }

    fn program(&mut self, neff: &Neff) {
        self.line(format!("{MAGIC} {VERSION}\ntarget {}", neff.target.name()));
        for (keyword, text) in [
            ("name", &neff.origin.name),
            ("compiler", &neff.origin.compiler),
        ] {
            if !text.is_empty() {
                self.line(format!("{keyword} {}", quote(text)));
            }
        }
        if neff.origin.features != 0 {
            self.line(format!("features {:#x}", neff.origin.features));
        }
        self.line("");
        for (role, tensors) in [("input", &neff.inputs), ("output", &neff.outputs)] {
            for Tensor {
                name,
                dtype,
                shape,
                alias,
                ..
            } in tensors
            {
                let alias = field("alias", alias.map(|input| quote(&neff.inputs[input].name)));
                self.line(format!(
                    "{role} {} {dtype}{}{alias}",
                    quote(name),
                    bracketed(shape)
                ));
            }
        }
        for (n, core) in neff.cores.iter().enumerate() {
            self.core = n;
            self.line(format!("\ncore {n}"));
            self.declarations(core);
            self.tables(core);
            self.blocks(core);
            self.engines(core);
        }
    }

    fn declarations(&mut self, core: &Core) {
        // The state buffer goes first, which tells the assembler to declare nothing itself.
        let (first, others): (Vec<_>, Vec<_>) = core
            .variables
            .iter()
            .partition(|each| each.kind == VariableKind::StateBuffer);
        for Variable {
            id,
            name,
            size,
            kind,
        } in first.into_iter().chain(others)
        {
            let details = match kind {
                VariableKind::StateBuffer | VariableKind::Input(_) | VariableKind::Output(_) => {
                    String::new()
                }
                VariableKind::File(data) if data.len() <= INLINE_CONSTANT => {
                    format!(
                        " values=uint8{}",
                        bracketed(data.iter().map(|byte| format!("{byte:#04x}")))
                    )
                }
                VariableKind::File(data) => format!(
                    " file={}",
                    self.file(&format!("constant{id}.bin"), data.clone())
                ),
                VariableKind::Virtual { offset } => format!(" size={size} offset={offset}"),
                VariableKind::TmpBuf => format!(" size={size}"),
                VariableKind::Pointer(target) => format!(" to={target}"),
                VariableKind::Remote { offset, .. } => {
                    format!(" size={size}{}", field("offset", *offset))
                }
                VariableKind::DgeTable(ids) | VariableKind::List(ids) => {
                    format!(" list={}", bracketed(ids))
                }
            };
            self.line(format!(
                "variable {} {} id={id}{details}",
                quote(name),
                kind.name()
            ));
        }
        for Queue {
            name,
            kind,
            owner,
            num_queues,
            semaphores,
            indirect,
            instances,
            dge_scratch,
        } in &core.queues
        {
            self.line(format!(
                "queue {} type={} owner={} num_queues={num_queues} semaphores={}{}{}{}",
                quote(name),
                quote(kind),
                owner.name(),
                bracketed(semaphores.iter().map(|n| format!("s{n}"))),
                field("indirect", indirect.then_some(1)),
                field(
                    "instances",
                    (!instances.is_empty())
                        .then(|| bracketed(instances.iter().map(|name| quote(name))))
                ),
                field(
                    "dge_scratch",
                    dge_scratch.map(|(offset, size)| bracketed([offset, size]))
                ),
            ));
        }
    }

    fn tables(&mut self, core: &Core) {
        for (n, set) in core.activation_sets.iter().enumerate() {
            let parts = [
                ("profile", "json", &set.profile),
                ("buckets", "bin", &set.buckets),
                ("control", "bin", &set.control),
            ];
            let files = parts.map(|(key, ending, data)| {
                format!(
                    "{key}={}",
                    self.file(&format!("activation{n}.{key}.{ending}"), data.clone())
                )
            });
            self.line(format!(
                "activation_set {} {}",
                quote(&set.name),
                files.join(" ")
            ));
        }
        for (n, lib) in core.ucode_libs.iter().enumerate() {
            let file = self.file(&format!("ucode{n}.so"), lib.elf.clone());
            self.line(format!("ucode_lib {file} {}", json!(lib)));
        }
        for (n, kernel) in core.gpsimd_kernels.iter().enumerate() {
            let file = self.file(&format!("kernel{n}.so"), kernel.elf.clone());
            self.line(format!("gpsimd_kernel {file} {}", json!(kernel)));
        }
        for (n, table) in core.dve_tables.iter().enumerate() {
            let file = self.file(&format!("dve{n}.bin"), table.data.clone());
            self.line(format!("dve_table {} file={file}", quote(&table.name)));
        }
        if let Some(fp8) = core.fp8 {
            self.line(format!("fp8 {}", json!(fp8)));
        }
        if !core.src_target_pairs.is_empty() {
            self.line(format!("src_target_pairs {}", json!(core.src_target_pairs)));
        }
        if !core.replica_groups.is_empty() {
            self.line(format!("replica_groups {}", json!(core.replica_groups)));
        }
        for (key, value) in &core.settings {
            self.line(format!("setting {} {value}", quote(key)));
        }
    }

    fn blocks(&mut self, core: &Core) {
        if !core.dma.is_empty() {
            self.line("");
        }
        for block in &core.dma {
            let label = field(
                "label",
                (!block.label.is_empty()).then(|| quote(&block.label)),
            );
            let start = field("function_start", block.function_start.as_deref().map(quote));
            let DmaBlock {
                queue,
                id,
                semaphore,
                ..
            } = block;
            self.line(format!(
                "block {} {id} semaphore=s{semaphore}{label}{start}",
                quote(queue)
            ));
            for each in &block.descriptors {
                self.line(format!("  {}", descriptor(core, each)));
            }
        }
    }

    fn engines(&mut self, core: &Core) {
        // A name that reads as a number would be taken for an id.
        let named = |id: &str| {
            let variable = number(id).ok().and_then(|id| core.variable(id));
            Ok(variable
                .filter(|variable| number::<i128>(&variable.name).is_err())
                .map(|variable| quote(&variable.name).into()))
        };
        self.line("");
        for engine in Engine::ALL
            .into_iter()
            .filter(|&engine| !core.stream(engine).is_empty())
        {
            let mut text = String::new();
            for line in opentrn_isa::disassemble(core.stream(engine)) {
                let indent = if self.separate_engines { "" } else { "  " };
                text.extend([
                    indent,
                    rename_variables(&line, named).as_deref().unwrap_or(&line),
                    "\n",
                ]);
            }
            if self.separate_engines {
                let file = self.file(&format!("{}.tasm", engine.name()), text);
                self.line(format!("engine {} file={file}", engine.name()));
            } else {
                self.text += &format!("engine {}\n{text}", engine.name());
            }
        }
    }
}

fn field(key: &str, value: Option<impl std::fmt::Display>) -> String {
    value
        .map(|value| format!(" {key}={value}"))
        .unwrap_or_default()
}

fn descriptor(core: &Core, descriptor: &Descriptor) -> String {
    let mut text = descriptor.op.name().to_owned();
    for source in &descriptor.sources {
        text += &format!(" from={}", access(core, &source.access));
        if source.scale != 1.0 {
            text += &format!("*{:?}", source.scale);
        }
    }
    text += &format!(" to={}", access(core, &descriptor.destination));
    if let DmaOp::Transpose {
        shape,
        element_size,
    } = descriptor.op
    {
        text += &format!(" shape={} element_size={element_size}", bracketed(shape));
    }
    text
}

fn access(
    core: &Core,
    Access {
        variable,
        dtype,
        offset,
        sizes,
        steps,
    }: &Access,
) -> String {
    let variable = core.variable(*variable);
    let stride = u64::from(Memory::Sbuf.stride());
    let on_chip = variable.is_some_and(|variable| variable.kind == VariableKind::StateBuffer)
        && *offset < Chip::PARTITIONS as u64 * stride;
    let offset = if on_chip {
        format!("{},{:#x}", offset / stride, offset % stride)
    } else {
        format!("{offset:#x}")
    };
    let loops = sizes.iter().zip(steps).map(|(size, &step)| match step {
        1 => size.to_string(),
        _ if on_chip && step > 0 && (step as u64).is_multiple_of(stride) => {
            format!("{size}:{step:#x}")
        }
        _ => format!("{size}:{step}"),
    });
    let dtype = if *dtype == DType::U8 {
        String::new()
    } else {
        format!(":{dtype}")
    };
    format!(
        "{}({offset}){}{dtype}",
        quote(variable.map_or("", |variable| &variable.name)),
        bracketed(loops)
    )
}
