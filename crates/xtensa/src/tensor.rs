//! An operator's arguments, and how a core is told of them.

use crate::map;

/// The size in words of `opentrn_tensor` in `guest/opentrn.h`.
pub(crate) const TENSOR_WORDS: u32 = 16;

/// A `custom_argument` instruction, as stored.
pub type Payload = [u8; 64];

/// `Hbm` is what stands for a tensor there.
#[derive(Clone, Copy, PartialEq)]
pub enum Storage<Hbm> {
    /// The same columns of several partitions.
    Sbuf {
        partition: u32,
        offset: u32,
        partitions: u32,
        row_elements: u32,
    },
    Hbm(Hbm),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Tensor<Hbm> {
    pub storage: Storage<Hbm>,
    /// The chip's code for the type.
    pub dtype: u8,
    pub element_bytes: u32,
    pub elements: u32,
    /// Zeros follow the last dimension.
    pub shape: [u32; 8],
}

impl<Hbm> Tensor<Hbm> {
    /// As an `opentrn_tensor`, for a core that sees SBUF at `sbuf`.
    pub(crate) fn words(&self, sbuf: u32, address: impl Fn(&Hbm) -> u32) -> Vec<u32> {
        let bytes = self.elements.wrapping_mul(self.element_bytes);
        let (address, rows) = match self.storage {
            Storage::Sbuf {
                partition,
                offset,
                partitions,
                row_elements,
            } => (
                sbuf + partition * map::PARTITION_STRIDE + offset,
                [partitions, row_elements, map::PARTITION_STRIDE],
            ),
            Storage::Hbm(ref tensor) => (address(tensor), [1, self.elements, bytes]),
        };
        let last = self.shape.iter().rposition(|&size| size != 0);
        let rank = last.map_or(1, |last| last as u32 + 1);
        let head = [
            address,
            self.dtype.into(),
            self.element_bytes,
            self.elements,
            rank,
        ];
        [&head[..], &self.shape, &rows].concat()
    }
}
