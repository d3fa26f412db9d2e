//! The JSON manifests as they are stored. The reader and the writer share these declarations.

use std::borrow::Cow;
use std::collections::BTreeMap;

use opentrn_tensors::text::without_mark;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::invalid;
use crate::{Engine, Error, Fp8Config, UcodeLib};

/// The keys that a declaration does not name.
pub type OtherKeys = BTreeMap<String, IgnoredAny>;

pub fn parse_json<'a, T: Deserialize<'a>>(name: &str, json: &'a [u8]) -> Result<T, Error> {
    let text = std::str::from_utf8(without_mark(json))
        .map_err(|_| invalid!("member {name:?} is not UTF-8 text"))?;
    serde_json::from_str(text).map_err(|error| invalid!("member {name:?}: {error}"))
}

pub fn to_json(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("manifests have only string keys")
}

/// `neff.json`: a TVM graph whose one operator is the program.
#[derive(Deserialize)]
pub struct Graph {
    pub nodes: Vec<Node>,
    pub arg_nodes: Vec<usize>,
    pub node_row_ptr: Vec<usize>,
    pub attrs: GraphAttributes,
    pub metadata: Option<Metadata>,
}

#[derive(Deserialize)]
pub struct Node {
    pub name: String,
    pub output_names: Option<Vec<String>>,
    pub attrs: Option<NodeAttributes>,
}

#[derive(Deserialize)]
pub struct NodeAttributes {
    pub kelf: Option<String>,
}

#[derive(Deserialize)]
pub struct GraphAttributes {
    pub dltype: (IgnoredAny, Option<Vec<String>>),
    pub shape: (IgnoredAny, Option<Vec<Option<Vec<usize>>>>),
}

#[derive(Deserialize)]
pub struct Metadata {
    pub signatures: Option<BTreeMap<String, Signature>>,
}

#[derive(Deserialize)]
pub struct Signature {
    pub inputs: Option<BTreeMap<String, SignatureInput>>,
}

#[derive(Deserialize)]
pub struct SignatureInput {
    pub must_alias: Option<Vec<String>>,
}

/// `kelf-0.json`: the chip, and a definition file for each core.
#[derive(Deserialize, Serialize)]
pub struct Kelf {
    pub graphs: Vec<KelfGraph>,
    #[serde(default)]
    pub version: String,
    pub target: String,
}

#[derive(Deserialize, Serialize)]
pub struct KelfGraph {
    pub definition: String,
    #[serde(default)]
    pub name: String,
}

/// `info.json`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Info {
    pub tool_version: String,
}

/// `def.json`.
#[derive(Deserialize, Serialize)]
pub struct Definition {
    pub var: BTreeMap<String, Var>,
    pub dma_queue: Option<BTreeMap<String, DmaQueue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ucode_lib: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fp8_conversion_config: Option<Fp8Config>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub replica_groups: Vec<Vec<Vec<u32>>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub src_target_pairs: Vec<Vec<[u32; 2]>>,
    /// The engines' files, the debug files and the settings.
    #[serde(flatten)]
    pub rest: Map<String, Value>,
}

impl Definition {
    /// Whether a key is one that the typed model has no place of its own for.
    pub fn is_setting(key: &str) -> bool {
        let own = [
            "var",
            "dma_queue",
            "ucode_lib",
            "fp8_conversion_config",
            "replica_groups",
            "src_target_pairs",
            "name",
            "version",
            "debug_info",
        ];
        let engine = key.strip_suffix("_instr").unwrap_or(key);
        !(own.contains(&key)
            || key.ends_with("_dbg")
            || Engine::ALL.iter().any(|known| known.name() == engine))
    }
}

/// Declares a struct whose listed `optional` fields may be absent, and are left out when written as
/// `None`.
macro_rules! record {
    ($(#[$attribute:meta])* $name:ident $(<$parameter:tt>)? { $($required:tt)* }
     optional { $($(#[$field_attribute:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$attribute])*
        #[derive(Default, Deserialize, Serialize)]
        pub struct $name $(<$parameter>)? {
            $($required)*
            $(
                $(#[$field_attribute])*
                #[serde(skip_serializing_if = "Option::is_none")]
                pub $field: Option<$type>,
            )*
        }
    };
}

/// Text that is borrowed from the manifest where it has no escapes.
#[derive(Deserialize, Serialize)]
pub struct Text<'a>(#[serde(borrow)] pub Cow<'a, str>);

impl<'a> Text<'a> {
    pub fn some(text: &'a str) -> Option<Text<'a>> {
        Some(Text(text.into()))
    }
}

record! {
    Var {
        pub r#type: String,
        pub var_id: u32,
    } optional {
        size: u64,
        ops: Vec<Value>,
        file_name: String,
        backing_variable_off: u64,
        backing_buf: Value,
        referenced_var_id: u32,
        list: Vec<u32>,
    }
}

record! {
    DmaQueue {
        pub r#type: String,
        pub owner: String,
    } optional {
        num_queues: u32,
        fabric_path: String,
        semaphore: u8,
        semaphore_set: Vec<u8>,
        indirect_memcpy: bool,
        queue_instances: Vec<String>,
        dynamic_dma: Value,
    }
}

record! {
    /// `PE.json` and its like. `Blocks` is a list of [`Block`]s.
    EngineFile<Blocks> {
        pub instr: String,
    } optional {
        name: String,
        dma: Blocks,
        act_info: String,
        activation_function_sets: Vec<String>,
        dve_tables: Vec<BTreeMap<String, String>>,
        gpsimd_kernels_def: String,
    }
}

record! {
    Block<'a> {
        pub id: u32,
        #[serde(borrow)]
        pub desc: Vec<Desc<'a>>,
        #[serde(flatten, skip_serializing)]
        pub other: OtherKeys,
    } optional {
        #[serde(rename = "#comment")] comment: Text<'a>,
        queue: Text<'a>,
        instance_name: Text<'a>,
        function_start: Text<'a>,
        semaphore: u8,
    }
}

record! {
    /// A descriptor, or one of the sources in its `from_arr`.
    Desc<'a> {
        #[serde(flatten, skip_serializing)]
        pub other: OtherKeys,
    } optional {
        #[serde(borrow)] op: Text<'a>,
        from: Text<'a>,
        from_dtype: Text<'a>,
        from_off: u64,
        from_sizes: Cow<'a, [u64]>,
        from_steps: Cow<'a, [i64]>,
        from_arr: Vec<Desc<'a>>,
        scale: f32,
        scale_dtype: Text<'a>,
        to: Text<'a>,
        to_dtype: Text<'a>,
        to_off: u64,
        to_sizes: Cow<'a, [u64]>,
        to_steps: Cow<'a, [i64]>,
        transpose_op: Text<'a>,
        transpose_shape: Vec<u32>,
        transpose_element_size: u32,
        #[serde(rename = "num_tiling_dimensions", skip_serializing)] _tiling: IgnoredAny,
    }
}

/// `act_info.json`: the files of each activation set.
#[derive(Deserialize, Serialize)]
pub struct ActInfo {
    pub act_func_sets: Vec<ActInfoSet>,
}

#[derive(Deserialize, Serialize)]
pub struct ActInfoSet {
    pub name: String,
    pub profile_json: String,
    pub bkt_bin: String,
    pub ctrl_bin: String,
}

/// `ucode_lib.json`.
#[derive(Deserialize, Serialize)]
pub struct UcodeFile {
    pub ucode_lib: Vec<UcodeLib>,
}

pub const DGE_SCRATCH_KEYS: [&str; 2] =
    ["SB_scratch_partition_offset", "SB_scratch_partition_size"];
