//! The wide instructions, each a bundle of operations in slots.
//!
//! All formats are known by length. A bundle is decoded only if `table` explains every bit of it.

mod sequence;
mod table;

use std::fmt;
use std::sync::LazyLock;

pub(crate) use self::sequence::REGISTERS;
use self::table::{Encoding, Kind, Slot};

pub(crate) struct Format {
    pub name: &'static str,
    pub bytes: usize,
    pub slots: &'static str,
    mask: u32,
    bits: u32,
    /// Empty where the pairs are too few to tell the slots' bits apart.
    table: &'static str,
}

macro_rules! formats {
    ($(
        $name:literal $bytes:literal $mask:literal $bits:literal $slots:literal $($table:literal)?;
    )*) => {
        pub(crate) static FORMATS: &[Format] = &[$(Format {
            name: $name,
            bytes: $bytes,
            slots: $slots,
            mask: $mask,
            bits: $bits,
            table: concat!($(include_str!(concat!("../../slots/", $table)))?),
        }),*];
    };
}

formats! {
    "F0"  16 0x0b00_000f 0x0100_000f "ldst, ld, mul, alu" "f0.txt";
    "F1"  16 0x3700_000f 0x0300_000f "ldstalu, ld, mul, alu" "f1.txt";
    "F2"  16 0x3700_000f 0x3300_000f "ldst, ld, mul, alu";
    "F3"  16 0x0800_000f 0x0000_000e "ldst, ld, mul, alu, alu";
    "F4"  16 0x0b00_000f 0x0900_000f "ld, ld, mul, alu";
    "F6"  16 0x3700_000f 0x2300_000f "ldst, ld, mul, alu";
    "F7"  16 0x3700_000f 0x1300_000f "ldst, ld, mul, alu";
    "F11" 16 0x0800_000f 0x0800_000e "ld, alu, mul, alu, alu";
    "N0"   8 0x0900_000f 0x0000_000f "ldst, none, none, alu" "n0.txt";
    "N1"   8 0x1900_000f 0x0800_000f "ldst, none, mul" "n1.txt";
    "N2"   8 0x1900_000f 0x1800_000f "ldst, ld" "n2.txt";
    // In no document. The vendor's library has two, with which it reads the engine's instructions.
    "Q"   16 0xff00_000f 0x1f00_000f "queue" "q.txt";
}

static SLOTS: LazyLock<Vec<Vec<Slot>>> = LazyLock::new(|| {
    let parse = |format: &Format| table::parse(format.table).expect("the tables are well formed");
    FORMATS.iter().map(parse).collect()
});

/// The position in [`FORMATS`] of the one that starts with these four bytes.
pub(crate) fn find(word: u32) -> Option<usize> {
    (FORMATS.iter()).position(|format| word & format.mask == format.bits)
}

/// What one slot holds.
#[derive(Clone, Copy)]
struct Operation {
    encoding: &'static Encoding,
    word: u32,
}

pub(crate) struct Bundle {
    pc: u32,
    operations: Vec<Operation>,
}

impl Bundle {
    /// Decodes the start of `code`, which lies at `pc`.
    pub fn decode(code: &[u8], pc: u32) -> Option<Bundle> {
        let number = find(u32::from_le_bytes(*code.first_chunk()?))?;
        let format = &FORMATS[number];
        let slots = &SLOTS[number];
        let bytes = code.get(..format.bytes)?.iter();
        let bits = bytes.rfold(0u128, |bits, &byte| bits << 8 | u128::from(byte));
        let owned =
            (slots.iter()).fold(format.mask.into(), |all: u128, slot| all | slot.bits.mask());
        if slots.is_empty() || bits & !owned != 0 {
            return None;
        }
        let operation = |slot: &'static Slot| {
            let word = slot.bits.read(bits);
            let encoding = (slot.encodings.iter()).find(|each| word & each.fixed == each.opcode)?;
            Some(Operation { encoding, word })
        };
        let operations = slots.iter().map(operation).collect::<Option<_>>()?;
        Some(Bundle { pc, operations })
    }

    /// Where it may go. Only the first slot branches.
    pub fn target(&self) -> Option<u32> {
        let Operation { encoding, word } = self.operations[0];
        let last = encoding.operands.last().filter(|last| last.is_address())?;
        Some(last.value(word, self.pc))
    }

    pub fn always_jumps(&self) -> bool {
        self.operations[0].encoding.name == "j"
    }
}

/// In the spelling of Cadence's tools.
impl fmt::Display for Bundle {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (slot, &Operation { encoding, word }) in self.operations.iter().enumerate() {
            write!(f, "{} {}", if slot == 0 { "{" } else { ";" }, encoding.name)?;
            for (position, operand) in encoding.operands.iter().enumerate() {
                f.write_str(if position == 0 { " " } else { ", " })?;
                let value = operand.value(word, self.pc);
                let signed = value as i32;
                match operand.kind {
                    Kind::Register(file) => write!(f, "{file}{value}"),
                    _ if signed.unsigned_abs() < 256 && !operand.is_address() => {
                        write!(f, "{signed}")
                    }
                    _ => write!(f, "{value:#x}"),
                }?;
            }
        }
        f.write_str(" }")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_bit_and_no_word_has_two_meanings() {
        for (format, slots) in FORMATS.iter().zip(&*SLOTS) {
            let mut owned = u128::from(format.mask);
            for slot in slots {
                assert_eq!(owned & slot.bits.mask(), 0, "{}", format.name);
                owned |= slot.bits.mask();
                for (position, one) in slot.encodings.iter().enumerate() {
                    assert_eq!(one.opcode & !one.fixed, 0, "{}", one.name);
                    for other in &slot.encodings[..position] {
                        let differ = (one.opcode ^ other.opcode) & one.fixed & other.fixed;
                        assert_ne!(differ, 0, "{} and {}", one.name, other.name);
                    }
                }
            }
        }
    }
}
