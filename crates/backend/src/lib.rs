//! The kernel IR, and its compilation to a NEFF. Internal: no stability promise.
//!
//! | Pass | Does |
//! |---|---|
//! | `verify` | checks the module, and each kernel against its chip |
//! | `select` | gives each statement its engine |
//! | `poison` | if asked, fills the tensors that may be read before they are written |
//! | `allocate` | gives addresses, and spills |
//! | `order` | finds dependences, schedules the engines and chooses the banks of PSUM |
//! | `encode` | writes instructions, semaphores, descriptors and debug info |
//!
//! Each is linear, or nearly so, in the number of statements.

mod allocate;
mod bits;
pub mod cost;
mod encode;
mod error;
mod footprint;
pub mod ir;
mod liveness;
mod offload;
mod order;
mod poison;
mod program;
mod select;
mod tables;
mod unwritten;
mod verify;

pub use allocate::usable_sbuf;
pub use error::{Diagnostic, Error, LiveTiles, Overflow};
use opentrn_neff::{Core, DebugInfo, Member, Neff};
use opentrn_tensors::heap::side_by_side;
pub use poison::{CHECK_EACH_RUN, poisoned_for_graph};
pub use verify::{verify, verify_module, verify_operation};

use crate::allocate::{Banks, Layout};
use crate::encode::Linkage;
use crate::ir::*;
use crate::liveness::Liveness;
use crate::order::{Graph, Schedule};
use crate::program::KernelProgram;

/// So many take about ten times as long to compile as a thread takes to start.
const STATEMENTS_FOR_A_THREAD: usize = 500;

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
    /// If it was asked for: what the slower core would take, with each block counted once.
    pub estimated_ns: Option<u64>,
}

impl Compiled {
    fn add(&mut self, next: CompiledCore) {
        self.neff.cores.push(next.core);
        self.debug_info.push(next.debug_info);
        self.spilled_bytes += next.layout.spilled_bytes;
        self.scratch_bytes += next.layout.scratch_bytes;
        self.is_poisoned |= next.is_poisoned;
        self.estimated_ns = self.estimated_ns.max(next.estimated_ns);
        for overflow in next.layout.overflows {
            if !(self.overflows.iter()).any(|known| known.memory == overflow.memory) {
                self.overflows.push(overflow);
            }
        }
    }

    /// The NEFF file, with its debug info. The same module always gives the same bytes.
    pub fn to_bytes(&self) -> Result<Vec<u8>, Error> {
        let members = debug_members(&self.debug_info);
        self.neff.to_bytes(&members).map_err(Error::invalid)
    }

    /// The same in less memory, since each part is freed once it is written.
    pub fn into_bytes(self) -> Result<Vec<u8>, Error> {
        let members = debug_members(&self.debug_info);
        drop(self.debug_info);
        let package = self.neff.to_package(&members).map_err(Error::invalid)?;
        drop(self.neff);
        package.to_bytes().map_err(Error::invalid)
    }
}

fn debug_members(cores: &[DebugInfo]) -> Vec<Member> {
    let cores = cores.iter().enumerate();
    cores.flat_map(|(n, info)| info.to_members(n)).collect()
}

/// Is given the name of a pass and a core's kernel after it.
pub type Show<'a> = &'a mut dyn FnMut(&str, &Kernel);

#[derive(Default)]
pub struct Options<'a> {
    /// Starts as poison each tensor that may be read before it is written.
    pub poison: bool,
    /// Asks for [`Compiled::estimated_ns`], which prices each statement once more.
    pub estimate: bool,
    /// With it, the result of each pass is checked too.
    pub show: Option<Show<'a>>,
}

pub fn compile(module: &Module) -> Result<Compiled, Error> {
    compile_with(module, Options::default())
}

pub fn compile_with(module: &Module, mut options: Options) -> Result<Compiled, Error> {
    verify_module(module)?;
    let linkage = Linkage::of(module);
    let kernels = Vec::from_iter(module.cores.iter().enumerate());
    let is_large = |kernel: &Kernel| kernel.statements.len() >= STATEMENTS_FOR_A_THREAD;
    let cores = if options.show.is_none() && module.cores.iter().all(is_large) {
        let Options {
            poison, estimate, ..
        } = options;
        side_by_side(kernels, |(number, kernel)| {
            let mut options = Options {
                poison,
                estimate,
                show: None,
            };
            compile_core(kernel, number, &mut options, &linkage)
        })
    } else {
        let compile = |(number, kernel)| compile_core(kernel, number, &mut options, &linkage);
        kernels.into_iter().map(compile).collect()
    };
    let mut compiled = Compiled {
        neff: encode::manifest(&module.cores[0], &linkage),
        debug_info: Vec::new(),
        spilled_bytes: 0,
        scratch_bytes: 0,
        overflows: Vec::new(),
        is_poisoned: false,
        estimated_ns: None,
    };
    for core in cores {
        compiled.add(core?);
    }
    Ok(compiled)
}

struct CompiledCore {
    core: Core,
    debug_info: DebugInfo,
    layout: Layout,
    is_poisoned: bool,
    estimated_ns: Option<u64>,
}

fn compile_core(
    kernel: &Kernel,
    number: usize,
    options: &mut Options,
    linkage: &Linkage,
) -> Result<CompiledCore, Error> {
    let mut program = KernelProgram::new(kernel);
    let costs = select::select(&mut program);
    let mut liveness = Liveness::of(&program);
    let is_poisoned = options.poison && poison::poison(&mut program, &mut liveness);
    options.show("select", &program)?;

    let unallocated = options.show.is_some().then(|| program.clone());
    let mut layout = allocate::allocate(&mut program, &mut liveness)?;
    options.show("allocate", &program)?;
    if let Some(unallocated) = &unallocated {
        allocate::check(unallocated, &program, &layout, &program.order)?;
    }

    let graph = order::dependences(&program, &liveness, &layout);
    let mut banks = Banks::new(&program, &liveness, &layout);
    drop(liveness);
    let schedule = order::schedule(&program, &graph, costs, &mut banks);
    banks.finish(&mut layout);
    if unallocated.is_some() {
        let order = scheduled_order(&program, &graph, &schedule);
        allocate::check(&program, &program, &layout, &order)?;
    }
    let estimated_ns =
        (options.estimate).then(|| cost::estimate(&program, &graph, &schedule) as u64);
    let (core, debug_info) = encode::encode(&program, &layout, &graph, schedule, linkage, number);
    Ok(CompiledCore {
        core,
        debug_info,
        layout,
        is_poisoned,
        estimated_ns,
    })
}

impl Options<'_> {
    fn show(&mut self, pass: &str, program: &KernelProgram) -> Result<(), Error> {
        let Some(show) = &mut self.show else {
            return Ok(());
        };
        let kernel = program.to_kernel();
        show(pass, &kernel);
        verify(&kernel)
    }
}

/// The statements in the order in which they start, with the control statements between blocks.
fn scheduled_order(
    program: &KernelProgram,
    graph: &Graph,
    schedule: &Schedule,
) -> Vec<StatementId> {
    let mut order = Vec::new();
    for block in &graph.blocks {
        let nodes = schedule.sequence[block.nodes.clone()].iter();
        let positions = nodes.filter_map(|&node| graph.position(node));
        order.extend(
            positions
                .chain(block.then)
                .map(|at| program.order[at.index()]),
        );
    }
    order
}
