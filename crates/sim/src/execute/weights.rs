//! The weights in the tensor engine's array.

use std::ops::Range;

use opentrn_isa::Chip;
use opentrn_num::Element;

use super::matmul::transpose;
use crate::emulator::Emulator;
use crate::error::{Result, ensure, error};
use crate::memory::{Space, View};
use crate::operation::{ArrayTile, Computation, Compute, LoadWeights, Matmul, Operand, Product};

const GROUP: usize = 32;

#[derive(Clone)]
pub(crate) struct Loaded {
    /// Where in [`Space::Weights`] its values are.
    copy: usize,
    tile: ArrayTile,
    element: Element,
    pub transpose: bool,
    double_row: bool,
}

pub(crate) struct Array {
    /// What each 32 by 32 block holds.
    blocks: [[Option<Loaded>; 4]; 4],
    /// How many columns of microscaled weights each 32 rows hold instead.
    microscaled: [usize; 4],
}

fn groups(range: &Range<usize>) -> Range<usize> {
    range.start / GROUP..range.end.div_ceil(GROUP)
}

fn offset_of(copy: usize) -> u32 {
    (copy * Chip::PARTITIONS * Space::Weights.stride()) as u32
}

impl Array {
    pub fn new() -> Array {
        Array {
            blocks: Default::default(),
            microscaled: [0; 4],
        }
    }

    pub fn is_held(&self, copy: usize) -> bool {
        self.blocks
            .as_flattened()
            .iter()
            .flatten()
            .any(|loaded| loaded.copy == copy)
    }

    fn set(&mut self, tile: &ArrayTile, loaded: Option<Loaded>) {
        for row in &mut self.blocks[groups(&tile.rows)] {
            row[groups(&tile.columns)].fill(loaded.clone());
        }
        self.microscaled[groups(&tile.rows)].fill(0);
    }

    /// Microscaled weights take all column groups, so they displace whatever their rows held.
    pub fn hold_microscaled(&mut self, tile: &ArrayTile) {
        self.blocks[groups(&tile.rows)].fill(Default::default());
        self.microscaled[groups(&tile.rows)].fill(tile.columns.end);
    }

    pub fn require_microscaled(&self, ArrayTile { rows, columns }: &ArrayTile) -> Result {
        let are_held = self.microscaled[groups(rows)]
            .iter()
            .all(|&held| held >= columns.end);
        ensure!(
            are_held,
            Illegal,
            "no microscaled weights are loaded in rows {rows:?} and columns {columns:?}"
        );
        Ok(())
    }

    /// The load that covers `tile`, and its weights there.
    pub fn weights(&self, tile: &ArrayTile) -> Result<(&Loaded, View)> {
        let mut blocks = self.blocks[groups(&tile.rows)]
            .iter()
            .flat_map(|row| &row[groups(&tile.columns)]);
        let missing = || {
            error!(
                Illegal,
                "no weights are loaded in rows {:?} and columns {:?}", tile.rows, tile.columns
            )
        };
        let loaded = blocks.next().and_then(Option::as_ref).ok_or_else(missing)?;
        for other in blocks {
            ensure!(
                other.as_ref().ok_or_else(missing)?.copy == loaded.copy,
                Unsupported,
                "a matmul over several loads of weights"
            );
        }
        if tile.rows.end > loaded.tile.rows.end || tile.columns.end > loaded.tile.columns.end {
            return Err(missing());
        }
        let offset =
            offset_of(loaded.copy) + 4 * (tile.columns.start - loaded.tile.columns.start) as u32;
        let view = View::row(
            Space::Weights,
            Element::U32,
            offset,
            tile.columns.len() as u16,
        );
        Ok((
            loaded,
            View {
                partition: (tile.rows.start - loaded.tile.rows.start) as u8,
                ..view
            },
        ))
    }
}

impl Emulator<'_, '_> {
    /// `owner` is the operation's index, if other instructions share it.
    pub fn load_weights(&mut self, core: usize, load: &LoadWeights, owner: Option<u32>) -> Result {
        let LoadWeights {
            mut compute,
            ref tile,
            element,
            transpose,
            double_row,
        } = *load;
        let array = &mut self.machine.cores[core].array;
        array.set(tile, None);
        let planes = compute
            .inputs
            .iter()
            .filter_map(Operand::view)
            .map(View::extent);
        let source = planes.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        let (copy, fill) =
            self.host.cores[core]
                .weights
                .copy_for(array, owner, source.unwrap_or(0..0));
        array.set(
            tile,
            Some(Loaded {
                copy,
                tile: tile.clone(),
                element,
                transpose,
                double_row,
            }),
        );
        compute.dst.offset = offset_of(copy);
        if fill {
            self.compute(core, &compute)
        } else {
            Ok(())
        }
    }

    /// Notes the partitions and banks in which a matmul begins a sum.
    pub fn begin_sums(&mut self, core: usize, dst: &View, partitions: usize, fresh_banks: usize) {
        if fresh_banks > 0 {
            let bank = (dst.offset / Chip::PSUM_BANK_BYTES) as usize;
            let rows = u128::MAX >> (128 - partitions) << dst.partition;
            let banks = self.machine.cores[core]
                .begun
                .iter_mut()
                .skip(bank - bank % fresh_banks);
            banks.take(fresh_banks).for_each(|begun| *begun |= rows);
        }
    }

    pub fn matmul(&mut self, core: usize, matmul: &Matmul) -> Result {
        let Matmul {
            product,
            src,
            second_plane,
            tile,
            ..
        } = matmul;
        if let Ok(dst) = matmul.sums.as_ref().or(matmul.moved.as_ref()) {
            self.begin_sums(core, dst, tile.columns.len(), product.fresh_banks);
        }
        let (loaded, weights) = self.machine.cores[core].array.weights(tile)?;
        let same_mode = loaded.double_row == second_plane.is_some();
        ensure!(
            same_mode,
            Illegal,
            "the weights' load and the matmul must both have `double_row`, or neither"
        );
        if loaded.transpose {
            ensure!(
                loaded.element.bytes() == src.element.bytes(),
                Illegal,
                "the weights' type differs from the matmul's"
            );
            let dst = matmul.moved.clone()?;
            self.note_write(core, &dst);
            return transpose(
                self.on_chip(core),
                [&dst, src, &weights],
                *product,
                &mut self.host.scratch,
            );
        }
        let same_kind =
            loaded.element == src.element || loaded.element.is_float() && src.element.is_float();
        ensure!(
            same_kind,
            Illegal,
            "the weights' type differs from the matmul's"
        );
        let second_plane = second_plane.map_or(Operand::NONE, Operand::View);
        let inputs = [
            Operand::View(*src),
            Operand::View(weights),
            second_plane,
            Operand::NONE,
        ];
        let computation = Computation::Matmul(Product {
            pairs: loaded.double_row.then_some(loaded.element),
            ..*product
        });
        let partitions = tile.columns.len();
        self.compute(
            core,
            &Compute {
                computation,
                partitions,
                dst: matmul.sums.clone()?,
                inputs,
                whole: false,
            },
        )
    }
}
