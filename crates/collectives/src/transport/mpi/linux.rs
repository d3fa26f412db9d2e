//! What Linux's packages call the libraries of MPI.

pub const OPEN_MPI: &[&str] = &["libmpi.so.40"];
/// Debian's name, then that of MPICH's own build.
pub const MPICH: &[&str] = &["libmpich.so.12", "libmpi.so.12"];
