//! How this computer carries out a run: its threads, pages and caches, and who is watching.
//!
//! None of it is the chip's, so none of it may change a result.

mod pages;
mod pool;
mod shares;
mod spare;
mod team;
#[cfg(test)]
mod tests;
mod weight_cache;

use std::cell::OnceCell;
use std::ops::Range;

use opentrn_num::simd::Simd;
use opentrn_tensors::poison::HugePages;

pub(crate) use self::pages::Pages;
pub(crate) use self::pool::{Hire, SPINS_BEFORE_SLEEPING, locked, pause, with_helpers};
pub(crate) use self::shares::Share;
pub(crate) use self::spare::{RunMemory, Used, zeroed};
pub(crate) use self::team::{Board, Team};
use self::weight_cache::WeightCache;
use crate::execute::Scratch;
use crate::memory::{Space, Storage};
use crate::observer::{Observer, Queue};
use crate::{Options, Place};

pub(crate) struct Host<'run, 'scope> {
    pub options: &'run Options<'run>,
    pub simd: Simd,
    pub team: Team<'run, 'scope>,
    /// The leading thread's.
    pub scratch: Scratch,
    /// For each region of HBM, what a write must provide first.
    pub pages: &'run [Option<HugePages<'run>>],
    /// For each region, room for a private copy in case a program writes to an input or a constant.
    pub copies: &'run [OnceCell<Storage>],
    pub cores: Vec<CoreNotes>,
    pub observer: Option<&'run mut dyn Observer>,
    pub running: Running,
    /// The instructions that custom operators have executed.
    pub gpsimd_steps: u64,
}

/// What an observer puts the present effects down to.
#[derive(Clone, Copy)]
pub(crate) struct Running {
    pub place: Place,
    /// For DMA.
    pub queue: Option<Queue>,
}

/// What the host remembers of one core, to save itself work.
#[derive(Default)]
pub(crate) struct CoreNotes {
    pub weights: WeightCache,
    /// The bytes of a partition that may have been written, in SBUF, PSUM and the engines' state.
    pub used: [Used; 3],
}

impl CoreNotes {
    /// With what earlier runs have left.
    pub fn after(used: &[Used; 3]) -> CoreNotes {
        CoreNotes {
            used: *used,
            ..CoreNotes::default()
        }
    }

    pub fn note_write(&mut self, space: Space, bytes: Range<u32>) {
        if let Some(used) = self.used.get_mut(space as usize) {
            used.mark(&bytes);
        }
        if space == Space::Sbuf {
            self.weights.invalidate(bytes);
        }
    }
}
