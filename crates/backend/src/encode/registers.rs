//! Values that pass from SBUF through an engine's registers.

use opentrn_isa::{self as isa, DataSource, Register, layouts};

use super::operands::Operands;
use crate::ir::*;

pub(super) const OFFSET: Register = Register(58);
const PAST_LIMIT: Register = Register(59);
/// The low and the high word of each operand of a `register_alu`.
const LEFT: [Register; 2] = [Register(54), Register(55)];
const RIGHT: [Register; 2] = [Register(56), Register(57)];

/// Between consecutive words of SBUF and these registers.
fn access(operands: Operands, registers: &[Register], first: &View) -> layouts::VariableAccess {
    let mut data = [0; 32];
    for (number, register) in data.iter_mut().zip(registers) {
        *number = register.0;
    }
    layouts::VariableAccess {
        data,
        dtype: Dtype::U32,
        offset: operands.address(first).0,
        counts: [registers.len() as u8, 1],
        steps: [1, 1],
        ..Default::default()
    }
}

pub(super) fn load(operands: Operands, register: Register, word: &View) -> isa::Op {
    isa::Op::Load(access(operands, &[register], word))
}

/// The instructions of a `register_alu`.
pub(super) fn arithmetic(operands: Operands, op: &Op, out: &mut Vec<isa::Op>) {
    let Op::RegisterAlu {
        op,
        dst,
        a,
        b,
        low,
        high,
    } = op
    else {
        return;
    };
    let words = bytes_of(dst.dtype) as usize / 4;
    out.push(match a {
        Some(a) => isa::Op::Load(access(operands, &LEFT[..words], a)),
        None => {
            let mut zeros = layouts::Move {
                count: words as u8,
                dtype: Dtype::U32,
                source: DataSource::Immediate,
                ..Default::default()
            };
            zeros.dst[..words].copy_from_slice(&LEFT[..words]);
            isa::Op::Move(zeros)
        }
    });
    let upper = |pair: [Register; 2]| pair[..words].get(1).copied().unwrap_or_default();
    let mut alu = layouts::RegisterAlu {
        op: *op,
        dtype: a.map_or(dst.dtype, |a| a.dtype),
        dst: LEFT[0],
        dst_high: upper(LEFT),
        src0: LEFT[0],
        src0_high: upper(LEFT),
        ..Default::default()
    };
    if let Some(b) = b {
        out.push(isa::Op::Load(access(operands, &RIGHT[..words], b)));
        alu.source = DataSource::Register;
        alu.src1 = RIGHT[0];
        alu.src1_high = upper(RIGHT);
    } else {
        let high = if words == 2 { high.0 } else { 0 };
        alu.source = DataSource::Immediate;
        alu.value = u64::from(high) << 32 | u64::from(low.0);
    }
    out.push(isa::Op::Alu(alu));
    out.push(isa::Op::Store(access(operands, &LEFT[..words], dst)));
}

/// Sets [`OFFSET`] to `base + index * step`. From `limit` on it is all ones, which lies outside
/// every memory.
pub(super) fn displace(
    operands: Operands,
    index: &View,
    step: u32,
    limit: u32,
    base: u32,
) -> [isa::Op; 6] {
    let alu = |op, dst, src0, value: u32| layouts::RegisterAlu {
        op,
        dtype: Dtype::U32,
        dst,
        src0,
        source: DataSource::Immediate,
        value: value.into(),
        ..Default::default()
    };
    let spoil = layouts::RegisterAlu {
        source: DataSource::Register,
        src1: PAST_LIMIT,
        ..alu(AluOp::Or, OFFSET, OFFSET, 0)
    };
    [
        load(operands, OFFSET, index),
        isa::Op::Alu(alu(AluOp::Ge, PAST_LIMIT, OFFSET, limit)),
        isa::Op::Alu(alu(AluOp::Multiply, PAST_LIMIT, PAST_LIMIT, u32::MAX)),
        isa::Op::Alu(alu(AluOp::Multiply, OFFSET, OFFSET, step)),
        isa::Op::Alu(alu(AluOp::Add, OFFSET, OFFSET, base)),
        isa::Op::Alu(spoil),
    ]
}
