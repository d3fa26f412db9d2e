//! One core's definition file, and the members that it names.

use bytes::Bytes;
use opentrn_tensors::npy;
use serde_json::Value;

use super::{Folder, TensorIndex, dma};
use crate::error::{ensure, invalid, unsupported};
use crate::schema::{
    ActInfo, Block, DGE_SCRATCH_KEYS, Definition, DmaQueue, EngineFile, UcodeFile, Var,
};
use crate::{
    ActivationSet, Core, Engine, Error, GpsimdKernel, Member, Queue, Variable, VariableKind,
};

pub(super) fn read(folder: Folder, name: &str, tensors: &TensorIndex) -> Result<Core, Error> {
    let mut definition: Definition = folder.json(name)?;
    let place = folder.full_name(name);
    let mut core = Core {
        fp8: definition.fp8_conversion_config,
        replica_groups: definition.replica_groups,
        src_target_pairs: definition.src_target_pairs,
        ..Core::default()
    };
    for (name, var) in definition.var {
        let kind = variable_kind(folder, &name, &var, tensors);
        let kind =
            kind.map_err(|error| error.within(format_args!("{place}: variable {name:?}")))?;
        let size = match &kind {
            VariableKind::File(data) => data.len() as u64,
            VariableKind::StateBuffer | VariableKind::DgeTable(_) | VariableKind::List(_) => 0,
            _ => var.size.unwrap_or(0),
        };
        core.variables.push(Variable {
            id: var.var_id,
            name,
            size,
            kind,
        });
    }
    core.variables.sort_by_key(|variable| variable.id);
    for (name, declared) in definition.dma_queue.unwrap_or_default() {
        core.queues
            .push(queue(name, declared).map_err(|error| error.within(&place))?);
    }
    let names = dma::Names::new(&core.variables, &core.queues);
    for engine in Engine::ALL {
        let Some(name) = definition.rest.remove(engine.name()) else {
            continue;
        };
        let name = name
            .as_str()
            .ok_or_else(|| invalid!("{place}: `{}` is not a file name", engine.name()))?;
        let file: EngineFile<Vec<Block>> = folder.json(name)?;
        core.streams[engine as usize] = folder.bytes(&file.instr)?.clone();
        for block in file.dma.into_iter().flatten() {
            core.dma.push(
                names
                    .block(block)
                    .map_err(|error| error.within(folder.full_name(name)))?,
            );
        }
        for set in file.activation_function_sets.into_iter().flatten() {
            core.activation_sets
                .push(activation_set(folder, set, file.act_info.as_deref())?);
        }
        if let Some(name) = file.gpsimd_kernels_def {
            core.gpsimd_kernels = gpsimd_kernels(folder, &name)?;
        }
        for (key, name) in file.dve_tables.into_iter().flatten().flatten() {
            core.dve_tables
                .push(Member::new(key, folder.bytes(&name)?.clone()));
        }
    }
    // Which engine's file lists a block means nothing, so give them one order. Within a queue, that
    // of the file counts.
    core.dma.sort_by(|a, b| a.queue.cmp(&b.queue));
    for section in core
        .dma
        .chunk_by_mut(|a, b| a.queue == b.queue && b.function_start.is_none())
    {
        let start = usize::from(section[0].function_start.is_some());
        section[start..].sort_by_key(|block| block.id);
    }
    if let Some(name) = definition.ucode_lib {
        core.ucode_libs = folder.json::<UcodeFile>(&name)?.ucode_lib;
        for lib in &mut core.ucode_libs {
            lib.elf = folder.bytes(&lib.library)?.clone();
        }
    }
    core.settings = definition
        .rest
        .into_iter()
        .filter(|(key, _)| Definition::is_setting(key))
        .collect();
    Ok(core)
}

fn gpsimd_kernels(folder: Folder, name: &str) -> Result<Vec<GpsimdKernel>, Error> {
    let mut kernels: Vec<GpsimdKernel> = folder.json(name)?;
    for kernel in kernels.iter_mut().filter(|kernel| !kernel.lib.is_empty()) {
        // The path counts from the NEFF's root.
        let root = Folder { path: "", ..folder };
        kernel.elf = root.bytes(kernel.lib.trim_start_matches('/'))?.clone();
        let folders = kernel.lib.rfind('/').map_or(0, |slash| slash + 1);
        kernel.lib.drain(..folders);
    }
    Ok(kernels)
}

fn variable_kind(
    folder: Folder,
    name: &str,
    var: &Var,
    tensors: &TensorIndex,
) -> Result<VariableKind, Error> {
    let lacks = |key: &str| invalid!("it has no `{key}`");
    let undeclared = || invalid!("neff.json does not list it");
    if var.ops.as_ref().is_some_and(|ops| !ops.is_empty()) {
        return Err(unsupported!("a list of `ops`"));
    }
    if var.backing_buf.as_ref().is_some_and(|name| name != "") {
        return Err(unsupported!("a `backing_buf`"));
    }
    Ok(match var.r#type.as_str() {
        "state-buffer" => VariableKind::StateBuffer,
        "input" => VariableKind::Input(*tensors.inputs.get(name).ok_or_else(undeclared)?),
        "output" => VariableKind::Output(*tensors.outputs.get(name).ok_or_else(undeclared)?),
        "file" => VariableKind::File(constant(
            folder,
            var.file_name.as_ref().ok_or_else(|| lacks("file_name"))?,
            var.size,
        )?),
        "virtual" => VariableKind::Virtual {
            offset: var
                .backing_variable_off
                .ok_or_else(|| lacks("backing_variable_off"))?,
        },
        "tmp-buf" => VariableKind::TmpBuf,
        "pointer" => VariableKind::Pointer(
            var.referenced_var_id
                .ok_or_else(|| lacks("referenced_var_id"))?,
        ),
        "remote" => {
            let (_, core) = Variable::remote_name(name)
                .ok_or_else(|| unsupported!("a remote name with no `{{core}}`"))?;
            VariableKind::Remote {
                core,
                offset: var.backing_variable_off,
            }
        }
        "dge-table" => VariableKind::DgeTable(var.list.clone().unwrap_or_default()),
        "list" => VariableKind::List(var.list.clone().unwrap_or_default()),
        other => return Err(unsupported!("the variable type {other:?}")),
    })
}

fn constant(folder: Folder, name: &str, size: Option<u64>) -> Result<Bytes, Error> {
    let file = folder.bytes(name)?;
    let mut data = file.clone();
    if name.ends_with(".npy") {
        // The device gets the bytes as they are stored, whatever order the header declares.
        let header =
            npy::Header::parse(file).map_err(|cause| invalid!("member {name:?}: {cause}"))?;
        data = file.slice(header.length..);
    }
    let size = size.unwrap_or(data.len() as u64);
    ensure!(
        size <= data.len() as u64,
        "it has {size} bytes, but member {name:?} holds {}",
        data.len()
    );
    Ok(data.slice(..size as usize))
}

fn queue(name: String, declared: DmaQueue) -> Result<Queue, Error> {
    let owner = Engine::from_name(&declared.owner);
    let owner =
        owner.ok_or_else(|| unsupported!("queue {name:?}: the owner {:?}", declared.owner))?;
    let [offset, size] = DGE_SCRATCH_KEYS.map(|key| {
        declared
            .dynamic_dma
            .as_ref()?
            .get(key)
            .and_then(Value::as_u64)
            .and_then(|n| n.try_into().ok())
    });
    Ok(Queue {
        name,
        kind: declared.r#type,
        owner,
        num_queues: declared.num_queues.unwrap_or(1),
        semaphores: declared
            .semaphore_set
            .unwrap_or_else(|| declared.semaphore.into_iter().collect()),
        indirect: declared.indirect_memcpy.unwrap_or(false),
        instances: declared.queue_instances.unwrap_or_default(),
        dge_scratch: offset.zip(size),
    })
}

fn activation_set(
    folder: Folder,
    name: String,
    catalogue: Option<&str>,
) -> Result<ActivationSet, Error> {
    let mut files = ActivationSet::file_names(&name);
    // The catalogue is long, and so far always gives the usual names.
    if let Some(catalogue) =
        catalogue.filter(|_| files.iter().any(|file| folder.bytes(file).is_err()))
    {
        let sets = folder.json::<ActInfo>(catalogue)?.act_func_sets;
        if let Some(set) = sets.into_iter().find(|set| set.name == name) {
            files = [set.profile_json, set.bkt_bin, set.ctrl_bin];
        }
    }
    let [profile, buckets, control] = files.map(|file| folder.bytes(&file).cloned());
    Ok(ActivationSet {
        name,
        profile: profile?,
        buckets: buckets?,
        control: control?,
    })
}
