//! The text form of an operation's fields.

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;

use opentrn_isa::bracketed;

use super::*;

pub(super) trait Field: Default + PartialEq {
    fn print(&self, f: &mut Formatter) -> fmt::Result;
    fn parse(text: &str) -> Result<Self, String>;
}

/// Leaves out a field that is at its default.
pub(super) fn print_field<T: Field>(f: &mut Formatter, name: &str, value: &T) -> fmt::Result {
    if *value == T::default() {
        return Ok(());
    }
    write!(f, " {name}=")?;
    value.print(f)
}

pub(super) fn number<T: FromStr>(text: &str) -> Result<T, String> {
    text.parse()
        .map_err(|_| format!("`{text}` is not a valid {}", std::any::type_name::<T>()))
}

pub(super) fn list(text: &str) -> Result<impl Iterator<Item = &str>, String> {
    let inner = text
        .strip_prefix('[')
        .and_then(|text| text.strip_suffix(']'));
    Ok(inner
        .ok_or_else(|| format!("expected a list in brackets, not `{text}`"))?
        .split_terminator(','))
}

macro_rules! fields {
    ($($($type:ty),+: |$value:ident| $print:expr, |$text:ident| $parse:expr;)*) => {$($(
        impl Field for $type {
            fn print(&self, f: &mut Formatter) -> fmt::Result {
                let $value = self;
                $print.fmt(f)
            }

            fn parse($text: &str) -> Result<Self, String> {
                $parse
            }
        }
    )+)*};
}

fields! {
    bool, i32, u32: |value| value, |text| number(text);
    Accumulate, AffineTest, AluOp, CollectiveKind, Dtype, Function, LaneReduceOp, Reverse: |value| value.name(), |text| {
        let known = Self::ALL.iter().copied().find(|known| known.name() == text);
        known.ok_or_else(|| format!("`{text}` is none of {}", bracketed(Self::ALL.iter().map(|known| known.name()))))
    };
    Word: |word| match word.float() {
        value if value.is_normal() || value.is_infinite() => format!("{value:?}"),
        _ => format!("{:#x}", word.0),
    }, |text| match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).map(Word).map_err(|_| format!("`{text}` is not 32 bits")),
        None => number::<f32>(text).map(Word::from),
    };
    BufferId: |id| format!("%{}", id.raw()), |text| {
        number(text.strip_prefix('%').ok_or_else(|| format!("expected a buffer such as %3, not `{text}`"))?).map(BufferId::from_raw)
    };
    [u8; 32]: |bytes| bracketed(bytes), |text| {
        let bytes: Vec<u8> = list(text)?.map(number).collect::<Result<_, _>>()?;
        bytes.try_into().map_err(|_| "expected 32 numbers".into())
    };
    Vec<Vec<u32>>: |groups| bracketed(groups.iter().map(bracketed)), |text| {
        serde_json::from_str(text).map_err(|_| "expected lists of ranks such as [[0,1],[2,3]]".into())
    };
    Vec<Dim>: |dims| loops(dims), |text| {
        let dim = |item: &str| {
            let (count, step) = item.split_once(':').unwrap_or((item, "1"));
            Ok(Dim::new(number(count)?, number(step)?))
        };
        list(text)?.map(dim).collect()
    };
    Dims: |dims| loops(dims), |text| Dims::new(&Vec::<Dim>::parse(text)?).ok_or("only `dma` takes more than four loops".into());
    (): |_nothing| "", |text| text.is_empty().then_some(()).ok_or("a column has no loops".into());
}

fn loops(dims: &[Dim]) -> String {
    bracketed(dims.iter().map(|Dim { count, step }| {
        if *step == 1 {
            count.to_string()
        } else {
            format!("{count}:{step}")
        }
    }))
}

/// `%buffer.type@offset{first partition+partitions}[count:step,...]`
impl<D: Field> Field for View<D> {
    fn print(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "%{}.{}", self.buffer.raw(), self.dtype)?;
        if self.offset != 0 {
            write!(f, "@{}", self.offset)?;
        }
        match (self.first_partition, self.partitions) {
            (0, 1) => {}
            (0, count) => write!(f, "{{{count}}}")?,
            (first, count) => write!(f, "{{{first}+{count}}}")?,
        }
        self.dims.print(f)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let (head, dims) = text.split_at(text.find('[').unwrap_or(text.len()));
        let (head, rows) = head
            .strip_suffix('}')
            .and_then(|head| head.split_once('{'))
            .unwrap_or((head, "1"));
        let (first, count) = rows.split_once('+').unwrap_or(("0", rows));
        let (head, offset) = head.split_once('@').unwrap_or((head, "0"));
        let (buffer, dtype) = head
            .split_once('.')
            .ok_or("expected a view such as %3.f32{128}[512]")?;
        Ok(View {
            buffer: Field::parse(buffer)?,
            dtype: Field::parse(dtype)?,
            first_partition: number(first)?,
            partitions: number(count)?,
            offset: number(offset)?,
            dims: D::parse(dims)?,
        })
    }
}

impl Field for Option<View> {
    fn print(&self, f: &mut Formatter) -> fmt::Result {
        self.iter().try_for_each(|view| view.print(f))
    }

    fn parse(text: &str) -> Result<Self, String> {
        Field::parse(text).map(Some)
    }
}

impl Field for Option<Box<View>> {
    fn print(&self, f: &mut Formatter) -> fmt::Result {
        self.as_deref().copied().print(f)
    }

    fn parse(text: &str) -> Result<Self, String> {
        Ok(Some(Box::new(Field::parse(text)?)))
    }
}

impl Field for Vec<Region> {
    fn print(&self, f: &mut Formatter) -> fmt::Result {
        self.iter()
            .try_for_each(|region| region.print(f).and(f.write_str(";")))
    }

    fn parse(text: &str) -> Result<Self, String> {
        text.split_terminator(';').map(Field::parse).collect()
    }
}

impl Field for Scalar {
    fn print(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Scalar::Immediate(word) => word.print(f),
            Scalar::Column(column) => column.print(f),
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        if text.starts_with('%') {
            Field::parse(text).map(Scalar::Column)
        } else {
            Field::parse(text).map(Scalar::Immediate)
        }
    }
}
