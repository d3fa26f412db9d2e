//! Which matmuls add to their cells, and which overwrite them.
//!
//! The chip keeps a bit for each cell of PSUM. A product that begins a group clears the bits of its
//! bank in its partitions. A matmul then adds to the cells whose bits are set, overwrites the
//! others, and sets the bits of all. A spill cannot save these bits, so it must know them. A tile
//! is regular if each matmul into it either always adds to all its cells or always overwrites all.
//! Where no group has begun, the cells must hold zeros, so adding is right.

use std::collections::{HashMap, HashSet};

use crate::footprint::Footprint;
use crate::ir::*;
use crate::liveness::{BlockId, Interval, Liveness};
use crate::program::{KernelProgram, Position};
use crate::unwritten::{Coverage, rows_of};

#[derive(Default)]
pub(super) struct Sums {
    adding: HashSet<StatementId>,
    irregular: HashSet<BufferId>,
    /// For each tile, the last position from which a product into it can be reached.
    last_products: HashMap<BufferId, Position>,
}

struct Product {
    id: StatementId,
    block: BlockId,
    cells: View,
    begins: bool,
}

impl Sums {
    pub fn of(program: &KernelProgram, order: &[StatementId], liveness: &Liveness) -> Sums {
        let mut sums = Sums::default();
        let mut banks: HashMap<(BufferId, u64), Vec<Product>> = HashMap::new();
        for (position, &id) in order.iter().enumerate() {
            let (cells, begins) = match program.statement(id).op {
                Op::Matmul { dst, begin, .. } => (dst, begin),
                Op::Transpose { dst, .. } => (dst, true),
                _ => continue,
            };
            let now = Position::new(position);
            let reach = liveness.outside_constructs(Interval {
                first: now,
                last: now,
            });
            sums.last_products.insert(cells.buffer, reach.last);
            let bank = cells.offset / u64::from(Chip::PSUM_BANK_BYTES);
            let block = liveness.block_at(now);
            banks
                .entry((cells.buffer, bank))
                .or_default()
                .push(Product {
                    id,
                    block,
                    cells,
                    begins,
                });
        }
        for ((tile, _), products) in banks {
            match adding(&products, program.kernel.buffer(tile)) {
                Some(adding) => sums.adding.extend(adding),
                None => _ = sums.irregular.insert(tile),
            }
        }
        sums
    }

    pub fn adds(&self, matmul: StatementId) -> bool {
        self.adding.contains(&matmul)
    }

    pub fn is_regular(&self, tile: BufferId) -> bool {
        !self.irregular.contains(&tile)
    }

    pub fn is_written_from(&self, tile: BufferId, position: Position) -> bool {
        let last = self.last_products.get(&tile);
        last.is_some_and(|&last| position <= last)
    }
}

fn covers(views: &[View], cells: &View, tile: &Buffer) -> bool {
    views.contains(cells) || {
        let mut coverage = Coverage::default();
        for view in views {
            coverage.insert(view.borrowed(), tile);
        }
        coverage.has(cells.borrowed(), tile)
    }
}

/// Of the products into one bank, those that add; `None` if they are not regular.
fn adding(products: &[Product], tile: &Buffer) -> Option<Vec<StatementId>> {
    let beginnings = || products.iter().filter(|product| product.begins);
    let begun_cells: HashSet<View> = beginnings().map(|product| product.cells).collect();
    let begun_in: HashSet<BlockId> = beginnings().map(|product| product.block).collect();
    let mut adding = Vec::new();
    // The cells whose bits the walk has set.
    let mut set: Vec<View> = Vec::new();
    for block in products.chunk_by(|a, b| a.block == b.block) {
        let mut begun_rows = 0;
        for product in block {
            let cells = product.cells;
            let rows = rows_of(&cells);
            let meets = |other: &View| rows_of(other) & rows != 0;
            if product.begins {
                // Such a view would keep the bits of only some of its partitions.
                if (set.iter()).any(|other| meets(other) && rows_of(other) & !rows != 0) {
                    return None;
                }
                set.retain(|other| !meets(other));
                set.push(cells);
                begun_rows |= rows;
                continue;
            }
            if rows & !begun_rows == 0 {
                let footprint = Footprint::of(cells.borrowed());
                let overlaps = |other: &View| Footprint::of(other.borrowed()).overlaps(&footprint);
                if !set.iter().any(overlaps) {
                    set.push(cells);
                    continue;
                }
                covers(&set, &cells, tile).then_some(())?;
            } else {
                // The group comes from another block, by whatever path.
                let mut rivals = begun_cells.iter().filter(|other| meets(other));
                let is_the_only_sum = rivals.all(|other| *other == cells);
                let has_one_history = begun_in.len() == 1 && !begun_in.contains(&product.block);
                (is_the_only_sum || has_one_history && covers(&set, &cells, tile)).then_some(())?;
            }
            // The Vector Engine adds in fp32, which would round a sum of integers.
            (cells.dtype != Dtype::U32).then_some(())?;
            adding.push(product.id);
        }
    }
    Some(adding)
}
