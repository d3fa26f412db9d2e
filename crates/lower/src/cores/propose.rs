//! The choices of each step.
//!
//! A step that gains by it is offered the middle of each axis. Two neighbours exchange nothing only
//! if they cut the buffer between them alike, and their axes need not match: one may see
//! `[batch, heads]` where the other sees one long axis. So each cut is also put in terms of the
//! bytes of the step's buffers, and offered to the other steps that reach them.

use index_vec::index_vec;
use opentrn_backend::ir::Chip;
use smallvec::SmallVec;

use super::halve::sums;
use super::{Choice, Cut, Split, is_paired};
use crate::nest::{Access, Axis, AxisKind, Home, Nest, PerAxis, PerBuffer, Program, ProgramStep};

/// These bound the search, whose work grows with the square of a step's choices. The layers of a
/// language model need half as many.
const MOST_CUTS_OF_A_STEP: usize = 10;
const MOST_CUTS_OF_A_BUFFER: usize = 8;
/// For what follows a sum.
const MOST_CUTS_AFTER_A_SUM: usize = 2;

pub type Cuts = SmallVec<[Cut; 4]>;

/// A cut in bytes. With no period, the buffer is cut once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Seam {
    pub first: i64,
    pub period: Option<i64>,
}

/// Empty for a step that cannot be cut.
pub fn axes_of(step: &ProgramStep) -> PerAxis<Axis> {
    let sizes: &[usize] = match step {
        ProgramStep::Nest(nest) => return nest.axes.clone(),
        ProgramStep::Gather(indexed) | ProgramStep::Scatter(indexed) => {
            &[indexed.count, indexed.length]
        }
        ProgramStep::Rows(step) => &[step.rows],
        ProgramStep::Microscaled(step) => &step.sizes,
        _ => &[],
    };
    sizes
        .iter()
        .map(|&size| Axis::new(size, AxisKind::Plain))
        .collect()
}

fn is_summed(step: &ProgramStep, axis: usize) -> bool {
    matches!(step, ProgramStep::Nest(nest) if nest.axes[axis].is_reduced() && sums(nest).next().is_some())
}

fn is_legal(step: &ProgramStep, axes: &[Axis], cut: Cut) -> bool {
    let axis = axes[cut.axis];
    let is_once = cut.period == axis.size;
    let is_even_enough = (cut.period..=3 * cut.period).contains(&(4 * cut.first));
    is_even_enough
        && axis.size.is_multiple_of(cut.period)
        && match step {
            ProgramStep::Nest(nest) if is_summed(step, cut.axis) => {
                axis.slide.is_none() && !nest.revisits_reduced_axes()
            }
            ProgramStep::Nest(nest) => {
                (is_once || axis.slide.is_none())
                    && (nest.stores.iter()).all(|store| store.to.at.strides[cut.axis] != 0)
            }
            // Two runs may go to one place, and must then go from one core.
            ProgramStep::Scatter(_) => is_once && cut.axis == 1,
            ProgramStep::Microscaled(_) if cut.axis == 1 => is_once && cut.first.is_multiple_of(2),
            _ => is_once,
        }
}

/// The middle of each axis. A masked axis, whose ends may differ in work, is also dealt out in
/// blocks.
pub fn own_cuts(step: &ProgramStep, masked: &[usize]) -> Cuts {
    let axes = axes_of(step);
    let mut cuts = Cuts::new();
    for (axis, &Axis { size, .. }) in axes.iter().enumerate() {
        let half = size.div_ceil(2);
        // Whole tiles are worth a sixteenth of the work.
        let in_tiles = half.next_multiple_of(Chip::PARTITIONS);
        let first = if 16 * (in_tiles - half) <= half {
            in_tiles
        } else {
            half
        };
        cuts.push(Cut {
            axis,
            period: size,
            first,
        });
        let period = (size / 4).next_multiple_of(2 * Chip::PARTITIONS);
        if masked.contains(&axis) && (1..size).contains(&period) {
            cuts.push(Cut {
                axis,
                period,
                first: period / 2,
            });
        }
    }
    cuts.retain(|cut| is_legal(step, &axes, *cut));
    cuts
}

/// Adds to each step's cuts those of its neighbours, and of theirs.
pub fn spread(program: &Program, cuts: &mut [Cuts]) {
    let mut seams: PerBuffer<SmallVec<[Seam; 2]>> =
        index_vec![SmallVec::new(); program.buffers.len()];
    let is_written = |access: &Access| {
        !matches!(
            program.buffers[access.buffer].home,
            Home::Input(_) | Home::Constant(_)
        )
    };
    let all = 0..program.steps.len();
    for at in all.clone().chain(all.clone().rev()).chain(all) {
        let step = &program.steps[at];
        let axes = axes_of(step);
        let own = &mut cuts[at];
        step.for_each_access(|access, _| {
            for cut in seams[access.buffer]
                .iter()
                .filter_map(|seam| seam.cut(access, &axes))
            {
                if own.len() < MOST_CUTS_OF_A_STEP
                    && !own.contains(&cut)
                    && is_legal(step, &axes, cut)
                {
                    own.push(cut);
                }
            }
        });
        step.for_each_access(|access, _| {
            let known = &mut seams[access.buffer];
            for seam in own.iter().filter_map(|&cut| Seam::of(cut, access, &axes)) {
                if is_written(access)
                    && known.len() < MOST_CUTS_OF_A_BUFFER
                    && !known.contains(&seam)
                {
                    known.push(seam);
                }
            }
        });
    }
}

/// For each axis on which an access moves forwards, its number and its step in bytes.
fn steps<'a>(access: &'a Access, axes: &'a [Axis]) -> impl Iterator<Item = (usize, i64)> {
    let width = access.element.bytes() as i64;
    let strides = access.at.strides.iter().zip(axes).enumerate();
    let moving = strides.filter(|(_, (stride, axis))| **stride > 0 && axis.size > 1);
    moving.map(move |(axis, (stride, _))| (axis, stride * width))
}

impl Seam {
    fn of(cut: Cut, access: &Access, axes: &[Axis]) -> Option<Seam> {
        let (_, step) = steps(access, axes).find(|&(axis, _)| axis == cut.axis)?;
        let outer = steps(access, axes).map(|(_, outer)| outer);
        let period = match cut.period < axes[cut.axis].size {
            true => Some(cut.period as i64 * step),
            false => outer.filter(|&outer| outer > step).min(),
        };
        let first = cut.first as i64 * step;
        Some(Seam { first, period })
    }

    /// The cut that makes an access meet it.
    pub fn cut(self, access: &Access, axes: &[Axis]) -> Option<Cut> {
        let (axis, step) = steps(access, axes).find(|&(axis, step)| {
            self.first % step == 0 && self.first < step * axes[axis].size as i64
        })?;
        let period = self
            .period
            .map_or(usize::MAX, |period| (period / step) as usize);
        Some(Cut {
            axis,
            period: period.min(axes[axis].size),
            first: (self.first / step) as usize,
        })
    }
}

/// The first is the only one that the step can have without a cut. `rounded` is what [`rounded`]
/// gives.
pub fn choices(step: &ProgramStep, cuts: &[Cut], rounded: &PerBuffer<bool>) -> Vec<Choice> {
    if is_paired(step) {
        return vec![Split::Paired.into()];
    }
    let may_repeat = match step {
        ProgramStep::Nest(nest) => !decides_on_rounding(nest, rounded),
        ProgramStep::Scatter(indexed) => indexed.count == 1,
        ProgramStep::Rows(step) => step.inputs.iter().all(|(input, _)| !rounded[input.buffer]),
        ProgramStep::Gather(_) | ProgramStep::Open(_) | ProgramStep::Close(_) => true,
        _ => step.is_control(),
    };
    let whole = || {
        [Split::Alone(0)]
            .into_iter()
            .chain(may_repeat.then_some(Split::Repeated))
    };
    let along = || {
        let plain = cuts.iter().filter(|cut| !is_summed(step, cut.axis));
        plain.copied().map(Split::Along)
    };
    let mut choices: Vec<Choice> = whole().chain(along()).map(Choice::from).collect();
    for &cut in cuts.iter().filter(|cut| is_summed(step, cut.axis)) {
        let after = whole().chain(along().take(MOST_CUTS_AFTER_A_SUM));
        choices.extend(after.map(|split| Choice {
            sum: Some(cut),
            split,
        }));
    }
    choices
}

/// Under stochastic rounding, the cores' copies of a repeated float differ in their last bit. An
/// integer that is made from one may steer a loop or pick a row, so it is made only once.
fn decides_on_rounding(nest: &Nest, rounded: &PerBuffer<bool>) -> bool {
    nest.stores.iter().any(|store| !store.to.element.is_float())
        && (rounds(nest) || nest.loads().any(|load| rounded[load.buffer]))
}

fn rounds(nest: &Nest) -> bool {
    let mut computed = nest.nodes.iter().filter(|node| !node.operands.is_empty());
    computed.any(|node| node.element.is_float() && node.element.bytes() < 4)
}

/// For each buffer, whether it may hold floats that depend on a rounding to under 32 bits. One that
/// is written twice may carry such a float round a loop.
pub fn rounded(program: &Program) -> PerBuffer<bool> {
    let mut rounded: PerBuffer<bool> = index_vec![false; program.buffers.len()];
    let mut is_written = rounded.clone();
    for step in &program.steps {
        step.for_each_access(|access, writes| {
            let again = writes && std::mem::replace(&mut is_written[access.buffer], true);
            rounded[access.buffer] |= again && access.element.is_float();
        });
    }
    for step in &program.steps {
        let mut is_rounded = matches!(step, ProgramStep::Nest(nest) if rounds(nest));
        step.for_each_access(|access, writes| is_rounded |= !writes && rounded[access.buffer]);
        step.for_each_access(|access, writes| {
            let is_window = program.buffers[access.buffer].home == Home::Window;
            rounded[access.buffer] |=
                writes && is_rounded && (is_window || access.element.is_float());
        });
    }
    rounded
}
