//! Collectives and rank numbers, with the manifest's lists of ranks.

use opentrn_isa::{self as isa, DmaAddress, Pattern, Register, layouts};
use serde_json::json;

use super::{Declarations, PARTITION_STEP};
use crate::ir::*;
use crate::order::Signal;

const RANK: Register = Register(57);

/// The position of `entry`, which is added if it is new.
fn intern<T: PartialEq>(list: &mut Vec<T>, entry: T) -> u16 {
    list.iter()
        .position(|known| *known == entry)
        .unwrap_or_else(|| {
            list.push(entry);
            list.len() - 1
        }) as u16
}

impl Declarations<'_> {
    /// The variable, and the offset in it.
    fn start(&mut self, view: &View) -> (u32, u32) {
        match self.variable(view.buffer) {
            0 => (0, self.operands.address(view).0),
            id => (id, view.offset as u32),
        }
    }

    fn operand(&mut self, view: &View) -> (DmaAddress, Pattern<2, i32, u32>) {
        let (id, offset) = self.start(view);
        let mut loops = [(1, 1); 2];
        loops
            .iter_mut()
            .zip(view.dims.iter().rev())
            .for_each(|(each, dim)| *each = (dim.count, dim.step));
        if id == 0 {
            loops[1] = (
                view.partitions.into(),
                PARTITION_STEP / bytes_of(view.dtype) as i32,
            );
        }
        (
            DmaAddress::Variable { id, offset },
            Pattern::new(&loops).unwrap_or_default(),
        )
    }

    /// The two slots of a collective, and its signal; `None` for any other operation.
    pub fn collective(&mut self, op: &Op) -> Option<(Signal, [isa::Op; 2])> {
        let (kind, op, ranks, dst, src, second, dimension, src1_mask) = match op {
            Op::Collective {
                kind,
                op,
                ranks,
                dst,
                src,
                term,
                along,
                ..
            } => (*kind, *op, ranks, dst, src, *term, *along, 0),
            Op::VariableCollective {
                gathers,
                ranks,
                dst,
                src,
                counts,
                counts_known,
                has_offsets,
            } => {
                let kind = if *gathers {
                    CollectiveKind::AllGatherV
                } else {
                    CollectiveKind::AllToAllV
                };
                let mask = 3 | u8::from(*counts_known) << 2 | u8::from(*has_offsets) << 3;
                (kind, AluOp::Bypass, ranks, dst, src, Some(*counts), 0, mask)
            }
            Op::Send { peer, src } => return Some(self.message(true, *peer, src)),
            Op::Receive { peer, dst } => return Some(self.message(false, *peer, dst)),
            _ => return None,
        };
        let group = match kind {
            CollectiveKind::Permute | CollectiveKind::PermuteReduce => intern(
                &mut self.core.src_target_pairs,
                ranks.iter().map(|pair| [pair[0], pair[1]]).collect(),
            ),
            _ => intern(&mut self.core.replica_groups, ranks.clone()),
        };
        let (src0, src0_loops) = self.operand(src);
        let (dst, dst_loops) = self.operand(dst);
        let (src1, src1_loops) = second.map(|view| self.operand(&view)).unwrap_or_default();
        let dtype = src.dtype;
        let dimension = dimension as u8;
        let first = layouts::Collective2 {
            kind,
            op,
            dtype,
            dimension,
            src0,
            src0_loops,
            src1,
            src1_loops,
        };
        let second = layouts::CollectiveExtension {
            dst,
            dst_loops,
            group,
            src1_mask,
            ..Default::default()
        };
        Some((
            self.collective_signal(),
            [
                isa::Op::Collective2(first),
                isa::Op::CollectiveExtension(second),
            ],
        ))
    }

    /// It needs no extension, so its second slot does nothing.
    fn message(&mut self, send: bool, peer: u32, data: &View) -> (Signal, [isa::Op; 2]) {
        let (var, offset) = self.start(data);
        let bytes = data.elements() * bytes_of(data.dtype);
        let message = layouts::SendReceive {
            send,
            peer: peer.into(),
            var,
            offset: offset.into(),
            bytes,
        };
        (
            self.collective_signal(),
            [
                isa::Op::SendReceive(message),
                isa::Op::Nop(Default::default()),
            ],
        )
    }

    /// All share one stream and one semaphore.
    fn collective_signal(&mut self) -> Signal {
        self.core
            .settings
            .insert("cc_streams".into(), json!({"num_streams": 1}));
        let semaphore = *self.collective_semaphore.get_or_insert_with(|| {
            self.next_semaphore += 1;
            self.next_semaphore - 1
        });
        Signal {
            semaphore,
            amount: 1,
            batched: false,
        }
    }

    pub fn rank(&mut self, dst: &View, ring: &[Vec<u32>], hops: u32) -> [isa::Op; 2] {
        let (var, offset) = self.start(dst);
        let mut data = [0; 32];
        data[0] = RANK.0;
        let load = match hops {
            0 => isa::Op::GlobalRank(layouts::GlobalRank {
                dst: RANK,
                unknown: 0,
            }),
            _ => {
                let group = intern(&mut self.core.replica_groups, ring.to_vec());
                let iteration = hops as u16;
                isa::Op::CurrentRank(layouts::CurrentRank {
                    dst: RANK,
                    group,
                    iteration,
                    ..Default::default()
                })
            }
        };
        let dtype = Dtype::U32;
        let counts = [1, 1];
        let steps = [1, 1];
        [
            load,
            isa::Op::Store(layouts::VariableAccess {
                data,
                dtype,
                var,
                offset,
                counts,
                steps,
                ..Default::default()
            }),
        ]
    }
}
