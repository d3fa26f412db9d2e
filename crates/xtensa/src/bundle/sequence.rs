//! A bundle as a sequence of plain instructions.
//!
//! All slots read before any writes. Only the first slot stores, branches or sets the shift amount,
//! so it goes last. Each other operation writes its first operand, and a load that steps also its
//! address. Where a later one names such a register, the sequence starts by copying it to a spare
//! register, which that one reads in its place.

use super::table::Kind;
use super::{Bundle, Operation};
use crate::instruction::{Instruction, Op};

/// In each file, with the spare ones. Programs see 16 address registers and 32 vector registers.
pub(crate) const REGISTERS: usize = 64;
const FIRST_SPARE: u8 = 32;

/// The prefix of its file, and its number.
type Register = (&'static str, u8);

impl Bundle {
    /// `None` if one of its operations is not executed.
    pub fn sequence(&self) -> Option<Vec<Instruction>> {
        let mut copies = Vec::new();
        let mut body = Vec::new();
        let mut written: Vec<Register> = Vec::new();
        let slots = self.operations.iter().rev();
        for &Operation { encoding, word } in slots.filter(|each| each.encoding.name != "nop") {
            let (op, places) = Op::in_slot(encoding.name)?;
            let earlier = written.len();
            let steps = encoding.name.ends_with("_ip") || encoding.name.ends_with("_xp");
            let mut instruction = Instruction::bare(op);
            for (position, (operand, place)) in encoding.operands.iter().zip(places).enumerate() {
                let value = operand.value(word, self.pc);
                let mut field = match operand.kind {
                    Kind::Constant | Kind::UnsignedConstant => operand.field.read(word.into()),
                    _ => value,
                } as u8;
                if let Kind::Register(file @ ("a" | "v")) = operand.kind {
                    let register = (file, field);
                    if written[..earlier].contains(&register) {
                        field = FIRST_SPARE + copies.len() as u8;
                        copies.push(copy(register, field));
                    }
                    written.extend((position == 0 || steps && *place == b's').then_some(register));
                }
                match place {
                    b'r' => instruction.r = field,
                    b's' => instruction.s = field,
                    b't' => instruction.t = field,
                    b'i' => instruction.imm = value,
                    b'm' => instruction.imm = (1 << value) - 1,
                    _ => {}
                }
            }
            body.push(instruction);
        }
        copies.extend(body);
        Some(copies)
    }
}

fn copy((file, from): Register, to: u8) -> Instruction {
    Instruction {
        r: to,
        s: from,
        ..Instruction::bare(if file == "a" {
            Op::MovA
        } else {
            Op::MoveVector
        })
    }
}
