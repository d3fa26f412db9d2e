//! The Tensor Engine.
//!
//! Its bookkeeping is here and in [`array`] and [`written`]: it goes in the program's order, and
//! but for [`Emulator::is_identity`] it touches no data. All that it has to compute goes out as
//! plain [`Compute`]s, which read and write just their views and may run on any thread.
//!
//! A load of weights copies nothing if its columns lie side by side in SBUF. The array then stands
//! for those bytes until something is about to overwrite them. Nor is an operand gathered that
//! takes every other element of 16 bits, as what was transposed in pairs does: it is read as whole
//! words.

mod array;
mod cells;
mod multiply;
mod transpose;
mod written;

use std::ops::Range;

use opentrn_num::Element;
use opentrn_num::simd::Change;

pub(crate) use self::array::Array;
use self::array::Loaded;
pub(crate) use self::cells::plane;
pub(crate) use self::multiply::{Placed, multiply};
pub(super) use self::transpose::picks;
pub(crate) use self::written::{Held, Written};
use super::Question;
use crate::emulator::Emulator;
use crate::error::{Result, ensure};
use crate::memory::{Space, View};
use crate::operation::{Computation, Compute, LoadWeights, Matmul, Opening, Operand, Product};

impl Compute {
    fn of(computation: Computation, partitions: usize, dst: View, views: &[Option<View>]) -> Self {
        let input = |n: usize| views.get(n).copied().flatten();
        Compute {
            computation,
            partitions,
            dst,
            inputs: std::array::from_fn(|n| input(n).map_or(Operand::NONE, Operand::View)),
            whole: false,
        }
    }
}

/// The words of which a view takes one half each, if it does, and which half.
fn in_words(view: &View) -> Option<(View, Change)> {
    let half = (view.offset / 2 % 2) as u8;
    let change = match view.element {
        Element::Bf16 => Change::Half(half),
        Element::F16 => Change::HalfOfF16(half),
        _ => return None,
    };
    let mut steps = view
        .loops
        .iter()
        .filter(|&&(count, _)| count > 1)
        .map(|&(_, step)| step);
    let words = View {
        element: Element::F32,
        offset: view.offset / 4 * 4,
        loops: view.loops.map(|(count, step)| (count, step / 2)),
        ..*view
    };
    (steps.next() == Some(2) && steps.all(|step| step % 2 == 0)).then_some((words, change))
}

impl Emulator<'_, '_> {
    /// `owner` is the operation's index, if other instructions share it.
    pub fn load_weights(&mut self, core: usize, load: &LoadWeights, owner: Option<u32>) -> Result {
        let array = &mut self.machine.cores[core].array;
        array.clear(&load.tile);
        let mut loaded = Loaded::new(load);
        let is_in_words = || in_words(&load.src).is_some_and(|(words, _)| words.is_dense());
        let is_readable = load.src.is_dense() || !load.transpose && is_in_words();
        if load.src.space != Space::Sbuf || !is_readable {
            let cache = &mut self.host.cores[core].weights;
            let (copy, is_stale) = cache.copy_for(array, owner, loaded.source());
            self.move_weights(core, &mut loaded, copy, is_stale)?;
        }
        self.machine.cores[core].array.hold(loaded);
        Ok(())
    }

    /// Comes before each write to these bytes of any partition of SBUF.
    pub fn save_weights(&mut self, core: usize, bytes: &Range<u32>) -> Result {
        while let Some(mut loaded) = self.machine.cores[core].array.take_from_sbuf(bytes) {
            let array = &self.machine.cores[core].array;
            let copy = self.host.cores[core].weights.spare_copy(array);
            self.move_weights(core, &mut loaded, copy, true)?;
            self.machine.cores[core].array.hold(loaded);
        }
        Ok(())
    }

    fn move_weights(
        &mut self,
        core: usize,
        loaded: &mut Loaded,
        copy: usize,
        fill: bool,
    ) -> Result {
        let sources = loaded.planes;
        loaded.move_to(copy);
        let rows = loaded.load.tile.rows.len();
        for pair in sources.into_iter().zip(loaded.planes) {
            if let ((Some(src), Some(dst)), true) = (pair, fill) {
                let copy = Compute::of(Computation::Move, rows, dst.raw(), &[Some(src.raw())]);
                self.compute(core, &copy)?;
            }
        }
        Ok(())
    }

    pub fn matmul(&mut self, core: usize, matmul: &Matmul) -> Result {
        let Matmul {
            src,
            second_plane,
            ref tile,
            opening,
            ..
        } = *matmul;
        let (load, weights, second_weights) = self.machine.cores[core].array.weights(tile)?;
        let element = load.src.element;
        ensure!(
            second_weights.is_some() == second_plane.is_some(),
            Illegal,
            "the weights' load and the matmul must both have `double_row`, or neither"
        );
        let suits = match load.transpose {
            true => element.bytes() == src.element.bytes(),
            false => element == src.element || element.is_float() && src.element.is_float(),
        };
        ensure!(
            suits,
            Illegal,
            "the weights' type differs from the matmul's"
        );
        let depth = tile.rows.len();
        let partitions = tile.columns.len();
        if !load.transpose {
            let dst = matmul.sums.clone()?;
            // Halves of fp16 are converted before the kernel runs, which patterns with gaps rule
            // out.
            let is_worth_it = |(words, _): &(View, Change)| {
                src.element == Element::Bf16 || words.is_dense() && dst.is_dense()
            };
            let moving = in_words(&src)
                .filter(is_worth_it)
                .unwrap_or((src, matmul.change));
            let weights = in_words(&weights).unwrap_or((weights, load.change));
            let product = Product {
                depth,
                changes: [moving.1, weights.1],
                adds: false,
            };
            let inputs = [
                Some(moving.0),
                Some(weights.0),
                second_plane,
                second_weights,
            ];
            let compute = Compute::of(Computation::Matmul(product), partitions, dst, &inputs);
            return self.sum(core, compute, opening);
        }

        let dst = matmul.moved.clone()?;
        let is_identity = self.is_identity(core, &src, depth)?;
        let written = &mut self.machine.cores[core].written;
        written.open(&dst, partitions, opening.fresh_banks);
        written.mark(&dst, partitions);
        let computation = Computation::Transposition {
            depth: if is_identity { src.len() } else { depth },
            is_identity,
        };
        let inputs = [Some(src).filter(|_| !is_identity), Some(weights)];
        self.compute(core, &Compute::of(computation, partitions, dst, &inputs))
    }

    /// Issues a product, which adds to the cells of PSUM that hold a sum and overwrites the others.
    pub fn sum(&mut self, core: usize, mut compute: Compute, opening: Opening) -> Result {
        let Compute {
            dst, partitions, ..
        } = compute;
        let written = &mut self.machine.cores[core].written;
        written.open(&dst, partitions, opening.fresh_banks);
        let held = written.held(&dst, partitions);
        let gaps = match held {
            Held::Some if !opening.always_add => written.gaps(&dst, partitions),
            _ => Vec::new(),
        };
        if held != Held::All {
            written.mark(&dst, partitions);
        }
        for (gap, rows) in gaps {
            let zeros = Compute::of(Computation::Integers([None; 2]), rows, gap.raw(), &[]);
            self.compute(core, &zeros)?;
        }
        if let Computation::Matmul(product) | Computation::MatmulMx(product) =
            &mut compute.computation
        {
            product.adds = opening.always_add || held != Held::None;
        }
        self.compute(core, &compute)
    }

    /// The answer to [`Question::IsIdentity`], which lasts until the operand is overwritten.
    fn is_identity(&mut self, core: usize, moving: &View, depth: usize) -> Result<bool> {
        if self.host.cores[core].weights.is_identity(moving, depth) {
            return Ok(true);
        }
        let answer = self.look(&Question::IsIdentity {
            core,
            moving: *moving,
            depth,
        })?;
        self.record(|recorder| recorder.expect_answer(&answer));
        let is_identity = answer[0] != 0;
        if is_identity {
            self.host.cores[core].weights.note_identity(moving, depth);
        }
        Ok(is_identity)
    }
}
