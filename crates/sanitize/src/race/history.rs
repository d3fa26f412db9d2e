//! Replays the touches against what each byte remembers.
//!
//! A byte remembers its last write, and each actor's last read since. A touch races with one of
//! those if either is a write and `order` does not put the older one first. Memories with
//! partitions keep this for rectangles, and flat ones in lists that bytes share.

use opentrn_sim::observer::Memory;

use super::{Mark, writes};
use crate::order::Order;
use crate::shadow::{Cell, Extent, GRANULE, Grid, Hull, Pages, for_each_block};
use crate::trace::{StepId, Trace};

enum History {
    /// Never written, so nothing in it can conflict.
    None,
    Grid(Memory, usize, Grid<Mark>),
    /// Each byte has the head of a list of nodes.
    Flat(Memory, Pages),
}

/// Lists share their tails, and node 0 ends them all. The write comes last.
#[derive(Clone, Copy)]
struct Node {
    mark: Mark,
    rest: u32,
    /// The last step and tick that met this list without a conflict, and the list that it made of
    /// it.
    met_by: (StepId, u32),
    became: u32,
}

struct Lists(Vec<Node>);

impl Lists {
    fn push(&mut self, mark: Mark, rest: u32) -> u32 {
        self.0.push(Node {
            mark,
            rest,
            met_by: Default::default(),
            became: 0,
        });
        self.0.len() as u32 - 1
    }

    fn marks(&self, head: u32) -> impl Iterator<Item = Mark> {
        let ids = std::iter::successors(Some(head), |&id| Some(self.0[id as usize].rest));
        ids.take_while(|&id| id != 0)
            .map(|id| self.0[id as usize].mark)
    }

    fn without_read_of(&mut self, head: u32, actor: u32) -> u32 {
        let Node { mark, rest, .. } = self.0[head as usize];
        match head {
            _ if head == 0 || writes(mark) => head,
            _ if mark.actor == actor => rest,
            _ => match self.without_read_of(rest, actor) {
                shorter if shorter == rest => head,
                shorter => self.push(mark, shorter),
            },
        }
    }
}

/// Calls `report` with each access, the remembered one that it conflicts with, and some of their
/// common bytes, unless `is_safe` accepts the two. That is also given the later one's clock.
pub fn for_each_conflict(
    trace: &Trace,
    order: &Order,
    is_safe: impl Fn(Memory, Mark, Mark, &[u32]) -> bool,
    mut report: impl FnMut(Memory, [Mark; 2], Hull),
) {
    let history = |entry: &Option<(Memory, bool)>| match entry
        .map(|(memory, written)| (memory, written, memory.pitch()))
    {
        Some((memory, true, Some(pitch))) => {
            History::Grid(memory, pitch, vec![Cell(vec![]); pitch.div_ceil(GRANULE)])
        }
        Some((memory, true, None)) => History::Flat(memory, Pages::default()),
        _ => History::None,
    };
    let mut histories: Vec<_> = trace.memories.iter().map(history).collect();
    let mut lists = Lists(Vec::new());
    lists.push(
        Mark {
            step: StepId::default(),
            actor: 0,
            tick: 0,
        },
        0,
    );
    let mut written = (StepId::default(), 0);
    for touch in &trace.touches {
        let mark = super::mark_of(trace, touch);
        let known = order.known_at(touch.step);
        // A load can be over before its engine's earlier reads are, so it does not stand for them.
        let is_load = |mark: Mark| trace.loads.contains_key(&mark.step);
        let conflicts = |memory, old: Mark| {
            (touch.writes || writes(old))
                && old.step != mark.step
                && !is_safe(memory, old, mark, known)
        };
        match &mut histories[touch.memory as usize] {
            History::None => {}
            History::Grid(memory, pitch, grid) => {
                for_each_block(&trace.extent(touch), *pitch, |granule, block| {
                    grid[granule].cut(block, |old_block, old| {
                        if conflicts(*memory, old) {
                            report(*memory, [old, mark], block.shared(old_block, granule));
                        }
                        touch.writes
                            || !writes(old)
                                && old.actor == mark.actor
                                && (!is_load(mark) || is_load(old))
                    });
                    grid[granule].add(block, mark);
                })
            }
            History::Flat(memory, pages) => {
                // All the bytes that a step writes share one list, which keeps their pages coarse
                // and quick.
                if touch.writes && (written.1 == 0 || written.0 != mark.step) {
                    written = (mark.step, lists.push(mark, 0));
                }
                let mut change = |head: u32, at, len| {
                    let node = lists.0[head as usize];
                    if node.met_by == (mark.step, mark.tick) {
                        return node.became;
                    }
                    let racing = lists.marks(head).filter(|&old| conflicts(*memory, old));
                    let count = racing
                        .map(|old| report(*memory, [old, mark], Hull::flat(at, len)))
                        .count();
                    let became = if touch.writes {
                        written.1
                    } else {
                        let rest = lists.without_read_of(head, mark.actor);
                        lists.push(mark, rest)
                    };
                    if count == 0 {
                        lists.0[head as usize] = Node {
                            met_by: (mark.step, mark.tick),
                            became,
                            ..node
                        };
                    }
                    became
                };
                let extent: Extent = trace.extent(touch);
                extent.for_each_run(|at| pages.map(at, extent.run, &mut change));
            }
        }
    }
}
