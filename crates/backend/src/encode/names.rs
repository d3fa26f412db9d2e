//! The labels of buffers, as the debug info keeps them.

use std::ops::Range;

use opentrn_isa::Memory;
use opentrn_neff::{TensorLabel, TensorNames, TileUse};
use smallvec::SmallVec;

use super::operands::Operands;
use crate::ir::*;

/// All but the empty one, so each is at one less than its [`LabelId`].
pub(super) fn labels(kernel: &Kernel) -> TensorNames {
    let mut names = TensorNames::default();
    names
        .labels
        .extend(kernel.labels.iter().skip(1).map(|label| {
            let origin = kernel.origin(label.origin);
            TensorLabel {
                name: label.name.clone(),
                dtype: label.dtype.clone(),
                shape: label.shape.clone(),
                file: origin.file.clone(),
                line: origin.line,
                first_partition: label.first_partition.into(),
            }
        }));
    names
}

/// Notes the labelled tiles of an operation that has been encoded in these slots.
pub(super) fn add_tiles(
    names: &mut TensorNames,
    operands: Operands,
    op: &Op,
    engine: Engine,
    slots: Range<u32>,
) {
    let kernel = operands.kernel;
    let mut seen = SmallVec::<[BufferId; 4]>::new();
    op.for_each_operand(|_, view| {
        let buffer = kernel.buffer(view.buffer);
        if buffer.label == LabelId::new(0) || !buffer.space.on_chip() || seen.contains(&view.buffer)
        {
            return;
        }
        seen.push(view.buffer);
        let tile = TileUse {
            slots: slots.clone(),
            label: buffer.label.raw() - 1,
            memory: match buffer.space {
                Space::Psum => Memory::Psum,
                _ => Memory::Sbuf,
            },
            address: operands.base(view.buffer) as u32 + kernel.label(view.buffer).offset,
        };
        names.add_use(engine, tile);
    });
}
