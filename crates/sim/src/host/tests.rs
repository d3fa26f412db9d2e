//! What the host saves itself, against keeping everything.

use std::collections::{HashMap, HashSet};

use fastrand::Rng;
use opentrn_num::Element;
use opentrn_num::simd::Simd;

use super::shares::Shares;
use super::spare::Used;
use super::team::MAX_THREADS;
use super::weight_cache::WeightCache;
use crate::execute::{Array, Job};
use crate::memory::{OnChip, Region, Space, View};
use crate::operation::{Computation, Compute, Operand};

#[test]
fn shares_cover_each_row_once_however_uneven_the_threads() {
    let mut random = Rng::with_seed(1);
    let mut shares = Shares::EVEN;
    for _ in 0..5000 {
        let helper = random.usize(1..MAX_THREADS);
        shares.note(helper, helper.is_multiple_of(2));
        let parts = random.usize(1..=MAX_THREADS);
        let total = random.usize(..300);
        let rows = (0..parts).flat_map(|part| shares.share(part, parts).of(total));
        assert!(rows.eq(0..total), "{total} rows in {parts} parts");
    }
}

#[test]
fn a_job_is_shared_only_if_no_row_touches_what_another_writes() {
    const ROWS: usize = 4;
    let mut random = Rng::with_seed(2);
    let mut shared = 0;
    for _ in 0..5000 {
        let [dst, src] = [(); 2].map(|()| View {
            partition: random.u8(..8),
            loops: [(4, random.i16(-2..3)), (1, 0), (1, 0), (1, 0)],
            ..View::row(Space::Sbuf, Element::U16, 2 * random.u32(8..24), 4)
        });
        let job = Job::Compute {
            compute: Compute {
                computation: Computation::Move,
                partitions: ROWS,
                dst,
                inputs: [
                    Operand::View(src),
                    Operand::NONE,
                    Operand::NONE,
                    Operand::NONE,
                ],
                whole: false,
            },
            chip: OnChip {
                regions: [Region::shared(&[]); Space::ALL.len()],
                simd: Simd::PORTABLE,
                noise: None,
                saturates_fp8: false,
            },
            table: None,
            selectors: [0; 32],
        };
        let bytes = |view: &View, row: usize| {
            let stream = view.stream(row..row + 1);
            let mut bytes = HashSet::new();
            stream.for_each_run(|at| bytes.extend(at..at + stream.run));
            bytes
        };
        if job.has_separate_shares() {
            shared += 1;
            for (one, other) in (0..ROWS * ROWS).map(|n| (n / ROWS, n % ROWS)) {
                let is_apart = bytes(&dst, one).is_disjoint(&bytes(&src, other));
                assert!(one == other || is_apart, "{src:?} to {dst:?}");
            }
        }
    }
    assert!((2500..5000).contains(&shared));
}

#[test]
fn kept_weights_are_never_stale() {
    let mut random = Rng::with_seed(3);
    let mut cache = WeightCache::default();
    let array = Array::default();
    // How often each byte has been written, and what each copy saw of that.
    let mut versions = [0; 1024];
    let mut copies = HashMap::new();
    let mut hits = 0;
    for _ in 0..20_000 {
        if random.usize(..8) == 0 {
            let start = random.u32(..1000);
            let written = start..start + random.u32(1..8);
            written.clone().for_each(|at| versions[at as usize] += 1);
            cache.invalidate(written);
        }
        let owner = random.u32(..200);
        let start = 5 * owner as usize;
        let seen = (owner, versions[start..start + 9].to_vec());
        match cache.copy_for(&array, Some(owner), 5 * owner..5 * owner + 9) {
            (copy, true) => drop(copies.insert(copy, seen)),
            (copy, false) => {
                assert_eq!(copies[&copy], seen);
                hits += 1;
            }
        }
    }
    assert!(hits > 2000);
}

#[test]
fn the_used_bytes_are_the_kibibytes_that_were_written() {
    let mut random = Rng::with_seed(4);
    for _ in 0..500 {
        let mut used = Used::default();
        let mut expected = [false; 256];
        for _ in 0..3 {
            let start = random.u32(..256 << 10);
            let end = (start + random.u32(1..40_000)).min(256 << 10);
            used.mark(&(start..end));
            expected[start as usize >> 10..=(end as usize - 1) >> 10].fill(true);
        }
        let expected = (0..256)
            .filter(|&n| expected[n])
            .map(|n| n << 10..(n + 1) << 10);
        assert!(used.ranges().eq(expected));
    }
}
