//! Folds and scans along rows.
//!
//! Each is one chain of dependent operations, so several rows go at once. Only where the order
//! cannot matter is a row itself cut into lanes.

use crate::FloatOp;
use crate::lane::Visitor;

/// Rows that go at once: the latency of an addition times the additions started in a cycle.
pub const ROWS_AT_ONCE: usize = 8;
/// The lanes of a fold in any order: two AVX-512 registers, or four of AVX2.
pub(crate) const FREE_LANES: usize = 32;

pub(crate) struct Fold<'a, T> {
    pub values: &'a [T],
    pub group: usize,
    pub totals: &'a mut [T],
    pub seeded: bool,
}

impl<T: Copy> Fold<'_, T> {
    #[inline(always)]
    fn groups<const N: usize>(&mut self, first: usize, function: &impl Fn(T, T) -> T) {
        let group = self.group;
        let rows: [&[T]; N] = std::array::from_fn(|n| &self.values[(first + n) * group..][..group]);
        let mut totals: [T; N] = std::array::from_fn(|n| {
            if self.seeded {
                self.totals[first + n]
            } else {
                rows[n][0]
            }
        });
        for position in usize::from(!self.seeded)..group {
            for (total, row) in totals.iter_mut().zip(rows) {
                *total = function(*total, row[position]);
            }
        }
        self.totals[first..first + N].copy_from_slice(&totals);
    }
}

impl<T: Copy> Visitor<T> for Fold<'_, T> {
    #[inline(always)]
    fn visit(mut self, function: impl Fn(T, T) -> T + Copy) {
        let whole = self.totals.len() / ROWS_AT_ONCE * ROWS_AT_ONCE;
        for first in (0..whole).step_by(ROWS_AT_ONCE) {
            self.groups::<ROWS_AT_ONCE>(first, &function);
        }
        for first in whole..self.totals.len() {
            self.groups::<1>(first, &function);
        }
    }
}

impl Fold<'_, f32> {
    /// The fold of [`FloatOp::Max`] or [`FloatOp::Min`]. Floats are in the order of their keys, with
    /// the NaNs beyond both infinities, so the least and the greatest key tell all.
    #[inline(always)]
    pub fn extreme(self, op: FloatOp) {
        let flip = |bits: i32| bits ^ (bits >> 31 & i32::MAX);
        let key = |value: f32| flip(value.to_bits() as i32);
        for (total, group) in self.totals.iter_mut().zip(self.values.chunks(self.group)) {
            let start = key(if self.seeded { *total } else { group[0] });
            let mut least = start;
            let mut greatest = start;
            for &value in group {
                least = least.min(key(value));
                greatest = greatest.max(key(value));
            }
            *total = match op {
                _ if least < key(f32::NEG_INFINITY) || greatest > key(f32::INFINITY) => f32::NAN,
                FloatOp::Max => f32::from_bits(flip(greatest) as u32),
                _ => f32::from_bits(flip(least) as u32),
            };
        }
    }
}

/// Rows of `width` values, each of which becomes `second(first(value, carried), other)` and is then
/// carried to the next.
pub struct Scan<'a> {
    pub values: &'a mut [f32],
    pub others: &'a [f32],
    pub width: usize,
    /// One for each row.
    pub carried: &'a mut [f32],
}

impl Scan<'_> {
    /// Runs it in one pass, for the operations of sums, products, maxima and linear recurrences,
    /// in which the order of the operands does not matter. Returns whether these are such.
    pub fn run_common(self, first: FloatOp, second: Option<FloatOp>) -> bool {
        use crate::float_ops::{max, min};
        use FloatOp::*;
        match (first, second) {
            (Add, None) => self.run(|value, carried, _| value + carried),
            (Multiply, None) => self.run(|value, carried, _| value * carried),
            (Max, None) => self.run(|value, carried, _| max(value, carried)),
            (Min, None) => self.run(|value, carried, _| min(value, carried)),
            (Add, Some(Add)) => self.run(|value, carried, other| value + carried + other),
            (Multiply, Some(Add)) => self.run(|value, carried, other| value * carried + other),
            _ => return false,
        }
        true
    }

    fn run(mut self, step: impl Fn(f32, f32, f32) -> f32) {
        let whole = self.carried.len() / ROWS_AT_ONCE * ROWS_AT_ONCE;
        for first in (0..whole).step_by(ROWS_AT_ONCE) {
            self.rows::<ROWS_AT_ONCE>(first, &step);
        }
        for first in whole..self.carried.len() {
            self.rows::<1>(first, &step);
        }
    }

    #[inline(always)]
    fn rows<const N: usize>(&mut self, first: usize, step: &impl Fn(f32, f32, f32) -> f32) {
        let width = self.width;
        let mut rows = self.values[first * width..].chunks_exact_mut(width);
        let rows: [_; N] = std::array::from_fn(|_| &mut rows.next().expect("a row")[..width]);
        let others: [_; N] = std::array::from_fn(|n| &self.others[(first + n) * width..][..width]);
        let mut carried: [f32; N] = std::array::from_fn(|n| self.carried[first + n]);
        for position in 0..width {
            for n in 0..N {
                carried[n] = step(rows[n][position], carried[n], others[n][position]);
                rows[n][position] = carried[n];
            }
        }
        self.carried[first..first + N].copy_from_slice(&carried);
    }
}
