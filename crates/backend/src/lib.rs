//! The kernel IR, and its compilation to a NEFF. Internal: no stability promise.
//!
//! The passes, each linear or nearly so in the number of statements: `verify`, `select` (engines),
//! `allocate` (addresses and spills), `order` (dependences, schedule, semaphores) and `encode`.

mod allocate;
mod cost;
mod encode;
mod error;
pub mod ir;
mod offload;
mod order;
mod poison;
mod program;
mod select;
mod tables;
mod verify;

pub use allocate::usable_sbuf;
pub use error::{Diagnostic, Error, LiveTiles, Overflow};
use opentrn_neff::{DebugInfo, Neff};
pub use poison::{CHECK_EACH_RUN, poisoned_for_graph};
pub use verify::{verify, verify_module};

use crate::encode::Linkage;
use crate::ir::*;

#[derive(Clone, Debug)]
pub struct Compiled {
    pub neff: Neff,
    /// For each core.
    pub debug_info: Vec<DebugInfo>,
    /// The bytes that spills store in HBM, not counting repeats in loops.
    pub spilled_bytes: u64,
    /// The size of the cores' scratch areas in HBM.
    pub scratch_bytes: u64,
    /// For each memory that is too small for its live tiles, the first core's account of it.
    pub overflows: Vec<Overflow>,
    /// Whether [`Options::poison`] made a difference.
    pub is_poisoned: bool,
}

impl Compiled {
    /// The NEFF file, with its debug info. The same module always gives the same bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        let cores = self.debug_info.iter().enumerate();
        let members: Vec<_> = cores.flat_map(|(n, info)| info.to_members(n)).collect();
        self.neff.to_bytes(&members).map_err(Error::invalid)
    }
}

/// Is given the name of a pass and a core's kernel after it.
pub type Show<'a> = &'a mut dyn FnMut(&str, &Kernel);

#[derive(Default)]
pub struct Options<'a> {
    /// Starts as poison each tensor that may be read before it is written.
    pub poison: bool,
    /// With it, the result of each pass is checked too.
    pub show: Option<Show<'a>>,
}

pub fn compile(module: &Module) -> Result<Compiled, Error> {
    compile_with(module, Options::default())
}

pub fn compile_with(module: &Module, mut options: Options) -> Result<Compiled, Error> {
    verify_module(module)?;
    let mut linkage = Linkage::of(module);
    let mut cores = Vec::new();
    let mut debug_info = Vec::new();
    let mut spilled_bytes = 0;
    let mut scratch_bytes = 0;
    let mut is_poisoned = false;
    for (number, kernel) in module.cores.iter().enumerate() {
        let mut after = |pass: &str, program: &program::Program| {
            let Some(show) = &mut options.show else {
                return Ok(());
            };
            let kernel = program.to_kernel();
            show(pass, &kernel);
            verify(&kernel)
        };
        let mut kernel = kernel.clone();
        is_poisoned |= options.poison && poison::poison_new_tensors(&mut kernel);
        complete_barriers(&mut kernel);
        let mut program = select::select(kernel);
        after("select", &program)?;
        let layout = allocate::allocate(&mut program)?;
        after("allocate", &program)?;
        let graph = order::dependences(&program, &layout);
        let kernel = &program.kernel;
        let schedule = order::schedule(kernel, &graph);
        let (mut core, info) =
            encode::encode(kernel, &layout, &graph, schedule, &mut linkage, number);
        if kernel
            .origins
            .iter()
            .any(|origin| origin.kind == CHECK_EACH_RUN)
        {
            core.settings.insert(CHECK_EACH_RUN.into(), true.into());
        }
        cores.push(core);
        debug_info.push(info);
        spilled_bytes += layout.spilled_bytes;
        scratch_bytes += layout.scratch_bytes;
    }
    Ok(Compiled {
        neff: encode::manifest(&module.cores[0], linkage, cores),
        debug_info,
        spilled_bytes,
        scratch_bytes,
        overflows: Vec::new(),
        is_poisoned,
    })
}

/// Numbers the barriers, and makes those that name no data order all that the cores share.
fn complete_barriers(kernel: &mut Kernel) {
    let mut common = Vec::new();
    for id in kernel.buffer_ids() {
        let Buffer { space, bytes, .. } = kernel.buffer(id);
        if matches!(space, Space::Output(_) | Space::Shared(_)) && *bytes > 0 {
            let first = Column {
                buffer: id,
                dtype: Dtype::U8,
                partitions: 1,
                ..Column::default()
            };
            let runs = bytes.div_ceil(1 << 29) as u32;
            let last = (bytes - (u64::from(runs - 1) << 29)) as u32;
            common.push(first.region(0, [Dim::new(runs, 1 << 29), Dim::new(last, 1)]));
        }
    }
    let mut count = 0;
    for statement in &mut kernel.statements {
        if let Op::CoreBarrier { id, data } = &mut statement.op {
            *id = count;
            count += 1;
            if data.is_empty() {
                data.clone_from(&common);
            }
        }
    }
}
