//! Host memory that stands for the chip's, and the ways to walk it.

mod region;
mod rows;
mod stream;
#[cfg(test)]
mod tests;
mod view;

pub(crate) use region::{Region, Sent, Storage};
pub(crate) use rows::Rows;
pub(crate) use stream::{ByteStream, Cursor, Loop};
pub(crate) use view::{Narrowing, OnChip, Space, View};

/// Working memory that grows to the largest size asked for, and starts on a cache line.
#[derive(Default)]
pub(crate) struct Buffer(Vec<Line>);

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

impl Buffer {
    /// The contents are whatever the last user left.
    pub fn take<T: bytemuck::Pod>(&mut self, len: usize) -> &mut [T] {
        let lines = (len * size_of::<T>()).div_ceil(size_of::<Line>()).max(1);
        if self.0.len() < lines {
            self.0.resize(lines, Line([0; 64]));
        }
        bytemuck::cast_slice_mut(
            &mut bytemuck::cast_slice_mut::<Line, u8>(&mut self.0)[..len * size_of::<T>()],
        )
    }
}
