//! One core's view of memory. The files in `guest` repeat the addresses that they need.

/// The core's own data RAM. For an open library it starts with the description of the call.
pub const DATA_RAM: u32 = 0x0008_0000;
pub const DATA_RAM_BYTES: u32 = 64 << 10;

/// Where a function that the firmware has called returns to. The place is opentrn's own.
pub const RETURN: u32 = 0x1468;

/// A byte stored here is printed. The port is opentrn's own.
pub const CONSOLE: u32 = 0x0011_0000;
/// What one core may print in one call.
pub const CONSOLE_BYTES: usize = 128 << 10;

/// Arguments in HBM follow each other from here up to SBUF, with an unmapped page between them.
pub const ARGUMENTS: u32 = 0x1000_0000;
pub const PAGE_BITS: u32 = 20;

pub const SBUF: u32 = 0x8000_0000;
pub const PARTITION_STRIDE: u32 = 0x4_0000;
pub const PSUM: u32 = 0x8200_0000;
pub const PSUM_END: u32 = 0x8240_0000;

/// The core's private memory. An open library's stack comes first, so that an overflow runs into
/// unmapped addresses. The vendor links a library for each core, this many bytes apart.
pub const PRIVATE: u32 = 0x8400_0000;
pub const PRIVATE_BYTES: u32 = 2 << 20;
pub const STACK_BYTES: u32 = 512 << 10;
pub const STACK_TOP: u32 = PRIVATE + STACK_BYTES;
/// The vendor gives a library for one core this much.
pub const SINGLE_CORE_BYTES: u32 = 32 << 20;
/// Each core's part of HBM, in which the vendor's library has its heap. The size is a guess.
pub const SCRATCH: u32 = PRIVATE + SINGLE_CORE_BYTES;
pub const SCRATCH_BYTES: u32 = 4 << 20;

/// As measured on a chip by OswaldHe's `neuron-gpsimd-tool`, but for the place of `DATA`.
pub mod trn3 {
    use std::ops::Range;

    pub const DATA_RAM_BYTES: u32 = 256 << 10;
    pub const FIRMWARE_DATA: Range<u32> = super::DATA_RAM..STACK.start;
    pub const STACK: Range<u32> = 0x9_5c00..0xb_9a50;

    /// Where a library is loaded, and what all of a program's may take.
    pub const CODE: u32 = 0x1_0000;
    pub const CODE_BYTES: u32 = 64 << 10;
    pub const DATA: u32 = 0xb_a000;
    pub const DATA_BYTES: u32 = 8 << 10;

    /// The windows that a host opens: one on SBUF, and one on each tensor in HBM.
    pub const SBUF: u32 = 0xd000_0000;
    pub const WINDOWS: u32 = 0xe000_0000;
    pub const WINDOW_ALIGNMENT: u32 = 16 << 20;
}
