//! From a client's module to a program.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use opentrn_hlo::{Module, Op};
use opentrn_runtime::framework::{Abandoned, Cache, Graph, Stop, abandonable, file_stem, save};
use opentrn_runtime::settings::{CompilerSettings, Settings};
use opentrn_runtime::{Error, Fault, Model, is_mlir};

use crate::array::Shape;
use crate::host;
use crate::machine::Machine;
use crate::options::{Options, Source};
use crate::routine::Routine;

/// What every device runs, as a rank. Shapes are those on one device.
pub struct RankProgram {
    pub name: String,
    /// A serialised `HloModuleProto`, with the shardings from which clients put results together.
    pub hlo: Arc<[u8]>,
    pub options: Options,
    /// It has the arguments and results that are not empty, in order.
    pub routine: Routine,
    pub arguments: Vec<Shape>,
    pub results: Vec<Shape>,
    /// The positions of the arguments that an execution uses up.
    pub donated: Vec<usize>,
    /// Whether a rank's results depend on which rank it is, or on the others.
    pub needs_all_ranks: bool,
}

impl RankProgram {
    pub fn compile(source: &Source) -> Result<RankProgram, Stop> {
        let options = source.decode_options()?;
        let is_hlo = !is_mlir(source.module);
        let hlo: Arc<[u8]> = match is_hlo && !(options.uses_spmd && options.partitions() > 1) {
            true => source.module.into(),
            false => host::convert(source.module, &options.partitioning(is_hlo))?.into(),
        };
        let settings = Settings::from_environment()?;
        let module = opentrn_hlo::read(&hlo).map_err(Error::from);
        let module = module.inspect_err(|_| {
            // A graph that does not compile is the one most worth having.
            let stem = file_stem("unread", &Cache::key(&[&hlo]));
            let _ = save(&settings, &format!("{stem}.hlo"), &hlo);
        })?;
        let build = |name: &str, hlo| build(name, hlo, &options, &settings);
        let routine = Routine::of(&module, &hlo, &build)?;

        let entry = module.entry();
        let mut arguments = Vec::new();
        for (number, &parameter) in entry.parameters.iter().enumerate() {
            flatten(&entry[parameter].shape, vec![number], &mut arguments);
        }
        let mut results = Vec::new();
        flatten(entry.result(), Vec::new(), &mut results);
        let aliased = module.aliases.iter().map(|alias| &alias.parameter);
        let given: HashSet<_> = (aliased.chain(&module.buffer_donors))
            .map(|part| [&[part.number], &part.path[..]].concat())
            .collect();
        Ok(RankProgram {
            donated: (0..arguments.len())
                .filter(|&position| given.contains(&arguments[position].0))
                .collect(),
            arguments: arguments.into_iter().map(|(_, shape)| shape).collect(),
            results: results.into_iter().map(|(_, shape)| shape).collect(),
            needs_all_ranks: needs_all_ranks(&module),
            name: module.name,
            hlo,
            options,
            routine,
        })
    }
}

fn build(
    name: &str,
    hlo: Arc<[u8]>,
    options: &Options,
    settings: &Settings,
) -> Result<Model, Stop> {
    let start = Instant::now();
    let compiler =
        CompilerSettings::for_framework(Some(Machine::get().target), None, &Default::default())?;
    let grid = options.grid;
    let own_name = name.to_owned();
    let own_settings = settings.clone();
    let work = move || {
        let graph = Graph {
            name: &own_name,
            hlo: &hlo,
            compiler,
            grid,
        };
        graph.build(&own_settings)
    };
    let built = abandonable(work, host::poll_in_compile).map_err(|why| match why {
        Abandoned::Failed(error) => error.into(),
        Abandoned::OutOfMemory(message) => Error::new(Fault::Input, message).into(),
        Abandoned::Interrupted(stop) => stop,
    })?;
    host::announce(name, &built, start.elapsed(), settings.strict)?;
    Ok(built.model)
}

/// PJRT has a buffer for each array and each token. Lists them, with their tuple indices.
fn flatten(shape: &opentrn_hlo::Shape, path: Vec<usize>, list: &mut Vec<(Vec<usize>, Shape)>) {
    match shape {
        opentrn_hlo::Shape::Array(array) => list.push((path, Shape::of(array))),
        opentrn_hlo::Shape::Token => list.push((path, Shape::token())),
        opentrn_hlo::Shape::Tuple(parts) => {
            for (index, part) in parts.iter().enumerate() {
                flatten(part, [&path[..], &[index]].concat(), list);
            }
        }
    }
}

fn needs_all_ranks(module: &Module) -> bool {
    let mut instructions = (module.computations.iter()).flat_map(|each| &each.instructions);
    instructions.any(|instruction| {
        matches!(
            instruction.op,
            Op::Collective(_) | Op::Send(_) | Op::Receive(_) | Op::ReplicaId | Op::PartitionId
        )
    })
}
