//! One core's view of memory. `guest/operator.ld` and `guest/runtime.c` repeat the addresses that
//! they need.

/// The core's own data RAM, which starts with the description of the call.
pub const DATA_RAM: u32 = 0x0008_0000;
pub const DATA_RAM_BYTES: u32 = 64 << 10;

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

/// The core's private memory. The stack comes first, so that an overflow runs into unmapped
/// addresses.
pub const PRIVATE: u32 = 0x8400_0000;
pub const PRIVATE_BYTES: u32 = 2 << 20;
pub const STACK_TOP: u32 = PRIVATE + (512 << 10);
/// The vendor gives a library for one core this much.
pub const SINGLE_CORE_BYTES: u32 = 32 << 20;
