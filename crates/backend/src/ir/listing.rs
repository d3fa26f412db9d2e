//! The text form of kernels and modules, which `docs/backend.md` describes. Printing and parsing
//! give back the same module.

use std::fmt::{self, Display, Formatter};
use std::str::FromStr;

use opentrn_isa::bracketed;

use super::text::{Field, list, number, print_field};
use super::*;
use crate::Error;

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
        for label in self.labels.iter().skip(1) {
            writeln!(
                f,
                "label {} {} {} {} {} {}",
                quoted(&label.name),
                quoted(&label.dtype),
                bracketed(&label.shape),
                label.origin.raw(),
                label.first_partition,
                label.offset
            )?;
        }
        for (id, buffer) in self.buffers.iter().enumerate() {
            write!(f, "%{id} = {}", self.declaration(buffer))?;
            if let Some(address) = buffer.address {
                write!(f, " at {address}")?;
            }
            print_field(f, "label", &buffer.label.raw())?;
            print_field(f, "loops_before", &buffer.loops_before)?;
            writeln!(f)?;
        }
        for statement in &self.statements {
            writeln!(f, "{statement}")?;
        }
        for [later, earlier] in &self.waits {
            writeln!(f, "wait {} for {}", later.raw(), earlier.raw())?;
        }
        Ok(())
    }
}

impl Kernel {
    fn declaration(&self, buffer: &Buffer) -> String {
        let Buffer {
            partitions, bytes, ..
        } = buffer;
        let port = |role: &str, tensor: Option<&Tensor>| {
            let Some(tensor) = tensor else {
                return role.into();
            };
            let alias = tensor.alias.map(|input| format!(" {input}"));
            format!(
                "{role} {} {} {}{}",
                quoted(&tensor.name),
                tensor.dtype.name(),
                bracketed(&tensor.shape),
                alias.unwrap_or_default()
            )
        };
        match &buffer.space {
            Space::Sbuf => format!("sbuf {partitions} {bytes}"),
            Space::Psum => format!("psum {partitions} {bytes}"),
            Space::Scratch => format!("scratch {bytes}"),
            Space::Private => format!("private {bytes}"),
            Space::Shared(id) => format!("shared {} {bytes}", id.raw()),
            Space::Input(id) => port("input", self.inputs.get(id.index())),
            Space::Output(id) => port("output", self.outputs.get(id.index())),
            Space::Constant(data) => format!("constant {:x}", **data),
            Space::Pointer(target) => format!("pointer %{}", target.raw()),
            Space::Argument(places) => {
                let places = places
                    .0
                    .iter()
                    .map(|(id, at)| format!("%{}@{at}", id.raw()));
                format!("argument {bytes} {}", bracketed(places))
            }
        }
    }
}

impl Display for Module {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.cores.iter().try_for_each(|kernel| kernel.fmt(f))
    }
}

impl Display for Statement {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        self.op.fmt(f)?;
        self.engine
            .map_or(Ok(()), |engine| write!(f, " on={engine}"))?;
        print_field(f, "in_order", &self.in_order)?;
        print_field(f, "origin", &self.origin.raw())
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
        ["shared", id, bytes] => builder.buffer(
            Space::Shared(SharedId::from_raw(number(id)?)),
            Dtype::U8,
            1,
            number(bytes)?,
        ),
        ["private", bytes] => builder.buffer(Space::Private, Dtype::U8, 1, number(bytes)?),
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
        ["argument", bytes, places] => {
            let place = |text: &str| {
                let (buffer, offset) = text.split_once('@').unwrap_or((text, "0"));
                Ok((Field::parse(buffer)?, number(offset)?))
            };
            let places = Places(list(places)?.map(place).collect::<Result<_, String>>()?);
            builder.buffer(Space::Argument(places.into()), Dtype::U8, 1, number(bytes)?)
        }
        ["pointer", target] => {
            builder.buffer(Space::Pointer(Field::parse(target)?), Dtype::U8, 1, 8)
        }
        _ => {
            return Err(
                "expected sbuf, psum, scratch, private, shared, input, output, constant, pointer \
                 or argument, with its sizes"
                    .into(),
            );
        }
    })
}

fn buffer(builder: &mut Builder, id: &str, mut words: &[&str]) -> Result<(), String> {
    let mut trailing = |key: &str| match words.split_last() {
        Some((last, before)) if before.len() > 1 || before == ["constant"] => {
            last.strip_prefix(key).map_or(Ok(0), |text| {
                words = before;
                number(text)
            })
        }
        _ => Ok(0),
    };
    let loops_before = trailing("loops_before=")?;
    let label = LabelId::from_raw(trailing("label=")?);
    let next = declare(builder, words)?.buffer;
    if next != BufferId::parse(id)? {
        return Err(format!(
            "buffers are numbered in order, so this one is %{}",
            next.raw()
        ));
    }
    builder.describe(next, label);
    builder.buffer_mut(next).loops_before = loops_before;
    Ok(())
}

fn statement(builder: &mut Builder, name: &str, fields: &[&str]) -> Result<(), String> {
    let mut op = Op::named(name).ok_or_else(|| format!("there is no operation `{name}`"))?;
    let mut engine = None;
    let mut origin = OriginId::default();
    let mut in_order = false;
    for field in fields {
        match field
            .split_once('=')
            .ok_or_else(|| format!("expected name=value, not `{field}`"))?
        {
            ("on", text) => {
                let named = Engine::ALL.into_iter().find(|engine| engine.name() == text);
                engine =
                    Some(named.ok_or_else(|| {
                        format!("`{text}` is none of {}", bracketed(Engine::ALL))
                    })?);
            }
            ("origin", text) => origin = OriginId::from_raw(number(text)?),
            ("in_order", text) => in_order = number(text)?,
            (field, text) => op
                .set(field, text)
                .ok_or_else(|| format!("`{name}` has no field `{field}`"))??,
        }
    }
    builder.resume(origin);
    builder.in_order(in_order);
    match engine {
        Some(engine) => builder.push_on(engine, op),
        None => builder.push(op),
    }
    Ok(())
}

const NO_HEADER: &str = "a kernel starts with a line such as: kernel \"name\" trn2";

/// Adds the line to the last core, or starts another.
fn parse_line(cores: &mut Vec<Builder>, line: &str) -> Result<(), String> {
    let words = words(line)?;
    let words: Vec<&str> = words.iter().map(String::as_str).collect();
    match (&words[..], cores.last_mut()) {
        ([], _) => {}
        (["kernel", name, chip, mode @ ..], _) if matches!(mode, [] | ["legacy_fp8"]) => {
            let chip = Chip::named(chip).ok_or_else(|| format!("`{chip}` is not a chip"))?;
            let chip = match mode {
                [] => chip,
                _ => chip.with_legacy_fp8(),
            };
            cores.push(Builder::new(name, chip));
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
        (&["label", name, dtype, shape, origin, partition, offset], Some(builder)) => {
            builder.kernel.labels.push(Label {
                name: name.into(),
                dtype: dtype.into(),
                shape: list(shape)?.map(number).collect::<Result<_, _>>()?,
                origin: OriginId::from_raw(number(origin)?),
                first_partition: number(partition)?,
                offset: number(offset)?,
            });
        }
        (&["wait", later, "for", earlier], Some(builder)) => {
            let pair = [number(later)?, number(earlier)?];
            builder.kernel.waits.push(pair.map(StatementId::from_raw));
        }
        ([id, "=", rest @ ..], Some(builder)) => buffer(builder, id, rest)?,
        ([name, fields @ ..], Some(builder)) => statement(builder, name, fields)?,
    }
    Ok(())
}

impl FromStr for Module {
    type Err = Error;

    fn from_str(text: &str) -> Result<Module, Error> {
        let mut cores = Vec::new();
        for (n, line) in text.lines().enumerate() {
            parse_line(&mut cores, line)
                .map_err(|why| Error::invalid(format!("line {}: {why}", n + 1)))?;
        }
        if cores.is_empty() {
            return Err(Error::invalid(NO_HEADER));
        }
        let cores = cores.into_iter().map(Builder::finish).collect();
        Ok(Module { cores })
    }
}

impl FromStr for Kernel {
    type Err = Error;

    fn from_str(text: &str) -> Result<Kernel, Error> {
        match <[Kernel; 1]>::try_from(text.parse::<Module>()?.cores) {
            Ok([kernel]) => Ok(kernel),
            Err(_) => Err(Error::invalid("expected the kernel of one core")),
        }
    }
}
