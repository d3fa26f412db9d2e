//! What Linux calls shared libraries, and how its loader finds them.

/// The variable that lists the folders which the loader searches first.
pub const LOADER_PATH: &str = "LD_LIBRARY_PATH";

/// What `cargo build` calls libnrt, and what `-lnrt` looks for.
pub const NRT: &str = "libnrt.so";
/// What a program that was linked with libnrt asks the loader for.
pub const NRT_SONAME: &str = "libnrt.so.1";
pub const PJRT: &str = "libopentrn_pjrt.so";
/// What `cargo build` calls the native part of the Python package.
pub const PYTHON_BUILT: &str = "libopentrn_python.so";
/// What Python imports that as.
pub const PYTHON_MODULE: &str = "_native.abi3.so";
