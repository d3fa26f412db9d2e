//! Pieces of memory as the user names them, in the syntax of the assembly.

use opentrn_isa::{Chip, Dtype};
use opentrn_sanitize::Subject;
use opentrn_sim::observer::{Access, Memories, Memory};
use opentrn_tensors::DType;

use crate::{Outcome, number};

const MAX_LOOPS: usize = 4;
/// Of a tile with a pattern, which could otherwise repeat itself without end. The number is a
/// guess.
const MAX_ELEMENTS: usize = 1 << 28;
const SHOWN_ROWS: usize = 8;
const SHOWN_COLUMNS: usize = 16;

pub struct Tile {
    pub access: Access,
    pub dtype: DType,
    pub shape: Vec<usize>,
}

/// `NAME(ARGUMENTS)[PATTERN]`, with either part left out.
struct Written<'a> {
    name: &'a str,
    arguments: Vec<usize>,
    /// Counts, and steps in elements.
    pattern: Option<Vec<(usize, isize)>>,
}

fn bracketed(text: &str, open: char, close: char) -> (&str, Option<&str>) {
    text.strip_suffix(close)
        .and_then(|text| text.rsplit_once(open))
        .map_or((text, None), |(rest, inside)| (rest, Some(inside)))
}

impl Written<'_> {
    fn parse(text: &str) -> Outcome<Written<'_>> {
        let (text, pattern) = bracketed(text, '[', ']');
        let (name, arguments) = bracketed(text, '(', ')');
        let arguments = arguments
            .iter()
            .flat_map(|list| list.split(','))
            .map(number)
            .collect::<Outcome<_>>()?;
        let each_loop = |item: &str| {
            let (count, step) = item.split_once(':').unwrap_or((item, "1"));
            Ok((number::<usize>(count)?, number::<isize>(step)?))
        };
        let pattern = pattern
            .map(|list| list.split(',').map(each_loop).collect::<Outcome<Vec<_>>>())
            .transpose()?;
        Ok(Written {
            name,
            arguments,
            pattern,
        })
    }
}

fn dtype_named(name: &str, chip: &Chip) -> Outcome<DType> {
    let name = name.to_ascii_lowercase();
    let codes = || {
        Dtype::ALL
            .iter()
            .filter_map(|code| Some((code.name(), code.dtype(chip)?)))
    };
    let known = || Vec::from_iter(codes().map(|(short, _)| short)).join(", ");
    codes()
        .find_map(|(short, dtype)| (short == name).then_some(dtype))
        .or_else(|| DType::from_name(&name))
        .ok_or_else(|| format!("{name:?} is not a type; choose from {}", known()))
}

impl Tile {
    /// `words` are the tile, then in any order a type and `partitions=N`.
    pub fn parse(subject: &Subject, core: usize, words: &[String]) -> Outcome<Tile> {
        let (text, options) = words
            .split_first()
            .ok_or("name a tile, such as sbuf(0,0x4000)[512], or a tensor")?;
        let chip = subject.program.chip();
        let mut dtype = None;
        let mut partitions = None;
        for option in options {
            match option.strip_prefix("partitions=") {
                Some(count) => partitions = Some(number::<usize>(count)?),
                None => dtype = Some(dtype_named(option, chip)?),
            }
        }
        let variable = |name: &str| {
            subject
                .program
                .variables()
                .filter(|each| each.name == name)
                .min_by_key(|each| each.core != core)
        };
        let whole = Written {
            name: text,
            arguments: vec![],
            pattern: None,
        };
        let Written {
            name,
            arguments,
            pattern,
        } = if variable(text).is_some() {
            whole
        } else {
            Written::parse(text)?
        };
        let tensor = subject
            .inputs
            .iter()
            .chain(subject.outputs)
            .find(|tensor| tensor.name == name);
        let dtype = dtype
            .or(tensor.map(|tensor| tensor.dtype))
            .unwrap_or(DType::F32);
        let element = dtype.stored_element().ok_or(format!(
            "{dtype} cannot be shown; name another type, such as u8"
        ))?;
        let size = dtype.size();

        let (memory, room, offset, rows) = match (
            name.to_ascii_lowercase().as_str(),
            &arguments[..],
            variable(name),
        ) {
            (space @ ("sbuf" | "psum"), &[first, offset], _) => {
                let count = partitions.unwrap_or(Chip::PARTITIONS.saturating_sub(first));
                if count == 0 || first + count > Chip::PARTITIONS {
                    return Err(format!(
                        "partitions {first}..{} are not within 0..128",
                        first + count
                    ));
                }
                let (memory, bytes) = if space == "sbuf" {
                    (Memory::Sbuf(core), chip.sbuf_bytes)
                } else {
                    (Memory::Psum(core), Chip::PSUM_BYTES)
                };
                let base = first * memory.pitch().unwrap_or(0);
                (memory, base..base + bytes as usize, offset, Some(count))
            }
            (_, [] | [_], Some(variable)) => (
                variable.memory,
                variable.bytes,
                arguments.first().copied().unwrap_or(0),
                None,
            ),
            _ => {
                return Err(format!(
                    "{text:?} is neither a tensor nor a tile such as sbuf(0,0x4000)[512]"
                ));
            }
        };
        let is_whole = pattern.is_none() && rows.is_none();
        let rest = if is_whole {
            room.len().saturating_sub(offset) / size
        } else {
            1
        };
        let pattern = pattern.unwrap_or(vec![(rest, 1)]);
        let elements = pattern.iter().fold(rows.unwrap_or(1), |all, (count, _)| {
            all.saturating_mul(*count)
        });
        if !is_whole && (pattern.len() > MAX_LOOPS || !(1..=MAX_ELEMENTS).contains(&elements)) {
            return Err(format!(
                "a tile has at most {MAX_LOOPS} loops, and 1 to {MAX_ELEMENTS} elements"
            ));
        }
        let reaches = || {
            pattern
                .iter()
                .map(|&(count, step)| (count as i128 - 1) * step as i128 * size as i128)
        };
        let low = offset as i128
            + reaches()
                .filter(|&reach| reach < 0 && elements > 0)
                .sum::<i128>();
        let high = (offset + size) as i128
            + reaches()
                .filter(|&reach| reach > 0 || elements == 0)
                .sum::<i128>();
        if low < 0 || high > room.len() as i128 {
            return Err(format!(
                "bytes {low}..{high} are outside {name:?}, which has {}",
                room.len()
            ));
        }

        let down = rows
            .zip(memory.pitch())
            .map(|(count, pitch)| (count, pitch as isize));
        let loops = Vec::from_iter(
            pattern
                .iter()
                .map(|&(count, step)| (count, step * size as isize))
                .chain(down),
        );
        let shape = match tensor {
            Some(tensor) if is_whole && offset == 0 && tensor.dtype.size() == size => {
                tensor.shape.clone()
            }
            _ => rows
                .into_iter()
                .chain(pattern.iter().rev().map(|&(count, _)| count))
                .collect(),
        };
        Ok(Tile {
            access: Access::new(memory, element, room.start + offset, size, &loops),
            dtype,
            shape,
        })
    }

    pub fn bytes(&self, memories: &Memories) -> Vec<u8> {
        memories.bytes(&self.access).unwrap_or_default()
    }

    /// A line for each partition, or for each position in a tensor's first dimension.
    pub fn lines(&self, memories: &Memories) -> Vec<String> {
        let access = &self.access;
        let pitch = self.access.memory.pitch();
        let rows = if self.shape.len() > 1 {
            self.shape[0]
        } else {
            1
        };
        let width = access.elements() / rows.max(1);
        let size = self.dtype.size();
        let bytes = self.bytes(memories);
        let mut lines = vec![format!("{}{:?}", self.dtype, self.shape)];
        for (row, bytes) in bytes
            .chunks((width * size).max(1))
            .take(SHOWN_ROWS)
            .enumerate()
        {
            let values =
                crate::show::values(access.element, &bytes[..width.min(SHOWN_COLUMNS) * size]);
            let label = pitch.map_or(format!("[{row}]"), |pitch| {
                format!("p{}", access.start() / pitch + row)
            });
            lines.push(format!(
                "{label:>5}: {}{}",
                values.join(" "),
                if width > SHOWN_COLUMNS { " ..." } else { "" }
            ));
        }
        lines.extend((rows > SHOWN_ROWS).then(|| {
            format!(
                "  ... {} more rows; `save` writes them all",
                rows - SHOWN_ROWS
            )
        }));
        lines
    }
}
