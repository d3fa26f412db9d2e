//! Which of the user's tensors each instruction works on. Only our own compiler writes this.
//!
//! Tiles take turns at an address, so a tile is named for each instruction that uses it. A tensor
//! in HBM is named once, for its variable.

use std::ops::Range;

use opentrn_isa::Memory;
use prost::Message;
use prost::encoding::{decode_varint, encode_varint};

use crate::Engine;

/// What the user knows a tensor as.
#[derive(Clone, PartialEq, Message)]
pub struct TensorLabel {
    /// May be empty.
    #[prost(string, tag = "1")]
    pub name: String,
    /// As the front end spells it, such as `float32`.
    #[prost(string, tag = "2")]
    pub dtype: String,
    #[prost(uint64, repeated, tag = "3")]
    pub shape: Vec<u64>,
    /// Where it was made.
    #[prost(string, tag = "4")]
    pub file: String,
    #[prost(uint32, tag = "5")]
    pub line: u32,
    /// Of a tile.
    #[prost(uint32, tag = "6")]
    pub first_partition: u32,
}

/// A tile that some instructions of one engine work on.
#[derive(Clone, Debug, PartialEq)]
pub struct TileUse {
    pub slots: Range<u32>,
    /// A position in [`TensorNames::labels`].
    pub label: u32,
    pub memory: Memory,
    /// Of its first byte in each partition.
    pub address: u32,
}

#[derive(Clone, PartialEq, Message)]
struct EngineUses {
    /// Four varints for each: how far its first slot is past that of the one before, how many slots
    /// it has, its label, and twice its address, plus one in PSUM.
    #[prost(bytes, tag = "1")]
    packed: Vec<u8>,
    /// The first slot of the last.
    #[prost(uint32, tag = "2")]
    latest: u32,
}

#[derive(Clone, PartialEq, Message)]
struct NamedVariable {
    #[prost(uint32, tag = "1")]
    id: u32,
    #[prost(uint32, tag = "2")]
    label: u32,
}

/// Those of one core.
#[derive(Clone, PartialEq, Message)]
pub struct TensorNames {
    #[prost(message, repeated, tag = "1")]
    pub labels: Vec<TensorLabel>,
    #[prost(message, repeated, tag = "2")]
    variables: Vec<NamedVariable>,
    /// In the order of [`Engine::ALL`].
    #[prost(message, repeated, tag = "3")]
    engines: Vec<EngineUses>,
}

impl TensorNames {
    pub fn name_variable(&mut self, id: u32, label: u32) {
        self.variables.push(NamedVariable { id, label });
    }

    /// An engine's uses are added in the order of their slots.
    pub fn add_use(&mut self, engine: Engine, tile: TileUse) {
        self.engines
            .resize_with(Engine::ALL.len(), Default::default);
        let uses = &mut self.engines[engine as usize];
        let Range { start, end } = tile.slots;
        let advance = start - std::mem::replace(&mut uses.latest, start);
        let place = tile.address << 1 | u32::from(tile.memory == Memory::Psum);
        for number in [advance, end - start, tile.label, place] {
            encode_varint(number.into(), &mut uses.packed);
        }
    }

    pub fn of_variable(&self, id: u32) -> Option<&TensorLabel> {
        let variable = self.variables.iter().find(|variable| variable.id == id)?;
        self.labels.get(variable.label as usize)
    }

    /// In the order of their slots, up to the first that is damaged.
    pub fn uses(&self, engine: Engine) -> impl Iterator<Item = (TileUse, &TensorLabel)> {
        let uses = self.engines.get(engine as usize);
        let mut packed = uses.map_or(&[][..], |uses| &uses.packed);
        let mut start = 0u32;
        std::iter::from_fn(move || {
            let mut next = || u32::try_from(decode_varint(&mut packed).ok()?).ok();
            let [advance, count, label, place] = [next()?, next()?, next()?, next()?];
            start = start.checked_add(advance)?;
            let tile = TileUse {
                slots: start..start.checked_add(count)?,
                label,
                memory: [Memory::Sbuf, Memory::Psum][place as usize % 2],
                address: place >> 1,
            };
            Some((tile, self.labels.get(label as usize)?))
        })
    }

    /// The tiles of one instruction, in the order of its statement's operands.
    pub fn at(&self, engine: Engine, slot: u32) -> impl Iterator<Item = (TileUse, &TensorLabel)> {
        self.uses(engine)
            .take_while(move |(tile, _)| tile.slots.start <= slot)
            .filter(move |(tile, _)| tile.slots.contains(&slot))
    }
}
