//! Closes the windows that are only read, as late as can be.
//!
//! A `close` keeps the window's readers from fusing with what follows it. So it waits until the
//! memory under the window is written, or until the straight run of steps ends.

use rustc_hash::FxHashMap;

use super::flow::Flow;
use crate::nest::{Home, NestBufferId, Opening, Program, ProgramStep};

/// A window that is only read, on memory that can be written.
pub struct Reading<'a> {
    pub opening: &'a Opening,
    pub opened: usize,
    /// The step before which it is needed for the last time, in the construct that opens it.
    pub needed_before: usize,
    /// The first step that can follow its `close`.
    free_from: usize,
}

/// Those that have no `close` yet.
pub fn readings<'a>(program: &'a Program, flow: &Flow) -> FxHashMap<NestBufferId, Reading<'a>> {
    let mut readings: FxHashMap<NestBufferId, Reading> = FxHashMap::default();
    let is_fixed = |buffer: NestBufferId| {
        matches!(
            program.buffers[buffer].home,
            Home::Input(_) | Home::Constant(_)
        )
    };
    for (at, step) in program.steps.iter().enumerate() {
        if let ProgramStep::Close(opening) = step {
            readings.remove(&opening.window.buffer);
        }
        step.for_each_access(|access, _| {
            if let Some(reading) = readings.get_mut(&access.buffer) {
                let end = flow.end_around(at, reading.opened);
                reading.needed_before = end.map_or(at, |end| end + 1);
                reading.free_from = end.unwrap_or(at) + 1;
            }
        });
        if let ProgramStep::Open(opening) = step
            && !opening.is_written
            && !opening.under().iter().all(|start| is_fixed(start.buffer))
        {
            let reading = Reading {
                opening,
                opened: at,
                needed_before: at,
                free_from: at + 1,
            };
            readings.insert(opening.window.buffer, reading);
        }
    }
    readings
}

pub fn run(program: &mut Program) {
    let is_open = |step: &ProgramStep| matches!(step, ProgramStep::Open(_));
    if !program.steps.iter().any(is_open) {
        return;
    }
    let steps = &program.steps;
    let flow = Flow::of(steps);
    let mut controls = Vec::new();
    let mut writes: FxHashMap<NestBufferId, Vec<usize>> = FxHashMap::default();
    for (at, step) in steps.iter().enumerate() {
        controls.extend(step.is_control().then_some(at));
        step.for_each_access(|access, is_write| {
            if is_write {
                writes.entry(access.buffer).or_default().push(at);
            }
        });
    }
    let close = |reading: Reading| {
        let next = |all: &[usize]| {
            let first = all.partition_point(|&at| at < reading.free_from);
            all.get(first).copied().unwrap_or(steps.len())
        };
        let under = reading.opening.under().iter();
        let written = under.filter_map(|start| Some(next(writes.get(&start.buffer)?)));
        let before = written.fold(next(&controls), usize::min);
        (before, reading.opened, reading.opening.clone())
    };
    let mut closes: Vec<_> = readings(program, &flow).into_values().map(close).collect();
    // The last is taken first, so a window on another one closes before that.
    closes.sort_unstable_by_key(|&(before, opened, _)| (std::cmp::Reverse(before), opened));
    let steps = std::mem::take(&mut program.steps).into_iter();
    for (at, step) in steps.map(Some).chain([None]).enumerate() {
        while let Some((.., opening)) = closes.pop_if(|(before, ..)| *before == at) {
            program.steps.push(ProgramStep::Close(opening.into()));
        }
        program.steps.extend(step);
    }
}
