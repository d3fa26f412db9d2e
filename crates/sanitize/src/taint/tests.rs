//! Labels against a map of bytes, and the quick look for NaNs against decoding each element.

use std::collections::{HashMap, HashSet};

use fastrand::Rng;
use opentrn_num::Element;
use opentrn_num::simd::{Level, Simd};
use opentrn_sim::observer::Memory;

use super::finite::is_finite;
use super::labels::{Labels, Shadow};
use super::{CLEAN, Label};
use crate::shadow::Extent;
use crate::shadow::tests::{any_access, positions};

#[test]
fn a_load_gives_the_labels_that_were_stored_last() {
    const FIRST: Label = 7;
    let mut random = Rng::with_seed(1);
    for memory in [Memory::Sbuf(0), Memory::Hbm(0)] {
        let mut shadow = Shadow::new(memory, FIRST);
        let mut expected = HashMap::new();
        for _ in 0..500 {
            let write = any_access(&mut random, memory);
            let written = positions(&write);
            if HashSet::<&usize>::from_iter(&written).len() == written.len() {
                let streak = random.usize(1..200);
                let labels = [CLEAN, random.u32(1..5), random.u32(1..5)];
                let values = Vec::from_iter((0..written.len()).map(|n| labels[n / streak % 3]));
                expected.extend(written.into_iter().zip(values.clone()));
                shadow.clear(&Extent::of(&write));
                shadow.store(&write, &Labels { unit: 1, values });
            }
            let read = any_access(&mut random, memory);
            let label = |at| expected.get(&at).copied().unwrap_or(FIRST);
            let labels = Vec::from_iter(positions(&read).into_iter().map(label));
            assert_eq!(shadow.load(&read, 1).values, labels, "{read:?}");
            let is_clean = labels.iter().all(|&label| label == CLEAN);
            assert_eq!(shadow.grain(&Extent::of(&read)).is_none(), is_clean);
        }
    }
}

#[test]
fn one_value_that_is_not_finite_is_found_anywhere() {
    let mut random = Rng::with_seed(2);
    let simd = Simd::new(Level::detect()).unwrap();
    for element in Element::ALL.into_iter().filter(|each| each.is_float()) {
        let size = element.bytes();
        let mut found = 0;
        for _ in 0..2000 {
            let count = random.usize(1..70);
            // Most bits are set, so that exponents are at or near their greatest.
            let bits = random.u64(..) | random.u64(..);
            let mut bytes = vec![0; count * size];
            bytes[random.usize(..count) * size..][..size]
                .copy_from_slice(&bits.to_le_bytes()[..size]);
            let expected = element.dtype().decode(bits).unwrap().is_finite();
            assert_eq!(
                is_finite(simd, element, &bytes),
                expected,
                "{element:?} {bits:#x}"
            );
            found += usize::from(!expected);
        }
        assert!(found > 100);
    }
}
