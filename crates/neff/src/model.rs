//! A program as plain data.

use bytes::Bytes;
use opentrn_isa::{Engine, Generation};
use opentrn_tensors::strided::Transpose;
use serde::{Deserialize, Serialize};

use crate::{ActivationSet, DType, DmaBlock, Member, Provenance, Queue};

/// A program for one logical NeuronCore.
#[derive(Clone, Debug, PartialEq)]
pub struct Neff {
    pub target: Generation,
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Tensor>,
    /// One for each physical core.
    pub cores: Vec<Core>,
    pub origin: Origin,
}

/// Where a program came from. None of this changes what it computes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    pub name: String,
    /// The compiler's version.
    pub compiler: String,
    /// The header's feature bits. The writer adds those that the program's structure implies.
    pub features: u64,
    /// The payload's digest in hexadecimal; empty if the program was not read from a file.
    pub digest: String,
    /// Zeros if the program was not read from a file.
    pub uuid: [u8; 16],
    pub provenance: Provenance,
}

/// An input or an output.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Tensor {
    /// Unique among the inputs, or among the outputs.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// Row-major; empty for a scalar.
    pub shape: Vec<usize>,
    /// On an output: the index of the input whose buffer it shares. Always `None` on an input.
    pub alias: Option<usize>,
    /// Never in a NEFF itself. For opentrn's own crates.
    #[doc(hidden)]
    pub saved: Saved,
}

/// How a checkpoint holds an input, where the files around its NEFF say so.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Saved {
    /// Its name there.
    pub key: Option<String>,
    /// Its shape there, if that is not the NEFF's.
    pub shape: Option<Vec<usize>>,
    /// What leads from `shape` to the order that the NEFF reads.
    pub transposes: Vec<Transpose>,
}

impl Tensor {
    /// A tensor without an alias.
    pub fn new(name: impl Into<String>, dtype: DType, shape: impl Into<Vec<usize>>) -> Tensor {
        Tensor {
            name: name.into(),
            dtype,
            shape: shape.into(),
            alias: None,
            saved: Saved::default(),
        }
    }

    /// The same as an output that shares the buffer of the input at this index, if any.
    pub fn aliasing(self, alias: Option<usize>) -> Tensor {
        Tensor { alias, ..self }
    }

    /// Its size. Saturates, so that an absurd shape fails the check against the limit.
    pub fn bytes(&self) -> usize {
        self.dtype.bytes(&self.shape).unwrap_or(usize::MAX)
    }
}

/// The program of one physical core.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Core {
    /// In order of id. Ids may have gaps, and differ between cores.
    pub variables: Vec<Variable>,
    pub queues: Vec<Queue>,
    /// Instructions in the order of [`Engine::ALL`].
    pub streams: [Bytes; 5],
    /// Transfers that a DMA trigger starts by queue name and id.
    pub dma: Vec<DmaBlock>,
    /// An activation table load selects one by position.
    pub activation_sets: Vec<ActivationSet>,
    pub ucode_libs: Vec<UcodeLib>,
    /// trn3's kernel call selects one by position.
    pub gpsimd_kernels: Vec<GpsimdKernel>,
    pub fp8: Option<Fp8Config>,
    /// Sets of groups of ranks, for collectives.
    pub replica_groups: Vec<Vec<Vec<u32>>>,
    /// Sets of sources with their targets, for permutes.
    pub src_target_pairs: Vec<Vec<[u32; 2]>>,
    /// The DVE's microcode, each named by its manifest key (`opcode_table`, ...). Carried along,
    /// never interpreted.
    pub dve_tables: Vec<Member>,
    /// The definition file's other keys, such as the runtime's reservations. Carried along, never
    /// interpreted.
    pub settings: serde_json::Map<String, serde_json::Value>,
}

impl Core {
    pub fn stream(&self, engine: Engine) -> &[u8] {
        &self.streams[engine as usize]
    }

    pub fn variable(&self, id: u32) -> Option<&Variable> {
        self.variables
            .binary_search_by_key(&id, |variable| variable.id)
            .ok()
            .map(|at| &self.variables[at])
    }

    /// Finds a queue by its own name or by that of one of its instances.
    pub fn queue(&self, name: &str) -> Option<&Queue> {
        self.queues
            .iter()
            .find(|queue| queue.names().any(|known| known == name))
    }
}

/// A piece of memory that instructions name by id.
#[derive(Clone, Debug, PartialEq)]
pub struct Variable {
    pub id: u32,
    pub name: String,
    /// In bytes; 0 for the kinds that declare none (state buffers, lists and tables).
    pub size: u64,
    pub kind: VariableKind,
}

impl Variable {
    pub fn new(id: u32, name: impl Into<String>, size: u64, kind: VariableKind) -> Variable {
        Variable {
            id,
            name: name.into(),
            size,
            kind,
        }
    }

    /// Variable 0 of every core.
    pub fn state_buffer() -> Variable {
        Variable::new(0, "SB", 0, VariableKind::StateBuffer)
    }

    /// Splits the name of a remote variable, `NAME{core}`.
    pub fn remote_name(name: &str) -> Option<(&str, usize)> {
        let (name, core) = name.strip_suffix('}')?.rsplit_once('{')?;
        Some((name, core.parse().ok()?))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum VariableKind {
    /// This core's SBUF.
    StateBuffer,
    /// An index into [`Neff::inputs`]. The variable has that tensor's name.
    Input(usize),
    /// An index into [`Neff::outputs`]. The variable has that tensor's name.
    Output(usize),
    /// A constant: `size` bytes of raw data.
    File(Bytes),
    /// A window on the core's scratch area. Windows may overlap.
    Virtual { offset: u64 },
    /// Scratch memory that overlaps nothing.
    TmpBuf,
    /// Eight bytes that hold the device address of the variable with this id.
    Pointer(u32),
    /// Memory of another core, named `NAME{core}`: its scratch area from `offset` on if there is
    /// one, or else its variable called [`Variable::remote_name`] (`SB` for its state buffer).
    Remote { core: usize, offset: Option<u64> },
    /// The variable ids that DGE instructions index by position.
    DgeTable(Vec<u32>),
    /// The variable ids of one coalesced collective.
    List(Vec<u32>),
}

impl VariableKind {
    /// The `type` that the definition file gives.
    pub fn name(&self) -> &'static str {
        match self {
            VariableKind::StateBuffer => "state-buffer",
            VariableKind::Input(_) => "input",
            VariableKind::Output(_) => "output",
            VariableKind::File(_) => "file",
            VariableKind::Virtual { .. } => "virtual",
            VariableKind::TmpBuf => "tmp-buf",
            VariableKind::Pointer(_) => "pointer",
            VariableKind::Remote { .. } => "remote",
            VariableKind::DgeTable(_) => "dge-table",
            VariableKind::List(_) => "list",
        }
    }
}

/// How casts to fp8 behave. Fields have the definition file's names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fp8Config {
    pub fp8_range_extension: bool,
    pub emax_fp8_e4m3: u32,
    pub emax_fp8_e5m2: u32,
    pub ocp_sat: bool,
    pub fp8_sis: bool,
    pub fp8_sns: bool,
}

impl Fp8Config {
    /// E4M3 has infinities and ends at 240, as before trn3.
    pub const LEGACY: Fp8Config = Fp8Config {
        fp8_range_extension: false,
        emax_fp8_e4m3: 7,
        emax_fp8_e5m2: 15,
        ocp_sat: false,
        fp8_sis: false,
        fp8_sns: false,
    };
}

/// Code for one GPSIMD processor. Fields have the manifest's names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UcodeLib {
    /// The ELF file's name.
    pub library: String,
    #[serde(skip)]
    pub elf: Bytes,
    pub cpu_id: u32,
    pub total_cpus: u32,
    pub is_builtin: bool,
    pub functions: Vec<UcodeFunction>,
    pub ulib_to_isa_version: String,
    pub ulib_to_ucode_version: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct UcodeFunction {
    pub name: String,
    pub opcode: u8,
    pub sub_opcode: u32,
}

/// A function in a library for trn3's GPSIMD cores.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpsimdKernel {
    pub name: String,
    /// The ELF file's name. Empty if the NEFF does not hold it.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub lib: String,
    #[serde(skip)]
    pub elf: Bytes,
    /// A file that the runtime is to find.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub external_lib: Option<String>,
    /// opentrn's own key. On a chip, it is the host that must open these.
    #[serde(rename = "opentrn_windows", skip_serializing_if = "Vec::is_empty")]
    pub windows: Vec<HbmWindow>,
}

/// Bytes of a variable, and the address at which a kernel expects them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HbmWindow {
    pub address: u32,
    pub variable: u32,
    pub offset: u32,
    pub bytes: u32,
    pub writable: bool,
}
