//! Finds the tiles that may be read before they are written.
//!
//! One walk follows, byte by byte, what has surely been written to each tile. A write is sure only
//! at the statements that no path reaches without it: those up to the end of its arm or loop. The
//! answer errs only towards "may".

use std::ops::Range;

use index_vec::{IndexVec, index_vec};
use smallvec::SmallVec;

use crate::allocate::OnChip;
use crate::bits::Bits;
use crate::ir::*;
use crate::liveness::{Liveness, NEVER, is_whole};
use crate::program::{KernelProgram, Position};

/// A bit for each partition of the view.
pub(crate) fn rows_of<D>(view: &View<D>) -> u128 {
    let rows = u128::MAX.unbounded_shr(128 - u32::from(view.partitions));
    rows.unbounded_shl(view.first_partition.into())
}

/// Visits runs of bytes that together are those that the view touches in a partition.
pub(crate) fn for_each_run(view: ViewRef, mut visit: impl FnMut(Range<usize>)) {
    fn repeat(loops: &[(usize, usize)], run: Range<usize>, visit: &mut dyn FnMut(Range<usize>)) {
        let Some((&(step, count), inner)) = loops.split_last() else {
            return visit(run);
        };
        for shift in (0..count).map(|round| round * step) {
            repeat(inner, run.start + shift..run.end + shift, visit);
        }
    }
    let size = bytes_of(view.dtype) as usize;
    let moving = view.dims.iter().filter(|dim| dim.step != 0);
    let mut loops: SmallVec<[_; Dims::MAX]> = moving
        .map(|dim| (dim.step.unsigned_abs() as usize * size, dim.count as usize))
        .collect();
    loops.sort_unstable();
    let mut run = size;
    loops.retain(|&mut (step, count)| {
        let joins = step <= run || count == 1;
        run += if joins { step * (count - 1) } else { 0 };
        !joins
    });
    let start = view.span().0 as usize;
    repeat(&loops, start..start + run, &mut visit);
}

struct Rows {
    rows: u128,
    bytes: Bits,
    count: usize,
}

/// A set of a tile's bytes: for some sets of partitions, the bytes that are in it in all of them.
#[derive(Default)]
pub(crate) struct Coverage(Vec<Rows>);

impl Coverage {
    /// Returns whether the whole tile is now known to be covered.
    pub fn insert(&mut self, view: ViewRef, tile: &Buffer) -> bool {
        let rows = rows_of(&view);
        let known = self.0.iter().position(|own| own.rows == rows);
        let position = known.unwrap_or_else(|| {
            self.0.push(Rows {
                rows,
                bytes: Bits::new(tile.bytes as usize),
                count: 0,
            });
            self.0.len() - 1
        });
        let own = &mut self.0[position];
        for_each_run(view, |run| own.count += own.bytes.insert(run));
        own.count as u64 == tile.bytes && view.partitions == tile.partitions
    }

    pub fn has(&self, view: ViewRef, tile: &Buffer) -> bool {
        let rows = rows_of(&view);
        let lies_in = |bytes: &Bits| {
            let mut all = true;
            for_each_run(view, |run| all = all && bytes.has_all(run));
            all
        };
        let mut wide_enough = self.0.iter().filter(|own| rows & !own.rows == 0);
        if wide_enough.any(|own| lies_in(&own.bytes)) {
            return true;
        }
        // A partition is like the one before it unless some set starts or ends there.
        let edges_of = |rows: u128| rows ^ rows << 1;
        let edges = (self.0.iter()).fold(edges_of(rows), |all, own| all | edges_of(own.rows));
        let mut distinct = (0..u128::BITS).filter(|row| (edges & rows) >> row & 1 == 1);
        distinct.all(|row| {
            let mut bytes = Bits::new(tile.bytes as usize);
            for own in self.0.iter().filter(|own| own.rows >> row & 1 == 1) {
                bytes.insert_all(&own.bytes);
            }
            lies_in(&bytes)
        })
    }
}

/// Whether an update writes every element that its view names, and needs none to be written before.
pub(crate) fn overwrites(op: &Op) -> bool {
    match *op {
        Op::Matmul { .. } => true,
        Op::DynamicDma { on_dst, skip, .. } => !on_dst && !skip,
        Op::IndexedDma {
            on_dst, skip, add, ..
        } => !on_dst && !skip && !add,
        Op::DynamicCopy { on_dst, .. } => !on_dst,
        _ => false,
    }
}

#[derive(Default)]
struct Written {
    /// Where the writes that count stop being sure; `None` before the first.
    until: Option<Position>,
    is_whole: bool,
    /// For each bank of a pinned tile, the partitions in which it has begun a group of matmuls.
    begun: Option<Box<[u128; OnChip::PSUM.granules]>>,
    part: Option<Box<Coverage>>,
}

impl Written {
    fn write(&mut self, view: ViewRef, tile: &Buffer, sure_until: Position) {
        if !self.is_whole && *self.until.get_or_insert(sure_until) == sure_until {
            self.is_whole =
                is_whole(view, tile) || self.part.get_or_insert_default().insert(view, tile);
        }
    }

    fn has(&self, view: ViewRef, tile: &Buffer) -> bool {
        self.part.as_ref().is_some_and(|part| part.has(view, tile))
    }
}

/// For each of the tiles that are `wanted`, whether a statement may see what its memory held
/// before.
pub(crate) fn reads_old_data(
    program: &KernelProgram,
    liveness: &Liveness,
    wanted: impl Fn(&Buffer) -> bool,
) -> IndexVec<BufferId, bool> {
    let kernel = &program.kernel;
    let mut suspects = index_vec![false; kernel.buffers.len()];
    let mut tiles: IndexVec<BufferId, Written> =
        kernel.buffers.iter().map(|_| Written::default()).collect();
    for (now, Statement { op, .. }) in program.iter() {
        let mut writes = SmallVec::<[ViewRef; 2]>::new();
        op.for_each_operand(|role, view| {
            let tile = kernel.buffer(view.buffer);
            if !tile.space.on_chip() || !wanted(tile) || suspects[view.buffer] {
                return;
            }
            let written = &mut tiles[view.buffer];
            if written.until.is_some_and(|until| until < now) {
                *written = Written::default();
            }
            if let (Op::Matmul { begin, .. }, Role::Update, Some(_)) = (op, role, tile.address) {
                // A pinned tile may continue a group that another began.
                let bank = view.offset / u64::from(Chip::PSUM_BANK_BYTES);
                let begun = &mut written.begun.get_or_insert_default()[bank as usize];
                *begun |= if *begin { rows_of(&view) } else { 0 };
                suspects[view.buffer] = rows_of(&view) & !*begun != 0;
            }
            if role == Role::Write || role == Role::Update && overwrites(op) {
                writes.push(view);
            } else if !written.is_whole {
                suspects[view.buffer] =
                    op.displaced() == Some(view.buffer) || !written.has(view, tile);
            }
        });
        for view in writes {
            let tile = kernel.buffer(view.buffer);
            tiles[view.buffer].write(view, tile, liveness.dominated_until(now));
        }
        for mention in liveness.mentions(now) {
            if mention.next == NEVER {
                tiles[mention.buffer].part = None;
            }
        }
    }
    suspects
}
