//! HLO to kernel IR: legalise, lay out, fuse, tile. Internal: no stability promise.
//!
//! | stage | from | to |
//! |---|---|---|
//! | [`legalize`] | HLO | core HLO: only what the engines have |
//! | `build` | core HLO | the loop IR ([`nest`]), with a layout for each value |
//! | [`passes`] | the loop IR | the same, updated in place, rolled into loops and fused |
//! | `overlap` | the loop IR | the same, with other work beside its collectives |
//! | `cores` | the loop IR | one program for each core, if two are asked for and gain |
//! | [`schedule`] | the loop IR | the tile-level IR: nests that share large values, in common loops |
//! | `tile` | the tile-level IR | the kernel IR, on partitions and tiles |
//! | `tighten` | the kernel IR | the same, with less in the rounds of small loops |

mod build;
pub mod core;
mod cores;
pub mod legalize;
mod matmul;
pub mod nest;
mod overlap;
pub mod passes;
pub mod portability;
mod ports;
mod ranking;
mod rounds;
pub mod schedule;
mod tighten;
mod tile;

use std::fmt::Display;

use opentrn_backend::ir::{self, Builder, Chip, Kernel};
use opentrn_hlo::{Computation, Error, Instruction, InstructionId, Module, Result};
use opentrn_tensors::heap::side_by_side;

use crate::matmul::Search;
use crate::nest::Program;

/// Which fp32 work is done in bf16.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum AutoCast {
    /// Nothing.
    #[default]
    None,
    /// The operands of dots and convolutions.
    Matmult,
    /// All arithmetic. Inputs and outputs keep their types.
    All,
}

impl AutoCast {
    /// From the most exact.
    pub const ALL: &[AutoCast] = &[AutoCast::None, AutoCast::Matmult, AutoCast::All];

    /// As `--auto-cast` spells it.
    pub fn name(self) -> &'static str {
        ["none", "matmult", "all"][self as usize]
    }

    /// In any letter case.
    pub fn from_name(name: &str) -> Option<AutoCast> {
        AutoCast::ALL
            .iter()
            .copied()
            .find(|known| known.name().eq_ignore_ascii_case(name))
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub auto_cast: AutoCast,
    /// Whether the program may take both cores of a logical core.
    pub two_cores: bool,
    /// Splits the steps between those at random, however small they are. It is for tests.
    pub split_seed: Option<u64>,
    /// Makes every fusion that can be made, in a blocking that is drawn at random. It is for tests.
    pub fusion_seed: Option<u64>,
    /// Gives each matmul any of its schedules in place of the best. It is for tests.
    pub matmul_seed: Option<u64>,
    /// When repeated steps become a loop. Only tests change it.
    pub roll: passes::roll::Thresholds,
}

pub struct Lowered {
    pub module: ir::Module,
    pub warnings: Vec<String>,
    pub portability: Vec<portability::Notice>,
}

/// Is given the name of a file for each stage, and the program after it.
pub type Show<'a> = &'a mut dyn FnMut(&str, &dyn Display);

/// `module` has been verified.
pub fn lower(
    module: &Module,
    chip: &'static Chip,
    options: &Options,
    show: Show,
) -> Result<Lowered> {
    show("input.hlo", module);
    let legalize::Legalized {
        module: legal,
        warnings,
    } = legalize::legalize(module, chip, options)?;
    show("legalize.hlo", &legal);
    opentrn_hlo::verify(&legal).map_err(|error| our_fault("legalize", error))?;
    core::check(&legal)?;
    let portability = portability::check(module, &legal, chip);

    let outputs = module.outputs();
    let mut program = build::build(&legal, &outputs, chip)?;
    drop(legal);
    let built: (&str, passes::Pass) = ("build", |_, _| {});
    for (name, pass) in [built].into_iter().chain(passes::PASSES) {
        pass(&mut program, options);
        show(&format!("{name}.nest"), &program);
        nest::verify(&program).map_err(|why| our_fault(name, why))?;
    }

    let chip = tile::chip_for_kernels(&program, chip)?;
    let is_on_all_ranks = module.grid.is_some_and(|grid| grid != [1, 1]);
    overlap::run(&mut program, chip, options, is_on_all_ranks, show)?;
    let mut programs = cores::split(program, chip, options, show)?;
    for (core, program) in programs.iter_mut().enumerate() {
        passes::reshape::run(program, chip);
        schedule::run(program, chip, options.fusion_seed);
        show(["schedule.nest", "schedule-core1.nest"][core], program);
        nest::verify(program).map_err(|why| our_fault("schedule", why))?;
    }
    let count = programs.len();
    let cores = side_by_side(programs, |program| {
        let mut search = Search::new(count, options.matmul_seed);
        (kernel_of(module, &program, chip, &mut search), search)
    });
    let (cores, searches): (Vec<_>, Vec<_>) = cores.into_iter().unzip();
    let cores = cores.into_iter().collect::<Result<_>>()?;
    show("matmuls.txt", &matmul::Listing(&searches));
    let kernels = ir::Module { cores };
    show("tile.kernel", &kernels);
    Ok(Lowered {
        module: kernels,
        warnings,
        portability,
    })
}

/// Of one core.
fn kernel_of(
    module: &Module,
    program: &Program,
    chip: &'static Chip,
    search: &mut Search,
) -> Result<Kernel> {
    let mut kernel = Builder::new(&module.name, chip);
    let bindings = ports::declare(&mut kernel, &module.inputs(), &module.outputs())?;
    tile::tile(module, program, &mut kernel, &bindings, search)?;
    let mut kernel = kernel.finish();
    // A called kernel may pin tiles and order statements, and its loops are its author's.
    if !(program.steps.iter()).any(|step| matches!(step, nest::ProgramStep::Kernel(_))) {
        tighten::run(&mut kernel);
    }
    Ok(kernel)
}

/// An instruction or, if it has no line of the user's source, as parameters and constants have not,
/// the first one computed from it that has.
fn located(computation: &Computation, id: InstructionId) -> &Instruction {
    let mut is_derived = vec![false; computation.instructions.len()];
    for (other, instruction) in computation.iter().skip(id.index()) {
        is_derived[other.index()] = other == id
            || instruction
                .operands
                .iter()
                .any(|used| is_derived[used.index()]);
        if is_derived[other.index()] && has_source_line(instruction) {
            return instruction;
        }
    }
    &computation[id]
}

fn has_source_line(instruction: &Instruction) -> bool {
    instruction
        .metadata
        .as_ref()
        .is_some_and(|metadata| !metadata.source_file.is_empty())
}

/// A verifier has refused what one of our own passes made.
pub fn our_fault(pass: &str, why: impl Display) -> Error {
    Error::internal(format!("after `{pass}`: {why}"))
}
