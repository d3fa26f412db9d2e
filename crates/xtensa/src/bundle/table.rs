//! The encodings of the bundles' slots, read from `slots/*.txt`.
//!
//! They are inferred from a public listing's pairs of bytes and text. A line `slot NAME BITS` lists
//! the bundle's bits that make the slot's word, lowest first. Each line after it is an operation:
//! its name, the word with all operands zero, its evidence, and its operands as `KIND:BITS`, in
//! bits of that word. A bit that no operand owns must match. So a field whose upper bits no pair
//! shows is declared narrower than it is, and a word that uses them is unknown, not misread.
//!
//! | Evidence | |
//! |---|---|
//! | a number | of the pairs that show the operation in this slot |
//! | `order` | no pair does. Like operations are numbered alphabetically, and this is its place |
//! | `use` | no pair does. It follows from what the vendor's sort library does with it |
//!
//! | Kind | The field holds |
//! |---|---|
//! | `a`, `v`, `vb`, `u`, `wv`, `gr` | a register of that file |
//! | `n`, `signed` | a number. `*4` scales it, and `+1` is added |
//! | `step` | a number whose two highest values stand for -2 and -1 |
//! | `32-n` | 32 less a shift |
//! | `const`, `uconst` | a position among the constants of branches |
//! | `target`, `end`, `back` | a distance from `pc + 4`: signed, forwards, or backwards |

use crate::instruction::{CONSTANTS, UNSIGNED_CONSTANTS};

/// Positions of bits, lowest first.
pub(super) struct Field(Vec<u8>);

impl Field {
    fn parse(text: &str) -> Option<Field> {
        let mut bits = Vec::new();
        for range in text.split_terminator(',') {
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            bits.extend(low.parse::<u8>().ok()?..=high.parse().ok()?);
        }
        Some(Field(bits))
    }

    pub fn mask(&self) -> u128 {
        self.0.iter().fold(0, |mask, bit| mask | 1 << bit)
    }

    pub fn read(&self, word: u128) -> u32 {
        (self.0.iter()).rfold(0, |value, bit| value << 1 | (word >> bit) as u32 & 1)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// With the prefix of its file.
    Register(&'static str),
    Unsigned,
    Signed,
    Step,
    Complement,
    Constant,
    UnsignedConstant,
    Target,
    End,
    Back,
}

pub(super) struct Operand {
    pub kind: Kind,
    pub field: Field,
    scale: u32,
    bias: u32,
}

impl Operand {
    fn parse(text: &'static str) -> Option<Operand> {
        let (kind, bits) = text.split_once(':')?;
        let (kind, scale) = kind.split_once('*').unwrap_or((kind, "1"));
        let (kind, bias) = kind.split_once('+').unwrap_or((kind, "0"));
        let kind = match kind {
            "a" | "v" | "vb" | "u" | "wv" | "gr" => Kind::Register(kind),
            "n" => Kind::Unsigned,
            "signed" => Kind::Signed,
            "step" => Kind::Step,
            "32-n" => Kind::Complement,
            "const" => Kind::Constant,
            "uconst" => Kind::UnsignedConstant,
            "target" => Kind::Target,
            "end" => Kind::End,
            "back" => Kind::Back,
            _ => return None,
        };
        Some(Operand {
            kind,
            field: Field::parse(bits)?,
            scale: scale.parse().ok()?,
            bias: bias.parse().ok()?,
        })
    }

    pub fn is_address(&self) -> bool {
        matches!(self.kind, Kind::Target | Kind::End | Kind::Back)
    }

    /// What it stands for in a slot's word, in a bundle at `pc`.
    pub fn value(&self, word: u32, pc: u32) -> u32 {
        let held = self.field.read(word.into());
        let count = 1u32 << self.field.0.len();
        let negative_from = |first: u32| held.wrapping_sub(if held < first { 0 } else { count });
        let number = match self.kind {
            Kind::Register(_) | Kind::Unsigned | Kind::End => held,
            Kind::Signed | Kind::Target => negative_from(count / 2),
            Kind::Step => negative_from(count - 2),
            Kind::Back => negative_from(0),
            Kind::Complement => 32 - held,
            Kind::Constant => CONSTANTS[held as usize] as u32,
            Kind::UnsignedConstant => UNSIGNED_CONSTANTS[held as usize],
        };
        match self.is_address() {
            true => pc.wrapping_add(4).wrapping_add(number),
            false => number.wrapping_mul(self.scale).wrapping_add(self.bias),
        }
    }
}

pub(super) struct Encoding {
    pub name: &'static str,
    pub operands: Vec<Operand>,
    pub opcode: u32,
    /// The bits that no operand owns.
    pub fixed: u32,
}

impl Encoding {
    fn parse(line: &'static str) -> Option<Encoding> {
        let mut words = line.split_whitespace();
        let name = words.next()?;
        let opcode = u32::from_str_radix(words.next()?, 16).ok()?;
        let operands: Vec<_> = words.skip(1).map(Operand::parse).collect::<Option<_>>()?;
        let fixed = (operands.iter()).fold(!0, |fixed, each| fixed & !each.field.mask() as u32);
        Some(Encoding {
            name,
            operands,
            opcode,
            fixed,
        })
    }
}

pub(super) struct Slot {
    pub bits: Field,
    pub encodings: Vec<Encoding>,
}

pub(super) fn parse(text: &'static str) -> Option<Vec<Slot>> {
    let mut slots: Vec<Slot> = Vec::new();
    let lines = text.lines();
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        match line.strip_prefix("slot ") {
            Some(rest) => slots.push(Slot {
                bits: Field::parse(rest.split_once(' ').map_or("", |(_, bits)| bits))?,
                encodings: Vec::new(),
            }),
            None => slots.last_mut()?.encodings.push(Encoding::parse(line)?),
        }
    }
    Some(slots)
}
