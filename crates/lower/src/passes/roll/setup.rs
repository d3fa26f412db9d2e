//! The first layer of a model often makes what all of them use, such as a mask or the angles of the
//! positions, since equal operations are made once. With those steps moved before it, it is a round
//! like the others.

use rustc_hash::FxHashSet;

use super::find::Repetition;
use crate::nest::{NestBufferId, Program, ProgramStep};

/// So many periods before a repetition are searched. The first holds what is left of the first
/// layer.
const PERIODS_SEARCHED: usize = 4;

fn buffers(steps: &[ProgramStep]) -> FxHashSet<NestBufferId> {
    let mut buffers = FxHashSet::default();
    for step in steps {
        step.for_each_access(|access, _| _ = buffers.insert(access.buffer));
    }
    buffers
}

/// A new order for the steps just before a repetition, from `earliest` at most, in which those that
/// all its periods need come first. `None` if there is no other.
pub fn first(program: &Program, earliest: usize, repetition: &Repetition) -> Option<Vec<usize>> {
    let &Repetition { ref steps, period } = repetition;
    let first = buffers(&program.steps[steps.start..steps.start + period]);
    let mut reached = buffers(&program.steps[steps.end - period..steps.end]);
    reached.retain(|buffer| first.contains(buffer));

    let mut written = FxHashSet::default();
    let mut shared = Vec::new();
    let mut own = Vec::new();
    let earliest = earliest.max(steps.start.saturating_sub(PERIODS_SEARCHED * period));
    for at in (earliest..steps.start).rev() {
        let step = &program.steps[at];
        let mut is_needed = false;
        step.for_each_access(|access, writes| {
            is_needed |= if writes { &reached } else { &written }.contains(&access.buffer);
        });
        let can_move = matches!(step, ProgramStep::Nest(_) | ProgramStep::Gather(_));
        if step.is_control() || is_needed && !can_move {
            break;
        }
        if is_needed {
            step.for_each_access(|access, writes| {
                reached.insert(access.buffer);
                written.extend(writes.then_some(access.buffer));
            });
        }
        if is_needed { &mut shared } else { &mut own }.push(at);
    }
    let order = Vec::from_iter(own.into_iter().chain(shared).rev());
    // Windows that are only read have no `close` yet, which would show their readers.
    let is_under_a_window = |step: &ProgramStep| match step {
        ProgramStep::Open(opening) => written.contains(&opening.under()[0].buffer),
        _ => false,
    };
    let is_safe = !program.steps[..steps.start].iter().any(is_under_a_window);
    (is_safe && !order.is_sorted()).then_some(order)
}
