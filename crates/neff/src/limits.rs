//! Sizes past which a file is refused. `docs/formats.md` lists them for users.

/// The largest tensor, variable or DMA transfer: more than the device memory of any chip.
pub const MAX_BYTES: u64 = 256 << 30;
/// This limit and the next two are guesses, far above any NEFF that we know.
pub const MAX_DIMENSIONS: usize = 32;
pub const MAX_CORES: usize = 16;
pub const MAX_MEMBERS: usize = 1 << 18;
/// Instructions hold a variable's id in 24 bits.
pub const MAX_VARIABLE_ID: u32 = (1 << 24) - 1;

/// With the ratio, this bounds what a small file can make us unpack. Both are guesses.
const FREE_UNPACKED_BYTES: u64 = 512 << 20;
const MAX_RATIO: u64 = 64;

/// The most that a payload may unpack to.
pub fn max_unpacked_bytes(packed: u64) -> u64 {
    FREE_UNPACKED_BYTES + MAX_RATIO * packed
}

/// The smallest payload that may unpack to so many bytes.
pub(crate) fn min_packed_bytes(unpacked: u64) -> u64 {
    unpacked
        .saturating_sub(FREE_UNPACKED_BYTES)
        .div_ceil(MAX_RATIO)
}
