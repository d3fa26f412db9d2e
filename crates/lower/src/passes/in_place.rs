//! Removes whole-buffer copies, by computing the source where the copy would have put it.
//!
//! The builder copies before every update, and into every output and loop variable, so that it
//! never has to think of who else reads a buffer. This pass takes back each copy that nobody could
//! have noticed.

use std::collections::BTreeSet;

use crate::nest::{Access, Home, NestBufferId, PerBuffer, Program, ProgramStep};

#[derive(Default)]
struct Uses {
    steps: BTreeSet<usize>,
    last_write: usize,
}

pub fn run(program: &mut Program) {
    let mut uses: PerBuffer<Uses> = program.buffers.iter().map(|_| Uses::default()).collect();
    for (at, step) in program.steps.iter().enumerate() {
        step.for_each_access(|access, writes| {
            let uses = &mut uses[access.buffer];
            uses.steps.insert(at);
            uses.last_write = if writes { at } else { uses.last_write };
        });
    }
    let blocks = blocks(&program.steps);
    let mut names: PerBuffer<NestBufferId> = uses.indices().collect();
    let mut removed = vec![false; program.steps.len()];
    for at in (0..program.steps.len()).rev() {
        let Some((from, to)) = whole_copy(program, at) else {
            continue;
        };
        let from = resolve(&names, from);
        let to = resolve(&names, to);
        if from != to {
            let Some(&first) = uses[from].steps.first() else {
                continue;
            };
            let read_later = uses[from].steps.last() > Some(&at);
            let overwrites = |step: usize| {
                step == first && overwrites_safely(&program.steps[step], from, to, &names)
            };
            if program.buffers[from].home != Home::Temporary
                || blocks[first] != blocks[at]
                || read_later && uses[from].last_write.max(uses[to].last_write) > at
                || !uses[to].steps.range(first..at).copied().all(overwrites)
            {
                continue;
            }
            names[from] = to;
            let moved = std::mem::take(&mut uses[from]);
            uses[to].steps.extend(moved.steps);
        }
        removed[at] = true;
    }
    let mut removed = removed.into_iter();
    program.steps.retain(|_| removed.next() != Some(true));
    program
        .steps
        .iter_mut()
        .for_each(|step| step.rename_buffers(|buffer| resolve(&names, buffer)));
}

fn resolve(names: &PerBuffer<NestBufferId>, mut buffer: NestBufferId) -> NestBufferId {
    while names[buffer] != buffer {
        buffer = names[buffer];
    }
    buffer
}

/// For each step, a number that it shares with the steps that always run with it.
fn blocks(steps: &[ProgramStep]) -> Vec<usize> {
    let mut outer = Vec::new();
    let mut block = 0;
    let number = |(at, step): (usize, &ProgramStep)| {
        match step {
            ProgramStep::Loop | ProgramStep::If(_) => {
                outer.push(std::mem::replace(&mut block, at + 1))
            }
            ProgramStep::While(_) | ProgramStep::Else => block = at + 1,
            ProgramStep::End => block = outer.pop().unwrap_or(0),
            _ => {}
        }
        block
    };
    steps.iter().enumerate().map(number).collect()
}

fn whole_copy(program: &Program, at: usize) -> Option<(NestBufferId, NestBufferId)> {
    let ProgramStep::Nest(nest) = &program.steps[at] else {
        return None;
    };
    let (from, to) = nest.as_copy()?;
    let whole = |access: &Access| {
        nest.extent(|_| true) * access.element.bytes() == program.buffers[access.buffer].bytes
    };
    (from.at == to.at && whole(from) && whole(to)).then_some((from.buffer, to.buffer))
}

/// Whether `step`, which writes `from` and reads `to`, would do the same if the two were one
/// buffer.
fn overwrites_safely(
    step: &ProgramStep,
    from: NestBufferId,
    to: NestBufferId,
    names: &PerBuffer<NestBufferId>,
) -> bool {
    let mut step = step.clone();
    step.rename_buffers(|buffer| {
        Some(resolve(names, buffer))
            .filter(|&buffer| buffer != from)
            .unwrap_or(to)
    });
    matches!(step, ProgramStep::Nest(nest) if nest.updates_safely())
}
