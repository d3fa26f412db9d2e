//! Footprints and known bytes, against a list of every byte.

use std::collections::BTreeSet;

use fastrand::Rng;
use opentrn_isa::Chip;
use opentrn_num::Element;

use super::footprint::{Footprint, row_ranges};
use super::known::Known;
use super::matrix::Matrix;
use crate::memory::{ByteStream, Loop, Space, View};
use crate::variables::Span;

/// A stream in the middle of PSUM or of a piece of HBM, with its footprint and its bytes.
fn any_operand(random: &mut Rng, space: Option<Space>) -> (Footprint, BTreeSet<usize>) {
    let stride = Space::Psum.stride() as isize;
    let steps = [
        0,
        4,
        8,
        24,
        48,
        -48,
        96,
        192,
        stride,
        -stride,
        3 * stride,
        stride + 8,
    ];
    let any_loop = |_| Loop {
        count: random.usize(1..5),
        step: steps[random.usize(..steps.len())],
    };
    let loops = [(); 3].map(any_loop);
    let start = random.usize(60..63) * stride as usize + random.usize(4000..4100);
    let stream = ByteStream::new(start, random.usize(1..30), loops).unwrap();
    let mut bytes = BTreeSet::new();
    stream.for_each_run(|at| bytes.extend(at..at + stream.run));
    let span = Span {
        region: 0,
        stream,
        columns: None,
    };
    (Footprint::of_span(&span, space), bytes)
}

#[test]
fn a_footprint_leaves_out_no_byte_and_an_exact_one_adds_none() {
    let mut random = Rng::with_seed(1);
    let mut exact = 0;
    let mut interleaved = 0;
    for space in [None, Some(Space::Psum)].repeat(3000) {
        let (one, bytes) = any_operand(&mut random, space);
        let (other, other_bytes) = any_operand(&mut random, space);
        assert!(one.overlaps(&other) || bytes.is_disjoint(&other_bytes));
        let are_near = one.start < other.end && other.start < one.end && one.rows & other.rows != 0;
        interleaved += usize::from(are_near && !one.overlaps(&other));

        let stride = space.map_or(0, Space::stride);
        let rows = Vec::from_iter(row_ranges(one.rows).flatten());
        let (pieces, is_exact) = one.pieces();
        let pieces = Vec::from_iter(pieces);
        let has = |at: &usize| {
            let row = at.checked_div(stride).unwrap_or(0);
            rows.contains(&row)
                && pieces
                    .iter()
                    .any(|piece| piece.contains(&(at - row * stride)))
        };
        assert!(bytes.iter().all(has), "{one:?}");
        if is_exact {
            let in_row: usize = pieces.iter().map(|piece| piece.len()).sum();
            assert_eq!(rows.len() * in_row, bytes.len(), "{one:?}");
            exact += 1;
        }
    }
    assert!(exact > 2000 && interleaved > 20, "{exact}, {interleaved}");
}

#[test]
fn a_block_and_a_view_agree_on_each_copy_of_the_weights() {
    let space = Space::Weights;
    for copy in [0, 1, Space::WEIGHT_COPIES - 1] {
        let offset = copy * Chip::PARTITIONS * space.stride();
        let view = View::row(space, Element::F32, offset as u32, 64);
        let block = Matrix::of_rows(space as usize, view.start(), space.stride());
        let [of_view, of_block] = [
            Footprint::of_view(0, &view, 100),
            Footprint::of_span(&block.span(100, 256), Some(space)),
        ];
        assert!(of_view.includes(&of_block) && of_block.includes(&of_view));
    }
}

#[test]
fn each_byte_is_unknown_once() {
    let mut random = Rng::with_seed(2);
    for _ in 0..300 {
        let mut known = Known::new(4);
        let mut expected = [0; 80];
        for _ in 0..40 {
            let start = random.usize(..64);
            let bytes = start..start + random.usize(1..16);
            let rows = random.u128(1..8);
            let all_known = expected[bytes.clone()].iter().all(|had| rows & !had == 0);
            assert_eq!(known.has(rows, bytes.clone()), all_known);
            let mut found = expected;
            let mut unknown = Vec::new();
            known.learn(rows, bytes.clone(), Some(&mut unknown));
            for (rows, bytes) in unknown {
                assert!(found[bytes.clone()].iter().all(|had| had & rows == 0));
                found[bytes].iter_mut().for_each(|had| *had |= rows);
            }
            expected[bytes].iter_mut().for_each(|had| *had |= rows);
            assert_eq!(found, expected);
        }
    }
}
