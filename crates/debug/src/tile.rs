//! Pieces of memory as the user names them: in the syntax of the assembly, or as a kernel does.

use opentrn_isa::{Chip, Dtype};
use opentrn_sanitize::Subject;
use opentrn_sim::observer::{Access, Memories, Memory, Variable};
use opentrn_tensors::DType;

use crate::residents::{self, Residents, is_called};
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
    /// Which of a kernel's tiles it is, and where that lies.
    title: Option<String>,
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

/// By the NEFF's name for it, or else by the kernel's. One of this core comes first.
pub fn variable<'a>(subject: &Subject<'a>, core: usize, name: &str) -> Option<Variable<'a>> {
    let is_in_kernel = |each: &Variable| {
        (subject.sources.tensor_of(each)).is_some_and(|tensor| is_called(tensor, name))
    };
    let all = || subject.program.variables();
    let is_elsewhere = |each: &Variable| each.core != core;
    let own = all()
        .filter(|each| each.name == name)
        .min_by_key(is_elsewhere);
    own.or_else(|| all().filter(is_in_kernel).min_by_key(is_elsewhere))
}

impl Tile {
    /// `words` are the tile, then in any order a type and `partitions=N`.
    pub(crate) fn parse<'a>(
        subject: &'a Subject<'a>,
        residents: &Residents<'a>,
        core: usize,
        words: &[String],
    ) -> Outcome<Tile> {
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
        let variable = |name: &str| variable(subject, core, name);
        let on_chip = |name: &str| residents.find(subject, core, name);
        let whole = Written {
            name: text,
            arguments: vec![],
            pattern: None,
        };
        let Written {
            name,
            arguments,
            pattern,
        } = if variable(text).is_some() || on_chip(text).is_some() {
            whole
        } else {
            Written::parse(text)?
        };
        let in_hbm = variable(name);
        // A tile hides the tensor of the same name that it was loaded from, as in Python.
        let placed = match on_chip(name).filter(|_| arguments.len() < 2) {
            Some(Err(_)) if in_hbm.is_some() => None,
            found => found.transpose()?,
        };
        let mut ports = subject.inputs.iter().chain(subject.outputs);
        let port = ports.find(|tensor| tensor.name == name && placed.is_none());
        let named = (placed.as_ref().map(|tile| tile.tensor))
            .or_else(|| subject.sources.tensor_of(in_hbm.as_ref()?));
        let declared: Option<(DType, Vec<usize>)> = match port {
            Some(port) => Some((port.dtype, port.shape.clone())),
            None => named.and_then(|tensor| {
                let shape = tensor.shape.iter().map(|&size| size as usize);
                Some((tensor.element_type()?, shape.collect()))
            }),
        };
        let dtype = dtype
            .or(declared.as_ref().map(|declared| declared.0))
            .unwrap_or(DType::F32);
        let element = dtype.stored_element().ok_or(format!(
            "{dtype} cannot be shown; name another type, such as u8"
        ))?;
        let size = dtype.size();

        let (memory, room, offset, rows) = match (
            name.to_ascii_lowercase().as_str(),
            &arguments[..],
            in_hbm,
            &placed,
        ) {
            (.., Some(tile)) => {
                let rows = tile.partitions.len();
                let count = partitions.unwrap_or(rows);
                if !(1..=rows).contains(&count) {
                    return Err(format!("{name:?} has {rows} partitions, not {count}"));
                }
                let base = tile.partitions.start * tile.memory.pitch().unwrap_or(0);
                let room = base + tile.bytes.start..base + tile.bytes.end;
                let offset = arguments.first().copied().unwrap_or(0);
                (tile.memory, room, offset, Some(count))
            }
            (space @ ("sbuf" | "psum"), &[first, offset], ..) => {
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
            (_, [] | [_], Some(variable), _) => (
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
        let is_whole = pattern.is_none() && (rows.is_none() || placed.is_some());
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
        let is_as_declared = |(own, shape): &(DType, Vec<usize>)| {
            let declared = shape.iter().fold(1usize, |all, &n| all.saturating_mul(n));
            is_whole && own.size() == size && declared == elements
        };
        let shape = match declared.filter(is_as_declared) {
            Some((_, shape)) => shape,
            _ => rows
                .into_iter()
                .chain(pattern.iter().rev().map(|&(count, _)| count))
                .collect(),
        };
        Ok(Tile {
            access: Access::new(memory, element, room.start + offset, size, &loops),
            dtype,
            shape,
            title: placed.as_ref().map(residents::describe),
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
        let mut lines = Vec::from_iter(self.title.clone());
        lines.push(format!("{}{:?}", self.dtype, self.shape));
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
