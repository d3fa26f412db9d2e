//! A small superset of the bytes that a view touches.

use std::ops::Range;

use num_integer::gcd;

use crate::ir::*;

/// In each of `rows`, the bytes of `low..high` that lie less than `width` past `low` plus a
/// multiple of `period`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Footprint {
    low: i64,
    high: i64,
    /// 0 where every byte counts.
    period: u32,
    width: u32,
    rows: (u8, u8),
}

impl Footprint {
    pub fn whole(buffer: &Buffer) -> Footprint {
        Footprint {
            low: 0,
            high: buffer.bytes as i64,
            period: 0,
            width: 0,
            rows: (0, buffer.partitions),
        }
    }

    pub fn of(view: ViewRef) -> Footprint {
        let (low, high) = view.span();
        let rows = (view.first_partition, view.first_partition + view.partitions);
        let size = bytes_of(view.dtype);
        let loops = || {
            let moving = view
                .dims
                .iter()
                .filter(|dim| dim.count > 1 && dim.step != 0);
            moving.map(|dim| {
                (
                    u64::from(dim.count),
                    u64::from(dim.step.unsigned_abs()) * size,
                )
            })
        };
        // Try each loop as the shortest of those that repeat, and keep the sparsest result.
        let mut period = 1;
        let mut width = 1;
        for (_, shortest) in loops().filter(|&(_, step)| step > size) {
            let repeat = loops()
                .filter(|&(_, step)| step >= shortest)
                .fold(0, |all, (_, step)| gcd(step, all));
            let within = loops()
                .filter(|&(_, step)| step < shortest)
                .fold(size, |all, (count, step)| all + (count - 1) * step);
            if within < repeat && repeat <= u32::MAX.into() && within * period < width * repeat {
                (period, width) = (repeat, within);
            }
        }
        let (period, width) = if width < period {
            (period as u32, width as u32)
        } else {
            (0, 0)
        };
        Footprint {
            low,
            high,
            period,
            width,
            rows,
        }
    }

    /// How far into one of this footprint's periods the other starts.
    fn phase(&self, other: &Footprint) -> i64 {
        (other.low - self.low).rem_euclid(self.period.into())
    }

    /// The length of the other's pieces, if they all start at the same phase of this one's period.
    fn piece(&self, other: &Footprint) -> i64 {
        let in_step = other.period != 0 && other.period.is_multiple_of(self.period);
        if in_step {
            other.width.into()
        } else {
            other.high - other.low
        }
    }

    #[inline]
    fn has_in_its_gaps(&self, other: &Footprint) -> bool {
        self.period != 0
            && self.phase(other) >= self.width.into()
            && self.phase(other) + self.piece(other) <= self.period.into()
    }

    #[inline]
    pub fn overlaps(&self, other: &Footprint) -> bool {
        self.low < other.high
            && other.low < self.high
            && self.rows.0 < other.rows.1
            && other.rows.0 < self.rows.1
            && !self.has_in_its_gaps(other)
            && !other.has_in_its_gaps(self)
    }

    #[inline]
    pub fn covers(&self, other: &Footprint) -> bool {
        self.low <= other.low
            && other.high <= self.high
            && self.rows.0 <= other.rows.0
            && other.rows.1 <= self.rows.1
            && (self.period == 0 || self.phase(other) + self.piece(other) <= self.width.into())
    }

    /// Whether it covers those of the other's bytes that lie in the range.
    #[inline]
    pub fn covers_within(&self, other: &Footprint, range: &Range<i64>) -> bool {
        if self.period != 0 {
            return self.covers(other);
        }
        self.covers(&Footprint {
            low: other.low.max(range.start),
            high: other.high.min(range.end),
            ..*other
        })
    }

    pub fn span(&self) -> Range<i64> {
        self.low..self.high
    }

    pub fn shifted(self, bytes: u32) -> Footprint {
        Footprint {
            low: self.low + i64::from(bytes),
            high: self.high + i64::from(bytes),
            ..self
        }
    }

    pub fn hull(self, other: Footprint) -> Footprint {
        let rows = (self.rows.0.min(other.rows.0), self.rows.1.max(other.rows.1));
        Footprint {
            low: self.low.min(other.low),
            high: self.high.max(other.high),
            period: 0,
            width: 0,
            rows,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    fn view() -> impl Strategy<Value = Region> {
        let step = prop::sample::select(vec![0, 1, 2, 3, -4, 8, 16, -16, 24, 32]);
        let dims = prop::collection::vec(
            (1..5u32, step).prop_map(|(count, step)| Dim::new(count, step)),
            0..4,
        );
        (
            200..240u64,
            dims,
            prop::sample::select(vec![Dtype::U8, Dtype::U16]),
        )
            .prop_map(|(start, dims, dtype)| Region {
                dtype,
                partitions: 1,
                offset: start * 2,
                dims,
                ..Region::default()
            })
    }

    fn bytes(view: &Region) -> BTreeSet<i64> {
        let size = bytes_of(view.dtype) as i64;
        view.dims.iter().fold(
            (0..size).map(|byte| view.offset as i64 + byte).collect(),
            |bytes: BTreeSet<_>, dim| {
                let steps =
                    (0..i64::from(dim.count)).map(|round| round * i64::from(dim.step) * size);
                steps
                    .flat_map(|step| bytes.iter().map(move |byte| byte + step))
                    .collect()
            },
        )
    }

    fn has(footprint: &Footprint, byte: i64) -> bool {
        footprint.overlaps(&Footprint {
            low: byte,
            high: byte + 1,
            period: 0,
            width: 0,
            rows: (0, 1),
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn agrees_with_sets_of_bytes(a in view(), b in view()) {
            let of_a = Footprint::of(a.borrowed());
            let of_b = Footprint::of(b.borrowed());
            prop_assert!(bytes(&a).iter().all(|&byte| has(&of_a, byte)));
            let mut in_b = (of_b.low..of_b.high).filter(|&byte| has(&of_b, byte));
            prop_assert!(of_a.overlaps(&of_b) || !in_b.clone().any(|byte| has(&of_a, byte)));
            prop_assert!(!of_a.covers(&of_b) || in_b.all(|byte| has(&of_a, byte)));
        }
    }

    #[test]
    fn neighbouring_column_blocks_are_apart() {
        let matrix = Region {
            dtype: Dtype::F32,
            partitions: 1,
            ..Region::default()
        };
        let block = |column| {
            Footprint::of(
                matrix
                    .region(column, [Dim::new(128, 1024), Dim::new(512, 1)])
                    .borrowed(),
            )
        };
        assert!(!block(0).overlaps(&block(512)));
        assert!(block(0).overlaps(&block(511)));
    }
}
