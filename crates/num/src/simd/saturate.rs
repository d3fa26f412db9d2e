//! Rounding floats to integers. Rust's own saturating cast does not vectorise on x86-64.

pub(crate) trait Saturating {
    /// Rounds to nearest even, and saturates. NaN gives 0.
    fn nearest(value: f32) -> Self;
}

macro_rules! saturating {
    ($($type:ty),*) => {$(
        impl Saturating for $type {
            #[inline(always)]
            fn nearest(value: f32) -> $type {
                const LEAST: f32 = <$type>::MIN as f32;
                const PAST_GREATEST: f32 = (<$type>::MAX / 2 + 1) as f32 * 2.0;
                let whole = value.round_ties_even();
                let raised = if whole < LEAST { LEAST } else { whole };
                let inside = if raised < PAST_GREATEST { raised } else { 0.0 };
                // SAFETY: it is a whole number in the type's range.
                let integer = unsafe { inside.to_int_unchecked() };
                if whole >= PAST_GREATEST { <$type>::MAX } else { integer }
            }
        }
    )*};
}
saturating!(i8, u8, i16, u16, i32, u32, i64, u64);
