//! Fields that name memory and registers.

use std::fmt::{self, Formatter};

use crate::field::{At, Field, call, enclosed, parse_list, print_list};
use crate::{Slot, Word};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Register(pub u8);

impl Field for Register {
    const BYTES: usize = 1;

    #[inline]
    fn read(slot: &Slot, at: At) -> Option<Self> {
        u8::read(slot, at).map(Register)
    }

    #[inline]
    fn write(&self, slot: &mut Slot, at: At) {
        self.0.write(slot, at);
    }

    fn print(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "r{}", self.0)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let number = text
            .strip_prefix(['r', 'R'])
            .and_then(|digits| digits.parse().ok());
        number
            .map(Register)
            .ok_or_else(|| "expected a register such as r3".into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Memory {
    Sbuf,
    Psum,
}

impl Memory {
    /// The distance between partitions in the address space.
    pub const fn stride(self) -> u32 {
        match self {
            Memory::Sbuf => 0x4_0000,
            Memory::Psum => 0x8000,
        }
    }

    const fn base(self) -> u32 {
        match self {
            Memory::Sbuf => 0,
            Memory::Psum => 0x200_0000,
        }
    }

    pub const fn name(self) -> &'static str {
        match self {
            Memory::Sbuf => "sbuf",
            Memory::Psum => "psum",
        }
    }
}

/// The address of an on-chip operand, or the register that holds it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Address(pub u32);

impl Address {
    const IN_REGISTER: u32 = 0x8000_0000;
    const OF_INDICES: u32 = 0x2000_0000;

    pub const fn new(memory: Memory, partition: u32, offset: u32) -> Address {
        Address(memory.base() + partition * memory.stride() + offset)
    }

    pub const fn in_register(register: Register) -> Address {
        Address(Self::IN_REGISTER | register.0 as u32)
    }

    pub fn register(self) -> Option<Register> {
        (self.0 & !0xff == Self::IN_REGISTER).then_some(Register(self.0 as u8))
    }

    /// Without the mark that says that it names an indirect operand's indices.
    pub const fn unmarked(self) -> Address {
        Address(self.0 & !Self::OF_INDICES)
    }

    /// Memory, partition and byte offset.
    pub fn place(self) -> Option<(Memory, u32, u32)> {
        let memory = if self.0 < Memory::Psum.base() {
            Memory::Sbuf
        } else {
            Memory::Psum
        };
        let within = self.0 - memory.base();
        (within / memory.stride() < 128).then_some((
            memory,
            within / memory.stride(),
            within % memory.stride(),
        ))
    }
}

impl Field for Address {
    const BYTES: usize = 4;

    #[inline]
    fn read(slot: &Slot, at: At) -> Option<Self> {
        u32::read(slot, at).map(Address)
    }

    #[inline]
    fn write(&self, slot: &mut Slot, at: At) {
        self.0.write(slot, at);
    }

    fn print(&self, f: &mut Formatter) -> fmt::Result {
        match (self.place(), self.register()) {
            (Some((memory, partition, offset)), _) => {
                write!(f, "{}({partition},{offset:#x})", memory.name())
            }
            (_, Some(register)) => register.print(f),
            _ => write!(f, "{:#x}", self.0),
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        let expected =
            || "expected sbuf(partition,offset), psum(partition,offset) or a register".to_string();
        let Some((name, partition, offset)) = call(text) else {
            let raw = || u32::parse(text).map(Address).map_err(|_| expected());
            return Register::parse(text)
                .map(Address::in_register)
                .or_else(|_| raw());
        };
        let memory = [Memory::Sbuf, Memory::Psum]
            .into_iter()
            .find(|m| m.name() == name)
            .ok_or_else(expected)?;
        let partition = u32::parse(partition)?;
        let offset = u32::parse(offset)?;
        if partition >= 128 || offset >= memory.stride() {
            return Err(format!(
                "{name} has partitions below 128 and offsets below {:#x}",
                memory.stride()
            ));
        }
        Ok(Address::new(memory, partition, offset))
    }
}

/// Nested loops, innermost first. On the wire all steps come before all counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pattern<const N: usize, Stride = i16, Count = u16> {
    pub steps: [Stride; N],
    pub counts: [Count; N],
}

impl<const N: usize, Stride: Copy + From<u8>, Count: Copy + From<u8>> Pattern<N, Stride, Count> {
    /// From `(count, step)` pairs, innermost first. `None` if there are more than `N`.
    pub fn new(loops: &[(Count, Stride)]) -> Option<Self> {
        let nth = |n: usize| loops.get(n).copied().unwrap_or((1.into(), 1.into()));
        (loops.len() <= N).then(|| Pattern {
            steps: std::array::from_fn(|n| nth(n).1),
            counts: std::array::from_fn(|n| nth(n).0),
        })
    }

    pub fn loops(&self) -> [(Count, Stride); N] {
        std::array::from_fn(|n| (self.counts[n], self.steps[n]))
    }
}

impl<const N: usize, Stride: Copy + Default, Count: Copy + Default> Default
    for Pattern<N, Stride, Count>
{
    fn default() -> Self {
        Pattern {
            steps: [Stride::default(); N],
            counts: [Count::default(); N],
        }
    }
}

impl<const N: usize, Stride: Field + Copy + From<u8>, Count: Field + Copy + From<u8>> Field
    for Pattern<N, Stride, Count>
{
    const BYTES: usize = N * (Stride::BYTES + Count::BYTES);

    #[inline]
    fn read(slot: &Slot, at: At) -> Option<Self> {
        let mut pattern = Self::default();
        for n in 0..N {
            pattern.steps[n] = Stride::read(slot, (at.byte + n * Stride::BYTES).into())?;
            pattern.counts[n] = Count::read(
                slot,
                (at.byte + N * Stride::BYTES + n * Count::BYTES).into(),
            )?;
        }
        Some(pattern)
    }

    #[inline]
    fn write(&self, slot: &mut Slot, at: At) {
        for n in 0..N {
            self.steps[n].write(slot, (at.byte + n * Stride::BYTES).into());
            self.counts[n].write(
                slot,
                (at.byte + N * Stride::BYTES + n * Count::BYTES).into(),
            );
        }
    }

    fn print(&self, f: &mut Formatter) -> fmt::Result {
        print_list(
            f,
            &self.loops(),
            (1.into(), 1.into()),
            |(count, step), f| {
                count.print(f)?;
                if *step == 1.into() {
                    return Ok(());
                }
                f.write_str(":")?;
                step.print(f)
            },
        )
    }

    fn parse(text: &str) -> Result<Self, String> {
        let loops: [_; N] = parse_list(text, (1.into(), 1.into()), |item| {
            let (count, step) = item.split_once(':').unwrap_or((item, "1"));
            Ok((Count::parse(count)?, Stride::parse(step)?))
        })?;
        Ok(Pattern {
            steps: loops.map(|(_, step)| step),
            counts: loops.map(|(count, _)| count),
        })
    }
}

/// The same elements in each of several partitions. Steps count elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tile<const N: usize> {
    pub address: Address,
    pub pattern: Pattern<N>,
}

/// From trn3, a tile can name `count` elements by their distances from `origin`, which 16
/// partitions list together.
#[derive(Clone, Copy, Debug)]
pub struct Listed {
    pub indices: Address,
    pub origin: Address,
    pub count: u16,
}

impl<const N: usize> Tile<N> {
    /// Such a tile marks its address, and keeps its other fields in the bytes of the pattern.
    pub fn listed(&self) -> Option<Listed> {
        if self.address == self.address.unmarked() {
            return None;
        }
        let mut words = self
            .pattern
            .steps
            .map(|step| step as u16)
            .into_iter()
            .chain(self.pattern.counts);
        let origin = Address(u32::from(words.next()?) | u32::from(words.next()?) << 16);
        let listed = Listed {
            indices: self.address.unmarked(),
            origin,
            count: words.next()?,
        };
        words.all(|word| word == 0).then_some(listed)
    }
}

impl<const N: usize> Field for Tile<N> {
    const BYTES: usize = 4 + 4 * N;
    const ROLES: usize = 1;

    #[inline]
    fn read(slot: &Slot, at: At) -> Option<Self> {
        Some(Tile {
            address: Field::read(slot, at)?,
            pattern: Field::read(slot, (at.byte + 4).into())?,
        })
    }

    #[inline]
    fn write(&self, slot: &mut Slot, at: At) {
        self.address.write(slot, at);
        self.pattern.write(slot, (at.byte + 4).into());
    }

    fn print(&self, f: &mut Formatter) -> fmt::Result {
        self.address.print(f)?;
        self.pattern.print(f)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let (address, pattern) = text.split_at(
            text.find('[')
                .ok_or("expected a tile such as sbuf(0,0x40)[512]")?,
        );
        Ok(Tile {
            address: Field::parse(address)?,
            pattern: Field::parse(pattern)?,
        })
    }
}

/// One value for each partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scalar<Value = Word> {
    Immediate(Value),
    Pointer(Address),
    PointerIn(Register),
    ValueIn(Register),
}

impl<Value: Default> Default for Scalar<Value> {
    fn default() -> Self {
        Scalar::Immediate(Value::default())
    }
}

impl From<f32> for Scalar {
    fn from(value: f32) -> Scalar {
        Scalar::Immediate(value.into())
    }
}

impl<Value: Field> Field for Scalar<Value> {
    const BYTES: usize = Value::BYTES;
    const ROLES: usize = 1;

    #[inline]
    fn read(slot: &Slot, at: At) -> Option<Self> {
        let source = u8::read(
            slot,
            At {
                byte: at.second,
                ..at
            },
        )?;
        let value = at.byte.into();
        match source ^ u8::from(at.inverted && source < 2) {
            0 => Field::read(slot, value).map(Scalar::Immediate),
            1 => Field::read(slot, value).map(Scalar::Pointer),
            2 => Field::read(slot, value).map(Scalar::PointerIn),
            3 => Field::read(slot, value).map(Scalar::ValueIn),
            _ => None,
        }
    }

    #[inline]
    fn write(&self, slot: &mut Slot, at: At) {
        let place = at.byte.into();
        let (source, ()) = match self {
            Scalar::Immediate(value) => (u8::from(at.inverted), value.write(slot, place)),
            Scalar::Pointer(address) => (u8::from(!at.inverted), address.write(slot, place)),
            Scalar::PointerIn(register) => (2, register.write(slot, place)),
            Scalar::ValueIn(register) => (3, register.write(slot, place)),
        };
        source.write(
            slot,
            At {
                byte: at.second,
                ..at
            },
        );
    }

    fn print(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Scalar::Immediate(value) => value.print(f),
            Scalar::Pointer(address) if address.place().is_some() => address.print(f),
            Scalar::Pointer(address) => write!(f, "[{:#x}]", address.0),
            Scalar::PointerIn(register) => write!(f, "[r{}]", register.0),
            Scalar::ValueIn(register) => register.print(f),
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        if let Some(inner) = enclosed(text, '[', ']') {
            Register::parse(inner)
                .map(Scalar::PointerIn)
                .or_else(|_| Address::parse(inner).map(Scalar::Pointer))
        } else if text.contains('(') {
            Address::parse(text).map(Scalar::Pointer)
        } else {
            Register::parse(text)
                .map(Scalar::ValueIn)
                .or_else(|_| Value::parse(text).map(Scalar::Immediate))
        }
    }
}

/// The eight-byte address of a DMA or collective operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DmaAddress {
    Variable {
        id: u32,
        offset: u32,
    },
    VariableAt {
        id: u32,
        offset: Register,
    },
    /// A position in the list of the `dge-table` variable.
    Table {
        index: u32,
        offset: u32,
    },
    TableAt {
        index: u32,
        offset: Register,
    },
    Registers {
        low: Register,
        high: Register,
    },
    /// A device address, or a form that no document explains.
    Raw(u64),
}

impl Default for DmaAddress {
    fn default() -> Self {
        DmaAddress::Raw(0)
    }
}

impl Field for DmaAddress {
    const BYTES: usize = 8;

    #[inline]
    fn read(slot: &Slot, at: At) -> Option<Self> {
        let bits = u64::read(slot, at)?;
        let offset = bits as u32;
        let id = (bits >> 32) as u32 & 0xff_ffff;
        let register = Register(bits as u8);
        Some(match bits >> 56 {
            0x10 => DmaAddress::Variable { id, offset },
            0x18 if offset < 256 => DmaAddress::VariableAt {
                id,
                offset: register,
            },
            0x20 => DmaAddress::Table { index: id, offset },
            0x28 if offset < 256 => DmaAddress::TableAt {
                index: id,
                offset: register,
            },
            0x80 if bits << 8 >> 24 == 0 => DmaAddress::Registers {
                low: register,
                high: Register((bits >> 8) as u8),
            },
            _ => DmaAddress::Raw(bits),
        })
    }

    #[inline]
    fn write(&self, slot: &mut Slot, at: At) {
        let pack = |marker: u64, id: u32, low: u32| {
            marker << 56 | u64::from(id & 0xff_ffff) << 32 | u64::from(low)
        };
        let bits = match *self {
            DmaAddress::Variable { id, offset } => pack(0x10, id, offset),
            DmaAddress::VariableAt { id, offset } => pack(0x18, id, offset.0.into()),
            DmaAddress::Table { index, offset } => pack(0x20, index, offset),
            DmaAddress::TableAt { index, offset } => pack(0x28, index, offset.0.into()),
            DmaAddress::Registers { low, high } => {
                pack(0x80, 0, u16::from_le_bytes([low.0, high.0]).into())
            }
            DmaAddress::Raw(bits) => bits,
        };
        bits.write(slot, at);
    }

    fn print(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            DmaAddress::Variable { id, offset } => write!(f, "var({id},{offset:#x})"),
            DmaAddress::VariableAt { id, offset } => write!(f, "var({id},r{})", offset.0),
            DmaAddress::Table { index, offset } => write!(f, "table({index},{offset:#x})"),
            DmaAddress::TableAt { index, offset } => write!(f, "table({index},r{})", offset.0),
            DmaAddress::Registers { low, high } => write!(f, "registers(r{},r{})", low.0, high.0),
            DmaAddress::Raw(bits) => write!(f, "{bits:#x}"),
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        let expected = || "expected var(id,offset) or table(position,offset)".to_string();
        let Some((name, first, second)) = call(text) else {
            return u64::parse(text)
                .map(DmaAddress::Raw)
                .map_err(|_| expected());
        };
        Ok(match (name.as_str(), Register::parse(second)) {
            ("var", Ok(offset)) => DmaAddress::VariableAt {
                id: Field::parse(first)?,
                offset,
            },
            ("var", _) => DmaAddress::Variable {
                id: Field::parse(first)?,
                offset: Field::parse(second)?,
            },
            ("table", Ok(offset)) => DmaAddress::TableAt {
                index: Field::parse(first)?,
                offset,
            },
            ("table", _) => DmaAddress::Table {
                index: Field::parse(first)?,
                offset: Field::parse(second)?,
            },
            ("registers", high) => DmaAddress::Registers {
                low: Field::parse(first)?,
                high: high?,
            },
            _ => return Err(expected()),
        })
    }
}

/// A DMA side's bounds check: a register in the low six bits, and two flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct BoundCheck(pub u8);

impl BoundCheck {
    const MODES: [&str; 4] = ["off", "off_skip", "error", "skip"];

    /// Whether elements out of bounds are left out without an error.
    pub const fn skips(self) -> bool {
        self.0 >> 6 == 3
    }
}

impl Field for BoundCheck {
    const BYTES: usize = 1;

    fn read(slot: &Slot, at: At) -> Option<Self> {
        u8::read(slot, at).map(BoundCheck)
    }

    fn write(&self, slot: &mut Slot, at: At) {
        self.0.write(slot, at);
    }

    fn print(&self, f: &mut Formatter) -> fmt::Result {
        write!(
            f,
            "{}(r{})",
            Self::MODES[usize::from(self.0 >> 6)],
            self.0 & 63
        )
    }

    fn parse(text: &str) -> Result<Self, String> {
        let parsed = text
            .strip_suffix(')')
            .and_then(|text| text.split_once('('))
            .and_then(|(mode, register)| {
                let mode = Self::MODES
                    .iter()
                    .position(|known| known.eq_ignore_ascii_case(mode))?;
                let register = Register::parse(register)
                    .ok()
                    .filter(|register| register.0 < 64)?;
                Some(BoundCheck((mode as u8) << 6 | register.0))
            });
        parsed.ok_or_else(|| "expected error(rN) or skip(rN), with N below 64".into())
    }
}
