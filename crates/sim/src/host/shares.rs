//! How much of an instruction each thread does.
//!
//! Host cores differ in speed: some are small, and some share their arithmetic with a busy
//! neighbour. Equal parts would make every instruction wait for the slowest.

use std::ops::Range;

use super::team::MAX_THREADS;

/// Work is dealt out in this many pieces, so that a matmul's parts have even numbers of rows.
const PIECES: usize = 64;
/// By how much one instruction changes a weight. Rows then move between caches only slowly. The
/// number is a guess.
const STEP: f32 = 1.0 + 1.0 / 128.0;
/// The most by which a helper's share may differ from the leader's. A guess.
const MOST_UNEVEN: f32 = 2.5;

#[derive(Clone, Copy)]
pub(crate) struct Shares {
    /// The leader's is first, and stays 1.
    weights: [f32; MAX_THREADS],
}

#[derive(Clone, Copy)]
pub(crate) struct Share {
    first: usize,
    end: usize,
}

impl Share {
    pub const ALL: Share = Share {
        first: 0,
        end: PIECES,
    };

    /// One of `parts` equal ones.
    pub fn nth(part: usize, parts: usize) -> Share {
        Share {
            first: PIECES * part / parts,
            end: PIECES * (part + 1) / parts,
        }
    }

    /// It may be empty.
    pub fn of(self, total: usize) -> Range<usize> {
        total * self.first / PIECES..total * self.end / PIECES
    }
}

impl Shares {
    pub const EVEN: Shares = Shares {
        weights: [1.0; MAX_THREADS],
    };

    pub fn share(&self, part: usize, parts: usize) -> Share {
        let sum = |end: usize| self.weights[..end].iter().sum::<f32>();
        let [first, end] =
            [part, part + 1].map(|end| (sum(end) / sum(parts) * PIECES as f32 + 0.5) as usize);
        Share { first, end }
    }

    /// Moves toward the weight at which a helper ends before the leader half of the time.
    pub fn note(&mut self, part: usize, ended_first: bool) {
        let weight = &mut self.weights[part];
        *weight = (*weight * if ended_first { STEP } else { 1.0 / STEP })
            .clamp(1.0 / MOST_UNEVEN, MOST_UNEVEN);
    }
}
