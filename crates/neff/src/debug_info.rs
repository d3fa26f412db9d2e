//! Where each instruction came from.
//!
//! The members are protobuf lists of records at four levels, each record pointing to its parent on
//! the next: slot, back-end instruction, middle-end instruction, HLO instruction.
//! OswaldHe/neuron-neff-doc, chapter 11, describes the first two.

use std::collections::HashMap;
use std::sync::Arc;

use prost::Message;

use crate::error::invalid;
use crate::{Engine, Error, Member, Neff, Package, TensorNames};

const MIDDLE: &str = "debug_info_penguin.dbg";
const HLO: &str = "debug_info_hlo.dbg";
const TENSORS: &str = "debug_info_tensors.dbg";

/// What an instruction was compiled from. Any part may be unknown, and is then empty or 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Location {
    /// The HLO instruction's name, such as `add.3`.
    pub name: String,
    /// Its opcode, such as `add`.
    pub kind: String,
    pub file: String,
    pub line: u32,
}

impl Location {
    /// The `kind` of a fill with poison that stands for a new tensor. To the sanitizer, it leaves
    /// its bytes unwritten.
    pub const UNINITIALIZED: &str = "uninitialized";
}

/// The debug info of one core.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DebugInfo {
    /// The first stands for no location.
    pub locations: Vec<Location>,
    /// For each engine, in the order of [`Engine::ALL`], each slot's position in `locations`.
    pub slots: [Vec<u32>; 5],
    pub tensors: TensorNames,
}

type FileAndLine = (Arc<str>, u32);

/// Debug info as it was found, to be decoded if anyone asks. It takes no part in comparisons.
#[derive(Clone, Debug)]
pub enum Provenance {
    Members(Vec<Member>),
    /// Of assembly: for each core and engine, the file and line of each slot.
    Lines(Vec<[Vec<FileAndLine>; 5]>),
}

impl Default for Provenance {
    fn default() -> Provenance {
        Provenance::Members(Vec::new())
    }
}

impl PartialEq for Provenance {
    fn eq(&self, _: &Provenance) -> bool {
        true
    }
}

impl Provenance {
    pub(crate) fn of(package: &Package) -> Provenance {
        let is_debug_info = |member: &&Member| {
            member.name.ends_with(".dbg") || member.name.starts_with("debug_info/")
        };
        Provenance::Members(
            package
                .members
                .iter()
                .filter(is_debug_info)
                .cloned()
                .collect(),
        )
    }

    pub fn decode(&self, core: usize) -> Result<DebugInfo, Error> {
        let cores = match self {
            Provenance::Members(members) => return DebugInfo::of_members(members, core),
            Provenance::Lines(cores) => cores,
        };
        let mut info = DebugInfo {
            locations: vec![Location::default()],
            ..DebugInfo::default()
        };
        for (slots, lines) in info
            .slots
            .iter_mut()
            .zip(cores.get(core).into_iter().flatten())
        {
            slots.extend((info.locations.len() as u32..).take(lines.len()));
            let location = |(file, line): &(Arc<str>, u32)| Location {
                file: file.to_string(),
                line: *line,
                ..Location::default()
            };
            info.locations.extend(lines.iter().map(location));
        }
        Ok(info)
    }
}

#[derive(Clone, Message)]
struct Level {
    #[prost(string, tag = "2")]
    parent_file: String,
    #[prost(message, repeated, tag = "3")]
    records: Vec<Record>,
    #[prost(uint32, tag = "4")]
    engine: u32,
    #[prost(string, repeated, tag = "5")]
    kernel_files: Vec<String>,
}

#[derive(Clone, Message)]
struct Record {
    #[prost(uint64, tag = "1")]
    id: u64,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(uint64, repeated, tag = "3")]
    parents: Vec<u64>,
    #[prost(message, repeated, tag = "7")]
    attributes: Vec<Attribute>,
}

#[derive(Clone, Message)]
struct Attribute {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    value: String,
}

impl Record {
    /// Has the same id as its parent.
    fn link(id: u32) -> Record {
        Record {
            id: id.into(),
            parents: vec![id.into()],
            ..Record::default()
        }
    }

    fn attribute(&self, key: &str) -> Option<&str> {
        self.attributes
            .iter()
            .find(|attribute| attribute.key == key)
            .map(|attribute| attribute.value.as_str())
    }

    fn number(&self, key: &str) -> Option<u32> {
        self.attribute(key)?.parse().ok()
    }
}

/// A level, and the position of each id in it. A missing member is an empty level.
struct Indexed(Level, HashMap<u64, usize>);

impl Indexed {
    fn read(members: &[Member], name: &str) -> Result<Indexed, Error> {
        let level = Level::decode(
            members
                .iter()
                .find(|member| member.name == name)
                .map_or(&[][..], |member| &member.data),
        );
        let level =
            level.map_err(|error| invalid!("member {name:?} is not valid debug info ({error})"))?;
        let positions = level
            .records
            .iter()
            .enumerate()
            .map(|(position, record)| (record.id, position))
            .collect();
        Ok(Indexed(level, positions))
    }

    fn parent_of(&self, child: &Record) -> Option<&Record> {
        child
            .parents
            .iter()
            .find_map(|id| self.1.get(id))
            .map(|&position| &self.0.records[position])
    }

    /// The line of a hand-written kernel.
    fn kernel_source(&self, record: &Record) -> Option<(&str, u32)> {
        let file = self
            .0
            .kernel_files
            .get(record.number("kernel_file")? as usize)?;
        Some((file, record.number("kernel_line")?))
    }
}

/// A level above the engines'. A program with functions has a member for each, with ids that differ
/// between them.
struct Upper(Vec<Indexed>);

impl Upper {
    fn read(members: &[Member], file: &str, core: usize) -> Result<Upper, Error> {
        let own = shared_member(core, file);
        let prefix = own.trim_end_matches(|letter: char| letter.is_ascii_digit());
        let mut names = Vec::from_iter(
            members
                .iter()
                .map(|member| &member.name)
                .filter(|name| name.starts_with(prefix)),
        );
        // Our cores each have a member, with the same ids. The vendor's share theirs.
        names.sort_by_key(|&name| *name != own);
        names
            .into_iter()
            .map(|name| Indexed::read(members, name))
            .collect::<Result<_, _>>()
            .map(Upper)
    }

    fn parent_of(&self, child: &Record) -> Option<(&Indexed, &Record)> {
        self.0
            .iter()
            .find_map(|level| Some((level, level.parent_of(child)?)))
    }
}

fn engine_member(core: usize, level: &str, engine: Engine) -> String {
    format!(
        "{}/debug_info_{level}_{}.dbg",
        Neff::core_folder(core),
        engine.file_stem()
    )
}

fn shared_member(core: usize, file: &str) -> String {
    format!("debug_info/{file}_sg{core:06}")
}

impl DebugInfo {
    pub fn location(&self, engine: Engine, slot: usize) -> Option<&Location> {
        let position = *self.slots[engine as usize].get(slot)? as usize;
        self.locations
            .get(position)
            .filter(|location| **location != Location::default())
    }

    /// Reads ours and the vendor's. A package without any gives no locations.
    pub fn read(package: &Package, core: usize) -> Result<DebugInfo, Error> {
        DebugInfo::of_members(&package.members, core)
    }

    fn of_members(members: &[Member], core: usize) -> Result<DebugInfo, Error> {
        let middle = Upper::read(members, MIDDLE, core)?;
        let hlo = Upper::read(members, HLO, core)?;
        let mut info = DebugInfo {
            locations: vec![Location::default()],
            ..DebugInfo::default()
        };
        let name = shared_member(core, TENSORS);
        if let Some(member) = members.iter().find(|member| member.name == name) {
            info.tensors = TensorNames::decode(&member.data[..])
                .map_err(|error| invalid!("member {name:?} is not valid debug info ({error})"))?;
        }
        let mut positions = HashMap::new();
        for engine in Engine::ALL {
            let backend = Indexed::read(members, &engine_member(core, "backend", engine))?;
            let mut position_of = |record: &Record| {
                let in_middle = middle.parent_of(record);
                let in_hlo = in_middle
                    .and_then(|(_, record)| hlo.parent_of(record))
                    .map(|(_, record)| record);
                let hlo_source = || {
                    Some((
                        in_hlo?.attribute("source_file")?,
                        in_hlo?.number("source_line")?,
                    ))
                };
                let source = backend
                    .kernel_source(record)
                    .or_else(|| in_middle.and_then(|(level, record)| level.kernel_source(record)));
                let (file, line) = source.or_else(hlo_source).unwrap_or_default();
                // transformers-neuronx puts a whole call stack on the lines after the file's name.
                let file = file.lines().next().unwrap_or_default();
                // An HLO instruction is named like `%add.3 = add(%a, %b)`.
                let text =
                    in_hlo.and_then(|record| record.name.strip_prefix('%')?.rsplit_once(" = "));
                let (name, call) = text.unwrap_or_default();
                let kind = call.split('(').next().unwrap_or_default();
                let location = Location {
                    name: name.into(),
                    kind: kind.into(),
                    file: file.into(),
                    line,
                };
                *positions.entry(location).or_insert_with_key(|location| {
                    info.locations.push(location.clone());
                    info.locations.len() as u32 - 1
                })
            };
            let found: HashMap<u64, u32> = backend
                .0
                .records
                .iter()
                .map(|record| (record.id, position_of(record)))
                .collect();
            let slots = Indexed::read(members, &engine_member(core, "asm", engine))?
                .0
                .records;
            let position = |slot: &Record| {
                slot.parents
                    .iter()
                    .find_map(|id| found.get(id))
                    .copied()
                    .unwrap_or(0)
            };
            info.slots[engine as usize] = slots.iter().map(position).collect();
        }
        Ok(info)
    }

    /// The members to pass to [`Neff::to_bytes`]. All the slots of one location share its records.
    pub fn to_members(&self, core: usize) -> Vec<Member> {
        let level = |parent_file: &str, records, engine| {
            Level {
                parent_file: parent_file.into(),
                records,
                engine,
                kernel_files: Vec::new(),
            }
            .encode_to_vec()
        };
        let mut members = Vec::new();
        for (engine, code) in Engine::ALL.into_iter().zip([1, 2, 3, 5, 6]) {
            let slots = &self.slots[engine as usize];
            let mut asm = level(
                &format!("debug_info_backend_{}.dbg", engine.file_stem()),
                Vec::new(),
                code,
            );
            // Messages that follow each other read as one, so each location's record is encoded
            // once, for all its slots.
            let mut records: Vec<Option<Vec<u8>>> = Vec::new();
            for &id in slots {
                records.resize(records.len().max(id as usize + 1), None);
                asm.extend_from_slice(records[id as usize].get_or_insert_with(|| {
                    let record = Record {
                        parents: Vec::from_iter((id != 0).then_some(id.into())),
                        ..Record::default()
                    };
                    level("", vec![record], 0)
                }));
            }
            let ids = (1..records.len() as u32).filter(|&id| records[id as usize].is_some());
            let backend = level(MIDDLE, ids.map(Record::link).collect(), code);
            members.push(Member::new(engine_member(core, "asm", engine), asm));
            members.push(Member::new(engine_member(core, "backend", engine), backend));
        }
        let instruction = |(
            id,
            Location {
                name,
                kind,
                file,
                line,
            },
        ): (u64, &Location)| {
            let attributes = [
                ("source_file", file.clone()),
                ("source_line", line.to_string()),
            ];
            let attributes = attributes
                .map(|(key, value)| Attribute {
                    key: key.into(),
                    value,
                })
                .into();
            Record {
                id,
                name: format!("%{name} = {kind}()"),
                parents: Vec::new(),
                attributes,
            }
        };
        let middle = level(
            HLO,
            (1..self.locations.len() as u32).map(Record::link).collect(),
            0,
        );
        let hlo = level(
            "",
            (0..)
                .zip(&self.locations)
                .skip(1)
                .map(instruction)
                .collect(),
            0,
        );
        members.push(Member::new(shared_member(core, MIDDLE), middle));
        members.push(Member::new(shared_member(core, HLO), hlo));
        if !self.tensors.labels.is_empty() {
            let tensors = self.tensors.encode_to_vec();
            members.push(Member::new(shared_member(core, TENSORS), tensors));
        }
        members
    }
}
