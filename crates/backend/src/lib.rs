//! The kernel IR, and its compilation to a NEFF. Internal: no stability promise.
//!
//! The passes, each linear or nearly so in the number of statements: `verify`, `select` (engines),
//! `allocate` (addresses and spills), `order` (dependences, schedule, semaphores) and `encode`.

mod allocate;
mod cost;
mod encode;
mod error;
pub mod ir;
mod link;
mod offload;
mod order;
mod poison;
mod program;
mod select;
mod tables;
mod verify;

pub use allocate::usable_sbuf;
pub use error::Error;
pub use link::link;
use opentrn_neff::{DebugInfo, Neff};
pub use poison::{CHECK_EACH_RUN, poison_new_tensors, poison_outputs};
pub use verify::verify;

use crate::ir::Kernel;

#[derive(Clone, Debug)]
pub struct Compiled {
    pub neff: Neff,
    pub debug_info: DebugInfo,
    /// The bytes that the program's spills store, not counting repeats in loops.
    pub spilled_bytes: u64,
    /// The size of the scratch area in HBM.
    pub scratch_bytes: u64,
}

impl Compiled {
    /// The NEFF file, with its debug info. The same kernel always gives the same bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        self.neff
            .to_bytes(&self.debug_info.to_members(0))
            .map_err(|error| Error::Invalid(error.to_string()))
    }
}

pub fn compile(kernel: Kernel) -> Result<Compiled, Error> {
    compile_showing(kernel, None)
}

/// Is given the name of a pass and the kernel after it.
pub type Show<'a> = &'a mut dyn FnMut(&str, &Kernel);

/// As [`compile`]. With `show`, the kernel is also verified and shown after each pass that rewrites
/// it.
pub fn compile_showing(kernel: Kernel, mut show: Option<Show>) -> Result<Compiled, Error> {
    let mut after = |pass: &str, program: &program::Program| {
        let Some(show) = &mut show else { return Ok(()) };
        let kernel = program.to_kernel();
        show(pass, &kernel);
        verify(&kernel)
    };
    verify(&kernel)?;
    let mut program = select::select(kernel);
    after("select", &program)?;
    let layout = allocate::allocate(&mut program)?;
    after("allocate", &program)?;
    let graph = order::dependences(&program, &layout);
    let schedule = order::schedule(&program.kernel, &graph);
    let mut compiled = encode::encode(&program.kernel, &layout, &graph, schedule);
    if program
        .kernel
        .origins
        .iter()
        .any(|origin| origin.kind == CHECK_EACH_RUN)
    {
        compiled.neff.cores[0]
            .settings
            .insert(CHECK_EACH_RUN.into(), true.into());
    }
    Ok(compiled)
}
