//! DMA queues, and the transfers that are described ahead of time.
//!
//! A program may have a million transfers, so the usual one lies inline: one descriptor, with one
//! source, and a run in one loop.

use smallvec::{SmallVec, smallvec};

use crate::{DType, Engine};

#[derive(Clone, Debug, PartialEq)]
pub struct Queue {
    pub name: String,
    /// `in`, `data` or `dynamic` (for DGE).
    pub kind: String,
    pub owner: Engine,
    /// What a finished transfer adds to its semaphore.
    pub num_queues: u32,
    pub semaphores: Vec<u8>,
    /// Marks the queue of trn1's gather and scatter.
    pub indirect: bool,
    /// Other names that blocks and triggers may use. Block ids restart in each.
    pub instances: Vec<String>,
    /// Offset and size of the part of each SBUF partition in which software DGE builds descriptors.
    pub dge_scratch: Option<(u32, u32)>,
}

impl Queue {
    /// A queue of 16 rings, as the vendor's are.
    pub fn new(name: impl Into<String>, kind: &str, owner: Engine, semaphores: Vec<u8>) -> Queue {
        let name = name.into();
        let kind = kind.to_owned();
        Queue {
            name,
            kind,
            owner,
            num_queues: 16,
            semaphores,
            indirect: false,
            instances: vec![],
            dge_scratch: None,
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.name)
            .chain(&self.instances)
            .map(String::as_str)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct DmaBlock {
    /// The queue or queue instance, as the trigger spells it.
    pub queue: String,
    pub id: u32,
    pub semaphore: u8,
    /// The compiler's name for the transfer, by which debug info knows it. May be empty.
    pub label: String,
    /// This block and the later ones of its queue serve one call of the function; see
    /// [`crate::Triggers`].
    pub function_start: Option<String>,
    /// Carried out in order.
    pub descriptors: SmallVec<[Descriptor; 1]>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Descriptor {
    pub op: DmaOp,
    /// Exactly one, unless the operation combines several.
    pub sources: SmallVec<[Source; 1]>,
    pub destination: Access,
}

impl Descriptor {
    /// A descriptor with one unscaled source.
    pub fn new(op: DmaOp, source: Access, destination: Access) -> Descriptor {
        Descriptor {
            op,
            sources: smallvec![Source {
                access: source,
                scale: 1.0,
            }],
            destination,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DmaOp {
    Copy,
    /// Converts from the source's type to the destination's.
    Cast,
    Add,
    /// Sums the sources, each times its scale.
    Fma,
    Min,
    Max,
    /// Cuts the source stream into tiles of `shape` and swaps the last two axes of each (`WZXY`).
    Transpose {
        shape: [u32; 4],
        element_size: u32,
    },
}

impl DmaOp {
    pub fn name(self) -> &'static str {
        match self {
            DmaOp::Copy => "copy",
            DmaOp::Cast => "cast",
            DmaOp::Add => "add",
            DmaOp::Fma => "fma",
            DmaOp::Min => "min",
            DmaOp::Max => "max",
            DmaOp::Transpose { .. } => "transpose",
        }
    }

    /// Any operation but `Transpose`, which a name alone does not describe.
    pub fn from_name(name: &str) -> Option<DmaOp> {
        [
            DmaOp::Copy,
            DmaOp::Cast,
            DmaOp::Add,
            DmaOp::Fma,
            DmaOp::Min,
            DmaOp::Max,
        ]
        .into_iter()
        .find(|op| op.name() == name)
    }

    /// Whether it takes several sources.
    pub fn combines(self) -> bool {
        matches!(self, DmaOp::Add | DmaOp::Fma | DmaOp::Min | DmaOp::Max)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub access: Access,
    pub scale: f32,
}

/// A strided stream of bytes in a variable.
#[derive(Clone, Debug, PartialEq)]
pub struct Access {
    /// The variable's id.
    pub variable: u32,
    pub dtype: DType,
    /// In bytes. In a state buffer it is partition * 0x40000 + offset.
    pub offset: u64,
    /// Innermost first: the bytes of one contiguous run, then repeat counts. Never empty.
    pub sizes: SmallVec<[u64; 2]>,
    /// The step in bytes for each of `sizes`. The first is 1.
    pub steps: SmallVec<[i64; 2]>,
}

impl Access {
    /// The length of the stream. Saturates, so that an absurd one fails the check against the
    /// limit.
    pub fn bytes(&self) -> u64 {
        self.sizes
            .iter()
            .fold(1, |bytes, &size| bytes.saturating_mul(size))
    }
}
