//! The memory that a run owns, which a later run of any program takes over.
//!
//! Clearing what a run used costs far less than faulting in new pages, and the fast path clears
//! only what it is about to read. A run cannot tell the difference: all that it can read starts as
//! poison, or in the engines' state as zeros. What is kept grows with the runs that go on at once,
//! and not with the programs that are loaded.

use std::ops::Range;
use std::sync::Mutex;

use opentrn_isa::Chip;
use opentrn_tensors::poison::{HUGE_PAGE, POISON, Poisoned};

use crate::error::{Result, error};
use crate::execute::Scratch;
use crate::memory::{Region, Space, Storage};
use crate::operation::state;
use crate::variables::{Backing, REGIONS_PER_CORE};
use crate::{Options, Program};

/// Scratch areas beyond this are handed back to the system after each run. With two cores' 75 MB
/// and as much for outputs, it stays within the 300 MB that a process may need beyond its tensors.
const MAX_KEPT_SCRATCH: usize = 96 << 20;
/// A scratch area is made larger by at most one part in so many, so that it also suits the same
/// graph with a few more tokens.
const SIZE_STEPS: usize = 8;
/// The part of the engines' state that holds a program's own numbers from the start.
const ACCUMULATORS: Range<usize> =
    state::ACCUMULATOR as usize..state::VECTOR_ACCUMULATOR as usize + 4;

/// The last was used last, and is the likeliest to be in the processor's caches.
static SPARE: Mutex<Vec<RunMemory>> = Mutex::new(Vec::new());

pub(crate) struct RunMemory {
    /// The cores and the density of the programs that it suits. Their regions on the chip agree.
    suits: (usize, bool),
    /// By region.
    pub storage: Vec<Option<Storage>>,
    /// By region: whether it holds an earlier run's bytes in place of poison.
    pub stale: Vec<bool>,
    /// By core: all that may differ from how it starts, in SBUF, PSUM and the engines' state.
    pub used: Vec<[Used; 3]>,
    /// The loop's and the plan's.
    pub scratch: [Scratch; 2],
}

/// A bit for each KiB of a partition.
#[derive(Clone, Copy, Default)]
pub(crate) struct Used([u128; 2]);

impl Used {
    const GRANULE: usize = 1024;

    pub fn mark(&mut self, bytes: &Range<u32>) {
        let first = bytes.start / Self::GRANULE as u32;
        let end = bytes.end.div_ceil(Self::GRANULE as u32);
        for (word, base) in self.0.iter_mut().zip([0, 128]) {
            *word |= u128::MAX.unbounded_shl(first.saturating_sub(base))
                & !u128::MAX.unbounded_shl(end.saturating_sub(base));
        }
    }

    pub fn take_in(&mut self, other: Used) {
        self.0 = [0, 1].map(|n| self.0[n] | other.0[n]);
    }

    fn is_empty(self) -> bool {
        self.0 == [0; 2]
    }

    pub fn ranges(self) -> impl Iterator<Item = Range<usize>> {
        let [low, high] = self
            .0
            .map(|word| (u128::BITS - word.leading_zeros()) as usize);
        (0..if high > 0 { 128 + high } else { low })
            .filter(move |n| self.0[n / 128] >> (n % 128) & 1 == 1)
            .map(|n| n * Self::GRANULE..(n + 1) * Self::GRANULE)
    }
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

/// Fills the same bytes of every partition.
fn fill_columns(region: Region, space: Space, bytes: Range<usize>, value: u8) {
    let len = bytes.end.min(space.stride()) - bytes.start;
    for row in 0..Chip::PARTITIONS {
        region.write(row * space.stride() + bytes.start, len, |bytes| {
            bytes.fill(value)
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

impl RunMemory {
    fn in_hbm(&mut self) -> impl Iterator<Item = &mut Option<Storage>> {
        let (cores, _) = self.suits;
        let is_on_chip = move |region: usize| {
            region < cores * REGIONS_PER_CORE && region % REGIONS_PER_CORE < Space::ALL.len()
        };
        let regions = self.storage.iter_mut().enumerate();
        regions.filter_map(move |(region, storage)| (!is_on_chip(region)).then_some(storage))
    }

    /// Returns whether it is stale.
    fn ready_on_chip(&mut self, region: usize, space: Space, generator_seed: u32) -> Result<bool> {
        let (_, dense) = self.suits;
        let storage = match &mut self.storage[region] {
            Some(storage) => storage,
            absent => absent.insert(match space {
                Space::Sbuf | Space::Psum => poisoned(space.bytes())?,
                Space::State | Space::Weights => zeroed(space.bytes(), dense)?,
                // Most programs never touch it, and the others only the start of each row.
                Space::Staging => zeroed(space.bytes(), false)?,
            }),
        };
        let used = self.used[region / REGIONS_PER_CORE].get_mut(space as usize);
        let Some(used) = used else { return Ok(false) };
        if space == Space::State {
            let state = storage.region();
            let written = std::mem::take(used).ranges();
            written.for_each(|bytes| fill_columns(state, space, bytes, 0));
            fill_columns(state, space, ACCUMULATORS, POISON);
            seed_generators(state, generator_seed);
        }
        Ok(!used.is_empty())
    }

    /// Returns whether it is stale. `room` is what may still be kept.
    fn ready_scratch(&mut self, region: usize, bytes: usize, room: &mut usize) -> Result<bool> {
        let storage = &mut self.storage[region];
        let size = bytes.next_multiple_of(bytes.next_power_of_two().div_ceil(2 * SIZE_STEPS));
        let Some(left) = room.checked_sub(size) else {
            *storage = Some(poisoned(bytes)?);
            return Ok(false);
        };
        *room = left;
        if (storage.as_ref()).is_none_or(|kept| kept.region().len() < bytes) {
            *storage = Some(zeroed(size, size >= HUGE_PAGE)?);
        }
        Ok(true)
    }

    /// Poisons all that is stale, in the regions of a run.
    pub fn clear(used: &mut [[Used; 3]], stale: &mut [bool], regions: &[Region]) {
        for (number, region) in regions.iter().enumerate() {
            if !std::mem::take(&mut stale[number]) {
                continue;
            }
            let used = used.get_mut(number / REGIONS_PER_CORE);
            match (used, Space::ALL.get(number % REGIONS_PER_CORE)) {
                (Some(used), Some(&space)) => std::mem::take(&mut used[space as usize])
                    .ranges()
                    .for_each(|bytes| fill_columns(*region, space, bytes, POISON)),
                _ => region.write(0, region.len(), |bytes| bytes.fill(POISON)),
            }
        }
    }
}

impl Program {
    pub(crate) fn take_memory(&self, options: &Options) -> Result<RunMemory> {
        let suits = (self.cores.len(), self.dense);
        let spare = SPARE.lock().ok().and_then(|mut spare| {
            let position = spare.iter().rposition(|memory| memory.suits == suits)?;
            Some(spare.remove(position))
        });
        let mut memory = spare.unwrap_or_else(|| RunMemory {
            suits,
            storage: Vec::new(),
            stale: Vec::new(),
            used: vec![Default::default(); self.cores.len()],
            scratch: Default::default(),
        });
        memory.storage.resize_with(self.backings.len(), || None);
        memory.stale.clear();
        let mut room = MAX_KEPT_SCRATCH;
        for (region, backing) in self.backings.iter().enumerate() {
            let is_stale = match *backing {
                Backing::OnChip(space) => {
                    memory.ready_on_chip(region, space, options.generator_seed)?
                }
                Backing::Scratch(bytes @ 1..) => {
                    memory.ready_scratch(region, bytes as usize, &mut room)?
                }
                Backing::Output(index) => options.stale_outputs.get(index) == Some(&true),
                _ => false,
            };
            memory.stale.push(is_stale);
        }
        Ok(memory)
    }

    pub(crate) fn keep_memory(&self, mut memory: RunMemory) {
        let mut kept = 0;
        for (backing, storage) in self.backings.iter().zip(&mut memory.storage) {
            let bytes = storage.as_ref().map_or(0, |area| area.region().len());
            match (backing, &storage) {
                (Backing::OnChip(_), _) => {}
                (_, Some(Storage::Zeroed { .. })) if kept + bytes <= MAX_KEPT_SCRATCH => {
                    kept += bytes
                }
                _ => *storage = None,
            }
        }
        if let Ok(mut spare) = SPARE.lock() {
            // Programs of one core and of two take turns, and share the allowance.
            let others = spare.iter_mut().filter(|other| other.suits != memory.suits);
            for storage in others.flat_map(RunMemory::in_hbm) {
                kept += storage.as_ref().map_or(0, |area| area.region().len());
                storage.take_if(|_| kept > MAX_KEPT_SCRATCH);
            }
            spare.push(memory);
        }
    }
}
