//! The operations on vectors of fp32 from which the matmul's kernels are built, once for all
//! instruction sets.

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::array::from_fn;

#[cfg(target_arch = "aarch64")]
pub(super) use self::neon::Neon;
use super::Simd;
use crate::convert::canonical_bits;
use crate::{Element, Lane};

/// # Safety
/// Each method needs its type's processor features, and `LANES` accessible elements behind a
/// pointer, which need not be aligned.
pub(super) trait Vector: Copy {
    const LANES: usize;
    /// Runs `work`, which should be `#[inline(always)]`, as a function of its own that has the
    /// type's features. Each loop then has all the registers to itself.
    unsafe fn apart<R>(work: impl FnOnce() -> R) -> R;
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(from: *const f32) -> Self;
    unsafe fn load_bf16(from: *const u8) -> Self;
    unsafe fn load_f16(from: *const u8) -> Self;
    /// The first and the second bf16 of each word.
    unsafe fn split_bf16(self) -> [Self; 2];
    unsafe fn store(self, to: *mut f32);
    unsafe fn add(self, other: Self) -> Self;
    /// `self + a * b`, rounded once.
    unsafe fn add_product(self, a: Self, b: Self) -> Self;
    /// With every NaN the same.
    unsafe fn canonical(self) -> Self;
    unsafe fn has_nan(self) -> bool;
    /// The first `count` lanes of `self`, and the rest of `other`.
    unsafe fn first_lanes(self, count: usize, other: Self) -> Self;

    /// The same value, computed before any later load. That keeps the compiler from starting a load
    /// early, for which a loop that needs every register would have to spill.
    #[inline(always)]
    unsafe fn settled(self) -> Self {
        self
    }

    #[inline(always)]
    unsafe fn is_finite(self) -> bool {
        // SAFETY: the trait's contract.
        unsafe {
            // Zero times anything but a finite number is NaN.
            let zero = Self::splat(0.0);
            !zero.add_product(self, zero).has_nan()
        }
    }
}

/// A vector whose lanes can come from different rows.
///
/// # Safety
/// As for [`Vector`].
pub(super) trait Columns: Vector {
    /// Reads four words from each of `LANES` rows. Vector `n` has the nth word of each.
    unsafe fn load_columns(from: *const u8, pitch: usize) -> [Self; 4];
}

/// Implements unsafe methods from one expression for each.
macro_rules! methods {
    ($($name:ident($($argument:tt)*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, reason = "some bodies are safe")]
        unsafe fn $name($($argument)*) $(-> $result)? {
            // SAFETY: the trait's contract.
            unsafe { $body }
        }
    )*};
}
pub(super) use methods;

/// The portable level, at any width.
impl<const N: usize> Vector for [f32; N] {
    const LANES: usize = N;

    #[inline(never)]
    unsafe fn apart<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    methods! {
        splat(value: f32) -> Self = [value; N];
        load(from: *const f32) -> Self = from.cast::<Self>().read_unaligned();
        load_bf16(from: *const u8) -> Self = widened(Element::Bf16, from);
        load_f16(from: *const u8) -> Self = widened(Element::F16, from);
        split_bf16(self) -> [Self; 2] = [
            self.map(|word| f32::from_bits(word.to_bits() << 16)),
            self.map(|word| f32::from_bits(word.to_bits() & 0xffff_0000)),
        ];
        store(self, to: *mut f32) = to.cast::<Self>().write_unaligned(self);
        add(self, other: Self) -> Self = from_fn(|n| self[n] + other[n]);
        add_product(self, a: Self, b: Self) -> Self = from_fn(|n| a[n].mul_add(b[n], self[n]));
        canonical(self) -> Self = self.map(|lane| f32::from_bits(canonical_bits(lane)));
        has_nan(self) -> bool = self.iter().any(|lane| lane.is_nan());
        first_lanes(self, count: usize, other: Self) -> Self =
            from_fn(|n| if n < count { self[n] } else { other[n] });
    }
}

impl<const N: usize> Columns for [f32; N] {
    methods! {
        load_columns(from: *const u8, pitch: usize) -> [Self; 4] = from_fn(|word| {
            from_fn(|row| from.add(row * pitch).cast::<f32>().add(word).read_unaligned())
        });
    }
}

/// # Safety
/// `N` elements can be read.
unsafe fn widened<const N: usize>(element: Element, from: *const u8) -> [f32; N] {
    let mut lanes = [0.0; N];
    // SAFETY: the caller's promise.
    let bytes = unsafe { std::slice::from_raw_parts(from, N * element.bytes()) };
    f32::widen(Simd::PORTABLE, element, bytes, &mut lanes);
    lanes
}
