//! When each buffer is needed, as positions in the program's order.

use crate::ir::*;
use crate::program::Program;

#[derive(Clone, Copy)]
pub(super) struct Lifetime {
    pub first: u32,
    pub last: u32,
    /// Whether a loop hands it from one iteration to the next.
    pub carried: bool,
}

impl Lifetime {
    pub const NEVER: Lifetime = Lifetime {
        first: u32::MAX,
        last: 0,
        carried: false,
    };
}

/// From the first mention to the last, widened to the whole of each loop that holds only one of the
/// two.
pub(super) fn lifetimes(program: &Program) -> Vec<Lifetime> {
    let mut lifetimes = vec![Lifetime::NEVER; program.kernel.buffers.len()];
    // The loops around the current statement, and for every `loop` and `if` whether it is a loop.
    let (mut loops, mut open): (Vec<(u32, Vec<BufferId>)>, _) = (Vec::new(), Vec::new());
    // The ended loops that no other ended loop holds, in order.
    let mut ended: Vec<Lifetime> = Vec::new();
    for (now, statement) in (0..).zip(program.statements()) {
        statement.op.for_each_operand(|_, view| {
            let life = &mut lifetimes[view.buffer.index()];
            life.first = life.first.min(now);
            let holder = ended.get(ended.partition_point(|ended| ended.last < life.first));
            if let Some(holder) = holder.filter(|holder| holder.first < life.first) {
                (life.first, life.carried) = (holder.first, true);
            }
            let entered = loops.partition_point(|(start, _)| *start <= life.first);
            if let Some((_, outsiders)) = loops.get_mut(entered) {
                outsiders.push(view.buffer);
                life.carried = true;
            }
            life.last = now;
        });
        match statement.op {
            Op::Loop {} => {
                loops.push((now, Vec::new()));
                open.push(true);
            }
            Op::If { .. } => open.push(false),
            Op::End {} => {
                if let Some((first, outsiders)) = open
                    .pop()
                    .filter(|&is_loop| is_loop)
                    .and_then(|_| loops.pop())
                {
                    // One past the `end`, so that what the loop carries is still alive there.
                    outsiders
                        .iter()
                        .for_each(|buffer| lifetimes[buffer.index()].last = now + 1);
                    ended.truncate(ended.partition_point(|inner| inner.first < first));
                    ended.push(Lifetime {
                        first,
                        last: now,
                        carried: false,
                    });
                }
            }
            _ => {}
        }
    }
    lifetimes
}
