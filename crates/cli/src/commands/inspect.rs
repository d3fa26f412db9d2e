use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use indicatif::BinaryBytes;
use opentrn_neff::{Core, Engine, Neff, Tensor, VariableKind};
use opentrn_runtime::Error;
use serde::Serialize;

use super::compile::CompilerFlags;
use crate::terminal;

/// Shows a program's tensors, chip, memory and instruction mix
#[derive(clap::Args)]
pub struct Inspect {
    /// A NEFF, HLO, assembly or TorchScript file, a folder that holds one, or - for standard input
    program: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten, next_help_heading = "For HLO")]
    compiler: CompilerFlags,
}

#[derive(Serialize)]
struct Overview<'a> {
    inspect_version: u32,
    name: &'a str,
    compiler: &'a str,
    digest: &'a str,
    chip: &'static str,
    inputs: Vec<TensorOverview<'a>>,
    outputs: Vec<TensorOverview<'a>>,
    memory: Memory,
    cores: Vec<CoreOverview<'a>>,
    instructions: usize,
    instruction_mix: BTreeMap<&'static str, usize>,
    /// Counts by the reason.
    undecoded: BTreeMap<String, usize>,
}

#[derive(Serialize)]
struct TensorOverview<'a> {
    name: &'a str,
    dtype: &'static str,
    shape: &'a [usize],
    bytes: usize,
    alias: Option<&'a str>,
}

/// Device memory in bytes, over all cores. An aliased output takes none of its own.
#[derive(Default, Serialize)]
struct Memory {
    inputs: u64,
    outputs: u64,
    constants: u64,
    scratch: u64,
}

#[derive(Serialize)]
struct CoreOverview<'a> {
    instructions: BTreeMap<&'static str, usize>,
    variables: usize,
    dma_queues: usize,
    dma_blocks: usize,
    activation_sets: Vec<&'a str>,
    gpsimd_libraries: Vec<&'a str>,
}

impl Inspect {
    pub fn execute(self) -> Result<(), Error> {
        let neff = self.compiler.open(&self.program)?.neff;
        let overview = Overview::of(&neff);
        terminal::print(&if self.json {
            format!("{:#}\n", serde_json::json!(overview))
        } else {
            overview.text()
        })
    }
}

impl<'a> Overview<'a> {
    fn of(neff: &'a Neff) -> Overview<'a> {
        let tensor = |tensor: &'a Tensor| TensorOverview {
            name: &tensor.name,
            dtype: tensor.dtype.name(),
            shape: &tensor.shape,
            bytes: tensor.bytes(),
            alias: tensor.alias.map(|input| neff.inputs[input].name.as_str()),
        };
        let mut instructions = 0;
        let mut instruction_mix = BTreeMap::new();
        let mut undecoded = BTreeMap::new();
        for decoded in neff
            .cores
            .iter()
            .flat_map(|core| &core.streams)
            .flat_map(|stream| opentrn_isa::decode_stream(stream))
        {
            instructions += 1;
            match decoded {
                Ok(instruction) => {
                    *instruction_mix
                        .entry(instruction.op.opcode().name)
                        .or_default() += 1
                }
                Err(error) => *undecoded.entry(error.to_string()).or_default() += 1,
            }
        }
        Overview {
            inspect_version: 1,
            name: &neff.origin.name,
            compiler: &neff.origin.compiler,
            digest: &neff.origin.digest,
            chip: neff.target.name(),
            inputs: neff.inputs.iter().map(tensor).collect(),
            outputs: neff.outputs.iter().map(tensor).collect(),
            memory: Memory::of(neff),
            cores: neff.cores.iter().map(CoreOverview::of).collect(),
            instructions,
            instruction_mix,
            undecoded,
        }
    }

    fn text(&self) -> String {
        let facts = [
            ("name", self.name),
            ("compiler", self.compiler),
            ("digest", self.digest),
            ("chip", self.chip),
        ];
        let mut lines: Vec<_> = facts
            .iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(key, value)| format!("{key:10}{value}"))
            .collect();
        let Memory {
            inputs,
            outputs,
            constants,
            scratch,
        } = self.memory;
        let [inputs, outputs, constants, scratch] =
            [inputs, outputs, constants, scratch].map(BinaryBytes);
        lines.push(format!(
            "memory    inputs {inputs}, outputs {outputs}, constants {constants}, scratch {scratch}"
        ));
        for (title, tensors) in [("inputs", &self.inputs), ("outputs", &self.outputs)] {
            lines.push(format!("\n{title} ({})", tensors.len()));
            let width = tensors
                .iter()
                .map(|tensor| tensor.name.chars().count())
                .max()
                .unwrap_or(0)
                .min(40);
            for TensorOverview {
                name,
                dtype,
                shape,
                alias,
                ..
            } in tensors
            {
                let alias = alias
                    .map(|input| format!(", in the buffer of {input}"))
                    .unwrap_or_default();
                lines.push(format!("  {name:width$}  {dtype}{shape:?}{alias}"));
            }
        }
        for (n, core) in self.cores.iter().enumerate() {
            let engines = Engine::ALL
                .map(|engine| format!("{} {}", engine.name(), core.instructions[engine.name()]));
            lines.push(format!(
                "\ncore {n}\n  instructions: {}",
                engines.join(", ")
            ));
            let CoreOverview {
                variables,
                dma_queues,
                dma_blocks,
                ..
            } = core;
            lines.push(format!(
                "  variables: {variables}; DMA queues: {dma_queues}; \
                 static DMA blocks: {dma_blocks}"
            ));
            for (title, names) in [
                ("activation sets", &core.activation_sets),
                ("GpSimd libraries", &core.gpsimd_libraries),
            ] {
                lines.extend(
                    (!names.is_empty()).then(|| format!("  {title}: {}", names.join(", "))),
                );
            }
        }
        lines.push(format!("\ninstructions ({})", self.instructions));
        let mut mix: Vec<_> = self.instruction_mix.iter().collect();
        mix.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        lines.extend(
            mix.iter()
                .map(|(name, count)| format!("  {count:8}  {name}")),
        );
        lines.extend(
            self.undecoded
                .iter()
                .map(|(reason, count)| format!("  {count:8}  not decoded: {reason}")),
        );
        lines.join("\n") + "\n"
    }
}

impl Memory {
    fn of(neff: &Neff) -> Memory {
        let own = |tensors: &[Tensor]| {
            tensors
                .iter()
                .filter(|each| each.alias.is_none())
                .map(|each| each.bytes() as u64)
                .sum()
        };
        let mut memory = Memory {
            inputs: own(&neff.inputs),
            outputs: own(&neff.outputs),
            ..Memory::default()
        };
        for core in &neff.cores {
            let mut windows_end = 0;
            for variable in &core.variables {
                match variable.kind {
                    VariableKind::File(_) => memory.constants += variable.size,
                    VariableKind::TmpBuf => memory.scratch += variable.size,
                    VariableKind::Virtual { offset } => {
                        windows_end = windows_end.max(offset + variable.size)
                    }
                    _ => {}
                }
            }
            memory.scratch += windows_end;
        }
        memory
    }
}

impl<'a> CoreOverview<'a> {
    fn of(core: &'a Core) -> CoreOverview<'a> {
        CoreOverview {
            instructions: Engine::ALL
                .map(|engine| {
                    (
                        engine.name(),
                        core.stream(engine).len() / opentrn_isa::SLOT_BYTES,
                    )
                })
                .into(),
            variables: core.variables.len(),
            dma_queues: core.queues.len(),
            dma_blocks: core.dma.len(),
            activation_sets: core
                .activation_sets
                .iter()
                .map(|set| set.name.as_str())
                .collect(),
            gpsimd_libraries: core
                .ucode_libs
                .iter()
                .map(|lib| lib.library.as_str())
                .chain(BTreeSet::from_iter(
                    core.gpsimd_kernels.iter().map(|each| each.lib.as_str()),
                ))
                .collect(),
        }
    }
}
