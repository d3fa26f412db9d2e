//! The parts of an NTFF's protobuf message that we use, after GrigoryEvko/crucible-notes
//! (`trace/ntff-format.md`).

use prost::Message;
use prost::bytes::Bytes;

#[derive(Clone, Message)]
pub struct Root {
    #[prost(bytes, tag = "1")]
    pub name: Vec<u8>,
    #[prost(bytes, tag = "2")]
    pub uuid: Vec<u8>,
    #[prost(message, repeated, tag = "4")]
    pub nodes: Vec<Node>,
    /// 1 for trn1, and so on.
    #[prost(uint32, tag = "5")]
    pub generation: u32,
    #[prost(string, tag = "9")]
    pub instance_type: String,
    /// From version 6, all cores' records are here.
    #[prost(message, repeated, tag = "16")]
    pub records: Vec<Records>,
}

#[derive(Clone, Message)]
pub struct Node {
    #[prost(message, optional, tag = "4")]
    pub device: Option<Device>,
}

#[derive(Clone, Message)]
pub struct Device {
    #[prost(message, repeated, tag = "1")]
    pub cores: Vec<Core>,
}

#[derive(Clone, Message)]
pub struct Core {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint32, tag = "3")]
    pub physical: u32,
    #[prost(message, repeated, tag = "4")]
    pub streams: Vec<EngineCode>,
    #[prost(message, repeated, tag = "5")]
    pub patches: Vec<Patches>,
    #[prost(message, repeated, tag = "6")]
    pub records: Vec<Records>,
    #[prost(message, optional, tag = "10")]
    pub clocks: Option<Clocks>,
    #[prost(uint64, tag = "14")]
    pub picoseconds: u64,
}

/// One engine's instructions as the runtime loaded them.
#[derive(Clone, Message)]
pub struct EngineCode {
    #[prost(uint32, tag = "1")]
    pub engine: u32,
    #[prost(uint64, tag = "2")]
    pub address: u64,
    #[prost(bytes = "bytes", tag = "3")]
    pub inline: Bytes,
    /// 0 for a core's engine.
    #[prost(uint32, tag = "5")]
    pub block: u32,
    #[prost(bool, tag = "6")]
    pub is_function: bool,
    #[prost(uint64, tag = "7")]
    pub offset: u64,
    #[prost(uint64, tag = "8")]
    pub size: u64,
}

/// How the runtime changed one engine's stream.
#[derive(Clone, Message)]
pub struct Patches {
    #[prost(uint32, tag = "1")]
    pub engine: u32,
    #[prost(message, repeated, tag = "2")]
    pub list: Vec<Patch>,
}

#[derive(Clone, Message)]
pub struct Patch {
    /// In bytes of the changed stream.
    #[prost(uint32, tag = "1")]
    pub offset: u32,
    #[prost(uint32, tag = "2")]
    pub slots: u32,
    #[prost(uint32, tag = "3")]
    pub kind: u32,
    #[prost(bool, tag = "4")]
    pub in_function: bool,
}

impl Patch {
    pub const INSERT: u32 = 0;
    pub const DELETE: u32 = 2;
}

#[derive(Clone, Message)]
pub struct Records {
    #[prost(uint32, tag = "1")]
    pub kind: u32,
    #[prost(bytes = "bytes", tag = "2")]
    pub inline: Bytes,
    #[prost(uint32, tag = "3")]
    pub block: u32,
    #[prost(uint64, tag = "5")]
    pub offset: u64,
    #[prost(uint64, tag = "6")]
    pub size: u64,
    #[prost(uint32, tag = "7")]
    pub physical: u32,
}

impl Records {
    pub const INSTRUCTIONS: u32 = 0;
    pub const SEMAPHORES: u32 = 1;
    pub const DMA: u32 = 4;
}

/// On trn1 each block counts time from its own start, and DMA engines count ticks.
#[derive(Clone, Message)]
pub struct Clocks {
    #[prost(message, optional, tag = "1")]
    pub pe: Option<Clock>,
    #[prost(message, optional, tag = "2")]
    pub act: Option<Clock>,
    #[prost(message, optional, tag = "3")]
    pub dve: Option<Clock>,
    #[prost(message, optional, tag = "4")]
    pub pool: Option<Clock>,
    #[prost(message, optional, tag = "5")]
    pub sp: Option<Clock>,
    #[prost(message, optional, tag = "6")]
    pub semaphores: Option<Clock>,
    #[prost(message, repeated, tag = "8")]
    pub dma: Vec<Clock>,
}

#[derive(Clone, Copy, Message)]
pub struct Clock {
    #[prost(uint64, tag = "1")]
    pub start: u64,
    #[prost(uint32, tag = "2")]
    pub actual_step: u32,
    #[prost(uint32, tag = "3")]
    pub intended_step: u32,
}
