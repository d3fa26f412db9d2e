//! The memory that a run owns, which the next run of the program takes over.
//!
//! Clearing what a run used costs far less than faulting in new pages. A run cannot tell the
//! difference: all that it can read starts as poison, or in the engines' state as zeros.

use std::ops::Range;

use opentrn_isa::Chip;
use opentrn_tensors::poison::{HugePages, POISON, Poisoned};

use crate::Program;
use crate::error::{Result, error};
use crate::execute::Scratch;
use crate::memory::{Region, Space, Storage};
use crate::operation::state;
use crate::variables::{Backing, REGIONS_PER_CORE};

/// Larger scratch areas are handed back to the system after each run. The number is a guess.
const MAX_KEPT_SCRATCH: u64 = 16 << 20;
/// The part of the engines' state that holds a program's own numbers from the start.
const ACCUMULATORS: Range<usize> =
    state::ACCUMULATOR as usize..state::VECTOR_ACCUMULATOR as usize + 4;

pub(crate) struct RunMemory {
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
        let spare = self.spare.lock().ok().and_then(|mut spare| spare.pop());
        let fresh = || RunMemory {
            storage: self.backings.iter().map(|_| None).collect(),
            used: Vec::new(),
            scratch: Scratch::default(),
        };
        let mut memory = spare.unwrap_or_else(fresh);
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
                (Backing::Scratch(bytes), None) if *bytes > 0 => {
                    *storage = Some(poisoned(*bytes as usize)?)
                }
                (Backing::OnChip(space @ (Space::Sbuf | Space::Psum)), Some(region)) => {
                    let used = memory.used[number / REGIONS_PER_CORE][*space as usize];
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
        Ok(memory)
    }

    pub(crate) fn keep_memory(&self, mut memory: RunMemory) {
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
                .zip(&mut memory.storage)
                .filter(|(backing, _)| scratch(backing) > 0);
            areas.for_each(|(_, storage)| *storage = None);
        }
        if let Ok(mut spare) = self.spare.lock() {
            spare.push(memory);
        }
    }
}
