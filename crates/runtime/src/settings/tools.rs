//! The outside programs and libraries that the environment names.

use std::path::PathBuf;

use opentrn_collectives::transport::mpi::Launcher;

use super::values::{BadSetting, path, setting, text, whole_number};
use crate::Error;

/// The Python whose jaxlib converts StableHLO for the command.
pub fn chosen_python() -> Option<PathBuf> {
    path("OPENTRN_PYTHON")
}

pub fn chosen_xtensa_compiler() -> Option<PathBuf> {
    path("OPENTRN_XTENSA_CC")
}

/// What `mpiexec` has told this process.
pub(crate) fn mpi_launcher() -> Result<Launcher, Error> {
    let is_set = |names| Ok::<_, BadSetting>(setting(names, |_| Ok(()))?.is_some());
    Ok(Launcher {
        library: text("OPENTRN_MPI_LIBRARY")?,
        is_open_mpi: is_set(&["OMPI_COMM_WORLD_SIZE"])?,
        is_mpich: is_set(&["PMI_RANK", "PMI_ID"])?,
        ranks: setting(&["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"], whole_number)?,
    })
}
