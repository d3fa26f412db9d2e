//! Host memory that stands for the chip's, and the ways to walk it.

mod region;
mod rows;
mod stream;
#[cfg(test)]
mod tests;
mod view;

pub(crate) use opentrn_num::Buffer;
pub(crate) use opentrn_num::simd::prefetch_bytes as prefetch;
pub(crate) use region::{Region, Sent, Storage};
pub(crate) use rows::Rows;
pub(crate) use stream::{ByteStream, Cursor, Loop};
pub(crate) use view::{Narrowing, OnChip, Space, View};
