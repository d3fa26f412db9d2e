//! Working memory for kernels.

/// Working memory that grows to the largest size asked for, and starts on a cache line.
#[derive(Default)]
pub struct Buffer(Vec<Line>);

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

impl Buffer {
    /// The contents are whatever the last user left.
    #[inline]
    pub fn take<T: bytemuck::Pod>(&mut self, len: usize) -> &mut [T] {
        let lines = (len * size_of::<T>()).div_ceil(size_of::<Line>()).max(1);
        if self.0.len() < lines {
            self.0.resize(lines, Line([0; 64]));
        }
        bytemuck::cast_slice_mut(
            &mut bytemuck::cast_slice_mut::<Line, u8>(&mut self.0)[..len * size_of::<T>()],
        )
    }

    /// The bytes between rows of `bytes`: an odd number of cache lines, so that the rows fall in
    /// different sets of a cache.
    pub const fn pitch(bytes: usize) -> usize {
        (bytes.div_ceil(size_of::<Line>()) | 1) * size_of::<Line>()
    }
}
