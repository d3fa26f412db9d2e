//! Writes the loop that does the work of a run.
//!
//! An access of the body stands for one in each round. Those that have the same buffers in all
//! rounds, and move alike in them, are a family. A family stays as it is if it never moves, takes the
//! first round's buffer if each round has a temporary of its own, and otherwise gets a window.

use std::collections::BTreeMap;
use std::ops::Range;

use opentrn_backend::ir::Op;
use opentrn_hlo::BinaryOp;
use rustc_hash::FxHashMap;

use super::find::{Run, Survey};
use crate::nest::{
    Access, Buffer, Home, Nest, NestBufferId, NodeOp, Opening, Place, Program, ProgramStep,
};

/// The most nests of a mask that is made again in each round. An additive causal one has four.
const MOST_REMADE_NESTS: usize = 8;

/// For each round: the buffer, and how many bytes further on than in the first it is reached.
type Course = Vec<(NestBufferId, i64)>;

#[derive(Default)]
struct Family {
    is_written: bool,
    /// What the first round reaches, in bytes.
    span: Option<Range<i64>>,
    /// Whether a step may reach any byte of the buffer.
    needs_whole: bool,
    /// Whether a step cannot reach it through a window.
    needs_own_buffer: bool,
}

/// What an access of the first round becomes: this buffer, from so many bytes earlier.
type Replacement = (NestBufferId, i64);

fn span(nest: &Nest, access: &Access) -> Range<i64> {
    let width = access.element.bytes() as i64;
    let mut span = access.at.offset * width..(access.at.offset + 1) * width;
    for (axis, stride) in nest.axes.iter().zip(&access.at.strides) {
        let reach = (axis.size as i64 - 1) * stride * width;
        span = span.start + reach.min(0)..span.end + reach.max(0);
    }
    span
}

/// Whether only transfers reach the step's buffers.
fn takes_windows(step: &ProgramStep) -> bool {
    match step {
        ProgramStep::Rank(_) | ProgramStep::Operator(_) => false,
        ProgramStep::Kernel(call) => {
            let kernels = std::iter::once(&call.kernel).chain(&call.partner);
            kernels.flat_map(|kernel| &kernel.statements).all(|it| {
                let exchanges = matches!(&it.op, Op::CoreBarrier { data, .. } if !data.is_empty());
                !it.op.involves_ranks() && !exchanges && !matches!(it.op, Op::Operator { .. })
            })
        }
        _ => true,
    }
}

/// The accesses of a step in the order in which they can be changed.
fn accesses(step: &ProgramStep) -> Vec<Access> {
    let mut all = Vec::new();
    (step.clone()).for_each_access_mut(|access| all.push(access.clone()));
    all
}

/// The course of each access of each step of a round, and their families.
fn families(program: &Program, run: Run) -> Option<(Vec<Course>, BTreeMap<Course, Family>)> {
    let mut courses = Vec::new();
    let mut families: BTreeMap<Course, Family> = BTreeMap::new();
    for at in run.round(0) {
        let step = &program.steps[at];
        // Only the outermost loop has places for its rounds.
        if matches!(step, ProgramStep::Open(it) if matches!(it.place, Place::ByRound(_))) {
            return None;
        }
        let each = (0..run.rounds).map(|round| accesses(&program.steps[at + round * run.length]));
        let each: Vec<Vec<Access>> = each.collect();
        let mut written = Vec::new();
        step.for_each_access(|access, writes| written.extend(writes.then(|| access.clone())));
        let takes_windows = takes_windows(step);
        for (slot, first) in each[0].iter().enumerate() {
            let width = first.element.bytes() as i64;
            let place = |all: &Vec<Access>| {
                let moved = all[slot].at.offset - first.at.offset;
                (all[slot].buffer, moved * width)
            };
            let course: Course = each.iter().map(place).collect();
            let family = families.entry(course.clone()).or_default();
            family.is_written |= written.contains(first);
            family.needs_own_buffer |= !takes_windows;
            match step {
                ProgramStep::Nest(nest) if nest.axes.iter().all(|axis| axis.slide.is_none()) => {
                    let own = span(nest, first);
                    let all = family.span.get_or_insert(own.clone());
                    *all = all.start.min(own.start)..all.end.max(own.end);
                }
                _ => family.needs_whole = true,
            }
            courses.push(course);
        }
    }
    Some((courses, families))
}

/// Whether no round writes a buffer that it also reaches by another course.
fn are_apart(families: &BTreeMap<Course, Family>, rounds: usize) -> bool {
    (0..rounds).all(|round| {
        let mut seen = FxHashMap::default();
        families.iter().all(|(course, family)| {
            let before = seen.insert(course[round].0, family.is_written);
            before.is_none_or(|is_written| !is_written && !family.is_written)
        })
    })
}

/// Gives the temporaries that only windows reach the memory of those whose last round has passed.
/// What passes from each layer to the next then takes two buffers.
fn reuse(program: &Program, survey: &Survey, run: Run, openings: &mut [Opening]) {
    let steps = run.steps();
    let round_of = |at: usize| (at - steps.start) / run.length;
    let mut names = FxHashMap::default();
    // By their size: buffers, and the last round that needs each.
    let mut taken: FxHashMap<usize, Vec<(NestBufferId, usize)>> = FxHashMap::default();
    for round in 0..run.rounds {
        for opening in openings.iter_mut() {
            let Place::ByRound(starts) = &mut opening.place else {
                continue;
            };
            let buffer = starts[round].buffer;
            let Buffer { home, bytes } = &program.buffers[buffer];
            let life = &survey.lives[buffer];
            if *home != Home::Temporary || life.start < steps.start || life.end > steps.end {
                continue;
            }
            starts[round].buffer = *names.entry(buffer).or_insert_with(|| {
                let same_size = taken.entry(*bytes).or_default();
                let free = same_size.iter().position(|&(_, last)| last < round);
                let name = free.map_or(buffer, |free| same_size.swap_remove(free).0);
                same_size.push((name, round_of(life.end - 1)));
                name
            });
        }
    }
}

/// Makes a buffer again if it follows from indices by a few cheap nests, so that its users see how.
/// Returns the new one, after adding its nests to `nests`.
fn remade(
    program: &mut Program,
    survey: &Survey,
    buffer: NestBufferId,
    nests: &mut Vec<ProgramStep>,
) -> Option<NestBufferId> {
    let life = survey.lives[buffer].clone();
    let ProgramStep::Nest(mut nest) = program.steps[life.start].clone() else {
        return None;
    };
    let is_cheap = nest.nodes.iter().all(|node| {
        use NodeOp::*;
        !matches!(
            node.op,
            Unary(_) | Reduce(_) | Product(_) | Binary(BinaryOp::Divide)
        )
    });
    let is_temporary = program.buffers[buffer].home == Home::Temporary;
    (is_cheap && is_temporary && nest.stores.len() == 1).then_some(())?;
    nests.push(ProgramStep::End);
    (nests.len() <= MOST_REMADE_NESTS).then_some(())?;
    let place = nests.len() - 1;
    let mut writes = 0;
    for step in &program.steps[life] {
        step.for_each_access(|access, is_write| {
            writes += usize::from(is_write && access.buffer == buffer)
        });
    }
    (writes == 1).then_some(())?;
    let copy = program.buffers.push(program.buffers[buffer].clone());
    for access in nest.accesses_mut() {
        access.buffer = match access.buffer {
            own if own == buffer => copy,
            other => remade(program, survey, other, nests)?,
        };
    }
    nests[place] = ProgramStep::Nest(nest);
    Some(copy)
}

/// The loop. `None` if the rounds differ in a way that windows cannot make up for.
pub fn rolled(program: &mut Program, survey: &Survey, run: Run) -> Option<Vec<ProgramStep>> {
    let (courses, families) = families(program, run)?;
    are_apart(&families, run.rounds).then_some(())?;
    let mut replacements: BTreeMap<&Course, Replacement> = BTreeMap::new();
    let mut openings = Vec::new();
    let mut masks = Vec::new();
    for (course, family) in &families {
        let first = course[0].0;
        let Buffer { bytes, .. } = program.buffers[first];
        let stays = |&(buffer, moved): &(NestBufferId, i64)| {
            moved == 0 && program.buffers[buffer].bytes == bytes
        };
        let is_own = |(round, &(buffer, _)): (usize, &(NestBufferId, i64))| {
            let steps = run.round(round);
            let life = &survey.lives[buffer];
            matches!(program.buffers[buffer].home, Home::Temporary | Home::Window)
                && steps.start <= life.start
                && life.end <= steps.end
        };
        let is_whole = course.iter().all(stays);
        if is_whole && course.iter().enumerate().all(is_own) {
            continue;
        }
        if course.iter().all(|&place| place == (first, 0)) {
            let mut nests = Vec::new();
            if let Some(copy) = remade(program, survey, first, &mut nests) {
                masks.extend(nests.into_iter().rev());
                replacements.insert(course, (copy, 0));
            }
            continue;
        }
        let is_window =
            |&(buffer, _): &(NestBufferId, i64)| program.buffers[buffer].home == Home::Window;
        let span = match &family.span {
            _ if family.needs_own_buffer || course.iter().any(is_window) => return None,
            _ if is_whole => 0..bytes as i64,
            // Each type is aligned in the window as it is in the buffer.
            Some(span) if !family.needs_whole => span.start / 4 * 4..span.end,
            _ => return None,
        };
        let start = |&(buffer, moved): &(NestBufferId, i64)| {
            (span.start + moved >= 0).then(|| Access::byte(buffer, span.start + moved))
        };
        let place = Place::ByRound(course.iter().map(start).collect::<Option<_>>()?);
        let window = program.buffers.push(Buffer {
            home: Home::Window,
            bytes: (span.end - span.start) as usize,
        });
        openings.push(Opening::new(window, place, family.is_written));
        replacements.insert(course, (window, span.start));
    }
    reuse(program, survey, run, &mut openings);

    // What one round writes, a later one may read through another window.
    openings.sort_by_key(|opening| !opening.is_written);
    let mut steps = vec![ProgramStep::Loop, ProgramStep::Rounds(run.rounds as u32)];
    steps.extend(
        openings
            .iter()
            .map(|it| ProgramStep::Open(it.clone().into())),
    );
    steps.extend(masks);
    let mut courses = courses.iter();
    for mut step in program.steps[run.round(0)].iter().cloned() {
        step.for_each_access_mut(|access| {
            let replacement = courses.next().and_then(|course| replacements.get(course));
            if let Some(&(buffer, start)) = replacement {
                access.buffer = buffer;
                access.at.offset -= start / access.element.bytes() as i64;
            }
        });
        steps.push(step);
    }
    let written = openings.into_iter().filter(|opening| opening.is_written);
    steps.extend(written.map(|opening| ProgramStep::Close(opening.into())));
    steps.push(ProgramStep::End);
    Some(steps)
}
