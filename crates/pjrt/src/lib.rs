//! The PJRT plugin, through which JAX runs on the emulator. Internal: no stability promise.
//!
//! It links no MLIR: a [`Frontend`] turns each module into a NEFF. Every call finishes before it
//! returns, so every event is ready when it is made.

mod api;
mod array;
mod execute;

use std::sync::OnceLock;

pub use api::table;
pub use array::Shape;
use opentrn_runtime::{Error, JobOptions, Model, Options};

/// What the plugin needs from the process that loads it.
pub trait Frontend: Send + Sync {
    /// The name of the chip, and how many devices there are.
    fn machine(&self) -> Result<(String, usize), Error>;

    /// Takes an MLIR module and a serialised `CompileOptionsProto`.
    fn compile(&self, module: &[u8], options: &[u8]) -> Result<Program, Error>;

    /// Calls `run` with the user's settings. It gives each device's report, if its last argument
    /// asks for them.
    fn execute(&self, run: Run) -> Result<Ending, Error>;
}

#[derive(PartialEq)]
pub enum Ending {
    Finished,
    /// The front end will raise an exception of its own, which an error from the plugin would come
    /// before. So the call succeeds, with results that are deleted.
    Interrupted,
}

pub type Run<'a> = &'a mut dyn FnMut(&Options, &JobOptions, bool) -> Result<Vec<String>, Error>;

/// One NEFF, which every device runs as a rank. Shapes are those on one device.
pub struct Program {
    pub name: String,
    /// It has the arguments and results that are not empty, in order.
    pub model: Model,
    pub arguments: Vec<Shape>,
    pub results: Vec<Shape>,
    /// The positions of the arguments that an execution uses up.
    pub donated: Vec<usize>,
    /// Each rank's device.
    pub devices: Vec<usize>,
    pub partitions: usize,
    /// A serialised `DeviceAssignmentProto`.
    pub assignment: Vec<u8>,
    /// An MLIR module from which JAX reads the shardings. Empty on one device.
    pub shardings: Vec<u8>,
}

static FRONTEND: OnceLock<Box<dyn Frontend>> = OnceLock::new();

fn frontend() -> &'static dyn Frontend {
    FRONTEND
        .get()
        .expect("the table is given out only with a front end")
        .as_ref()
}
