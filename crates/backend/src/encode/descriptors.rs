//! A transfer of any rank as descriptors like the vendor's: the same loops on both sides, at most
//! three round a run.

use opentrn_neff::{Access, DType, Descriptor, DmaOp};
use smallvec::{SmallVec, smallvec};

/// As in the vendor's descriptors.
const MOST_LOOPS: usize = 3;

/// One side of a transfer.
pub(super) struct Side {
    pub variable: u32,
    pub dtype: DType,
    pub offset: u64,
    /// Counts and steps in bytes, innermost first.
    pub loops: SmallVec<[(u64, i64); 6]>,
}

impl Side {
    fn size(&self) -> i64 {
        self.dtype.size() as i64
    }

    fn merge(&mut self) {
        self.loops.retain(|(count, _)| *count > 1);
        self.loops.dedup_by(|outer, inner| {
            let continues = outer.1 == inner.0 as i64 * inner.1;
            inner.0 *= if continues { outer.0 } else { 1 };
            continues
        });
    }

    fn starts_with_a_run(&self) -> bool {
        self.loops
            .first()
            .is_some_and(|(_, step)| *step == self.size())
    }

    fn take_run(&mut self) -> u64 {
        self.loops.remove(0).0
    }

    /// The side on its own, in the fewest loops.
    pub fn merged(mut self) -> Access {
        self.merge();
        let run = if self.starts_with_a_run() {
            self.take_run()
        } else {
            1
        };
        self.access(run, 0)
    }

    fn access(&self, run: u64, shift: i64) -> Access {
        let run = (run * self.size() as u64, 1);
        let single = self.loops.is_empty().then_some((1, run.0 as i64));
        let (sizes, steps) = std::iter::once(run)
            .chain(self.loops.iter().copied())
            .chain(single)
            .unzip();
        Access {
            variable: self.variable,
            dtype: self.dtype,
            offset: self.offset.wrapping_add_signed(shift),
            sizes,
            steps,
        }
    }
}

/// Splits loops until both sides have the same counts. False, with both walks unchanged, if they do
/// not divide.
fn match_loops(a: &mut Side, b: &mut Side) -> bool {
    let mut n = 0;
    while let (Some(&(left, _)), Some(&(right, _))) = (a.loops.get(n), b.loops.get(n)) {
        let common = num_integer::gcd(left, right);
        if common == 1 {
            return false;
        }
        for side in [&mut *a, &mut *b] {
            let (count, step) = side.loops[n];
            if count > common {
                side.loops[n].0 = common;
                (side.loops).insert(n + 1, (count / common, step * common as i64));
            }
        }
        n += 1;
    }
    true
}

pub(super) fn descriptors(mut src: Side, mut dst: Side) -> SmallVec<[Descriptor; 1]> {
    let op = if src.dtype == dst.dtype {
        DmaOp::Copy
    } else {
        DmaOp::Cast
    };
    src.merge();
    dst.merge();
    if !match_loops(&mut src, &mut dst) {
        return smallvec![Descriptor::new(op, src.merged(), dst.merged())];
    }
    let run = if src.starts_with_a_run() && dst.starts_with_a_run() {
        src.take_run().min(dst.take_run())
    } else {
        1
    };
    let mut shifts: SmallVec<[(i64, i64); 1]> = smallvec![(0, 0)];
    while let Some(shortest) = (0..src.loops.len())
        .min_by_key(|&n| src.loops[n].0)
        .filter(|_| src.loops.len() > MOST_LOOPS)
    {
        let (count, from) = src.loops.remove(shortest);
        let (_, to) = dst.loops.remove(shortest);
        let rounds = 0..count as i64;
        shifts = rounds
            .flat_map(|n| {
                shifts
                    .iter()
                    .map(move |shift| (shift.0 + n * from, shift.1 + n * to))
            })
            .collect();
    }
    shifts
        .into_iter()
        .map(|(from, to)| Descriptor::new(op, src.access(run, from), dst.access(run, to)))
        .collect()
}
