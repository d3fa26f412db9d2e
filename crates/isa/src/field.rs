//! What a field of an instruction is, and the plain kinds: numbers, flags, lists and names.

use std::fmt::{self, Formatter};

use crate::Slot;

/// Where a field lies in its slot.
#[derive(Clone, Copy)]
pub(crate) struct At {
    pub byte: usize,
    /// The bits taken of a one-byte field, or of a scalar's source byte.
    pub shift: u8,
    pub mask: u8,
    /// A second place: a scalar's source byte, or a semaphore operation's value.
    pub second: usize,
    /// The source codes of immediate and pointer are swapped.
    pub inverted: bool,
}

impl From<usize> for At {
    #[inline]
    fn from(byte: usize) -> At {
        bits(byte, 0, 8)
    }
}

pub(crate) const fn bits(byte: usize, shift: u8, width: u8) -> At {
    At {
        byte,
        shift,
        mask: 0xff >> (8 - width),
        second: 0,
        inverted: false,
    }
}

pub(crate) const fn low(byte: usize) -> At {
    bits(byte, 0, 4)
}

pub(crate) const fn high(byte: usize) -> At {
    bits(byte, 4, 4)
}

pub(crate) const fn both(byte: usize, second: usize) -> At {
    At {
        second,
        ..bits(byte, 0, 8)
    }
}

pub(crate) trait Field: Sized + Default + PartialEq {
    const BYTES: usize;
    /// 1 for a field that may name memory, and so must be given a role.
    const ROLES: usize = 0;
    /// `None` for bits that have no meaning.
    fn read(slot: &Slot, at: At) -> Option<Self>;
    fn write(&self, slot: &mut Slot, at: At);
    fn print(&self, f: &mut Formatter) -> fmt::Result;
    fn parse(text: &str) -> Result<Self, String>;
}

pub(crate) fn print_named<T: Field>(f: &mut Formatter, name: &str, value: &T) -> fmt::Result {
    if *value == T::default() {
        return Ok(());
    }
    write!(f, " {name}=")?;
    value.print(f)
}

/// Decimal, or hexadecimal after `0x`, with or without a minus sign.
pub fn parse_integer(text: &str) -> Option<i128> {
    let (sign, digits) = text
        .strip_prefix('-')
        .map_or((1, text), |digits| (-1, digits));
    let magnitude = match digits.get(..2) {
        Some("0x" | "0X") => u64::from_str_radix(&digits[2..], 16),
        _ => digits.parse(),
    };
    Some(sign * i128::from(magnitude.ok()?))
}

macro_rules! integer_fields {
    ($($type:ty),*) => {$(
        impl Field for $type {
            const BYTES: usize = size_of::<$type>();

            #[inline]
            fn read(slot: &Slot, at: At) -> Option<Self> {
                let value = Self::from_le_bytes(*slot[at.byte..].first_chunk()?);
                Some(if Self::BYTES == 1 { value >> at.shift & at.mask as Self } else { value })
            }

            #[inline]
            fn write(&self, slot: &mut Slot, at: At) {
                if Self::BYTES == 1 {
                    slot[at.byte] |= (*self as u8 & at.mask) << at.shift;
                } else {
                    slot[at.byte..at.byte + Self::BYTES].copy_from_slice(&self.to_le_bytes());
                }
            }

            fn print(&self, f: &mut Formatter) -> fmt::Result {
                if i128::from(*self) >= 1 << 16 { write!(f, "{self:#x}") } else { write!(f, "{self}") }
            }

            fn parse(text: &str) -> Result<Self, String> {
                parse_integer(text.trim())
                    .and_then(|value| value.try_into().ok())
                    .ok_or_else(|| format!("expected a whole number from {} to {}", Self::MIN, Self::MAX))
            }
        }
    )*};
}
integer_fields!(u8, u16, u32, u64, i8, i16, i32, i64);

impl Field for bool {
    const BYTES: usize = 1;

    #[inline]
    fn read(slot: &Slot, at: At) -> Option<Self> {
        u8::read(slot, at)
            .filter(|&value| value < 2)
            .map(|value| value == 1)
    }

    #[inline]
    fn write(&self, slot: &mut Slot, at: At) {
        u8::from(*self).write(slot, at);
    }

    fn print(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}", u8::from(*self))
    }

    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "0" | "false" => Ok(false),
            "1" | "true" => Ok(true),
            _ => Err("expected 0 or 1".into()),
        }
    }
}

/// Prints `[a,b]`, without the trailing items that equal `filler`.
pub(crate) fn print_list<T: PartialEq>(
    f: &mut Formatter,
    items: &[T],
    filler: T,
    print: impl Fn(&T, &mut Formatter) -> fmt::Result,
) -> fmt::Result {
    let shown = items
        .iter()
        .rposition(|item| *item != filler)
        .map_or(1, |last| last + 1);
    for (n, item) in items[..shown].iter().enumerate() {
        f.write_str(if n == 0 { "[" } else { "," })?;
        print(item, f)?;
    }
    f.write_str("]")
}

pub(crate) fn parse_list<T: Copy, const N: usize>(
    text: &str,
    filler: T,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<[T; N], String> {
    let inner = enclosed(text, '[', ']').ok_or("expected a list in square brackets")?;
    let mut items = [filler; N];
    for (n, item) in inner.split(',').enumerate() {
        *items
            .get_mut(n)
            .ok_or_else(|| format!("expected at most {N} items"))? = parse(item.trim())?;
    }
    Ok(items)
}

pub(crate) fn enclosed(text: &str, open: char, close: char) -> Option<&str> {
    text.strip_prefix(open)?.strip_suffix(close)
}

/// Splits `name(a,b)`.
pub(crate) fn call(text: &str) -> Option<(String, &str, &str)> {
    let (name, arguments) = text.strip_suffix(')')?.split_once('(')?;
    let (first, second) = arguments.split_once(',')?;
    Some((name.to_ascii_lowercase(), first.trim(), second.trim()))
}

impl<T: Field + Copy, const N: usize> Field for [T; N]
where
    [T; N]: Default,
{
    const BYTES: usize = N * T::BYTES;

    #[inline]
    fn read(slot: &Slot, at: At) -> Option<Self> {
        let mut items = Self::default();
        for (n, item) in items.iter_mut().enumerate() {
            *item = T::read(slot, (at.byte + n * T::BYTES).into())?;
        }
        Some(items)
    }

    #[inline]
    fn write(&self, slot: &mut Slot, at: At) {
        for (n, item) in self.iter().enumerate() {
            item.write(slot, (at.byte + n * T::BYTES).into());
        }
    }

    fn print(&self, f: &mut Formatter) -> fmt::Result {
        print_list(f, self, T::default(), T::print)
    }

    fn parse(text: &str) -> Result<Self, String> {
        parse_list(text, T::default(), T::parse)
    }
}

/// 32 bits that are an fp32 number or an integer, as the instruction decides.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Word(pub u32);

impl Word {
    pub const fn float(self) -> f32 {
        f32::from_bits(self.0)
    }
}

impl From<f32> for Word {
    fn from(value: f32) -> Word {
        Word(value.to_bits())
    }
}

impl Field for Word {
    const BYTES: usize = 4;

    #[inline]
    fn read(slot: &Slot, at: At) -> Option<Self> {
        u32::read(slot, at).map(Word)
    }

    #[inline]
    fn write(&self, slot: &mut Slot, at: At) {
        self.0.write(slot, at);
    }

    fn print(&self, f: &mut Formatter) -> fmt::Result {
        let value = self.float();
        if value.is_infinite() || (1e-20..=f32::MAX).contains(&value.abs()) {
            write!(f, "{value:?}")
        } else {
            write!(f, "{:#x}", self.0)
        }
    }

    /// A bare `2` is refused: as fp32 bits it would be 3e-45, which nobody means.
    fn parse(text: &str) -> Result<Self, String> {
        match parse_integer(text) {
            Some(0) if !text.starts_with('-') => Ok(Word(0)),
            Some(_) if text.to_ascii_lowercase().starts_with("0x") => u32::parse(text).map(Word),
            Some(value) => Err(format!(
                "write {value}.0 for the fp32 number, or {:#x} for the integer",
                value as u32
            )),
            None => text
                .parse::<f32>()
                .map(Word::from)
                .map_err(|_| "expected a number such as 1.5 or 0x1f".into()),
        }
    }
}

/// Text padded with zero bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name<const N: usize>([u8; N]);

impl<const N: usize> Name<N> {
    /// `None` if it is too long.
    pub fn new(name: &str) -> Option<Self> {
        let mut bytes = [0; N];
        bytes
            .get_mut(..name.len())?
            .copy_from_slice(name.as_bytes());
        Some(Name(bytes))
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0[..self
            .0
            .iter()
            .rposition(|&byte| byte != 0)
            .map_or(0, |last| last + 1)]
    }
}

impl<const N: usize> Default for Name<N> {
    fn default() -> Self {
        Name([0; N])
    }
}

impl<const N: usize> fmt::Display for Name<N> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.as_bytes().iter().try_for_each(|&byte| match byte {
            b'_' | b'-' | b'.' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => {
                write!(f, "{}", byte as char)
            }
            _ => write!(f, "%{byte:02x}"),
        })
    }
}

impl<const N: usize> Field for Name<N> {
    const BYTES: usize = N;

    fn read(slot: &Slot, at: At) -> Option<Self> {
        slot[at.byte..].first_chunk().copied().map(Name)
    }

    fn write(&self, slot: &mut Slot, at: At) {
        slot[at.byte..at.byte + N].copy_from_slice(&self.0);
    }

    fn print(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{self}")
    }

    fn parse(text: &str) -> Result<Self, String> {
        let mut pieces = text.split('%');
        let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
        for piece in pieces {
            let escaped = piece
                .get(..2)
                .and_then(|digits| u8::from_str_radix(digits, 16).ok());
            bytes.push(escaped.ok_or("expected two hexadecimal digits after %")?);
            bytes.extend(piece[2..].bytes());
        }
        bytes.resize(bytes.len().max(N), 0);
        bytes
            .try_into()
            .map(Name)
            .map_err(|_| format!("expected a name of at most {N} bytes"))
    }
}
