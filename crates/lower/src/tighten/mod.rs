//! Takes work out of the rounds of small loops, in the finished kernel.
//!
//! The tiler leaves everything in HBM at the edges of a loop. In a small loop that is most of a
//! round: the weights are loaded again, and the state goes out and comes back. The back end can
//! hold a tile through a loop, so `hoist` makes once what every round makes alike, and `promote`
//! keeps the state in tiles. Inner loops go first, so that what leaves one can leave the next.

mod hoist;
mod promote;

use std::ops::RangeInclusive;

use opentrn_backend::ir::{BufferId, Kernel, Op, Space, Statement};

/// A longer round gains under a percent, and needs all of SBUF.
const MOST_STATEMENTS: usize = 8192;

/// A loop that is being changed.
struct Loop<'a> {
    /// Without its statements.
    kernel: &'a mut Kernel,
    /// How many loops open before it.
    number: u32,
    /// Where it stood among the kernel's statements.
    positions: RangeInclusive<usize>,
    /// For each buffer that the kernel had, from its first mention to its last.
    mentions: &'a [RangeInclusive<usize>],
    before: Vec<Statement>,
    /// From `loop` to `end`.
    body: Vec<Statement>,
    after: Vec<Statement>,
}

impl Loop<'_> {
    /// Whether something other than the loop's own statements may reach the buffer while it runs,
    /// under this name or another.
    fn is_volatile(&self, buffer: BufferId, has_barrier: bool) -> bool {
        match self.kernel.buffer(buffer).space {
            Space::Argument(_) => true,
            Space::Shared(_) | Space::Output(_) if has_barrier => true,
            _ => self.mentions.get(buffer.index()) == Some(&EVERYWHERE),
        }
    }

    /// Whether it is a tile that `promote` has made, for the state of some loop.
    fn is_promoted(&self, buffer: BufferId) -> bool {
        buffer.index() >= self.mentions.len()
    }

    fn has_barrier(&self) -> bool {
        let is_barrier = |it: &Statement| matches!(it.op, Op::CoreBarrier { .. });
        self.body.iter().any(is_barrier)
    }
}

/// The mentions of a buffer that an argument can be.
const EVERYWHERE: RangeInclusive<usize> = 0..=usize::MAX;

fn mentions(kernel: &Kernel) -> Vec<RangeInclusive<usize>> {
    let mut ends = vec![[usize::MAX, 0]; kernel.buffers.len()];
    for (at, statement) in kernel.statements.iter().enumerate() {
        statement.op.for_each_operand(|_, view| {
            let [first, last] = &mut ends[view.buffer.index()];
            *first = at.min(*first);
            *last = at;
        });
    }
    let mut mentions = Vec::from_iter(ends.into_iter().map(|[first, last]| first..=last));
    let places = kernel.buffer_ids().filter_map(|id| kernel.places(id));
    for (buffer, _) in places.flat_map(|places| &places.0) {
        mentions[buffer.index()] = EVERYWHERE;
    }
    mentions
}

/// The kernel has no pinned tile and no order but that of its data.
pub fn run(kernel: &mut Kernel) {
    if !(kernel.statements.iter()).any(|it| matches!(it.op, Op::Loop {})) {
        return;
    }
    let mentions = mentions(kernel);
    let given = std::mem::take(&mut kernel.statements);
    let mut statements = Vec::with_capacity(given.len());
    let mut loops = 0;
    // For each open loop: its number, and where it starts in the old statements and in the new.
    let mut open = Vec::new();
    for (at, statement) in given.into_iter().enumerate() {
        let ended = match statement.op {
            Op::Loop {} => {
                open.push(Some((loops, at, statements.len())));
                loops += 1;
                None
            }
            Op::If { .. } => {
                open.push(None);
                None
            }
            Op::End {} => open.pop().flatten(),
            _ => None,
        };
        statements.push(statement);
        if let Some((number, first, start)) = ended
            && statements.len() - start <= MOST_STATEMENTS
        {
            let mut inner = Loop {
                kernel,
                number,
                positions: first..=at,
                mentions: &mentions,
                before: Vec::new(),
                body: statements.split_off(start),
                after: Vec::new(),
            };
            inner.hoist();
            inner.promote();
            statements.extend(
                [inner.before, inner.body, inner.after]
                    .into_iter()
                    .flatten(),
            );
        }
    }
    kernel.statements = statements;
}
