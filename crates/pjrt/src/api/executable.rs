//! Compiling and executing. An executable and a loaded one are the same kind of handle.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use opentrn_runtime::framework::Stop;
use opentrn_runtime::{Error, Fault};
use prost::Message;

use super::channels::Channels;
use super::client::MEMORY_KIND;
use super::property::Property;
use super::status::READY;
use super::{Header, List, functions, owned};
use crate::array::{Array, Element};
use crate::configured::ConfiguredProto;
use crate::execute::Call;
use crate::machine::{Device, Machine};
use crate::options::Source;
use crate::program::RankProgram;
use crate::{host, unsupported};

const HLO_WITH_CONFIG: &[u8] = b"hlo_with_config";

/// A program, with the lists that PJRT reads in place.
pub struct Executable {
    pub program: RankProgram,
    pub properties: OnceLock<[Property; 3]>,
    serialised: Vec<u8>,
    assignment: Vec<u8>,
    /// Those that this process runs.
    devices: Vec<&'static Device>,
    /// The replica and the partition of each.
    places: Vec<[i32; 2]>,
    elements: Vec<Element>,
    dims: Vec<i64>,
    ranks: Vec<usize>,
    memory_kinds: Vec<&'static u8>,
    memory_kind_lengths: Vec<usize>,
    is_deleted: AtomicBool,
}

pub type Handle = Arc<Executable>;

/// `PJRT_Program`.
#[repr(C)]
struct Code {
    header: Header,
    code: List<u8>,
    format: List<u8>,
}

/// `PJRT_ExecuteOptions`.
#[repr(C)]
struct ExecuteOptions {
    header: Header,
    channels: Channels,
    launch: i32,
    not_donated: List<i64>,
}

fn compile(source: &Source) -> Result<*mut Handle, Error> {
    let program = host::compiling(|| RankProgram::compile(source)).map_err(|stop| match stop {
        Stop::Failed(error) => error,
        Stop::Interrupted => Error::new(Fault::Program, "interrupted"),
    })?;
    let machine = Machine::get();
    let partitions = program.options.partitions();
    let mut devices = Vec::new();
    let mut places = Vec::new();
    for (rank, &id) in program.options.devices.iter().enumerate() {
        let device = machine.device(id)?;
        if machine.local.contains(&id) {
            devices.push(device);
            places.push([rank / partitions, rank % partitions].map(|n| n as i32));
        }
    }
    let results = &program.results;
    let most = results.len().max(program.arguments.len());
    Ok(owned(Arc::new(Executable {
        properties: OnceLock::new(),
        serialised: source.serialise(),
        assignment: program.options.assignment(),
        devices,
        places,
        elements: results.iter().map(|shape| shape.element).collect(),
        dims: results.iter().flat_map(|each| each.dims.clone()).collect(),
        ranks: results.iter().map(|shape| shape.dims.len()).collect(),
        memory_kinds: vec![&MEMORY_KIND.as_bytes()[0]; most],
        memory_kind_lengths: vec![MEMORY_KIND.len(); most],
        is_deleted: AtomicBool::new(false),
        program,
    })))
}

/// Bytes that stay valid until the caller frees their owner.
#[repr(C)]
struct Lent {
    bytes: List<u8>,
    owner: *mut Handle,
    free: Option<extern "C" fn(Option<Box<Handle>>)>,
}

impl Lent {
    fn new(bytes: &[u8], owner: &Handle) -> Lent {
        extern "C" fn free(_: Option<Box<Handle>>) {}
        Lent {
            bytes: List::of(bytes),
            owner: owned(owner.clone()),
            free: Some(free),
        }
    }
}

/// A count, and so many texts as their starts and their lengths.
#[repr(C)]
struct MemoryKinds(usize, *const &'static u8, *const usize);

impl Executable {
    fn memory_kinds(&self, count: usize) -> MemoryKinds {
        let lengths = self.memory_kind_lengths.as_ptr();
        MemoryKinds(count, self.memory_kinds.as_ptr(), lengths)
    }
}

functions! {
    Client_Compile(a: {
        client: usize, program: &'static Code, options: List<u8>, executable: *mut Handle,
    }) {
        // SAFETY: the caller's lists.
        let [module, format, options] =
            unsafe { [a.program.code.get(), a.program.format.get(), a.options.get()] };
        a.executable = match format {
            b"mlir" | b"hlo" => compile(&Source::new(options, module))?,
            HLO_WITH_CONFIG => {
                let module = &ConfiguredProto::module_in(module)?;
                compile(&Source::new(options, module))?
            }
            other => {
                return Err(unsupported(&format!("the format \"{}\"", other.escape_ascii())));
            }
        };
    }
    Executable_Serialize(a: { executable: &'static Handle, lent: Lent }) {
        a.lent = Lent::new(&a.executable.serialised, a.executable);
    }
    Executable_DeserializeAndLoad(a: {
        client: usize, serialised: List<u8>, executable: *mut Handle, options: List<u8>,
    }) {
        // SAFETY: the caller's lists.
        let [serialised, overriding] = unsafe { [a.serialised.get(), a.options.get()] };
        let mut source = Source::deserialise(serialised)?;
        if !overriding.is_empty() {
            source.options = overriding;
        }
        a.executable = compile(&source)?;
    }
    Executable_GetCompileOptions(a: { executable: &'static Handle, lent: Lent }) {
        a.lent = Lent::new(Source::deserialise(&a.executable.serialised)?.options, a.executable);
    }
    LoadedExecutable_Execute(a: {
        executable: &'static Handle, options: &'static ExecuteOptions,
        arguments: List<*const &'static Array>, count: usize, results: *const *mut *mut Array,
        events: *mut *mut c_void, only_device: Option<&'static Device>,
    }) {
        // SAFETY: there is a list of `count` arguments for each device.
        let arguments: Vec<_> = unsafe {
            a.arguments.get().iter().map(|&start| List { start, length: a.count }.get()).collect()
        };
        let channels = &a.options.channels;
        let results = a.executable.program.execute(&Call {
            devices: match a.only_device.as_slice() {
                [] => &a.executable.devices,
                only => only,
            },
            arguments: &arguments,
            // SAFETY: the caller's list.
            kept: unsafe { a.options.not_donated.get() },
            // SAFETY: it is used only during this execution, for its devices.
            channels: &|device, index, sent, bytes| unsafe {
                channels.call(device, index, sent, bytes)
            },
        })?;
        for (position, own) in results.into_iter().enumerate() {
            // SAFETY: each device has room for the program's results, and for an event if there is
            // a list of those.
            unsafe {
                for (n, result) in own.into_iter().enumerate() {
                    a.results.add(position).read().add(n).write(owned(result));
                }
                if !a.events.is_null() {
                    a.events.add(position).write(READY);
                }
            }
        }
    }
    Executable_Destroy | LoadedExecutable_Destroy(a: { executable: Option<Box<Handle>> }) {
        drop(a.executable.take());
    }
    LoadedExecutable_GetExecutable(a: { loaded: &'static Handle, executable: *mut Handle }) {
        a.executable = owned(a.loaded.clone());
    }
    LoadedExecutable_Delete(a: { executable: &'static Handle }) {
        a.executable.is_deleted.store(true, Ordering::Relaxed);
    }
    LoadedExecutable_IsDeleted(a: { executable: &'static Handle, is_deleted: bool }) {
        a.is_deleted = a.executable.is_deleted.load(Ordering::Relaxed);
    }
    Executable_Name(a: { executable: &'static Handle, name: List<u8> }) {
        a.name = List::of(a.executable.program.name.as_bytes());
    }
    Executable_NumReplicas(a: { executable: &'static Handle, count: usize }) {
        a.count = a.executable.program.options.replicas();
    }
    Executable_NumPartitions(a: { executable: &'static Handle, count: usize }) {
        a.count = a.executable.program.options.partitions();
    }
    Executable_NumOutputs(a: { executable: &'static Handle, count: usize }) {
        a.count = a.executable.elements.len();
    }
    Executable_OutputElementTypes(a: { executable: &'static Handle, elements: List<Element> }) {
        a.elements = List::of(&a.executable.elements);
    }
    Executable_OutputDimensions(a: {
        executable: &'static Handle, count: usize, dims: *const i64, ranks: *const usize,
    }) {
        a.count = a.executable.ranks.len();
        a.dims = a.executable.dims.as_ptr();
        a.ranks = a.executable.ranks.as_ptr();
    }
    Executable_OutputMemoryKinds(a: { executable: &'static Handle, kinds: MemoryKinds }) {
        a.kinds = a.executable.memory_kinds(a.executable.program.results.len());
    }
    Executable_ParameterMemoryKinds(a: { executable: &'static Handle, kinds: MemoryKinds }) {
        a.kinds = a.executable.memory_kinds(a.executable.program.arguments.len());
    }
    // It is called twice: for the size, and then with room.
    Executable_OptimizedProgram(a: { executable: &'static Handle, program: &'static mut Code }) {
        let module = ConfiguredProto::of(&a.executable.program)?;
        let room = &mut a.program.code;
        if room.start.is_null() {
            room.length = module.encoded_len();
        } else {
            // SAFETY: the caller has room for so many bytes.
            let mut room =
                unsafe { std::slice::from_raw_parts_mut(room.start.cast_mut(), room.length) };
            module.encode(&mut room).map_err(|error| Error::new(Fault::Input, error))?;
        }
        a.program.format = List::of(HLO_WITH_CONFIG);
    }
    LoadedExecutable_AddressableDevices(a: {
        executable: &'static Handle, devices: List<&'static Device>,
    }) {
        a.devices = List::of(&a.executable.devices);
    }
    LoadedExecutable_AddressableDeviceLogicalIds(a: {
        executable: &'static Handle, places: List<[i32; 2]>,
    }) {
        a.places = List::of(&a.executable.places);
    }
    LoadedExecutable_GetDeviceAssignment(a: { executable: &'static Handle, lent: Lent }) {
        a.lent = Lent::new(&a.executable.assignment, a.executable);
    }
}
