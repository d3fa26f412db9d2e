//! Writes the loop that does the work of a run.
//!
//! An access of the body stands for one in each round. Those that have the same buffers in all
//! rounds, and move alike in them, are a family. A family stays as it is if it never moves, takes
//! the first round's buffer if each round has a temporary of its own, and otherwise gets a window:
//! one for the whole round if it can, and else one [for each access](super::shifted).

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use opentrn_backend::ir::Op;
use rustc_hash::FxHashMap;

use super::find::{Run, Survey};
use super::masks::remade;
use super::shifted::Shifts;
use crate::nest::{Access, Buffer, Home, Nest, NestBufferId, Opening, Place, Program, ProgramStep};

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

/// In bytes. It starts at a whole word, so that each type is aligned in a window on it.
fn span(nest: &Nest, access: &Access) -> Range<i64> {
    let width = access.element.bytes() as i64;
    let mut span = access.at.offset * width..(access.at.offset + 1) * width;
    for (axis, stride) in nest.axes.iter().zip(&access.at.strides) {
        let reach = (axis.size as i64 - 1) * stride * width;
        span = span.start + reach.min(0)..span.end + reach.max(0);
    }
    span.start / 4 * 4..span.end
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

/// Takes out the families that move within one buffer which is also written, and reached by another
/// family or anywhere. One that does not move takes their place.
fn take_shifted(families: &mut BTreeMap<Course, Family>) -> BTreeSet<Course> {
    let only_buffer = |course: &Course| {
        let first = course[0].0;
        course.iter().all(|place| place.0 == first).then_some(first)
    };
    // For each buffer: whether it is written, and its families, with two for one that needs it all.
    let mut uses: FxHashMap<NestBufferId, (bool, usize)> = FxHashMap::default();
    for (course, family) in &*families {
        if let Some(buffer) = only_buffer(course) {
            let (is_written, count) = uses.entry(buffer).or_default();
            *is_written |= family.is_written;
            *count += 1 + usize::from(family.needs_whole);
        }
    }
    let is_shifted = |course: &&Course| {
        only_buffer(course).is_some_and(|buffer| matches!(uses[&buffer], (true, 2..)))
            && course.iter().any(|&(_, moved)| moved != 0)
    };
    let shifted: BTreeSet<Course> = families.keys().filter(is_shifted).cloned().collect();
    for course in &shifted {
        families.remove(course);
        let still = vec![(course[0].0, 0); course.len()];
        families.entry(still).or_default().is_written = true;
    }
    shifted
}

/// Adds a step to the body, with what moves its accesses that have shifted courses.
fn shift(
    program: &mut Program,
    shifts: &mut Shifts,
    mut step: ProgramStep,
    courses: &[Option<&Course>],
    body: &mut Vec<ProgramStep>,
) -> Option<()> {
    let moved = |course: &Course| Vec::from_iter(course.iter().map(|&(_, moved)| moved));
    let mut close = None;
    match (&mut step, courses.iter().flatten().next()) {
        (_, None) | (ProgramStep::Close(_), _) => {}
        (ProgramStep::Open(opening), Some(course)) => {
            (opening.under()[0].buffer == course[0].0).then_some(())?;
            body.push(shifts.displace(program, opening, &moved(course))?);
        }
        (ProgramStep::Nest(nest), _) if nest.axes.iter().all(|axis| axis.slide.is_none()) => {
            let spans = Vec::from_iter(nest.accesses().map(|access| span(nest, access)));
            let buffers = Vec::from_iter(nest.accesses().map(|access| access.buffer));
            let stores = nest.stores.len();
            for (slot, access) in nest.accesses_mut().enumerate() {
                let Some(course) = courses[slot] else {
                    continue;
                };
                // Nothing else may reach the memory of a window that is written.
                let is_written = buffers[..stores].contains(&access.buffer);
                let sharers = buffers.iter().filter(|&&other| other == access.buffer);
                (!is_written || sharers.count() == 1 && close.is_none()).then_some(())?;
                let opening =
                    shifts.window(program, access, spans[slot].clone(), &moved(course))?;
                let opening = Box::new(Opening {
                    is_written,
                    ..opening
                });
                close = close.or(is_written.then(|| ProgramStep::Close(opening.clone())));
                body.push(ProgramStep::Open(opening));
            }
        }
        _ => return None,
    }
    body.push(step);
    body.extend(close);
    Some(())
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

/// The loop. `None` if the rounds differ in a way that windows cannot make up for.
pub fn rolled(program: &mut Program, survey: &Survey, run: Run) -> Option<Vec<ProgramStep>> {
    let (courses, mut families) = families(program, run)?;
    let shifted = take_shifted(&mut families);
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
            Some(span) if !family.needs_whole => span.clone(),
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

    let mut body = masks;
    let mut shifts = Shifts::default();
    let mut courses = courses.iter();
    for at in run.round(0) {
        let mut step = program.steps[at].clone();
        let mut own = Vec::new();
        step.for_each_access_mut(|access| {
            let course = courses.next().expect("a course for each access");
            own.push(shifted.get(course));
            if let Some(&(buffer, start)) = replacements.get(course) {
                access.buffer = buffer;
                access.at.offset -= start / access.element.bytes() as i64;
            }
        });
        shift(program, &mut shifts, step, &own, &mut body)?;
    }

    // What one round writes, a later one may read through another window.
    openings.extend(shifts.openings);
    openings.sort_by_key(|opening| !opening.is_written);
    let opens = openings
        .iter()
        .map(|it| ProgramStep::Open(it.clone().into()));
    let written = openings.iter().filter(|opening| opening.is_written);
    let closes = written.map(|it| ProgramStep::Close(it.clone().into()));
    let head = [ProgramStep::Loop, ProgramStep::Rounds(run.rounds as u32)];
    let steps = head.into_iter().chain(opens).chain(body).chain(closes);
    Some(steps.chain([ProgramStep::End]).collect())
}
