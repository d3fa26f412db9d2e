//! Compiling and executing. An executable and a loaded one are the same kind of handle.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use opentrn_runtime::{Error, Fault};

use super::client::{Device, MEMORY_KIND, device};
use super::status::READY;
use super::{Header, List, functions, owned, unsupported};
use crate::array::Array;
use crate::{Program, frontend};

const FORMAT: &[u8] = b"mlir";
/// Starts a serialised executable. The length of the options follows, then they, then the module.
const MAGIC: &[u8] = b"opentrn executable 1\n";

/// A program, with the lists that PJRT reads in place.
struct Executable {
    program: Program,
    /// Only what it was compiled from, so that any release can load it. The compile cache makes
    /// that quick.
    serialised: Vec<u8>,
    devices: Vec<&'static Device>,
    /// Each rank's replica and partition.
    places: Vec<[i32; 2]>,
    elements: Vec<i32>,
    dims: Vec<i64>,
    ranks: Vec<usize>,
    memory_kinds: Vec<&'static u8>,
    memory_kind_lengths: Vec<usize>,
    is_deleted: AtomicBool,
}

type Handle = Arc<Executable>;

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
    callbacks: [usize; 4],
    launch: i32,
    not_donated: List<i64>,
}

fn compile(module: &[u8], options: &[u8]) -> Result<*mut Handle, Error> {
    let program = frontend().compile(module, options)?;
    let results = &program.results;
    let partitions = program.partitions;
    let most = results.len().max(program.arguments.len());
    Ok(owned(Arc::new(Executable {
        serialised: [
            MAGIC,
            &(options.len() as u64).to_le_bytes(),
            options,
            module,
        ]
        .concat(),
        devices: program
            .devices
            .iter()
            .map(|&id| device(id))
            .collect::<Result<_, _>>()?,
        places: (0..program.devices.len())
            .map(|rank| [rank / partitions, rank % partitions].map(|n| n as i32))
            .collect(),
        elements: results.iter().map(|shape| shape.element).collect(),
        dims: results
            .iter()
            .flat_map(|shape| &shape.dims)
            .copied()
            .collect(),
        ranks: results.iter().map(|shape| shape.dims.len()).collect(),
        memory_kinds: vec![&MEMORY_KIND.as_bytes()[0]; most],
        memory_kind_lengths: vec![MEMORY_KIND.len(); most],
        is_deleted: AtomicBool::new(false),
        program,
    })))
}

/// The options and the module.
fn deserialise(serialised: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = serialised.strip_prefix(MAGIC)?.split_first_chunk()?;
    rest.split_at_checked(u64::from_le_bytes(*length) as usize)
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

functions! {
    20 Client_Compile(a: { client: usize, program: &'static Code, options: List<u8>, executable: *mut Handle }) {
        // SAFETY: the caller's lists.
        let (code, format, options) = unsafe { (a.program.code.get(), a.program.format.get(), a.options.get()) };
        if format != FORMAT {
            return Err(unsupported("a program that is not MLIR"));
        }
        a.executable = compile(code, options)?;
    }
    49 Executable_Serialize(a: { executable: &'static Handle, lent: Lent }) {
        a.lent = Lent::new(&a.executable.serialised, a.executable);
    }
    56 Executable_DeserializeAndLoad(a: { client: usize, serialised: List<u8>, executable: *mut Handle, options: List<u8> }) {
        // SAFETY: the caller's lists.
        let (serialised, overriding) = unsafe { (a.serialised.get(), a.options.get()) };
        let parts = deserialise(serialised);
        let (options, module) = parts.ok_or_else(|| Error::new(Fault::Input, "opentrn did not serialise this executable"))?;
        a.executable = compile(module, if overriding.is_empty() { options } else { overriding })?;
    }
    124 Executable_GetCompileOptions(a: { executable: &'static Handle, lent: Lent }) {
        a.lent = Lent::new(deserialise(&a.executable.serialised).unwrap_or_default().0, a.executable);
    }
    55 LoadedExecutable_Execute(a: {
        executable: &'static Handle, options: &'static ExecuteOptions, arguments: List<*const &'static Array>,
        count: usize, results: *const *mut *mut Array, events: *mut *mut c_void,
    }) {
        // SAFETY: there is a list of `count` arguments for each device.
        let arguments: Vec<_> = unsafe { a.arguments.get().iter().map(|&start| List { start, length: a.count }.get()).collect() };
        // SAFETY: the caller's list.
        let results = a.executable.program.execute(&arguments, unsafe { a.options.not_donated.get() })?;
        for (rank, own) in results.into_iter().enumerate() {
            // SAFETY: each device has room for the program's results, and for an event if there is
            // a list of those.
            unsafe {
                own.into_iter().enumerate().for_each(|(n, result)| a.results.add(rank).read().add(n).write(owned(result)));
                if !a.events.is_null() {
                    a.events.add(rank).write(READY);
                }
            }
        }
    }
    // Also LoadedExecutable_Destroy.
    40 | 50 Executable_Destroy(a: { executable: Option<Box<Handle>> }) { drop(a.executable.take()); }
    51 LoadedExecutable_GetExecutable(a: { loaded: &'static Handle, executable: *mut Handle }) {
        a.executable = owned(a.loaded.clone());
    }
    53 LoadedExecutable_Delete(a: { executable: &'static Handle }) { a.executable.is_deleted.store(true, Ordering::Relaxed); }
    54 LoadedExecutable_IsDeleted(a: { executable: &'static Handle, is_deleted: bool }) {
        a.is_deleted = a.executable.is_deleted.load(Ordering::Relaxed);
    }
    41 Executable_Name(a: { executable: &'static Handle, name: List<u8> }) {
        a.name = List::of(a.executable.program.name.as_bytes());
    }
    42 Executable_NumReplicas(a: { executable: &'static Handle, count: usize }) {
        a.count = a.executable.devices.len() / a.executable.program.partitions;
    }
    43 Executable_NumPartitions(a: { executable: &'static Handle, count: usize }) { a.count = a.executable.program.partitions; }
    44 Executable_NumOutputs(a: { executable: &'static Handle, count: usize }) { a.count = a.executable.elements.len(); }
    90 Executable_OutputElementTypes(a: { executable: &'static Handle, elements: List<i32> }) {
        a.elements = List::of(&a.executable.elements);
    }
    91 Executable_OutputDimensions(a: { executable: &'static Handle, count: usize, dims: *const i64, ranks: *const usize }) {
        (a.count, a.dims, a.ranks) = (a.executable.ranks.len(), a.executable.dims.as_ptr(), a.executable.ranks.as_ptr());
    }
    47 Executable_OutputMemoryKinds(a: { executable: &'static Handle, count: usize, kinds: *const &'static u8, lengths: *const usize }) {
        a.count = a.executable.program.results.len();
        (a.kinds, a.lengths) = (a.executable.memory_kinds.as_ptr(), a.executable.memory_kind_lengths.as_ptr());
    }
    134 Executable_ParameterMemoryKinds(a: { executable: &'static Handle, count: usize, kinds: *const &'static u8, lengths: *const usize }) {
        a.count = a.executable.program.arguments.len();
        (a.kinds, a.lengths) = (a.executable.memory_kinds.as_ptr(), a.executable.memory_kind_lengths.as_ptr());
    }
    // It is called twice: for the size, and then with room.
    48 Executable_OptimizedProgram(a: { executable: &'static Handle, program: &'static mut Code }) {
        let module = &a.executable.program.shardings;
        let room = &mut a.program.code;
        if module.is_empty() {
            return Err(unsupported("the optimised program; OPENTRN_SAVE_NEFFS saves the NEFF"));
        } else if room.start.is_null() {
            room.length = module.len();
        } else {
            // SAFETY: the caller has room for so many bytes.
            unsafe { module.as_ptr().copy_to_nonoverlapping(room.start.cast_mut(), module.len().min(room.length)) };
        }
        a.program.format = List::of(FORMAT);
    }
    52 LoadedExecutable_AddressableDevices(a: { executable: &'static Handle, devices: List<&'static Device> }) {
        a.devices = List::of(&a.executable.devices);
    }
    130 LoadedExecutable_AddressableDeviceLogicalIds(a: { executable: &'static Handle, places: List<[i32; 2]> }) {
        a.places = List::of(&a.executable.places);
    }
    117 LoadedExecutable_GetDeviceAssignment(a: { executable: &'static Handle, lent: Lent }) {
        a.lent = Lent::new(&a.executable.program.assignment, a.executable);
    }
}
