//! NTFF, the file in which the runtime saves what a chip recorded.
//!
//! It is a header of 128 bytes (the version, then the message's length), a protobuf message, and
//! from version 6 the data that the message points to. A record is two 32-bit words and a time in
//! picoseconds; bits 24 to 28 of the first word give its kind, or for DMA its engine.

mod join;
mod read;
mod schema;
mod write;

use opentrn_isa::Chip;
use prost::bytes::Bytes;

const HEADER_BYTES: usize = 128;
const VERSIONS: std::ops::RangeInclusive<u8> = 4..=6;
/// In place of an instance type, in the files that we write.
const MODELLED: &str = "modelled by opentrn";
/// A program counter has this many bits, and counts slots.
const COUNTER_BITS: u32 = 20;

/// The kinds of record.
mod kind {
    /// Each engine has four kinds from here on, of which the first two are an instruction's start
    /// and end.
    pub const FIRST_ENGINE: u32 = 4;
    /// A semaphore changed from outside the core, as by DMA.
    pub const OUTSIDE_SEMAPHORE: u32 = 0x1b;
    /// In a semaphore's record: it is no event.
    pub const IS_SEMAPHORE: u32 = 1 << 8;
    /// In the low bits of a DMA record's second word, below the queue.
    pub const PACKET_READ_BEGINS: u32 = 1;
    pub const PACKET_WRITTEN: u32 = 5;
}

pub struct Trace {
    pub version: u8,
    pub chip: &'static Chip,
    /// Such as `trn2.3xlarge`.
    pub instance_type: String,
    cores: Vec<CoreTrace>,
}

/// Times are nanoseconds on a clock that all cores share.
#[derive(Default)]
struct CoreTrace {
    engines: [EngineTrace; 5],
    /// Each change that DMA made to a semaphore: its number, the time and the new value.
    semaphores: Vec<(u8, f64, u32)>,
    /// The start and end of each DMA packet.
    packets: Vec<(f64, f64)>,
}

#[derive(Default)]
struct EngineTrace {
    /// As the runtime loaded it, with instructions of its own.
    stream: Bytes,
    /// For each slot of that, the slot of the NEFF's stream that it stands for.
    origins: Vec<Option<u32>>,
    /// The slot in `stream`, the start and the end of each execution.
    executions: Vec<(u32, f64, f64)>,
}

impl Trace {
    /// Whether opentrn wrote it, so that no chip measured it.
    pub fn is_modelled(&self) -> bool {
        self.instance_type == MODELLED
    }
}
