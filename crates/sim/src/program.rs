//! A loaded program: every instruction and descriptor decoded once, with its bounds checked.
//!
//! Only its history changes as it runs, so any number of threads may run it at once.

use opentrn_isa::{Chip, Evidence, Generation};
use opentrn_neff::Neff;

use crate::decode::{Barriers, CoreCode, Table};
use crate::error::{Result, ensure, error};
use crate::evidence::{Reliance, Rule};
use crate::memory::prefetch;
use crate::observer::Memory;
use crate::operation::{DecodedSlot, Operation, Task};
use crate::plan::History;
use crate::variables::{self, Backing};
use crate::{Arithmetic, Place};

/// From this many instructions, or bytes of tensors, a program is taken to fill its memories. Both
/// are guesses.
const DENSE_INSTRUCTIONS: u64 = 1000;
const DENSE_TENSOR_BYTES: usize = 8 << 20;

/// What a piece of HBM holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocation {
    Input(usize),
    /// With the input that it aliases, if any.
    Output(usize),
    Constant,
    Scratch {
        bytes: u64,
    },
}

pub struct Program {
    pub(crate) cores: Vec<CoreCode>,
    pub(crate) core_barriers: usize,
    /// The length of all streams together.
    pub(crate) instructions: u64,
    pub(crate) backings: Vec<Backing>,
    /// Names and sizes. An aliased input has no size, since its buffer is not used.
    pub(crate) inputs: Vec<(String, Option<usize>)>,
    pub(crate) outputs: Vec<(String, Option<usize>)>,
    evidence: Vec<(Evidence, String)>,
    pub(crate) dense: bool,
    pub(crate) saturates_fp8: bool,
    pub(crate) calls_operators: bool,
    draws_random_numbers: bool,
    pub(crate) history: History,
}

/// An activation function: its core, its set, and its position there.
#[derive(Clone, Copy)]
pub(crate) struct TableId {
    pub core: u8,
    pub position: u16,
    pub set: u32,
}

/// The chip in the fp8 mode that the program sets, and whether its casts to fp8 saturate.
fn fp8_mode(neff: &Neff, runtime_saturates: bool) -> Result<(&'static Chip, bool)> {
    let chip = Chip::of(neff.target);
    let mut modes = neff.cores.iter().map(|core| {
        core.fp8
            .map(|config| (config.fp8_range_extension, config.ocp_sat))
    });
    let or_default = |mode: Option<_>| mode.unwrap_or((true, false));
    let (is_extended, saturates) = or_default(modes.next().flatten());
    let is_shared = modes.all(|other| or_default(other) == (is_extended, saturates));
    ensure!(
        is_shared,
        Unsupported,
        "cores that differ in `fp8_range_extension` or `ocp_sat`"
    );
    let chip = if is_extended {
        chip
    } else {
        chip.with_legacy_fp8()
    };
    Ok((
        chip,
        (saturates || runtime_saturates) && chip.generation >= Generation::Trn3,
    ))
}

impl Program {
    /// Decodes every instruction and descriptor, and refuses a program that has any which cannot be
    /// run.
    pub fn load(neff: &Neff) -> Result<Program> {
        Program::load_with(neff, Arithmetic::default())
    }

    pub fn load_with(neff: &Neff, arithmetic: Arithmetic) -> Result<Program> {
        neff.validate()
            .map_err(|cause| error!(BadInput, "{cause}"))?;
        let (chip, saturates_fp8) = fp8_mode(neff, arithmetic.saturates_fp8)?;
        let passes = arithmetic.fp32_passes;
        let count = neff.cores.len();
        ensure!(
            count <= chip.max_cores,
            Unsupported,
            "a program for {count} cores of {}",
            chip.name
        );
        let (backings, variables) = variables::lay_out(neff, chip)?;
        let relies = Reliance::default();
        let mut barriers = Barriers::default();
        let load = |(core, variables)| {
            CoreCode::load(core, chip, passes, variables, &relies, &mut barriers)
        };
        let cores: Vec<_> = neff
            .cores
            .iter()
            .enumerate()
            .zip(variables)
            .map(load)
            .collect::<Result<_>>()?;

        let sizes = |tensors: &[opentrn_neff::Tensor]| -> Vec<_> {
            tensors
                .iter()
                .map(|tensor| (tensor.name.clone(), Some(tensor.bytes())))
                .collect()
        };
        let mut inputs = sizes(&neff.inputs);
        let outputs = sizes(&neff.outputs);
        let tensor_bytes: usize = inputs
            .iter()
            .chain(&outputs)
            .filter_map(|(_, bytes)| *bytes)
            .sum();
        neff.outputs
            .iter()
            .filter_map(|output| output.alias)
            .for_each(|input| inputs[input].1 = None);
        let instructions = cores
            .iter()
            .flat_map(|core| &core.steps)
            .map(|steps| steps.len() as u64)
            .sum();
        let dense = instructions >= DENSE_INSTRUCTIONS || tensor_bytes >= DENSE_TENSOR_BYTES;
        let core_barriers = barriers.len();
        let evidence = relies.list();
        let calls_operators = cores
            .iter()
            .flat_map(|core| &core.operations)
            .any(|operation| matches!(operation, Operation::Custom(_)));
        Ok(Program {
            calls_operators,
            cores,
            core_barriers,
            instructions,
            backings,
            inputs,
            outputs,
            evidence,
            dense,
            saturates_fp8,
            draws_random_numbers: relies.is_on(Rule::RandomStreams),
            history: History::default(),
        })
    }

    /// The instructions and rules on which the results depend, from the weakest evidence.
    pub fn evidence(&self) -> &[(Evidence, String)] {
        &self.evidence
    }

    pub fn draws_random_numbers(&self) -> bool {
        self.draws_random_numbers
    }

    /// Every piece of HBM.
    pub fn allocations(&self) -> impl Iterator<Item = (Memory, Allocation)> {
        self.backings
            .iter()
            .enumerate()
            .filter_map(|(region, backing)| {
                let allocation = match *backing {
                    Backing::Input(index) => Allocation::Input(index),
                    Backing::Output(index) => Allocation::Output(index),
                    Backing::Constant(_) => Allocation::Constant,
                    Backing::Scratch(bytes) => Allocation::Scratch { bytes },
                    Backing::OnChip(_) => return None,
                };
                Some((Memory::Hbm(region), allocation))
            })
    }

    /// One more than the highest rank that the program names.
    pub fn ranks(&self) -> u32 {
        self.cores
            .iter()
            .map(|core| core.collectives.ranks)
            .fold(1, u32::max)
    }

    /// Whether it has an instruction that moves data between ranks.
    pub fn communicates(&self) -> bool {
        self.cores.iter().any(|core| core.collectives.communicates)
    }

    /// The disassembly of one instruction.
    pub fn text(&self, place: Place) -> String {
        self.cores[place.core].text(place)
    }

    #[inline]
    pub(crate) fn table(&self, id: TableId) -> &Table {
        &self.cores[usize::from(id.core)].tables[id.set as usize][usize::from(id.position)]
    }

    /// Asks for the operation of an instruction that is soon to run. A long program's operations
    /// have left the cache since its last run.
    #[inline]
    pub(crate) fn look_ahead(&self, place: Place) {
        /// An instruction takes at least half as long as memory does to answer.
        const INSTRUCTIONS_AHEAD: usize = 3;
        let later = Place {
            index: place.index + INSTRUCTIONS_AHEAD,
            ..place
        };
        if let Some(Task::Operation(index)) = self.step(later).map(|step| step.task) {
            let operations = self.cores[place.core].operations.as_ptr();
            let operation = operations.wrapping_add(index as usize);
            prefetch(operation.cast(), size_of::<Operation>());
        }
    }

    #[inline]
    pub(crate) fn step(&self, place: Place) -> Option<&DecodedSlot> {
        self.cores[place.core].steps[place.engine as usize].get(place.index)
    }
}
