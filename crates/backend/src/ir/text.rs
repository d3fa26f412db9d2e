//! The text form, which `docs/backend.md` describes. Printing and parsing give back the same
//! kernel.

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;

use super::*;
use crate::Error;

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

fn number<T: FromStr>(text: &str) -> Result<T, String> {
    text.parse()
        .map_err(|_| format!("`{text}` is not a valid {}", std::any::type_name::<T>()))
}

fn list(text: &str) -> Result<impl Iterator<Item = &str>, String> {
    let inner = text
        .strip_prefix('[')
        .and_then(|text| text.strip_suffix(']'));
    Ok(inner
        .ok_or_else(|| format!("expected a list in brackets, not `{text}`"))?
        .split_terminator(','))
}

fn joined<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    format!(
        "[{}]",
        items
            .into_iter()
            .map(|item| item.to_string())
            .collect::<Vec<_>>()
            .join(",")
    )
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
        known.ok_or_else(|| format!("`{text}` is none of {}", joined(Self::ALL.iter().map(|known| known.name()))))
    };
    Word: |word| match word.float() {
        value if value.is_normal() || value.is_infinite() => format!("{value:?}"),
        _ => format!("{:#x}", word.0),
    }, |text| match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).map(Word).map_err(|_| format!("`{text}` is not 32 bits")),
        None => number::<f32>(text).map(Word::from),
    };
    BufferId: |id| format!("%{}", id.0), |text| {
        number(text.strip_prefix('%').ok_or_else(|| format!("expected a buffer such as %3, not `{text}`"))?).map(BufferId)
    };
    [u8; 32]: |bytes| joined(bytes), |text| {
        let bytes: Vec<u8> = list(text)?.map(number).collect::<Result<_, _>>()?;
        bytes.try_into().map_err(|_| "expected 32 numbers".into())
    };
    Vec<Vec<u32>>: |groups| joined(groups.iter().map(joined)), |text| {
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
    joined(dims.iter().map(|Dim { count, step }| {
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
        write!(f, "%{}.{}", self.buffer.0, self.dtype)?;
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

fn quoted(text: &str) -> serde_json::Value {
    text.into()
}

impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let mode = if self.chip.has_legacy_fp8() {
            " legacy_fp8"
        } else {
            ""
        };
        writeln!(f, "kernel {} {}{mode}", quoted(&self.name), self.chip.name)?;
        for Origin {
            name,
            kind,
            file,
            line,
        } in self.origins.iter().skip(1)
        {
            writeln!(
                f,
                "origin {} {} {} {line}",
                quoted(name),
                quoted(kind),
                quoted(file)
            )?;
        }
        for (
            id,
            Buffer {
                space,
                partitions,
                bytes,
            },
        ) in self.buffers.iter().enumerate()
        {
            let port = |role: &str, tensor: Option<&Tensor>| match tensor {
                Some(Tensor {
                    name,
                    dtype,
                    shape,
                    alias,
                    ..
                }) => {
                    let alias = alias.map_or(String::new(), |input| format!(" {input}"));
                    format!(
                        "{role} {} {} {}{alias}",
                        quoted(name),
                        dtype.name(),
                        joined(shape)
                    )
                }
                None => role.into(),
            };
            let text = match space {
                Space::Sbuf => format!("sbuf {partitions} {bytes}"),
                Space::Psum => format!("psum {partitions} {bytes}"),
                Space::Scratch => format!("scratch {bytes}"),
                Space::Shared(number) => format!("shared {number} {bytes}"),
                Space::Input(index) => port("input", self.inputs.get(*index)),
                Space::Output(index) => port("output", self.outputs.get(*index)),
                Space::Constant(data) => format!("constant {data:x}"),
                Space::Pointer(target) => format!("pointer %{}", target.0),
            };
            let pin = self
                .pin(BufferId(id as u32))
                .map_or(String::new(), |address| format!(" at {address}"));
            writeln!(f, "%{id} = {text}{pin}")?;
        }
        self.statements
            .iter()
            .try_for_each(|statement| writeln!(f, "{statement}"))
    }
}

impl Display for Statement {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.op.fmt(f)?;
        self.engine
            .map_or(Ok(()), |engine| write!(f, " on={engine}"))?;
        print_field(f, "origin", &self.origin)
    }
}

/// Splits a line at spaces, up to a `#`. A word in quotes is a JSON string.
fn words(line: &str) -> Result<Vec<String>, String> {
    let mut words = Vec::new();
    let mut rest = line.trim_start();
    while !rest.is_empty() && !rest.starts_with('#') {
        let mut end = rest.find(char::is_whitespace).unwrap_or(rest.len());
        if rest.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(rest).into_iter();
            words.push(
                strings
                    .next()
                    .and_then(Result::ok)
                    .ok_or("a string is malformed")?,
            );
            end = strings.byte_offset();
        } else {
            words.push(rest[..end].into());
        }
        rest = rest[end..].trim_start();
    }
    Ok(words)
}

fn declare(builder: &mut Builder, words: &[&str]) -> Result<View, String> {
    let tensor = |name: &str, dtype: &str, shape: &str| -> Result<Tensor, String> {
        let dtype =
            DType::from_name(dtype).ok_or_else(|| format!("`{dtype}` is not a tensor type"))?;
        Ok(Tensor::new(
            name,
            dtype,
            list(shape)?.map(number).collect::<Result<Vec<_>, _>>()?,
        ))
    };
    Ok(match *words {
        ["sbuf", rows, bytes] => {
            builder.buffer(Space::Sbuf, Dtype::U8, number(rows)?, number(bytes)?)
        }
        ["psum", rows, bytes] => {
            builder.buffer(Space::Psum, Dtype::U8, number(rows)?, number(bytes)?)
        }
        [space @ ("sbuf" | "psum"), rows, bytes, "at", address] => {
            let tile = declare(builder, &[space, rows, bytes])?;
            builder.pin(tile.buffer, number(address)?);
            tile
        }
        ["shared", id, bytes] => {
            builder.buffer(Space::Shared(number(id)?), Dtype::U8, 1, number(bytes)?)
        }
        ["scratch", bytes] => builder.scratch(Dtype::U8, number(bytes)?),
        ["input", name, dtype, shape] => builder.input(tensor(name, dtype, shape)?, Dtype::U8),
        ["output", name, dtype, shape] => builder.output(tensor(name, dtype, shape)?, Dtype::U8),
        ["output", name, dtype, shape, input] => builder.output(
            tensor(name, dtype, shape)?.aliasing(Some(number(input)?)),
            Dtype::U8,
        ),
        ["constant"] => builder.constant(Dtype::U8, Vec::new()),
        ["constant", hex] => builder.constant(
            Dtype::U8,
            from_hex(hex).ok_or("a constant is pairs of hexadecimal digits")?,
        ),
        ["pointer", target] => {
            builder.buffer(Space::Pointer(Field::parse(target)?), Dtype::U8, 1, 8)
        }
        _ => {
            return Err(
                "expected sbuf, psum, scratch, shared, input, output, constant or pointer, \
                 with its sizes"
                    .into(),
            );
        }
    })
}

fn statement(builder: &mut Builder, name: &str, fields: &[&str]) -> Result<(), String> {
    let mut op = Op::named(name).ok_or_else(|| format!("there is no operation `{name}`"))?;
    let mut engine = None;
    let mut origin = 0;
    for field in fields {
        match field
            .split_once('=')
            .ok_or_else(|| format!("expected name=value, not `{field}`"))?
        {
            ("on", text) => {
                let named = Engine::ALL.into_iter().find(|engine| engine.name() == text);
                engine = Some(
                    named.ok_or_else(|| format!("`{text}` is none of {}", joined(Engine::ALL)))?,
                );
            }
            ("origin", text) => origin = number(text)?,
            (field, text) => op
                .set(field, text)
                .ok_or_else(|| format!("`{name}` has no field `{field}`"))??,
        }
    }
    builder.resume(origin);
    match engine {
        Some(engine) => builder.push_on(engine, op),
        None => builder.push(op),
    }
    Ok(())
}

const NO_HEADER: &str = "a kernel starts with a line such as: kernel \"name\" trn2";

fn parse_line(builder: &mut Option<Builder>, line: &str) -> Result<(), String> {
    let words = words(line)?;
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    match (&words[..], builder.as_mut()) {
        ([], _) => {}
        (["kernel", name, chip] | ["kernel", name, chip, "legacy_fp8"], None) => {
            let chip = Chip::named(chip).ok_or_else(|| format!("`{chip}` is not a chip"))?;
            *builder = Some(Builder::new(
                name,
                if words.len() > 3 {
                    chip.with_legacy_fp8()
                } else {
                    chip
                },
            ));
        }
        (_, None) => return Err(NO_HEADER.into()),
        (&["origin", name, kind, file, line], Some(builder)) => {
            builder.origin(Origin {
                name: name.into(),
                kind: kind.into(),
                file: file.into(),
                line: number(line)?,
            });
        }
        ([id, "=", rest @ ..], Some(builder)) => {
            let next = declare(builder, rest)?.buffer;
            if next != Field::parse(id)? {
                return Err(format!(
                    "buffers are numbered in order, so this one is %{}",
                    next.0
                ));
            }
        }
        ([name, fields @ ..], Some(builder)) => statement(builder, name, fields)?,
    }
    Ok(())
}

impl FromStr for Kernel {
    type Err = Error;

    fn from_str(text: &str) -> Result<Kernel, Error> {
        let mut builder = None;
        for (n, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
            parse_line(&mut builder, line)
                .map_err(|why| Error::Invalid(format!("line {}: {why}", n + 1)))?;
        }
        builder
            .map(Builder::finish)
            .ok_or_else(|| Error::Invalid(NO_HEADER.into()))
    }
}
