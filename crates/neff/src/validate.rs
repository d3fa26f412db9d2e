//! What holds of every program that is read or written.

use std::collections::{HashMap, HashSet};

use crate::error::{ensure, invalid, unsupported};
use crate::limits::{MAX_BYTES, MAX_CORES, MAX_DIMENSIONS, MAX_VARIABLE_ID};
use crate::schema::Definition;
use crate::{Access, Core, Descriptor, DmaOp, Engine, Error, Neff, Tensor, Variable, VariableKind};

const LIMIT_GIB: u64 = MAX_BYTES >> 30;

impl Neff {
    /// Checks that names and ids are unique, that every reference leads somewhere, and that sizes
    /// are within the limits. Whether an access stays inside its variable is for whoever executes
    /// it to check.
    pub fn validate(&self) -> Result<(), Error> {
        ensure!(
            (1..=MAX_CORES).contains(&self.cores.len()),
            "a program has from 1 to {MAX_CORES} cores"
        );
        tensors("input", &self.inputs)?;
        tensors("output", &self.outputs)?;
        ensure!(
            self.inputs.iter().all(|input| input.alias.is_none()),
            "only an output can have an alias"
        );
        let mut aliased = HashSet::new();
        for output in &self.outputs {
            let Some(index) = output.alias else { continue };
            let same_size = self
                .inputs
                .get(index)
                .is_some_and(|input| input.bytes() == output.bytes());
            ensure!(
                same_size,
                "output {:?} must have the size of the input that it aliases",
                output.name
            );
            if !aliased.insert(index) {
                return Err(unsupported!(
                    "aliasing input {:?} with several outputs",
                    self.inputs[index].name
                ));
            }
        }
        for (n, core) in self.cores.iter().enumerate() {
            self.core(core)
                .map_err(|error| error.within(format_args!("core {n}")))?;
        }
        Ok(())
    }

    fn core(&self, core: &Core) -> Result<(), Error> {
        for engine in Engine::ALL {
            let whole = core
                .stream(engine)
                .len()
                .is_multiple_of(opentrn_isa::SLOT_BYTES);
            ensure!(
                whole,
                "the {} stream ends in the middle of an instruction",
                engine.name()
            );
        }
        for key in core.settings.keys() {
            ensure!(
                Definition::is_setting(key),
                "{key:?} cannot be a setting: the definition file uses that key"
            );
        }
        for pair in core.variables.windows(2) {
            let first = &pair[0];
            let second = &pair[1];
            ensure!(
                first.id < second.id,
                "variables {:?} and {:?} must have rising ids",
                first.name,
                second.name
            );
        }
        let mut names = HashSet::new();
        for variable in &core.variables {
            ensure!(
                names.insert(&variable.name),
                "two variables are named {:?}",
                variable.name
            );
            self.variable(core, variable)
                .map_err(|error| error.within(format_args!("variable {:?}", variable.name)))?;
        }
        let mut queues = Vec::new();
        let mut queue_numbers = HashMap::new();
        for name in core.queues.iter().flat_map(|queue| queue.names()) {
            let is_new = queue_numbers.insert(name, queues.len()).is_none();
            ensure!(is_new, "two queues are named {name:?}");
            queues.push(name);
        }
        let mut blocks = Vec::with_capacity(core.dma.len());
        let mut semaphores = HashMap::new();
        for (block, section) in core.blocks_in_sections() {
            let id = block.id;
            let queue = block.queue.as_str();
            let Some(&number) = queue_numbers.get(queue) else {
                return Err(invalid!(
                    "DMA block {id} is on queue {queue:?}, which is not declared"
                ));
            };
            blocks.push((number as u32, section.number as u32, id));
            if let Some(function) = section.function {
                let usual = *semaphores
                    .entry((queue, function, id))
                    .or_insert(block.semaphore);
                let same = usual == block.semaphore;
                ensure!(
                    same,
                    "DMA block {id} of {queue:?} must signal one semaphore in every call of \
                     {function:?}"
                );
            }
            let checked = block
                .descriptors
                .iter()
                .try_for_each(|each| descriptor(core, each));
            checked.map_err(|error| error.within(format_args!("DMA block {id} of {queue:?}")))?;
        }
        blocks.sort();
        match blocks.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(&[(queue, _, id), _]) => Err(invalid!(
                "queue {:?} has two DMA blocks with id {id}",
                queues[queue as usize]
            )),
            _ => Ok(()),
        }
    }

    fn variable(&self, core: &Core, variable: &Variable) -> Result<(), Error> {
        let size = variable.size;
        ensure!(
            variable.id <= MAX_VARIABLE_ID,
            "its id is past the limit of {MAX_VARIABLE_ID}"
        );
        ensure!(
            size <= MAX_BYTES,
            "its {size} bytes are past the limit of {LIMIT_GIB} GiB"
        );
        let bound_to = |tensor: Option<&Tensor>| {
            let tensor = tensor.filter(|tensor| tensor.name == variable.name);
            ensure!(tensor.is_some(), "no tensor has its name");
            let bytes = tensor.map_or(0, Tensor::bytes) as u64;
            ensure!(
                size == bytes,
                "it has {size} bytes, but its type and shape make {bytes}"
            );
            Ok(())
        };
        let exist = |ids: &[u32]| {
            ensure!(
                ids.iter().all(|&id| core.variable(id).is_some()),
                "it refers to a variable that is not declared"
            );
            Ok(())
        };
        let in_reach = |offset: u64| {
            ensure!(
                offset <= MAX_BYTES - size,
                "it ends past the limit of {LIMIT_GIB} GiB"
            );
            Ok(())
        };
        match &variable.kind {
            VariableKind::StateBuffer | VariableKind::TmpBuf => Ok(()),
            VariableKind::Input(index) => bound_to(self.inputs.get(*index)),
            VariableKind::Output(index) => bound_to(self.outputs.get(*index)),
            VariableKind::File(data) => {
                ensure!(
                    data.len() as u64 == size,
                    "it has {size} bytes, but its data has {}",
                    data.len()
                );
                Ok(())
            }
            VariableKind::Virtual { offset } => in_reach(*offset),
            VariableKind::Pointer(id) => {
                ensure!(size == 8, "a pointer has 8 bytes, not {size}");
                exist(&[*id])
            }
            VariableKind::Remote { core, offset } => {
                let named =
                    Variable::remote_name(&variable.name).is_some_and(|(_, named)| named == *core);
                ensure!(
                    named && *core < self.cores.len(),
                    "its name must end in {{N}}, where N is one of the cores"
                );
                in_reach(offset.unwrap_or(0))
            }
            VariableKind::DgeTable(ids) | VariableKind::List(ids) => exist(ids),
        }
    }
}

fn tensors(role: &str, tensors: &[Tensor]) -> Result<(), Error> {
    let mut names = HashSet::new();
    for tensor in tensors {
        let Tensor { name, shape, .. } = tensor;
        ensure!(names.insert(name), "two {role}s are named {name:?}");
        ensure!(
            shape.len() <= MAX_DIMENSIONS,
            "{role} {name:?} has more dimensions than the limit of {MAX_DIMENSIONS}"
        );
        ensure!(
            tensor.bytes() as u64 <= MAX_BYTES,
            "{role} {name:?} of shape {shape:?} is past the limit of {LIMIT_GIB} GiB"
        );
    }
    Ok(())
}

fn descriptor(core: &Core, descriptor: &Descriptor) -> Result<(), Error> {
    let op = descriptor.op;
    let count = descriptor.sources.len();
    ensure!(
        count == 1 || (count > 1 && op.combines()),
        "`{}` cannot take {count} sources",
        op.name()
    );
    if let DmaOp::Transpose {
        shape,
        element_size,
    } = op
    {
        let tile = shape.iter().fold(u64::from(element_size), |bytes, &n| {
            bytes.saturating_mul(n.into())
        });
        ensure!(
            (1..=MAX_BYTES).contains(&tile),
            "its transposition has an empty or absurdly large tile"
        );
    }
    for source in &descriptor.sources {
        ensure!(source.scale.is_finite(), "its scale is not a finite number");
        access(core, &source.access)?;
    }
    access(core, &descriptor.destination)
}

fn access(core: &Core, access: &Access) -> Result<(), Error> {
    let Access {
        variable,
        offset,
        sizes,
        steps,
        ..
    } = access;
    ensure!(
        core.variable(*variable).is_some(),
        "no variable has id {variable}"
    );
    ensure!(
        sizes.len() == steps.len() && (1..=MAX_DIMENSIONS).contains(&sizes.len()),
        "it needs as many sizes as steps, from 1 to {MAX_DIMENSIONS}"
    );
    let reach = sizes
        .iter()
        .zip(steps)
        .fold(*offset, |reach, (size, step)| {
            reach.saturating_add(step.unsigned_abs().saturating_mul(size.saturating_sub(1)))
        });
    let repeats = sizes
        .iter()
        .fold(1, |repeats: u64, &size| repeats.saturating_mul(size.max(1)));
    ensure!(
        repeats <= MAX_BYTES && reach <= 2 * MAX_BYTES,
        "sizes {sizes:?} and steps {steps:?} from offset {offset} are past the limit of \
         {LIMIT_GIB} GiB"
    );
    if steps[0] != 1 {
        return Err(unsupported!("an innermost step of {}", steps[0]));
    }
    Ok(())
}
