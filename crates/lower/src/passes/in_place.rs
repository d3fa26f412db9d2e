//! Removes whole-buffer copies, by making one buffer of their two.
//!
//! The builder copies before every update, and into every output, loop variable and result of a
//! branch, so that it never has to think of who else reads a buffer. This pass coalesces as
//! Chaitin's register allocator does, from the innermost loops outwards. Two buffers can be one
//! unless either is written while the other is alive, by anything but a copy of the other. So
//! wherever several members of a class are alive, they hold the same bytes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::close::readings;
use super::flow::Flow;
use crate::nest::{Access, Home, NestBufferId, PerBuffer, Place, Program, ProgramStep};

/// Buffers that have become one.
#[derive(Default)]
struct Class {
    /// The steps after which it is alive: the end of each range, by its start. None overlap.
    alive: BTreeMap<usize, usize>,
    /// The steps that reach it, and those of them that write it.
    uses: BTreeSet<usize>,
    writes: BTreeSet<usize>,
}

impl Class {
    fn is_alive_after(&self, at: usize) -> bool {
        let range = self.alive.range(..=at).next_back();
        range.is_some_and(|(_, &end)| at < end)
    }

    fn keep_alive(&mut self, Range { mut start, mut end }: Range<usize>) {
        while let Some((&first, &last)) = self.alive.range(..=end).next_back()
            && last >= start
        {
            self.alive.remove(&first);
            start = start.min(first);
            end = end.max(last);
        }
        self.alive.insert(start, end);
    }

    /// How long it takes to go through.
    fn size(&self) -> usize {
        self.alive.len() + self.uses.len()
    }
}

struct Coalescer<'a> {
    program: &'a Program,
    /// For each step that copies all of one buffer to another, those two.
    copies: BTreeMap<usize, [NestBufferId; 2]>,
    /// For each window that is only read, the buffer under it.
    under: FxHashMap<NestBufferId, NestBufferId>,
    /// Each buffer leads to its class's name: the result among its members, if it has one.
    names: PerBuffer<NestBufferId>,
    classes: FxHashMap<NestBufferId, Class>,
}

pub fn run(program: &mut Program) {
    let flow = Flow::of(&program.steps);
    let mut coalescer = Coalescer::new(program, &flow);
    let mut copies = Vec::from_iter(coalescer.copies.clone());
    copies.sort_by_key(|&(at, _)| Reverse((flow.loops_around(at), at)));
    for &(_, buffers) in &copies {
        coalescer.coalesce(buffers);
    }
    let names: PerBuffer<NestBufferId> = (program.buffers.indices())
        .map(|buffer| coalescer.name(buffer))
        .collect();
    let is_removed =
        |&(at, [from, to]): &(usize, [NestBufferId; 2])| (names[from] == names[to]).then_some(at);
    let removed: FxHashSet<usize> = copies.iter().filter_map(is_removed).collect();
    let mut positions = 0..;
    (program.steps).retain(|_| positions.next().is_some_and(|at| !removed.contains(&at)));
    for step in &mut program.steps {
        step.rename_buffers(|buffer| names[buffer]);
    }
}

/// Whether a step stores to every byte of the buffer of this access.
fn covers(program: &Program, step: &ProgramStep, access: &Access) -> bool {
    let bytes = program.buffers[access.buffer].bytes;
    let width = access.element.bytes();
    matches!(step, ProgramStep::Nest(nest) if nest.reach(&access.at) * width == bytes)
}

/// The copies that could go: those between buffers that are free to be others.
fn whole_copies(program: &Program) -> BTreeMap<usize, [NestBufferId; 2]> {
    let mut indices = FxHashSet::default();
    for step in &program.steps {
        if let ProgramStep::Open(opening) = step
            && let Place::Displaced { index, .. } = &opening.place
        {
            indices.insert(index.buffer);
        }
    }
    let copy = |(at, step): (usize, &ProgramStep)| {
        let ProgramStep::Nest(nest) = step else {
            return None;
        };
        let (from, to) = nest.as_copy()?;
        let is_free = |access: &Access| {
            let home = &program.buffers[access.buffer].home;
            matches!(home, Home::Temporary | Home::Output(_) | Home::Aliased(_))
                && covers(program, step, access)
                && !indices.contains(&access.buffer)
        };
        (from.at == to.at && is_free(from) && is_free(to)).then_some((at, [from.buffer, to.buffer]))
    };
    program.steps.iter().enumerate().filter_map(copy).collect()
}

impl<'a> Coalescer<'a> {
    fn new(program: &'a Program, flow: &Flow) -> Self {
        let copies = whole_copies(program);
        let copied = copies.values().flatten();
        // For each buffer of a copy: its class, the steps that need it, and those that replace it.
        let mut found: FxHashMap<NestBufferId, (Class, Vec<usize>, Vec<usize>)> =
            copied.map(|&buffer| (buffer, Default::default())).collect();
        let mut under = FxHashMap::default();
        for (window, reading) in readings(program, flow) {
            let buffer = reading.opening.under()[0].buffer;
            under.insert(window, buffer);
            if let Some((_, reads, _)) = found.get_mut(&buffer) {
                reads.push(reading.needed_before);
            }
        }
        for (at, step) in program.steps.iter().enumerate() {
            step.for_each_access(|access, is_write| {
                let below = under.get(&access.buffer);
                let buffer = *below.unwrap_or(&access.buffer);
                let Some((class, reads, kills)) = found.get_mut(&buffer) else {
                    return;
                };
                class.uses.insert(at);
                if !is_write || below.is_some() {
                    return reads.push(at);
                }
                // A buffer that is put together from parts has nothing before the first.
                let is_first = class.writes.is_empty()
                    && !matches!(program.buffers[buffer].home, Home::Aliased(_));
                kills.extend((is_first || covers(program, step, access)).then_some(at));
                class.writes.insert(at);
            });
        }
        let class =
            |(buffer, (mut class, mut reads, kills)): (NestBufferId, (Class, Vec<_>, Vec<_>))| {
                let home = &program.buffers[buffer].home;
                reads.extend(home.is_result().then_some(program.steps.len()));
                let alive = flow.alive(&reads, &kills).into_iter();
                (alive.filter(|range| !range.is_empty())).for_each(|range| class.keep_alive(range));
                (buffer, class)
            };
        Coalescer {
            program,
            copies,
            under,
            names: program.buffers.indices().collect(),
            classes: found.into_iter().map(class).collect(),
        }
    }

    fn name(&self, mut buffer: NestBufferId) -> NestBufferId {
        while self.names[buffer] != buffer {
            buffer = self.names[buffer];
        }
        buffer
    }

    fn coalesce(&mut self, buffers: [NestBufferId; 2]) {
        let mut pair = buffers.map(|buffer| self.name(buffer));
        pair.sort_by_key(|name| self.classes[name].size());
        let is_result = pair.map(|name| self.program.buffers[name].home.is_result());
        if pair[0] == pair[1] || is_result == [true; 2] || self.interfere(pair) {
            return;
        }
        let [small, mut large] = pair.map(|name| self.classes.remove(&name).unwrap_or_default());
        for &at in &small.uses {
            if self.is_copy_between(at, pair) {
                large.uses.remove(&at);
                large.writes.remove(&at);
            } else {
                large.uses.insert(at);
                large.writes.extend(small.writes.get(&at));
            }
        }
        (small.alive.into_iter()).for_each(|(start, end)| large.keep_alive(start..end));
        let name = pair[usize::from(!is_result[0])];
        pair.into_iter()
            .for_each(|member| self.names[member] = name);
        self.classes.insert(name, large);
    }

    fn is_copy_between(&self, at: usize, [a, b]: [NestBufferId; 2]) -> bool {
        let ends = self.copies.get(&at);
        let ends = ends.map(|ends| ends.map(|buffer| self.name(buffer)));
        ends == Some([a, b]) || ends == Some([b, a])
    }

    /// The smaller class comes first.
    fn interfere(&self, pair: [NestBufferId; 2]) -> bool {
        let [small, large] = pair.map(|name| &self.classes[&name]);
        let own = small.writes.iter().filter(|&&at| large.is_alive_after(at));
        let alive = small.alive.iter();
        let others = alive.flat_map(|(&start, &end)| large.writes.range(start..end));
        let common = small.uses.iter().filter(|at| large.uses.contains(at));
        let overwriting = common.filter(|&&at| {
            let writes = small.writes.contains(&at) || large.writes.contains(&at);
            writes && !self.overwrites_safely(at, pair)
        });
        let mut suspects = own.chain(others).chain(overwriting);
        suspects.any(|&at| !self.is_copy_between(at, pair))
    }

    /// Whether a step that reaches both classes would do the same if they were one buffer.
    fn overwrites_safely(&self, at: usize, pair: [NestBufferId; 2]) -> bool {
        let mut step = self.program.steps[at].clone();
        let mut through_window = false;
        step.for_each_access_mut(|access| {
            let below = self.under.get(&access.buffer);
            through_window |= below.is_some_and(|&buffer| pair.contains(&self.name(buffer)));
            let name = self.name(access.buffer);
            access.buffer = if name == pair[1] { pair[0] } else { name };
        });
        !through_window && matches!(step, ProgramStep::Nest(nest) if nest.updates_safely())
    }
}
