//! Values that pass from SBUF through an engine's registers.

use opentrn_isa::{self as isa, DataSource, Register, layouts};

use super::operands::Operands;
use crate::ir::*;

pub(super) const OFFSET: Register = Register(58);
const PAST_LIMIT: Register = Register(59);

pub(super) fn load(operands: Operands, register: Register, word: &View) -> isa::Op {
    let mut data = [0; 32];
    data[0] = register.0;
    let dtype = Dtype::U32;
    let offset = operands.address(word).0;
    isa::Op::Load(layouts::VariableAccess {
        data,
        dtype,
        offset,
        counts: [1, 1],
        steps: [1, 1],
        ..Default::default()
    })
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
