//! Where each buffer is mentioned, and for how long it needs its memory.
//!
//! Control flow is structured, so a lifetime is one interval of the program's order. It runs from
//! the buffer's first mention to its last, widened to the whole of a construct (a `loop` or an
//! `if`) in three cases:
//!
//! - the construct holds only one of the two;
//! - it is an `if`, and they are in different arms;
//! - it is a loop that holds both, but the buffer was declared before it.
//!
//! The buffers that are an argument's places count as mentioned at both ends of its loop.
//!
//! So a buffer that is alive at the `else` or the `end` of a construct is alive at its start too,
//! and two buffers whose intervals are apart can share memory on every path.

use std::collections::BTreeMap;

use index_vec::{IndexVec, index_vec};

use crate::ir::*;
use crate::program::{KernelProgram, Position};

index_vec::define_index_type! {
    pub(crate) struct ConstructId = u32;
}

index_vec::define_index_type! {
    /// Counts the straight runs of statements, between one control statement and the next.
    pub(crate) struct BlockId = u32;
    DEFAULT = BlockId::new(0);
}

/// Stands for no mention.
pub(crate) const NEVER: Position = Position::from_raw_unchecked(u32::MAX);

/// Both ends are included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Interval {
    pub first: Position,
    pub last: Position,
}

impl Interval {
    pub fn contains(self, position: Position) -> bool {
        self.first <= position && position <= self.last
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Construct {
    pub open: Position,
    /// That of its `else`, or [`NEVER`].
    otherwise: Position,
    pub close: Position,
    /// For a loop, how many open before it.
    loop_number: Option<u32>,
    parent: Option<ConstructId>,
}

impl Construct {
    /// The condition of an `if` is read outside it.
    pub fn holds(&self, position: Position) -> bool {
        self.open < position && position <= self.close
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ControlPoint {
    pub position: Position,
    pub construct: ConstructId,
    /// How many loops have opened, up to and including this statement.
    loops: u32,
}

/// All that one statement does with one buffer.
#[derive(Clone, Copy)]
pub(crate) struct Mention {
    pub buffer: BufferId,
    /// Of the buffer's next mention, or [`NEVER`].
    pub next: Position,
    pub writes: bool,
    /// Whether anything that the buffer held before is read or is left in place.
    pub keeps: bool,
}

/// Covers the buffers whose memory is reused: tiles and scratch.
pub(crate) struct Liveness {
    mentions: Vec<Mention>,
    /// For each position and the one past the last, where its mentions start.
    starts: Vec<u32>,
    /// From the first mention to the last.
    mentioned: IndexVec<BufferId, Interval>,
    pub constructs: IndexVec<ConstructId, Construct>,
    pub controls: Vec<ControlPoint>,
    /// Empty if there is no construct, since nothing is widened then.
    widened: IndexVec<BufferId, Interval>,
}

/// Whether the view names each byte of its buffer.
pub(crate) fn is_whole(view: ViewRef, buffer: &Buffer) -> bool {
    let mut run = 1;
    for dim in view.dims.iter().rev().filter(|dim| dim.count > 1) {
        if i64::from(dim.step) != run as i64 {
            return false;
        }
        run *= u64::from(dim.count);
    }
    view.partitions == buffer.partitions && run * bytes_of(view.dtype) == buffer.bytes
}

impl Liveness {
    pub fn of(program: &KernelProgram) -> Liveness {
        let kernel = &program.kernel;
        let unmentioned = Interval {
            first: NEVER,
            last: Position::new(0),
        };
        let mut liveness = Liveness {
            // Most statements have two or three.
            mentions: Vec::with_capacity(3 * program.order.len()),
            starts: Vec::with_capacity(program.order.len() + 1),
            mentioned: index_vec![unmentioned; kernel.buffers.len()],
            constructs: IndexVec::default(),
            controls: Vec::new(),
            widened: IndexVec::default(),
        };
        // For each buffer, the place in `mentions` of its last one so far.
        let mut latest: IndexVec<BufferId, u32> = index_vec![0; kernel.buffers.len()];
        let mut innermost = None;
        let mut arguments = BTreeMap::new();
        for (now, statement) in program.iter() {
            liveness.starts.push(liveness.mentions.len() as u32);
            statement.op.for_each_operand(|role, view| {
                let buffer = kernel.buffer(view.buffer);
                if matches!(buffer.space, Space::Sbuf | Space::Psum | Space::Scratch) {
                    let mention = Mention {
                        buffer: view.buffer,
                        next: NEVER,
                        writes: role != Role::Read,
                        keeps: role != Role::Write || !is_whole(view, buffer),
                    };
                    liveness.mention(now, mention, &mut latest[view.buffer]);
                } else if let Space::Argument(places) = &buffer.space {
                    arguments.entry(view.buffer).or_insert((now, places));
                }
            });
            if statement.op.is_control() {
                innermost = liveness.control(now, &statement.op, innermost);
            }
        }
        liveness.starts.push(liveness.mentions.len() as u32);
        for (now, places) in arguments.into_values() {
            let whole_loop = liveness.outside_constructs(Interval {
                first: now,
                last: now,
            });
            for &(buffer, _) in &places.0 {
                let mentioned = &mut liveness.mentioned[buffer];
                mentioned.first = mentioned.first.min(whole_loop.first);
                mentioned.last = mentioned.last.max(whole_loop.last);
            }
        }
        if !liveness.controls.is_empty() {
            let widen = |(id, &interval): (BufferId, &Interval)| {
                liveness.widen(interval, kernel.buffer(id).loops_before)
            };
            liveness.widened = liveness.mentioned.iter_enumerated().map(widen).collect();
        }
        liveness
    }

    fn mention(&mut self, now: Position, mention: Mention, latest: &mut u32) {
        let mentioned = &mut self.mentioned[mention.buffer];
        if mentioned.first == NEVER {
            mentioned.first = now;
        } else {
            let before = &mut self.mentions[*latest as usize];
            if mentioned.last == now {
                before.writes |= mention.writes;
                before.keeps |= mention.keeps;
                return;
            }
            before.next = now;
        }
        mentioned.last = now;
        *latest = self.mentions.len() as u32;
        self.mentions.push(mention);
    }

    /// Returns the innermost construct that is open after the statement.
    fn control(
        &mut self,
        position: Position,
        op: &Op,
        innermost: Option<ConstructId>,
    ) -> Option<ConstructId> {
        let loops = self.controls.last().map_or(0, |control| control.loops);
        let is_loop = matches!(op, Op::Loop {});
        let construct = match op {
            Op::Loop {} | Op::If { .. } => self.constructs.push(Construct {
                open: position,
                otherwise: NEVER,
                close: NEVER,
                loop_number: is_loop.then_some(loops),
                parent: innermost,
            }),
            _ => innermost?,
        };
        self.controls.push(ControlPoint {
            position,
            construct,
            loops: loops + u32::from(is_loop),
        });
        match op {
            Op::Else {} => self.constructs[construct].otherwise = position,
            Op::End {} => {
                self.constructs[construct].close = position;
                return self.constructs[construct].parent;
            }
            _ => {}
        }
        Some(construct)
    }

    /// The control statements before this position.
    fn controls_before(&self, position: Position) -> &[ControlPoint] {
        let is_before = |control: &ControlPoint| control.position < position;
        &self.controls[..self.controls.partition_point(is_before)]
    }

    /// The constructs that hold this position, from the innermost.
    pub fn around(&self, position: Position) -> impl Iterator<Item = &Construct> {
        let nearest = self.controls_before(position).last();
        let nearest = nearest.map(|control| &self.constructs[control.construct]);
        std::iter::successors(nearest, |inner| Some(&self.constructs[inner.parent?]))
            .filter(move |construct| construct.holds(position))
    }

    fn widen(&self, mentioned: Interval, loops_before: u32) -> Interval {
        let Interval { first, last } = mentioned;
        let mut life = mentioned;
        for construct in self.around(first) {
            let is_carried = (construct.loop_number).is_some_and(|number| number >= loops_before);
            if is_carried || !construct.holds(last) || mentioned.contains(construct.otherwise) {
                life.first = construct.open;
                life.last = life.last.max(construct.close);
            }
        }
        for construct in self.around(last).filter(|around| !around.holds(first)) {
            life.last = life.last.max(construct.close);
        }
        life
    }

    /// Widened to the whole of every construct that holds either end.
    pub fn outside_constructs(&self, Interval { first, last }: Interval) -> Interval {
        Interval {
            first: self.around(first).last().map_or(first, |outer| outer.open),
            last: self.around(last).last().map_or(last, |outer| outer.close),
        }
    }

    /// The last position at which every path to it has passed this one.
    pub fn dominated_until(&self, position: Position) -> Position {
        match self.around(position).next() {
            Some(construct) if position < construct.otherwise => {
                construct.otherwise.min(construct.close)
            }
            Some(construct) => construct.close,
            None => NEVER,
        }
    }

    /// A control statement belongs to the block that it ends.
    pub fn block_at(&self, position: Position) -> BlockId {
        BlockId::new(self.controls_before(position).len())
    }

    /// How many loops open before this position.
    pub fn loops_before(&self, position: Position) -> u32 {
        let controls = self.controls_before(position);
        controls.last().map_or(0, |control| control.loops)
    }

    /// How many positions there are.
    pub fn length(&self) -> usize {
        self.starts.len() - 1
    }

    /// Each buffer once.
    pub fn mentions(&self, position: Position) -> &[Mention] {
        let at = position.index();
        &self.mentions[self.starts[at] as usize..self.starts[at + 1] as usize]
    }

    /// From its first mention to its last, if it has any.
    pub fn mentioned(&self, buffer: BufferId) -> Option<Interval> {
        let mentioned = self.mentioned.get(buffer).copied();
        mentioned.filter(|mentioned| mentioned.first != NEVER)
    }

    /// Of a buffer that is mentioned.
    pub fn lifetime(&self, buffer: BufferId) -> Interval {
        *self.widened.get(buffer).unwrap_or(&self.mentioned[buffer])
    }

    /// Each buffer of this space that is mentioned, with its lifetime.
    pub fn lifetimes<'a>(
        &'a self,
        kernel: &'a Kernel,
        space: Space,
    ) -> impl Iterator<Item = (BufferId, &'a Buffer, Interval)> {
        let mentioned = self.mentioned.iter_enumerated();
        mentioned
            .filter(move |(id, ends)| ends.first != NEVER && kernel.buffer(*id).space == space)
            .map(|(id, _)| (id, kernel.buffer(id), self.lifetime(id)))
    }
}
