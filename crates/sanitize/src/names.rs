//! What a kernel's author calls its tensors, and where each instruction finds them.
//!
//! A tensor that was given no name takes that of the variable which its line assigns to. One line
//! may make several tiles, as `y = nl.exp(nl.load(x))` does. The variable is then the one that
//! another line uses.

use std::fmt;
use std::ops::Range;

use opentrn_isa::{Chip, Engine};
use opentrn_neff::{DebugInfo, TensorLabel, TileUse};
use opentrn_num::DType;
use opentrn_sim::Place;
use opentrn_sim::observer::Memory;
use serde::Serialize;

use crate::source_text::{SourceText, assigned_variable, printable};

/// A tile, or a tensor in HBM, as its kernel made it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct TensorName {
    pub name: Option<String>,
    pub dtype: String,
    pub shape: Vec<u64>,
    /// Where it was made.
    pub file: String,
    pub line: u32,
    /// The text of that line.
    pub source: Option<String>,
}

impl TensorName {
    pub fn element_type(&self) -> Option<DType> {
        match self.dtype.as_str() {
            "tfloat32" => Some(DType::F32r),
            name => (DType::KNOWN.iter().copied()).find(|dtype| dtype.name() == name),
        }
    }

    /// Of the dimensions from `first` on.
    pub fn bytes_from(&self, first: usize) -> Option<usize> {
        let mut sizes = self.shape.get(first..)?.iter();
        sizes.try_fold(self.element_type()?.size(), |bytes, &size| {
            bytes.checked_mul(usize::try_from(size).ok().filter(|&size| size > 0)?)
        })
    }
}

impl fmt::Display for TensorName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = (self.name.as_ref()).map_or(String::new(), |name| format!("`{name}`, "));
        f.write_str(&printable(&format!(
            "{name}{}{:?}, made at {}:{}",
            self.dtype, self.shape, self.file, self.line
        )))
    }
}

/// A tile at one of the places that it has during a run.
#[derive(Clone, Debug, PartialEq)]
pub struct PlacedTile<'a> {
    pub tensor: &'a TensorName,
    pub memory: Memory,
    pub partitions: Range<usize>,
    /// In each of them.
    pub bytes: Range<usize>,
}

impl PlacedTile<'_> {
    pub fn overlaps(
        &self,
        memory: Memory,
        partitions: &Range<usize>,
        bytes: &Range<usize>,
    ) -> bool {
        let meet = |a: &Range<usize>, b: &Range<usize>| a.start < b.end && b.start < a.end;
        self.memory == memory && meet(&self.partitions, partitions) && meet(&self.bytes, bytes)
    }
}

/// Those of one core.
pub struct Names {
    /// One for each label of the debug info.
    tensors: Vec<TensorName>,
    /// For each label, its first partition, if an instruction has it as a tile.
    first_partitions: Vec<Option<usize>>,
    /// For each engine, in the order of their slots.
    uses: [Vec<TileUse>; 5],
}

impl Names {
    pub(crate) fn new(info: &DebugInfo, text: &SourceText) -> Names {
        let labels = &info.tensors.labels;
        let mut first_partitions = vec![None; labels.len()];
        let mut leaves_its_line = vec![false; labels.len()];
        let uses = Engine::ALL.map(|engine| {
            let note = |(tile, label): (TileUse, &TensorLabel)| {
                let user = info.location(engine, tile.slots.end.saturating_sub(1) as usize);
                first_partitions[tile.label as usize] = Some(label.first_partition as usize);
                leaves_its_line[tile.label as usize] |=
                    user.is_some_and(|user| (user.line, &user.file) != (label.line, &label.file));
                tile
            };
            info.tensors.uses(engine).map(note).collect()
        });
        let mut made_at = foldhash::HashMap::<_, usize>::default();
        for label in labels {
            *made_at.entry((&label.file, label.line)).or_default() += 1;
        }
        let name = |(position, label): (usize, &TensorLabel)| {
            let source = text.line(&label.file, label.line);
            let is_the_value =
                leaves_its_line[position] || made_at[&(&label.file, label.line)] == 1;
            let name = match label.name.as_str() {
                "" if is_the_value => source.as_deref().and_then(assigned_variable),
                "" => None,
                given => Some(given),
            };
            TensorName {
                name: name.map(String::from),
                dtype: label.dtype.clone(),
                shape: label.shape.clone(),
                file: label.file.clone(),
                line: label.line,
                source,
            }
        };
        Names {
            tensors: labels.iter().enumerate().map(name).collect(),
            first_partitions,
            uses,
        }
    }

    /// Each that any instruction has as a tile.
    pub fn tiles(&self) -> impl Iterator<Item = &TensorName> {
        let all = self.tensors.iter().zip(&self.first_partitions);
        all.filter_map(|(tensor, first)| first.map(|_| tensor))
    }

    /// The tiles of one instruction, without any that the debug info puts outside its memory.
    pub fn tiles_at(&self, place: Place) -> impl Iterator<Item = PlacedTile<'_>> {
        let uses = &self.uses[place.engine as usize];
        let first = uses.partition_point(|tile| tile.slots.end as usize <= place.index);
        let own = uses[first..].iter();
        own.take_while(move |tile| tile.slots.start as usize <= place.index)
            .filter_map(move |tile| self.placed(place.core, tile))
    }

    fn placed(&self, core: usize, tile: &TileUse) -> Option<PlacedTile<'_>> {
        let tensor = &self.tensors[tile.label as usize];
        let memory = match tile.memory {
            opentrn_isa::Memory::Psum => Memory::Psum(core),
            _ => Memory::Sbuf(core),
        };
        let first = self.first_partitions[tile.label as usize]?;
        let rows = usize::try_from(*tensor.shape.first()?).ok()?;
        let start = tile.address as usize;
        let partitions = first..first.checked_add(rows)?;
        let bytes = start..start.checked_add(tensor.bytes_from(1)?)?;
        let fits = rows > 0 && partitions.end <= Chip::PARTITIONS && bytes.end <= memory.pitch()?;
        fits.then_some(PlacedTile {
            tensor,
            memory,
            partitions,
            bytes,
        })
    }

    /// The tensor that a variable in HBM is. Where a spilled tile waits, it has another layout.
    pub(crate) fn of_variable(&self, info: &DebugInfo, id: u32) -> Option<&TensorName> {
        let label = info.tensors.of_variable(id)?;
        let mut labels = info.tensors.labels.iter();
        let position = labels.position(|each| std::ptr::eq(each, label))?;
        (self.first_partitions[position].is_none()).then(|| &self.tensors[position])
    }
}
