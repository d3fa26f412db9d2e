//! Run-time choice of instruction set, and the kernels that need intrinsics.
//!
//! Everything else is plain loops, which [`Simd::run`] compiles once for each level.

#![allow(
    unsafe_code,
    reason = "intrinsics, and calls into code for features found at run time"
)]

mod cache;
mod grid;
#[cfg(target_arch = "x86_64")]
mod lookup;
mod matmul;
mod pairs;
mod quads;
mod saturate;
mod transpose;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use self::cache::prefetch_bytes;
pub use self::matmul::{Change, Matrix, Product, Stretch, Workspace};
pub use self::pairs::CELL_COLUMNS;

pub use self::grid::{Grid, Source};
pub(crate) use self::grid::{Stored, zip};
#[cfg(target_arch = "x86_64")]
pub(crate) use self::lookup::Cells;
pub(crate) use self::saturate::Saturating;
use crate::activation::Activation;

/// The host's vector instructions. Every level gives the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Level {
    /// On any processor.
    Portable,
    /// On 64-bit Arm.
    Neon,
    /// With FMA and F16C.
    Avx2,
    /// On x86-64.
    Avx512,
}

impl Level {
    /// From the slowest.
    pub const ALL: &[Level] = &[Level::Portable, Level::Neon, Level::Avx2, Level::Avx512];

    /// The best that this processor has.
    pub fn detect() -> Level {
        Level::ALL
            .iter()
            .copied()
            .rfind(|level| level.is_available())
            .unwrap_or(Level::Portable)
    }

    /// Whether this processor has it.
    pub fn is_available(self) -> bool {
        match self {
            Level::Portable => true,
            Level::Neon => cfg!(target_arch = "aarch64"),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => x86::has_avx2(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => x86::has_avx512(),
            #[cfg(not(target_arch = "x86_64"))]
            Level::Avx2 | Level::Avx512 => false,
        }
    }

    /// As `$OPENTRN_SIMD` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Level::Portable => "portable",
            Level::Neon => "neon",
            Level::Avx2 => "avx2",
            Level::Avx512 => "avx512",
        }
    }

    /// In any letter case.
    pub fn from_name(name: &str) -> Option<Level> {
        Level::ALL
            .iter()
            .copied()
            .find(|known| known.name().eq_ignore_ascii_case(name))
    }
}

/// A level that this processor is known to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simd(Level);

// The three partial kernels return how many values they did, and leave the rest to a plain loop.
#[cfg_attr(
    not(target_arch = "x86_64"),
    allow(unused_variables, reason = "only x86 has these kernels")
)]
impl Simd {
    pub const PORTABLE: Simd = Simd(Level::Portable);

    pub fn new(level: Level) -> Option<Simd> {
        level.is_available().then_some(Simd(level))
    }

    /// Runs `work`, which should be `#[inline(always)]`, as code for this level.
    #[inline(always)]
    pub fn run<R>(self, work: impl FnOnce() -> R) -> R {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a `Simd` exists only for a level that the processor has.
            Level::Avx2 => unsafe { x86::with_avx2(work) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            Level::Avx512 => unsafe { x86::with_avx512(work) },
            _ => work(),
        }
    }

    #[inline(always)]
    pub(crate) fn widen_f16(self, bytes: &[u8], out: &mut [f32]) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: both levels include F16C.
            Level::Avx2 | Level::Avx512 => unsafe { x86::widen_f16(bytes, out) },
            _ => 0,
        }
    }

    #[inline(always)]
    pub(crate) fn narrow_f16(self, values: &[f32], bytes: &mut [u8]) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: both levels include F16C.
            Level::Avx2 | Level::Avx512 => unsafe { x86::narrow_f16(values, bytes) },
            _ => 0,
        }
    }

    #[inline(always)]
    pub(crate) fn look_up(self, activation: &Activation, values: &mut [f32]) -> usize {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 | Level::Avx512 => activation.cells(values.len()).map_or(0, |cells| {
                // SAFETY: both levels include AVX2, and an activation's function never changes.
                unsafe { lookup::look_up(activation.function(), cells, values) }
            }),
            _ => 0,
        }
    }
}
