//! The few MPI functions that we call, from a library that is loaded at run time.
//!
//! MPI fixes no ABI. MPICH and its descendants have `int` handles with fixed values; Open MPI has
//! pointers to exported objects. `tests/collectives/test_mpi.py` compares the numbers here with the
//! installed headers.

#![allow(unsafe_code, reason = "calls into the MPI library")]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;

use libloading::os::unix::{self as loader, RTLD_GLOBAL, RTLD_NOW};

use super::Launcher;
use super::linux::{MPICH, OPEN_MPI};
use crate::error::{Result, ensure, error};

pub const THREAD_SERIALIZED: c_int = 2;
const MPICH_COMM_WORLD: c_int = 0x4400_0000;
const MPICH_BYTE: c_int = 0x4c00_010d;
const MPICH_ERRORS_RETURN: c_int = 0x5400_0001;
const MPICH_ANY_SOURCE: c_int = -2;
const MPICH_SOURCE_OFFSET: usize = 8;
const OPEN_MPI_ANY_SOURCE: c_int = -1;
const OPEN_MPI_SOURCE_OFFSET: usize = 0;
/// No less than either library's.
const STATUS_BYTES: usize = 64;
const VERSION_BYTES: usize = 8192;

#[repr(C, align(8))]
pub struct Status([c_int; STATUS_BYTES / 4]);

impl Status {
    pub fn new() -> Status {
        Status([0; STATUS_BYTES / 4])
    }
}

/// A pointer that only the library follows.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Address(usize);

/// Never closed, since MPI leaves threads and exit handlers behind.
pub struct Library(ManuallyDrop<loader::Library>);

pub enum Flavor {
    Mpich(Api<c_int>),
    OpenMpi(Api<Address>),
}

macro_rules! functions {
    ($($field:ident $name:literal ($($argument:ty),*);)*) => {
        /// `H` is the type of a handle.
        #[derive(Clone, Copy)]
        pub struct Api<H> {
            pub world: H,
            pub byte: H,
            pub errors_return: H,
            pub any_source: c_int,
            source_offset: usize,
            $(pub $field: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl Library {
            fn api<H>(
                &self,
                [world, byte, errors_return]: [H; 3],
                any_source: c_int,
                source_offset: usize,
            ) -> Result<Api<H>> {
                Ok(Api {
                    world, byte, errors_return, any_source, source_offset,
                    // SAFETY: the MPI standard gives the function of this name this signature.
                    $($field: unsafe { self.symbol($name)? },)*
                })
            }
        }
    };
}

functions! {
    init_thread c"MPI_Init_thread" (*mut c_int, *mut c_void, c_int, *mut c_int);
    finalize c"MPI_Finalize" ();
    set_errhandler c"MPI_Comm_set_errhandler" (H, H);
    rank c"MPI_Comm_rank" (H, *mut c_int);
    size c"MPI_Comm_size" (H, *mut c_int);
    isend c"MPI_Isend" (*const u8, c_int, H, c_int, c_int, H, *mut H);
    irecv c"MPI_Irecv" (*mut u8, c_int, H, c_int, c_int, H, *mut H);
    test c"MPI_Test" (*mut H, *mut c_int, *mut Status);
    iprobe c"MPI_Iprobe" (c_int, c_int, H, *mut c_int, *mut Status);
    get_count c"MPI_Get_count" (*const Status, H, *mut c_int);
}

impl<H> Api<H> {
    pub fn source(&self, status: &Status) -> c_int {
        status.0[self.source_offset / 4]
    }
}

/// The library that goes with the launcher, since another would take each process for a job of its
/// own.
fn candidates(launcher: &Launcher) -> Vec<String> {
    let names = match &launcher.library {
        Some(path) => return vec![path.clone()],
        None if launcher.is_open_mpi => OPEN_MPI.to_vec(),
        None if launcher.is_mpich => MPICH.to_vec(),
        None => [OPEN_MPI, MPICH].concat(),
    };
    names.into_iter().map(Into::into).collect()
}

impl Library {
    /// It stays loaded for good.
    pub fn load(launcher: &Launcher) -> Result<Flavor> {
        let names = candidates(launcher);
        let open = |name: &String| {
            // SAFETY: an MPI library does no harm as it loads. Open MPI's plug-ins need its
            // symbols to be global.
            let library = unsafe { loader::Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL) };
            Some(Library(ManuallyDrop::new(library.ok()?)))
        };
        let library = names.iter().find_map(open).ok_or_else(|| {
            let tried = names.join(", ");
            error!(
                Input,
                "cannot load MPI (tried {tried}); install MPICH or Open MPI, or set \
                 OPENTRN_MPI_LIBRARY"
            )
        })?;
        // SAFETY: an `Address` is a pointer, and we never follow it.
        let object = |name| unsafe { library.symbol::<Address>(name) };
        if let Ok(world) = object(c"ompi_mpi_comm_world") {
            let handles = [
                world,
                object(c"ompi_mpi_byte")?,
                object(c"ompi_mpi_errors_return")?,
            ];
            return library
                .api(handles, OPEN_MPI_ANY_SOURCE, OPEN_MPI_SOURCE_OFFSET)
                .map(Flavor::OpenMpi);
        }
        let version = library.version()?;
        let known = ["MPICH", "Intel(R) MPI"]
            .iter()
            .any(|name| version.contains(name));
        ensure!(
            known,
            Unsupported,
            "the MPI library {:?}; use MPICH or Open MPI",
            version.lines().next().unwrap_or("")
        );
        let handles = [MPICH_COMM_WORLD, MPICH_BYTE, MPICH_ERRORS_RETURN];
        library
            .api(handles, MPICH_ANY_SOURCE, MPICH_SOURCE_OFFSET)
            .map(Flavor::Mpich)
    }

    /// # Safety
    ///
    /// `T` must be the type of a pointer to what the library exports under that name.
    unsafe fn symbol<T: Copy>(&self, name: &CStr) -> Result<T> {
        // SAFETY: the caller vouches for the type, and the library is never closed.
        let symbol = unsafe { self.0.get::<T>(name.to_bytes_with_nul()) };
        let missing = |_| error!(Input, "the library has no {name:?}, so it is not MPI");
        Ok(*symbol.map_err(missing)?)
    }

    fn version(&self) -> Result<String> {
        type GetVersion = unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int;
        let mut text = [0u8; VERSION_BYTES];
        let mut length = 0;
        // SAFETY: the standard gives it this signature and allows it before `MPI_Init`, and the
        // buffer is large enough.
        unsafe {
            let function: GetVersion = self.symbol(c"MPI_Get_library_version")?;
            function(text.as_mut_ptr().cast(), &mut length);
        }
        Ok(String::from_utf8_lossy(&text[..(length.max(0) as usize).min(VERSION_BYTES)]).into())
    }
}
