//! From the typed model to members in the vendor's layout.

use std::collections::{BTreeMap, HashSet};

use opentrn_tensors::npy;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::schema::{
    ActInfo, ActInfoSet, Block, DGE_SCRATCH_KEYS, Definition, Desc, DmaQueue, EngineFile, Kelf,
    KelfGraph, Text, UcodeFile, Var, to_json,
};
use crate::{
    ActivationSet, Core, DType, Descriptor, DmaBlock, DmaOp, Engine, Error, Header, Member, Neff,
    Package, Queue, Source, Variable, VariableKind, feature,
};

impl Neff {
    /// A whole file. The same program always gives the same bytes.
    ///
    /// `extra` members, such as debug info, follow ours. Those with the vendor's names
    /// (`sg00/debug_info_backend_PE.dbg`, ...) are listed in the definition file too.
    pub fn to_bytes(&self, extra: &[Member]) -> Result<Vec<u8>, Error> {
        self.to_package(extra)?.to_bytes()
    }

    pub fn to_package(&self, extra: &[Member]) -> Result<Package, Error> {
        self.validate()?;
        let graphs = (0..self.cores.len()).map(Neff::core_folder);
        let graphs = graphs
            .map(|name| KelfGraph {
                definition: format!("{name}/def.json"),
                name,
            })
            .collect();
        let kelf = Kelf {
            graphs,
            version: "0.5".into(),
            target: opentrn_isa::Chip::of(self.target).codename.into(),
        };
        let info = json!({
            "tool_version": self.origin.compiler,
            "kelp_version": "Dynamic",
            "name": self.origin.name,
            "num_tpb": 1,
            "num_tpb_requested": 1,
            "num_tpb_per_node": (0..64).map(|node| u8::from(node == 0)).collect::<Vec<_>>(),
        });
        let mut members = vec![
            Member::new("kelf-0.json", to_json(&kelf)),
            Member::new("neff.json", to_json(&self.graph())),
            Member::new("info.json", to_json(&info)),
        ];
        for (n, core) in self.cores.iter().enumerate() {
            let folder = Neff::core_folder(n);
            let own = core_members(core, &folder, debug_keys(&folder, extra));
            members.extend(
                own.into_iter()
                    .map(|member| Member::new(format!("{folder}/{}", member.name), member.data)),
            );
        }
        members.extend_from_slice(extra);
        Ok(Package {
            header: self.header(),
            members,
        })
    }

    /// The folder that the writer gives a core's members.
    pub fn core_folder(core: usize) -> String {
        format!("sg{core:02}")
    }

    fn header(&self) -> Header {
        let queues = || self.cores.iter().flat_map(|core| &core.queues);
        let implied = [
            (
                feature::CUSTOM_OPS,
                self.cores.iter().any(|core| !core.ucode_libs.is_empty()),
            ),
            (
                feature::QUEUE_INSTANCES,
                queues().any(|queue| !queue.instances.is_empty()),
            ),
            (
                feature::FUNCTIONS,
                self.cores.iter().any(Core::has_functions),
            ),
            (feature::VIRTUAL_CORE, self.cores.len() > 1),
        ];
        let features = implied
            .iter()
            .filter(|(_, used)| *used)
            .fold(self.origin.features, |all, (bit, _)| all | bit);
        Header {
            package_version: 2,
            major_version: if features == 0 { 1 } else { 2 },
            name: self.origin.name.clone(),
            features,
            cores: self.cores.len() as u32,
            ..Header::default()
        }
    }

    fn graph(&self) -> Value {
        let inputs = self.inputs.len();
        let outputs = self.outputs.len();
        let tensors = || self.inputs.iter().chain(&self.outputs);
        let mut nodes = Vec::new();
        let mut signature = Map::new();
        for (id, input) in self.inputs.iter().enumerate() {
            let name = &input.name;
            nodes.push(json!({
                "op": "null",
                "name": name,
                "inputs": [],
                "output_names": [name],
                "is_param": "0",
            }));
            signature.insert(
                name.clone(),
                json!({"id": id, "dtype": input.dtype.name(), "shape": input.shape}),
            );
        }
        for output in &self.outputs {
            if let Some(input) = output.alias {
                let entry = &mut signature[&self.inputs[input].name];
                entry["must_alias"] = json!([output.name]);
                entry["may_alias"] = json!([]);
            }
        }
        nodes.push(json!({
            "op": "tvm_op",
            "name": "sg_coreV10",
            "attrs": {
                "func_name": "__kelf",
                "flatten_data": "0",
                "kelf": "kelf-0.json",
                "num_inputs": inputs.to_string(),
                "num_outputs": outputs.to_string(),
            },
            "inputs": (0..inputs).map(|node| [node, 0, 0]).collect::<Vec<_>>(),
            "output_names": self.outputs.iter().map(|output| &output.name).collect::<Vec<_>>(),
        }));
        json!({
            "nodes": nodes,
            "arg_nodes": (0..inputs).collect::<Vec<_>>(),
            "heads": (0..outputs).map(|output| [inputs, output, 0]).collect::<Vec<_>>(),
            "node_row_ptr": (0..=inputs).chain([inputs + outputs]).collect::<Vec<_>>(),
            "attrs": {
                "shape": ["list_shape", tensors().map(|tensor| &tensor.shape).collect::<Vec<_>>()],
                "dltype": ["list_str", Vec::from_iter(tensors().map(|each| each.dtype.name()))],
                "storage_id": ["list_int", (0..inputs + outputs).collect::<Vec<_>>()],
            },
            "metadata": {"signatures": {"default": {"inputs": signature, "outputs": {}}}},
        })
    }
}

/// The definition file's entries for the debug info among `extra`.
fn debug_keys(folder: &str, extra: &[Member]) -> Map<String, Value> {
    let mut keys = Map::new();
    let units = Engine::ALL.map(|engine| (engine.name(), engine.file_stem()));
    for (key, stem) in units.into_iter().chain([("dma", "DMA")]) {
        for (ending, level) in [("dbg", "backend"), ("asm_dbg", "asm")] {
            let file = format!("debug_info_{level}_{stem}.dbg");
            if extra
                .iter()
                .any(|member| member.name == format!("{folder}/{file}"))
            {
                keys.insert(format!("{key}_{ending}"), json!([file]));
            }
        }
    }
    keys
}

/// The blocks on some of a core's queues, each made only as it is written.
struct Blocks<'a> {
    core: &'a Core,
    /// Of those queues and their instances, and whether each is an instance's.
    names: BTreeMap<&'a str, bool>,
}

impl Serialize for Blocks<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let all = self.core.dma.iter().take_while(|_| !self.names.is_empty());
        serializer.collect_seq(all.filter_map(|each| {
            let on_instance = *self.names.get(each.queue.as_str())?;
            Some(block(self.core, each, on_instance))
        }))
    }
}

fn core_members(core: &Core, folder: &str, mut rest: Map<String, Value>) -> Vec<Member> {
    let mut members = Vec::new();
    rest.extend([
        ("name".into(), "definition".into()),
        ("version".into(), "0.6".into()),
        ("debug_info".into(), json!({})),
    ]);
    rest.extend(core.settings.clone());
    for engine in Engine::ALL {
        let name = format!("{}.json", engine.file_stem());
        let instr = format!("{}.bin", engine.file_stem());
        rest.insert(engine.name().into(), name.clone().into());
        rest.insert(format!("{}_instr", engine.name()), instr.clone().into());
        members.push(Member::new(&instr, core.streams[engine as usize].clone()));
        let owned = core.queues.iter().filter(|queue| queue.owner == engine);
        let names: BTreeMap<_, _> = owned
            .flat_map(|queue| queue.names().map(|name| (name, name != queue.name)))
            .collect();
        let mut file = EngineFile {
            instr,
            name: Some(name.clone()),
            dma: Some(Blocks { core, names }),
            act_info: None,
            activation_function_sets: None,
            dve_tables: None,
            gpsimd_kernels_def: None,
        };
        match engine {
            Engine::Act => add_activation_sets(core, &mut file, &mut members),
            Engine::Pool if !core.gpsimd_kernels.is_empty() => {
                file.gpsimd_kernels_def = Some(add_gpsimd_kernels(core, folder, &mut members));
            }
            Engine::Dve => add_dve_tables(core, &mut file, &mut members),
            _ => {}
        }
        members.push(Member::new(name, to_json(&file)));
    }
    let ucode_lib = (!core.ucode_libs.is_empty()).then(|| "ucode_lib.json".to_owned());
    if let Some(name) = &ucode_lib {
        members.push(Member::new(
            name,
            to_json(&UcodeFile {
                ucode_lib: core.ucode_libs.clone(),
            }),
        ));
        // Several cores may share one file.
        let repeats = |n: usize, lib: &crate::UcodeLib| {
            core.ucode_libs[..n]
                .iter()
                .any(|earlier| earlier.library == lib.library && earlier.elf == lib.elf)
        };
        let files = core
            .ucode_libs
            .iter()
            .enumerate()
            .filter(|&(n, lib)| !repeats(n, lib));
        members.extend(files.map(|(_, lib)| Member::new(&lib.library, lib.elf.clone())));
    }
    let definition = Definition {
        var: core
            .variables
            .iter()
            .map(|variable| (variable.name.clone(), var(variable, &mut members)))
            .collect(),
        dma_queue: Some(
            core.queues
                .iter()
                .map(|queue| (queue.name.clone(), dma_queue(queue)))
                .collect(),
        ),
        ucode_lib,
        fp8_conversion_config: core.fp8,
        replica_groups: core.replica_groups.clone(),
        src_target_pairs: core.src_target_pairs.clone(),
        rest,
    };
    members.insert(0, Member::new("def.json", to_json(&definition)));
    // A table or library may be listed twice. Two different ones of one name stay, and packing
    // refuses them.
    let mut seen = HashSet::new();
    let repeats: Vec<bool> = (members.iter().enumerate())
        .map(|(n, member)| !seen.insert(&member.name) && members[..n].contains(member))
        .collect();
    members
        .into_iter()
        .zip(repeats)
        .filter(|(_, repeat)| !repeat)
        .map(|(member, _)| member)
        .collect()
}

/// Returns the name of their list.
fn add_gpsimd_kernels(core: &Core, folder: &str, members: &mut Vec<Member>) -> String {
    let mut kernels = core.gpsimd_kernels.clone();
    for kernel in kernels.iter_mut().filter(|kernel| !kernel.lib.is_empty()) {
        members.push(Member::new(&kernel.lib, kernel.elf.clone()));
        kernel.lib = format!("/{folder}/{}", kernel.lib);
    }
    let name = "gpsimd_kernels_def.json";
    members.push(Member::new(name, to_json(&kernels)));
    name.into()
}

fn add_activation_sets(core: &Core, file: &mut EngineFile<Blocks>, members: &mut Vec<Member>) {
    let mut act_func_sets = Vec::new();
    for set in &core.activation_sets {
        let files = ActivationSet::file_names(&set.name);
        let contents = [&set.profile, &set.buckets, &set.control];
        members.extend(
            files
                .iter()
                .zip(contents)
                .map(|(name, data)| Member::new(name, data.clone())),
        );
        let [profile_json, bkt_bin, ctrl_bin] = files;
        act_func_sets.push(ActInfoSet {
            name: set.name.clone(),
            profile_json,
            bkt_bin,
            ctrl_bin,
        });
    }
    members.push(Member::new(
        "act_info.json",
        to_json(&ActInfo { act_func_sets }),
    ));
    file.act_info = Some("act_info.json".into());
    file.activation_function_sets = Some(
        core.activation_sets
            .iter()
            .map(|set| set.name.clone())
            .collect(),
    );
}

fn add_dve_tables(core: &Core, file: &mut EngineFile<Blocks>, members: &mut Vec<Member>) {
    let mut sets: Vec<BTreeMap<String, String>> = Vec::new();
    for table in &core.dve_tables {
        if sets.last().is_none_or(|set| set.contains_key(&table.name)) {
            sets.push(BTreeMap::new());
        }
        let set = sets.len() - 1;
        let name = if set == 0 {
            format!("default_{}.bin", table.name)
        } else {
            format!("set{set}_{}.bin", table.name)
        };
        members.push(Member::new(&name, table.data.clone()));
        sets[set].insert(table.name.clone(), name);
    }
    file.dve_tables = Some(sets);
}

fn var(variable: &Variable, members: &mut Vec<Member>) -> Var {
    let mut var = Var {
        r#type: variable.kind.name().into(),
        var_id: variable.id,
        ..Var::default()
    };
    match &variable.kind {
        VariableKind::StateBuffer => return var,
        VariableKind::DgeTable(ids) | VariableKind::List(ids) => {
            return Var {
                list: Some(ids.clone()),
                ..var
            };
        }
        VariableKind::Input(_) | VariableKind::Output(_) | VariableKind::TmpBuf => {}
        VariableKind::File(data) => {
            let name = format!("value_{}.npy", variable.id);
            members.push(Member::new(
                &name,
                [&npy::header(DType::U8, &[data.len()])[..], data].concat(),
            ));
            var.file_name = Some(name);
        }
        VariableKind::Virtual { offset } => var.backing_variable_off = Some(*offset),
        VariableKind::Remote { offset, .. } => var.backing_variable_off = *offset,
        VariableKind::Pointer(id) => var.referenced_var_id = Some(*id),
    }
    Var {
        size: Some(variable.size),
        ops: Some(Vec::new()),
        ..var
    }
}

fn dma_queue(queue: &Queue) -> DmaQueue {
    let [offset_key, size_key] = DGE_SCRATCH_KEYS;
    DmaQueue {
        r#type: queue.kind.clone(),
        owner: queue.owner.name().into(),
        num_queues: Some(queue.num_queues),
        fabric_path: Some("main".into()),
        semaphore: None,
        semaphore_set: Some(queue.semaphores.clone()),
        indirect_memcpy: queue.indirect.then_some(true),
        queue_instances: (!queue.instances.is_empty()).then(|| queue.instances.clone()),
        dynamic_dma: queue
            .dge_scratch
            .map(|(offset, size)| json!({offset_key: offset, size_key: size})),
    }
}

fn block<'a>(core: &'a Core, block: &'a DmaBlock, on_instance: bool) -> Block<'a> {
    Block {
        id: block.id,
        desc: block
            .descriptors
            .iter()
            .map(|descriptor| desc(core, descriptor))
            .collect(),
        comment: Text::some(&block.label),
        queue: Text::some(&block.queue).filter(|_| !on_instance),
        instance_name: Text::some(&block.queue).filter(|_| on_instance),
        function_start: block.function_start.as_deref().and_then(Text::some),
        semaphore: Some(block.semaphore),
        ..Block::default()
    }
}

fn desc<'a>(core: &'a Core, descriptor: &'a Descriptor) -> Desc<'a> {
    let name = |id| Text::some(&core.variable(id)?.name);
    let from = |Source { access, scale }: &'a Source| {
        let scaled = descriptor.op == DmaOp::Fma || *scale != 1.0;
        Desc {
            from: name(access.variable),
            from_dtype: Text::some(access.dtype.name()),
            from_off: Some(access.offset),
            from_sizes: Some(access.sizes[..].into()),
            from_steps: Some(access.steps[..].into()),
            scale: scaled.then_some(*scale),
            scale_dtype: Text::some("float32").filter(|_| scaled),
            ..Desc::default()
        }
    };
    let mut desc = match descriptor.op.combines() {
        true => Desc {
            from_arr: Some(descriptor.sources.iter().map(from).collect()),
            ..Desc::default()
        },
        false => from(&descriptor.sources[0]),
    };
    if let DmaOp::Transpose {
        shape,
        element_size,
    } = descriptor.op
    {
        desc.transpose_op = Text::some("WZXY");
        desc.transpose_shape = Some(shape.to_vec());
        desc.transpose_element_size = Some(element_size);
    } else {
        desc.op = Text::some(descriptor.op.name());
    }
    let to = &descriptor.destination;
    Desc {
        to: name(to.variable),
        to_dtype: Text::some(to.dtype.name()),
        to_off: Some(to.offset),
        to_sizes: Some(to.sizes[..].into()),
        to_steps: Some(to.steps[..].into()),
        ..desc
    }
}
