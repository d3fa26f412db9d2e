//! A loaded program, and running it.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Mutex;
use std::thread::{Builder, Scope};

use opentrn_collectives::{Communicator, transport};
use opentrn_isa::{Chip, Engine, Evidence, Generation};
use opentrn_neff::Neff;
use opentrn_num::simd::{Level, Simd};
use opentrn_tensors::poison::{HUGE_PAGE, HugePages, POISON, Poisoned};

use crate::decode::{Barriers, CoreCode};
use crate::error::{Result, ensure, error};
use crate::evidence::{Reliance, Rule};
use crate::execute::Scratch;
use crate::machine::{Core, Machine, Used};
use crate::memory::{Region, Space, Storage};
use crate::observer::{Memory, Observer};
use crate::operation::{Step, state};
use crate::schedule::Schedule;
use crate::team::{Board, Team};
use crate::variables::{self, Backing, REGIONS_PER_CORE};
use crate::{Place, RoundingStream};

/// From this many instructions, or bytes of tensors, a program is taken to fill its memories.
const DENSE_INSTRUCTIONS: u64 = 1000;
const DENSE_TENSOR_BYTES: usize = 8 << 20;
/// The vendor's compiler gives the engines of an unused core no more than this.
const IDLE_INSTRUCTIONS: usize = 4;
const MAX_POPULATED_OUTPUT: usize = 256 << 20;
/// Larger scratch areas are handed back to the system after each run.
const MAX_KEPT_SCRATCH: u64 = 16 << 20;
/// The part of the engines' state that holds a program's own numbers from the start.
const ACCUMULATORS: Range<usize> =
    state::ACCUMULATOR as usize..state::VECTOR_ACCUMULATOR as usize + 4;

#[derive(Clone, Copy)]
pub struct Options<'a> {
    pub simd: Level,
    /// The most threads to use.
    pub threads: usize,
    /// Picks a random legal interleaving in place of the fixed one.
    pub schedule_seed: Option<u64>,
    /// Makes the engines round to narrow floats stochastically.
    pub stochastic_rounding: Option<RoundingStream>,
    /// What the engines' generators start from, until the program seeds them.
    pub generator_seed: u32,
    pub max_steps: u64,
    /// Leaves out all that reads or writes memory, which is enough to follow branches that no data
    /// reaches.
    pub registers_only: bool,
    /// The other ranks. Without them the program is rank 0 of 1.
    pub peers: Option<&'a Communicator>,
    /// Called now and then with the instructions done and those expected.
    pub progress: Option<&'a (dyn Fn(u64, u64) + Sync)>,
    /// Asked now and then; the program is stopped once it says yes.
    pub give_up: Option<&'a (dyn Fn() -> bool + Sync)>,
}

impl Default for Options<'_> {
    fn default() -> Self {
        static THREADS: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
            std::thread::available_parallelism().map_or(1, usize::from)
        });
        Options {
            simd: Level::detect(),
            threads: *THREADS,
            schedule_seed: None,
            stochastic_rounding: None,
            generator_seed: 0,
            max_steps: 1_000_000_000,
            registers_only: false,
            peers: None,
            progress: None,
            give_up: None,
        }
    }
}

/// How an fp32 matmul's two passes, over the low and the high part of its weights, are run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fp32Passes {
    /// As one with whole weights, which takes half the time and rounds less than a chip does.
    #[default]
    Fused,
    /// Each with its own rounding, which gives the bits measured on Trainium2.
    Separate,
}

/// What the runtime, and not the program, says of its arithmetic.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arithmetic {
    pub fp32_passes: Fp32Passes,
    /// As if the program set `ocp_sat`.
    pub saturates_fp8: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    pub instructions: u64,
    /// Those of custom operators, on all their cores.
    pub gpsimd_instructions: u64,
    /// How many threads took part.
    pub threads: usize,
}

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
    backings: Vec<Backing>,
    /// Names and sizes. An aliased input has no size, since its buffer is not used.
    inputs: Vec<(String, Option<usize>)>,
    outputs: Vec<(String, Option<usize>)>,
    evidence: Vec<(Evidence, String)>,
    substitutions: Vec<String>,
    dense: bool,
    pub(crate) saturates_fp8: bool,
    draws_random_numbers: bool,
    /// Memories of earlier runs. Clearing what they used costs far less than faulting in new pages.
    spare: Mutex<Vec<Memories>>,
}

/// What a run owns, by region.
struct Memories {
    storage: Vec<Option<Storage>>,
    used: Vec<[Used; 2]>,
    scratch: Scratch,
}

fn no_room(bytes: usize, cause: std::io::Error) -> crate::Error {
    error!(
        BadInput,
        "the program needs {bytes} bytes of memory: {cause}"
    )
}

pub(crate) fn zeroed(bytes: usize, dense: bool) -> Result<Storage> {
    Storage::zeroed(bytes, dense).map_err(|cause| no_room(bytes, cause))
}

fn poisoned(bytes: usize) -> Result<Storage> {
    Poisoned::new(bytes)
        .map(Storage::Poisoned)
        .map_err(|cause| no_room(bytes, cause))
}

/// Fills the same bytes of every partition with poison.
fn poison_columns(region: Region, space: Space, bytes: Range<usize>) {
    for row in 0..Chip::PARTITIONS {
        region.write(row * space.stride() + bytes.start, bytes.len(), |bytes| {
            bytes.fill(POISON)
        });
    }
}

/// Six equal words stand for a seed.
fn seed_generators(region: Region, seed: u32) {
    let words = [seed.to_le_bytes(); 6];
    for row in 0..Chip::PARTITIONS {
        for generator in [state::GPSIMD_RANDOM, state::VECTOR_RANDOM] {
            let start = row * Space::State.stride() + generator as usize;
            region.write(start, size_of_val(&words), |bytes| {
                bytes.copy_from_slice(words.as_flattened())
            });
        }
    }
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
        let substitutions = crate::gpsimd::substitutions(&cores);
        Ok(Program {
            cores,
            core_barriers,
            instructions,
            backings,
            inputs,
            outputs,
            evidence,
            substitutions,
            dense,
            saturates_fp8,
            draws_random_numbers: relies.is_on(Rule::RandomStreams),
            spare: Mutex::default(),
        })
    }

    /// The instructions and rules on which the results depend, from the weakest evidence.
    pub fn evidence(&self) -> &[(Evidence, String)] {
        &self.evidence
    }

    pub fn draws_random_numbers(&self) -> bool {
        self.draws_random_numbers
    }

    /// The vendor's built-in GPSIMD functions that the program calls, for which opentrn has code of
    /// its own.
    pub fn substitutions(&self) -> &[String] {
        &self.substitutions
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

    pub(crate) fn step(&self, place: Place) -> Option<&Step> {
        self.cores[place.core].steps[place.engine as usize].get(place.index)
    }

    /// Buffers come in the NEFF's order. An output that aliases an input must hold that input's
    /// bytes, and the input's own buffer is then not used. On-chip memory and scratch start as
    /// poison.
    pub fn run(
        &self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        options: &Options,
    ) -> Result<Summary> {
        self.run_observed(inputs, outputs, options, None)
    }

    pub fn run_observed(
        &self,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
        options: &Options,
        observer: Option<&mut dyn Observer>,
    ) -> Result<Summary> {
        check_buffers(
            "input",
            &self.inputs,
            inputs.iter().map(|buffer| buffer.len()),
        )?;
        check_buffers(
            "output",
            &self.outputs,
            outputs.iter().map(|buffer| buffer.len()),
        )?;
        let simd = Simd::new(options.simd)
            .ok_or_else(|| error!(BadInput, "this processor has no {}", options.simd.name()))?;
        let needed = self.ranks();
        let ranks = options.peers.map_or(1, Communicator::ranks);
        ensure!(
            needed <= ranks,
            BadInput,
            "the program is for {needed} ranks, but runs on {ranks}"
        );
        let lonely = options.peers.is_none()
            && self
                .cores
                .iter()
                .any(|core| !core.collectives.instructions.is_empty());
        let alone = lonely
            .then(|| transport::threads::connect(1).next())
            .flatten();
        let alone = alone.map(|end| Communicator::new(end, Default::default()));
        let options = &Options {
            peers: options.peers.or(alone.as_ref()),
            ..*options
        };
        let mut memories = self.memories(options.generator_seed)?;
        let outputs: Vec<_> = outputs
            .iter_mut()
            .map(|buffer| Region::exclusive(buffer))
            .collect();
        let regions = self
            .backings
            .iter()
            .zip(&memories.storage)
            .map(|(backing, storage)| match backing {
                Backing::Input(index) => Region::shared(inputs[*index]),
                Backing::Output(index) => outputs[*index],
                Backing::Constant(bytes) => Region::shared(bytes),
                Backing::OnChip(_) | Backing::Scratch(_) => storage
                    .as_ref()
                    .map_or(Region::shared(&[]), Storage::region),
            });
        let regions: Vec<_> = regions.collect();
        let pages =
            Vec::from_iter(self.backings.iter().zip(&regions).map(
                |(backing, region)| match backing {
                    Backing::Output(_) | Backing::Scratch(_) => region.huge_pages(),
                    _ => None,
                },
            ));
        let copies: Vec<_> = self.backings.iter().map(|_| OnceCell::new()).collect();
        let board = Board::default();
        let scratch = std::mem::take(&mut memories.scratch);
        let (summary, used, scratch) = std::thread::scope(|scope| {
            if self.dense && !options.registers_only {
                self.provide_pages(scope, &regions, &pages, options.threads > 1);
            }
            let hire = |seat| board.hire(scope, seat);
            let team = Team::new(&board, &hire, options.threads);
            let cores = self.cores.iter().map(|_| Core::new()).collect();
            let mut machine = Machine {
                program: self,
                options,
                gpsimd_steps: 0,
                simd,
                regions,
                pages: &pages,
                copies: &copies,
                cores,
                team,
                scratch,
                registers_only: options.registers_only,
                observer: observer.map(|observer| observer as _),
                running: (
                    Place {
                        core: 0,
                        engine: Engine::Sp,
                        index: 0,
                    },
                    None,
                ),
            };
            let instructions = Schedule::new(&mut machine, options).run();
            let summary = instructions.map(|instructions| Summary {
                instructions,
                gpsimd_instructions: machine.gpsimd_steps,
                threads: machine.team.size(),
            });
            (
                summary,
                machine.cores.iter().map(|core| core.used).collect(),
                machine.scratch,
            )
        });
        self.keep(Memories {
            storage: memories.storage,
            used,
            scratch,
        });
        if let (Err(error), Some(peers), true) = (&summary, options.peers, self.communicates()) {
            peers.fail(&error.to_string());
        }
        summary
    }

    /// Readies what a dense program is sure to write all over. A page fault during an instruction
    /// stalls every thread, and on a virtual machine a huge page can take milliseconds. A helper
    /// starts from the other end.
    fn provide_pages<'scope, 'run>(
        &self,
        scope: &'scope Scope<'scope, 'run>,
        regions: &[Region<'run>],
        in_hbm: &'run [Option<HugePages<'run>>],
        with_helper: bool,
    ) {
        let works = |core: &CoreCode| {
            core.steps
                .iter()
                .any(|steps| steps.len() > IDLE_INSTRUCTIONS)
        };
        let mut on_chip = Vec::new();
        let mut outputs = Vec::new();
        for (number, (backing, region)) in self.backings.iter().zip(regions).enumerate() {
            match backing {
                Backing::OnChip(Space::Sbuf | Space::Psum)
                    if works(&self.cores[number / REGIONS_PER_CORE]) =>
                {
                    on_chip.push(*region);
                }
                Backing::Output(_) if region.len() <= MAX_POPULATED_OUTPUT => {
                    outputs.extend(in_hbm[number].as_ref().map(|pages| (pages, region.len())));
                }
                _ => {}
            }
        }
        on_chip.retain(|region| region.huge_pages().is_some());
        if with_helper && on_chip.len() + outputs.len() > 0 {
            let on_chip = on_chip.clone();
            let backwards = |pages: &HugePages, len: usize| {
                (0..len)
                    .step_by(HUGE_PAGE)
                    .rev()
                    .for_each(|at| pages.provide(at..at + 1));
            };
            // Without the thread, the outputs' pages come as they are written.
            let _ = Builder::new().spawn_scoped(scope, move || {
                for region in on_chip.into_iter().rev() {
                    region
                        .huge_pages()
                        .inspect(|pages| backwards(pages, region.len()));
                }
                outputs
                    .into_iter()
                    .for_each(|(pages, len)| backwards(pages, len));
            });
        }
        // The engines write without asking, so all of their pages are in place before the first
        // instruction.
        for region in on_chip {
            region
                .huge_pages()
                .inspect(|pages| pages.provide(0..region.len()));
        }
    }

    fn memories(&self, generator_seed: u32) -> Result<Memories> {
        let spare = self.spare.lock().ok().and_then(|mut spare| spare.pop());
        let fresh = || Memories {
            storage: self.backings.iter().map(|_| None).collect(),
            used: Vec::new(),
            scratch: Scratch::default(),
        };
        let mut memories = spare.unwrap_or_else(fresh);
        for (number, (backing, storage)) in
            self.backings.iter().zip(&mut memories.storage).enumerate()
        {
            match (backing, storage.as_ref().map(Storage::region)) {
                (Backing::OnChip(space @ (Space::State | Space::Weights)), None) => {
                    *storage = Some(zeroed(space.bytes(), self.dense)?);
                }
                // Most programs never touch it, and the others only the start of each row.
                (Backing::OnChip(space @ Space::Staging), None) => {
                    *storage = Some(zeroed(space.bytes(), false)?)
                }
                (Backing::OnChip(space), None) => *storage = Some(poisoned(space.bytes())?),
                (Backing::Scratch(bytes), None) if *bytes > 0 => {
                    *storage = Some(poisoned(*bytes as usize)?)
                }
                (Backing::OnChip(space @ (Space::Sbuf | Space::Psum)), Some(region)) => {
                    let used = memories.used[number / REGIONS_PER_CORE][*space as usize];
                    used.ranges()
                        .for_each(|bytes| poison_columns(region, *space, bytes));
                }
                (Backing::OnChip(Space::State), Some(region)) => {
                    region.write(0, region.len(), |bytes| bytes.fill(0))
                }
                (Backing::Scratch(_), Some(region)) => region.write(0, region.len(), |bytes| {
                    HugePages::provide_all(bytes);
                    bytes.fill(POISON);
                }),
                _ => {}
            }
            if let (Backing::OnChip(Space::State), Some(storage)) = (backing, storage) {
                poison_columns(storage.region(), Space::State, ACCUMULATORS);
                if generator_seed != 0 {
                    seed_generators(storage.region(), generator_seed);
                }
            }
        }
        Ok(memories)
    }

    fn keep(&self, mut memories: Memories) {
        let scratch = |backing: &Backing| {
            if let Backing::Scratch(bytes) = backing {
                *bytes
            } else {
                0
            }
        };
        if self.backings.iter().map(scratch).sum::<u64>() > MAX_KEPT_SCRATCH {
            let areas = self
                .backings
                .iter()
                .zip(&mut memories.storage)
                .filter(|(backing, _)| scratch(backing) > 0);
            areas.for_each(|(_, storage)| *storage = None);
        }
        if let Ok(mut spare) = self.spare.lock() {
            spare.push(memories);
        }
    }
}

fn check_buffers(
    role: &str,
    declared: &[(String, Option<usize>)],
    given: impl ExactSizeIterator<Item = usize>,
) -> Result {
    ensure!(
        given.len() == declared.len(),
        BadInput,
        "the program has {} {role}s, not {}",
        declared.len(),
        given.len()
    );
    for ((name, bytes), given) in declared.iter().zip(given) {
        let bytes = bytes.unwrap_or(given);
        ensure!(
            given == bytes,
            BadInput,
            "{role} {name:?} has {bytes} bytes, not {given}"
        );
    }
    Ok(())
}
