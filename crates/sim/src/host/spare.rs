//! The memory that a run owns, which a later run of any program takes over.
//!
//! Clearing what a run used costs far less than faulting in new pages. A run cannot tell the
//! difference: all that it can read starts as poison, or in the engines' state as zeros. What is
//! kept grows with the runs that go on at once, and not with the programs that are loaded.

use std::ops::Range;
use std::sync::Mutex;

use opentrn_isa::Chip;
use opentrn_tensors::poison::{HugePages, POISON, Poisoned};

use crate::Program;
use crate::error::{Result, error};
use crate::execute::Scratch;
use crate::memory::{Region, Space, Storage};
use crate::operation::state;
use crate::variables::{Backing, REGIONS_PER_CORE};

/// Scratch areas beyond this are handed back to the system after each run. The number is a guess.
const MAX_KEPT_SCRATCH: usize = 16 << 20;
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
    /// By core.
    pub used: Vec<[Used; 2]>,
    pub scratch: Scratch,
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

    pub fn ranges(self) -> impl Iterator<Item = Range<usize>> {
        (0..256)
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

impl Program {
    pub(crate) fn take_memory(&self, generator_seed: u32) -> Result<RunMemory> {
        let suits = (self.cores.len(), self.dense);
        let spare = SPARE.lock().ok().and_then(|mut spare| {
            let position = spare.iter().rposition(|memory| memory.suits == suits)?;
            Some(spare.remove(position))
        });
        let mut memory = spare.unwrap_or_else(|| RunMemory {
            suits,
            storage: Vec::new(),
            used: Vec::new(),
            scratch: Scratch::default(),
        });
        memory.storage.resize_with(self.backings.len(), || None);
        for (number, (backing, storage)) in
            self.backings.iter().zip(&mut memory.storage).enumerate()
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
                (Backing::OnChip(space @ (Space::Sbuf | Space::Psum)), Some(region)) => {
                    let used = memory.used[number / REGIONS_PER_CORE][*space as usize];
                    used.ranges()
                        .for_each(|bytes| poison_columns(region, *space, bytes));
                }
                (Backing::OnChip(Space::State), Some(region)) => {
                    region.write(0, region.len(), |bytes| bytes.fill(0))
                }
                (&Backing::Scratch(bytes), Some(region)) if bytes <= region.len() as u64 => region
                    .write(0, bytes as usize, |bytes| {
                        HugePages::provide_all(bytes);
                        bytes.fill(POISON);
                    }),
                (&Backing::Scratch(bytes), _) if bytes > 0 => {
                    *storage = Some(poisoned(bytes as usize)?)
                }
                _ => {}
            }
            if let (Backing::OnChip(Space::State), Some(storage)) = (backing, storage) {
                poison_columns(storage.region(), Space::State, ACCUMULATORS);
                if generator_seed != 0 {
                    seed_generators(storage.region(), generator_seed);
                }
            }
        }
        Ok(memory)
    }

    pub(crate) fn keep_memory(&self, mut memory: RunMemory) {
        let mut kept = 0;
        for (backing, storage) in self.backings.iter().zip(&mut memory.storage) {
            let bytes = storage.as_ref().map_or(0, |area| area.region().len());
            match backing {
                Backing::OnChip(_) => {}
                _ if kept + bytes <= MAX_KEPT_SCRATCH => kept += bytes,
                _ => *storage = None,
            }
        }
        if let Ok(mut spare) = SPARE.lock() {
            spare.push(memory);
        }
    }
}
