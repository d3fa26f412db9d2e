//! Transfers that add, that transpose, or whose addresses only the run decides.

use opentrn_isa::{
    self as isa, BoundCheck, DgeCompute, DgeKind, DmaAddress, Indirection, Pattern, layouts,
};
use opentrn_neff::{Descriptor, DmaOp, Source};
use smallvec::smallvec;

use super::{Declarations, RINGS, Traffic};
use crate::encode::descriptors::Side;
use crate::encode::registers::{OFFSET, displace};
use crate::ir::*;
use crate::order::Signal;

/// The run's length in bytes, in which 0 stands for 65,536, and the loops around it.
fn shape(side: &Side) -> (u16, Pattern<2, i32>) {
    let loops = side.loops[1..].iter().filter(|(count, _)| *count > 1);
    let loops: Vec<_> = loops
        .map(|&(count, step)| (count as u16, step as i32))
        .collect();
    (
        (side.loops[0].0 * side.dtype.size() as u64) as u16,
        Pattern::new(&loops).unwrap_or_default(),
    )
}

/// The form whose offset has its upper half in the next register.
fn widened(address: DmaAddress) -> DmaAddress {
    let (marker, id, offset) = match address {
        DmaAddress::VariableAt { id, offset } => (0x1c, id, offset),
        DmaAddress::TableAt { index, offset } => (0x2c, index, offset),
        other => return other,
    };
    DmaAddress::Raw(marker << 56 | u64::from(id) << 32 | u64::from(offset.0))
}

impl Declarations<'_> {
    /// Notes that a statement may have changed indices that registers hold.
    pub fn note_writes(&mut self, op: &Op) {
        if self.displacements.is_empty() {
            return;
        }
        op.for_each_operand(|role, view| {
            let engines = self.displacements.values_mut();
            (engines.filter(|_| role != Role::Read)).for_each(|kept| kept.forget(view.buffer));
        });
    }

    /// The next block can be reached in several ways, with other values in the registers.
    pub fn end_block(&mut self) {
        self.displacements.clear();
    }

    pub(super) fn sum(
        &mut self,
        engine: Engine,
        traffic: Traffic,
        dst: &Region,
        sources: &[Region],
    ) -> (Signal, isa::Op) {
        let sources = sources
            .iter()
            .map(|source| Source {
                access: self.side(source).merged(),
                scale: 1.0,
            })
            .collect();
        let descriptor = Descriptor {
            op: DmaOp::Add,
            sources,
            destination: self.side(dst).merged(),
        };
        self.start_block(engine, traffic, smallvec![descriptor])
    }

    pub(super) fn transpose(
        &mut self,
        engine: Engine,
        traffic: Traffic,
        dst: &Region,
        src: &Region,
    ) -> (Signal, isa::Op) {
        let [from, to] = [src, dst].map(|view| {
            let mut side = self.side(view);
            if self.operands.kernel.space(view).on_chip() {
                side.loops[1..].rotate_right(1);
            }
            side
        });
        let shape = [1, 1, from.loops[1].0 as u32, from.loops[0].0 as u32];
        let op = DmaOp::Transpose {
            shape,
            element_size: bytes_of(src.dtype) as u32,
        };
        self.start_block(
            engine,
            traffic,
            smallvec![Descriptor::new(op, from.merged(), to.merged())],
        )
    }

    /// Adds the instructions of a transfer that uses DGE, and returns its signal; `None` for any
    /// other operation.
    pub fn described_transfer(
        &mut self,
        op: &Op,
        engine: Engine,
        out: &mut Vec<isa::Op>,
    ) -> Option<Signal> {
        let (Op::DynamicDma {
            dst,
            src,
            step,
            on_dst,
            skip,
            ..
        }
        | Op::IndexedDma {
            dst,
            src,
            step,
            on_dst,
            skip,
            ..
        }) = op
        else {
            return None;
        };
        let position = self.queue(engine, Traffic::Described);
        let semaphores = &self.core.queues[position].semaphores;
        let started = &mut self.queues[position].2;
        let semaphore = semaphores[*started as usize % semaphores.len()];
        *started += 1;

        let sides = [self.side(src), self.side(dst)];
        let mut shapes = sides.each_ref().map(shape);
        let mut bounds = [BoundCheck::default(); 2];
        let listed = [src, dst].map(|side| self.listed(side.buffer));
        let mut addresses = [0, 1].map(|side| {
            let id = sides[side].variable;
            let offset = sides[side].offset as u32;
            match listed[side] {
                Some(index) => DmaAddress::Table { index, offset },
                None => DmaAddress::Variable { id, offset },
            }
        });
        let moved = usize::from(*on_dst);
        let mut kind = DgeKind::Direct;
        let mut extension = layouts::DgeExtension::default();
        bounds[moved] = BoundCheck(if *skip { 0xc0 } else { 0x80 });
        if let Op::DynamicDma { index, limit, .. } = op {
            let Side {
                variable: id,
                offset: base,
                ..
            } = sides[moved];
            let bytes = self.operands.kernel.buffer([src, dst][moved].buffer).bytes;
            let is_wide = *limit == NO_LIMIT && bytes > u32::MAX.into();
            if *limit == NO_LIMIT {
                let dtype = if is_wide { Dtype::U64 } else { Dtype::U32 };
                let kept = self.displacements.entry(engine as usize).or_default();
                kept.displace(self.operands, (*index, *step, dtype), base, out);
            } else {
                out.extend(displace(self.operands, index, *step, *limit, base as u32));
            }
            let offset = OFFSET;
            addresses[moved] = match listed[moved] {
                Some(index) => DmaAddress::TableAt { index, offset },
                None => DmaAddress::VariableAt { id, offset },
            };
            if is_wide {
                addresses[moved] = widened(addresses[moved]);
            }
        } else if let Op::IndexedDma { indices, add, .. } = op {
            let [inner, outer] = shapes[1 - moved].1.counts;
            shapes[moved].1 = Pattern {
                steps: [*step as i32, 1],
                counts: [inner * outer, 1],
            };
            kind = DgeKind::Indirect;
            extension.mode = if *on_dst {
                Indirection::Scatter
            } else {
                Indirection::Gather
            };
            extension.compute = if *add {
                DgeCompute::Add
            } else {
                DgeCompute::None
            };
            (extension.index_partitions, extension.index_error) = (indices.partitions, !skip);
            *if *on_dst {
                &mut extension.dst_indices
            } else {
                &mut extension.src_indices
            } = self.operands.address(indices);
        }
        out.push(isa::Op::Dma(layouts::Dge {
            kind,
            src: addresses[0],
            src_run: shapes[0].0,
            src_loops: shapes[0].1,
            src_type: src.dtype,
            src_bound: bounds[0],
            dst: addresses[1],
            dst_run: shapes[1].0,
            dst_loops: shapes[1].1,
            dst_type: dst.dtype,
            dst_bound: bounds[1],
            semaphore,
            increment: RINGS,
            ..Default::default()
        }));
        out.push(isa::Op::DmaExtension(extension));
        Some(Signal {
            semaphore,
            amount: RINGS.into(),
            batched: false,
        })
    }
}
