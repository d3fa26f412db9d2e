//! From the cores' traces to one module, with the inputs, outputs and shared tensors that the cores
//! agree on.
//!
//! While a core is traced, all its tensors in HBM are scratch. Here each gets its part:
//!
//! | A tensor that is | becomes |
//! |---|---|
//! | an argument | the input of its name. If any core writes it, also the output `NAME.updated` |
//! | the nth that the function returns | `outputN`, one for all cores |
//! | the log of a `device_print` | an output of that core's own |
//! | otherwise in shared HBM | the other core's of the same name, shape, type and order of making |

use std::collections::{BTreeMap, HashMap, HashSet};

use opentrn_backend::ir::{
    self, Buffer, BufferId, Bytes, InputId, Kernel, Label, Module, Origin, OriginId, OutputId,
    SharedId, Space,
};
use opentrn_isa::Generation;

use crate::digest::digest;
use crate::trace::MIXED_E4M3;
use crate::types::{self, DType};
use crate::{Memory, Tensor, Trace};

/// Something to say about a line of the kernel.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Notice {
    pub message: String,
    pub file: String,
    pub line: u32,
}

impl Notice {
    fn at(origin: &Origin, message: impl Into<String>) -> Notice {
        Notice {
            message: message.into(),
            file: origin.file.clone(),
            line: origin.line,
        }
    }

    /// With the name of the function that the line calls.
    fn about(origin: &Origin, message: &str) -> Notice {
        Notice::at(origin, format!("{}: {message}", origin.kind))
    }
}

/// The tensors in HBM that hold what one `device_print` saw, and how often.
pub struct Print {
    pub log: Tensor,
    pub count: Tensor,
}

pub struct Linked {
    pub module: Module,
    /// Equal only for modules that compile alike.
    pub digest: String,
    /// For each tensor that the function returns, the input or output that it is a view of.
    pub results: Vec<String>,
    /// Each argument that the kernel writes, with its output.
    pub updates: Vec<(String, String)>,
    /// For each core and each of its prints, the outputs of the log and of the count.
    pub prints: Vec<Vec<[String; 2]>>,
    /// Broken rules that are only warnings.
    pub advice: Vec<Notice>,
    /// Each broken rule of `docs/portability.md`, by its name.
    pub unportable: Vec<Notice>,
    /// Whether data or other ranks decide how long it runs.
    pub is_steered: bool,
}

impl Trace {
    fn origin_at(&self, id: OriginId) -> &Origin {
        &self.builder.kernel().origins[id.index()]
    }

    fn buffers(&self) -> impl Iterator<Item = (BufferId, &Buffer)> {
        let buffers = self.builder.kernel().buffers.iter().enumerate();
        buffers.map(|(position, buffer)| (BufferId::new(position), buffer))
    }

    fn label_of(&self, id: BufferId) -> &Label {
        let kernel = self.builder.kernel();
        &kernel.labels[kernel.buffer(id).label.index()]
    }
}

/// One core's finished trace, with the tensors that its function returned and those that it printed.
pub type Core = (Trace, Vec<Tensor>, Vec<Print>);

/// The names of the arguments and of one core's outputs.
struct Ports<'a> {
    arguments: &'a [String],
    outputs: BTreeMap<BufferId, String>,
}

impl Ports<'_> {
    /// Makes a buffer an output, unless it is one. Gives its name, which no argument has.
    fn output(&mut self, buffer: BufferId, mut name: String) -> String {
        while self.arguments.contains(&name) {
            name.push('_');
        }
        self.outputs.entry(buffer).or_insert(name).clone()
    }

    /// The input or output in which the result at `position` lies.
    fn of_result(
        &mut self,
        trace: &Trace,
        position: usize,
        result: &Tensor,
    ) -> Result<String, Notice> {
        let definition = trace.origin_at(trace.own_origin);
        let storage = trace.storage(result);
        let storage = storage.map_err(|why| {
            Notice::at(
                definition,
                format!("it returns what is not its own: {}", why.0),
            )
        })?;
        let buffer = result.home.buffer;
        let is_constant = matches!(
            trace.builder.kernel().buffer(buffer).space,
            Space::Constant(_)
        );
        if result.on_chip() || is_constant || !result.is_direct() {
            let what = match result.on_chip() {
                true => "a tile on the chip",
                false => "a constant, or a view with a run-time index",
            };
            let message =
                format!("the kernel returns {what}; copy it to a tensor in nl.shared_hbm");
            return Err(Notice::at(definition, message));
        }
        if storage.is_argument {
            let updated = self.outputs.get(&buffer);
            return Ok(updated.unwrap_or(&self.arguments[buffer.index()]).clone());
        }
        if storage.memory == Memory::PrivateHbm {
            let made = trace.origin_at(trace.label_of(buffer).origin);
            let message = "the kernel returns this tensor, so it must be in nl.shared_hbm";
            return Err(Notice::about(made, message));
        }
        Ok(self.output(buffer, format!("output{position}")))
    }
}

/// There is at least one core.
pub fn link(mut cores: Vec<Core>) -> Result<Linked, Notice> {
    advise_on_constants(&mut cores);
    let traces = Vec::from_iter(cores.iter().map(|(trace, ..)| trace));
    let first = traces[0];
    let definition = first.origin_at(first.own_origin);
    let refusal = |message: &str| Err(Notice::at(definition, message));
    if traces.iter().any(|trace| trace.loop_depth() > 0) {
        return refusal("a loop on the chip was left by `break` or `return`, which it cannot be");
    }
    let e4m3: HashSet<DType> = traces.iter().filter_map(|trace| trace.e4m3).collect();
    if e4m3.len() > 1 {
        return refusal(MIXED_E4M3);
    }
    let has_legacy_fp8 = e4m3.contains(&DType::F8E4M3) && first.is_at_least(Generation::Trn3);

    let count = first
        .storages
        .iter()
        .take_while(|storage| storage.is_argument)
        .count();
    let name = |position| first.label_of(BufferId::new(position)).name.clone();
    let arguments = Vec::from_iter((0..count).map(name));
    let is_written = |&position: &usize| {
        traces
            .iter()
            .any(|trace| trace.storages[position].is_written)
    };
    let written = Vec::from_iter((0..count).filter(is_written));

    let mut all_ports = Vec::new();
    let mut all_results = Vec::new();
    let mut updates = Vec::new();
    let mut prints = Vec::new();
    for (core, (trace, returned, own_prints)) in cores.iter().enumerate() {
        let mut ports = Ports {
            arguments: &arguments,
            outputs: BTreeMap::new(),
        };
        let update = |&position: &usize| {
            let name = &arguments[position];
            (
                name.clone(),
                ports.output(BufferId::new(position), format!("{name}.updated")),
            )
        };
        updates = written.iter().map(update).collect();
        let mut results = Vec::new();
        for (position, result) in returned.iter().enumerate() {
            let port = ports.of_result(trace, position, result)?;
            let whole = &trace.label_of(result.home.buffer).shape;
            results.push((
                port,
                whole,
                result.home.dtype,
                result.dtype,
                &result.axes,
                result.start,
            ));
        }
        all_results.push(results);
        let print = |(number, print): (usize, &Print)| {
            [(&print.log, ""), (&print.count, ".count")].map(|(tensor, ending)| {
                ports.output(tensor.home.buffer, format!("print{core}.{number}{ending}"))
            })
        };
        prints.push(own_prints.iter().enumerate().map(print).collect());
        all_ports.push(ports);
    }
    if all_results.iter().any(|results| *results != all_results[0]) {
        return refusal("the cores return different tensors");
    }
    let results = all_results
        .swap_remove(0)
        .into_iter()
        .map(|result| result.0)
        .collect();
    let advice = advice(&traces);
    let unportable = unportable(&traces);
    let is_steered = traces.iter().any(|trace| trace.is_steered);

    let mut shared = (cores.len() > 1).then(HashMap::new);
    let mut kernels = Vec::new();
    for ((trace, ..), ports) in cores.into_iter().zip(all_ports) {
        let mut kernel = finish(trace, &ports, shared.as_mut());
        if has_legacy_fp8 {
            kernel.chip = kernel.chip.with_legacy_fp8();
        }
        kernels.push(kernel);
    }
    let module = Module { cores: kernels };
    Ok(Linked {
        digest: digest(&module),
        module,
        results,
        updates,
        prints,
        advice,
        unportable,
        is_steered,
    })
}

/// A tensor's name, shape and type, and how many like it its core made before.
type SharingKey = (String, Vec<u64>, DType, usize);

/// Gives each buffer in HBM its space. `shared` numbers the tensors that two cores share.
fn finish(
    trace: Trace,
    ports: &Ports,
    mut shared: Option<&mut HashMap<SharingKey, SharedId>>,
) -> Kernel {
    let mut kernel = trace.builder.finish();
    kernel.prepend(trace.prologue);
    let mut made = HashMap::<_, usize>::new();
    // An argument that is written is its output in the statements. Its input comes after the rest.
    let mut aliased = Vec::new();
    let unwritten = (0..ports.arguments.len())
        .filter(|&position| !ports.outputs.contains_key(&BufferId::new(position)))
        .count();
    for (position, storage) in trace.storages.iter().enumerate() {
        if storage.memory.on_chip() {
            continue;
        }
        let buffer = &mut kernel.buffers[position];
        let Label { name, shape, .. } = &kernel.labels[buffer.label.index()];
        let port = |name: &str| {
            let shape = Vec::from_iter(shape.iter().map(|&size| size as usize));
            ir::Tensor::new(name, types::of_port(storage.dtype), shape)
        };
        if let Some(numbers) = &mut shared
            && storage.memory == Memory::SharedHbm
            && !storage.is_argument
        {
            let alike = made.entry((name, shape, storage.dtype)).or_default();
            let key = (name.clone(), shape.clone(), storage.dtype, *alike);
            *alike += 1;
            let next = SharedId::new(numbers.len());
            buffer.space = Space::Shared(*numbers.entry(key).or_insert(next));
        }
        if let Some(output) = ports.outputs.get(&BufferId::new(position)) {
            let alias = storage.is_argument.then(|| unwritten + aliased.len());
            aliased.extend(storage.is_argument.then(|| (port(name), buffer.clone())));
            buffer.space = Space::Output(OutputId::new(kernel.outputs.len()));
            kernel.outputs.push(port(output).aliasing(alias));
        } else if storage.is_argument {
            buffer.space = Space::Input(InputId::new(kernel.inputs.len()));
            kernel.inputs.push(port(name));
        }
    }
    for (input, buffer) in aliased {
        let space = Space::Input(InputId::new(kernel.inputs.len()));
        kernel.buffers.push(Buffer { space, ..buffer });
        kernel.inputs.push(input);
    }
    kernel
}

/// The cores' constants are the same one if the same line makes them, for the same time.
fn advise_on_constants(cores: &mut [Core]) {
    if cores.len() < 2 {
        return;
    }
    let mut known = HashMap::<(Origin, usize), Bytes>::new();
    for (trace, ..) in cores {
        let mut made = HashMap::<&Origin, usize>::new();
        let mut differing = Vec::new();
        for (id, buffer) in trace.buffers() {
            if let Space::Constant(data) = &buffer.space {
                let origin = trace.label_of(id).origin;
                let times = made.entry(trace.origin_at(origin)).or_default();
                *times += 1;
                let first = known.entry((trace.origin_at(origin).clone(), *times));
                differing.extend(
                    (*first.or_insert_with(|| (**data).clone()) != **data).then_some(origin),
                );
            }
        }
        for origin in differing {
            trace.resume(origin);
            trace.advise("the cores share a constant, so its data must be the same");
        }
    }
}

/// One for each line and function.
fn advice(traces: &[&Trace]) -> Vec<Notice> {
    let mut seen = HashSet::new();
    let all = traces.iter().flat_map(|trace| {
        let each = trace.advice.iter();
        each.map(|(&origin, message)| (trace.origin_at(origin), message))
    });
    all.filter(|&(origin, _)| seen.insert(origin))
        .map(|(origin, message)| Notice::about(origin, message))
        .collect()
}

fn unportable(traces: &[&Trace]) -> Vec<Notice> {
    let mut seen = HashSet::new();
    let all = traces.iter().flat_map(|trace| {
        let each = trace.unportable.iter();
        each.map(|(origin, rule)| Notice::at(trace.origin_at(*origin), rule))
    });
    let mut breaches = Vec::from_iter(all.filter(|breach| seen.insert(breach.clone())));
    let first = traces[0];
    if traces
        .iter()
        .any(|trace| trace.scopes.loops() != first.scopes.loops())
    {
        let definition = first.origin_at(first.own_origin);
        breaches.push(Notice::at(definition, "unequal-control-flow"));
    }
    breaches
}
