//! Splits a program between the two cores of a logical core. It is the schedule's first decision.
//!
//! Each step gets a [`Choice`], and each core then gets an ordinary program, which is scheduled and
//! tiled as if it were alone. Together they leave the outputs that the one program would, apart
//! from the order of sums.
//!
//! | File | Does |
//! |---|---|
//! | `propose` | lists the choices of each step, so that neighbours can agree on a cut |
//! | `price` | prices a choice, and what passes between the cores |
//! | `search` | finds the choices that cost least together |
//! | `halve` | makes each core's part of a step |
//! | `sharing` | finds the buffers that both cores must reach. All others are private to each |
//! | `barriers` | orders the accesses to those |
//! | `lives` | reuses their memory |
//! | `shrink` | cuts each private buffer down to the part that its core reaches |

mod adjacent;
mod barriers;
pub mod footprint;
pub mod halve;
mod lives;
pub mod price;
pub mod propose;
mod search;
mod sharing;
pub mod shrink;

use std::fmt::{self, Display, Formatter};

use opentrn_backend::ir::Chip;
use opentrn_hlo::{Error, Result};

use crate::nest::{self, Program, ProgramStep};
use crate::{Options, Show, our_fault};

/// The indices `i` of an axis for which `i % period < first` go to the first core, and the rest to
/// the second. The period divides the axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    pub axis: usize,
    pub period: usize,
    pub first: usize,
}

/// Which cores do a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// This one does all of it.
    Alone(usize),
    /// Each does all of it, so that neither waits for the other.
    Repeated,
    /// Each does its part of an axis that is not summed.
    Along(Cut),
    /// Both do it, and see to their order themselves: it calls a kernel that has a program for each,
    /// or opens or closes a window.
    Paired,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    /// A cut of a reduced axis. Each core sums its part, and `split` is for the rest of the nest,
    /// which combines the two.
    pub sum: Option<Cut>,
    pub split: Split,
}

/// A choice for each step of a program.
struct Splits(Vec<Choice>);

impl From<Split> for Choice {
    fn from(split: Split) -> Choice {
        Choice { sum: None, split }
    }
}

/// Whether the step calls a kernel of two cores.
fn is_paired(step: &ProgramStep) -> bool {
    matches!(step, ProgramStep::Kernel(call) if call.partner.is_some())
}

/// The program of each core. It is the one that was given if a second core is not allowed, or
/// would gain too little.
pub fn split(
    mut program: Program,
    chip: &'static Chip,
    options: &Options,
    show: Show,
) -> Result<Vec<Program>> {
    if !options.two_cores || chip.max_cores < 2 {
        return match program.steps.iter().find(|step| is_paired(step)) {
            Some(ProgramStep::Kernel(call)) => Err(Error::malformed(format!(
                "the kernel {:?} runs on two cores: compile the graph with --lnc 2, for trn2 or later",
                call.kernel.name
            ))),
            _ => Ok(vec![program]),
        };
    }
    adjacent::run(&mut program, chip);
    let Some(splits) = search::best(&program, chip, options.split_seed).map(Splits) else {
        return Ok(vec![program]);
    };
    show("split.txt", &splits);
    let mut cores = sharing::distribute(program, &splits.0, chip);
    cores.iter_mut().for_each(shrink::run);
    barriers::insert(&mut cores);
    let programs = cores.map(sharing::CoreProgram::finish);
    for (core, program) in programs.iter().enumerate() {
        show(&format!("core{core}.nest"), program);
        nest::verify(program).map_err(|why| our_fault("split", format!("core {core}, {why}")))?;
    }
    Ok(programs.into())
}

impl Display for Cut {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(
            f,
            "axis {}, {} of each {}",
            self.axis, self.first, self.period
        )
    }
}

/// A line for each step.
impl Display for Splits {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        for (number, Choice { sum, split }) in self.0.iter().enumerate() {
            write!(f, "step {number}: ")?;
            sum.map_or(Ok(()), |cut| write!(f, "summed along {cut}; then "))?;
            match split {
                Split::Alone(core) => writeln!(f, "on core {core}")?,
                Split::Repeated => writeln!(f, "repeated")?,
                Split::Along(cut) => writeln!(f, "along {cut}")?,
                Split::Paired => writeln!(f, "paired")?,
            }
        }
        Ok(())
    }
}
