//! Values that pass from SBUF through an engine's registers.

use opentrn_isa::{self as isa, DataSource, Register, layouts};

use super::operands::Operands;
use crate::ir::*;

pub(super) const OFFSET: Register = Register(58);
const PAST_LIMIT: Register = Register(59);
/// The low and the high word of each operand of a `register_alu`.
const LEFT: [Register; 2] = [Register(54), Register(55)];
const RIGHT: [Register; 2] = [Register(56), Register(57)];

/// The first of the registers that count the `rounds` of loops, one for each depth.
const FIRST_COUNTER: u8 = 32;
/// The first of the pairs of registers that keep displacements.
const FIRST_KEPT: u8 = 16;
const KEPT: usize = (FIRST_COUNTER - FIRST_KEPT) as usize / 2;

pub(super) fn counter(depth: usize) -> Register {
    Register(FIRST_COUNTER + depth as u8)
}

pub(super) fn set(register: Register, value: u32) -> isa::Op {
    let mut fields = layouts::Move {
        count: 1,
        dtype: Dtype::U32,
        source: DataSource::Immediate,
        ..Default::default()
    };
    fields.dst[0] = register;
    fields.values[0] = Word(value);
    isa::Op::Move(fields)
}

/// `dst = src op value`. In 64 bits, each upper half is in the next register.
pub(super) fn with_constant(
    op: AluOp,
    dtype: Dtype,
    [dst, src]: [Register; 2],
    value: u64,
) -> isa::Op {
    let upper = |low: Register| match bytes_of(dtype) {
        8 => Register(low.0 + 1),
        _ => Register::default(),
    };
    isa::Op::Alu(layouts::RegisterAlu {
        op,
        dtype,
        dst,
        dst_high: upper(dst),
        src0: src,
        src0_high: upper(src),
        source: DataSource::Immediate,
        value,
        ..Default::default()
    })
}

/// The products of indices and steps that one engine has in its registers. Loading an index takes
/// as long as six operations on registers, and one index displaces many transfers.
#[derive(Default)]
pub(super) struct Displacements {
    kept: [Option<(View, u32, Dtype)>; KEPT],
    /// The place that has been in use for longest.
    oldest: usize,
}

impl Displacements {
    /// Sets [`OFFSET`] to `base + index * step`, computed in `dtype`.
    pub fn displace(
        &mut self,
        operands: Operands,
        wanted @ (index, step, dtype): (View, u32, Dtype),
        base: u64,
        out: &mut Vec<isa::Op>,
    ) {
        let known = self.kept.iter().position(|kept| *kept == Some(wanted));
        let place = known.unwrap_or(self.oldest);
        let product = Register(FIRST_KEPT + 2 * place as u8);
        if known.is_none() {
            // A pinned tile can be written under another name.
            self.kept[place] = Some(wanted).filter(|_| operands.kernel.pin(index.buffer).is_none());
            self.oldest = (place + 1) % KEPT;
            out.push(load(operands, product, &index));
            let halves = [Register(product.0 + 1), product];
            let sign = || with_constant(AluOp::ArithShiftRight, Dtype::I32, halves, 31);
            out.extend((dtype == Dtype::U64).then(sign));
            out.push(with_constant(
                AluOp::Multiply,
                dtype,
                [product; 2],
                step.into(),
            ));
        }
        out.push(with_constant(AluOp::Add, dtype, [OFFSET, product], base));
    }

    /// Drops the products of the indices in this tile.
    pub fn forget(&mut self, tile: BufferId) {
        for kept in &mut self.kept {
            kept.take_if(|(index, ..)| index.buffer == tile);
        }
    }
}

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
    let alu = |op, dst, src, value: u32| with_constant(op, Dtype::U32, [dst, src], value.into());
    let spoil = layouts::RegisterAlu {
        op: AluOp::Or,
        dtype: Dtype::U32,
        dst: OFFSET,
        src0: OFFSET,
        source: DataSource::Register,
        src1: PAST_LIMIT,
        ..Default::default()
    };
    [
        load(operands, OFFSET, index),
        alu(AluOp::Ge, PAST_LIMIT, OFFSET, limit),
        alu(AluOp::Multiply, PAST_LIMIT, PAST_LIMIT, u32::MAX),
        alu(AluOp::Multiply, OFFSET, OFFSET, step),
        alu(AluOp::Add, OFFSET, OFFSET, base),
        isa::Op::Alu(spoil),
    ]
}
