//! Moves before a loop the statements that do the same in every round.
//!
//! They only fill tiles of the loop's own, from memory that the loop does not change. So it does no
//! harm to run one that a branch, or a loop of no rounds, would have left out.
//!
//! The tiler fills each of its tiles in one straight run of statements. The state of an inner loop
//! is not so: it depends on which branch ran and on how many rounds, which no operand shows.

use opentrn_backend::ir::{BufferId, Op, Role, Space, Statement};
use opentrn_backend::usable_sbuf;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Loop;

/// The share of SBUF that can be held even if the loop's other tiles would fill it.
const LEAST_SHARE: u64 = 16;

fn is_pure(op: &Op) -> bool {
    use Op::*;
    matches!(
        op,
        Dma { .. }
            | DmaTranspose { .. }
            | Copy { .. }
            | Transpose { .. }
            | Matmul { .. }
            | Memset { .. }
            | Iota { .. }
            | AffineSelect { .. }
            | Activate { .. }
            | TensorScalar { .. }
            | TensorTensor { .. }
            | Reciprocal { .. }
    )
}

fn is_invariant(op: &Op, changing: &FxHashSet<BufferId>) -> bool {
    let mut holds = is_pure(op);
    op.for_each_operand(|_, view| holds &= !changing.contains(&view.buffer));
    holds
}

impl Loop<'_> {
    pub(super) fn hoist(&mut self) {
        let has_barrier = self.has_barrier();
        // The buffers whose contents may differ between rounds, or that must not be held.
        let mut changing = FxHashSet::default();
        let mut last_writes = FxHashMap::default();
        for (at, statement) in self.body.iter().enumerate() {
            statement.op.for_each_operand(|role, view| {
                let buffer = self.kernel.buffer(view.buffer);
                let is_own = buffer.space.on_chip()
                    && buffer.loops_before > self.number
                    && !self.is_promoted(view.buffer);
                let is_written = role != Role::Read;
                let is_fixed = buffer.space.is_read_only();
                if is_written && !is_own || !is_fixed && self.is_volatile(view.buffer, has_barrier)
                {
                    changing.insert(view.buffer);
                }
                last_writes.extend(is_written.then_some((view.buffer, at)));
            });
        }
        loop {
            let known = changing.len();
            self.spread(&mut changing, &last_writes);
            if changing.len() == known {
                self.keep_within_sbuf(&mut changing, &last_writes);
            }
            if changing.len() == known {
                break;
            }
        }
        let is_hoisted = |statement: &mut Statement| is_invariant(&statement.op, &changing);
        self.before.extend(self.body.extract_if(.., is_hoisted));
        for tile in last_writes.keys().filter(|tile| !changing.contains(tile)) {
            self.kernel.buffers[tile.index()].loops_before = self.number;
        }
    }

    /// A statement that stays changes what it writes. What it reads stays too, if that is
    /// unfinished or in PSUM.
    fn spread(&self, changing: &mut FxHashSet<BufferId>, last_writes: &FxHashMap<BufferId, usize>) {
        for (at, statement) in self.body.iter().enumerate() {
            if is_invariant(&statement.op, changing) {
                continue;
            }
            statement.op.for_each_operand(|_, view| {
                let is_unfinished = last_writes.get(&view.buffer) >= Some(&at);
                if is_unfinished || *self.kernel.space(&view) == Space::Psum {
                    changing.insert(view.buffer);
                }
            });
        }
    }

    /// Gives up the tiles that would be held but do not fit.
    fn keep_within_sbuf(
        &self,
        changing: &mut FxHashSet<BufferId>,
        last_writes: &FxHashMap<BufferId, usize>,
    ) {
        let bytes = |tile: &BufferId| {
            let buffer = self.kernel.buffer(*tile);
            u64::from(buffer.space == Space::Sbuf) * buffer.bytes
        };
        let sbuf = u64::from(usable_sbuf(self.kernel.chip));
        let others: u64 = changing.iter().map(bytes).sum();
        let mut room = (sbuf.saturating_sub(others)).clamp(sbuf / LEAST_SHARE, sbuf * 3 / 4);
        let mut held = Vec::new();
        for statement in (self.body.iter()).filter(|it| !is_invariant(&it.op, changing)) {
            statement
                .op
                .for_each_operand(|_, view| held.push(view.buffer));
        }
        held.retain(|tile| last_writes.contains_key(tile) && !changing.contains(tile));
        held.sort_unstable_by_key(|tile| (bytes(tile), *tile));
        held.dedup();
        for tile in held {
            match room.checked_sub(bytes(&tile)) {
                Some(left) => room = left,
                None => _ = changing.insert(tile),
            }
        }
    }
}
